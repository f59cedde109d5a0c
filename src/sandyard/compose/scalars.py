"""Converts a value to its key's type. A variable always gives text, so text can stand for a number or a boolean."""

import re
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal

from sandyard.model.base import suggest

_BOOLEANS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(("false", "no", "n", "off"), False)


def expected(kind: str, value: object) -> ValueError:
    kinds = {dict: "a mapping", list: "a list", type(None): "empty", datetime: "a date", bool: str(value).lower()}
    return ValueError(f"it must be {kind}, but it is {kinds.get(type(value)) or f'{value!r:.80}'}")


def text(value: object) -> str:
    if isinstance(value, str):
        return value
    advice = "" if isinstance(value, dict | list | None) else "; put it in quotes"
    raise ValueError(f"{expected('text', value)}{advice}")


def printed(value: object) -> str:
    """Return any scalar as text. Compose prints what YAML made of it, so 1.10 gives 1.1 and 010 gives 8."""
    if isinstance(value, float):
        exact = Decimal(repr(value)).normalize()
        return f"{exact:f}" if -4 <= exact.adjusted() < 6 else f"{value:.{len(exact.as_tuple().digits) - 1}e}"
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M:%S} +0000 UTC"
    return str(value).lower() if isinstance(value, int) else text(value)


def boolean(value: object) -> bool:
    if isinstance(value, bool | str) and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    raise expected("true or false", value)


def integer(value: object) -> int:
    if isinstance(value, int | float | str) and (found := re.fullmatch(r"([-+]?[0-9]{1,19})(\.0)?", str(value))):
        return int(found[1])
    raise expected("a whole number", value)


def count(value: object) -> int:
    if (whole := integer(value)) < 0:
        raise expected("0 or more", value)
    return whole


def number(value: object) -> float:
    if re.fullmatch(r"[-+]?([0-9]{1,19}+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?", str(value)):
        return float(f"{float(str(value)):.8g}")  # Compose keeps 32 bits
    raise expected("a number", value)


def file_mode(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(r"[0-7]{1,12}", value):
        return f"0{int(value, 8):o}"
    if type(value) is int and value >= 0:
        return f"0{value:o}"
    raise expected("an octal mode such as 0440", value)


def one_of(*words: str) -> Callable[[object], str]:
    def check(value: object) -> str:
        if (word := text(value)) not in words:
            raise ValueError(f"{word[:80]!r} is not known; {suggest(word[:80], words)}")
        return word

    return check
