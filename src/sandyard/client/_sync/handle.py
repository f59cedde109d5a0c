# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""The calls about one process: start it, read its output, feed its stdin and kill it.

The SDK and `sandyard exec` share this module. It works on plain JSON, so that `exec` does not have to import pydantic.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress

from sandyard.client import lazy
from sandyard.client.endpoint import delay_before_resuming, is_unreachable, request_id_or_new, segment
from sandyard.client.http import BrokenStreamError, Json
from sandyard.client.lazy import errors
from sandyard.client.output import Collector, OutputChunk, output_size

from . import runtime
from .transport import Transport


class ProcessHandle:
    """A process in a sandbox. `record` is the JSON of the last `ProcessInfo` that the server sent."""

    def __init__(self, transport: Transport, record: Json) -> None:
        self._transport = transport
        self._had_heartbeat = False  # if so, the last connection worked for a while
        self.record = record
        self.id: str = record["process_id"]
        self._ids = {name: record[name] for name in ("request_id", "sandbox_id", "process_id")}
        self.path = f"/sandboxes/{segment(record['sandbox_id'])}/processes/{segment(self.id)}"

    def info(self) -> lazy.process.ProcessInfo:
        return lazy.process.ProcessInfo.model_validate(self.record)

    def refresh(self) -> None:
        self.record = self._transport.call_json("process_id", "GET", self.path)

    def stream(
        self, cursor: int = 0, *, follow: bool = True, until_closed: bool = False, allow_gaps: bool = False
    ) -> Generator[OutputChunk]:
        """Yield the output from `cursor` on. Unless `allow_gaps` is set, raise at the end if some of it was lost."""
        missing = 0
        with runtime.closing(self._chunks(cursor, follow=follow, until_closed=until_closed or None)) as chunks:
            for chunk in chunks:
                cursor = chunk.cursor
                missing += chunk.skipped
                yield chunk
        total = max(output_size(self.record), cursor)
        missing += total - cursor
        self.record = self.record | {"truncated": missing > 0}
        if missing and not allow_gaps and self.info().is_loss(missing, total):
            raise self.info().output_lost_error(missing, total)

    def _chunks(self, cursor: int, **query: bool | int | None) -> Generator[OutputChunk]:
        """Yield the output, and resume at the cursor whenever the connection breaks."""
        failures = 0
        while True:
            try:
                position = {**query, "cursor": cursor, "raw": True}
                with self._transport.lines("GET", f"{self.path}/output", query=position) as lines:
                    for chunk in self._read(lines, cursor):
                        cursor = chunk.cursor
                        failures = 0
                        yield chunk
                return
            except (BrokenStreamError, errors.SandyardError) as error:
                if isinstance(error, errors.SandyardError) and not is_unreachable(error):
                    error.after_acting().about(**self._ids)
                    raise
                failures = 1 if self._had_heartbeat else failures + 1
                delay = delay_before_resuming(self.id, error, failures, self._ids)
            runtime.sleep(delay)

    def _read(self, lines: Iterator[Json], cursor: int) -> Iterator[OutputChunk]:
        ended = self._had_heartbeat = False
        for line in lines:
            if line["type"] == "output":
                data = line["data"]
                yield OutputChunk(line["stream"], data, line["cursor"], line["cursor"] - len(data) - cursor)
                cursor = line["cursor"]
            elif line["type"] == "end":
                ended = True
                self.record = line["process"] | {"replayed": self.record["replayed"]}
            elif line["type"] == "heartbeat":
                self._had_heartbeat = True
        if not ended:
            raise BrokenStreamError("the output stopped before its end")

    def _with_result(self, error: errors.SandyardError, collector: Collector) -> errors.SandyardError:
        if error.subtype != "no_answer":
            with suppress(errors.SandyardError):
                self.refresh()
        error.result = collector.result(self.info())
        return error

    def collect(self, collector: Collector | None = None) -> Json:
        """Wait for the process to end, and return the fields of its `ProcessResult`."""
        collector = collector or Collector(self.record["max_output"])
        try:
            with runtime.closing(self._chunks(collector.cursor, pace=collector.capacity)) as chunks:
                for chunk in chunks:
                    collector.add(chunk)
        except errors.SandyardError as error:
            raise self._with_result(error, collector) from None
        return collector.result_fields(self.record)

    def write(self, data: bytes, request_id: str, *, close: bool, offset: int | None = None) -> None:
        options = {"query": {"close": close, "offset": offset}, "content": data, "request_id": request_id}
        self._transport.call_json("request_id", "POST", f"{self.path}/stdin", no_timeout=True, **options)

    def feed(
        self, pieces: Iterator[tuple[bytes, bool]], on_match: Callable[[], object], *, is_new: bool = False
    ) -> None:
        """Write the part of `pieces` that the process has not received yet. The last is marked, and closes its stdin.

        `is_new` says that the caller has just started the process, which saves asking what it has received.
        """
        from sandyard.client.stdin import StdinCheck, StdinEndedError, detecting_end  # hashlib is slow to import

        def received() -> Json:
            with detecting_end():
                return self._transport.call_json("closed", "GET", f"{self.path}/stdin")

        with suppress(StdinEndedError):  # the output says how the process ended
            before = {"size": 0, "sha256": None, "closed": False} if is_new else received()
            check = StdinCheck(before, self._ids, on_match)
            for piece, is_last in runtime.iterate(pieces):
                if (new := check.take(piece, is_last=is_last)) or is_last:
                    with detecting_end():
                        self.write(new, self.record["request_id"], close=is_last, offset=check.size - len(new))
            check.confirm(received())

    def kill(self, request_id: str, signal: int = 9) -> None:
        options = {"body": {"signal": signal}, "request_id": request_id}
        self.record = self._transport.call_json("process_id", "POST", f"{self.path}/kill", **options)


