"""Works a Dockerfile out in full before any step runs: its base images, its variables, its config and its steps."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sandyard.concurrency import in_thread
from sandyard.images import deriving
from sandyard.model.base import suggest
from sandyard.model.catalog import MAX_DOCKERFILE, BuildRequest
from sandyard.model.errors import invalid
from sandyard.model.image import Image, Reference
from sandyard.model.network import Target
from sandyard.model.validation import go_arch, normalize_arch
from sandyard.server.control.catalog.images import check_portable
from sandyard.server.node.builds import dockerfile, remotes, repositories, selecting, steps, views
from sandyard.server.node.builds.dockerfile import Instruction, Stage
from sandyard.server.node.builds.remotes import Remote, Repository
from sandyard.server.node.builds.settings import Budget, Settings
from sandyard.server.node.builds.steps import Copy, Run, Step
from sandyard.server.node.builds.views import Node, View

Files = list[tuple[str, Node]]


@dataclass(frozen=True)
class Surroundings:
    """What a plan needs to know of the server. `check_reach` raises `ValueError` for what no step could reach."""

    arch: str
    obtain: Callable[[Reference, str | None], Awaitable[Image]]
    config_of: Callable[[Image], dict[str, Any]]
    emulates: Callable[[str], Awaitable[bool]]
    check_reach: Callable[[Target], None]


@dataclass
class PlannedStep:
    instruction: Instruction
    step: Step | None  # None if it changes only the config
    from_context: dict[str, Files] = field(default_factory=dict)  # by the source's path
    context_digest: str = ""  # of those
    origins: dict[str, "PlannedStage"] = field(default_factory=dict)  # by the name in `from`


@dataclass(eq=False)
class PlannedStage:
    """A stage, or with no steps an image that a stage takes files from."""

    base: "Image | PlannedStage"
    settings: Settings  # as they are at its end
    title: str = ""
    steps: list[PlannedStep] = field(default_factory=list)  # the first is its FROM

    @property
    def is_empty(self) -> bool:
        below = self.base.is_empty if isinstance(self.base, PlannedStage) else not self.base.layers
        return below and not any(each.step for each in self.steps)

    @property
    def least_layers(self) -> int:
        below = self.base.least_layers if isinstance(self.base, PlannedStage) else len(self.base.layers)
        return below + sum(isinstance(each.step, Run) or any(each.from_context.values()) for each in self.steps)


def _predefined(arch: str, target: str | None) -> dict[str, str]:
    machine = {"PLATFORM": f"linux/{go_arch(arch)}", "OS": "linux", "ARCH": go_arch(arch)}
    machine |= {"OSVERSION": "", "VARIANT": ""}
    sides = {side + key: value for side in ("BUILD", "TARGET") for key, value in machine.items()}
    return sides | {"TARGETSTAGE": target or "default"}


def _triggers(config: dict[str, Any], start: Instruction) -> list[Instruction]:
    """Take the base's ONBUILD steps out of its config."""
    stated = config.pop("OnBuild", [])
    if not (isinstance(stated, list) and all(isinstance(each, str) for each in stated)):
        raise ValueError("its image's ONBUILD steps are not a list of instructions")
    if len(stated) > dockerfile.MAX_INSTRUCTIONS or sum(map(len, stated)) > MAX_DOCKERFILE:
        raise ValueError("its image's ONBUILD steps are over the limits of a Dockerfile")
    return [dockerfile.trigger(each, start) for each in stated]


def _origins(step: Step | None) -> list[str]:
    named = [each.origin for each in step.mounts] if isinstance(step, Run) else [step.origin] if step else []
    return [name for name in named if name]


