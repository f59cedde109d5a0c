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
from sandyard.backends.linux import disks, ids, launcher
from sandyard.backends.linux.plan import CONTROL_SOCKET, FILES, GUEST_SOCKET, KEEP, launch_plan
from sandyard.backends.linux.sandboxes import Sandboxes, StateFile
from sandyard.backends.linux.spec import SandboxSpec
from sandyard.backends.microvm import inside, qemu
from sandyard.backends.microvm.qemu import DISK, KVM, LOGS, LOGS_SIZE, NOTE, REQUESTS_SOCKET, Machine
from sandyard.backends.microvm.serial_stream import CONNECT, START, SerialStream
from sandyard.concurrency import KeyedLock, in_thread
from sandyard.guest import results
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import u64
from sandyard.model.plane import PlaneLostError

# The host's launcher never shortens a life, and a ttl runs from ready. So heartbeats extend a machine while it boots.
_HEARTBEAT, _LEAST_LIFE = 0.5, 5

# Seconds that a machine gets once its processes have ended: to write out files that are kept, or only their results.
GRACE, RESULTS_GRACE = 30, 3

_REQUEST_TIMEOUT = 60


def _make_files(folder: Path, machine: Machine, as_root: bool) -> None:
    (folder / FILES).mkdir(exist_ok=True)
    for name in (LOGS, KVM, NOTE, REQUESTS_SOCKET):
        (folder / name).unlink(missing_ok=True)
    if not (folder / DISK).exists():
        disks.make(folder / DISK, machine.disk_size, 0)
    disks.make(folder / LOGS, LOGS_SIZE, 0)
    (folder / NOTE).write_bytes(bytes(inside.NOTE_SIZE))
    os.truncate(folder / NOTE, inside.NOTE_SIZE + results.MAX_SIZE)
    if as_root and machine.assets.tsc_khz is None:  # the host's own is closed to QEMU's ID
        os.mknod(folder / KVM, stat.S_IFCHR | 0o600, os.stat("/dev/kvm").st_rdev)


class Machines(Sandboxes):
    results_at = NOTE, inside.NOTE_SIZE

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._request_locks = KeyedLock()

    @asynccontextmanager
    async def booted(self, name: str, machine: Machine, state_file: StateFile, ttl: float) -> AsyncIterator[None]:
        """Boot a machine in a folder that `prepare` left. The block runs once its first process answers."""
        folder, life = self.folder / name, max(ttl, _LEAST_LIFE)
        as_root = ids.IdMode.PRIVATE in ids.candidates()
        await in_thread(lambda: _make_files(folder, machine, as_root))
        with ExitStack() as ours:
            own_id, claim = ids.claim_range() if as_root else (None, None)
            held = [ours.enter_context(claim).fileno()] if claim else []
            await self.start(name, state_file, qemu.plan_for(machine, own_id, life), held)

        async def beat() -> None:
            while True:
                await asyncio.sleep(_HEARTBEAT)
                await launcher.extend(folder, time.time() + life)

        beating = self.tasks.spawn(beat())
        try:
            (await SerialStream.open(folder / REQUESTS_SOCKET, CONNECT)).close()
            yield
        except (PlaneLostError, ConnectionError) as error:
            raise await self._why_it_ended(name) from error
        finally:
            beating.cancel()

    async def _has_ended(self, name: str, within: float) -> bool:
        until = time.monotonic() + within
        while launcher.is_running(self.folder / name):
            if time.monotonic() > until:
                return False
            await asyncio.sleep(0.01)
        return True

    async def _why_it_ended(self, name: str) -> BackendError:
        await self._has_ended(name, GRACE)
        if isinstance(ended := await self.find(name), Ended) and ended.failure:
            return BackendError.of(ended.failure)
        return failed("its machine did not answer in time")

    async def start_sandbox(self, spec: SandboxSpec) -> float:
        """Start the sandbox in a machine that has booted, and return its deadline."""
        name, plan = spec.sandbox_id, launch_plan(spec)
        order = u64(time.time_ns()) + secrets.token_bytes(32)
        with closing(await SerialStream.open(self.folder / name / REQUESTS_SOCKET, START, order)) as line:
            line.write(plan.encode())
            line.finish()
            self._check(await line.answer(), "ready", "it did not start in its machine")
        # With a very short ttl, it may be over already.
        with suppress(PlaneLostError, ConnectionError):
            await self.extend(name, deadline := time.time() + spec.request.ttl)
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
    async def _request(self, name: str, socket: str) -> AsyncIterator[SerialStream]:
        async with asyncio.timeout(_REQUEST_TIMEOUT), self._request_locks(name):
            port = self.folder / name / REQUESTS_SOCKET
            with closing(await SerialStream.open(port, CONNECT, socket.encode())) as line:
                yield line

    async def _tell(self, name: str, order: str) -> str:
        async with self._request(name, CONTROL_SOCKET) as line:
            line.write(f"{order}\n".encode())
            return await line.answer()

    async def extend(self, name: str, deadline: float) -> bool:
        grace = GRACE if (self.folder / name / KEEP).exists() else RESULTS_GRACE
        if not await super().extend(name, deadline + grace):
            raise PlaneLostError("it has already ended")
        self._check(await self._tell(name, f"extend {math.ceil(deadline * 1000)}"), "alive", "its machine refused")
        return True

    async def redirect(self, name: str) -> None:
        self._check(await self._tell(name, "divert"), "alive", "its machine's kernel cannot redirect connections")

    async def set_paused(self, name: str, paused: bool) -> None:
        async with self._request(name, GUEST_SOCKET) as line:
            with closing(await GuestPlane.open(line, line)) as plane:
                await plane.set_paused(paused)

    async def connect(self, name: str) -> GuestPlane:
        line = await SerialStream.open(self.folder / name / GUEST_SOCKET, CONNECT, GUEST_SOCKET.encode())
        try:
            return await GuestPlane.open(line, line)
        except PlaneLostError:
            await self._has_ended(name, GRACE)  # a machine outlives its guest a little, and `find` should know why
            raise

    async def find(self, name: str) -> Alive | Ended | None:
        note = self.folder / name / NOTE
        with suppress(FileNotFoundError), note.open("rb") as file:
            if file.read(1).strip(b"\0"):  # writing this is the last thing that a machine does
                await self._has_ended(name, 1)
        if isinstance(found := await super().find(name), Ended):
            with suppress(FileNotFoundError):
                return inside.ending(note, found)
        return found

    async def stop(self, name: str) -> bool:
        """Stop a machine. One that does not write its files out in time is ended as if it had lost power."""
        if await super().extend(name, time.time() + GRACE):
            (self.folder / name / KEEP).touch()
            with suppress(TimeoutError):
                async with asyncio.timeout(GRACE):
                    with suppress(PlaneLostError, ConnectionError):
                        await self._tell(name, "stop")
                    await self._has_ended(name, GRACE)
        return await super().stop(name)