def find(transport: Transport, sandbox_id: str, process_id: str) -> ProcessHandle:
    path = f"/sandboxes/{segment(sandbox_id)}/processes/{segment(process_id)}"
    return ProcessHandle(transport, transport.call_json("process_id", "GET", path))


def start(
    transport: Transport, sandbox_id: str, command: Json, request_id: str, *, sent: bool = False
) -> ProcessHandle:
    options = {"body": command, "request_id": request_id, "sent": sent}
    record = transport.call_json("process_id", "POST", f"/sandboxes/{segment(sandbox_id)}/processes", **options)
    return ProcessHandle(transport, record)


def run(transport: Transport, sandbox_id: str, command: Json, request_id: str, max_output: int) -> Json:
    """Start a command and collect its output in one request. If that breaks, find the process again and resume."""
    collector = Collector(max_output)
    process = None
    options = {"query": {"raw": True, "pace": max_output}, "body": command, "request_id": request_id}
    try:
        with transport.lines("POST", f"/sandboxes/{segment(sandbox_id)}/exec", **options) as lines:
            if first := next(lines, None):
                process = ProcessHandle(transport, first["process"])
                for chunk in process._read(lines, 0):
                    collector.add(chunk)
                return collector.result_fields(process.record)
    except BrokenStreamError:
        pass
    except errors.SandyardError as error:
        if not process:
            raise
        if not is_unreachable(error):
            raise process._with_result(error.after_acting(), collector) from None
    process = process or start(transport, sandbox_id, command, request_id, sent=True)
    return process.collect(collector)


def await_receipt(transport: Transport, request_id: str) -> Json:
    """Return a request's receipt, waiting briefly for one that is still in flight. Return {} if there is none."""
    for delay in (0, 0.1, 0.4):
        runtime.sleep(delay)
        try:
            return transport.call_json("request_id", "GET", f"/requests/{segment(request_id)}")
        except errors.SandyardError as error:
            if error.subtype != "request_not_found":
                raise
    return {}


def kill_request(transport: Transport, request_id: str) -> bool:
    """Kill the command that a request started, and return whether that ended it."""
    with runtime.shielded(), suppress(errors.SandyardError):
        if record := (await_receipt(transport, request_id)).get("process"):
            process = ProcessHandle(transport, record)
            process.kill(request_id_or_new(None))
            return bool(process.record["status"] == "cancelled")
    return False
