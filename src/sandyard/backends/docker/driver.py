"""The `docker` driver."""

import os
import secrets
import ssl
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from sandyard.backends.contained import Probed, with_effect
from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended, Installation
from sandyard.backends.docker import address, container, probe
from sandyard.backends.docker.options import DockerOptions
from sandyard.backends.limits import granted
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.model.sandbox import FailureCategory

if TYPE_CHECKING:
    import aiodocker

    from sandyard.backends.docker.containers import Containers
    from sandyard.backends.docker.folders import Folders
    from sandyard.backends.docker.images import EngineImages

_PROBE_PATIENCE = 10


@dataclass(frozen=True)
class _Engine:
    client: "aiodocker.Docker"
    tls: ssl.SSLContext
    containers: "Containers"
    images: "EngineImages"
    folders: "Folders"


class DockerDriver(Driver):
    Options = DockerOptions
    late_create = 120
    captures_at_rest = False  # only its guest can read the extended attributes

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, DockerOptions)
        self._installation = installation
        self._options = options
        self.default_limits = options.defaults
        self._opened: _Engine | None = None
        self._probed = Probed(self._probe)

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        if options.get("host"):
            return options
        return address.locate(str(options.get("context") or ""), environment) | options

    @property
    def _engine(self) -> _Engine:
        if self._opened:
            return self._opened
        host = self._options.host or ""
        try:
            if not host or (host.startswith("unix://") and not os.path.exists(host.removeprefix("unix://"))):
                raise ValueError("there is no such socket")
            from sandyard.backends.docker import containers, engine, folders, images

            client = engine.open_client(self._options, tls := engine.new_tls(self._options))
        except ImportError as error:
            message = "an ssh:// address needs the extra `docker`: pip install 'sandyard[docker]'"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, str(error), effect="none") from error
        except (ValueError, OSError) as error:
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, str(error), effect="none") from error
        mine = self._installation
        own = images.EngineImages(client, mine)
        self._opened = _Engine(
            client, tls, containers.Containers(client, mine.mark), own, folders.Folders(client, own, mine.mark)
        )
        return self._opened

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return await self._probed.get(refresh=refresh)

    async def _info(self) -> Mapping[str, Any]:
        engine = self._engine
        from sandyard.backends.docker.engine import load_tls, translated

        with with_effect("none"):
            async with translated("asked what it is", _PROBE_PATIENCE):
                load_tls(engine.tls, self._options)
                return await engine.client.system.info()

    async def host(self) -> str | None:
        return probe.identity_of(await self._info())

    async def _probe(self) -> Capabilities:
        try:
            return probe.capabilities_of(self._options, await self._info())
        except BackendError as error:
            return probe.unreachable(self._options, getattr(error, "words", str(error)))

    async def _image(self, image: Image | str, arch: str) -> tuple[Image, str]:
        """With the name that the engine knows it by."""
        if isinstance(image, Image):
            return image, await self._engine.images.load(image)
        own = await self._engine.images.find(image)
        if own and own.arch in (arch, ""):
            return own, own.config_digest
        why = f"it is built for {own.arch}, and the engine runs {arch}" if own else "the engine no longer has it"
        raise BackendError(FailureCategory.IMAGE_FAILURE, f"image {image}: {why}", effect="none")

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        return await self.create_mounting(sandbox_id, request, image, ())

    async def create_mounting(
        self, sandbox_id: str, request: SandboxRequest, image: Image | str | None, folders: Sequence[Folder]
    ) -> Instance:
        assert image
        is_own = isinstance(image, str)
        capabilities = await self.capabilities()
        if problem := capabilities.problem:
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, problem.detail, effect="none")
        limits = granted(request, self.default_limits, capabilities.max_limits)
        try:
            host = await self.host()
            image, name = await self._image(image, capabilities.arch)
            specification = container.specification(
                request,
                limits,
                image=name,
                user=image.user,
                workdir=image.workdir,
                runtime=self._options.runtime,
                key=secrets.token_hex(16),
                volumes=[(await self._engine.folders.volume_of(folder.key), folder) for folder in folders],
            )
            deadline = await self._engine.containers.start(sandbox_id, specification, capabilities.arch, request.ttl)
        except BackendError:
            self._probed.forget()
            raise
        return Instance(
            handle={"version": 1, "container": container.name_of(sandbox_id)},
            expires_at=deadline,
            limits=limits,
            env=image.env,
            user=image.user,
            workdir=image.workdir or "/",
            image_digest=image.digest,
            own_image=name if is_own else None,
            host=host,
        )

    async def stop(self, sandbox_id: str) -> bool:
        return await self._engine.containers.stop(sandbox_id)

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        deadline = await self._engine.containers.restart(sandbox_id, (await self.capabilities()).arch, request.ttl)
        return instance.model_copy(update={"expires_at": deadline})

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        await self._engine.containers.tell(sandbox_id, lambda plane: plane.set_paused(paused))

    async def divert(self, sandbox_id: str) -> None:
        await self._engine.containers.divert(sandbox_id, (await self.capabilities()).arch)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        runtime = f"the runtime {self._options.runtime}" if self._options.runtime else "its default runtime"
        shared = ["its root is the host's, unless the engine is rootless or remaps users"]
        return Assurances(
            boundary=f"a container of the engine at {self._options.host}, under {runtime}, with no mount from the host",
            reaping="its guest exits, which ends the container; the next server removes that",
            risks=["whoever can use the engine can enter it", *(shared if isolation == Isolation.CONTAINER else [])],
        )

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        return await self._engine.containers.find(sandbox_id)

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        return await self._engine.containers.connect(sandbox_id)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        await self._engine.containers.extend(sandbox_id, deadline)

    async def delete(self, sandbox_id: str) -> bool:
        return await self._engine.containers.remove(sandbox_id)

    async def owned(self) -> list[str]:
        return await self._engine.containers.ids()

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        found = await self._engine.images.find(name)
        return found is not None and (not built_there or found.digest == found.config_digest)

    async def prepare_image(self, image: Image) -> None:
        await self._engine.images.load(image)

    async def keep_only_images(self, images: list[Image]) -> None:
        await self._engine.images.keep_only(images)

    async def own_image(self, name: str) -> Image | None:
        return await self._engine.images.find(name)

    def lend_image(self, name: str) -> AsyncGenerator[bytes]:
        return self._engine.images.saved(name)

    async def changes_size(self, sandbox_id: str) -> int | None:
        return await self._engine.containers.written(sandbox_id)

    async def capture(self, sandbox_id: str, instance: Instance, layer: Path) -> None:
        from sandyard.backends.docker.changes import capture

        engine = self._engine
        xattrs = await engine.containers.tell(sandbox_id, lambda plane: plane.xattrs())
        await capture(engine.client, engine.images, container.name_of(sandbox_id), xattrs, layer)

    async def make_folder(self, key: str, archive: AsyncIterable[bytes], room: int) -> None:
        await self._engine.folders.make(key, archive)

    def read_folder(self, key: str) -> AsyncGenerator[bytes]:
        return self._engine.folders.read(key)

    async def remove_folder(self, key: str) -> None:
        await self._engine.folders.remove(key)

    async def close(self) -> None:
        if self._opened:
            await self._opened.client.close()
            await self._opened.client.connector.close()
