"""Runs commands and moves files in a sandbox, through the guest at the other end of a byte stream."""

import math
import posixpath
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from ipaddress import IPv4Address, IPv6Address
from typing import TypeVar

from sandyard.guest.connection import Channel, Connection, RefusedError
from sandyard.guest.protocol import Feature, Operation, Reader, ShortMessageError, blob, text, texts, u8, u32, u64
from sandyard.guest.refusals import explain, guest_too_old
from sandyard.guest.relay import GuestRelay, Tunnel
from sandyard.model.errors import invalid
from sandyard.model.files import KINDS, FileEntry, FileEvent
from sandyard.model.plane import Context, Launch, Load, PlaneLostError, ProcessState, ProtocolError, Reading, Space
from sandyard.model.process import Chunk, ProcessStatus, StdinInfo, TerminalSize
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
    ProcessStatus.OUT_OF_DISK,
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
_MAX_TIMESTAMP = 253_402_214_400.0  # This is the last day of the year 9999.
_APPEND = (1 << 64) - 1
_MAX_LISTING_BYTES = 64 << 20
_TIMES_PER_REQUEST = 200  # This many fit one request, even with the longest paths.
_AS_ROOT = Context("0", "/")
# These operations came after release 0.1.0. Each has its feature, and the words for it in an error.
_LATER_OPERATIONS = {
    Operation.GIVE: (Feature.GIVE, "change a folder's owner"),
    Operation.SET_TIMES: (Feature.SET_TIMES, "set the times of files"),
    Operation.SET_ACCESS: (Feature.SET_ACCESS, "set a file's mode and owner"),
    Operation.LINK: (Feature.LINK, "join a stack's network"),
}


def read_state(payload: bytes) -> ProcessState:
    message = Reader(payload)
    number, truncated, code, pid = message.numbers(1, 1, 4, 4)
    stdout_size, stderr_size, _started, ended = message.numbers(8, 8, 8, 8)
    if number >= len(_STATUSES) or code > 255 or max(stdout_size, stderr_size) >> 62:
        raise ProtocolError("the guest sent a state that cannot be")
    status = _STATUSES[number]
    output_open, memory_kills = message.numbers(1, 1) if message.rest() else (0, 0)  # A 0.1.0 guest sends neither.
    stdin = None
    if message.rest():
        closed, size = message.numbers(1, 8)
        stdin = StdinInfo(closed=bool(closed), size=size, sha256=message.take(32).hex())
    running = status == ProcessStatus.RUNNING
    exited = status == ProcessStatus.EXITED
    return ProcessState(
        status=status,
        exit_code=code if exited else None,
        signal=None if running or exited else code,
        truncated=bool(truncated),
        stdout_size=stdout_size,
        stderr_size=stderr_size,
        ended_at=None if running else min(ended / 1000, time.time()),
        pid=pid if 0 < pid < 1 << 31 else None,
        output_open=bool(output_open),
        memory_kills=memory_kills,
        stdin=stdin,
    )


def _read_entry(message: Reader) -> FileEntry:
    kind = KINDS.get(message.number(1), "other")
    mode, uid, gid, size = message.numbers(4, 4, 4, 8)
    modified = min(max(message.number(8, signed=True) / 1000, 0), _MAX_TIMESTAMP)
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
    found = _CHANGES.get(message.number(1))
    path = message.text()
    return FileEvent.model_validate({"change": found[0], "by": found[1], "path": path}) if found else None


def _read_attribute(message: Reader) -> tuple[str, str, bytes]:
    return message.text(), message.text(), raw(message.text())


async def _records(channel: Channel, read: Callable[[Reader], _T]) -> AsyncIterator[_T]:
    """Yield each record of a file operation's answer. That is one byte stream, so a record can span frames."""
    left = b""
    async for payload in channel:
        data = left + payload
        message = Reader(data)
        start = 0
        try:
            while True:
                yield read(message)
                start = message.position
        except ShortMessageError:
            left = data[start:]
    if left:
        raise ProtocolError("the guest's answer is cut short")


