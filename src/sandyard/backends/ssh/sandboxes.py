"""Manages the folders of sandboxes on the remote machine. They are laid out as the `local` driver's are."""

import errno
import json
import math
import os
import time
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from sandyard.backends.contract import Alive, Ended
from sandyard.backends.linux import ids
from sandyard.backends.linux.host import Host
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.plan import (
    CONTROL_SOCKET,
    FILES,
    GUEST_LOG,
    GUEST_SOCKET,
    KEEP,
    RESULTS,
    cleanup_plan,
    launch_plan,
)
from sandyard.backends.linux.sandboxes import ENDED, RECORD, StateFile, ending_of
from sandyard.backends.linux.spec import SandboxSpec
from sandyard.backends.linux.steps import Plan, Step
from sandyard.backends.ssh import launcher
from sandyard.backends.ssh.launcher import MAX_SHOWN, Answer, Item
from sandyard.backends.ssh.session import MachineInfo, Session
from sandyard.backends.ssh.system import known_facts
from sandyard.guest.client import GuestPlane
from sandyard.model.base import to_json
from sandyard.model.plane import PlaneLostError

_STOP = "ask", CONTROL_SOCKET, "stop"
_KEEP_FILES = "save", KEEP, ""
_SHOW_RECORD = "show", RECORD, MAX_SHOWN


def _state_file_in(item: Item | None) -> StateFile:
    with suppress(ValueError):
        return StateFile.model_validate(json.loads(item.data if item else ""))
    return StateFile()


