"""The options that `harbor run --ek` takes, and the network that they leave a task."""

from typing import Any, Literal, Self, TypedDict

from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field, field_validator, model_validator

from sandyard import SandyardError
from sandyard.model.errors import invalid
from sandyard.model.network import Allow, parse_target
from sandyard.model.request import Cpus, Memory, SandboxRequest
from sandyard.model.units import Duration
from sandyard.model.validation import Label, parse

# The request's fields that the task, Harbor or another option decides.
_TAKEN = {
    **dict.fromkeys(("image", "template", "snapshot", "start", "ready_when", "default_workdir"), "the task decides it"),
    **{name: f"use --ek {name}=" for name in ("network", "allow", "backend", "ttl")},
    "name": "every trial has a sandbox of its own",
    "timeout_seconds": "use --ek ttl=",
    "cpus": "use --override-cpus",
    "memory": "use --override-memory-mb",
    "gpus": "use --override-gpus",
    "env": "use Harbor's environment.env",
}


class NetworkFields(TypedDict):
    network: str
    allow: list[str] | None


class SandyardOptions(EnvironmentOptions):
    """What `--ek` can set."""

    allow: Allow = Field(default=[], description="All that a build or a trial may reach; it replaces `public`")
    network: Literal["declared", "none"] = Field(default="declared", description="`none` cuts off builds and trials")
    backend: Label | None = Field(default=None, description="The backend that builds and runs")
    ttl: Duration | None = Field(default=None, description="A sandbox's lifetime; by default 1h from its last call")
    confirm: bool = Field(default=False, description="Whether to accept what a billable backend costs")
    keep: bool = Field(default=False, description="Whether to stop each sandbox and keep its files, not delete it")
    build_cpus: Cpus | None = Field(default=None, description="The CPUs of a build's steps")
    build_memory: Memory | None = Field(default=None, description="The memory of a build's steps")
    request: dict[str, Any] = Field(default={}, description="Further fields of each sandbox's request")

    @field_validator("request")
    @classmethod
    def _check_request(cls, request: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(request.keys() & _TAKEN.keys()):
            raise ValueError(f"{name} cannot be set here; {_TAKEN[name]}")
        try:
            parse(SandboxRequest, request)
        except SandyardError as error:
            raise ValueError(error.message) from None
        return request

    @model_validator(mode="after")
    def _check_one_network(self) -> Self:
        if self.network == "none" and self.allow:
            raise ValueError("network=none leaves nothing to allow; give only one of them")
        return self

    def network_for(self, policy: NetworkPolicy) -> NetworkFields:
        """Return the network for one of Harbor's policies, narrowed by these options."""
        if self.network == "none" or policy.network_mode == NetworkMode.NO_NETWORK:
            return {"network": "none", "allow": None}
        if policy.network_mode == NetworkMode.PUBLIC:
            return {"network": "restricted" if self.allow else "open", "allow": self.allow or None}
        hosts = list(policy.allowed_hosts)
        ceiling = [parse_target(entry) for entry in self.allow]
        beyond = [host for host in hosts if ceiling and not any(each.covers(parse_target(host)) for each in ceiling)]
        if beyond:  # to leave them out would fail the task with no word
            raise invalid(f"the task's allow-list has {', '.join(beyond)}, which `--ek allow=` lacks; add that there")
        return {"network": "restricted" if hosts else "none", "allow": hosts or None}
