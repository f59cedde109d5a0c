"""Durations and sizes as people write them."""

import math
import re
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MAX_DURATION = 366 * 86400.0
MAX_SIZE = 1 << 60

DurationLike = float | str | timedelta
SizeLike = int | str

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def _seconds_in(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = rf"{_NUMBER}\s*({'|'.join(_SECONDS)})(?![a-z])\s*"
    if len(text) > 80 or not re.fullmatch(f"(?:{part})+", text):
        return None
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))


def parse_duration(value: object, *, most: float = MAX_DURATION) -> float:
    """Return the seconds in a number, a timedelta, or text such as `90s`, `2 min` or `1h30m`."""
    seconds: float | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str):
        seconds = _seconds_in(value.strip().lower())
    if seconds is None or not seconds >= 0:
        raise ValueError(f"{value!r:.60} is not a duration; write seconds, or for example 90s, 5m or 1h30m")
    if seconds > most:
        raise ValueError(f"{value!r:.60} is longer than the limit of {format_duration(most)}")
    return float(seconds)


def long_duration(value: object) -> float:
    """Parse a duration that is a sum over many sandboxes, and so may exceed `MAX_DURATION`."""
    return parse_duration(value, most=1e6 * MAX_DURATION)


def parse_size(value: object) -> int:
    """Return the bytes in a number, or in text such as `512M`, `512 MB` or `2GiB`. Units are powers of 1024."""
    size: int | None = None
    if isinstance(value, int) and not isinstance(value, bool):
        size = value
    elif isinstance(value, float) and value.is_integer():
        size = int(value)
    elif isinstance(value, str) and (match := re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?", value.strip().lower())):
        exact = Decimal(match[1]) * 1024 ** " kmgt".index(match[2] or " ")
        size = int(exact) if match[2] or exact == int(exact) else None
    if size is None or not 0 <= size <= MAX_SIZE:
        raise ValueError(f"{value!r:.60} is not a size; write bytes, or for example 512M or 2GiB")
    return size


def positive_duration(value: object) -> float:
    if (seconds := parse_duration(value)) < 0.001:
        raise ValueError("it must be longer than zero")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    left, text = math.floor(seconds + 0.5), ""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        count, left = divmod(left, length)
        text += f"{count}{unit}" if count else ""
    return text


def format_size(size: int) -> str:
    for unit, length in (("TiB", 1 << 40), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= length:
            return f"{size / length:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size} B"


def format_count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def _schema(number: str, description: str) -> WithJsonSchema:
    return WithJsonSchema({"type": [number, "string"], "description": description}, mode="validation")


_DURATION_SCHEMA = _schema("number", "Seconds, or 90s, 5m, 1h30m")
Duration = Annotated[float, BeforeValidator(positive_duration), _DURATION_SCHEMA]
DurationOrZero = Annotated[float, BeforeValidator(parse_duration), _DURATION_SCHEMA]
Size = Annotated[int, BeforeValidator(parse_size), _schema("integer", "Bytes, or 512M, 2GiB")]
