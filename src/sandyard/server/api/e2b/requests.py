"""Translates the bodies of E2B's requests into ours. A setting that we cannot honour is refused, and never dropped."""

from ipaddress import IPv4Network
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, JsonValue, model_validator
from pydantic.alias_generators import to_camel

from sandyard.model.base import Input
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.network import MAX_ALLOW, Allow, Network, NetworkSetting, Port, parse_target
from sandyard.model.units import MAX_DURATION, MIB
from sandyard.model.validation import parse
from sandyard.server.api.e2b import labels
from sandyard.server.api.e2b.errors import not_served
from sandyard.server.control.settings import E2bSettings

Seconds = Annotated[int, Field(ge=1, le=MAX_DURATION)]

_EVERYWHERE = "0.0.0.0/0"


class Body(Input):
    model_config = ConfigDict(alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def refuse_memory(what: str) -> SandyardError:
    return not_served(f"{what} with its memory", "leave the mode out, or make it 'filesystem'")


def _whole_networks(entries: list[str]) -> list[IPv4Network]:
    """Return the entries that are addresses with no port."""
    return [target.addresses for target in map(parse_target, entries) if target.addresses and not target.port]


def _without(denied: list[IPv4Network], allowed: list[IPv4Network]) -> list[IPv4Network]:
    for hole in allowed:
        kept = [each for each in denied if not each.subnet_of(hole)]
        denied = [part for each in kept for part in (each.address_exclude(hole) if hole.subnet_of(each) else [each])]
        if len(denied) > 2 * MAX_ALLOW:  # each hole can split a network into 32
            raise invalid(f"denyOut without allowOut makes more than the limit of {MAX_ALLOW} networks; list fewer")
    return denied


class Egress(Body):
    allow_out: Allow = []
    deny_out: list[str] = Field(default=[], max_length=256)
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")
    dns_servers: list[JsonValue] = []
    egress_proxy: JsonValue = None
    rules: dict[str, JsonValue] = {}

    @property
    def deny(self) -> list[str]:
        return parse(NetworkSetting, {"mode": "open", "deny": [each for each in self.deny_out if each != "::/0"]}).deny

    def setting(self, defaults: E2bSettings) -> NetworkSetting | None:
        """Return our network setting, or None if neither the caller nor the operator has chosen a mode."""
        for given, name in ((self.dns_servers, "dns_servers"), (self.egress_proxy, "egress_proxy")):
            if given:
                raise not_served(name, "the server resolves names and makes connections; see [network] in its config")
        if self.rules:
            raise not_served("rules that transform requests", "see brokered secrets")
        deny = self.deny
        closed = self.allow_internet_access is False or _EVERYWHERE in deny
        is_open = _EVERYWHERE in self.allow_out or (
            not closed and (self.allow_internet_access or defaults.network == Network.OPEN)
        )
        if is_open:
            allow = []
        elif closed:
            allow = self.allow_out
        else:
            allow = [*defaults.allow, *self.allow_out]
        if not (is_open or allow):
            return NetworkSetting(mode=Network.NONE) if closed or defaults.network else None
        denied = [] if closed else _without(_whole_networks(deny), _whole_networks(self.allow_out))
        mode = Network.OPEN if is_open else Network.RESTRICTED
        return parse(NetworkSetting, {"mode": mode, "allow": allow, "deny": [*map(str, denied)]})


class NetworkConfig(Egress):
    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool = True
    mask_request_host: Annotated[str, Field(pattern=r"^[!-~]{0,255}$")] = ""
    https_ports: list[Port] = Field(default=[], max_length=32)


class _AutoResume(Body):
    enabled: bool = False


class _Mount(Body):
    name: str
    path: str


class NewSandbox(Body):
    template_id: str = Field(default="base", alias="templateID", max_length=255)
    timeout: Seconds = 300
    cpu_count: int | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")
    auto_pause: bool = False
    auto_pause_memory: bool | None = None
    auto_resume: _AutoResume = _AutoResume()
    paused_retention_seconds: Seconds | None = None
    secure: bool = True  # it always is
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")
    network: NetworkConfig = NetworkConfig()
    metadata: dict[str, str] = {}
    env_vars: dict[str, str] = {}
    mcp: JsonValue = None
    iam: JsonValue = None
    volume_mounts: list[_Mount] = []

    @model_validator(mode="after")
    def _check_metadata(self) -> Self:
        if any(key.startswith(labels.PREFIX) for key in self.metadata):
            raise ValueError(f"metadata: a key cannot start with {labels.PREFIX}")
        return self

    def _labels(self, *, may_be_public: bool) -> dict[str, str]:
        network = self.network
        is_public = may_be_public if network.allow_public_traffic is None else network.allow_public_traffic
        ours = {
            labels.TEMPLATE: self.template_id,
            labels.PUBLIC: "yes" if is_public else "",
            labels.HOST_MASK: network.mask_request_host,
            labels.HTTPS_PORTS: " ".join(map(str, network.https_ports)),
            labels.AUTO_RESUME: "yes" if self.auto_resume.enabled else "",
        }
        return self.metadata | {key: value for key, value in ours.items() if value}

    def request(self, defaults: E2bSettings, *, may_be_public: bool) -> dict[str, object]:
        """Return the fields of our request, but for its template or snapshot."""
        if self.mcp is not None or self.iam:
            raise not_served("the MCP gateway" if self.mcp is not None else "workload identity")
        if not self.network.expose_localhost_ports:
            raise not_served("expose_localhost_ports=False", "a sandbox has only its loopback")
        if self.auto_resume.enabled and not self.auto_pause:
            raise invalid("autoResume needs autoPause")
        if self.auto_pause and self.auto_pause_memory:
            raise refuse_memory("a pause at the timeout")
        egress = self.network.model_copy(update={"allow_internet_access": self.allow_internet_access})
        network = egress.setting(defaults)
        fields: dict[str, object] = {
            "ttl": self.timeout,
            "cpus": self.cpu_count,
            "memory": self.memory_mb and self.memory_mb * MIB,
            "on_expiry": "stop" if self.auto_pause else "delete",
            "retain": self.paused_retention_seconds,
            "labels": self._labels(may_be_public=may_be_public),
            "task_id": self.metadata.get("task_id") or None,
            "env": self.env_vars,
            "volumes": [{"name": each.name, "path": each.path, "mode": "write"} for each in self.volume_mounts],
            "environment_class": defaults.environment_class,
            "deny": (network or egress).deny,  # which also holds on the network of its template or class
        }
        if network:
            fields |= {"network": network.mode, "allow": network.allow or None}
        return fields
