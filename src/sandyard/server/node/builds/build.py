"""One build: its stages and their steps. A step's layer is cached under all that went into it."""

import hashlib
import json
import posixpath
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sandyard.concurrency import in_thread
from sandyard.images import deriving
from sandyard.images.manifests import digest_of
from sandyard.model.base import suggest
from sandyard.model.catalog import BuildRequest
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.image import Image, Reference
from sandyard.model.process import Command
from sandyard.model.storage import StorageLimits
from sandyard.model.validation import check_path, go_arch, normalize_arch, parse
from sandyard.server.control.catalog.image_cache import ImageCache
from sandyard.server.control.catalog.images import check_portable
from sandyard.server.node.builds import copying, dockerfile, views
from sandyard.server.node.builds.copying import Copy
from sandyard.server.node.builds.dockerfile import Instruction, Stage
from sandyard.server.node.builds.settings import Budget, Settings
from sandyard.server.node.builds.views import View
from sandyard.server.store.images import ImageRecord

_CACHE_FORMAT = 2  # steps that were cached under the first had lost ACLs and exact times


@dataclass(frozen=True)
class BuildHost:
    """What a build gets from the server. `run` gives the layer that a command leaves on an image."""

    limits: StorageLimits
    arch: str
    cache: ImageCache
    holds: ExitStack
    log: Callable[[str], None]
    obtain: Callable[[Reference, str | None], Awaitable[Image]]
    run: Callable[[Image, Command], AbstractAsyncContextManager[Path]]
    emulates: Callable[[str], Awaitable[bool]]


@dataclass
class _StageState:
    image: Image
    settings: Settings
    view: View = field(default_factory=View)


@contextmanager
def _at(step: Instruction) -> Iterator[None]:
    try:
        yield
    except SandyardError as error:
        if error.subtype == "sandbox_expired":
            error.message = "it ran out of time; give a longer --step-timeout"
        if "line" not in error.details:
            error.message = f"Dockerfile line {step.line}, {step.name}: {error.message}"
            error.details |= {"line": step.line, "instruction": step.name}
        raise
    except (ValueError, EOFError) as error:
        raise step.error(error) from None


