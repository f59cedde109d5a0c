"""Commands and terminals, which E2B knows by their PIDs."""

import base64
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Response
from pydantic import Base64UrlBytes, BeforeValidator

from sandyard.model.access import Permission
from sandyard.model.errors import ErrorCode, SandyardError, invalid, outcome_unknown
from sandyard.model.process import MAX_STDIN_WRITE, Chunk, Command, ProcessInfo, ProcessStatus, TerminalSize
from sandyard.model.units import MIB
from sandyard.model.validation import parse
from sandyard.server.e2b import rpc
from sandyard.server.e2b.addressing import ENVD
from sandyard.server.e2b.calls import E2bCall, Message, answer, router_at
from sandyard.server.e2b.visits import BASH, USER, Visit
from sandyard.server.routes.common import needs
from sandyard.store.processes import ProcessRecord

router = router_at(ENVD, "/process.Process")

_MAX_OUTPUT = 256 * MIB  # a reader that falls behind by half of this misses some
_MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 256, 8192
_KEEPALIVE: object = {"event": {"keepalive": {}}}
_SIGNALS = {"SIGNAL_SIGTERM": 15, "SIGNAL_SIGKILL": 9}


class _Config(Message):
    cmd: str = ""
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Size(Message):
    rows: int = 24
    cols: int = 80


class _Terminal(Message):
    size: _Size = _Size()


class _Start(Message):
    process: _Config
    pty: _Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class _Selector(Message):
    pid: int | None = None
    tag: str | None = None


class _Input(Message):
    stdin: Base64UrlBytes = b""
    pty: Base64UrlBytes = b""


class _About(Message):
    """The fields of every call about one process."""

    process: _Selector = _Selector()
    pty: _Terminal | None = None
    input: _Input = _Input()
    signal: Annotated[Literal[9, 15], BeforeValidator(lambda name: _SIGNALS.get(str(name), name))] | None = None


class _Streamed(Message):
    start: _About | None = None
    data: _About | None = None


@dataclass
class Started:
    """`cursor` is as far as a client has been sent its output."""

    process_id: str
    asked: _Start | None = None
    cursor: int = 0


def _pid(info: ProcessInfo) -> int:
    """Where its backend does not say, a number beyond any real one."""
    return info.pid or 1 << 30 | zlib.crc32(info.id.encode()) >> 2


def _remember(visit: Visit, pid: int, started: Started) -> Started:
    known = visit.boot.started
    if pid not in known or known[pid].process_id != started.process_id:
        known[pid] = started
        if len(known) > _MOST_REMEMBERED:
            del known[next(iter(known))]
    return known[pid]


async def _running(call: E2bCall, visit: Visit) -> list[ProcessInfo]:
    return (await call.services.processes.search(call.caller, visit.id, running=True, after=0, limit=10_000)).items


async def _find(call: E2bCall, visit: Visit, wanted: _Selector, *, or_unread: bool = False) -> ProcessRecord:
    """With `or_unread`, also one whose end no client has been sent."""
    known, pid = visit.boot.started, wanted.pid
    if wanted.tag is not None:
        pid = next((pid for pid, each in reversed(known.items()) if each.asked and each.asked.tag == wanted.tag), None)
    if pid in known:
        record = await call.services.processes.find(call.caller, visit.id, known[pid].process_id)
        if record.running or or_unread:
            return record
    for info in await _running(call, visit):
        if _pid(info) == pid:
            return await call.services.processes.find(call.caller, visit.id, info.id)
    name = f"pid {wanted.pid}" if wanted.tag is None else f"tag {wanted.tag[:80]!r}"
    raise SandyardError(ErrorCode.NOT_FOUND, "process_not_found", f"process with {name} not found")


def _data(chunk: Chunk, *, terminal: bool) -> bytes:
    gap = b"\n[sandyard: %d bytes left out]\n" % chunk.skipped if chunk.skipped else b""
    return rpc.frame(
        {"event": {"data": {"pty" if terminal else chunk.stream: base64.b64encode(gap + chunk.data).decode()}}}
    )


def _end(info: ProcessInfo) -> bytes:
    """Only a known result becomes an end event."""
    if info.status == ProcessStatus.TIMED_OUT:
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "command_timed_out", str(info.message), effect="applied")
    if not info.result_known:
        raise outcome_unknown("process_lost", f"the command's result is not known: {info.message}", info.request_id)
    exited = info.exit_code is not None
    status = f"exit status {info.exit_code}" if exited else f"signal {info.signal}: {info.message}"
    end = {"exitCode": info.exit_code if exited else -1, "exited": exited, "status": status}
    return rpc.frame({"event": {"end": end | ({} if info.ok else {"error": status})}}) + rpc.end()


async def _events(call: E2bCall, visit: Visit, record: ProcessRecord, asked: _Start | None) -> AsyncGenerator[bytes]:
    pid = _pid(record.info())
    started = _remember(visit, pid, Started(record.id, asked))
    yield rpc.frame({"event": {"start": {"pid": pid}}})
    async with aclosing(call.services.processes.read(call.caller, record, started.cursor, follow=True)) as output:
        async for item in output:
            if isinstance(item, Chunk):
                yield _data(item, terminal=record.terminal)
                started.cursor = max(started.cursor, item.cursor)
            else:
                if visit.boot.started.get(pid) is started:
                    del visit.boot.started[pid]
                yield _end(item)


