"""The containers of an engine: starting one with the guest in it, reaching that guest, and removing it."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import aiodocker
from aiodocker.containers import DockerContainer

from sandyard.backends.contained import GUEST, ID_LABEL, MARK_LABEL, silent, with_effect
from sandyard.backends.contract import Alive, BackendError, Ended
from sandyard.backends.docker import container
from sandyard.backends.docker.engine import EngineError, attach, translated
from sandyard.guest.client import GuestPlane
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import FailureCategory

_T = TypeVar("_T")
_GONE, _CONFLICT = 404, 409
_DIVERTER = "-diverter"  # after its sandbox's ID


class Containers:
    def __init__(self, client: aiodocker.Docker, mark: str) -> None:
        self._client = client
        self._mark = mark
        self._planes: dict[str, GuestPlane] = {}

    def _of(self, sandbox_id: str) -> DockerContainer:
        return self._client.containers.container(container.name_of(sandbox_id))

    async def _create(self, sandbox_id: str, specification: dict[str, Any]) -> None:
        labels = specification["Labels"] | {MARK_LABEL: self._mark, ID_LABEL: sandbox_id}
        async with translated("its container could not be made"):
            await self._client.containers.create(specification | {"Labels": labels}, name=container.name_of(sandbox_id))

    async def start(self, sandbox_id: str, specification: dict[str, Any], arch: str, ttl: float) -> float:
        """Returns its deadline."""
        try:
            await self._create(sandbox_id, specification)
        except EngineError as error:
            if not error.status or not await self.remove(sandbox_id):
                raise
            await self._create(sandbox_id, specification)  # its name was taken, by an earlier try
        return await self._run(sandbox_id, specification, arch, ttl)

    async def restart(self, sandbox_id: str, arch: str, ttl: float) -> float:
        """Podman tidies up after a container's exit in the background, and a start can trip over that."""
        for pause in (0.2, 1):
            await self.stop(sandbox_id)
            try:
                return await self._run(sandbox_id, None, arch, ttl)
            except EngineError as error:
                if not error.status:
                    raise
            await asyncio.sleep(pause)
        await self.stop(sandbox_id)
        return await self._run(sandbox_id, None, arch, ttl)

    async def _run(self, sandbox_id: str, specification: dict[str, Any] | None, arch: str, ttl: float) -> float:
        with with_effect("applied"):
            self._planes[sandbox_id] = await self._boot(sandbox_id, specification, arch)
            deadline = time.time() + ttl
            await self.extend(sandbox_id, deadline)
        return deadline

    async def _boot(self, sandbox_id: str, specification: dict[str, Any] | None, arch: str) -> GuestPlane:
        made = self._of(sandbox_id)
        async with translated("its container did not start"):
            if specification and (dropped := container.not_applied(specification, await made.show())):
                message = f"the engine did not apply {', '.join(dropped)}"
                raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, {"dropped": [*dropped]})
            await made.put_archive("/", container.guest_archive(arch))  # type: ignore[no-untyped-call]
            streams = await attach(made.attach(stdin=True, stdout=True, stderr=True))
            try:
                await made.start()
                return await GuestPlane.open(streams, streams)
            except PlaneLostError as loss:
                await made.wait()
                ended = container.state_of(await made.show(), streams.stderr.decode(errors="replace").strip())
                if isinstance(ended, Ended) and ended.failure:
                    raise BackendError.of(ended.failure) from loss
                raise silent(loss) from loss
            except BaseException:
                streams.close()
                raise

    async def connect(self, sandbox_id: str) -> GuestPlane:
        """A container's own stdin serves once. After that, a helper brings a new one."""
        if (plane := self._planes.get(sandbox_id)) and not plane.closed:
            return plane
        async with translated("it could not be reached"):
            helper = await self._of(sandbox_id).exec(
                [GUEST, "--join"],
                stdin=True,
                user=container.HELPER_USER,
                # Podman watches even binary input for the keys that detach, and has no way to say "none".
                detach_keys=",".join(secrets.token_hex(16)),
            )
            streams = await attach(helper.start(detach=False))
            plane = self._planes[sandbox_id] = await GuestPlane.open(streams, streams)
        return plane

    async def extend(self, sandbox_id: str, deadline: float) -> None:
        """As a span of time, since the engine's clock may differ from ours."""
        await self.tell(sandbox_id, lambda plane: plane.live_for(deadline - time.time()))

    async def tell(self, sandbox_id: str, call: Callable[[GuestPlane], Awaitable[_T]]) -> _T:
        try:
            async with translated("it could not be reached"):
                return await call(await self.connect(sandbox_id))
        except PlaneLostError as loss:
            raise silent(loss) from loss

    async def stop(self, sandbox_id: str) -> bool:
        """The engine syncs a container's files as it unmounts them."""
        if plane := self._planes.pop(sandbox_id, None):
            plane.close()
        if isinstance(found := await self.find(sandbox_id), Alive):
            async with translated("it could not be stopped", patience=600):
                await self._of(sandbox_id).stop(t=0)
        return found is not None

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        try:
            async with translated("it could not be looked up"):
                return container.state_of(await self._of(sandbox_id).show())
        except EngineError as error:
            if error.status == _GONE:
                return None
            raise

    async def written(self, sandbox_id: str) -> int | None:
        """It always holds the guest, so 0 means that the engine does not know."""
        async with translated("it could not be measured", patience=600):
            size = (await self._of(sandbox_id).show(size="1")).get("SizeRw")
        return size if isinstance(size, int) and size > 0 else None

    async def divert(self, sandbox_id: str, arch: str) -> None:
        name, doing = sandbox_id + _DIVERTER, "its network could not be set up"
        await self._remove(name)
        try:
            async with translated(doing):
                specification = container.diverter(await self._of(sandbox_id).show())
                helper = await self._client.containers.create(specification, name=container.name_of(name))
                await helper.put_archive("/", container.guest_archive(arch))  # type: ignore[no-untyped-call]
                await helper.start()
                if code := (await helper.wait())["StatusCode"]:
                    message = f"{doing}: its helper exited {code}; the engine's kernel needs nftables NAT"
                    raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message)
        finally:
            await self._remove(name)

    async def remove(self, sandbox_id: str) -> bool:
        if plane := self._planes.pop(sandbox_id, None):
            plane.close()
        return any([await self._remove(sandbox_id + _DIVERTER), await self._remove(sandbox_id)])

    async def _remove(self, sandbox_id: str) -> bool:
        found = False
        async with translated("it could not be removed", patience=120):
            while True:
                try:
                    async with translated("it could not be removed", patience=None):
                        await self._of(sandbox_id).delete(force=True, v=True)
                    return True
                except EngineError as error:
                    if error.status == _GONE:
                        return found
                    if error.status != _CONFLICT:  # that is a removal under way
                        raise
                found = True
                await asyncio.sleep(0.1)

    async def ids(self) -> list[str]:
        ours = json.dumps({"label": [f"{MARK_LABEL}={self._mark}"]})
        async with translated("its containers could not be listed"):
            listed = await self._client.containers.list(all=True, filters=ours)
        return [*{name for entry in listed if (name := entry["Labels"].get(ID_LABEL))}]
