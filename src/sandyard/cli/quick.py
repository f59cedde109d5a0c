"""The short way for `sandyard exec ID -- ARGV`, which agents call in a loop.

Loading Typer and pydantic takes many times as long as a short command does, so this loads neither. It knows only the
plain case: no flag but `-c` and `-o json`, a private server that is up, and a command that soon exits, having said
little. It prints nothing of the result before it has all of it. In any other case the whole command line takes over,
and sends the same request under the same ID, which attaches to the command if that has been started.
"""

import binascii
import json
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sandyard.home import Home, socket_address

# Output that is passed on takes none of our memory, so a slow reader can be allowed to fall further behind.
PASSED_ON_MAX_OUTPUT = 256 << 20

_PATIENCE = 0.25
_LONGEST_PUT_OFF = 3
_MOST_READ = 1 << 18
_OTHER_CALLERS = "SANDYARD_URL", "SANDYARD_API_KEY", "SANDYARD_API_KEY_FILE", "SANDYARD_TENANT"
_AS_JSON = ["-o", "json"], ["--output", "json"]


class _Attempt:
    """What the whole command line must know of it."""

    request_id: str | None = None
    sandbox_id: str | None = None  # a name may pass to another meanwhile
    sent = False  # the command may have been started
    signal = 0  # one that came since, and has not been acted on
    signalled_at = 0.0


attempt = _Attempt()


def on_signals(handler: Callable[[int, Any], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def put_off(number: int, _: object) -> None:
    """Until the whole command line can act on it. Only if that takes long does a further signal end us."""
    if not attempt.signal:
        attempt.signal, attempt.signalled_at = number, time.monotonic()
    elif time.monotonic() > attempt.signalled_at + _LONGEST_PUT_OFF:
        os._exit(128 + number)


def take_signals(handler: Callable[[int], object]) -> None:
    """From now on, beginning with the one that was put off."""
    on_signals(lambda number, _: handler(number))
    if attempt.signal:
        handler(attempt.signal)


def command_of(words: list[str]) -> str | None:
    return next(iter(words[2:] if words[:2] in _AS_JSON else words), None)


def _parse(words: list[str]) -> tuple[str, str | list[str], bool] | None:
    """The sandbox, the command, and whether JSON is wanted."""
    end = words.index("--") if "--" in words else len(words)
    ours, argv, as_json = words[:end], words[end + 1 :], False
    for at in (0, 1, 2, 4):
        if ours[at : at + 2] in _AS_JSON and not as_json:
            ours, as_json = ours[:at] + ours[at + 2 :], True
    if len(ours) < 2 or ours[0] != "exec" or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", ours[1]):
        return None
    if len(ours) == 2 and argv:
        return ours[1], argv, as_json
    return (ours[1], ours[3], as_json) if len(ours) == 4 and ours[2] == "-c" and not argv else None


class _Answer:
    """httptools calls these."""

    def __init__(self) -> None:
        self.body, self.is_complete = bytearray(), False
        self.on_body = self.body.extend

    def on_message_complete(self) -> None:
        self.is_complete = True


def _call(connection: socket.socket, line: str, headers: dict[str, str], body: bytes = b"") -> list[Any]:
    """The answer's lines. Raises `OSError` unless all of it comes soon."""
    import httptools

    answer, deadline = _Answer(), time.monotonic() + _PATIENCE
    parser = httptools.HttpResponseParser(answer)
    head = [f"{line} HTTP/1.1", "Host: sandyard", f"Content-Length: {len(body)}", *map(": ".join, headers.items())]
    connection.sendall("\r\n".join([*head, "", ""]).encode() + body)
    while not answer.is_complete:
        connection.settimeout(max(deadline - time.monotonic(), 0.001))
        if len(answer.body) > _MOST_READ or time.monotonic() > deadline or not (data := connection.recv(_MOST_READ)):
            raise TimeoutError
        try:
            parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise OSError from error
    return [*map(json.loads, answer.body.splitlines())]


def _exchange(home: Home, reference: str, command: str | list[str], *, as_json: bool) -> list[Any]:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE)
        with socket_address(home.socket) as address:
            connection.connect(address)
        [sandbox] = _call(connection, f"GET /v1/sandboxes/{reference}", headers := home.headers())
        if not sandbox.get("usable"):
            return []
        attempt.sandbox_id = sandbox["sandbox_id"]
        attempt.request_id = request_id = f"req_{os.urandom(12).hex()}"
        if as_json:
            print(f"sandyard: request ID {request_id}", file=sys.stderr, flush=True)
        body = json.dumps({"command": command} | ({} if as_json else {"max_output": PASSED_ON_MAX_OUTPUT}))
        headers |= {"Idempotency-Key": request_id, "Content-Type": "application/json"}
        on_signals(put_off)
        attempt.sent = True
        lines = _call(connection, f"POST /v1/sandboxes/{attempt.sandbox_id}/exec", headers, body.encode())
    attempt.sent = bool(attempt.signal) or "type" in lines[0] or lines[0]["error"]["effect"] != "none"
    return lines


def stream_field(stream: str, content: bytes) -> dict[str, str]:
    try:
        return {stream: content.decode()}
    except UnicodeDecodeError:
        return {f"{stream}_base64": binascii.b2a_base64(content, newline=False).decode()}


def _show(process: dict[str, Any], chunks: list[tuple[str, bytes]], *, as_json: bool) -> int:
    if not as_json:
        for stream, data in chunks:
            target = sys.stdout if stream == "stdout" else sys.stderr
            target.buffer.write(data)
            target.buffer.flush()
        return int(process["exit_code"])
    result: dict[str, Any] = process | {"gap_at": {}}
    for name in ("stdout", "stderr"):
        result |= stream_field(name, b"".join(data for stream, data in chunks if stream == name))
    print(json.dumps({"ok": True, "data": result, "notice": {}, "error": None}, separators=(",", ":")), flush=True)
    return 4 if process["exit_code"] else 0


def run(words: list[str]) -> int | None:
    """The exit code, or None if the whole command line must take over."""
    if not (parsed := _parse(words)) or any(map(os.environ.get, _OTHER_CALLERS)):
        return None
    (reference, command, as_json), lines = parsed, []
    with suppress(Exception):  # whatever is wrong, the whole command line has the words for it
        (home := Home.locate()).create()
        lines = _exchange(home, reference, command, as_json=as_json)
    process = lines[-1]["process"] if lines and lines[-1].get("type") == "end" and not attempt.signal else None
    if not process or process["status"] != "exited" or any(map(process.get, ("truncated", "message", "denials"))):
        return None
    chunks = [(line["stream"], binascii.a2b_base64(line["data"])) for line in lines if line["type"] == "output"]
    if sum(len(data) for _, data in chunks) != process["stdout_size"] + process["stderr_size"]:
        return None
    on_signals(lambda number, _: os._exit(128 + number))
    try:
        return _show(process, chunks, as_json=as_json)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        with suppress(OSError):
            print(f"sandyard: on this machine: {error}", file=sys.stderr, flush=True)
        os._exit(1 if as_json else 125)
