"""Whether a file parses as its format, and matches its schema. Its contents are a sandbox's, and not trusted."""

import csv
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TextIO

from sandyard.documents.document import encoding_of
from sandyard.model.units import MIB, format_size
from sandyard.tasks.spec import Format

MAX_JSON = 64 * MIB
MAX_LINE = 16 * MIB

_DELIMITERS = ",;\t|"

Judge = Callable[[object, str], None]


class _UnfitError(Exception):
    pass


def _validator(schema: Any) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry())  # an empty one, so that no $ref is fetched


def _references(part: object) -> Iterator[str]:
    if isinstance(part, dict) and isinstance(reference := part.get("$ref"), str):
        yield reference
    for inner in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from _references(inner)


def schema_problem(schema: object) -> str | None:
    import jsonschema

    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        return "it is not a JSON Schema; write keys such as type and required"
    try:
        _validator(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        return f"it is not a valid JSON Schema at {error.json_path}: {error.message[:200]}"
    outside = next((reference for reference in _references(schema) if not reference.startswith("#")), None)
    return outside and f"$ref {outside[:100]!r} leads outside the schema; copy that part into $defs"


def _judge(schema: object) -> Judge:
    if schema is None:
        return lambda value, where: None
    from jsonschema.exceptions import best_match
    from referencing.exceptions import Unresolvable

    validator = _validator(schema)

    def judge(value: object, where: str) -> None:
        try:
            error = best_match([first] if (first := next(validator.iter_errors(value), None)) else [])
        except Unresolvable as unresolved:
            raise _UnfitError(f"its schema's $ref {unresolved.ref!r} leads nowhere") from None
        if error:
            raise _UnfitError(f"{where}does not match its schema at {error.json_path}: {error.message}")

    return judge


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


def _json(file: TextIO, judge: Judge) -> None:
    if len(text := file.read(MAX_JSON + 1)) > MAX_JSON:
        raise _UnfitError(f"it is larger than the limit of {format_size(MAX_JSON)} for json; use jsonl, or bytes")
    judge(_json_value(text, "it "), "it ")


def _jsonl(file: TextIO, judge: Judge) -> None:
    for number, line in enumerate(_lines(file), 1):
        if line.strip():
            judge(_json_value(line, f"line {number} "), f"line {number} ")


def _text(file: TextIO, _: Judge) -> None:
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


def _csv_with(file: TextIO, delimiter: str, judge: Judge) -> None:
    rows = _rows(file, delimiter)
    if not (header := next(rows, (0, []))[1]):
        raise _UnfitError("it is empty, and a CSV has at least one row")
    for number, row in rows:
        if len(row) != len(header):
            raise _UnfitError(f"it is not valid CSV: line {number} has {len(row)} fields, and the first {len(header)}")
        judge(dict(zip(header, row, strict=True)), f"line {number} ")


def _csv(file: TextIO, judge: Judge) -> None:
    """With any delimiter that splits its first row; the likeliest one's problem is reported."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    widths = {delimiter: _width(file, delimiter) for delimiter in _DELIMITERS}
    problems = []
    for delimiter in sorted((each for each in widths if widths[each] > 1), key=lambda each: -widths[each]) or ",":
        try:
            return _csv_with(file, delimiter, judge)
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
