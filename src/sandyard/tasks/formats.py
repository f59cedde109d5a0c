"""Whether a file parses as its format, and matches its schema. Its contents are a sandbox's, and not trusted."""

import csv
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TextIO

from sandyard.documents.document import encoding_of
from sandyard.model.units import MIB, format_size
from sandyard.tasks import schemas
from sandyard.tasks.spec import Format

MAX_JSON = 64 * MIB
MAX_LINE = 16 * MIB

_DELIMITERS = ",;\t|"

Judge = Callable[[object, str], None]


class _UnfitError(Exception):
    pass


def _judge(schema: object) -> Judge | None:
    if schema is None:
        return None
    mismatch = schemas.matcher(schema)

    def judge(value: object, where: str) -> None:
        if problem := mismatch(value):
            raise _UnfitError(where + problem)

    return judge


def _judge_each(values: Iterable[tuple[object, str]], judge: Judge | None) -> None:
    count = 0
    for value, where in values:
        count += 1
        if judge:
            judge(value, where)
    if judge and not count:
        raise _UnfitError("it has no rows, so its schema proves nothing; to allow that, use a check instead")


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number in JSON")


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise _UnfitError(f"it has a line longer than the limit of {format_size(MAX_LINE)}")
        if "\0" in line:
            raise _UnfitError("it holds a NUL byte, and so is not text")
        yield line


def _json_value(text: str, where: str) -> object:
    try:
        return json.loads(text, parse_constant=_no_constant)
    except ValueError as error:
        raise _UnfitError(f"{where}is not valid JSON: {error}") from None


def _json(file: TextIO, judge: Judge | None) -> None:
    if len(text := file.read(MAX_JSON + 1)) > MAX_JSON:
        raise _UnfitError(f"it is larger than the limit of {format_size(MAX_JSON)} for json; use jsonl, or bytes")
    _judge_each([(_json_value(text, "it "), "it ")], judge)


def _jsonl(file: TextIO, judge: Judge | None) -> None:
    lines = ((line, f"line {number} ") for number, line in enumerate(_lines(file), 1) if line.strip())
    _judge_each(((_json_value(line, where), where) for line, where in lines), judge)


def _text(file: TextIO, _: Judge | None) -> None:
    while piece := file.read(MIB):
        if "\0" in piece:
            raise _UnfitError("it holds a NUL byte, and so is not text")


def _rows(file: TextIO, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    reader = csv.reader(_lines(file), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            if row and not (reader.line_num == 1 and delimiter.join(row).startswith("sep=")):  # Excel's own hint
                yield reader.line_num, row
    except csv.Error as error:
        raise _UnfitError(f"it is not valid CSV at line {reader.line_num}: {error}") from None


def _width(file: TextIO, delimiter: str) -> int:
    try:
        return len(next(_rows(file, delimiter), (0, []))[1])
    except _UnfitError:
        return 0


def _records(file: TextIO, delimiter: str) -> Iterator[tuple[object, str]]:
    rows = _rows(file, delimiter)
    if not (header := next(rows, (0, []))[1]):
        raise _UnfitError("it is empty, and a CSV has at least one row")
    for number, row in rows:
        if len(row) != len(header):
            raise _UnfitError(f"it is not valid CSV: line {number} has {len(row)} fields, and the first {len(header)}")
        yield dict(zip(header, row, strict=True)), f"line {number} "


def _csv(file: TextIO, judge: Judge | None) -> None:
    """With any delimiter that splits its first row; the likeliest one's problem is reported."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    widths = {delimiter: _width(file, delimiter) for delimiter in _DELIMITERS}
    problems = []
    for delimiter in sorted((each for each in widths if widths[each] > 1), key=lambda each: -widths[each]) or ",":
        try:
            return _judge_each(_records(file, delimiter), judge)
        except _UnfitError as problem:
            problems.append(problem)
    raise problems[0]


_READERS = {"json": _json, "jsonl": _jsonl, "csv": _csv, "text": _text}


def checker(kind: Format, schema: object) -> Callable[[Path], str | None]:
    """It says why a file is not acceptable."""
    judge = _judge(schema)

    def problem(path: Path) -> str | None:
        if kind == "bytes":
            return None
        with path.open("rb") as start:
            encoding = encoding_of(start.read(2))
        try:
            with path.open(encoding=encoding, newline="") as file:
                _READERS[kind](file, judge)
        except _UnfitError as unfit:
            return str(unfit)
        except UnicodeError:
            return "it is not text in UTF-8 or UTF-16"
        except RecursionError:
            return "its values are nested too deeply"
        return None

    return problem


def _serve() -> None:
    kind, schema, paths = json.load(sys.stdin)
    problem = checker(kind, schema)
    for path in paths:
        print(json.dumps(problem(Path(path))), flush=True)


def problems(kind: Format, schema: object, paths: list[Path], seconds: float) -> list[str | None]:
    """For each file. A schema can take any time, as a `pattern` does on the wrong text, so it gets a process to end."""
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
