"""Chooses the template, and the image to put in its place, that give a request its CPUs and memory."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sandyard.backends.contract import refused
from sandyard.model.base import Model
from sandyard.model.capabilities import MachineSize, Steps
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits
from sandyard.model.units import GIB

# Bohrium keeps these public templates, one for each size, for sandboxes that bring another image.
PROFILES = (
    "dynamic-image-replace",
    *(f"d-image-replace-{size}" for size in ("c2-m4", "c2-m8", "c4-m8", "c8-m32", "c16-m32")),
)
_CPU_SKU = re.compile(r"c([1-9][0-9]{0,3})_m([1-9][0-9]{0,4})_cpu")


class Template(Model):
    name: str
    image: str | None = None
    sku_name: str | None = None


@dataclass(frozen=True, order=True)
class Size:
    cpus: int
    memory: int

    def __str__(self) -> str:
        return f"--cpus {self.cpus} --memory {self.memory // GIB}G"

    def matches(self, request: SandboxRequest) -> bool:
        return request.cpus in (None, self.cpus) and request.memory in (None, self.memory)

    def covers(self, request: SandboxRequest) -> bool:
        return (request.cpus or 0) <= self.cpus and (request.memory or 0) <= self.memory


@dataclass(frozen=True)
class Choice:
    template: str
    image: str | None = None  # which takes the place of the template's own
    size: Size | None = None  # what the sandbox must then report, at least


def size_of(sku: str | None) -> Size | None:
    """Return the size of a SKU that has no GPU."""
    found = _CPU_SKU.fullmatch(sku or "")
    return Size(int(found[1]), int(found[2]) * GIB) if found else None


def largest(profiles: Iterable[Template]) -> Limits:
    sizes = [size for each in profiles if (size := size_of(each.sku_name))]
    return Limits(
        cpus=max((size.cpus for size in sizes), default=None),
        memory=max((size.memory for size in sizes), default=None),
    )


def _choices(source: Template, profiles: Sequence[Template]) -> dict[Size, Choice]:
    own = size_of(source.sku_name)
    choices: dict[Size, Choice] = {}
    if own and source.image:  # one with a GPU would lose it
        sized = ((size_of(each.sku_name), each.name) for each in profiles)
        choices = {size: Choice(name, source.image, size) for size, name in sized if size}
    return choices | ({own: Choice(source.name, size=own)} if own else {})


def offered(name: str, source: Template, profiles: Sequence[Template]) -> list[MachineSize]:
    return [
        MachineSize(template=name, cpus=Steps.only(size.cpus), memory=Steps.only(size.memory))
        for size in sorted(_choices(source, profiles))
    ]


def choose(request: SandboxRequest, source: Template, profiles: Sequence[Template]) -> Choice:
    """Give the stated size exactly, since a larger one is no such limit and costs more. For `best_effort`, the
    smallest that covers it will do, or else the largest."""
    own = size_of(source.sku_name)
    if not (request.cpus or request.memory):
        return Choice(source.name)
    if own and own.matches(request):
        return Choice(source.name, size=own)
    choices = _choices(source, profiles)
    if exact := [size for size in choices if size.matches(request)]:
        return choices[min(exact)]
    if request.limits == "best_effort":
        covering = [size for size in choices if size.covers(request)]
        return choices[min(covering) if covering else max(choices)] if choices else Choice(source.name)
    offer = f"it has {', '.join(map(str, sorted(choices)))}" if choices else "it lists no size for that template"
    message = f"Bohrium has no machine of exactly that size; {offer} (for the nearest, set limits to best_effort)"
    raise refused(message, FailureCategory.CAPACITY_UNAVAILABLE)
