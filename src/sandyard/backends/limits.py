"""The limits of a sandbox whose request states none."""

from typing import TypeVar

from sandyard.model.base import Input
from sandyard.model.request import Cpus, Memory, ProcessCount, SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB

_N = TypeVar("_N", int, float)


def _within(wanted: _N | None, most: _N | None) -> _N | None:
    return None if most is None or wanted is None else min(wanted, most)


def granted(request: SandboxRequest, default: Limits, most: Limits) -> Limits:
    return Limits(
        cpus=_within(request.cpus or default.cpus, most.cpus),
        memory=_within(request.memory or default.memory, most.memory),
        max_processes=_within(request.max_processes or default.max_processes, most.max_processes),
        disk=_within(request.disk or default.disk, most.disk),
    )


class DefaultLimits(Input):
    default_cpus: Cpus = 2.0
    default_memory: Memory = 2 * GIB
    default_max_processes: ProcessCount = 1024

    @property
    def defaults(self) -> Limits:
        return Limits(cpus=self.default_cpus, memory=self.default_memory, max_processes=self.default_max_processes)
