"""The folders of launched sandboxes: starting one, finding it again, and removing it."""

import asyncio
import errno
import json
import math
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandyard.backends.contract import Alive, Ended
from sandyard.backends.local import launcher
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.plan import CONTROL_SOCKET, FILES, GUEST_LOG, GUEST_SOCKET, KEEP, Plan, cleanup_plan
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import EXIT_BAD_IMAGE
from sandyard.model.base import Model, to_json
from sandyard.model.image import Image
from sandyard.model.plane import Folder
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory

RECORD, ENDED = "record.json", "ended"


class Footprint(Model):
    """Written before anything is made, so that the folder alone tells what there is to keep or remove."""

    ids: IdMode = IdMode.SINGLE
    cgroups: list[str] = []
    uses: list[str] = []  # templates and layers
    image: Image | None = None
    retain: float = 0
    uppers: dict[str, str] = {}
    in_memory: bool = False
    folders: list[Folder] = []


def _read_footprint(folder: Path) -> Footprint:
    try:
        return Footprint.model_validate(json.loads((folder / RECORD).read_text()))
    except (OSError, ValueError):
        return Footprint()


def _read_ending(folder: Path) -> Ended:
    try:
        with (folder / GUEST_LOG).open(errors="replace") as log:
            return ending_of((folder / ENDED).read_text(), log.read(500).strip())
    except (OSError, ValueError):
        return ending_of("", "")


def ending_of(note: str, last_words: str) -> Ended:
    """From what its launcher and its guest wrote."""
    category = FailureCategory.INFRASTRUCTURE_ERROR
    try:
        reason, at, status = note.split()
    except ValueError:
        return Ended(
            None, Failure(category=category, message="its launcher is gone: it was killed, or the machine restarted")
        )
    if reason == "deadline":
        return Ended(int(at) / 1000, None)
    code = os.waitstatus_to_exitcode(int(status))
    message = {
        "guest": f"its first process was killed by signal {-code}" if code < 0 else f"its first process exited {code}",
        "stopped": "its launcher was told to stop, from outside Sandyard",
    }.get(reason, "its launcher failed")
    if code == EXIT_BAD_IMAGE:
        category, message = FailureCategory.IMAGE_FAILURE, last_words
    native = {"reason": reason, "wait_status": status, "stderr": last_words}
    return Ended(int(at) / 1000, Failure(category=category, message=message, native={**native}))


class Sandboxes:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tasks = Tasks()

    def names(self) -> list[str]:
        return os.listdir(self.folder) if self.folder.is_dir() else []

    def in_use(self) -> set[Path]:
        return {Path(path) for name in self.names() for path in _read_footprint(self.folder / name).uses}

    def footprint(self, sandbox_id: str) -> Footprint:
        return _read_footprint(self.folder / sandbox_id)

    async def prepare(self, sandbox_id: str, request: SandboxRequest | None, *, again: bool) -> None:
        """Leaves an empty folder for `start` or, `again`, a stopped sandbox's."""
        folder = self.folder / sandbox_id
        if again:
            stale = launcher.is_running(folder) or not (folder / ENDED).exists()
            if not (await self.stop(sandbox_id) if stale else (folder / FILES).exists()):
                raise OSError(errno.ENOENT, "its files are gone")
            for name in (ENDED, CONTROL_SOCKET, GUEST_SOCKET):
                (folder / name).unlink(missing_ok=True)
            return
        await self.remove(sandbox_id)
        folder.mkdir(mode=0o700, parents=True)
        if request and request.on_expiry == "stop":
            (folder / KEEP).touch()

    async def start(self, sandbox_id: str, footprint: Footprint, plan: Plan, held: Sequence[int] = ()) -> float:
        """Returns its deadline. The descriptors in `held` stay open for as long as it lives."""
        folder = self.folder / sandbox_id
        async with launcher.stopped(folder) as lock:
            with (new := folder / f"{RECORD}.new").open("w") as file:
                print(to_json(footprint), file=file, flush=True)
                if (folder / RECORD).exists():  # a stopped sandbox cannot do without it
                    await asyncio.to_thread(os.fsync, file.fileno())
            new.replace(folder / RECORD)
            deadline = await launcher.run(plan, folder, [lock, *held], self.tasks)
        assert deadline
        return deadline

    async def connect(self, sandbox_id: str) -> GuestPlane:
        plane = await GuestPlane.open(*await launcher.open_socket(path := self.folder / sandbox_id / GUEST_SOCKET))
        plane.door = lambda: launcher.connect_now(path)
        return plane

    async def divert(self, sandbox_id: str) -> None:
        if await launcher.tell(self.folder / sandbox_id, "divert") is None:
            raise launcher.LaunchError(errno.ESRCH, "diverting")

    async def extend(self, sandbox_id: str, deadline: float) -> bool:
        """Says whether it was alive."""
        return await launcher.tell(self.folder / sandbox_id, f"extend {math.ceil(deadline * 1000)}") is not None

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        folder = self.folder / sandbox_id
        if not folder.exists():
            return None
        while launcher.is_running(folder):
            if await self.extend(sandbox_id, 0):
                return Alive()
            await asyncio.sleep(0.005)  # it is about to answer, or to exit
        ended = _read_ending(folder)
        with suppress(FileNotFoundError):
            since = max(ended.at or 0, (folder / KEEP).stat().st_mtime)
            return replace(ended, keep_until=since + _read_footprint(folder).retain)
        return ended

    async def stop(self, sandbox_id: str) -> bool:
        folder = self.folder / sandbox_id
        if not folder.exists():
            return False
        (folder / KEEP).touch()
        async with launcher.stopped(folder) as lock:
            await self._tidy(folder, lock)
        return (folder / FILES).exists()

    async def _tidy(self, folder: Path, lock: int) -> None:
        footprint = _read_footprint(folder)
        cgroups = [Path(path) for path in footprint.cgroups]
        if any(map(os.path.lexists, [folder / FILES, *cgroups])):
            await launcher.run(cleanup_plan(footprint.ids, cgroups), folder, [lock], self.tasks)

    async def remove(self, sandbox_id: str) -> bool:
        folder = self.folder / sandbox_id
        if not folder.exists():
            return False
        (folder / KEEP).unlink(missing_ok=True)
        async with launcher.stopped(folder) as lock:
            await self._tidy(folder, lock)
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)
        return True
