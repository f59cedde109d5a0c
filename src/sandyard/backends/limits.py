"""The limits of a sandbox whose request states none."""

from typing import TypeVar

from sandyard.model.base import Input
from sandyard.model.request import Cpus, Memory, ProcessCount, SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB

_N = TypeVar("_N", int, float)


def _within(wanted: _N, most: _N | None) -> _N | None:
    return None if most is None else min(wanted, most)


class DefaultLimits(Input):
    default_cpus: Cpus = 2.0
    default_memory: Memory = 2 * GIB
    default_max_processes: ProcessCount = 1024

    def granted(self, request: SandboxRequest, most: Limits) -> Limits:
        return Limits(
            cpus=_within(request.cpus or self.default_cpus, most.cpus),
            memory=_within(request.memory or self.default_memory, most.memory),
            max_processes=_within(request.max_processes or self.default_max_processes, most.max_processes),
        )
