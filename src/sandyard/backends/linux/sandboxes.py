"""Manages the folders of launched sandboxes: starts one, finds it again, and removes it."""

import asyncio
import errno
import json
import os
import shutil
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from pydantic import JsonValue

from sandyard.backends.contract import Alive, Ended
from sandyard.backends.linux import launcher
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.plan import (
    CONTROL_SOCKET,
    FILES,
    GUEST_LOG,
    GUEST_SOCKET,
    KEEP,
    RESULTS,
    cleanup_plan,
)
from sandyard.backends.linux.steps import Plan
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import EXIT_BAD_IMAGE
from sandyard.guest.results import MAX_SIZE
from sandyard.model.base import Model, to_json
from sandyard.model.container import Member
from sandyard.model.image import Image
from sandyard.model.plane import Folder
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory

RECORD, ENDED = "record.json", "ended"

_SYNC_DELAY = 0.25  # so that a start, and its first commands, do not wait for the disk
_PAUSE_TIMEOUT = 30


class StateFile(Model):
    """This is written before anything is made, so that the folder alone tells what there is to keep or remove."""

    ids: IdMode = IdMode.SINGLE
    cgroups: list[str] = []
    uses: list[str] = []  # templates and layers
    image: Image | None = None
    retain: float = 0
    uppers: dict[str, str] = {}
    in_memory: bool = False
    folders: list[Folder] = []
    member: Member | None = None


def _read_ending(folder: Path) -> Ended:
    try:
        with (folder / GUEST_LOG).open(errors="replace") as log:
            return ending_of((folder / ENDED).read_text(), log.read(500).strip())
    except (OSError, ValueError):
        return ending_of("", "")


def _read_results(path: Path, offset: int) -> bytes:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(offset)
        return file.read(MAX_SIZE)
    return b""


def _sync(path: Path) -> None:
    with suppress(OSError), path.open("rb") as file:
        os.fsync(file.fileno())


async def _sync_soon(path: Path) -> None:
    await asyncio.sleep(_SYNC_DELAY)
    await asyncio.to_thread(_sync, path)


def ending_of(note: str, last_output: str) -> Ended:
    """Say how a sandbox ended, from what its launcher and its guest wrote."""
    category = FailureCategory.INFRASTRUCTURE_ERROR
    try:
        reason, at, status = note.split()
    except ValueError:
        message = "its machine restarted, or its launcher was killed"
        return Ended(None, Failure(category=category, message=message), interrupted=True)
    if reason == "deadline":
        return Ended(int(at) / 1000, None)
    code = os.waitstatus_to_exitcode(int(status))
    message = {
        "guest": f"its first process was killed by signal {-code}" if code < 0 else f"its first process exited {code}",
        "stopped": "its launcher was told to stop, from outside Sandyard",
        "signal": "its machine was shut down, or its launcher was told to end",
    }.get(reason, "its launcher failed")
    if code == EXIT_BAD_IMAGE:
        category, message = FailureCategory.IMAGE_FAILURE, last_output
    native: JsonValue = {"reason": reason, "wait_status": status, "stderr": last_output}
    failure = Failure(category=category, message=message, native=native)
    return Ended(int(at) / 1000, failure, interrupted=reason == "signal")


class SandboxFolders(Protocol):
    """Manages launched sandboxes, on this machine or another. Each has a folder of its name in `folder`."""

    folder: Path

    async def find(self, sandbox_id: str) -> Alive | Ended | None: ...
    async def connect(self, sandbox_id: str) -> GuestPlane: ...
    async def redirect(self, sandbox_id: str) -> None: ...
    async def set_paused(self, sandbox_id: str, paused: bool) -> None: ...
    async def results(self, sandbox_id: str) -> bytes: ...
    async def keep_files(self, sandbox_id: str) -> None: ...
    async def stop(self, sandbox_id: str) -> bool: ...
    async def remove(self, sandbox_id: str) -> bool: ...

    async def extend(self, sandbox_id: str, deadline: float) -> bool:
        """Extend a sandbox, and return whether it was alive."""


