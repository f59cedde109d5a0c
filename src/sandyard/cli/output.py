"""What a command prints: one JSON object for programs, or text for people."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import IntEnum
from typing import TYPE_CHECKING, NoReturn

import typer

from sandyard.model.base import printable, to_json
from sandyard.model.errors import ErrorCode, SandyardError

if TYPE_CHECKING:
    from rich.progress import Progress


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    PARTLY_DONE = 3
    COMMAND_FAILED = 4
    CONFIRMATION_NEEDED = 10
    UNKNOWN = 11
    TIMED_OUT = 124
    OWN_FAILURE = 125


_EXITS = {
    ErrorCode.INVALID_ARGUMENT: Exit.BAD_INPUT,
    ErrorCode.PARTIAL_FAILURE: Exit.PARTLY_DONE,
    ErrorCode.CONFIRMATION_REQUIRED: Exit.CONFIRMATION_NEEDED,
    ErrorCode.OUTCOME_UNKNOWN: Exit.UNKNOWN,
}


def plain(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return printable("-" if value is None or value == "" else str(value))


def _new_bar() -> "Progress":
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    title = progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(title, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=None)
    return bar


@dataclass
class Output:
    json: bool = False
    passes_exit_code: bool = False  # so Sandyard's own failures need a code apart
    notice: dict[str, object] = field(default_factory=dict)
    data: object = None  # what was achieved, even if the command then fails
    known: dict[str, str] = field(default_factory=dict)  # IDs for an error to carry
    interrupted_by: int = 0
    after_interrupt: str = ""  # what became of the work

    def interrupt(self, number: int, _: object = None) -> NoReturn:
        self.interrupted_by = number
        raise KeyboardInterrupt

    def say(self, message: str) -> None:
        with suppress(OSError):
            print(f"sandyard: {plain(message)}", file=sys.stderr, flush=True)

    def status(self, message: str) -> None:
        """Progress for a person. A program finds the same in `data`."""
        if not self.json:
            self.say(message)

    def note(self, name: str, message: str) -> None:
        """Something that the user should know, though nothing failed."""
        self.notice[name] = message
        self.status(message)

    def request_id(self, given: str | None) -> str:
        from sandyard.client.endpoint import request_id_or_new

        self.known["request_id"] = request_id = request_id_or_new(given)
        if self.json and given is None:
            self.say(f"request ID {request_id}")
        return request_id

    def _envelope(self, error: SandyardError | None) -> None:
        body = {"ok": error is None, "data": self.data, "notice": self.notice, "error": error and error.info()}
        print(to_json(body), flush=True)

    def done(self, data: object, show: Callable[[], object] | None = None) -> None:
        self.data = data
        if self.json:
            self._envelope(None)
        elif show:
            show()

    def failed(self, error: SandyardError) -> int:
        """Returns the exit code."""
        error.about(**self.known)
        if self.json:
            self._envelope(error)
        else:
            hint = error.hint and error.hint.command not in error.message and error.hint
            self.say(error.message + (f" (try: {hint.command})" if hint else ""))
        return Exit.OWN_FAILURE if self.passes_exit_code and not self.json else _EXITS.get(error.code, Exit.FAILED)

    @contextmanager
    def bar(self) -> Iterator[Callable[[str, int, int | None], None] | None]:
        """Shows a label, bytes done and their total on stderr, from the first call, if a person is there to see it."""
        if not sys.stderr.isatty():
            yield None
            return
        with ExitStack() as showing:
            bars: list[Progress] = []

            def show(label: str, done: int, total: int | None) -> None:
                if not bars:
                    bars.append(showing.enter_context(_new_bar()))
                bars[0].update(bars[0].task_ids[0], description=plain(label), completed=done, total=total)

            yield show

    @contextmanager
    def progress(
        self, label: str, total: Callable[[], int | None] | None = None
    ) -> Iterator[Callable[[int], None] | None]:
        """A bar for one transfer."""
        with self.bar() as show:
            size = total() if show and total else None
            yield (lambda done: show(label, done, size)) if show else None


out = Output()


def table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Never cuts or wraps a cell, so IDs can be copied and the output piped."""
    lines = [[plain(cell) for cell in row] for row in ([headers] if headers else []) + list(rows)]
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        text = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        typer.secho(text.rstrip(), bold=(bool(headers) and index == 0) or None)
