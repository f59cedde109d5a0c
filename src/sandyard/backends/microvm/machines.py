"""Starts machines, and talks to the launcher in each. Another launcher, on the host, is QEMU's parent."""

import asyncio
import math
import os
import secrets
import stat
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

from sandyard.backends.contract import Alive, BackendError, Ended, failed
from sandyard.backends.local import disks, ids, launcher
from sandyard.backends.local.plan import CONTROL_SOCKET, FILES, GUEST_SOCKET, KEEP, Plan
from sandyard.backends.local.sandboxes import Footprint, Sandboxes
from sandyard.backends.microvm import inside, qemu
from sandyard.backends.microvm.line import CONNECT, START, Line
from sandyard.backends.microvm.qemu import DISK, ERRANDS_SOCKET, KVM, LOGS, LOGS_SIZE, NOTE, Machine
from sandyard.concurrency import KeyedLock, in_thread
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import u64
from sandyard.model.plane import PlaneLostError

# The host's launcher never shortens a life, and a ttl runs from ready. So a machine that boots lives from beat to beat.
_BEAT, _LEAST_LIFE = 0.5, 5

# Seconds that a machine gets to write out files that are kept, once its processes have ended.
GRACE = 30

_ERRAND_PATIENCE = 60


def _make_files(folder: Path, machine: Machine, as_root: bool) -> None:
    (folder / FILES).mkdir(exist_ok=True)
    for name in (LOGS, KVM, NOTE, ERRANDS_SOCKET):
        (folder / name).unlink(missing_ok=True)
    if not (folder / DISK).exists():
        disks.make(folder / DISK, machine.disk_size, 0)
    disks.make(folder / LOGS, LOGS_SIZE, 0)
    (folder / NOTE).write_bytes(bytes(inside.NOTE_SIZE))
    if as_root and machine.kit.tsc_khz is None:  # the host's own is closed to QEMU's ID
        os.mknod(folder / KVM, stat.S_IFCHR | 0o600, os.stat("/dev/kvm").st_rdev)


class Machines:
    def __init__(self, folder: Path) -> None:
        self.sandboxes = Sandboxes(folder)
        self._folder = folder
        self._errands = KeyedLock()

    @asynccontextmanager
    async def booted(self, name: str, machine: Machine, footprint: Footprint, ttl: float) -> AsyncIterator[None]:
        """In a folder that `Sandboxes.prepare` left. The block runs once the machine's first process answers."""
        folder, life = self._folder / name, max(ttl, _LEAST_LIFE)
        as_root = ids.IdMode.PRIVATE in ids.candidates()
        await in_thread(lambda: _make_files(folder, machine, as_root))
        with ExitStack() as ours:
            own_id, claim = ids.claim_range() if as_root else (None, None)
            held = [ours.enter_context(claim).fileno()] if claim else []
            await self.sandboxes.start(name, footprint, qemu.plan_for(machine, own_id, life), held)

        async def beat() -> None:
            while True:
                await asyncio.sleep(_BEAT)
                await self.sandboxes.extend(name, time.time() + life)

        beating = self.sandboxes.tasks.spawn(beat())
        try:
            (await Line.open(folder / ERRANDS_SOCKET, CONNECT)).close()
            yield
        except (PlaneLostError, ConnectionError) as error:
            raise await self._why_it_ended(name) from error
        finally:
            beating.cancel()

    async def _has_ended(self, name: str, within: float) -> bool:
        until = time.monotonic() + within
        while launcher.is_running(self._folder / name):
            if time.monotonic() > until:
                return False
            await asyncio.sleep(0.01)
        return True

    async def _why_it_ended(self, name: str) -> BackendError:
        await self._has_ended(name, GRACE)
        if isinstance(ended := await self.find(name), Ended) and ended.failure:
            return BackendError.of(ended.failure)
        return failed("its machine did not answer in time")

    async def start_sandbox(self, name: str, plan: Plan, ttl: float) -> float:
        """In a machine that has booted. Returns its deadline."""
        order = u64(time.time_ns()) + secrets.token_bytes(32)
        with closing(await Line.open(self._folder / name / ERRANDS_SOCKET, START, order)) as line:
            line.write(plan.encode())
            line.finish()
            self._check(await line.answer(), "ready", "it did not start in its machine")
        # With a very short ttl, it may be over already.
        with suppress(PlaneLostError, ConnectionError):
            await self.extend(name, deadline := time.time() + ttl)
        return deadline

    @staticmethod
    def _check(answer: str, expected: str, otherwise: str) -> None:
        match answer.split(" ", 2):
            case [word, _] if word == expected:
                return
            case ["failed", number, step] if number.isascii() and number.isdigit() and len(number) < 5:
                raise failed(f"{otherwise}: {step[:100]}: {os.strerror(int(number))}")
        raise PlaneLostError("it has already ended")

    @asynccontextmanager
    async def _errand(self, name: str, socket: str) -> AsyncIterator[Line]:
        async with asyncio.timeout(_ERRAND_PATIENCE), self._errands(name):
            with closing(await Line.open(self._folder / name / ERRANDS_SOCKET, CONNECT, socket.encode())) as line:
                yield line

    async def _tell(self, name: str, order: str) -> str:
        async with self._errand(name, CONTROL_SOCKET) as line:
            line.write(f"{order}\n".encode())
            return await line.answer()

    async def extend(self, name: str, deadline: float) -> None:
        if not await self.sandboxes.extend(name, deadline + GRACE * (self._folder / name / KEEP).exists()):
            raise PlaneLostError("it has already ended")
        self._check(await self._tell(name, f"extend {math.ceil(deadline * 1000)}"), "alive", "its machine refused")

    async def divert(self, name: str) -> None:
        self._check(await self._tell(name, "divert"), "alive", "its machine's kernel cannot divert connections")

    async def set_paused(self, name: str, paused: bool) -> None:
        async with self._errand(name, GUEST_SOCKET) as line:
            with closing(await GuestPlane.open(line, line)) as plane:
                await plane.set_paused(paused)

    async def connect(self, name: str) -> GuestPlane:
        line = await Line.open(self._folder / name / GUEST_SOCKET, CONNECT, GUEST_SOCKET.encode())
        try:
            return await GuestPlane.open(line, line)
        except PlaneLostError:
            await self._has_ended(name, GRACE)  # a machine outlives its guest a little, and `find` should know why
            raise

    async def find(self, name: str) -> Alive | Ended | None:
        note = self._folder / name / NOTE
        with suppress(FileNotFoundError), note.open("rb") as file:
            if file.read(1).strip(b"\0"):  # its last act
                await self._has_ended(name, 1)
        if isinstance(found := await self.sandboxes.find(name), Ended):
            with suppress(FileNotFoundError):
                return inside.ending(note, found)
        return found

    async def stop(self, name: str) -> bool:
        """One that does not write its files out in time is ended like a machine that loses power."""
        if await self.sandboxes.extend(name, time.time() + GRACE):
            (self._folder / name / KEEP).touch()
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE):
                    with suppress(PlaneLostError, ConnectionError):
                        await self._tell(name, "stop")
                    await self._has_ended(name, GRACE)
        return await self.sandboxes.stop(name)