class Sandboxes:
    """Implements `SandboxFolders` on this machine."""

    results_at = RESULTS, 0  # a file, and an offset in it

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tasks = Tasks()
        self.probing = asyncio.Lock()  # held for as long as a probe may have a trial sandbox

    def names(self) -> list[str]:
        return os.listdir(self.folder) if self.folder.is_dir() else []

    def in_use(self) -> set[Path]:
        return {Path(path) for name in self.names() for path in self.state_file(name).uses}

    def state_file(self, sandbox_id: str) -> StateFile:
        with suppress(OSError, ValueError):
            return StateFile.model_validate(json.loads((self.folder / sandbox_id / RECORD).read_text()))
        return StateFile()

    async def prepare(self, sandbox_id: str, request: SandboxRequest, *, resuming: bool = False) -> None:
        """Make an empty folder for `start` or, with `resuming`, get a stopped sandbox's ready."""
        folder = self.folder / sandbox_id
        if resuming:
            if launcher.is_running(folder) or not (folder / ENDED).exists():
                await self._end(sandbox_id, keep=True)
            if not (folder / FILES).exists():
                raise OSError(errno.ENOENT, "its files are gone")
            for name in (ENDED, CONTROL_SOCKET, GUEST_SOCKET):
                (folder / name).unlink(missing_ok=True)
            return
        await self.remove(sandbox_id)
        folder.mkdir(mode=0o700, parents=True)
        if request.on_expiry == "stop":
            (folder / KEEP).touch()

    async def start(self, sandbox_id: str, state_file: StateFile, plan: Plan, held: Sequence[int] = ()) -> float:
        """Start a sandbox, and return its deadline. The descriptors in `held` stay open for as long as it lives."""
        folder = self.folder / sandbox_id
        async with launcher.stopped(folder) as lock:
            with (new := folder / f"{RECORD}.new").open("w") as file:
                print(to_json(state_file), file=file, flush=True)
                if is_kept := (folder / KEEP).exists():  # a stopped sandbox cannot do without it
                    await asyncio.to_thread(os.fsync, file.fileno())
            new.replace(folder / RECORD)
            deadline = await launcher.run(plan, folder, [lock, *held], self.tasks)
        if not is_kept:
            self.tasks.spawn(_sync_soon(folder / RECORD))
        assert deadline
        return deadline

    async def connect(self, sandbox_id: str) -> GuestPlane:
        plane = await GuestPlane.open(*await launcher.open_socket(path := self.folder / sandbox_id / GUEST_SOCKET))
        plane.open_socket = lambda: launcher.connect_now(path)
        return plane

    async def redirect(self, sandbox_id: str) -> None:
        if await launcher.tell(self.folder / sandbox_id, "divert") is None:
            raise launcher.LaunchError(errno.ESRCH, "redirecting")

    async def set_paused(self, sandbox_id: str, paused: bool) -> None:
        async with asyncio.timeout(_PAUSE_TIMEOUT):
            with closing(await self.connect(sandbox_id)) as plane:
                await plane.set_paused(paused)

    async def extend(self, sandbox_id: str, deadline: float) -> bool:
        return await launcher.extend(self.folder / sandbox_id, deadline)

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        folder = self.folder / sandbox_id
        if not folder.exists():
            return None
        while launcher.is_running(folder):
            if await launcher.extend(folder, 0):
                return Alive()
            await asyncio.sleep(0.005)  # it is about to answer, or to exit
        ended, state_file = _read_ending(folder), self.state_file(sandbox_id)
        if ended.interrupted and state_file.in_memory:
            return replace(ended, interrupted=False)
        with suppress(FileNotFoundError):
            return replace(ended, keep_until=max(ended.at or 0, (folder / KEEP).stat().st_mtime) + state_file.retain)
        return ended

    async def results(self, sandbox_id: str) -> bytes:
        name, offset = self.results_at
        return await asyncio.to_thread(_read_results, self.folder / sandbox_id / name, offset)

    async def keep_files(self, sandbox_id: str) -> None:
        (self.folder / sandbox_id / KEEP).touch()

    async def _end(self, sandbox_id: str, *, keep: bool) -> bool:
        """End a sandbox, and do the cleanup that its launcher may have missed. Return whether its folder was there."""
        folder = self.folder / sandbox_id
        if not folder.exists():
            return False
        if keep:
            (folder / KEEP).touch()
        else:
            (folder / KEEP).unlink(missing_ok=True)
        async with launcher.stopped(folder) as lock:
            state_file = self.state_file(sandbox_id)
            if any(map(os.path.lexists, [str(folder / FILES), *state_file.cgroups])):
                await launcher.run(cleanup_plan(state_file.ids, state_file.cgroups), folder, [lock], self.tasks)
            if not keep:
                with suppress(FileNotFoundError):
                    shutil.rmtree(folder)
        return True

    async def stop(self, sandbox_id: str) -> bool:
        return await self._end(sandbox_id, keep=True) and (self.folder / sandbox_id / FILES).exists()

    async def remove(self, sandbox_id: str) -> bool:
        return await self._end(sandbox_id, keep=False)
