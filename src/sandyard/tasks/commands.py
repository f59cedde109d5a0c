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
from sandyard.model.request import Isolation
from sandyard.model.units import KIB, MIB, format_duration
from sandyard.tasks.folder import LOGS
from sandyard.tasks.journal import Journal, raise_if_fatal, with_retries
from sandyard.tasks.pipelines import stopping_at_failed_lines, stopping_at_failures
from sandyard.tasks.records import Step, now

_LONGEST_GRACE = 5
_LOG_HEAD, _LOG_TAIL, _QUOTED = 16 * MIB, 256 * KIB, 2000


def allow(step: Step, left: float, timeout: float | None = None) -> None:
    """Schedule a step's SIGTERM at its timeout, or shortly before `left` runs out, and its SIGKILL within `left`."""
    step.out_of_time = not timeout or timeout >= left
    step.checks_pipelines = True
    term = timeout if timeout and timeout < left else left - min(left / 5, _LONGEST_GRACE)
    step.term_after = round(term, 3)
    step.kill_after = round(min(term + min(term / 4 + 1, _LONGEST_GRACE), left), 3)


@contextmanager
def _ended_in_time(process: Process, step: Step, save: Callable[[], None]) -> Iterator[None]:
    """Signal the process on schedule. The sandbox sends SIGKILL too, so the limit holds with no runner or server."""
    over = threading.Event()

    def send_signals() -> None:
        assert step.started_at
        for signal, after in (("TERM", step.term_after), ("KILL", step.kill_after)):
            if over.wait((after or 0) - (now() - step.started_at).total_seconds()):
                return
            with suppress(SandyardError):
                if process.info().status == ProcessStatus.RUNNING:
                    step.told_to_end = True
                    save()
                    process.kill(signal, request_id=f"{step.request_id}:{signal}")

    timer = threading.Thread(target=send_signals, daemon=True)
    timer.start()
    try:
        yield
    finally:
        over.set()
        timer.join()


def _gap_notice(size: int) -> bytes:
    return b"\n[sandyard: %d bytes left out]\n" % size if size > 0 else b""


def _record_output(journal: Journal, step: Step, process: Process) -> None:
    """Write the start and the end of a process's output to the step's log."""
    number = str(step.request_id).rpartition(".")[2]
    step.log = f"{LOGS}/{number:0>3}-{step.kind}-{re.sub(r'[^A-Za-z0-9._-]+', '_', step.name)[:60]}.log"
    path = journal.folder.path / step.log
    tail, size = bytearray(), 0
    with local_errors(path):
        path.parent.mkdir(exist_ok=True)
        log = path.open("wb", buffering=0)

    def keep(data: bytes) -> None:
        with local_errors(path):
            log.write(data)

    with log:
        try:
            for chunk in process.stream(allow_gaps=True):
                data = _gap_notice(chunk.skipped) + chunk.data
                keep(data[: max(_LOG_HEAD - size, 0)])
                size += len(data)
                tail += data
                del tail[:-_LOG_TAIL]
                journal.watcher.printed(step, data)
        finally:
            if (beyond := size - _LOG_HEAD) > 0:
                keep(_gap_notice(beyond - len(tail)) + tail[-beyond:])
            step.output = journal.redact(tail.decode(errors="replace"))[-_QUOTED:]


def _note_end(journal: Journal, step: Step, info: ProcessInfo) -> None:
    seconds = (info.ended_at - info.started_at).total_seconds() if info.ended_at else None
    step.exit_code = info.exit_code
    if info.hint:
        journal.remark(f"during {step.name!r}: {info.hint}")
    for denial in info.denials:
        journal.watcher.denied(step, denial)
        journal.remark(f"during {step.name!r}, {denial.without_advice}")
    timeout = format_duration(step.term_after or 0)
    if step.told_to_end or info.status == ProcessStatus.TIMED_OUT:
        why = "time ran short, and it was ended" if step.out_of_time else f"it was ended at its timeout of {timeout}"
        journal.end(step, "timed_out", why, seconds, out_of_time=step.out_of_time)
    elif not step.out_of_time and (seconds or 0) > (step.term_after or 0):  # no runner was there to end it
        journal.end(step, "timed_out", f"it ran past its timeout of {timeout}", seconds)
    else:
        message = info.message or f"it exited with code {info.exit_code}"
        journal.end(step, "succeeded" if info.ok else "failed", message, seconds)


def follow(journal: Journal, step: Step, process: Process) -> None:
    """Follow a process to its end and record the result. Raise if that cannot be known."""
    step.process_id = process.id
    with _ended_in_time(process, step, journal.save):
        with_retries(_record_output, journal, step, process)
    _note_end(journal, step, process.latest)


def run(journal: Journal, box: Sandbox, step: Step, command: str | list[str], **options: Any) -> None:
    """Run a step that has begun. Its request is the same each time, so a repeat attaches to the first."""
    journal.watcher.began(step)
    if isinstance(command, str) and step.checks_pipelines:
        command = stopping_at_failures(command, has_processes=box.latest.isolation != Isolation.JS_ISOLATE)
    elif isinstance(command, str):
        command = stopping_at_failed_lines(command)
        if "|" in command:
            journal.remark(f"an earlier Sandyard began {step.name!r}, so only the last part of its pipelines counted")
    options |= {"stdin": b"", "timeout": step.kill_after, "request_id": step.request_id}
    try:
        process = with_retries(box.spawn, command, **options)
    except SandyardError as error:
        raise_if_fatal(error)
        if error.effect != "none":
            raise
        journal.end(step, "failed", f"it could not be started: {error.message}")
        return
    follow(journal, step, process)
