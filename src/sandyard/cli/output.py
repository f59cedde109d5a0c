"""What a command prints: one JSON object for programs, or text for people."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from typing import TYPE_CHECKING, NoReturn, TypeVar

from sandyard.client.endpoint import request_id_or_new
from sandyard.client.http import encode_json
from sandyard.client.lazy import base, errors

if TYPE_CHECKING:
    from rich.progress import Progress

    _T = TypeVar("_T")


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
    "INVALID_ARGUMENT": Exit.BAD_INPUT,
    "PARTIAL_FAILURE": Exit.PARTLY_DONE,
    "CONFIRMATION_REQUIRED": Exit.CONFIRMATION_NEEDED,
    "OUTCOME_UNKNOWN": Exit.UNKNOWN,
}
_STYLES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def plain(value: object) -> str:
    """Format a value for a terminal, with any control characters escaped."""
    if hasattr(value, "astimezone"):
        return f"{value.astimezone():%Y-%m-%d %H:%M:%S}"
    text = "-" if value is None or value == "" else str(value)
    return text if text.isprintable() else base.printable(text)


def styled(text: str, style: str) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if sys.stdout.isatty() else text


def _new_bar() -> Progress:
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    title = progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(title, *columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task("", total=None)
    return bar


class Output:
    """The state that decides how this process reports its result or its failure."""

    def __init__(self) -> None:
        self.json = False
        self.passes_exit_code = False  # if so, Sandyard's own failures need an exit code of their own
        self.notice: dict[str, object] = {}
        self.data: object = None  # what was achieved, even if the command then fails
        self.known: dict[str, str] = {}  # IDs for an error to carry
        self.interrupted_by = 0  # a signal's number
        self.after_interrupt = ""  # what became of the work
        self.is_feeding_stdin = False  # in a thread that may outlast the command

    def interrupt(self, number: int, _: object = None) -> NoReturn:
        self.interrupted_by = number
        raise KeyboardInterrupt

    def say(self, message: str) -> None:
        with suppress(OSError):
            print(f"sandyard: {plain(message)}", file=sys.stderr, flush=True)

    def status(self, message: str) -> None:
        """Show progress to a person. A program finds the same facts in `data`."""
        if not self.json:
            self.say(message)

    def note(self, name: str, message: str) -> None:
        """Tell the user something that matters, although nothing failed."""
        self.notice[name] = message
        self.status(message)

    def request_id(self, given: str | None) -> str:
        self.known["request_id"] = request_id = request_id_or_new(given)
        if self.json and given is None:
            self.say(f"request ID {request_id}")
        return request_id

    def _envelope(self, error: errors.SandyardError | None) -> None:
        body = {"ok": error is None, "data": self.data, "notice": self.notice, "error": error and error.info()}
        print(encode_json(body), flush=True)

    def done(self, data: _T, text: str | Callable[[_T], object] | None = None) -> None:
        """Report the result: `data` as JSON, or else `text`, which is a line or a function that prints `data`."""
        self.data = data
        if self.json:
            self._envelope(None)
        elif callable(text):
            text(data)
        elif text is not None:
            print(text)

    def listed(self, items: Sequence[object], headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self.done({"items": items}, lambda _: table(headers, rows))

    def failed(self, error: errors.SandyardError) -> int:
        """Report an error, and return the exit code."""
        error.about(**self.known)
        if self.json:
            self._envelope(error)
        else:
            command = error.hint.command if error.hint else ""
            self.say(error.message if command in error.message else f"{error.message} (try: {command})")
            if self.passes_exit_code:
                return Exit.OWN_FAILURE
        return _EXITS.get(error.code.value, Exit.FAILED)

    @contextmanager
    def bar(self) -> Iterator[Callable[[str, int, int | None], None] | None]:
        """Yield a function that shows a label, the bytes done and their total on stderr, or None without a terminal."""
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
        """Yield a function that updates the progress bar of one transfer, or None without a terminal."""
        with self.bar() as show:
            size = total() if show and total else None
            yield (lambda done: show(label, done, size)) if show else None


out = Output()


def table(headers: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print a table. It never cuts or wraps a cell, so IDs can be copied and the output can be piped."""
    lines = [[plain(cell) for cell in row] for row in ([headers] if headers else []) + list(rows)]
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for index, line in enumerate(lines):
        text = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True))
        print(styled(text.rstrip(), "bold") if headers and index == 0 else text.rstrip())
    sys.stdout.flush()  # so that it comes before any later line on stderr


def facts(rows: Iterable[tuple[str, object]]) -> None:
    """Print each name with its value, unless it has none."""
    table(None, [row for row in rows if row[1]])
