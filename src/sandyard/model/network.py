"""The models of a sandbox's outbound network rules, its blocked connections and its previews."""

import ipaddress
import re
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import lru_cache
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sandyard.model.base import Input, Model, Replayed, wrong_key
from sandyard.model.sizes import Limit
from sandyard.model.units import Duration

MAX_ALLOW = 256
PACKAGE_INDEXES = "package-indexes"

_LONGEST_ENTRY = 2000  # of a URL, the rest is not looked at
_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "ssh": 22, "git": 9418}
_NAME = re.compile(r"(?:[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9])?\.)*[a-z_](?:[a-z0-9_-]{0,61}[a-z0-9])?")
# A comma within a URL's path parts nothing, unless another URL follows it.
_WORD = re.compile(r"[A-Za-z+]{1,16}://[^/,\s]*/(?:[^,\s]|,(?![A-Za-z+]{1,16}://)(?=\S))*+|[^,\s]+")
_LIMIT = Limit(MAX_ALLOW, MAX_ALLOW * _LONGEST_ENTRY, advice="name a group, a *.domain or a CIDR")
_EXAMPLES = "example.org, *.example.org, example.org:443, 203.0.113.0/24 or a group's name"


class Network(StrEnum):
    """A sandbox's outbound access: `none`, `restricted` to the hosts in `allow`, or `open`."""

    NONE = "none"
    RESTRICTED = "restricted"
    OPEN = "open"


@dataclass(frozen=True)
class Target:
    """One entry of `allow`: a host name, a wildcard domain or a CIDR. With no `port`, it covers every port."""

    name: str = ""
    addresses: ipaddress.IPv4Network | None = None
    port: int | None = None

    def __str__(self) -> str:
        where = self.name or str(self.addresses).removesuffix("/32")
        return f"{where}:{self.port}" if self.port else where

    @property
    def may_be_group(self) -> bool:
        return bool(self.name) and "." not in self.name and not self.port

    def covers_host(self, other: "Target") -> bool:
        if self.addresses or other.addresses:
            return bool(self.addresses and other.addresses and other.addresses.subnet_of(self.addresses))
        return self.name == other.name or (self.name.startswith("*.") and other.name.endswith(self.name[1:]))

    def covers(self, other: "Target") -> bool:
        return self.port in (None, other.port) and self.covers_host(other)


def _host_and_port(text: str) -> tuple[str, str]:
    if url := re.fullmatch(r"([a-z+]+)://(?:[^/?#]*@)?([^/?#:]*)(?::([^/?#]*))?(?:[/?#].*)?", text):
        return url[2], url[3] or str(_PORTS.get(url[1].rpartition("+")[2], ""))
    if like_scp := re.fullmatch(r"[^@/:]+@([^@/:]+):\D.*", text):
        return like_scp[1], "22"
    host, colon, port = text.removesuffix("/").partition(":")
    return host, port or colon


def _as_target(text: str) -> Target:
    host, port = _host_and_port(text)
    if "[" in host or (":" in port and port != ":"):
        raise ValueError("a sandbox has only IPv4, though a name may lead to IPv6")
    if port and not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        raise ValueError("a port is a number from 1 to 65535")
    number = int(port) if port else None
    if re.fullmatch(r"[0-9.]+(/[0-9]+)?", host):
        return Target(addresses=ipaddress.IPv4Network(host, strict=False), port=number)
    if host == "*":
        raise ValueError("for every host, set the network to open")
    wild = "*." if host.startswith("*.") else ""
    name = host.removeprefix("*.").removesuffix(".")
    if not name.isascii():
        import idna

        name = idna.encode(name, uts46=True).decode()
    if len(name) > 253 or not _NAME.fullmatch(name):
        raise ValueError("only a whole host can be allowed" if "/" in name else "it is not a host's name")
    return Target(wild + name, port=number)


def parse_target(text: str) -> Target:
    """Parse one entry of `allow`. A URL stands for its host and port."""
    return _cached_target(text.strip()[:_LONGEST_ENTRY])


@lru_cache(4096)
def _cached_target(text: str) -> Target:
    try:
        return _as_target(text.lower())
    except ValueError as error:
        shown = re.sub(r"(?<=//).*@|^[^/]*@|\?.*", "", text)[:80]  # it may hold a login or a token
        raise ValueError(f"{shown!r} cannot be allowed ({str(error)[:80]}); write as in {_EXAMPLES}") from None


