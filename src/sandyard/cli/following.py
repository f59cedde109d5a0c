"""Shows a process as if it were a local one."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from sandyard.cli.output import Exit, out
from sandyard.cli.quick import stream_field
from sandyard.model.errors import SandyardError
from sandyard.model.process import ProcessInfo, ProcessResult, ProcessStatus
from sandyard.model.units import MIB

if TYPE_CHECKING:
    from sandyard import Process


def result_data(result: ProcessResult) -> dict[str, object]:
    data: dict[str, object] = result.model_dump(mode="json", exclude={"stdout_bytes", "stderr_bytes"})
    for stream, content in (("stdout", result.stdout_bytes), ("stderr", result.stderr_bytes)):
        data |= stream_field(stream, content)
    return data


def exit_code(info: ProcessInfo) -> int:
    if out.json:
        return Exit.DONE if info.ok else Exit.COMMAND_FAILED
    if info.status == ProcessStatus.TIMED_OUT:
        return Exit.TIMED_OUT
    return 128 + info.signal if info.signal else Exit.OWN_FAILURE if info.exit_code is None else info.exit_code


def _why_missing(info: ProcessInfo) -> str:
    fitted = info.stdout_size is not None and info.stdout_size + (info.stderr_size or 0) <= info.max_output
    return (
        "it is no longer kept"
        if fitted or info.status in (ProcessStatus.CANCELLED, ProcessStatus.LOST)
        else "raise --max-output"
    )


def pass_output(process: "Process", cursor: int = 0, *, follow: bool = True) -> int:
    """Copies its output to ours, byte for byte. Returns the cursor."""
    skipped = 0
    for chunk in process.stream(cursor, follow=follow):
        target = sys.stdout if chunk.stream == "stdout" else sys.stderr
        target.buffer.write(chunk.data)
        target.buffer.flush()
        cursor, skipped = chunk.cursor, skipped + chunk.skipped
    info = process.latest
    if gone := max((info.stdout_size or 0) + (info.stderr_size or 0) - cursor, 0):
        out.note("truncated", f"the last {gone:,} bytes of output are no longer kept")
    elif skipped:
        out.note("truncated", f"{skipped:,} bytes from the middle of the output are missing; {_why_missing(info)}")
    return cursor


def _note_denials(info: ProcessInfo) -> None:
    for denial in info.denials:
        out.status(denial.message)
    if info.denials:
        out.notice["network"] = ". ".join(denial.message for denial in info.denials)


def follow(process: "Process") -> ProcessInfo:
    """Waits for the end. Under `-o json` the output is gathered into `out.data`, and otherwise passed on."""
    out.known["process_id"] = process.id
    if not out.json:
        pass_output(process)
        if process.latest.message:
            out.say(process.latest.message)
        _note_denials(process.latest)
        return process.latest
    try:
        result = process.wait()
    except SandyardError as error:
        out.data = error.result and result_data(error.result)
        raise
    out.data = result_data(result)
    _note_denials(result)
    if result.truncated:
        out.note("truncated", f"part of the output is missing, at gap_at; {_why_missing(result)}")
    return result


def feed_stdin(process: "Process") -> None:
    """Copies our stdin to the process in the background. If that fails it is killed, not left with half its input."""

    def pieces() -> Iterator[bytes]:
        while data := os.read(0, MIB):
            yield data

    def copy() -> None:
        try:
            process.feed(pieces())
        except Exception as error:
            out.note("stdin", f"stdin could not be passed on: {error}")
            with suppress(SandyardError):
                process.kill()

    threading.Thread(target=copy, daemon=True).start()
