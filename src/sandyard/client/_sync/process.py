# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""A process in a sandbox."""

import signal as signals
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from sandyard.client.endpoint import RETRY_DELAYS, derived_id, is_server_down, request_id_or_new, segment
from sandyard.client.output import Collector
from sandyard.client.sending import Data, pieces_of
from sandyard.client.wire import BrokenStreamError
from sandyard.model.errors import SandyardError, invalid, outcome_unknown
from sandyard.model.files import Changed
from sandyard.model.process import MAX_STDIN_WRITE, Chunk, Command, Kill, ProcessInfo, ProcessResult, TerminalSize
from sandyard.model.validation import parse

from . import runtime
from .answer import Answer
from .transport import Transport, json_lines


def _is_out_of_reach(error: SandyardError) -> bool:
    return is_server_down(error) or error.subtype == "sandbox_unreachable"


class Process:
    """It runs on whether or not anyone reads it. `latest` is what the server last said of it."""

    def __init__(self, transport: Transport, info: ProcessInfo) -> None:
        self._transport = transport
        self._path = f"/sandboxes/{segment(info.sandbox_id)}/processes/{segment(info.id)}"
        self.id = info.id
        self.latest = info
        self._heard = False  # a heartbeat came on the last connection, so it was sound for a while

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} in {self.latest.sandbox_id}>"

    def info(self) -> ProcessInfo:
        self.latest = self._transport.call(ProcessInfo, "GET", self._path)
        return self.latest

    def _open_output(self, cursor: int, *, follow: bool) -> AbstractContextManager[Answer]:
        return self._transport.open(
            "GET", f"{self._path}/output", query={"cursor": cursor, "follow": follow, "raw": True}
        )

    def stream(self, cursor: int | None = None, *, follow: bool = True) -> Generator[Chunk]:
        """Yields output from `cursor` until the process ends or, without `follow`, until there is no more yet.

        A broken connection is resumed where it broke. If that fails, this raises: it never just stops.
        """
        if not isinstance(cursor or 0, int) or (cursor or 0) < 0:
            raise invalid(f"{cursor!r} is not a cursor; pass the `cursor` of the last chunk that you read")
        cursor, failures = cursor or 0, 0
        while True:
            try:
                with self._open_output(cursor, follow=follow) as response:
                    for chunk in self._read(json_lines(response), cursor):
                        cursor, failures = chunk.cursor, 0
                        yield chunk
                return
            except (BrokenStreamError, SandyardError) as error:
                failures = 1 if self._heard else failures + 1
                self._give_up_unless_worth_retrying(error, failures)
            runtime.sleep(RETRY_DELAYS[failures])

    def _give_up_unless_worth_retrying(self, error: Exception, failures: int) -> None:
        info = self.latest
        if isinstance(error, SandyardError) and not _is_out_of_reach(error):
            raise error.after_acting().about(request_id=info.request_id, sandbox_id=info.sandbox_id, process_id=info.id)
        if failures >= len(RETRY_DELAYS) or is_server_down(error):
            unknown = outcome_unknown(
                "no_answer", f"lost touch with {info.id}, which may still run: {error}", info.request_id
            )
            raise unknown.about(sandbox_id=info.sandbox_id, process_id=info.id) from error

    def _read(self, lines: Generator[dict[str, Any]], cursor: int) -> Iterator[Chunk]:
        ended = self._heard = False
        with runtime.closing(lines):
            for line in lines:
                if line["type"] == "output":
                    data = line["data"]
                    yield Chunk(line["stream"], data, line["cursor"], line["cursor"] - len(data) - cursor)
                    cursor = line["cursor"]
                elif line["type"] == "end":
                    ended = True
                    self.latest = ProcessInfo.model_validate(line["process"] | {"replayed": self.latest.replayed})
                elif line["type"] == "heartbeat":
                    self._heard = True
        if not ended:
            raise BrokenStreamError("the output stopped before its end")

    def _with_result(self, error: SandyardError, collector: Collector) -> SandyardError:
        if error.subtype != "no_answer":
            with suppress(SandyardError):
                self.info()
        error.result = collector.result(self.latest)
        return error

    def _collect(self, collector: Collector) -> ProcessResult:
        try:
            with runtime.closing(self.stream(collector.cursor)) as chunks:
                for chunk in chunks:
                    collector.add(chunk)
        except SandyardError as error:
            raise self._with_result(error, collector) from None
        return collector.result(self.latest)

    def wait(self, *, check: bool = False) -> ProcessResult:
        """Waits for the end, and returns the result with the output from the start."""
        result = self._collect(Collector(self.latest.max_output))
        return result.check() if check else result

    def _send(self, data: bytes, request_id: str, *, close: bool, offset: int | None = None) -> None:
        path = f"{self._path}/stdin"
        options = {"query": {"close": close, "offset": offset}, "content": data, "request_id": request_id}
        self._transport.call(Changed, "POST", path, patient=True, **options)

    def write(self, data: Data, *, request_id: str | None = None) -> None:
        """Writes to stdin, waiting while the pipe is full. Raises `BrokenPipeError` if it is closed."""
        request_id = request_id_or_new(request_id)
        count = 0
        for piece in runtime.iterate(pieces_of(data, MAX_STDIN_WRITE)):
            self._send(piece, derived_id(request_id, count) if count else request_id, close=False)
            count += 1

    def feed(self, data: Data) -> None:
        """Gives it the whole of its stdin, and closes that. It may end without reading all of it.

        Repeating this, from any client, sends only what the process has not had yet.
        """
        offset = 0

        def send(piece: bytes, *, close: bool) -> bool:
            try:
                self._send(piece, self.latest.request_id, close=close, offset=offset)
            except SandyardError as error:
                if error.subtype == "stdin_closed" or "state" in error.details:  # `wait` says how it ended
                    return False
                raise
            return True

        for piece in runtime.iterate(pieces_of(data, MAX_STDIN_WRITE)):
            if not send(piece, close=False):
                return
            offset += len(piece)
        send(b"", close=True)

    def close_stdin(self, *, request_id: str | None = None) -> None:
        """On a terminal, types Ctrl-D."""
        self._send(b"", request_id_or_new(request_id), close=True)

    def resize(self, rows: int, cols: int, *, request_id: str | None = None) -> None:
        body, request_id = parse(TerminalSize, {"rows": rows, "cols": cols}), request_id_or_new(request_id)
        self._transport.call(Changed, "POST", f"{self._path}/resize", body=body, request_id=request_id)

    def kill(self, signal: int | str | signals.Signals = "KILL", *, request_id: str | None = None) -> ProcessInfo:
        """Signals the process and all that it started. After the default, SIGKILL, they are gone on return."""
        body, request_id = parse(Kill, {"signal": signal}), request_id_or_new(request_id)
        self.latest = self._transport.call(ProcessInfo, "POST", f"{self._path}/kill", body=body, request_id=request_id)
        return self.latest


