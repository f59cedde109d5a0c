"""Builds a document's values from a parser's events, within limits, and notes the line of each."""

import re
from dataclasses import dataclass, field

MAX_DEPTH = 32
MAX_VALUES = 100_000

Location = tuple[str | int, ...]

_NO_KEY = object()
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
        return float(self) if re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", self) else str(self)


def typed(value: object) -> object:
    """For a part of a document that no model describes."""
    if isinstance(value, dict):
        return {str(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    return value.typed() if isinstance(value, Bare) else value


@dataclass
class _Open:
    value: dict[str, object] | list[object]
    location: Location
    line: int
    anchor: str | None
    count_before: int
    height: int = 0
    key: object = _NO_KEY
    merged: dict[str, object] = field(default_factory=dict)


class Builder:
    def __init__(self) -> None:
        self.value: object = None
        self.lines: dict[Location, int] = {}
        self._open: list[_Open] = []
        self._anchors: dict[str, tuple[object, int, int]] = {}  # each with its count of values, and its height
        self._count = 0

    def _grow(self, count: int, height: int, line: int) -> None:
        self._count += count
        if self._count > MAX_VALUES:
            raise LineError(line, f"with its aliases filled in, it has more than the limit of {MAX_VALUES:,} values")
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
            self.lines[self._next_location()] = line
            parent.value.append(value)
        elif parent.key is _NO_KEY:
            if not isinstance(value, str):
                raise LineError(line, "a key must be plain text; if this is a value, put it in quotes")
            if earlier := self.lines.get(location := (*parent.location, str(value))):
                raise LineError(line, f"the key {value[:80]!r} is already on line {earlier}; remove one of them")
            parent.key, self.lines[location] = value, line
        elif isinstance(parent.key, Bare) and parent.key == "<<":
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise LineError(line, "<< takes the keys of a mapping, as in `<<: *defaults`")
                parent.merged = other | parent.merged
            parent.key = _NO_KEY
        else:
            parent.value[str(parent.key)], parent.key = value, _NO_KEY

    @property
    def wants_key(self) -> bool:
        return bool(self._open) and isinstance(self._open[-1].value, dict) and self._open[-1].key is _NO_KEY

    def scalar(self, value: object, line: int, anchor: str | None = None) -> None:
        self._grow(1, 0, line)
        if anchor:
            self._anchors[anchor] = value, 1, 0
        self._place(value, 0, line)

    def alias(self, anchor: str, line: int) -> None:
        if anchor not in self._anchors:
            raise LineError(line, f"*{anchor[:80]} names no &anchor above it; if this is a value, put it in quotes")
        value, count, height = self._anchors[anchor]
        self._grow(count, height, line)
        self._place(value, height, line)

    def begin(self, value: dict[str, object] | list[object], line: int, anchor: str | None = None) -> None:
        self._grow(1, 1, line)
        self._open.append(_Open(value, self._next_location(), line, anchor, self._count - 1))

    def end(self) -> None:
        done = self._open.pop()
        value = done.merged | done.value if isinstance(done.value, dict) else done.value
        if done.anchor:
            self._anchors[done.anchor] = value, self._count - done.count_before, done.height + 1
        self._place(value, done.height + 1, done.line)