class Build:
    def __init__(self, request: BuildRequest, context: View, host: BuildHost) -> None:
        self._request, self._context, self._host, self._blobs = request, context, host, host.cache.blobs
        first, self._stages = dockerfile.read(request.dockerfile)
        machine = {"PLATFORM": f"linux/{go_arch(host.arch)}", "OS": "linux", "ARCH": go_arch(host.arch)}
        self._tenant = host.limits.tenant
        self._budget = Budget()
        self._global = Settings({}, request.build_args, {}, self._budget)
        self._global.args = {side + key: value for side in ("BUILD", "TARGET") for key, value in machine.items()}
        for step in first:
            with _at(step):
                self._global.apply(step)
        self._made: dict[int, _StageState] = {}

    async def _derive(self, parent: Image, layer: Path | None, settings: dict[str, object]) -> Image:
        image = await deriving.derive(self._blobs, parent, layer, settings, self._host.holds)
        return await self._host.cache.hold(self._tenant, image, self._host.holds)

    async def _view(self, made: _StageState) -> View:
        for layer in made.image.layers[made.view.layers :]:
            await in_thread(partial(made.view.add_archive, self._blobs.path(layer.digest)))
        return made.view

    def _stage_index(self, name: str) -> int | None:
        """Return the index of the stage that a name or a number stands for, or None for an image's name."""
        if re.fullmatch("[+-]?[0-9]{1,18}", name):
            return int(name)
        return next((index for index, stage in enumerate(self._stages) if stage.name == name.lower()), None)

    async def _source(self, name: str, current: int, arch: str | None = None, *, is_base: bool = False) -> _StageState:
        """Return an earlier stage, or an image. Only a stage's base may have its name, as in `FROM node AS node`."""
        index = self._stage_index(name)
        if index is not None and 0 <= index < current:
            return await self._stage(index)
        if index is not None and not (is_base and name.lower() == self._stages[current].name):
            problem = f"there is no stage {name[:80]} before this one"
            if index == current:
                problem = f"stage {name[:80]} cannot use itself; name an earlier stage, or start a new one with FROM"
            if name[0].isalpha():
                problem += f"; for the image, write {name[:80].lower()}:latest"
            raise ValueError(problem)
        if name == "scratch":
            image = deriving.nothing(arch or self._host.arch)
        else:
            image = await self._host.obtain(Reference.parse(name), arch)
        check_portable(image, name, "built on")
        return _StageState(image, Settings(deriving.settings_of(image, self._blobs), {}, {}, self._budget))

    async def _cached(self, made: _StageState, inputs: object, make: Callable[[], Awaitable[Image]]) -> None:
        host = self._host
        key = json.dumps([_CACHE_FORMAT, made.image.chain()[-1:], inputs])
        name = "step/" + hashlib.sha256(key.encode()).hexdigest()
        wanted = {"name": name, "arch": made.image.arch}
        if not self._request.no_cache and (image := await host.cache.take_first(host.holds, self._tenant, **wanted)):
            host.log("  cached\n")
        else:
            image = await make()
            await host.cache.keep(ImageRecord(self._tenant, name, "cached", image), host.limits)
        made.image = image

    async def _run(self, made: _StageState, step: Instruction) -> None:
        settings = made.settings
        argv = settings.command(step)
        command = parse(Command, {"command": argv, "env": settings.variables, "cwd": settings.workdir})

        async def make() -> Image:
            bare = await deriving.derive(self._blobs, made.image, None, {"User": settings.user}, self._host.holds)
            bare = bare.model_copy(update={"workdir": "", "digest": digest_of(f"bare {bare.digest}".encode())})
            await self._host.cache.hold(self._tenant, bare, self._host.holds)
            async with self._host.run(bare, command) as layer:
                return await self._derive(made.image, layer, {})

        if not made.image.layers:
            raise ValueError("there is no program to run in an empty image")
        reach = self._request.network, sorted(self._request.allow or ())  # some programs exit 0 with none
        inputs = command.command, sorted(command.env.items()), command.cwd, settings.user, reach
        await self._cached(made, inputs, make)

    async def _write(self, made: _StageState, inputs: object, copy: Callable[[], Awaitable[Copy]]) -> None:
        async def make() -> Image:
            with ExitStack() as files:
                job = await copy(), await self._view(made), lambda: files.enter_context(self._blobs.scratch())
                async with self._host.cache.quota.reserve(self._tenant) as reservation:
                    layer = await in_thread(partial(copying.write_layer, *job, reservation.left_for_images))
                    reservation.grow_image(layer.stat().st_size if layer else 0, whole=0)
                    return await self._derive(made.image, layer, {})

        await self._cached(made, inputs, make)

    async def _copy(self, made: _StageState, step: Instruction, index: int) -> None:
        settings = made.settings
        flags = {key: settings.expand(step, value) for key, value in step.flags.items()}
        *patterns, destination = settings.words(step)
        if not patterns or not destination:
            raise ValueError("write one or more sources, and then the destination")
        if "chmod" in flags and not re.fullmatch("0?[0-7]{3,4}", flags["chmod"]):
            raise ValueError("--chmod takes an octal number, such as 755")
        other = await self._source(flags["from"], index) if "from" in flags else None
        if posixpath.basename(destination) == ".":
            destination += "/"
        destination = posixpath.join(settings.workdir, destination)

        def chosen(view: View) -> list[tuple[str, views.Node]]:
            found = []
            for pattern in patterns:
                matches = view.matching(check_path(pattern or "."), self._budget.names.spend)
                found += matches
                for _, node in matches:
                    self._budget.names.spend(sum(1 for _ in node.below()))
                if not matches and not re.search(r"[*?[]", pattern):
                    where = flags["from"] if other else "the context, or .dockerignore leaves it out"
                    raise ValueError(f"{pattern[:200]!r} is not in {where}")
            return found

        async def copy() -> Copy:
            sources = await in_thread(partial(chosen, await self._view(other) if other else self._context))
            mode = int(flags["chmod"], 8) if "chmod" in flags else None
            return Copy(sources, destination if sources else "/", flags.get("chown"), mode, step.name == "ADD")

        files = other.image.chain()[-1:] if other else await in_thread(lambda: views.digest_of(chosen(self._context)))
        await self._write(made, [step.name, patterns, destination, flags, files], copy)

    async def _step(self, made: _StageState, step: Instruction, index: int) -> None:
        if step.name == "RUN":
            await self._run(made, step)
        elif step.name in ("COPY", "ADD"):
            await self._copy(made, step, index)
        else:
            await in_thread(partial(made.settings.apply, step))
        if step.name == "WORKDIR":

            async def folder() -> Copy:
                return Copy([], made.settings.workdir, made.settings.user)

            await self._write(made, [step.name, made.settings.workdir, made.settings.user], folder)

    async def _begin(self, stage: Stage, index: int) -> _StageState:
        platform = self._global.expand(stage.start, stage.start.flags.get("platform", self._host.arch))
        if (arch := normalize_arch(platform)) != self._host.arch and not await self._host.emulates(arch):
            problem = f"it can be built only for {self._host.arch}, not {platform[:40]}"
            raise stage.start.error(problem, unsupported=True)
        stated = arch if "platform" in stage.start.flags else None
        base = await self._source(self._global.expand(stage.start, stage.base), index, stated, is_base=True)
        if base.settings.config.get("OnBuild"):
            raise stage.start.error("its image has ONBUILD steps, which are not supported", unsupported=True)
        settings = Settings(base.settings.config, self._request.build_args, self._global.args, self._budget)
        settings.add_path()
        settings.args |= base.settings.args
        if not base.image.config_digest:  # as Docker has it for `scratch`
            settings.config.setdefault("WorkingDir", "/")
        return _StageState(base.image, settings)

    async def _stage(self, index: int) -> _StageState:
        if index not in self._made:
            stage = self._stages[index]
            with _at(stage.start):
                made = await self._begin(stage, index)
            for number, step in enumerate((stage.start, *stage.steps)):
                self._host.log(f"[{stage.name or f'stage {index}'} {number + 1}/{len(stage.steps) + 1}] {step}\n")
                if number:
                    with _at(step):
                        await self._step(made, step, index)
            self._made[index] = made
        return self._made[index]

    async def image(self) -> Image:
        """Build the last stage, or the target, and only the stages that it needs."""
        names, target = [stage.name for stage in self._stages], self._request.target
        if target and target.lower() not in names:
            known = [name for name in names if name]
            raise invalid(f"there is no stage {target!r}; {suggest(target, known) if known else 'none has a name'}")
        made = await self._stage(names.index(target.lower()) if target else len(names) - 1)
        config = {key: value for key, value in made.settings.config.items() if value}
        return await self._derive(made.image, None, config)
