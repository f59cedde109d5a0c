"""Carries a plan out. A step's layer is cached under all that went into it."""

import hashlib
import json
import tarfile
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from sandyard.backends.contract import Driver
from sandyard.concurrency import in_thread, produce
from sandyard.images import deriving
from sandyard.images.archives import END, entry, header
from sandyard.images.manifests import digest_of
from sandyard.model.image import Image
from sandyard.model.request import SandboxRequest
from sandyard.server.control.catalog.image_cache import ImageCache, prepare
from sandyard.server.node.builds import copying, mount_layers, selecting, views
from sandyard.server.node.builds.cache_mounts import Cache, CacheMounts
from sandyard.server.node.builds.copying import Source
from sandyard.server.node.builds.downloads import Fetching, FileFetch
from sandyard.server.node.builds.flights import Flights
from sandyard.server.node.builds.job import Job
from sandyard.server.node.builds.mounts import Mount
from sandyard.server.node.builds.plan import PlannedStage, PlannedStep
from sandyard.server.node.builds.remotes import Download, Remote
from sandyard.server.node.builds.repositories import RepositoryFetch
from sandyard.server.node.builds.running import StepSandboxes
from sandyard.server.node.builds.steps import SCRIPT, Copy, Inline, Run
from sandyard.server.node.builds.views import Node, View
from sandyard.server.node.builds.web import Web
from sandyard.server.node.builds.words import Allowance
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.store.images import ImageRecord

_CACHE_FORMAT = 3

_Make = Callable[[], Awaitable[Image]]
_Scratch = Callable[[], Path]


@dataclass(frozen=True)
class Workshop:
    """What all the builds of a server share."""

    cache: ImageCache
    flights: Flights
    indexes: views.LayerIndexes
    sandboxes: StepSandboxes
    cache_mounts: CacheMounts


@dataclass(frozen=True)
class Site:
    """Where one build's steps run, and the request for each one's sandbox."""

    backend: str
    arch: str
    request: SandboxRequest
    driver: Driver


@dataclass
class _Built:
    """A stage so far."""

    image: Image
    view: View = field(default_factory=View)

    @property
    def files_id(self) -> list[str]:
        return self.image.chain()[-1:]


