"""The data plane of every self-run backend: a guest at the other end of a byte stream."""

import math
import posixpath
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from ipaddress import IPv4Address, IPv6Address
from typing import TypeVar

from sandyard.guest.connection import ByteSink, ByteSource, Channel, Connection, RefusedError
from sandyard.guest.protocol import Operation, Reader, ShortMessageError, blob, text, texts, u8, u32, u64
from sandyard.guest.refusals import explain
from sandyard.guest.relay import GuestRelay, dial
from sandyard.model.errors import invalid
from sandyard.model.files import KINDS, FileEntry, FileEvent
from sandyard.model.plane import Context, Launch, Load, NonsenseError, PlaneLostError, ProcessState, Space
from sandyard.model.process import Chunk, ProcessStatus, TerminalSize
from sandyard.model.sandbox import moment
from sandyard.model.validation import raw
from sandyard.streams import Stream

_T = TypeVar("_T")
_STATUSES = [
    ProcessStatus.RUNNING,
    ProcessStatus.EXITED,
    ProcessStatus.SIGNALLED,
    ProcessStatus.TIMED_OUT,
    ProcessStatus.OUT_OF_MEMORY,
    ProcessStatus.CANCELLED,
]
_CHANGES = {
    ord("c"): ("created", None),
    ord("u"): ("created", "upload"),
    ord("m"): ("modified", None),
    ord("a"): ("modified", "attributes"),
    ord("d"): ("removed", None),
    ord("f"): ("removed", "rename"),
    ord("o"): ("overflowed", None),
}
_LAST_TIME = 253_402_214_400.0  # the end of the year 9999
_AT_THE_END = (1 << 64) - 1
_MOST_LISTING_BYTES = 64 << 20
_AS_ROOT = Context("0", "/")


def _read_state(payload: bytes) -> ProcessState:
    message = Reader(payload)
    number, truncated, code, pid = message.number(1), message.number(1), message.number(4), message.number(4)
    stdout_size, stderr_size, _started, ended = (message.number(8) for _ in range(4))
    if number >= len(_STATUSES) or code > 255 or max(stdout_size, stderr_size) >> 62:
        raise NonsenseError("the guest sent a state that cannot be")
    status = _STATUSES[number]
    running, exited = status == ProcessStatus.RUNNING, status == ProcessStatus.EXITED
    return ProcessState(
        status=status,
        exit_code=code if exited else None,
        signal=None if running or exited else code,
        truncated=bool(truncated),
        stdout_size=stdout_size,
        stderr_size=stderr_size,
        ended_at=None if running else min(ended / 1000, time.time()),
        pid=pid if 0 < pid < 1 << 31 else None,
    )


def _read_entry(message: Reader) -> FileEntry:
    kind = KINDS.get(message.number(1), "other")
    mode, uid, gid, size = message.number(4), message.number(4), message.number(4), message.number(8)
    modified = min(max(message.number(8, signed=True) / 1000, 0), _LAST_TIME)
    path, target = message.text(), message.text()
    return FileEntry(
        name=posixpath.basename(path.rstrip("/")) or "/",
        path=path,
        type=kind,
        size=size,
        mode=mode,
        uid=uid,
        gid=gid,
        modified_at=moment(modified),
        target=target or None,
    )


def _read_change(message: Reader) -> FileEvent | None:
    found, path = _CHANGES.get(message.number(1)), message.text()
    return FileEvent.model_validate({"change": found[0], "by": found[1], "path": path}) if found else None


async def _records(channel: Channel, read: Callable[[Reader], _T]) -> AsyncIterator[_T]:
    """A worker's output is one byte stream, so a record can span frames."""
    left = b""
    async for payload in channel:
        data = left + payload
        message, start = Reader(data), 0
        try:
            while True:
                yield read(message)
                start = message.position
        except ShortMessageError:
            left = data[start:]
    if left:
        raise NonsenseError("the guest's answer is cut short")


