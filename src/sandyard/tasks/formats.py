"""Checks that a file parses as its format and matches its schema. The file comes from a sandbox, and is untrusted."""

import csv
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TextIO

from sandyard.model.text import encoding_of
from sandyard.model.units import MIB, format_size
from sandyard.tasks import schemas
from sandyard.tasks.spec import Format

MAX_JSON = 64 * MIB
MAX_LINE = 16 * MIB
MAX_MEMORY = 2048 * MIB  # for matching a schema

_DELIMITERS = ",;\t|"

Mismatch = Callable[[object], str | None]  # says why a value does not match the schema


class _InvalidFileError(Exception):
    pass


def _judge_each(values: Iterable[tuple[object, str]], mismatch: Mismatch | None) -> None:
    count = 0
    for value, where in values:
        count += 1
        if mismatch and (problem := mismatch(value)):
            raise _InvalidFileError(where + problem)
    if mismatch and not count:
        raise _InvalidFileError("it has no rows, so its schema proves nothing; to allow that, use a check instead")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number in JSON")


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise _InvalidFileError(f"it has a line longer than the limit of {format_size(MAX_LINE)}")
        if "\0" in line:
            raise _InvalidFileError("it holds a NUL byte, and so is not text")
        yield line


def _json_value(text: str, where: str) -> object:
    try:
        return json.loads(text, parse_constant=_no_constant)
    except ValueError as error:
        raise _InvalidFileError(f"{where}is not valid JSON: {error}") from None


def _json(file: TextIO, mismatch: Mismatch | None) -> None:
    if len(text := file.read(MAX_JSON + 1)) > MAX_JSON:
        raise _InvalidFileError(f"it is larger than the limit of {format_size(MAX_JSON)} for json; use jsonl, or bytes")
    _judge_each([(_json_value(text, "it "), "it ")], mismatch)


def _jsonl(file: TextIO, mismatch: Mismatch | None) -> None:
    lines = ((line, f"line {number} ") for number, line in enumerate(_lines(file), 1) if line.strip())
    _judge_each(((_json_value(line, where), where) for line, where in lines), mismatch)


def _text(file: TextIO, _: Mismatch | None) -> None:
    while piece := file.read(MIB):
        if "\0" in piece:
            raise _InvalidFileError("it holds a NUL byte, and so is not text")


def _rows(file: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    reader = csv.reader(_lines(file), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            if row and not (reader.line_num == 1 and delimiter.join(row).startswith("sep=")):  # Excel's own hint
                yield reader.line_num, row
    except csv.Error as error:
        raise _InvalidFileError(f"it is not valid CSV at line {reader.line_num}: {error}") from None


def _width(file: TextIO, delimiter: str) -> int:
    try:
        return len(next(_rows(file, delimiter), (0, []))[1])
    except _InvalidFileError:
        return 0


def _records(file: TextIO, delimiter: str) -> Iterator[tuple[object, str]]:
    rows = _rows(file, delimiter)
    if not (header := next(rows, (0, []))[1]):
        raise _InvalidFileError("it is empty, and a CSV has at least one row")
    for number, row in rows:
        if len(row) != len(header):
            message = f"it is not valid CSV: line {number} has {len(row)} fields, and the first {len(header)}"
            raise _InvalidFileError(message)
        yield dict(zip(header, row, strict=True)), f"line {number} "


def _csv(file: TextIO, mismatch: Mismatch | None) -> None:
    """Accept any delimiter that splits the first row. If none works, report the likeliest one's problem."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    widths = {delimiter: _width(file, delimiter) for delimiter in _DELIMITERS}
    problems = []
    for delimiter in sorted((each for each in widths if widths[each] > 1), key=lambda each: -widths[each]) or ",":
        try:
            return _judge_each(_records(file, delimiter), mismatch)
        except _InvalidFileError as problem:
            problems.append(problem)
    raise problems[0]


_READERS = {"json": _json, "jsonl": _jsonl, "csv": _csv, "text": _text}


def checker(kind: Format, schema: object) -> Callable[[Path], str | None]:
    """Return a function that says why a file is not acceptable."""
    mismatch = None if schema is None else schemas.matcher(schema)

    def problem(path: Path) -> str | None:
        if kind == "bytes":
            return None
        with path.open("rb") as start:
            encoding = "utf-8-sig" if encoding_of(start.read(2)) == "utf-8" else "utf-16"  # both skip the mark
        try:
            with path.open(encoding=encoding, newline="") as file:
                _READERS[kind](file, mismatch)
        except _InvalidFileError as unfit:
            return str(unfit)
        except UnicodeError:
            return "it is not text in UTF-8 or UTF-16"
        except RecursionError:
            return "its values are nested too deeply"
        except MemoryError:
            return "its values do not fit in memory"
        return None

    return problem


def _serve() -> None:
    with suppress(ImportError, ValueError, OSError):  # not every system has this limit, or lets it be raised
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    kind, schema, paths = json.load(sys.stdin)
    problem = checker(kind, schema)
    for path in paths:
        print(json.dumps(problem(Path(path))), flush=True)


def problems(kind: Format, schema: object, paths: list[Path], seconds: float) -> list[str | None]:
    """Return each file's problem. A schema's `pattern` can take any time, so this uses a killable process."""
    if schema is None or not paths:
        return [*map(checker(kind, None), paths)]
    command = sys.executable, "-P", "-c", f"import {__name__} as formats; formats._serve()"
    question = json.dumps([kind, schema, [*map(str, paths)]]).encode()
    try:
        ended = subprocess.run(command, input=question, capture_output=True, timeout=seconds, check=False)
        said, why = ended.stdout, ended.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
    except subprocess.TimeoutExpired as late:
        said, why = late.stdout or b"", "no time was left"
    answers = [json.loads(line) for line in said.split(b"\n")[:-1]]
    return answers + [f"it could not be held against its schema: {why}"] * (len(paths) - len(answers))
