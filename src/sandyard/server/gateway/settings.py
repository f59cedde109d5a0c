"""The config's [network] table."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, IPvAnyAddress, model_validator

from sandyard.model.base import Input, suggest
from sandyard.model.errors import invalid
from sandyard.model.network import PACKAGE_INDEXES, Allow, Host, parse_target
from sandyard.outbound import proxy_url


def _check_group(name: str) -> str:
    if not parse_target(name).may_be_group or name != name.lower():
        raise ValueError(f"{name[:80]!r} cannot name a group; use one word in lower case, with no dot")
    return name


def _no_port(host: str) -> str:
    if parse_target(host).port:
        raise ValueError(f"give {host} without its port")
    return host


class NetworkSettings(Input):
    hosts: dict[Annotated[Host, AfterValidator(_no_port)], IPvAnyAddress] = {}
    groups: dict[Annotated[str, AfterValidator(_check_group)], Allow] = {}
    proxy: Annotated[str, AfterValidator(proxy_url)] | None = Field(default=None, repr=False)
    proxy_resolves: bool = False
    max_connections: int = Field(default=128, ge=1, le=1024)

    @model_validator(mode="after")
    def _check_members(self) -> Self:
        for name, members in self.groups.items():
            for entry in members:
                if parse_target(entry).may_be_group and entry not in (PACKAGE_INDEXES, *self.hosts):
                    why = "groups cannot hold each other" if entry in self.groups else suggest(entry, [PACKAGE_INDEXES])
                    raise ValueError(f"{entry!r} in the group {name} is no host such as {entry}:443; {why}")
        return self

    def check_groups(self, allow: list[str]) -> None:
        """Refuse a lone word that names no group, since it is more likely a typing error than a host."""
        known = {PACKAGE_INDEXES, *self.groups}
        for entry in allow:
            if entry.partition(":")[0] == "localhost" and "localhost" not in self.hosts:
                message = "localhost is the sandbox itself; the operator can name this machine in [network] hosts"
                raise invalid(f"allow: {message}", "allow")
            if parse_target(entry).may_be_group and entry not in known and entry not in self.hosts:
                what = f"{entry!r} is no group, and no host such as example.org or {entry}:443"
                raise invalid(f"allow: {what}; {suggest(entry, known)}", "allow")