class Planner:
    def __init__(
        self, request: BuildRequest, read: tuple[list[Instruction], list[Stage]], context: View, around: Surroundings
    ) -> None:
        self._request, self._context, self._around = request, context, around
        self._first, self._stages = read
        self._secrets = request.secret_values()
        self.budget = Budget()
        self._global = Settings({}, request.build_args, {}, self.budget)
        predefined = _predefined(around.arch, request.target or self._stages[-1].name)
        self._global.args = {name: request.build_args.get(name, value) for name, value in predefined.items()}
        self._planned: dict[int | tuple[str, str | None], PlannedStage] = {}

    def _stage_index(self, name: str, current: int) -> int | None:
        """Return the index of the stage that a name or a number stands for, or None for an image's name."""
        if re.fullmatch("[+-]?[0-9]{1,18}", name):
            return int(name)
        named = [index for index, stage in enumerate(self._stages) if stage.name == name.lower()]
        return max((index for index in named if index < current), default=next(iter(named), None))

    async def _source(self, name: str, current: int, arch: str | None = None, *, is_base: bool = False) -> PlannedStage:
        """Return an earlier stage, or an image. Only a stage's base may have its name, as in `FROM node AS node`."""
        index = self._stage_index(name, current)
        if index is not None and 0 <= index < current:
            return await self._stage(index)
        if index is not None and not (is_base and name.lower() == self._stages[current].name):
            problem = f"there is no stage {name[:80]} before this one"
            if index == current:
                problem = f"stage {name[:80]} cannot use itself; name an earlier stage, or start a new one with FROM"
            if name[0].isalpha():
                problem += f"; for the image, write {name[:80].lower()}:latest"
            raise ValueError(problem)
        if (name, arch) not in self._planned:
            if name == "scratch":
                image = deriving.nothing(arch or self._around.arch)
            else:
                image = await self._around.obtain(Reference.parse(name), arch)
            check_portable(image, name, "built on")
            config = self._around.config_of(image) if image.config_digest else {"WorkingDir": "/"}  # as Docker has it
            self._planned[name, arch] = PlannedStage(image, Settings(config, {}, {}, self.budget))
        return self._planned[name, arch]

    def _check_run(self, run: Run, planned: PlannedStep) -> None:
        for mount in run.mounts:
            if mount.kind == "bind" and not mount.origin:
                node = selecting.mounted(self._context, mount.source, None, self.budget.names)
                planned.from_context[mount.source] = [("", node)]
            elif mount.is_required and mount.id not in self._secrets:
                raise ValueError(f"it requires the secret {mount.id[:80]}; give it with --secret id={mount.id[:80]}")
            if mount.variable and b"\0" in self._secrets.get(mount.id, b""):
                raise ValueError(f"the secret {mount.id[:80]} holds a NUL byte, so it cannot be a variable")

    def _check_copy(self, copy: Copy, planned: PlannedStep) -> None:
        for source in copy.sources:
            if isinstance(source, Remote):
                self._around.check_reach(remotes.target_of(source.url))
                if isinstance(source, Repository):
                    repositories.program()
            elif isinstance(source, str) and not copy.origin:
                planned.from_context[source] = selecting.chosen(self._context, source, copy, self.budget.names)

    def _work_out(self, stage: Stage, planned: PlannedStage) -> None:
        with stage.start.blamed():
            triggers = _triggers(planned.settings.config, stage.start)
            self.budget.triggers.spend(len(triggers))
        for instruction in (*triggers, *stage.steps):
            with instruction.blamed():
                made = PlannedStep(instruction, steps.step_of(instruction, planned.settings))
                if isinstance(made.step, Run):
                    self._check_run(made.step, made)
                    if planned.is_empty and not made.step.mounts:
                        raise ValueError("there is no program to run in an empty image")
                elif made.step:
                    self._check_copy(made.step, made)
                made.context_digest = views.digest_of([each for found in made.from_context.values() for each in found])
                planned.steps.append(made)
                if made.step and planned.least_layers > deriving.MOST_LAYERS:
                    raise ValueError(f"the image would have more than {deriving.MOST_LAYERS} layers; join some steps")

    async def _begin(self, stage: Stage, index: int) -> PlannedStage:
        platform = self._global.expand(stage.start, stage.start.flag("platform") or "")
        arch = normalize_arch(platform) if platform not in ("", "linux") else None
        if arch and arch != self._around.arch and not await self._around.emulates(arch):
            problem = f"it can be built only for {self._around.arch}, not {platform[:40]}"
            raise stage.start.error(problem, unsupported=True)
        if not (name := self._global.expand(stage.start, stage.base)):
            raise ValueError(f"{stage.base[:80]} is empty; give it a value with --build-arg")
        base = await self._source(name, index, arch, is_base=True)
        settings = Settings(base.settings.config, self._request.build_args, self._global.args, self.budget)
        settings.add_path()
        settings.args |= base.settings.args
        return PlannedStage(base, settings, stage.name or f"stage {index}", [PlannedStep(stage.start, None)])

    async def _stage(self, index: int) -> PlannedStage:
        if index not in self._planned:
            stage = self._stages[index]
            with stage.start.blamed():
                planned = await self._begin(stage, index)
            await in_thread(partial(self._work_out, stage, planned))
            for each in planned.steps:
                with each.instruction.blamed():
                    each.origins = {name: await self._source(name, index) for name in _origins(each.step)}
            self._planned[index] = planned
        return self._planned[index]

    def _read_global_arguments(self) -> None:
        for step in self._first:
            with step.blamed():
                self._global.apply(step)

    async def plan(self) -> PlannedStage:
        """Plan the last stage, or the target, and only the stages that it needs."""
        if self._first:
            await in_thread(self._read_global_arguments)
        indexes = {stage.name: index for index, stage in enumerate(self._stages) if stage.name}
        if (target := self._request.target) and target.lower() not in indexes:
            raise invalid(f"there is no stage {target!r}; {suggest(target, indexes) if indexes else 'none has a name'}")
        return await self._stage(indexes[target.lower()] if target else len(self._stages) - 1)
