"""Works out a sandbox's limits from its request, the defaults, and the most that its backend can give."""

from typing import TypeVar

from sandyard.model.base import Input
from sandyard.model.request import Cpus, Memory, ProcessCount, SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB, MIB

_N = TypeVar("_N", int, float)


def _within(wanted: _N | None, maximum: _N | None) -> _N | None:
    return None if maximum is None or wanted is None else min(wanted, maximum)


def defaults_for(request: SandboxRequest, default: Limits, of_host: Limits | None) -> Limits:
    """Return the limits that hold where the request states none."""
    return of_host if of_host and request.unstated_limits == "host" else default


def granted(request: SandboxRequest, default: Limits, maximum: Limits) -> Limits:
    return Limits(
        cpus=_within(request.cpus or default.cpus, maximum.cpus),
        memory=_within(request.memory or default.memory, maximum.memory),
        max_processes=_within(request.max_processes or default.max_processes, maximum.max_processes),
        disk=_within(request.disk or default.disk, maximum.disk),
    )


def with_memory_watched(limits: Limits, request: SandboxRequest, default: Limits) -> Limits:
    """Have the guest watch the sandbox's memory, if nothing enforces a limit on it."""
    return limits if limits.memory else limits.model_copy(update={"watched_memory": request.memory or default.memory})


class DefaultLimits(Input):
    default_cpus: Cpus = 2.0
    default_memory: Memory = 2 * GIB
    default_max_processes: ProcessCount = 1024

    @property
    def defaults(self) -> Limits:
        return Limits(cpus=self.default_cpus, memory=self.default_memory, max_processes=self.default_max_processes)

    def on_host(self, cpus: float, memory: int) -> Limits:
        """Return the limits for `unstated_limits="host"`, in which a default that the config states still holds.

        A quarter of the memory stays free, so that a hog is killed within its own sandbox.
        """
        most = {"cpus": float(cpus), "memory": max(memory * 3 // 4 // MIB * MIB, min(memory, self.default_memory))}
        unstated = {name: value for name, value in most.items() if f"default_{name}" not in self.model_fields_set}
        return self.defaults.model_copy(update=unstated)