def start(transport: Transport, sandbox_path: str, command: Command, request_id: str, *, sent: bool = False) -> Process:
    body = command.model_dump(exclude_defaults=True)
    info = transport.call(ProcessInfo, "POST", f"{sandbox_path}/processes", body=body, request_id=request_id, sent=sent)
    return Process(transport, info)


def run(transport: Transport, sandbox_path: str, command: Command, request_id: str) -> ProcessResult:
    """Starts the command and reads its output in one request. If that breaks, goes on with two."""
    collector, process = Collector(command.max_output), None
    body = command.model_dump(exclude_defaults=True)
    try:
        with transport.open(
            "POST", f"{sandbox_path}/exec", query={"raw": True}, body=body, request_id=request_id
        ) as response:
            lines = json_lines(response)
            for line in lines:
                process = Process(transport, ProcessInfo.model_validate(line["process"]))
                break
            if process:
                for chunk in process._read(lines, 0):
                    collector.add(chunk)
                return collector.result(process.latest)
    except BrokenStreamError:
        pass
    except SandyardError as error:
        if not process:
            raise
        if not _is_out_of_reach(error):
            raise process._with_result(error.after_acting(), collector) from None
    process = process or start(transport, sandbox_path, command, request_id, sent=True)
    return process._collect(collector)
