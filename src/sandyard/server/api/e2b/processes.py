"""The routes for commands and terminals, which E2B knows by their PIDs."""

import base64
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated, Literal

from pydantic import Base64UrlBytes, BeforeValidator
from starlette.responses import Response

from sandyard.model.access import Permission
from sandyard.model.errors import ErrorCode, SandyardError, invalid, outcome_unknown
from sandyard.model.process import (
    MAX_ARGUMENTS,
    MAX_STDIN_WRITE,
    Chunk,
    Command,
    Kill,
    ProcessInfo,
    ProcessStatus,
    TerminalSize,
)
from sandyard.model.sizes import Limit
from sandyard.model.units import MIB
from sandyard.model.validation import parse
from sandyard.server.api.e2b import rpc
from sandyard.server.api.e2b.addressing import ENVD, route_prefix
from sandyard.server.api.e2b.calls import E2bCall, StartedProcess, answer
from sandyard.server.api.e2b.rpc import Framed, Message, Unary
from sandyard.server.api.e2b.users import BASH, USER, Acting, UserContext
from sandyard.server.api.operation import Operations
from sandyard.server.api.v1 import processes

operations = Operations()

_PREFIX = route_prefix(ENVD) + "/process.Process"
_MAX_OUTPUT = 256 * MIB  # for a client that connects late
_MOST_REMEMBERED = 256
_MOST_REMEMBERED_BYTES = 8192
_KEEPALIVE: object = {"event": {"keepalive": {}}}
_SIGNALS = {"SIGNAL_SIGTERM": 15, "SIGNAL_SIGKILL": 9}


class _Config(Message):
    cmd: str = ""
    args: Annotated[list[str], Limit(MAX_ARGUMENTS)] = []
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
    stdin: Annotated[Base64UrlBytes, Limit(characters=rpc.MAX_MESSAGE)] = b""
    pty: Annotated[Base64UrlBytes, Limit(characters=rpc.MAX_MESSAGE)] = b""


class _About(Message):
    """This one message has the fields of all the routes that are about one process."""

    process: _Selector = _Selector()
    pty: _Terminal | None = None
    input: _Input = _Input()
    signal: Annotated[Literal[9, 15], BeforeValidator(lambda name: _SIGNALS.get(str(name), name))] | None = None


class _Streamed(Message):
    start: _About | None = None
    data: _About | None = None


def _pid(info: ProcessInfo) -> int:
    """Return a process's PID or, if its backend does not say, a number beyond any real one."""
    return info.pid or (1 << 30) | (zlib.crc32(info.id.encode()) >> 2)


def _remember(context: UserContext, pid: int, started: StartedProcess) -> StartedProcess:
    known = context.boot.processes
    if pid not in known or known[pid].process_id != started.process_id:
        known[pid] = started
        if len(known) > _MOST_REMEMBERED:
            del known[next(iter(known))]
    return known[pid]


async def _running(call: E2bCall, context: UserContext) -> AsyncIterator[ProcessInfo]:
    start = None
    while True:
        page = await processes.list_processes(call.for_lookup(), context.sandbox_id, running=True, page=start)
        for info in page.items:
            yield info
        if not page.next_page:
            return
        start = int(page.next_page)


async def _find(call: E2bCall, context: UserContext, wanted: _Selector, *, or_unread: bool = False) -> ProcessInfo:
    """Find a running process. With `or_unread`, also find one whose end no client has been sent."""
    known = context.boot.processes
    pid = wanted.pid
    if wanted.tag is not None:
        pid = next((pid for pid, each in reversed(known.items()) if each.tag == wanted.tag), None)
    if pid in known:
        info = await processes.describe_process(call.for_lookup(), context.sandbox_id, known[pid].process_id)
        if not info.ended_at or or_unread:
            return info
    async for info in _running(call, context):
        if _pid(info) == pid:
            return info
    name = f"pid {wanted.pid}" if wanted.tag is None else f"tag {wanted.tag[:80]!r}"
    raise SandyardError(ErrorCode.NOT_FOUND, "process_not_found", f"process with {name} not found")


def _data(chunk: Chunk, *, terminal: bool) -> bytes:
    gap = b"\n[sandyard: %d bytes left out]\n" % chunk.skipped if chunk.skipped else b""
    stream = "pty" if terminal else chunk.stream
    return rpc.frame({"event": {"data": {stream: base64.b64encode(gap + chunk.data).decode()}}})


def _end(info: ProcessInfo, missing: int) -> bytes:
    """Return the last frames. Raise unless the result is known, and the client has had all the output."""
    if info.status == ProcessStatus.TIMED_OUT:
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "command_timed_out", str(info.message), effect="applied")
    if not info.result_known:
        raise outcome_unknown("process_lost", f"the command's result is not known: {info.message}", info.request_id)
    if missing:
        raise info.output_lost_error(missing, info.output_size)
    exited = info.exit_code is not None
    status = f"exit status {info.exit_code}" if exited else f"signal {info.signal}: {info.message}"
    end = {"exitCode": info.exit_code if exited else -1, "exited": exited, "status": status}
    if not info.ok:
        end["error"] = status
    return rpc.frame({"event": {"end": end}}) + rpc.end()


