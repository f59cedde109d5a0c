"""Implements the driver contract for `docker`: starts containers with the guest in them, and removes them."""

import io
import json
import secrets
import tarfile
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from sandyard.backends import redirect
from sandyard.backends.contained import GUEST, ID_LABEL, RESULTS, ProbeCache, guest_unreachable, with_effect
from sandyard.backends.contract import (
    Alive,
    BackendError,
    Driver,
    Ended,
    Gateway,
    Installation,
    Pausing,
    Stopping,
    refused,
)
from sandyard.backends.docker import container, probe
from sandyard.backends.docker.attaching import Containers
from sandyard.backends.docker.attributes import restore_root
from sandyard.backends.docker.changes import Changes
from sandyard.backends.docker.container import name_of
from sandyard.backends.docker.emulation import Emulators
from sandyard.backends.docker.engine import Engine, EngineError, attach
from sandyard.backends.docker.folders import Folders
from sandyard.backends.docker.helpers import NETWORK_HELPER, send_netlink
from sandyard.backends.docker.images import EngineImages
from sandyard.backends.docker.options import DockerOptions, locate
from sandyard.backends.docker.stacks import EngineStacks
from sandyard.backends.limits import defaults_for, granted, with_memory_watched
from sandyard.backends.statuses import suppress_status
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import EXIT_DEADLINE
from sandyard.guest.results import MAX_SIZE
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.container import Member
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance, PlaneLostError
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.retrying import Backoff

_RESTARTS = Backoff(first=0.4, longest=1, tries=3)


