"""The folders of local sandboxes: starting one, finding it again, and removing it."""

import asyncio
import json
import math
import os
import shutil
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from sandyard.backends.contract import Ended
from sandyard.backends.local import ids, launcher
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.plan import FILES, GUEST_SOCKET, Blueprint, cleanup_plan, launch_plan
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.model.base import Model, to_json
from sandyard.model.plane import Instance
from sandyard.model.sandbox import Failure, FailureCategory

_RECORD = "record.json"


class _Record(Model):
    """Written before anything is made, so that the folder alone tells what there is to find or remove."""

    instance: Instance
    ids: IdMode
    cgroups: list[str]
    store: str


def _read_record(folder: Path) -> _Record | None:
    try:
        return _Record.model_validate(json.loads((folder / _RECORD).read_text()))
    except (OSError, ValueError):
        return None


def _read_ending(folder: Path) -> Ended:
    try:
        reason, at, status = (folder / "ended").read_text().split()
    except (OSError, ValueError):
        message = "its launcher is gone: it was killed, or the machine restarted"
        return Ended(None, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message))
    if reason == "deadline":
        return Ended(int(at) / 1000, None)
    code = os.waitstatus_to_exitcode(int(status))
    message = {
        "guest": f"its first process was killed by signal {-code}" if code < 0 else f"its first process exited {code}",
        "stopped": "its launcher was told to stop, from outside Sandyard",
    }.get(reason, "its launcher failed")
    native = {"reason": reason, "wait_status": status}
    return Ended(
        int(at) / 1000, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message, native={**native})
    )


class Sandboxes:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tasks = Tasks()

    def names(self) -> list[str]:
        return os.listdir(self.folder) if self.folder.is_dir() else []

    def stores_in_use(self) -> set[Path]:
        return {Path(record.store) for name in self.names() if (record := _read_record(self.folder / name))}

    async def start(self, blueprint: Blueprint) -> Instance:
        folder, setup, root = blueprint.folder, blueprint.setup, blueprint.root
        instance = Instance(
            handle={"version": 1},
            expires_at=0,
            limits=blueprint.limits,
            env=root.env,
            user=root.user,
            workdir=root.workdir,
        )
        cgroups = [str(hierarchy.folder(blueprint.sandbox_id)) for hierarchy in setup.cgroups]
        with ExitStack() as ours:
            folder.mkdir(mode=0o700)
            lock = launcher.try_lock(folder)
            assert lock is not None
            ours.callback(os.close, lock)
            held = [lock]
            record = _Record(instance=instance, ids=setup.ids, cgroups=cgroups, store=str(root.store))
            (folder / _RECORD).write_text(to_json(record))
            if setup.ids == IdMode.PRIVATE:
                base_id, claim = ids.claim_range()
                held.append(ours.enter_context(claim).fileno())
                blueprint = replace(blueprint, base_id=base_id)
            deadline = await launcher.run(launch_plan(blueprint), folder, held, self.tasks)
        return instance.model_copy(update={"expires_at": deadline})

    async def connect(self, sandbox_id: str) -> GuestPlane:
        return await GuestPlane.open(*await launcher.open_socket(self.folder / sandbox_id / GUEST_SOCKET))

    async def extend(self, sandbox_id: str, deadline: float) -> float | None:
        return await launcher.tell(self.folder / sandbox_id, f"extend {math.ceil(deadline * 1000)}")

    async def find(self, sandbox_id: str) -> Instance | Ended | None:
        folder = self.folder / sandbox_id
        if not folder.exists():
            return None
        while launcher.is_running(folder):
            if (deadline := await self.extend(sandbox_id, 0)) and (record := _read_record(folder)):
                return record.instance.model_copy(update={"expires_at": deadline})
            await asyncio.sleep(0.005)  # it is about to answer, or to exit
        return _read_ending(folder)

    async def remove(self, sandbox_id: str) -> None:
        folder = self.folder / sandbox_id
        if not folder.exists():
            return
        async with launcher.stopped(folder) as lock:
            record = _read_record(folder)
            cgroups = [Path(path) for path in record.cgroups] if record else []
            if any(map(os.path.lexists, [folder / FILES, *cgroups])):
                await launcher.run(
                    cleanup_plan(record.ids if record else IdMode.SINGLE, cgroups), folder, [lock], self.tasks
                )
            with suppress(FileNotFoundError):
                shutil.rmtree(folder)