async def _events(
    call: E2bCall, context: UserContext, info: ProcessInfo, started: StartedProcess
) -> AsyncGenerator[bytes]:
    pid = _pid(info)
    started = _remember(context, pid, started)
    yield rpc.frame({"event": {"start": {"pid": pid}}})
    cursor = started.cursor
    missing = 0
    output = await processes.read_output(call.for_lookup(), context.sandbox_id, info.id, cursor)
    async with aclosing(output.items):
        async for item in output.items:
            if isinstance(item, Chunk):
                yield _data(item, terminal=info.terminal)
                cursor = item.cursor
                missing += item.skipped
                started.cursor = max(started.cursor, cursor)
            else:
                if context.boot.processes.get(pid) is started:
                    del context.boot.processes[pid]
                yield _end(item, missing + max(item.output_size - cursor, 0))


def _timeout(call: E2bCall) -> float | None:
    given = call.headers.get("connect-timeout-ms", "0")
    if not (given.isascii() and given.isdigit() and len(given) < 11):
        raise invalid("Connect-Timeout-Ms must be a whole number of milliseconds")
    return int(given) / 1000 or None


@operations.add(f"POST {_PREFIX}/Start", Permission.EXEC)
async def start(call: E2bCall, request: Framed[_Start], context: Acting) -> Response:
    config = request.process
    env = config.envs
    if context.boot.has_one_uid and not context.user:
        env = {"HOME": context.home, "USER": USER} | env
    fields = {
        "command": ["/bin/sh" if config.cmd == BASH and not context.boot.has_bash else config.cmd, *config.args],
        "cwd": context.absolute(config.cwd or "~"),
        "env": env,
        "user": context.user,
        "timeout": _timeout(call),
        "max_output": _MAX_OUTPUT,
        "keep_stdin_open": request.stdin or bool(request.pty),
        "terminal": request.pty and dict(request.pty.size),
    }
    try:
        info = await processes.start_process(call, context.sandbox_id, parse(Command, fields))
    except FileNotFoundError as error:  # the folder is missing, and a 404 would say that the process is
        raise invalid(str(error), "bad_path") from None
    started = StartedProcess(info.id, request.tag and request.tag[:_MOST_REMEMBERED_BYTES])
    if len(repr(request)) <= _MOST_REMEMBERED_BYTES:
        started.config = config.model_dump(exclude_none=True)
    return call.stream_of_frames(_events(call, context, info, started), _KEEPALIVE)


@operations.add(f"POST {_PREFIX}/Connect", Permission.READ)
async def connect(call: E2bCall, about: Framed[_About], context: Acting) -> Response:
    info = await _find(call, context, about.process, or_unread=True)
    return call.stream_of_frames(_events(call, context, info, StartedProcess(info.id)), _KEEPALIVE)


def _view(call: E2bCall, context: UserContext, info: ProcessInfo) -> dict[str, object]:
    started = context.boot.processes.get(_pid(info))
    if not started or started.process_id != info.id:
        started = StartedProcess(info.id)
    argv = [BASH, "-c", info.command] if isinstance(info.command, str) else info.command
    config = dict(started.config or {"cmd": argv[0], "args": argv[1:], "envs": {}})
    if Permission.EXEC not in call.caller.permissions:
        del config["envs"]
    view = {"pid": _pid(info), "config": config}
    return view | {"tag": started.tag} if started.tag else view


@operations.add(f"POST {_PREFIX}/List", Permission.READ)
async def list_processes(call: E2bCall, context: Acting) -> Response:
    return answer({"processes": [_view(call, context, info) async for info in _running(call, context)]})


async def _write(call: E2bCall, info: ProcessInfo, given: _Input) -> None:
    data = given.stdin or given.pty
    for start in range(0, len(data), MAX_STDIN_WRITE):
        await processes.write_stdin(call, info.sandbox_id, info.id, data[start : start + MAX_STDIN_WRITE])


@operations.add(f"POST {_PREFIX}/SendInput", Permission.EXEC)
async def send_input(call: E2bCall, about: Unary[_About], context: Acting) -> Response:
    await _write(call, await _find(call, context, about.process), about.input)
    return answer({})


@operations.add(f"POST {_PREFIX}/StreamInput", Permission.EXEC)
async def stream_input(call: E2bCall, context: Acting) -> Response:
    info = None
    async for message in rpc.messages(call, _Streamed):
        if message.start:
            info = await _find(call, context, message.start.process)
        elif message.data and not info:
            raise invalid("the first message must name the process")
        elif message.data and info:
            await _write(call, info, message.data.input)
    return Response(rpc.frame({}) + rpc.end(), media_type=rpc.STREAM)


@operations.add(f"POST {_PREFIX}/CloseStdin", Permission.EXEC)
async def close_stdin(call: E2bCall, sandbox: str, about: Unary[_About], context: Acting) -> Response:
    info = await _find(call, context, about.process)
    await processes.write_stdin(call, sandbox, info.id, b"", close=True)
    return answer({})


@operations.add(f"POST {_PREFIX}/SendSignal", Permission.EXEC)
async def send_signal(call: E2bCall, sandbox: str, about: Unary[_About], context: Acting) -> Response:
    info = await _find(call, context, about.process)
    if not about.signal:
        raise invalid("signal: this is required")
    await processes.kill_process(call, sandbox, info.id, Kill(signal=about.signal))
    return answer({})


@operations.add(f"POST {_PREFIX}/Update", Permission.EXEC)
async def resize(call: E2bCall, sandbox: str, about: Unary[_About], context: Acting) -> Response:
    info = await _find(call, context, about.process)
    if about.pty:
        await processes.resize_terminal(call, sandbox, info.id, parse(TerminalSize, dict(about.pty.size)))
    return answer({})
