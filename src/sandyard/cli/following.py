"""Shows a process in a sandbox as if it were a local one."""

import _thread  # `threading` takes over a millisecond to import and to start a thread
import binascii
import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from sandyard.cli.output import Exit, out
from sandyard.client import lazy
from sandyard.client._sync.handle import ProcessHandle
from sandyard.client.endpoint import request_id_or_new
from sandyard.client.http import Json
from sandyard.client.lazy import errors
from sandyard.client.output import output_size

_STDIN_PIECE = 1 << 20


def text_or_base64(name: str, content: bytes) -> dict[str, str]:
    """Return `content` as the JSON field `name` or, if it is not UTF-8, as `name_base64`."""
    try:
        return {name: content.decode()}
    except UnicodeDecodeError:
        return {f"{name}_base64": binascii.b2a_base64(content, newline=False).decode()}


def _result_data(fields: Json) -> Json:
    data = dict(fields)
    for stream in ("stdout", "stderr"):
        data |= text_or_base64(stream, data.pop(f"{stream}_kept"))
    return data


def exit_code(record: Json) -> int:
    if out.json:
        return Exit.DONE if record["exit_code"] == 0 else Exit.COMMAND_FAILED
    if record["status"] == "timed_out":
        return Exit.TIMED_OUT
    if record["signal"]:
        return 128 + int(record["signal"])
    return Exit.OWN_FAILURE if record["exit_code"] is None else int(record["exit_code"])


def finish(process: ProcessHandle) -> int:
    out.done(out.data)
    return exit_code(process.record)


def pass_output(process: ProcessHandle, cursor: int = 0, *, follow: bool = True, until_closed: bool = False) -> None:
    """Copy the process's output to ours, byte for byte. Raise at the end if some of it is lost."""
    for chunk in process.stream(cursor, follow=follow, until_closed=until_closed):
        target = sys.stdout if chunk.stream == "stdout" else sys.stderr
        target.buffer.write(chunk.data)
        target.buffer.flush()
    if process.record["truncated"]:
        out.note("truncated", "the middle of the output is left out; raise --max-output")


def set_result(fields: Json, **more: object) -> None:
    """Make the fields of a `ProcessResult` the data of the JSON envelope. Raise if some of its output is lost."""
    out.data = _result_data(fields) | more
    if fields["output_lost"]:
        raise lazy.process.ProcessResult.model_validate(fields).loss()
    if fields["truncated"]:
        out.note("truncated", "part of the output is left out, at gap_at; raise --max-output")


def follow(process: ProcessHandle) -> None:
    """Wait for the process to end. Under `-o json`, collect its output in `out.data`; otherwise pass it on."""
    out.known["process_id"] = process.id
    if out.json:
        try:
            fields = process.collect()
        except errors.SandyardError as error:
            if result := error.result:
                kept = {"stdout_kept": result.stdout_kept, "stderr_kept": result.stderr_kept}
                out.data = _result_data(result.model_dump(mode="json", exclude={*kept}) | kept)
            raise
        set_result(fields)
    else:
        pass_output(process)
    if process.record["message"]:
        out.status(process.record["message"])
    if hint := process.record.get("hint"):
        out.note("hint", hint)
    denials = [denial["message"] for denial in process.record.get("denials", [])]
    for message in denials:
        out.status(message)
    if denials:
        out.notice["network"] = ". ".join(denials)


def follow_and_finish(process: ProcessHandle) -> int:
    """Follow a process in a sandbox that lives on, report its result, and return the exit code."""
    follow(process)
    record = process.record
    if record.get("output_open"):
        logs = f"process logs {record['sandbox_id']} {process.id} --cursor {output_size(record)} --until-closed"
        out.note("output_open", f"something that it left running can still write; `sandyard {logs}` shows that")
    return finish(process)


def _stdin_pieces() -> Iterator[tuple[bytes, bool]]:
    """Yield our stdin in pieces, and mark the last. An end that has arrived already needs no request of its own."""
    is_last = False
    while not is_last:
        piece = os.read(0, _STDIN_PIECE)
        is_last = not piece
        if piece and select.select([0], [], [], 0)[0]:
            more = os.read(0, _STDIN_PIECE)
            piece, is_last = piece + more, not more
        yield piece, is_last


def prepare_for_stdin() -> None:
    """Load what `feed_stdin` needs while the server starts the process, since hashlib is slow to import."""
    _thread.start_new_thread(import_module, ("sandyard.client.stdin",))


def feed_stdin(process: ProcessHandle) -> None:
    """Copy our stdin to the process in the background. If that fails, kill it, so it never acts on half its input.

    For a repeated request, wait until our stdin is known to match the earlier one, and raise if it does not.
    """
    replayed = process.record["replayed"]
    verdict: list[Exception | None] = []
    undecided = _thread.allocate_lock()
    undecided.acquire()

    def decide(conflict: Exception | None = None) -> None:
        if not verdict:
            verdict.append(conflict)
            undecided.release()

    def copy() -> None:
        try:
            process.feed(_stdin_pieces(), decide, is_new=not replayed)
        except Exception as error:
            if replayed and not verdict:
                decide(error)
                return
            out.note("stdin", f"stdin could not be passed on: {error}")
            with suppress(errors.SandyardError):
                process.kill(request_id_or_new(None))
        finally:
            decide()

    out.is_feeding_stdin = True
    _thread.start_new_thread(copy, ())
    if replayed:
        undecided.acquire()  # until `decide` releases it
        if conflict := verdict[0]:
            raise conflict
