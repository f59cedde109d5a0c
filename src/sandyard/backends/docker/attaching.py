"""Attaches a container that runs on the engine."""

import posixpath
import re
import secrets
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from sandyard.backends.contained import guest_unreachable
from sandyard.backends.contract import Ended, not_attachable
from sandyard.backends.docker import probe
from sandyard.backends.docker.engine import Engine, EngineError, attach
from sandyard.backends.foreign.attaching import MADE_BY_SANDYARD, OUR_LABELS, ContainerAttaching, assurances_of, ended
from sandyard.backends.foreign.container import Container, Folder
from sandyard.backends.foreign.exposure import has_host_powers, leads_to_host
from sandyard.backends.statuses import suppress_status
from sandyard.images.archives import END, entry, header, padding
from sandyard.model.capabilities import Assurances
from sandyard.model.plane import Resource
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits
from sandyard.model.validation import normalize_arch

if TYPE_CHECKING:
    from sandyard.backends.attachment import Attachment

_Inspected = Mapping[str, Any]
_NAME = re.compile(r"/?([A-Za-z0-9][A-Za-z0-9_.-]{0,254})")
_SHORT_ID = 12
_NAMESPACES = "PidMode", "IpcMode", "NetworkMode"
_USUAL_CPU_PERIOD = 100_000


def _reaches_host(inspected: _Inspected) -> bool:
    settings = inspected["HostConfig"]
    binds = [mount for mount in inspected.get("Mounts") or [] if mount.get("Type") == "bind"]
    return bool(
        settings.get("Privileged")
        or any(re.match("host$|ns:", settings.get(name) or "") for name in _NAMESPACES)
        or has_host_powers(settings.get("CapAdd") or [])
        or settings.get("DeviceCgroupRules")
        or any(leads_to_host(device["PathOnHost"], writable=True) for device in settings.get("Devices") or [])
        or any(leads_to_host(mount["Source"], writable=mount.get("RW", True)) for mount in binds)
    )


def _limits(settings: Mapping[str, Any]) -> Limits:
    """Read the limits. An engine writes 0 or -1 for none."""
    cpus, quota, period, memory, processes = (
        max(settings.get(name) or 0, 0) for name in ("NanoCpus", "CpuQuota", "CpuPeriod", "Memory", "PidsLimit")
    )
    cpus = cpus / 1e9 or quota / (period or _USUAL_CPU_PERIOD)
    return Limits(cpus=cpus or None, memory=memory or None, max_processes=processes or None)


def _archive(name: str, program: bytes, mode: int, owner: int) -> bytes:
    folder = entry(name, tarfile.DIRTYPE, mode, uid=owner)
    file = entry(f"{name}/guest", mode=0o755, size=len(program), uid=owner)
    return header(folder) + header(file) + program + padding(len(program)) + END


class _Container(Container):
    def __init__(self, engine: Engine, inspected: _Inspected) -> None:
        self._engine = engine
        self._id = inspected["Id"]
        self.last_stop = inspected["State"].get("FinishedAt")
        self._is_read_only = inspected["HostConfig"].get("ReadonlyRootfs")
        mounts = [mount for mount in inspected.get("Mounts") or [] if mount.get("RW")]
        self._volumes = sorted(mount["Destination"] for mount in mounts if mount.get("Type") == "volume")
        in_memory = [mount["Destination"] for mount in mounts if mount.get("Type") == "tmpfs"]
        self.scratch = [*sorted([*in_memory, *(inspected["HostConfig"].get("Tmpfs") or {})]), *self._volumes]

    async def execute(self, command: Sequence[str], *, as_root: bool = False, in_workdir: bool = False) -> "Attachment":
        async with self._engine.calling("it could not be reached"):
            started = await self._engine.container(self._id).exec(
                command,
                stdin=True,
                user="0:0" if as_root else "",
                workdir=None if in_workdir else "/",
                detach_keys=",".join(secrets.token_hex(16)),  # Podman has no way to say "none"
            )
            return await attach(started.start(detach=False))

    async def arch(self) -> str:
        """Return the engine's, since a static program of that runs in an emulated container too."""
        return normalize_arch((await self._engine.info()).get("Architecture") or "")

    def _copy(self, name: str) -> Folder | None:
        """Choose where a copy goes. An engine refuses one into a read-only root, and hides one beneath a tmpfs."""
        if not self._is_read_only:
            return Folder(f"/{name}-copy", of_root=True)
        return Folder(posixpath.join(self._volumes[0], name)) if self._volumes else None

    async def _put(self, folder: Folder, program: bytes, mode: int, owner: int) -> None:
        place, name = posixpath.split(folder.path)
        async with self._engine.calling("the guest could not be copied into it"):
            archive = _archive(name, program, mode, owner)
            await self._engine.container(self._id).put_archive(place, archive)  # type: ignore[no-untyped-call]

    async def copy_in(self, name: str, program: bytes) -> Folder | None:
        """Copy the guest. Root runs it to remove a folder of its own, so that must lie where only root can write."""
        if not (folder := self._copy(name)):
            return None
        if folder.of_root:
            await self._put(folder, program, 0o1777, 0)  # the user adds its key, and cannot replace the guest
            return folder
        await self._put(folder, program, 0o755, 0)
        if not (said := re.fullmatch(r"absent ([0-9]{1,10})", await self.ask(folder.command("--check")))):
            raise guest_unreachable("it did not say who it runs as")
        await self._put(folder, program, 0o700, int(said[1]))
        return folder

    async def copies(self, name: str) -> list[Folder]:
        folder = self._copy(name)
        return [folder] if folder and await self._engine.has_path(self._id, folder.path) else []