class Build:
    def __init__(self, job: Job, workshop: Workshop, site: Site, holds: ExitStack, names: Allowance) -> None:
        self._job, self._workshop, self._site, self._holds, self._names = job, workshop, site, holds, names
        self._cache, self._blobs, self._tenant = workshop.cache, workshop.cache.blobs, job.context.tenant
        self._built: dict[PlannedStage, _Built] = {}
        self._conditions = site.request, job.request.secrets, job.request.build_args

    async def _derive(self, parent: Image, layer: Path | None, settings: dict[str, object]) -> Image:
        image = await deriving.derive(self._blobs, parent, layer, settings, self._holds)
        return await self._cache.hold(self._tenant, image, self._holds)

    async def _for_sandbox(self, parent: Image, layer: Path | None, user: str, holds: ExitStack) -> Image:
        """Return an image with no settings but its user, in which a sandbox makes no working folder."""
        bare = await deriving.derive(self._blobs, parent, layer, {"User": user}, holds)
        bare = bare.model_copy(update={"workdir": "", "digest": digest_of(f"bare {bare.digest}".encode())})
        await self._cache.hold(self._tenant, bare, holds)
        if self._job.ending:  # which it would otherwise wait for first
            await prepare(self._site.driver, bare)
        return bare

    async def _view(self, built: _Built) -> View:
        for layer in built.image.layers[built.view.layers :]:
            await in_thread(partial(built.view.add_archive, self._blobs.path(layer.digest), self._workshop.indexes))
        return built.view

    @asynccontextmanager
    async def _room(self) -> AsyncIterator[tuple[_Scratch, Callable[[int], None], int]]:
        """Yield a maker of scratch files, a function that reserves room for more bytes, and the room that there is."""
        async with self._cache.quota.reserve(self._tenant) as reservation:
            total = 0

            def reserve(size: int) -> None:
                nonlocal total
                reservation.grow_image(size, whole=(total := total + size))

            with ExitStack() as files:
                yield lambda: files.enter_context(self._blobs.scratch()), reserve, reservation.left_for_images

    def _name(self, built: _Built, inputs: object) -> str:
        key = json.dumps([_CACHE_FORMAT, built.files_id, inputs], default=asdict)
        return "step/" + hashlib.sha256(key.encode()).hexdigest()

    async def _once(self, built: _Built, name: str, make: _Make) -> Image:
        """Call `make`, unless another build of the tenant's is at this very step."""

        async def take(made: Image) -> Image | None:
            if image := await self._cache.take_first(self._holds, self._tenant, digest=made.digest):
                self._job.say("  cached")
            return image

        if self._job.request.no_cache:
            return await make()
        on_wait = partial(self._job.say, "  waiting for another build, which is at this step")
        key = self._tenant, built.image.arch, name
        return await self._workshop.flights.share(key, self._conditions, make, take, on_wait)

    async def _cached(self, built: _Built, inputs: object, make: _Make) -> Image:
        name = self._name(built, inputs)

        async def earlier() -> Image | None:
            if self._job.request.no_cache:
                return None
            if image := await self._cache.take_first(self._holds, self._tenant, name=name, arch=built.image.arch):
                self._job.say("  cached")
            return image

        async def make_and_keep() -> Image:
            if not (image := await earlier()):  # another build may have ended it during the first look
                self._job.has_changed_store = True
                image = await make()
                await self._cache.keep(ImageRecord(self._tenant, name, "cached", image), self._job.limits)
            return image

        return await earlier() or await self._once(built, name, make_and_keep)

    async def _mounted(self, mount: Mount, planned: PlannedStep) -> Node:
        """Return the files that a mount shows, or starts with."""
        node = None
        if mount.origin:
            view = await self._view(self._built[planned.origins[mount.origin]])
            node = await in_thread(partial(selecting.mounted, view, mount.source, mount.origin, self._names))
        if mount.kind == "bind":
            return node or planned.from_context[mount.source][0][1]
        return mount_layers.folder_for(mount, node, int(time.time()))

    async def _first_files(self, mount: Mount, planned: PlannedStep) -> AsyncGenerator[bytes]:
        async with self._room() as (scratch, _, room):
            await in_thread(partial(copying.write_folder, await self._mounted(mount, planned), path := scratch(), room))
            with path.open("rb") as file:
                async for piece in produce(iter(partial(file.read, 1 << 20), b"")):
                    yield piece

    def _caches(self, mounts: list[Mount], planned: PlannedStep) -> list[Cache]:
        def origin(mount: Mount) -> list[str]:
            return [*self._built[planned.origins[mount.origin]].files_id, mount.source] if mount.origin else []

        caches = (mount for mount in mounts if mount.kind == "cache")
        return [Cache(mount, origin(mount), partial(self._first_files, mount, planned)) for mount in caches]

    async def _run_with_mounts(self, built: _Built, step: Run, planned: PlannedStep) -> Image:
        job, site, below = self._job, self._site, await self._view(built)
        step = replace(step, mounts=mount_layers.placed(step.mounts, below))
        caches = self._workshop.cache_mounts.provided(
            job, site.backend, self._caches(step.mounts, planned), step.mounts
        )
        async with caches as volumes, self._room() as (scratch, reserve, room):
            in_layer = [each for each in step.mounts if each.kind != "secret"]
            in_layer = [each for each in in_layer if all(each.target != volume.path for volume in volumes)]
            contents = [(each.target, await self._mounted(each, planned)) for each in in_layer]
            if step.script:
                contents.append((SCRIPT, views.file_of(step.script, 0o755, scratch())))
            if path := scratch() if contents else None:
                await in_thread(partial(mount_layers.write_mounts, contents, below, path, room))
                reserve(path.stat().st_size)
            targets = [SCRIPT, *(each.target for each in step.mounts if each.target)]
            with ExitStack() as holds:
                image = await self._for_sandbox(built.image, path, step.user, holds)
                async with self._workshop.sandboxes.run(job, site.request, image, step, volumes) as captured:
                    await in_thread(partial(mount_layers.strip_mounts, captured, targets, below, layer := scratch()))
                    return await self._derive(built.image, layer, {})

    async def _run(self, built: _Built, step: Run, planned: PlannedStep, origins: object) -> Image:
        async def make() -> Image:
            if step.mounts or step.script:
                return await self._run_with_mounts(built, step, planned)
            image = await self._for_sandbox(built.image, None, step.user, self._holds)
            async with self._workshop.sandboxes.run(self._job, self._site.request, image, step, []) as layer:
                return await self._derive(built.image, layer, {})

        request, command = self._job.request, step.command
        reach = step.has_network and (request.network, sorted(request.allow or ()))  # some programs exit 0 with none
        given = [mount.id in request.secrets for mount in step.mounts if mount.kind == "secret"]
        inputs = command.command, sorted(command.env.items()), command.cwd, step.user, step.script, reach
        return await self._cached(built, [*inputs, step.mounts, given, planned.context_digest, origins], make)

    async def _start_fetcher(self, stack: AsyncExitStack) -> SandboxConnection:
        """Start a sandbox that has no files and runs nothing, for its network."""
        holds = stack.enter_context(ExitStack())
        with self._blobs.scratch() as layer:
            layer.write_bytes(header(entry("etc", tarfile.DIRTYPE, 0o755)) + END)
            image = await self._for_sandbox(deriving.nothing(self._site.arch), layer, "0", holds)
        return await stack.enter_async_context(self._workshop.sandboxes.started(self._job, self._site.request, image))

    async def _local(self, source: str | Inline, step: Copy, planned: PlannedStep, scratch: _Scratch) -> list[Source]:
        if isinstance(source, Inline):
            return [Source(source.name, views.file_of(source.text, 0o644, scratch()))]
        if step.origin:
            view = await self._view(self._built[planned.origins[step.origin]])
            found = await in_thread(partial(selecting.chosen, view, source, step, self._names))
        else:
            found = planned.from_context[source]
        return [Source(name, node, step.unpacks_local) for name, node in found]

    async def _write(
        self, built: _Built, step: Copy, planned: PlannedStep, fetched: dict[Remote, list[Source]]
    ) -> Image:
        async with self._room() as (scratch, reserve, room):
            sources: list[Source] = []
            for each in step.sources:
                sources += (
                    fetched[each] if isinstance(each, Remote) else await self._local(each, step, planned, scratch)
                )
            layer = await in_thread(partial(copying.write_layer, step, sources, await self._view(built), scratch, room))
            reserve(layer.stat().st_size if layer else 0)
            return await self._derive(built.image, layer, {})

    async def _add_remotes(self, built: _Built, step: Copy, planned: PlannedStep, inputs: object) -> Image:
        """Ask what each URL holds now, and fetch it unless the step is cached for that."""
        async with self._room() as (scratch, reserve, room), AsyncExitStack() as stack:
            web = Web(partial(self._start_fetcher, stack))
            fetching = Fetching(web, self._job.request.secret_values(), scratch, reserve, room, stack)
            fetches = {
                each: FileFetch(each, fetching) if isinstance(each, Download) else RepositoryFetch(each, fetching)
                for each in step.sources
                if isinstance(each, Remote)
            }

            async def make() -> Image:
                fetched = {}
                for remote, fetch in fetches.items():
                    with web.explained(remote.url):
                        found = [await fetch.files()]
                    found = await in_thread(partial(selecting.without_excluded, found, step, self._names))
                    fetched[remote] = [Source(name, node, step.unpacks_downloads) for name, node in found]
                return await self._write(built, step, planned, fetched)

            versions = []
            for remote, fetch in fetches.items():
                with web.explained(remote.url):
                    versions.append(await fetch.version())
            return await self._cached(built, [inputs, versions], make)

    async def _step(self, built: _Built, step: Run | Copy, planned: PlannedStep) -> Image:
        origins = [self._built[stage].files_id for stage in planned.origins.values()]
        if isinstance(step, Run):
            return await self._run(built, step, planned, origins)
        inputs = step, planned.context_digest, origins
        if any(isinstance(each, Remote) for each in step.sources):
            request = self._job.request  # what a URL gives depends on who asks, and this name is only in memory
            asker = request.network, sorted(request.allow or ()), sorted(request.secrets.items())
            name = self._name(built, ["remotes", inputs, asker])
            return await self._once(built, name, partial(self._add_remotes, built, step, planned, inputs))
        return await self._cached(built, inputs, partial(self._write, built, step, planned, {}))

    async def _stage(self, stage: PlannedStage) -> _Built:
        if stage not in self._built:
            built = _Built(
                (await self._stage(stage.base)).image if isinstance(stage.base, PlannedStage) else stage.base
            )
            for number, planned in enumerate(stage.steps, 1):
                for origin in planned.origins.values():
                    await self._stage(origin)
                self._job.say(f"[{stage.title} {number}/{len(stage.steps)}] {planned.instruction}")
                if planned.step:
                    with planned.instruction.blamed():
                        built.image = await self._step(built, planned.step, planned)
            self._built[stage] = built
        return self._built[stage]

    async def image(self, last: PlannedStage) -> Image:
        built = await self._stage(last)
        return await self._derive(
            built.image, None, {key: value for key, value in last.settings.config.items() if value}
        )
