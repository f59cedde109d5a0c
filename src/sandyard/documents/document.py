"""A file that was read, and can say where each of its values stands."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sandyard.documents.syntax import Parsed, parse_json, parse_toml, parse_yaml
from sandyard.documents.values import TOO_DEEP, LineError, Location
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.units import MIB
from sandyard.model.validation import describe_problem

_M = TypeVar("_M", bound=BaseModel)

_SYNTAXES = {".json": parse_json, ".toml": parse_toml}


def encoding_of(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _decode(data: bytes) -> str:
    if len(data) > MIB:
        raise LineError(None, "it is larger than the limit of 1 MiB")
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        raise LineError(data.count(b"\n", 0, error.start) + 1, "this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise LineError(None, "it is not text, or is UTF-16 with no byte order mark; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _error(name: str, line: int | None, message: str, subtype: str) -> SandyardError:
    error = invalid(f"{name}{f', line {line}' if line else ''}: {message}", subtype)
    error.details = {"file": name, "line": line}
    return error


def _most_telling(problems: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    """A mistyped key explains a missing one."""
    return next((problem for problem in problems if problem["type"] != "missing"), problems[0])


@dataclass(frozen=True)
class Document:
    """`subtype` is that of its errors."""

    name: str
    subtype: str
    value: object
    line_of: Callable[[Location], int | None] = lambda _: None

    @classmethod
    def read(cls, path: Path, subtype: str, syntax: Callable[[str], Parsed] | None = None) -> "Document":
        """The syntax is by default that of its suffix, or else YAML. Raises `OSError` if it cannot be read."""
        with path.open("rb") as file:
            data = file.read(MIB + 1)
        try:
            return cls(str(path), subtype, *(syntax or _SYNTAXES.get(path.suffix.lower(), parse_yaml))(_decode(data)))
        except LineError as error:
            raise _error(str(path), error.line, str(error), subtype) from None
        except RecursionError:
            raise _error(str(path), None, TOO_DEEP, subtype) from None

    def error(self, location: Location, message: str) -> SandyardError:
        return _error(self.name, self.line_of(location), message, self.subtype)

    def validate(self, model: type[_M], value: object, *location: str) -> _M:
        """`value` is the part of it at `location`."""
        try:
            return model.model_validate(value)
        except ValidationError as error:
            problem = _most_telling(error.errors())
            place = *location, *problem["loc"]
            key = [problem["ctx"]["name"]] if "name" in problem.get("ctx", ()) else []
            at = place[:-1] if problem["type"] == "missing" else (*place, *key)
            raise self.error(at, describe_problem(problem, place)) from None
