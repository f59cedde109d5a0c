"""Runs a stage or a check at most once, within the time that it is given."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sandyard.client._sync.process import Process
from sandyard.client._sync.sandbox import Sandbox
from sandyard.client.sending import local_errors
from sandyard.model.errors import SandyardError
from sandyard.model.process import ProcessInfo, ProcessStatus
from sandyard.model.units import KIB, MIB, format_duration
from sandyard.tasks.folder import LOGS
from sandyard.tasks.journal import Journal, is_fatal, persistently
from sandyard.tasks.records import Step, now

_LONGEST_GRACE = 5
_LOG_HEAD, _LOG_TAIL, _QUOTED = 16 * MIB, 256 * KIB, 2000


def allow(step: Step, left: float, timeout: float | None = None) -> None:
    """SIGTERM comes at its timeout, or shortly before the end of the time that is `left`. SIGKILL never comes later."""
    step.out_of_time = not timeout or timeout >= left
    term = timeout if timeout and timeout < left else left - min(left / 5, _LONGEST_GRACE)
    step.term_after, step.kill_after = round(term, 3), round(min(term + min(term / 4 + 1, _LONGEST_GRACE), left), 3)


@contextmanager
def _ended_in_time(process: Process, step: Step, save: Callable[[], None]) -> Iterator[None]:
    """The sandbox sends the SIGKILL by itself too, so the limit holds with no runner and no server."""
    over = threading.Event()

    def mind() -> None:
        assert step.started_at
        for signal, after in (("TERM", step.term_after), ("KILL", step.kill_after)):
            if over.wait((after or 0) - (now() - step.started_at).total_seconds()):
                return
            with suppress(SandyardError):
                if process.info().status == ProcessStatus.RUNNING:
                    step.told_to_end = True
                    save()
                    process.kill(signal, request_id=f"{step.request_id}:{signal}")

    minder = threading.Thread(target=mind, daemon=True)
    minder.start()
    try:
        yield
    finally:
        over.set()
        minder.join()


def _record_output(journal: Journal, step: Step, process: Process) -> None:
    """A log keeps the start and the end of it."""
    number = str(step.request_id).rpartition(".")[2]
    step.log = f"{LOGS}/{number:0>3}-{step.kind}-{re.sub(r'[^A-Za-z0-9._-]+', '_', step.name)[:60]}.log"
    path, tail, size = journal.folder.path / step.log, bytearray(), 0
    with local_errors(path):
        path.parent.mkdir(exist_ok=True)
        log = path.open("wb", buffering=0)

    def keep(data: bytes) -> None:
        with local_errors(path):
            log.write(data)

    with log:
        try:
            for chunk in process.stream():
                data = b"\n[sandyard: %d bytes left out]\n" % chunk.skipped * bool(chunk.skipped) + chunk.data
                keep(data[: max(_LOG_HEAD - size, 0)])
                size += len(data)
                tail += data
                del tail[:-_LOG_TAIL]
                journal.watcher.printed(step, data)
        finally:
            if (beyond := size - _LOG_HEAD) > 0:
                gap = beyond - len(tail)
                keep(b"\n[sandyard: %d bytes left out]\n" % gap * (gap > 0) + tail[-beyond:])
            step.output = journal.redact(tail.decode(errors="replace"))[-_QUOTED:]


def _note_end(journal: Journal, step: Step, info: ProcessInfo) -> None:
    seconds = (info.ended_at - info.started_at).total_seconds() if info.ended_at else None
    step.exit_code = info.exit_code
    for denial in info.denials:
        journal.watcher.denied(step, denial)
        journal.remark(f"during {step.name!r}, {denial.message.partition(';')[0]}")
    if step.told_to_end or info.status == ProcessStatus.TIMED_OUT:
        why = f"it was ended at its timeout of {format_duration(step.term_after or 0)}"
        journal.end(step, "timed_out", "time ran short, and it was ended" if step.out_of_time else why, seconds)
    elif not step.out_of_time and (seconds or 0) > (step.term_after or 0):  # no runner was there to end it
        journal.end(step, "timed_out", f"it ran past its timeout of {format_duration(step.term_after or 0)}", seconds)
    else:
        step.out_of_time = False
        message = info.message or f"it exited with code {info.exit_code}"
        journal.end(step, "succeeded" if info.ok else "failed", message, seconds)


def follow(journal: Journal, step: Step, process: Process) -> None:
    """To its end. Raises if that cannot be known."""
    step.process_id = process.id
    with _ended_in_time(process, step, journal.save):
        persistently(lambda: _record_output(journal, step, process))
    _note_end(journal, step, process.latest)


def run(journal: Journal, box: Sandbox, step: Step, command: str | list[str], **options: Any) -> None:
    """For a step that has begun. Its request is the same each time, so a repeat attaches to the first."""
    journal.watcher.began(step)
    if isinstance(command, str) and "\n" in command.strip():
        command = f"set -e; {command}"
    options |= {"stdin": b"", "timeout": step.kill_after, "request_id": step.request_id}
    try:
        process = persistently(lambda: box.spawn(command, **options))
    except SandyardError as error:
        if is_fatal(error) or error.effect != "none":
            raise
        step.out_of_time = False
        journal.end(step, "failed", f"it could not be started: {error.message}")
        return
    follow(journal, step, process)
