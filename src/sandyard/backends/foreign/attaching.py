"""Runs a guest in a container as the container's own user. The guest removes itself at the sandbox's ttl."""

import asyncio
import re
import time
from abc import abstractmethod
from contextlib import closing, suppress
from datetime import datetime

from sandyard.backends.contained import (
    ID_LABEL,
    INSTALLATION_LABEL,
    guest_unreachable,
    watch_arguments,
    with_effect,
)
from sandyard.backends.contract import Alive, Attaching, Ended, failed
from sandyard.backends.foreign import folders
from sandyard.backends.foreign.container import TIMEOUT, CannotRunError, Container, Folder
from sandyard.guest.client import GuestPlane
from sandyard.model.capabilities import Assurances
from sandyard.model.plane import Instance, PlaneLostError, Resource
from sandyard.model.request import Isolation, SandboxRequest

OUR_LABELS = {INSTALLATION_LABEL, ID_LABEL}
MADE_BY_SANDYARD = "Sandyard made it; use it by its sandbox's ID"
_RESTART_WAIT, _RESTART_POLL = 3, 0.2


def ended(why: str, at: str | None) -> Ended:
    """`at` is when the container last stopped, as its engine writes that."""
    with suppress(ValueError):
        return Ended(datetime.fromisoformat(at or "").timestamp(), failed(why).failure)
    return Ended(None, failed(why).failure)


def assurances_of(resource: Resource, what: str, who_enters: str) -> Assurances:
    is_exposed = resource.isolation == Isolation.NONE
    return Assurances(
        boundary=f"none: {what} is privileged, or shares parts of its host" if is_exposed else what,
        reaping="its guest kills its commands and exits",
        risks=[
            f"whoever {who_enters} can enter it",
            "its commands share the container's mounts and limits, and can end the container's own processes",
        ],
    )


async def _runs(container: Container, folder: Folder) -> bool:
    with suppress(CannotRunError):
        return (await container.ask(folder.command("--check"))).startswith("running")
    return False


async def _join(container: Container, folder: Folder) -> GuestPlane:
    streams = await container.execute(folder.command("--join"))
    try:
        async with asyncio.timeout(TIMEOUT):
            plane = await GuestPlane.open(streams, streams)
    except TimeoutError:
        raise guest_unreachable(f"it took over {TIMEOUT} seconds") from None
    except PlaneLostError as loss:
        raise guest_unreachable(streams.stderr.decode(errors="replace").strip()[:400] or loss) from loss
    container.watch(plane, streams)
    return plane


async def _live_until(container: Container, folder: Folder, deadline: float) -> None:
    """Send the deadline as a duration, since the container's clock may differ from ours."""
    with closing(await _join(container, folder)) as plane:
        try:
            await asyncio.wait_for(plane.live_for(deadline - time.time()), TIMEOUT)
        except (PlaneLostError, TimeoutError) as error:
            raise guest_unreachable(str(error) or f"it took over {TIMEOUT} seconds") from None


async def _clear(container: Container, found: list[Folder]) -> None:
    for folder in found:
        if await _runs(container, folder):
            with closing(await _join(container, folder)) as plane, suppress(PlaneLostError, TimeoutError):
                await asyncio.wait_for(plane.shut_down(), TIMEOUT)
            if await _runs(container, folder):
                raise failed("its guest has not exited")
        await folders.remove(container, folder)


class ContainerAttaching(Attaching):
    @abstractmethod
    async def _reach(self, resource: Resource) -> Container | Ended | None:
        """Return the container if it runs, and None if it is gone for good."""

    async def _running(self, resource: Resource) -> Container:
        if not isinstance(container := await self._reach(resource), Container):
            raise failed(f"{resource.id} no longer runs")
        return container

    async def adopt(self, sandbox_id: str, resource: Resource, request: SandboxRequest) -> Instance:
        container = await self._running(resource)
        earlier = await folders.find(container, sandbox_id)
        with with_effect("applied"):
            await _clear(container, earlier)
            folder = await folders.install(container, sandbox_id)
            # Long logs must not fill /dev or /dev/shm, which are small, and which the container needs.
            logs = [] if folder.path.startswith("/dev/") else ["--logs", folder.path]
            command = [*folder.command("--attach"), *logs, *watch_arguments(request.ttl)]
            if not (said := re.fullmatch(r"([0-9:]{1,21}) (/[^\0]*)", await container.ask(command, in_workdir=True))):
                raise guest_unreachable("it did not say who it runs as")
            await _live_until(container, folder, deadline := time.time() + request.ttl)
        return Instance(
            handle={"version": 1, "container": resource.id, "folder": folder.path},
            expires_at=deadline,
            limits=resource.limits,
            env={},  # the guest passes the container's on, so that its secrets stay out of the records
            user=said[1],
            workdir=said[2],
            host=await self._host(),
            other_users=said[1].partition(":")[0] == "0",
        )

    @abstractmethod
    async def _host(self) -> str | None:
        """Return what the driver's `host` does."""

    async def find(self, sandbox_id: str, resource: Resource) -> Alive | Ended | None:
        if not isinstance(container := await self._reach(resource), Container):
            return container
        for folder in await folders.find(container, sandbox_id):
            if await _runs(container, folder):
                return Alive()
        return ended("its container restarted, or its guest was killed or removed from within", container.last_stop)

    async def connect(self, sandbox_id: str, resource: Resource, instance: Instance) -> GuestPlane:
        return await _join(await self._running(resource), Folder(str(instance.handle["folder"])))

    async def extend(self, sandbox_id: str, resource: Resource, instance: Instance, deadline: float) -> None:
        await _live_until(await self._running(resource), Folder(str(instance.handle["folder"])), deadline)

    async def release(self, sandbox_id: str, resource: Resource) -> None:
        """Wait a moment for a container that may be restarting. Nothing can be removed from one that stays stopped."""
        until = time.monotonic() + _RESTART_WAIT
        while isinstance(container := await self._reach(resource), Ended) and time.monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(_RESTART_POLL)
        if isinstance(container, Container):
            await _clear(container, await folders.find(container, sandbox_id))
