"""One build: its stages and their steps. A step's layer is cached under all that went into it."""

import hashlib
import json
import posixpath
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sandyard.catalog.building import copying, dockerfile, views
from sandyard.catalog.building.copying import Copy
from sandyard.catalog.building.dockerfile import Instruction, Stage
from sandyard.catalog.building.settings import Settings
from sandyard.catalog.building.views import View
from sandyard.catalog.images import on_base
from sandyard.concurrency import in_thread
from sandyard.images import deriving
from sandyard.images.cache import ImageCache
from sandyard.images.manifests import digest_of
from sandyard.model.base import suggest
from sandyard.model.catalog import BuildRequest
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.image import Image, Reference
from sandyard.model.process import Command
from sandyard.model.validation import go_arch, normalize_arch, parse
from sandyard.store.images import ImageRecord


@dataclass(frozen=True)
class Site:
    """What a build gets from the server. `run` gives the layer that a command leaves on an image."""

    tenant: str
    arch: str
    cache: ImageCache
    holds: ExitStack
    say: Callable[[str], None]
    obtain: Callable[[Reference], Awaitable[Image]]
    run: Callable[[Image, Command], AbstractAsyncContextManager[Path]]


@dataclass
class _Made:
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
    def __init__(self, request: BuildRequest, context: View, site: Site) -> None:
        self._request, self._context, self._site, self._blobs = request, context, site, site.cache.blobs
        first, self._stages = dockerfile.read(request.dockerfile)
        machine = {"PLATFORM": f"linux/{go_arch(site.arch)}", "OS": "linux", "ARCH": go_arch(site.arch)}
        self._global = Settings({}, request.build_args, {})
        self._global.args = {side + key: value for side in ("BUILD", "TARGET") for key, value in machine.items()}
        for step in first:
            with _at(step):
                self._global.apply(step)
        self._made: dict[int, _Made] = {}

    async def _derive(self, parent: Image, layer: Path | None, settings: dict[str, object]) -> Image:
        image = await deriving.derive(self._blobs, parent, layer, settings, self._site.holds)
        return await self._site.cache.hold(image, self._site.holds)

    async def _view(self, made: _Made) -> View:
        for layer in made.image.layers[made.view.layers :]:
            await in_thread(partial(made.view.add_archive, self._blobs.path(layer.digest)))
        return made.view

    async def _source(self, name: str, before: int) -> _Made:
        """An earlier stage, or an image."""
        for index, stage in enumerate(self._stages[:before]):
            if name.lower() in (stage.name, str(index)):
                return await self._stage(index)
        if name.isdigit() or any(stage.name == name.lower() for stage in self._stages[before + 1 :]):
            raise ValueError(f"there is no stage {name[:80]} before this one")
        image = (
            deriving.nothing(self._site.arch) if name == "scratch" else await self._site.obtain(Reference.parse(name))
        )
        if image.over:
            raise on_base(name, "built on")
        return _Made(image, Settings(deriving.settings_of(image, self._blobs), {}, {}))

    async def _cached(self, made: _Made, inputs: object, make: Callable[[], Awaitable[Image]]) -> None:
        site = self._site
        name = "step/" + hashlib.sha256(json.dumps([made.image.chain()[-1:], inputs]).encode()).hexdigest()
        wanted = {"tenant": site.tenant, "name": name, "arch": site.arch}
        if not self._request.no_cache and (image := await site.cache.take_first(site.holds, **wanted)):
            site.say("  cached\n")
        else:
            image = await make()
            await site.cache.keep(ImageRecord(site.tenant, name, "cached", image, time.time(), time.time()))
        made.image = image

    async def _run(self, made: _Made, step: Instruction) -> None:
        settings = made.settings
        command = parse(
            Command, {"command": settings.command(step), "env": settings.variables, "cwd": settings.workdir}
        )

        async def make() -> Image:
            bare = await deriving.derive(self._blobs, made.image, None, {"User": settings.user}, self._site.holds)
            bare = bare.model_copy(update={"workdir": "", "digest": digest_of(f"bare {bare.digest}".encode())})
            async with self._site.run(await self._site.cache.hold(bare, self._site.holds), command) as layer:
                return await self._derive(made.image, layer, {})

        if not made.image.layers:
            raise ValueError("there is no program to run in an empty image")
        reach = self._request.network, sorted(self._request.allow or ())  # some programs exit 0 with none
        inputs = command.command, sorted(command.env.items()), command.cwd, settings.user, reach
        await self._cached(made, inputs, make)

    async def _write(self, made: _Made, inputs: object, copy: Callable[[], Awaitable[Copy]]) -> None:
        async def make() -> Image:
            with ExitStack() as files:
                job = await copy(), await self._view(made), lambda: files.enter_context(self._blobs.scratch())
                room = await self._site.cache.room()
                return await self._derive(made.image, await in_thread(partial(copying.write_layer, *job, room)), {})

        await self._cached(made, inputs, make)

    async def _copy(self, made: _Made, step: Instruction, index: int) -> None:
        settings = made.settings
        flags = {key: settings.expand(step, value) for key, value in step.flags.items()}
        *patterns, destination = settings.words(step)
        if not patterns or not destination:
            raise ValueError("write one or more sources, and then the destination")
        if "chmod" in flags and not re.fullmatch("0?[0-7]{3,4}", flags["chmod"]):
            raise ValueError("--chmod takes an octal number, such as 755")
        other = await self._source(flags["from"], index) if "from" in flags else None
        destination = posixpath.join(settings.workdir, destination + "/" * (posixpath.basename(destination) == "."))

        def chosen(view: View) -> list[tuple[str, views.Node]]:
            found = []
            for pattern in patterns:
                found += (matches := view.matching(pattern))
                if not matches and not re.search(r"[*?[]", pattern):
                    where = flags["from"] if other else "the context, or .dockerignore leaves it out"
                    raise ValueError(f"{pattern[:200]!r} is not in {where}")
            return found

        async def copy() -> Copy:
            sources = chosen(await self._view(other) if other else self._context)
            mode = int(flags["chmod"], 8) if "chmod" in flags else None
            return Copy(sources, destination if sources else "/", flags.get("chown"), mode, step.name == "ADD")

        contents = (
            other.image.chain()[-1:] if other else await in_thread(lambda: views.digest_of(chosen(self._context)))
        )
        await self._write(made, [step.name, patterns, destination, flags, contents], copy)

    async def _step(self, made: _Made, step: Instruction, index: int) -> None:
        if step.name == "RUN":
            await self._run(made, step)
        elif step.name in ("COPY", "ADD"):
            await self._copy(made, step, index)
        else:
            made.settings.apply(step)
        if step.name == "WORKDIR":

            async def folder() -> Copy:
                return Copy([], made.settings.workdir, made.settings.user)

            await self._write(made, [step.name, made.settings.workdir, made.settings.user], folder)

    async def _begin(self, stage: Stage, index: int) -> _Made:
        platform = self._global.expand(stage.start, stage.start.flags.get("platform", self._site.arch))
        if normalize_arch(platform) != self._site.arch:
            raise stage.start.error(
                f"it can be built only for {self._site.arch}, not {platform[:40]}", unsupported=True
            )
        base = await self._source(self._global.expand(stage.start, stage.base), index)
        if base.settings.config.get("OnBuild"):
            raise stage.start.error("its image has ONBUILD steps, which are not supported", unsupported=True)
        (settings := Settings(base.settings.config, self._request.build_args, self._global.args)).add_path()
        settings.args |= base.settings.args
        if not base.image.config_digest:  # as Docker has it for `scratch`
            settings.config.setdefault("WorkingDir", "/")
        return _Made(base.image, settings)

    async def _stage(self, index: int) -> _Made:
        if index not in self._made:
            stage = self._stages[index]
            with _at(stage.start):
                made = await self._begin(stage, index)
            for number, step in enumerate((stage.start, *stage.steps)):
                self._site.say(f"[{stage.name or f'stage {index}'} {number + 1}/{len(stage.steps) + 1}] {step}\n")
                if number:
                    with _at(step):
                        await self._step(made, step, index)
            self._made[index] = made
        return self._made[index]

    async def image(self) -> Image:
        """Only the stages that the last one, or the target, needs are built."""
        names, target = [stage.name for stage in self._stages], self._request.target
        if target and target.lower() not in names:
            known = [name for name in names if name]
            raise invalid(f"there is no stage {target!r}; {suggest(target, known) if known else 'none has a name'}")
        made = await self._stage(names.index(target.lower()) if target else len(names) - 1)
        return await self._derive(
            made.image, None, {key: value for key, value in made.settings.config.items() if value}
        )
