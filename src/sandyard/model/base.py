"""The two kinds of model, and JSON that keeps any name exactly."""

import difflib
import json
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

_T = TypeVar("_T")


class Model(BaseModel):
    """An answer. Unknown fields are ignored, so that an older client can read a newer server."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Input(Model):
    """What a person or a program writes. An unknown key is an error, with a suggestion."""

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
    items: list[_T]
    next_page: str | None = None


def wrong_key(name: str, message: str) -> PydanticCustomError:
    """For a validator of a whole model, so that the error can point at the key's own line."""
    name = name.encode(errors="backslashreplace").decode()  # pydantic cannot carry a lone surrogate
    return PydanticCustomError("wrong_key", "{message}", {"name": name, "message": message})


def suggest(word: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(word.lower().replace("-", "_"), choices, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(choices)}"


def printable(text: str) -> str:
    """Text that a terminal shows and does not obey."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def to_json(value: object, **style: Any) -> str:
    """ASCII-only JSON. A byte of a name that is not UTF-8 travels as a lone surrogate, as in `os.fsdecode`."""
    style = style or {"separators": (",", ":")}
    return json.dumps(value, default=lambda model: model.model_dump(mode="json"), **style)
