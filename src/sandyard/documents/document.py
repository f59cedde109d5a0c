"""Reads a file into values, and reports errors in them by line."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from sandyard.documents.syntax import Parsed, parse_json, parse_toml, parse_yaml
from sandyard.documents.values import TOO_DEEP, LineError, Location, plain
from sandyard.model.errors import SandyardError, Subtype, invalid
from sandyard.model.text import decode
from sandyard.model.units import MIB
from sandyard.model.validation import describe_problem

_M = TypeVar("_M", bound=BaseModel)

_SYNTAXES = {".json": parse_json, ".toml": parse_toml}


def text_of(data: bytes) -> str:
    """Decode a file, with plain line ends. Raise `LineError` if it is too large or is not text."""
    if len(data) > MIB:
        raise LineError(None, "it is larger than the limit of 1 MiB")
    try:
        text = decode(data)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LineError(line, "this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise LineError(None, "it is not text, or is UTF-16 with no byte order mark; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def error_at(name: str, line: int | None, message: str, subtype: Subtype) -> SandyardError:
    error = invalid(f"{name}{f', line {line}' if line else ''}: {message}", subtype)
    error.details = {"file": name, "line": line}
    return error


@dataclass(frozen=True)
class Document:
    """A parsed file that knows the line of each value. Its errors have the subtype `subtype`."""

    name: str
    subtype: Subtype
    value: object
    line_of: Callable[[Location], int | None] = lambda _: None

    @classmethod
    def read(cls, path: Path, subtype: Subtype, syntax: Callable[[str], Parsed] | None = None) -> "Document":
        """Parse a file, by default in its suffix's syntax or else as YAML. Raise `OSError` if it cannot be read."""
        with path.open("rb") as file:
            data = file.read(MIB + 1)
        try:
            return cls(str(path), subtype, *(syntax or _SYNTAXES.get(path.suffix.lower(), parse_yaml))(text_of(data)))
        except LineError as error:
            raise error_at(str(path), error.line, str(error), subtype) from None
        except RecursionError:
            raise error_at(str(path), None, TOO_DEEP, subtype) from None

    @classmethod
    def of(cls, name: str, subtype: Subtype, value: object) -> "Document":
        """Wrap values that a program gives in place of a file."""
        try:
            return cls(name, subtype, plain(value))
        except LineError as error:
            raise error_at(name, None, str(error), subtype) from None

    def error(self, location: Location, message: str) -> SandyardError:
        return error_at(self.name, self.line_of(location), message, self.subtype)

    def validate(self, model: type[_M], value: object, *location: str) -> _M:
        """Validate `value`, which is the part of the document at `location`."""
        try:
            return model.model_validate(value)
        except ValidationError as error:
            # A missing key comes last, since a mistyped one explains it.
            problem = min(error.errors(), key=lambda each: each["type"] == "missing")
            place = *location, *problem["loc"]
            key = [problem["ctx"]["name"]] if "name" in problem.get("ctx", ()) else []
            at = place[:-1] if problem["type"] == "missing" else (*place, *key)
            raise self.error(at, describe_problem(problem, place)) from None