def _entries(value: object) -> object:
    """Split a string or a list at commas and spaces, and normalize each entry."""
    items = [value] if isinstance(value, str) else value
    if breach := _LIMIT.breach(items):  # as the value of a map, it has had no check yet
        raise ValueError(breach)
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return items
    if len(words := [found[0] for found in islice(_WORD.finditer(" ".join(items)), MAX_ALLOW + 1)]) > MAX_ALLOW:
        raise ValueError(f"the limit is {MAX_ALLOW} entries; {_LIMIT.advice}")
    if items and not words:
        raise ValueError(f"it is empty; write as in {_EXAMPLES}")
    return [*dict.fromkeys(str(parse_target(word)) for word in words)]


def _one_host(text: str) -> str:
    if not (target := parse_target(text)).name or target.name.startswith("*"):
        raise ValueError(f"{str(target)!r} is not one host's name")
    return str(target)


def _addresses(value: object) -> object:
    advice = "give IPv4 addresses or CIDRs, with no port"
    try:
        entries = _entries(value)
    except ValueError as error:
        raise ValueError(f"{str(error).partition(';')[0].replace('be allowed', 'be denied')}; {advice}") from None
    if not isinstance(entries, list):
        return entries
    for target in (parse_target(each) for each in entries if isinstance(each, str)):
        if not target.addresses or target.port:
            raise ValueError(f"{str(target)!r} cannot be denied; {advice}")
    return entries


Allow = Annotated[list[str], BeforeValidator(_entries, json_schema_input_type=str | list[str]), _LIMIT]
Deny = Annotated[list[str], BeforeValidator(_addresses, json_schema_input_type=str | list[str]), Limit(MAX_ALLOW)]
Host = Annotated[str, AfterValidator(_one_host)]
Port = Annotated[int, Field(ge=1, le=65535)]


def imply_restricted(data: Any, key: str) -> Any:
    """Set the network mode at `key` to `restricted` if the data has `allow`, and refuse any other mode."""
    if not (isinstance(data, dict) and data.get("allow")):
        return data
    if data.get(key) in ("none", "open"):
        raise wrong_key("allow", f"allow is for the network restricted, not {data[key]}; leave one of them out")
    return data | {key: data.get(key) or "restricted"}


class WithNetwork(Input):
    """The base of a model with the fields `network` and `allow`, in which `allow` implies `restricted`."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_network(cls, data: Any) -> Any:
        return imply_restricted(data, "network")


class NetworkSetting(Input):
    """A request to replace a live sandbox's network rules."""

    mode: Network = Field(description="The network mode, which `allow` implies is `restricted`")
    allow: Allow = Field(default=[], description="The hosts, *.domains, CIDRs and groups that it may reach")
    deny: Deny = Field(default=[], description="The addresses and CIDRs that it may never reach")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_mode(cls, data: Any) -> Any:
        return imply_restricted(data, "mode")


# Each reason that a flag can lift, in words.
DENIAL_CAUSES = {
    "network_off": "the sandbox's network is none",
    "not_allowed": "it is not among the hosts that are allowed",
}


class Denial(Model):
    """A connection or a DNS look-up that the sandbox's network rules blocked."""

    host: str
    port: int | None = Field(description="The port, or null for a DNS look-up")
    reason: Literal["network_off", "not_allowed", "denied_address", "private_address", "too_many_connections"]
    flag: str | None = Field(description="The command-line flag that would allow it, if there is one")
    message: str

    @property
    def without_advice(self) -> str:
        """The message without its advice to give `flag`, for a caller who takes that setting in another form."""
        if not self.flag:
            return self.message
        return f"{Target(self.host, port=self.port)} was denied, since {DENIAL_CAUSES[self.reason]}"


class ProbeRequest(Input):
    """A request to test whether a sandbox can reach a target."""

    target: str = Field(max_length=2000, description="An http or https URL, or HOST:PORT")


class PreviewRequest(Input):
    """A request for a URL that leads to a port in a sandbox."""

    port: Port
    ttl: Duration = Field(default=3600.0, description="How long the URL works")
    public: bool = Field(default=False, description="Whether the URL works without a token")


class Preview(Model):
    """A URL that leads to a port in a sandbox."""

    sandbox_id: str
    port: int
    url: str | None = Field(description="The URL with its token; null for a caller who may not run commands")
    token: str | None = Field(repr=False, description="The access token, also accepted in Sandyard-Preview-Token")
    public: bool = Field(description="Whether the URL works without a token")
    expires_at: datetime
    replayed: Replayed = False