class GuestPlane(Connection):
    """Implements `DataPlane` of `sandyard.backends.contract`, with all of its optional parts."""

    open_socket: Callable[[], socket.socket] | None = None  # `GuestRelay` explains this.

    @contextmanager
    def _call(self, operation: Operation, *fields: bytes, context: Context | None = None) -> Iterator[Channel]:
        feature, action = _LATER_OPERATIONS.get(operation, (None, "do this"))
        if feature and feature not in self.features:
            raise guest_too_old(action)
        try:
            with self.channel(operation, *fields) as channel:
                yield channel
        except RefusedError as refusal:
            raise explain(refusal, context, action) from None
        except PlaneLostError as loss:
            self.lose(loss)
            raise

    @contextmanager
    def _file_call(self, operation: Operation, context: Context, path: str, *fields: bytes) -> Iterator[Channel]:
        # Workers start at the root, so that file calls still work after the working folder was removed.
        where = text(context.user), text("/"), text(_absolute(context, path))
        with self._call(operation, *where, *fields, context=context) as channel:
            yield channel

    async def _request(self, operation: Operation, *fields: bytes) -> None:
        with self._call(operation, *fields) as channel:
            await channel.result()

    async def _file_request(self, operation: Operation, context: Context, path: str, *fields: bytes) -> None:
        with self._file_call(operation, context, path, *fields) as channel:
            await channel.result()

    async def shut_down(self) -> None:
        with self.channel(Operation.SHUTDOWN):
            await self.wait_closed()

    async def live_for(self, seconds: float) -> None:
        """Set the deadline of a guest started with `--lifetime`. After the first call, it can only move later."""
        await self._request(Operation.LIFETIME, u64(max(math.ceil(seconds * 1000), 0)))

    async def prepare_workdir(self, workdir: str, owner: str) -> list[str]:
        """Have a pod's guest make its working folder, and return the NAME=VALUE entries of its environment."""
        with self._call(Operation.PREPARE, text(workdir), text(owner)) as channel:
            message = Reader(await channel.result())
            entries = []
            while message.rest():
                entries.append(message.text())
            return entries

    async def ping(self) -> None:
        await self._request(Operation.PING)

    async def set_paused(self, paused: bool) -> None:
        await self._request(Operation.PAUSE, u8(paused))

    @asynccontextmanager
    async def held_still(self) -> AsyncIterator[None]:
        """Pause the sandbox for the length of the block. The pause also ends if this connection does."""
        with self._call(Operation.PAUSE, u8(2)) as channel:
            await channel.receive()
            yield

    async def space(self, context: Context, path: str) -> Space:
        with self._file_call(Operation.SPACE, context, path) as channel:
            capacity, used, free, files, free_files = Reader(await channel.result()).numbers(8, 8, 8, 8, 8)
            return Space(capacity, used, free, free_files if files else None)

    async def load(self) -> Load:
        with self._file_call(Operation.LOAD, Context("", "/"), "/proc") as channel:
            message = Reader(await channel.result())
            return Load(message.number(8) / 1000, *message.numbers(8, 8, 8, 8))

    async def set_xattr(self, context: Context, path: str, name: str, value: bytes) -> None:
        await self._file_request(Operation.SET_XATTR, context, path, text(name), blob(value))

    async def xattrs(
        self, context: Context = _AS_ROOT, path: str = "/", depth: int = 255
    ) -> dict[str, dict[str, bytes]]:
        found: dict[str, dict[str, bytes]] = {}
        size = 0
        with self._file_call(Operation.XATTRS, context, path, u32(depth)) as channel:
            async for file, name, value in _records(channel, _read_attribute):
                found.setdefault(file, {})[name] = value
                size += len(file) + len(name) + len(value) + 100
                if size > _MAX_LISTING_BYTES:
                    raise invalid("its files' extended attributes take more than 64 MiB", "too_many_entries")
        return found

    async def attributes(self, path: str) -> AsyncIterator[tuple[str, str, bytes]]:
        """Yield the path, name and value of all that saving the files at and below `path` needs, as root sees it.

        The guest of 0.1.0 lists only the `user.*` attributes, so its files are saved as that release saved them.
        """
        for_saving = Feature.SAVED_ATTRIBUTES in self.features
        with self._file_call(Operation.XATTRS, _AS_ROOT, path, u32(255), u8(for_saving)) as channel:
            async for record in _records(channel, _read_attribute):
                yield record

    async def set_times(self, folder: str, times: list[tuple[str, int]]) -> None:
        """Give files in `folder` their times, in nanoseconds. No link is followed."""
        for start in range(0, len(times), _TIMES_PER_REQUEST):
            batch = times[start : start + _TIMES_PER_REQUEST]
            fields = (text(path) + u64(time // 10**9 % (1 << 64)) + u32(time % 10**9) for path, time in batch)
            await self._file_request(Operation.SET_TIMES, _AS_ROOT, folder, *fields)

    async def set_access(self, path: str, mode: int, uid: int, gid: int) -> None:
        await self._file_request(Operation.SET_ACCESS, _AS_ROOT, path, u32(mode), u32(uid), u32(gid))

    async def give(self, path: str, user: str) -> None:
        """Make `user` the owner of a folder and of all that the folder's owner has in it, unless `user` is root."""
        await self._file_request(Operation.GIVE, Context("", "/"), path, text(user))

    @contextmanager
    def relay(self) -> Iterator[GuestRelay]:
        with self._call(Operation.RELAY) as channel:
            yield GuestRelay(self, channel, self.open_socket)

    @asynccontextmanager
    async def link(self, interface: int) -> AsyncIterator[Channel]:
        """Yield a channel with the frames of the network interface of this number, each after its size."""
        with self._call(Operation.LINK, u32(interface)) as channel:
            await channel.receive()
            yield channel

    async def dial(self, address: IPv4Address | IPv6Address, port: int, *, udp: bool = False) -> Stream:
        tunnel = Tunnel(self, Operation.DIAL, u8(udp), blob(address.packed), u32(port))
        try:
            await tunnel.read()
        except BaseException:
            tunnel.close()
            raise
        return tunnel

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
                _terminal_size(launch.terminal),
                u8(launch.keep_stdin_open),
                blob(launch.stdin),
                u8(launch.main),
            ]
        operation = Operation.START if launch else Operation.WAIT
        with self._call(operation, *fields, context=launch.context if launch else None) as channel:
            if (started := await channel.receive()) is not None:
                yield read_state(started)
            final = read_state(await channel.result())
            if final.status == ProcessStatus.RUNNING:
                raise ProtocolError("the guest stopped following a process that still runs")
            yield final

    def output(self, process_id: str, cursor: int, *, follow: bool) -> AsyncGenerator[Chunk | ProcessState]:
        return self.read_output(process_id, cursor, Reading(follow))

    async def read_output(self, process_id: str, cursor: int, reading: Reading) -> AsyncGenerator[Chunk | ProcessState]:
        if Feature.PACED_OUTPUT not in self.features:
            reading = Reading(follow=reading.follow or reading.until_closed)
        follow_mode = u8(2 if reading.until_closed else reading.follow)
        with self._call(Operation.OUTPUT, text(process_id), u64(cursor), follow_mode, u64(reading.pace)) as channel:
            async for payload in channel:
                message = Reader(payload)
                is_stderr, offset = message.numbers(1, 8)
                data = message.rest()
                if offset < cursor or not data:
                    raise ProtocolError("the guest sent output out of order")
                yield Chunk("stderr" if is_stderr else "stdout", data, offset + len(data), offset - cursor)
                cursor = offset + len(data)
            yield read_state(await channel.result())

    async def write_stdin(self, process_id: str, data: bytes, *, offset: int | None, close: bool) -> None:
        position = u64(_APPEND if offset is None else offset)
        with self._call(Operation.STDIN, text(process_id), position, u64(len(data)), u8(close)) as channel:
            await channel.send(data)
            await channel.result()

    async def signal(self, process_id: str, number: int) -> ProcessState:
        with self._call(Operation.SIGNAL, text(process_id), u8(number)) as channel:
            return read_state(await channel.result())

    async def signal_leader(self, process_id: str, number: int) -> None:
        """Signal a command's own process, and none of its descendants."""
        if Feature.SIGNAL_LEADER not in self.features:
            raise guest_too_old("signal a process without its descendants")
        await self._request(Operation.SIGNAL, text(process_id), u8(number), u8(True))

    async def resize(self, process_id: str, size: TerminalSize) -> None:
        await self._request(Operation.RESIZE, text(process_id), _terminal_size(size))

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
        operation = Operation.LIST if pattern is None else Operation.FIND
        fields = [] if pattern is None else [text(pattern)]
        entries: list[FileEntry] = []
        size = 0
        with self._file_call(operation, context, path, *fields, u32(limit)) as channel:
            async for entry in _records(channel, _read_entry):
                entries.append(entry)
                size += len(entry.path) + len(entry.target or "")
                if len(entries) > limit or size > _MAX_LISTING_BYTES:
                    raise invalid(f"the names under {path!r} take more than 64 MiB; ask for fewer", "too_many_entries")
        return entries

    async def mkdir(self, context: Context, path: str, mode: int) -> None:
        await self._file_request(Operation.MKDIR, context, path, u32(mode))

    async def move(self, context: Context, path: str, destination: str) -> None:
        await self._file_request(Operation.MOVE, context, path, text(_absolute(context, destination)))

    async def remove(self, context: Context, path: str, *, recursive: bool) -> None:
        await self._file_request(Operation.REMOVE, context, path, u8(recursive))

    async def watch(self, context: Context, path: str, *, recursive: bool) -> AsyncGenerator[FileEvent | None]:
        with self._file_call(Operation.WATCH, context, path, u8(recursive)) as channel:
            async for event in _records(channel, _read_change):
                yield event


def _terminal_size(terminal: TerminalSize | None) -> bytes:
    return u32(terminal.rows | terminal.cols << 16 if terminal else 0)


def _absolute(context: Context, path: str) -> str:
    """Make a path absolute. Leave `..` for the sandbox to resolve, since what comes before it may be a link."""
    parts = [part for part in posixpath.join(context.cwd, path).split("/") if part not in ("", ".")]
    return "/" + "/".join(parts) + ("/" if parts and path.endswith("/") else "")