class GuestPlane:
    """Implements `DataPlane`, `Networked`, `Measures` and `Inspects` of `sandyard.backends.contract`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.boot_id = connection.boot_id
        self.door: Callable[[], socket.socket] | None = None  # see `GuestRelay`

    @classmethod
    async def open(cls, source: ByteSource, sink: ByteSink) -> "GuestPlane":
        return cls(await Connection.open(source, sink))

    @property
    def closed(self) -> bool:
        return self._connection.closed

    @property
    def nonsense(self) -> str | None:
        return self._connection.nonsense

    def close(self) -> None:
        self._connection.close()

    async def wait_closed(self) -> None:
        await self._connection.wait_closed()

    @contextmanager
    def _call(self, operation: Operation, *fields: bytes, context: Context | None = None) -> Iterator[Channel]:
        try:
            with self._connection.channel(operation, *fields) as channel:
                yield channel
        except RefusedError as refusal:
            raise explain(refusal, context) from None
        except PlaneLostError as loss:
            self._connection.lose(loss)
            raise

    @contextmanager
    def _file_call(self, operation: Operation, context: Context, path: str, *fields: bytes) -> Iterator[Channel]:
        # Workers start at the root, so that file calls still work after the working folder was removed.
        where = text(context.user), text("/"), text(_absolute(context, path))
        with self._call(operation, *where, *fields, context=context) as channel:
            yield channel

    async def shut_down(self) -> None:
        with self._connection.channel(Operation.SHUTDOWN):
            await self.wait_closed()

    async def live_for(self, seconds: float) -> None:
        """For a guest that was given a lifetime. The first call replaces that, and later ones only lengthen it."""
        with self._call(Operation.LIFETIME, u64(max(math.ceil(seconds * 1000), 0))) as channel:
            await channel.result()

    async def furnish(self, workdir: str, owner: str) -> list[str]:
        """For a pod's guest. Makes its working folder, and returns the NAME=VALUE entries that it was started with."""
        with self._call(Operation.FURNISH, text(workdir), text(owner)) as channel:
            message, entries = Reader(answer := await channel.result()), []
            while message.position < len(answer):
                entries.append(message.text())
            return entries

    async def ping(self) -> None:
        with self._call(Operation.PING) as channel:
            await channel.result()

    async def set_paused(self, paused: bool) -> None:
        with self._call(Operation.PAUSE, u8(paused)) as channel:
            await channel.result()

    @asynccontextmanager
    async def held_still(self) -> AsyncIterator[None]:
        """A pause that cannot outlast this connection."""
        with self._call(Operation.PAUSE, u8(2)) as channel:
            await channel.receive()
            yield

    async def space(self, context: Context, path: str) -> Space:
        with self._file_call(Operation.SPACE, context, path) as channel:
            message = Reader(await channel.result())
            capacity, used, free, files, free_files = (message.number(8) for _ in range(5))
            return Space(capacity, used, free, free_files if files else None)

    async def load(self) -> Load:
        with self._file_call(Operation.LOAD, Context("", "/"), "/proc") as channel:
            message = Reader(await channel.result())
            return Load(message.number(8) / 1000, *(message.number(8) for _ in range(4)))

    async def set_xattr(self, context: Context, path: str, name: str, value: bytes) -> None:
        with self._file_call(Operation.SET_XATTR, context, path, text(name), blob(value)) as channel:
            await channel.result()

    async def xattrs(
        self, context: Context = _AS_ROOT, path: str = "/", depth: int = 255
    ) -> dict[str, dict[str, bytes]]:
        found: dict[str, dict[str, bytes]] = {}
        size = 0
        with self._file_call(Operation.XATTRS, context, path, u32(depth)) as channel:
            async for file, name, value in _records(channel, lambda each: (each.text(), each.text(), raw(each.text()))):
                found.setdefault(file, {})[name] = value
                if (size := size + len(file) + len(name) + len(value) + 100) > _MOST_LISTING_BYTES:
                    raise invalid("its files' extended attributes take more than 64 MiB", "too_many_entries")
        return found

    @contextmanager
    def relay(self) -> Iterator[GuestRelay]:
        with self._call(Operation.RELAY) as channel:
            yield GuestRelay(self._connection, channel, self.door)

    async def dial(self, address: IPv4Address | IPv6Address, port: int, *, udp: bool = False) -> Stream:
        return await dial(self._connection, address, port, udp=udp)

    async def follow(self, process_id: str, launch: Launch | None) -> AsyncGenerator[ProcessState]:
        fields = [text(process_id)]
        if launch:
            command = launch.command
            fields += [
                u8(isinstance(command, str)),
                texts([command] if isinstance(command, str) else command),
                texts([f"{name}={value}" for name, value in launch.env.items()]),
                text(launch.context.cwd),
                text(launch.context.user),
                u64(round((launch.timeout or 0) * 1000)),
                u64(launch.max_output),
                _size(launch.terminal),
                u8(launch.keep_stdin_open),
                blob(launch.stdin),
            ]
        operation = Operation.START if launch else Operation.WAIT
        with self._call(operation, *fields, context=launch.context if launch else None) as channel:
            if (started := await channel.receive()) is not None:
                yield _read_state(started)
            final = _read_state(await channel.result())
            if final.status == ProcessStatus.RUNNING:
                raise NonsenseError("the guest stopped following a process that still runs")
            yield final

    async def output(self, process_id: str, cursor: int, *, follow: bool) -> AsyncGenerator[Chunk | ProcessState]:
        with self._call(Operation.OUTPUT, text(process_id), u64(cursor), u8(follow)) as channel:
            async for payload in channel:
                message = Reader(payload)
                is_stderr, offset, data = message.number(1), message.number(8), message.rest()
                if offset < cursor or not data:
                    raise NonsenseError("the guest sent output out of order")
                yield Chunk("stderr" if is_stderr else "stdout", data, offset + len(data), offset - cursor)
                cursor = offset + len(data)
            yield _read_state(await channel.result())

    async def write_stdin(self, process_id: str, data: bytes, *, offset: int | None, close: bool) -> None:
        place = u64(_AT_THE_END if offset is None else offset)
        with self._call(Operation.STDIN, text(process_id), place, u64(len(data)), u8(close)) as channel:
            await channel.send(data)
            await channel.result()

    async def signal(self, process_id: str, number: int) -> ProcessState:
        with self._call(Operation.SIGNAL, text(process_id), u8(number)) as channel:
            return _read_state(await channel.result())

    async def resize(self, process_id: str, size: TerminalSize) -> None:
        with self._call(Operation.RESIZE, text(process_id), _size(size)) as channel:
            await channel.result()

    async def put(self, context: Context, path: str, tree: AsyncIterable[bytes]) -> str:
        with self._file_call(Operation.PUT, context, path) as channel:
            async for data in tree:
                await channel.send(data)
                if channel.ended:
                    break
            channel.finish_sending()
            return (await channel.result()).hex()

    async def get(self, context: Context, path: str, *, file_only: bool) -> AsyncGenerator[bytes]:
        with self._file_call(Operation.GET, context, path, u8(file_only)) as channel:
            async for data in channel:
                yield data

    async def stat(self, context: Context, path: str) -> FileEntry:
        with self._file_call(Operation.STAT, context, path) as channel:
            return _read_entry(Reader(await channel.result()))

    async def entries(self, context: Context, path: str, pattern: str | None, limit: int) -> list[FileEntry]:
        operation, fields = (Operation.LIST, []) if pattern is None else (Operation.FIND, [text(pattern)])
        entries: list[FileEntry] = []
        size = 0
        with self._file_call(operation, context, path, *fields, u32(limit)) as channel:
            async for entry in _records(channel, _read_entry):
                entries.append(entry)
                size += len(entry.path) + len(entry.target or "")
                if len(entries) > limit or size > _MOST_LISTING_BYTES:
                    raise invalid(f"the names under {path!r} take more than 64 MiB; ask for fewer", "too_many_entries")
        return entries

    async def mkdir(self, context: Context, path: str, mode: int) -> None:
        with self._file_call(Operation.MKDIR, context, path, u32(mode)) as channel:
            await channel.result()

    async def move(self, context: Context, path: str, destination: str) -> None:
        with self._file_call(Operation.MOVE, context, path, text(_absolute(context, destination))) as channel:
            await channel.result()

    async def remove(self, context: Context, path: str, *, recursive: bool) -> None:
        with self._file_call(Operation.REMOVE, context, path, u8(recursive)) as channel:
            await channel.result()

    async def watch(self, context: Context, path: str, *, recursive: bool) -> AsyncGenerator[FileEvent | None]:
        with self._file_call(Operation.WATCH, context, path, u8(recursive)) as channel:
            async for event in _records(channel, _read_change):
                yield event


def _size(terminal: TerminalSize | None) -> bytes:
    return u32(terminal.rows | terminal.cols << 16 if terminal else 0)


def _absolute(context: Context, path: str) -> str:
    """Leaves `..` for the sandbox to resolve, since what comes before it may be a link."""
    parts = [part for part in posixpath.join(context.cwd, path).split("/") if part not in ("", ".")]
    return "/" + "/".join(parts) + ("/" if parts and path.endswith("/") else "")
