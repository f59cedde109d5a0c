"""The base classes of all models, and JSON encoding that preserves file names that are not UTF-8."""

import difflib
import json
from collections.abc import Iterable
from functools import cache
from types import UnionType
from typing import Annotated, Any, Generic, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError

from sandyard.model.sizes import Limit, limit_of

_T = TypeVar("_T")

Replayed = Annotated[bool, Field(description="Whether this repeats the answer to an earlier request with this ID")]


class Model(BaseModel):
    """A response model. Unknown fields are ignored, so that an older client can read a newer server."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def holds_a_model(field: FieldInfo) -> bool:
    """Return whether a field is a nested model, which needs no size limit because its own fields have theirs."""
    kinds = get_args(field.annotation) if isinstance(field.annotation, UnionType) else [field.annotation]
    return any(isinstance(kind, type) and issubclass(kind, Bounded) for kind in kinds)


@cache
def _limits(model: type[BaseModel]) -> dict[str, Limit]:
    fields = [(name, field) for name, field in model.model_fields.items() if not holds_a_model(field)]
    return {key: limit_of(field) for name, field in fields for key in (name, field.alias or name)}


class Bounded(Model):
    """A model of untrusted data. Each field's size is checked against its `Limit` before any field is parsed.

    That also bounds the number of errors, of which pydantic makes one for each bad entry.
    """

    @model_validator(mode="before")
    @classmethod
    def _check_sizes(cls, data: Any) -> Any:
        limits = _limits(cls)
        for key in data.keys() & limits.keys() if isinstance(data, dict) else ():
            if breach := limits[key].breach(data[key]):
                raise wrong_key(key, f"{key}: {breach}")
        return data


class Input(Bounded):
    """A model of a request or a config file. An unknown key is an error, with a suggestion."""

    model_config = ConfigDict(extra="forbid", validate_default=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict) and cls.model_config.get("extra") == "forbid":
            for key in data.keys() - cls.model_fields.keys():
                known = [field.alias or name for name, field in cls.model_fields.items()]
                if key not in known:
                    raise wrong_key(str(key), f"unknown key {key!r:.80}; {suggest(str(key)[:80], known)}")
        return data


class Page(Model, Generic[_T]):
    """One page of a list."""

    items: list[_T]
    next_page: str | None = Field(default=None, description="The token that fetches the next page; null on the last")


def wrong_key(name: str, message: str) -> PydanticCustomError:
    """Return an error that lets a whole model's validator point at the line of the key `name`."""
    name = name.encode(errors="backslashreplace").decode()  # pydantic cannot carry a lone surrogate
    return PydanticCustomError("wrong_key", "{message}", {"name": name, "message": message})


def suggest(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(word.lower().replace("-", "_"), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(choices)}"


def printable(text: str) -> str:
    """Escape control characters, so that a terminal shows the text and does not interpret it."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def to_json(value: object, **style: Any) -> str:
    """Encode as ASCII-only JSON. A name's byte that is not UTF-8 becomes a lone surrogate, as in `os.fsdecode`."""
    style = style or {"separators": (",", ":")}
    return json.dumps(value, default=lambda model: model.model_dump(mode="json"), **style)