class Sandboxes:
    """Implements `SandboxFolders`. Each change holds its folder's lock, so any number of servers may use them."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._link = session.link
        self.folder = session.folder / "sandboxes"

    async def names(self) -> list[str]:
        return await launcher.names_in(self._link, self.folder)

    async def in_use(self) -> set[Path]:
        names, used = await self.names(), set[Path]()
        for start in range(0, len(names), 200):
            paths = [self.folder / name / RECORD for name in names[start : start + 200]]
            for record in (await launcher.show(self._link, paths, MAX_SHOWN)).values():
                used.update(map(Path, _state_file_in(record).uses))
        return used

    async def _run(self, sandbox_id: str, *steps: Step, then: Plan | None = None) -> Answer | None:
        """Run steps in a sandbox's folder, or return None if that is not there."""
        try:
            return await launcher.run(self._link, (then or Plan()).first(("chdir", self.folder / sandbox_id), *steps))
        except LaunchError as error:
            if error.errno == errno.ENOENT and error.step.startswith("chdir "):
                return None
            raise

    async def _tell(self, sandbox_id: str, line: str) -> bool:
        answer = await self._run(sandbox_id, ("ask", CONTROL_SOCKET, line))
        return bool(answer and answer.alive)

    async def redirect(self, sandbox_id: str) -> None:
        if not await self._tell(sandbox_id, "divert"):
            raise LaunchError(errno.ESRCH, "redirecting")

    async def extend(self, sandbox_id: str, deadline: float) -> bool:
        return await self._tell(sandbox_id, f"last {max(math.ceil((deadline - time.time()) * 1000), 0)}")

    async def connect(self, sandbox_id: str) -> GuestPlane:
        stream = self._link.connect(self.folder / sandbox_id / GUEST_SOCKET)
        try:
            return await GuestPlane.open(stream, stream)
        except PlaneLostError:
            self._link.check()
            if stream.errno:
                raise OSError(stream.errno, os.strerror(stream.errno)) from None
            raise

    async def set_paused(self, sandbox_id: str, paused: bool) -> None:
        with closing(await self.connect(sandbox_id)) as plane:
            try:
                await plane.set_paused(paused)
            except PlaneLostError:
                self._link.check()
                raise

    async def state_file(self, sandbox_id: str) -> StateFile | None:
        answer = await self._run(sandbox_id, _SHOW_RECORD)
        return _state_file_in(answer.items.get(RECORD)) if answer else None

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        files = ("show", ENDED, 100), ("show", GUEST_LOG, 500), ("show", KEEP, 0), _SHOW_RECORD
        answer = await self._run(sandbox_id, ("ask", CONTROL_SOCKET, "last 0"), *files, ("describe", "/"))
        if not answer or answer.alive:
            return Alive() if answer else None
        items, ahead = answer.items, MachineInfo.of(answer.items["/"]).ahead
        note, log = (items[name].data.decode(errors="replace") if name in items else "" for name in (ENDED, GUEST_LOG))
        ended, state_file = ending_of(note, log.strip()), _state_file_in(items.get(RECORD))
        ended = replace(ended, at=ended.at and min(ended.at - ahead, time.time()))
        ended = replace(ended, interrupted=ended.interrupted and not state_file.in_memory)
        if KEEP not in items:
            return ended
        return replace(ended, keep_until=max(ended.at or 0, items[KEEP].modified - ahead) + state_file.retain)

    async def results(self, sandbox_id: str) -> bytes:
        shown = await launcher.show(self._link, [self.folder / sandbox_id / RESULTS], MAX_SHOWN)
        return b"".join(item.data for item in shown.values())

    async def keep_files(self, sandbox_id: str) -> None:
        await self._run(sandbox_id, _KEEP_FILES)

    async def _launch(self, spec: SandboxSpec, state_file: StateFile, claim: str | None) -> None:
        plan = launch_plan(spec)
        if claim:
            plan.first(("claim", claim))
        if not spec.resuming:
            plan.first(("new-folder", spec.folder))
        plan.first(("chdir", spec.folder), _STOP)
        if spec.resuming:
            plan.first(("writable", FILES), *(("remove", name) for name in (ENDED, CONTROL_SOCKET, GUEST_SOCKET)))
        elif spec.keeps_files:
            plan.first(_KEEP_FILES)
        new, how = f"{RECORD}.new", ["durably"] if spec.keeps_files else []
        await launcher.run(self._link, plan.first(("save", new, to_json(state_file), *how), ("rename", new, RECORD)))

    async def _start(self, spec: SandboxSpec, state_file: StateFile) -> None:
        name = spec.sandbox_id
        if spec.resuming and not (isinstance(found := await self.find(name), Ended) and found.at):
            await self._end(name, keep=True)
        private, replaced = spec.setup.ids == IdMode.PRIVATE, False
        for base, claim in ids.ranges():
            try:
                chosen = replace(spec, base_id=base) if private else spec
                return await self._launch(chosen, state_file, claim if private else None)
            except LaunchError as error:
                if error.step.startswith("new-folder ") and error.errno == errno.EEXIST and not replaced:
                    replaced = True
                    await self._end(name, keep=False)
                elif error.step == f"writable {FILES}" and error.errno == errno.ENOENT:
                    raise OSError(errno.ENOENT, "its files are gone") from None
                elif not error.step.startswith("claim "):
                    raise
        raise OSError(errno.EUSERS, "no range of user IDs is free")

    async def _end(self, sandbox_id: str, *, keep: bool) -> bool:
        """End a sandbox, and do the cleanup that its launcher may have missed. Return what `stop` or `remove` does."""
        facts, folder = await known_facts(self.session), self.folder / sandbox_id
        if not (answer := await self._run(sandbox_id, _KEEP_FILES if keep else ("remove", KEEP), _STOP, _SHOW_RECORD)):
            return False
        state_file = _state_file_in(answer.items.get(RECORD))
        await self._run(sandbox_id, _STOP, then=cleanup_plan(state_file.ids, state_file.cgroups, facts=facts))
        if keep:
            return bool(await launcher.show(self._link, [folder / FILES]))
        await self._run(sandbox_id, _STOP, ("remove", folder))
        return True

    async def start(self, host: Host, spec: SandboxSpec) -> None:
        """Start a sandbox in a new folder or, if it is resuming, in the one that it has."""
        await self.session.in_turn(spec.sandbox_id, partial(self._start, spec, host.state_file(spec)))

    async def stop(self, sandbox_id: str) -> bool:
        return await self.session.in_turn(sandbox_id, partial(self._end, sandbox_id, keep=True))

    async def remove(self, sandbox_id: str) -> bool:
        return await self.session.in_turn(sandbox_id, partial(self._end, sandbox_id, keep=False))