def _timeout(call: E2bCall) -> float | None:
    given = call.headers.get("connect-timeout-ms", "0")
    if not (given.isascii() and given.isdigit() and len(given) < 11):
        raise invalid("Connect-Timeout-Ms must be a whole number of milliseconds")
    return int(given) / 1000 or None


@router.post("/Start")
@needs(Permission.EXEC)
async def start(call: E2bCall, sandbox: str) -> Response:
    asked, visit = await rpc.only_message(call, _Start), await call.e2b.visits.enter(call, sandbox)
    config = asked.process
    fields = {
        "command": ["/bin/sh" if config.cmd == BASH and not visit.boot.has_bash else config.cmd, *config.args],
        "cwd": visit.absolute(config.cwd or "~"),
        "env": ({"HOME": visit.home, "USER": USER} if visit.boot.has_one_id and not visit.user else {}) | config.envs,
        "user": visit.user,
        "timeout": _timeout(call),
        "max_output": _MAX_OUTPUT,
        "keep_stdin_open": asked.stdin or bool(asked.pty),
        "terminal": asked.pty and dict(asked.pty.size),
    }
    try:
        record, _ = await call.services.processes.start(call.step(), visit.id, parse(Command, fields))
    except FileNotFoundError as error:  # its folder, which must not pass for a process that is not found
        raise invalid(str(error), "bad_path") from None
    if len(repr(asked)) > _MOST_REMEMBERED_BYTES:
        asked = _Start(process=_Config(), tag=asked.tag and asked.tag[:_MOST_REMEMBERED_BYTES])
    return call.frames(_events(call, visit, record, asked), _KEEPALIVE)


@router.post("/Connect")
@needs(Permission.READ)
async def connect(call: E2bCall, sandbox: str) -> Response:
    about, visit = await rpc.only_message(call, _About), await call.e2b.visits.enter(call, sandbox)
    return call.frames(_events(call, visit, await _find(call, visit, about.process, or_unread=True), None), _KEEPALIVE)


@router.post("/List")
@needs(Permission.READ)
async def list_processes(call: E2bCall, sandbox: str) -> Response:
    visit, found = await call.e2b.visits.enter(call, sandbox), []
    for info in await _running(call, visit):
        known = visit.boot.started.get(_pid(info))
        asked = known.asked if known and known.process_id == info.id else None
        argv = [BASH, "-c", info.command] if isinstance(info.command, str) else info.command
        config = asked.process if asked and asked.process.cmd else _Config(cmd=argv[0], args=argv[1:])
        shown = config.model_dump(
            exclude_none=True, exclude=None if Permission.EXEC in call.caller.permissions else {"envs"}
        )
        found.append({"pid": _pid(info), "config": shown} | ({"tag": asked.tag} if asked and asked.tag else {}))
    return answer({"processes": found})


async def _subject(call: E2bCall, sandbox: str) -> tuple[_About, ProcessRecord]:
    about = await rpc.message(call, _About)
    return about, await _find(call, await call.e2b.visits.enter(call, sandbox), about.process)


async def _write(call: E2bCall, record: ProcessRecord, given: _Input) -> None:
    data = given.stdin or given.pty
    for start in range(0, len(data), MAX_STDIN_WRITE):
        piece = data[start : start + MAX_STDIN_WRITE]
        await call.services.processes.write(call.step(), record.sandbox_id, record.id, piece, offset=None, close=False)


@router.post("/SendInput")
@needs(Permission.EXEC)
async def send_input(call: E2bCall, sandbox: str) -> Response:
    about, record = await _subject(call, sandbox)
    await _write(call, record, about.input)
    return answer({})


@router.post("/StreamInput")
@needs(Permission.EXEC)
async def stream_input(call: E2bCall, sandbox: str) -> Response:
    visit, record = await call.e2b.visits.enter(call, sandbox), None
    async for message in rpc.messages(call, _Streamed):
        if message.start:
            record = await _find(call, visit, message.start.process)
        elif message.data and not record:
            raise invalid("the first message must name the process")
        elif message.data and record:
            await _write(call, record, message.data.input)
    return Response(rpc.frame({}) + rpc.end(), media_type=rpc.STREAM)


@router.post("/CloseStdin")
@needs(Permission.EXEC)
async def close_stdin(call: E2bCall, sandbox: str) -> Response:
    _, record = await _subject(call, sandbox)
    await call.services.processes.write(call.step(), sandbox, record.id, b"", offset=None, close=True)
    return answer({})


@router.post("/SendSignal")
@needs(Permission.EXEC)
async def send_signal(call: E2bCall, sandbox: str) -> Response:
    about, record = await _subject(call, sandbox)
    if not about.signal:
        raise invalid("signal: this is required")
    await call.services.processes.kill(call.step(), sandbox, record.id, about.signal)
    return answer({})


@router.post("/Update")
@needs(Permission.EXEC)
async def resize(call: E2bCall, sandbox: str) -> Response:
    about, record = await _subject(call, sandbox)
    if about.pty:
        await call.services.processes.resize(call.step(), sandbox, record.id, parse(TerminalSize, dict(about.pty.size)))
    return answer({})
