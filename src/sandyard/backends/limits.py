"""Works out a sandbox's limits from its request, the defaults, and the most that its backend can give."""

from typing import TypeVar

from sandyard.model.base import Input
from sandyard.model.request import Cpus, Memory, ProcessCount, SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB

_N = TypeVar("_N", int, float)


def _within(wanted: _N | None, maximum: _N | None) -> _N | None:
    return None if maximum is None or wanted is None else min(wanted, maximum)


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