class DockerDriver(Driver, Stopping):
    Options = DockerOptions
    late_create = 120

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, DockerOptions)
        self._installation = installation
        self._options = options
        self.default_limits = options.defaults
        self.engine = Engine(options, installation.mark)
        self._planes: dict[str, GuestPlane] = {}
        self._probed = ProbeCache(self._probe)
        self.stopping: Stopping = self
        self.pausing = _Pausing(self)
        self.gateway: Gateway = _Gateway(self)
        self.attaching = Containers(self.engine)
        self.images: EngineImages = EngineImages(self.engine, installation.blobs)
        self.snapshots: Changes = Changes(self.engine, self.images, self.guest_of)
        self.volumes: Folders = Folders(self.engine, self.images, self.create)
        self.stacks: EngineStacks = EngineStacks(self.engine, self.create)
        self.emulation: Emulators = Emulators(self.engine, self.images)

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        return options if options.get("host") else locate(str(options.get("context") or ""), environment) | options

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        if refresh:
            self.emulation.forget()
        return await self._probed.get(refresh=refresh)

    async def host(self) -> str | None:
        return probe.identity_of(await self.engine.info())

    async def _probe(self) -> Capabilities:
        info: Mapping[str, Any] = {}
        try:
            info = await self.engine.info()
            probed = probe.capabilities_of(self._options, info)
        except BackendError as error:
            probed = probe.unreachable(self._options, getattr(error, "words", str(error)))
        # An engine that is down offers every feature, so that a request is told that it is down, not that it is unfit.
        is_down = probed.problem is not None
        for feature in (self.stopping, self.snapshots, self.volumes):
            feature.available = is_down or probe.keeps_files(self._options, info, probed.isolation)
        self.gateway.available = self.stacks.available = is_down or Network.OPEN in probed.networks
        return probed

    async def _image(self, image: Image | str, native: str, wanted: str | None) -> tuple[Image, str]:
        """Return the image, and the name that the engine knows it by."""
        if isinstance(image, Image):
            await self.images.prepare_image(image)
            return image, self.images.tag_of(image)
        if not (own := await self.images.own_image(image)):
            why = "the engine no longer has it"
        elif wanted and (own.arch or native) != wanted:
            why = f"it is built for {own.arch}, and {wanted} was asked for"
        elif own.arch in (native, "") or await self.emulation.emulates(own.arch):
            return own, own.config_digest
        else:
            why = f"it is built for {own.arch}, and the engine runs {native}"
            why += f"; {self.emulation.no_emulator(own.arch)}" if own.arch in ("x86_64", "aarch64") else ""
        raise BackendError(FailureCategory.IMAGE_FAILURE, f"image {image}: {why}", effect="none")

    async def create(
        self,
        sandbox_id: str,
        request: SandboxRequest,
        image: Image | str | None,
        folders: Sequence[Folder] = (),
        member: Member | None = None,
    ) -> Instance:
        assert image
        is_own = isinstance(image, str)
        capabilities = await self.capabilities()
        if problem := capabilities.problem:
            raise refused(problem.detail)
        default = defaults_for(request, self.default_limits, capabilities.host_limits)
        limits = with_memory_watched(granted(request, default, capabilities.max_limits), request, default)
        try:
            host = probe.identity_of(info := await self.engine.info())
            image, name = await self._image(image, capabilities.arch, request.arch)
            image = image.with_default_workdir(request.default_workdir)
            image = member.container.applied_to(image) if member else image
            specification = container.specification(
                request,
                limits,
                image=name,
                user=image.user,
                workdir=image.workdir,
                runtime=self._options.runtime,
                engine=info,
                min_free_disk=self._installation.min_free_disk(),
                volumes=[(await self.volumes.volume_of(folder.key), folder) for folder in folders],
                member=member,
            )
            async with self.stacks.locks(member.stack_id) if member else nullcontext():
                if member:
                    specification = container.as_service(specification, member, await self.stacks.binds(member))
                await self._add_container(sandbox_id, specification)
            deadline = await self._boot(sandbox_id, specification, capabilities.arch, request.ttl, member)
            async with self.guest_of(sandbox_id) as plane:
                await restore_root(image, self._installation.blobs, plane)
        except BackendError:
            self._probed.forget()
            raise
        emulated = {} if image.arch in (capabilities.arch, "") else {"emulated": image.arch}
        return Instance(
            handle={"version": 1, "container": name_of(sandbox_id), **emulated},
            expires_at=deadline,
            limits=limits,
            env=image.env,
            user=image.user,
            workdir=image.workdir or "/",
            image_digest=image.digest,
            own_image=name if is_own else None,
            host=host,
            startup=image.startup,
        )

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        runtime = f"the runtime {self._options.runtime}" if self._options.runtime else "its default runtime"
        shared = ["its root is the host's, unless the engine is rootless or remaps users"]
        return Assurances(
            boundary=f"a container of the engine at {self._options.host}, under {runtime}, with no mount from the host",
            reaping="its guest exits, which ends the container; the next server removes that",
            risks=["whoever can use the engine can enter it", *(shared if isolation == Isolation.CONTAINER else [])],
        )

    async def _add_container(self, sandbox_id: str, specification: dict[str, Any]) -> None:
        labels = specification["Labels"] | self.engine.labels | {ID_LABEL: sandbox_id}

        async def attempt() -> None:
            async with self.engine.calling("its container could not be made") as client:
                await client.containers.create(specification | {"Labels": labels}, name=name_of(sandbox_id))

        try:
            await attempt()
        except EngineError as error:
            if not error.status or not await self.delete(sandbox_id):
                raise
            await attempt()  # an earlier try had taken its name

    async def member_of(self, sandbox_id: str) -> Member | None:
        async with self.engine.calling("it could not be looked up"):
            return container.member_of(await self.engine.container(name_of(sandbox_id)).show())

    async def _boot(
        self, sandbox_id: str, specification: dict[str, Any] | None, arch: str, ttl: float, member: Member | None
    ) -> float:
        """Start a sandbox's container, and return its deadline. Check a new one against its `specification`."""
        with with_effect("applied"):
            async with self.engine.calling("its container did not start"):
                self._planes[sandbox_id] = await self._start_guest(name_of(sandbox_id), specification, arch)
            deadline = time.time() + ttl
            async with self.guest_of(sandbox_id) as plane:
                await plane.live_for(deadline - time.time())
            if member:
                await self.stacks.connect(sandbox_id, member, arch)
        return deadline

    async def _start_guest(self, name: str, specification: dict[str, Any] | None, arch: str) -> GuestPlane:
        made = self.engine.container(name)
        if specification and (dropped := container.not_applied(specification, await made.show())):
            message = f"the engine did not apply {', '.join(dropped)}"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, {"dropped": [*dropped]})
        await self.engine.add_guest(name, arch)
        streams = await attach(made.attach(stdin=True, stdout=True, stderr=True))
        try:
            await made.start()
            return await GuestPlane.open(streams, streams)
        except PlaneLostError as loss:
            await made.wait()
            ended = container.state_of(await made.show(), streams.stderr.decode(errors="replace").strip())
            if isinstance(ended, Ended) and ended.failure:
                raise BackendError.of(ended.failure) from loss
            raise guest_unreachable(loss) from loss
        except BaseException:
            streams.close()
            raise

    async def connect(self, sandbox_id: str, instance: Instance | None = None) -> GuestPlane:
        """Connect to the guest. A container's own stdin serves only once; after that, a helper brings a new one."""
        if (plane := self._planes.get(sandbox_id)) and not plane.closed:
            return plane
        # Podman watches even binary input for the keys that detach, and has no way to say "none".
        keys = ",".join(secrets.token_hex(16))
        async with self.engine.calling("it could not be reached"):
            made = self.engine.container(name_of(sandbox_id))
            helper = await made.exec([GUEST, "--join"], stdin=True, user=container.HELPER_USER, detach_keys=keys)
            streams = await attach(helper.start(detach=False))
            plane = self._planes[sandbox_id] = await GuestPlane.open(streams, streams)
        return plane

    def _disconnect(self, sandbox_id: str) -> None:
        if plane := self._planes.pop(sandbox_id, None):
            plane.close()

    @asynccontextmanager
    async def guest_of(self, sandbox_id: str) -> AsyncIterator[GuestPlane]:
        try:
            async with self.engine.calling("it could not be reached"):
                yield await self.connect(sandbox_id)
        except PlaneLostError as loss:
            raise guest_unreachable(loss) from loss

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        """Send the deadline as a duration, since the engine's clock may differ from ours."""
        async with self.guest_of(sandbox_id) as plane:
            await plane.live_for(deadline - time.time())

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        with suppress_status(404):
            async with self.engine.calling("it could not be looked up"):
                return container.state_of(await self.engine.container(name_of(sandbox_id)).show())
        return None

    async def results(self, sandbox_id: str) -> bytes:
        """Read the results file only if the guest reached its deadline. Otherwise it would be the workload's."""
        name, archive = name_of(sandbox_id), bytearray()
        try:
            async with self.engine.calling("its results could not be read"):
                if (await self.engine.container(name).show())["State"].get("ExitCode") != EXIT_DEADLINE:
                    return b""
                async with aclosing(self.engine.download(f"containers/{name}/archive", path=RESULTS)) as pieces:
                    async for piece in pieces:
                        archive += piece
                        if len(archive) > 2 * MAX_SIZE:
                            return b""
        except EngineError as error:
            if error.status:
                return b""
            raise
        with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(archive)) as members:
            if (first := members.next()) and first.isreg() and (file := members.extractfile(first)):
                return file.read(MAX_SIZE)
        return b""

    async def stop(self, sandbox_id: str) -> bool:
        """Stop the container, and return whether it exists. The engine syncs its files as it unmounts them."""
        self._disconnect(sandbox_id)
        if isinstance(found := await self.find(sandbox_id), Alive):
            async with self.engine.calling("it could not be stopped", timeout=600):
                await self.engine.container(name_of(sandbox_id)).stop(t=0)
        return found is not None

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        """Start it again, with retries: Podman cleans up after an exit in the background, which can fail a start."""
        arch = (await self.capabilities()).arch
        async for attempt in _RESTARTS.retrying(EngineError, only_if=lambda error: bool(error.status)):
            with attempt:
                await self.stop(sandbox_id)
                deadline = await self._boot(sandbox_id, None, arch, request.ttl, await self.member_of(sandbox_id))
        return instance.model_copy(update={"expires_at": deadline})

    async def keep_files(self, sandbox_id: str) -> None:
        """Do nothing, since an ended container keeps its files until it is removed."""

    async def delete(self, sandbox_id: str) -> bool:
        self._disconnect(sandbox_id)
        name = name_of(sandbox_id)
        return any([await self.engine.remove(name + NETWORK_HELPER), await self.engine.remove(name)])

    async def owned(self) -> list[str]:
        ours = json.dumps({"label": [f"{name}={value}" for name, value in self.engine.labels.items()]})
        async with self.engine.calling("its containers could not be listed") as client:
            listed = await client.containers.list(all=True, filters=ours)
        return [*{name for entry in listed if (name := entry["Labels"].get(ID_LABEL))}]

    async def close(self) -> None:
        await self.engine.close()


@dataclass
class _Pausing(Pausing):
    driver: DockerDriver

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        async with self.driver.guest_of(sandbox_id) as plane:
            await plane.set_paused(paused)


@dataclass
class _Gateway(Gateway):
    driver: DockerDriver

    async def redirect(self, sandbox_id: str) -> None:
        engine, arch = self.driver.engine, (await self.driver.capabilities()).arch
        member = await self.driver.member_of(sandbox_id)
        await send_netlink(engine, sandbox_id, redirect.steps(member.subnets if member else ()), arch)
