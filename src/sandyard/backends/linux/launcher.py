"""Starts launchers, and talks to those that are running, whichever server started them."""

import asyncio
import errno
import fcntl
import math
import os
import re
import socket
import subprocess
import sys
from asyncio.subprocess import Process
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.kernel import memfd_create, pidfd_open
from sandyard.backends.linux.plan import CONTROL_SOCKET, cleanup_plan, owner_plan
from sandyard.backends.linux.spec import facts_of
from sandyard.backends.linux.steps import Plan
from sandyard.binaries import binary
from sandyard.concurrency import Tasks, readable
from sandyard.home import socket_address
from sandyard.retrying import Backoff

_WHILE_QUEUE_IS_FULL = Backoff(first=0.005, longest=0.005)


class LaunchError(Exception):
    def __init__(self, number: int, step: str) -> None:
        super().__init__(f"{re.sub(r' [0-9a-f]{32,}', '', step)}: {os.strerror(number)}")  # hex tells nobody anything
        self.errno = number
        self.step = step


async def _reap(process: subprocess.Popen[bytes]) -> None:
    descriptor = pidfd_open(process.pid)
    try:
        await readable(descriptor)
        process.wait()
    finally:
        os.close(descriptor)


def _as_file(plan: Plan) -> IO[bytes]:
    source = open(memfd_create("plan"), "w+b", buffering=0)  # noqa: SIM115
    source.write(plan.encode())
    source.seek(0)
    return source


@asynccontextmanager
async def _program(
    mode: IdMode, command: Sequence[str], stderr: int, held: Sequence[int] = ()
) -> AsyncIterator[Process]:
    """Start a program of this machine with power over the files of a sandbox's users. It ends with the block."""
    plan = owner_plan(mode, facts_of())
    plan.after("become", *command)
    with _as_file(plan) as source:
        process = await asyncio.create_subprocess_exec(
            binary("launcher"), stdin=source, stdout=subprocess.PIPE, stderr=stderr, pass_fds=held, limit=1 << 20
        )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


async def run_program(mode: IdMode, *command: str) -> bytes:
    """Return nothing if a program succeeds, and otherwise what it printed."""
    async with _program(mode, command, subprocess.STDOUT) as process:
        output, _ = await process.communicate()
    return (output or b"status %d" % process.returncode) if process.returncode else b""


async def program_output(mode: IdMode, *command: str, held: int) -> AsyncGenerator[bytes]:
    """Yield the output of a program that inherits `held`. If it fails, raise an `OSError` with its stderr."""
    with open(memfd_create("stderr"), "w+b") as words:  # noqa: ASYNC230
        async with _program(mode, command, words.fileno(), [held]) as process:
            assert process.stdout
            while piece := await process.stdout.read(1 << 20):
                yield piece
            if await process.wait():
                said = os.pread(words.fileno(), 1000, 0).decode(errors="replace").strip()
                raise OSError(said or f"status {process.returncode}")


async def run(plan: Plan, folder: Path, held: Sequence[int], tasks: Tasks) -> float | None:
    """Run a plan, and return its sandbox's deadline once that has started, or None if it starts none. The launcher
    keeps the descriptors in `held` open until it exits."""
    with _as_file(plan) as source:
        process = subprocess.Popen(  # noqa: ASYNC220 - asyncio's own would kill it when the server exits
            [binary("launcher")],
            stdin=source,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={},
            pass_fds=held,
            start_new_session=True,
        )
    exited = tasks.spawn(_reap(process))
    assert process.stdout
    with process.stdout as report:
        await readable(report.fileno())
        word, _, rest = os.fsdecode(os.read(report.fileno(), 4096)).partition("\n")[0].partition(" ")
    if word == "ready":
        return int(rest) / 1000
    await asyncio.shield(exited)
    if word == "failed":
        number, _, step = rest.partition(" ")
        raise LaunchError(int(number), step)
    if process.returncode:
        raise LaunchError(errno.ECHILD, f"the launcher ended with status {process.returncode}")
    return None


async def remove_files(mode: IdMode, folder: Path, names: list[str], tasks: Tasks) -> None:
    """Remove entries of `folder` that belong to a sandbox's users."""
    await run(cleanup_plan(mode, [], names), folder, [], tasks)


def _try_lock(folder: Path) -> int | None:
    """Lock a sandbox's folder, which fails for as long as its launcher lives."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_running(folder: Path) -> bool:
    if (descriptor := _try_lock(folder)) is not None:
        os.close(descriptor)
    return descriptor is None


async def open_socket(path: Path) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    with socket_address(path) as address:
        return await asyncio.open_unix_connection(address, limit=512 * 1024)


def connect_now(path: Path) -> socket.socket:
    """Connect to a Unix socket, or raise `BlockingIOError` if its queue is full."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


async def _connect(path: Path) -> socket.socket:
    async def attempt() -> socket.socket:
        return connect_now(path)

    return await _WHILE_QUEUE_IS_FULL.retrying(BlockingIOError)(attempt)


async def tell(folder: Path, line: str) -> float | None:
    """Send a line of native/launcher/supervise.h. Return the deadline, or None if the sandbox is not alive."""
    with suppress(ConnectionError, FileNotFoundError), await _connect(folder / CONTROL_SOCKET) as control:
        control.send(f"{line}\n".encode(), socket.MSG_NOSIGNAL)
        await readable(control.fileno())
        if (answer := control.recv(4096)).startswith(b"alive "):  # it writes a line in one piece
            return int(answer[6:]) / 1000
        if answer.startswith(b"failed "):
            _, number, *step = os.fsdecode(answer).split()
            raise LaunchError(int(number), " ".join(step[:2]))
    return None


async def hub_of(folder: Path) -> int | None:
    """Return a new descriptor of the hub that a sandbox's launcher holds, or None if it is not alive or holds none."""
    with suppress(ConnectionError, FileNotFoundError), await _connect(folder / CONTROL_SOCKET) as control:
        control.send(b"hub\n", socket.MSG_NOSIGNAL)
        await readable(control.fileno())
        for descriptor in socket.recv_fds(control, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            return descriptor
    return None


async def extend(folder: Path, deadline: float) -> bool:
    return await tell(folder, f"extend {math.ceil(deadline * 1000)}") is not None


@asynccontextmanager
async def stopped(folder: Path) -> AsyncIterator[int]:
    """End the sandbox, wait for its launcher to exit, and hold the folder's lock."""
    delay = 0.001
    while (lock := _try_lock(folder)) is None:
        await tell(folder, "stop")  # returns at once if the launcher is starting or already ending
        if is_running(folder):
            await asyncio.sleep(delay := min(delay * 2, 0.1))
    try:
        yield lock
    finally:
        os.close(lock)


async def guest_pid(folder: Path) -> int:
    with await _connect(folder / CONTROL_SOCKET) as control:
        peer = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    launcher = int.from_bytes(peer[:4], sys.byteorder)
    for child in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():  # noqa: ASYNC240
        return int(child)
    raise OSError(errno.ESRCH, "it has ended")
