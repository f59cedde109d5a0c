"""The folders of sandboxes on the remote machine. They are laid out as the `local` driver's are."""

import errno
import json
import math
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandyard.backends.contract import Alive, Ended
from sandyard.backends.local import ids
from sandyard.backends.local.facts import Facts
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.plan import (
    CONTROL_SOCKET,
    FILES,
    GUEST_LOG,
    GUEST_SOCKET,
    KEEP,
    Blueprint,
    Plan,
    cleanup_plan,
    launch_plan,
)
from sandyard.backends.local.sandboxes import ENDED, RECORD, Footprint, ending_of
from sandyard.backends.ssh import launcher
from sandyard.backends.ssh.launcher import MOST_SHOWN, Answer, Item
from sandyard.backends.ssh.session import Session, Vitals
from sandyard.guest.client import GuestPlane
from sandyard.model.base import to_json
from sandyard.model.plane import PlaneLostError


def _footprint_in(item: Item | None) -> Footprint:
    with suppress(ValueError):
        return Footprint.model_validate(json.loads(item.data if item else ""))
    return Footprint()


class Sandboxes:
    """Each step that changes one holds its folder's lock, so any number of servers may use them."""

    def __init__(self, session: Session) -> None:
        self._link = session.link
        self.folder = session.folder / "sandboxes"

    async def names(self) -> list[str]:
        return await launcher.names_in(self._link, self.folder)

    async def in_use(self) -> set[Path]:
        names, used = await self.names(), set[Path]()
        for start in range(0, len(names), 200):
            paths = [self.folder / name / RECORD for name in names[start : start + 200]]
            for record in (await launcher.show(self._link, paths, MOST_SHOWN)).values():
                used.update(map(Path, _footprint_in(record).uses))
        return used

    def _within(self, sandbox_id: str, plan: Plan | None = None) -> Plan:
        (plan := plan or Plan()).first("chdir", self.folder / sandbox_id)
        return plan

    async def _run(self, plan: Plan) -> Answer | None:
        """None if its folder is not there."""
        try:
            return await launcher.run(self._link, plan)
        except LaunchError as error:
            if error.errno == errno.ENOENT and error.step.startswith("chdir "):
                return None
            raise

    async def _tell(self, sandbox_id: str, line: str) -> bool:
        (plan := self._within(sandbox_id)).first("ask", CONTROL_SOCKET, line)
        return bool((answer := await self._run(plan)) and answer.alive)

    async def divert(self, sandbox_id: str) -> None:
        if not await self._tell(sandbox_id, "divert"):
            raise LaunchError(errno.ESRCH, "diverting")

    async def extend(self, sandbox_id: str, deadline: float) -> bool:
        """Says whether it was alive."""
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

    async def footprint(self, sandbox_id: str) -> Footprint | None:
        (plan := self._within(sandbox_id)).first("show", RECORD, MOST_SHOWN)
        return _footprint_in(answer.items.get(RECORD)) if (answer := await self._run(plan)) else None

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        (plan := self._within(sandbox_id)).first("ask", CONTROL_SOCKET, "last 0")
        for name, most in ((ENDED, 100), (GUEST_LOG, 500), (KEEP, 0), (RECORD, MOST_SHOWN)):
            plan.first("show", name, most)
        plan.first("describe", "/")
        if not (answer := await self._run(plan)) or answer.alive:
            return Alive() if answer else None
        items, ahead = answer.items, Vitals.of(answer.items["/"]).ahead
        note, log = (items[name].data.decode(errors="replace") if name in items else "" for name in (ENDED, GUEST_LOG))
        ended = ending_of(note, log.strip())
        ended = replace(ended, at=ended.at and min(ended.at - ahead, time.time()))
        if KEEP not in items:
            return ended
        since = max(ended.at or 0, items[KEEP].modified - ahead)
        return replace(ended, keep_until=since + _footprint_in(items.get(RECORD)).retain)

    async def _launch(
        self, blueprint: Blueprint, footprint: Footprint, claim: str | None, keep: bool, again: bool
    ) -> None:
        plan = launch_plan(blueprint)
        if claim:
            plan.first("claim", claim)
        if not again:
            plan.first("new-folder", blueprint.folder)
        self._within(blueprint.sandbox_id, plan).first("ask", CONTROL_SOCKET, "stop")
        if again:
            plan.first("writable", FILES)
            for name in (ENDED, CONTROL_SOCKET, GUEST_SOCKET):
                plan.first("remove", name)
        elif keep:
            plan.first("save", KEEP, "")
        plan.first("save", f"{RECORD}.new", to_json(footprint), *["durably"] * again)
        plan.first("rename", f"{RECORD}.new", RECORD)
        await launcher.run(self._link, plan)

    async def start(
        self, blueprint: Blueprint, footprint: Footprint, *, keep: bool = False, again: bool = False
    ) -> None:
        """In a new folder or, `again`, a stopped sandbox's."""
        name, facts = blueprint.sandbox_id, blueprint.setup.facts
        if again and not (isinstance(found := await self.find(name), Ended) and found.at):
            await self.stop(name, facts)
        private, replaced = blueprint.setup.ids == IdMode.PRIVATE, False
        for base, claim in ids.ranges():
            try:
                chosen = replace(blueprint, base_id=base) if private else blueprint
                return await self._launch(chosen, footprint, claim if private else None, keep, again)
            except LaunchError as error:
                if error.step.startswith("new-folder ") and error.errno == errno.EEXIST and not replaced:
                    replaced = True
                    await self.remove(name, facts)
                elif error.step == f"writable {FILES}" and error.errno == errno.ENOENT:
                    raise OSError(errno.ENOENT, "its files are gone") from None
                elif not error.step.startswith("claim "):
                    raise
        raise OSError(errno.EUSERS, "no range of user IDs is free")

    async def _end(self, sandbox_id: str, facts: Facts, *, keep: bool) -> bool:
        """Ends it, and does what its launcher may not have lived to do. Says whether its folder was there."""
        plan = self._within(sandbox_id)
        plan.first(*(("save", KEEP, "") if keep else ("remove", KEEP)))
        plan.first("ask", CONTROL_SOCKET, "stop")
        plan.first("show", RECORD, MOST_SHOWN)
        if not (answer := await self._run(plan)):
            return False
        footprint = _footprint_in(answer.items.get(RECORD))
        tidying = cleanup_plan(footprint.ids, [*map(Path, footprint.cgroups)], facts=facts)
        self._within(sandbox_id, tidying).first("ask", CONTROL_SOCKET, "stop")
        await self._run(tidying)
        return True

    async def stop(self, sandbox_id: str, facts: Facts) -> bool:
        there = await self._end(sandbox_id, facts, keep=True)
        return there and bool(await launcher.show(self._link, [self.folder / sandbox_id / FILES]))

    async def remove(self, sandbox_id: str, facts: Facts) -> bool:
        if there := await self._end(sandbox_id, facts, keep=False):
            (plan := self._within(sandbox_id)).first("ask", CONTROL_SOCKET, "stop")
            plan.first("remove", self.folder / sandbox_id)
            await self._run(plan)
        return there
