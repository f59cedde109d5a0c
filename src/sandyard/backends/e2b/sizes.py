"""Finds out which sizes E2B's templates have, and chooses the one for a request."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self
from urllib.parse import quote

from pydantic import Field, model_validator

from sandyard.backends.contract import refused
from sandyard.backends.e2b.api import NOT_SERVED, Api, read
from sandyard.backends.statuses import suppress_status
from sandyard.model.base import Input, Model
from sandyard.model.capabilities import MachineSize, Steps
from sandyard.model.request import Memory, SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import MIB, format_size
from sandyard.model.validation import Label

_MEMORY_STEP = 128 * MIB

WholeCpus = Annotated[int, Field(ge=1, le=4096)]
WholeMemory = Annotated[Memory, Field(multiple_of=MIB)]


class SizeOption(Input):
    """A template that stands for `base` at another size. A name alone leaves it to the provider to say which."""

    template: Label
    cpus: WholeCpus | None = None
    memory: WholeMemory | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: Any) -> Any:
        return {"template": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _check_both(self) -> Self:
        if (self.cpus is None) != (self.memory is None):
            raise ValueError("give both cpus and memory, or neither")
        return self


@dataclass(frozen=True)
class Size:
    """A template's own size. With a maximum, a create may ask for 1 CPU or more, or for more memory in steps."""

    template: str
    cpus: int
    memory: int
    max_cpus: int | None = None
    max_memory: int | None = None

    def nearest(self, cpus: float | None, memory: int | None) -> "Size":
        """Return the least that it can give which is no less than this, or else the most."""
        steps = max(math.ceil(((memory or 0) - self.memory) / _MEMORY_STEP), 0)
        return Size(
            self.template,
            min(math.ceil(cpus), self.max_cpus) if cpus and self.max_cpus else self.cpus,
            min(self.memory + steps * _MEMORY_STEP, self.max_memory or self.memory),
        )

    def offered_as(self, template: str) -> MachineSize:
        cpus = Steps(least=1, most=self.max_cpus) if self.max_cpus else Steps.only(self.cpus)
        memory = Steps(least=self.memory, most=self.max_memory or self.memory, step=_MEMORY_STEP)
        return MachineSize(template=template, cpus=cpus, memory=memory)

    def __str__(self) -> str:
        return f"{self.template} has {self.offered_as(self.template)}"


def largest(sizes: Sequence[Size]) -> Limits:
    return Limits(
        cpus=max((size.max_cpus or size.cpus for size in sizes), default=None),
        memory=max((size.max_memory or size.memory for size in sizes), default=None),
    )


def exactly(sizes: Sequence[Size], wanted: Limits) -> Size | None:
    """Return the first size that has what is `wanted`, if that is anything."""
    if not (wanted.cpus or wanted.memory):
        return None
    nearest = (size.nearest(wanted.cpus, wanted.memory) for size in sizes)
    return next(
        (each for each in nearest if wanted.cpus in (None, each.cpus) and wanted.memory in (None, each.memory)), None
    )


def choose(sizes: Sequence[Size], request: SandboxRequest, default: Limits) -> Size | None:
    """Choose a size for a request that states one. It is a limit, so only `best_effort` may be given another."""
    cpus, memory = request.cpus or default.cpus, request.memory or default.memory

    def distance(size: Size) -> tuple[float, ...]:
        pairs = (size.cpus, request.cpus), (size.memory, request.memory)
        ratios = [has / wanted for has, wanted in pairs if wanted]
        short, over = sum(max(1 - each, 0) for each in ratios), sum(max(each - 1, 0) for each in ratios)
        return short, over, (size.cpus, size.memory) != (cpus, memory), size.cpus, size.memory

    best = min((size.nearest(cpus, memory) for size in sizes), key=distance, default=None)
    if request.limits != "required" or (best and distance(best)[:2] == (0, 0)):
        return best
    stated = [f"cpus {request.cpus:g}"] if request.cpus else []
    stated += [f"memory {format_size(request.memory)}"] if request.memory else []
    known = "; ".join(map(str, sizes)) or "the provider does not say what size its template has"
    advice = "ask for a size that there is, add a template to this backend's `sizes`, or set limits to best_effort"
    raise refused(f"no template gives {' and '.join(stated)} ({known}); {advice}")


class _Build(Model):
    cpus: int = Field(alias="cpuCount", ge=0)
    memory_mb: int = Field(alias="memoryMB", ge=0)
    max_cpus: int | None = Field(default=None, alias="maxCpuCount", ge=0)
    max_memory_mb: int | None = Field(default=None, alias="maxMemoryMB", ge=0)

    def size(self, template: str) -> Size | None:
        """Return None for a template with no build that is ready, whose figures are 0."""
        most = max(self.max_memory_mb or 0, self.memory_mb) * MIB
        size = Size(template, self.cpus, self.memory_mb * MIB, self.max_cpus or None, most)
        return size if size.cpus and size.memory else None


class _Template(Model):
    build: _Build | None = Field(default=None, alias="defaultBuild")


class _Listed(_Build):
    id: str = Field(alias="templateID")
    aliases: list[str] | None = None


class _List(Model):
    templates: list[_Listed]


async def _described(api: Api, template: str) -> Size | None:
    with suppress_status(400, 403, *NOT_SERVED):
        build = read(_Template, await api.get(f"/v2/templates/{quote(template, safe='')}")).build
        return build.size(template) if build else None
    return None


async def look_up(api: Api, templates: Sequence[str], *, is_current: bool) -> dict[str, Size]:
    """Return the sizes that the provider tells. An older service describes only a team's own templates, in a list."""
    found: list[Size | None] = []
    if is_current:
        found += await asyncio.gather(*(_described(api, name) for name in {*templates}))
    else:
        with suppress_status(401, 403, *NOT_SERVED):
            listed = read(_List, {"templates": await api.get("/templates")}).templates
            found += [
                each.size(name) for each in listed for name in (each.id, *(each.aliases or [])) if name in templates
            ]
    return {size.template: size for size in found if size}
