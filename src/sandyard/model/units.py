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
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for name in names.split()
}


def _seconds_in(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    if len(text) > 80 or not re.fullmatch(f"(?:{part})+", text):
        return None
    parts = re.findall(part, text)
    return (
        sum(float(number) * _SECONDS[unit] for number, unit in parts) if all(u in _SECONDS for _, u in parts) else None
    )


def _parse_duration(value: object, most: float) -> float:
    """Seconds, from a number, a timedelta, or text such as `90s`, `2 min` or `1h30m`."""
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


def parse_duration(value: object) -> float:
    return _parse_duration(value, MAX_DURATION)


def long_duration(value: object) -> float:
    """For a sum over many sandboxes."""
    return _parse_duration(value, 1e6 * MAX_DURATION)


def parse_size(value: object) -> int:
    """Bytes, from a number or text such as `512M`, `512 MB` or `2GiB`. Every unit is a power of 1024."""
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
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _schema(number: str, description: str) -> WithJsonSchema:
    return WithJsonSchema({"type": [number, "string"], "description": description}, mode="validation")


DURATION_SCHEMA = _schema("number", "Seconds, or 90s, 5m, 1h30m")
Duration = Annotated[float, BeforeValidator(positive_duration), DURATION_SCHEMA]
Size = Annotated[int, BeforeValidator(parse_size), _schema("integer", "Bytes, or 512M, 2GiB")]
