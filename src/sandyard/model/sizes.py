"""Limits on the size of input, which are checked before any part of it is read."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic.fields import FieldInfo

MAX_JSON_VALUES = 100_000

_COLLECTIONS = list, dict, tuple, set, frozenset


class TooManyValuesError(ValueError):
    pass


@dataclass(frozen=True)
class Limit:
    """The most that one field may hold. A field of a `Bounded` model has these defaults unless it is annotated.

    `characters` counts a text, or all the texts that stand directly in a list or a map.
    """

    entries: int = 4096
    characters: int = 2 << 20
    things: str = "entries"
    advice: str = ""

    def breach(self, value: object) -> str | None:
        """Say how the value exceeds this limit, if it does."""
        members: Iterable[object] = (value,)
        if isinstance(value, _COLLECTIONS):
            if len(value) > self.entries:
                advice = self.advice and f"; {self.advice}"
                return f"there are {len(value):,} {self.things}; the limit is {self.entries:,}{advice}"
            members = (*value, *value.values()) if isinstance(value, dict) else value
        size = sum(len(member) for member in members if isinstance(member, str | bytes))
        return f"it has {size:,} characters; the limit is {self.characters:,}" if size > self.characters else None


def _annotations(kind: object) -> Collection[object]:
    if get_origin(kind) in (Union, UnionType):
        return [each for choice in get_args(kind) for each in _annotations(choice)]
    return get_args(kind)[1:] if get_origin(kind) is Annotated else ()


def limit_of(field: FieldInfo) -> Limit:
    for each in (*field.metadata, *_annotations(field.annotation)):
        if isinstance(each, Limit):
            return each
        if (most := getattr(each, "max_length", None)) and get_origin(field.annotation) in (list, dict):
            return Limit(entries=most)
    return Limit()


def _marks(text: str) -> int:
    return text.count(",") + text.count("[") + text.count("{")


def load_json(data: bytes | bytearray, most: int = MAX_JSON_VALUES) -> Any:
    """Parse JSON, unless it has more than `most` values: an empty list takes thirty times its text in memory.

    Raises `TooManyValuesError`, or whatever `json.loads` does.
    """
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    if _marks(text) > most:  # some of them may stand in strings
        pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * most)  # a key and its value take 4 quotes
        if len(pieces) > 4 * most or sum(map(_marks, pieces[::2])) > most:
            raise TooManyValuesError(f"has more than the limit of {most:,} JSON values")
    return json.loads(text)