class Containers(ContainerAttaching):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def _inspect(self, name: str) -> _Inspected | None:
        """Look a container up. An engine also takes any start of an ID, and a name such as `db` could be one."""
        with suppress_status(404):
            async with self._engine.calling("it could not be looked up"):
                found = await self._engine.container(name).show()
            if found["Name"].lstrip("/") == name or (len(name) >= _SHORT_ID and found["Id"].startswith(name)):
                return found
        return None

    async def _same(self, resource: Resource) -> _Inspected | None:
        found = await self._inspect(resource.id)
        return found if found and found["Id"] == resource.id else None

    async def _is_exposed(self, inspected: _Inspected, seen: frozenset[str] = frozenset()) -> bool:
        """Return whether it reaches its host, itself or through a container whose namespaces it shares."""
        modes = [inspected["HostConfig"].get(name) or "" for name in _NAMESPACES]
        peers = {mode.removeprefix("container:") for mode in modes if mode.startswith("container:")} - seen
        for name in peers:
            peer = await self._inspect(name) if _NAME.fullmatch(name) else None
            if not peer or await self._is_exposed(peer, seen | peers):
                return True
        return _reaches_host(inspected)

    async def look_up(self, native_id: str) -> Resource | None:
        if not (name := _NAME.fullmatch(native_id)):
            raise not_attachable(native_id, "give a container's name or ID, as `docker ps` shows it")
        if not (found := await self._inspect(name[1])):
            return None
        if OUR_LABELS & (found["Config"].get("Labels") or {}).keys():
            raise not_attachable(native_id, MADE_BY_SANDYARD)
        if (state := found["State"]["Status"]) != "running":
            raise not_attachable(native_id, f"it is {state}, and must be running")
        settings, is_exposed = found["HostConfig"], await self._is_exposed(found)
        isolation = probe.isolation_under(settings.get("Runtime") or "", await self._engine.info())
        networks = (found.get("NetworkSettings") or {}).get("Networks") or {}
        is_offline = settings.get("NetworkMode") == "none" and networks.keys() <= {"none"} and not is_exposed
        return Resource(
            id=found["Id"],
            isolation=Isolation.NONE if is_exposed else isolation,
            network=Network.NONE if is_offline else Network.OPEN,
            limits=_limits(settings),
        )

    async def _reach(self, resource: Resource) -> Container | Ended | None:
        if not (found := await self._same(resource)) or found["State"]["Status"] == "removing":
            return None
        if (state := found["State"])["Status"] in ("running", "paused"):
            return _Container(self._engine, found)
        return ended(f"its container stopped, with code {state.get('ExitCode')}", state.get("FinishedAt"))

    async def _host(self) -> str | None:
        return probe.identity_of(await self._engine.info())

    async def destroy(self, resource: Resource) -> None:
        """Remove the container, and leave its volumes. It is killed first, since Podman would wait ten seconds."""
        if await self._same(resource):
            with suppress(EngineError):
                async with self._engine.calling("it could not be killed"):
                    await self._engine.container(resource.id).kill()
            await self._engine.remove(resource.id, volumes=False)

    def assurances(self, resource: Resource) -> Assurances:
        what = f"the container {resource.id[:_SHORT_ID]} of the engine at {self._engine.options.host}"
        return assurances_of(resource, what, "can use the engine")
