"""Shows a task's steps and their output on stderr, as they happen."""

import shlex
import sys
from contextlib import suppress
from pathlib import Path

from sandyard.cli.output import out
from sandyard.model.base import printable
from sandyard.model.network import Denial, Target
from sandyard.model.units import format_duration
from sandyard.tasks import Step, Watcher, read_report

_LONGEST_LINE = 4096


def _show(line: str) -> None:
    with suppress(OSError):
        print(printable(line), file=sys.stderr, flush=True)


def _title(step: Step) -> str:
    return f"check of {step.name}" if step.kind == "check" else step.name


class Progress(Watcher):
    def __init__(self) -> None:
        self._unfinished = b""

    def opened(self, folder: Path) -> None:
        out.known["request_id"] = request_id = read_report(folder).request_id
        if out.json:
            out.say(f"request ID {request_id}, in {folder}")
        out.after_interrupt = f"the sandbox runs on; go on with `sandyard task resume {shlex.quote(str(folder))}`"

    def began(self, step: Step) -> None:
        limit = f" of {format_duration(step.term_after)}" if step.term_after else ""
        _show(f"{_title(step)}: running; it fails if {step.fails_if}{limit}")

    def printed(self, step: Step, data: bytes) -> None:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > _LONGEST_LINE:
            lines, self._unfinished = [*lines, self._unfinished], b""
        for line in lines:
            _show("  | " + line[:_LONGEST_LINE].rstrip(b"\r").decode(errors="replace").expandtabs())

    def denied(self, step: Step, denial: Denial) -> None:
        target = Target(denial.host, port=denial.port)
        advice = f"; `allow: [{target}]` in the task would allow it" if denial.flag else ""
        _show(f"{_title(step)}: {denial.without_advice}{advice}")

    def ended(self, step: Step) -> None:
        if self._unfinished:
            self.printed(step, b"\n")
        time = "" if step.seconds is None else f" in {format_duration(step.seconds)}"
        _show(f"{_title(step)}: {step.status.replace('_', ' ')}{time}; {step.message}")
