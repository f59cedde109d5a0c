"""Starts launchers, and talks to those that are running, whichever server started them."""

import asyncio
import errno
import fcntl
import os
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import IO

from sandyard.backends.local.plan import CONTROL_SOCKET, Plan
from sandyard.binaries import binary
from sandyard.concurrency import Tasks, readable
from sandyard.home import socket_address


class LaunchError(Exception):
    def __init__(self, number: int, step: str) -> None:
        super().__init__(f"{step}: {os.strerror(number)}")
        self.errno = number
        self.step = step


async def _reap(process: subprocess.Popen[bytes]) -> None:
    descriptor = os.pidfd_open(process.pid)
    try:
        await readable(descriptor)
        process.wait()
    finally:
        os.close(descriptor)


def _as_file(plan: Plan) -> IO[bytes]:
    source = open(os.memfd_create("plan"), "w+b", buffering=0)  # noqa: SIM115
    source.write(plan.encode())
    source.seek(0)
    return source


async def run_program(plan: Plan) -> bytes:
    """For a plan that turns into a program. Returns nothing if that succeeds, and otherwise what it printed."""
    with _as_file(plan) as source:
        process = await asyncio.create_subprocess_exec(
            binary("launcher"), stdin=source, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    try:
        output, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return (output or b"status %d" % process.returncode) if process.returncode else b""


async def run(plan: Plan, folder: Path, held: Sequence[int], tasks: Tasks) -> float | None:
    """Returns the sandbox's deadline once it has started, or None for a plan that starts none.
    The launcher keeps the descriptors in `held` open until it exits."""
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


def try_lock(folder: Path) -> int | None:
    """Locks a sandbox's folder, which fails for as long as its launcher lives."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def is_running(folder: Path) -> bool:
    if (descriptor := try_lock(folder)) is not None:
        os.close(descriptor)
    return descriptor is None


async def open_socket(path: Path) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    with socket_address(path) as address:
        return await asyncio.open_unix_connection(address, limit=512 * 1024)


def connect_now(path: Path) -> socket.socket:
    """Raises `BlockingIOError` if its queue is full."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        with socket_address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


async def _connect(path: Path) -> socket.socket:
    while True:
        try:
            return connect_now(path)
        except BlockingIOError:
            await asyncio.sleep(0.005)


async def tell(folder: Path, line: str) -> float | None:
    """Sends a line of native/launcher/supervise.h. Returns the deadline, or None if the sandbox is not alive."""
    with suppress(ConnectionError, FileNotFoundError), await _connect(folder / CONTROL_SOCKET) as control:
        control.send(f"{line}\n".encode(), socket.MSG_NOSIGNAL)
        await readable(control.fileno())
        if (answer := control.recv(4096)).startswith(b"alive "):  # it writes a line in one piece
            return int(answer[6:]) / 1000
        if answer.startswith(b"failed "):
            _, number, *step = os.fsdecode(answer).split()
            raise LaunchError(int(number), " ".join(step[:2]))
    return None


@asynccontextmanager
async def stopped(folder: Path) -> AsyncIterator[int]:
    """Ends the sandbox, waits for its launcher to exit, and holds the folder's lock."""
    delay = 0.001
    while (lock := try_lock(folder)) is None:
        await tell(folder, "stop")  # returns at once if the launcher is starting or already ending
        if is_running(folder):
            await asyncio.sleep(delay := min(delay * 2, 0.1))
    try:
        yield lock
    finally:
        os.close(lock)


async def program_output(plan: Plan, held: Sequence[int] = ()) -> AsyncGenerator[bytes]:
    """For a plan that turns into a program. If that fails, what it printed on stderr is in the `OSError`."""
    with _as_file(plan) as source, open(os.memfd_create("stderr"), "w+b") as words:  # noqa: ASYNC230
        process = await asyncio.create_subprocess_exec(
            binary("launcher"), stdin=source, stdout=subprocess.PIPE, stderr=words, pass_fds=held, limit=1 << 20
        )
        assert process.stdout
        try:
            while piece := await process.stdout.read(1 << 20):
                yield piece
            if await process.wait():
                said = os.pread(words.fileno(), 1000, 0).decode(errors="replace").strip()
                raise OSError(said or f"status {process.returncode}")
        finally:
            if process.returncode is None:
                process.kill()
                await process.communicate()


async def guest_pid(folder: Path) -> int:
    with await _connect(folder / CONTROL_SOCKET) as control:
        peer = control.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    launcher = int.from_bytes(peer[:4], sys.byteorder)
    for child in Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split():  # noqa: ASYNC240
        return int(child)
    raise OSError(errno.ESRCH, "it has ended")
