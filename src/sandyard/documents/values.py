"""Builds a document's values from a parser's events, within limits, and notes the line of each."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 8 << 20

Location = tuple[str | int, ...]

TOO_DEEP = f"its values are nested more than {MAX_DEPTH} deep, which is the limit"


class LineError(Exception):
    def __init__(self, line: int | None, message: str) -> None:
        super().__init__(message)
        self.line = line


class Bare(str):
    """A value without quotes, as it was typed. Whether `no` or `1.10` is text depends on the key that it is for."""

    def typed(self) -> object:
        if self.lower() in ("true", "false"):
            return self.lower() == "true"
        if re.fullmatch(r"[-+]?[0-9]{1,100}", self):
            return int(self)
        return float(self) if re.fullmatch(r"[-+]?([0-9]++\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", self) else str(self)


def each_scalar(convert: Callable[[object], object], value: object) -> object:
    if isinstance(value, dict):
        return {str(key): each_scalar(convert, item) for key, item in value.items()}
    return [each_scalar(convert, item) for item in value] if isinstance(value, list) else convert(value)


def typed(value: object) -> object:
    """Infer the types of unquoted values, in a part of a document that no model describes."""
    return each_scalar(lambda item: item.typed() if isinstance(item, Bare) else item, value)


class Size(NamedTuple):
    """The size of a part of a document, with its aliases expanded."""

    values: int = 0
    characters: int = 0

    def plus(self, other: "Size", line: int | None) -> "Size":
        """Return the sum, or raise `LineError` if it is over a limit."""
        total = Size(self.values + other.values, self.characters + other.characters)
        for amount, most, things in zip(total, (MAX_VALUES, MAX_CHARACTERS), Size._fields, strict=True):
            if amount > most:
                raise LineError(line, f"with its aliases filled in, it has more than the limit of {most:,} {things}")
        return total

    @classmethod
    def of(cls, value: object) -> "Size":
        """Return the size of one value, not counting the members of a list or a map."""
        return cls(1, len(value) if isinstance(value, str) else 0)


@dataclass
class _Open:
    value: dict[str, object] | list[object]
    location: Location
    line: int
    anchor: str | None
    size_before: Size
    height: int = 0
    key: str | None = None
    merged: dict[str, object] = field(default_factory=dict)


def plain(given: object) -> object:
    """Return what a program gave as a file would hold it, within the same limits. Raises `LineError`."""
    size = Size()

    def convert(value: object, depth: int) -> object:
        nonlocal size
        size = size.plus(Size.of(value), None)
        if isinstance(value, Mapping | list | tuple) and depth == MAX_DEPTH:
            raise LineError(None, TOO_DEEP)
        if isinstance(value, Mapping):
            size = size.plus(Size(len(value), sum(Size.of(key).characters for key in value)), None)
            return {key: convert(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert(item, depth + 1) for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    return convert(given, 0)


class Builder:
    def __init__(self) -> None:
        self.value: object = None
        self._lines: dict[Location, int] = {}
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[object, Size, int]] = {}  # each with its size and its height
        self._size = Size()

    def _grow(self, size: Size, height: int, line: int) -> None:
        self._size = self._size.plus(size, line)
        if len(self._open) + height > MAX_DEPTH:
            raise LineError(line, TOO_DEEP)

    def _next_location(self) -> Location:
        if not self._open:
            return ()
        parent = self._open[-1]
        return *parent.location, len(parent.value) if isinstance(parent.value, list) else str(parent.key)

    def _place(self, value: object, height: int, line: int) -> None:
        if not self._open:
            self.value = value
            return
        parent = self._open[-1]
        parent.height = max(parent.height, height)
        if isinstance(parent.value, list):
            self._lines[self._next_location()] = line
            parent.value.append(value)
        elif parent.key is None:
            if not isinstance(value, str):
                raise LineError(line, "a key must be plain text; if this is a value, put it in quotes")
            if earlier := self._lines.get(location := (*parent.location, str(value))):
                raise LineError(line, f"the key {value[:80]!r} is already on line {earlier}; remove one of them")
            parent.key, self._lines[location] = value, line
        elif isinstance(parent.key, Bare) and parent.key == "<<":
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise LineError(line, "<< takes the keys of a mapping, as in `<<: *defaults`")
                parent.merged |= {key: item for key, item in other.items() if key not in parent.merged}
            parent.key = None
        else:
            parent.value[str(parent.key)], parent.key = value, None

    def line_of(self, location: Location) -> int | None:
        """Return the line of a value, or of the nearest one around it."""
        while location and location not in self._lines:
            location = location[:-1]
        return self._lines.get(location)

    @property
    def wants_key(self) -> bool:
        return bool(self._open) and isinstance(self._open[-1].value, dict) and self._open[-1].key is None

    def scalar(self, value: object, line: int, anchor: str | None = None) -> None:
        self._grow(Size.of(value), 0, line)
        if anchor:
            self._anchors[anchor] = value, Size.of(value), 0
        self._place(value, 0, line)

    def alias(self, anchor: str, line: int) -> None:
        if anchor not in self._anchors:
            raise LineError(line, f"*{anchor[:80]} names no &anchor above it; if this is a value, put it in quotes")
        value, size, height = self._anchors[anchor]
        self._grow(size, height, line)
        self._place(value, height, line)

    def begin(self, value: dict[str, object] | list[object], line: int, anchor: str | None = None) -> None:
        before = self._size
        self._grow(Size.of(value), 1, line)
        self._open.append(_Open(value, self._next_location(), line, anchor, before))

    def end(self) -> None:
        done = self._open.pop()
        value = done.merged | done.value if isinstance(done.value, dict) else done.value
        if done.anchor:
            size = Size(*(now - before for now, before in zip(self._size, done.size_before, strict=True)))
            self._anchors[done.anchor] = value, size, done.height + 1
        self._place(value, done.height + 1, done.line)
