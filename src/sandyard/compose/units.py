"""Durations and sizes as Compose spells them. Each function raises `ValueError` for anything else."""

import re
from decimal import Decimal

_SECOND = 10**9
_NANOSECONDS = {"ns": 1, "us": 10**3, "\xb5s": 10**3, "\u03bcs": 10**3, "ms": 10**6} | {
    unit: seconds * _SECOND for unit, seconds in {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}.items()
}
_NUMBER = r"([0-9]{1,20}+(?:\.[0-9]{0,20})?|\.[0-9]{1,20})"
_PART = f"{_NUMBER}({'|'.join(_NANOSECONDS)})"


def _nanoseconds(text: object) -> int:
    if isinstance(text, str) and re.fullmatch(f"[-+]?(0|({_PART}){{1,20}})", text):
        total = sum(int(Decimal(number) * _NANOSECONDS[unit]) for number, unit in re.findall(_PART, text))
        if total < 2**63:
            return -total if text[0] == "-" else total
    raise ValueError(f"{text!r:.80} is not a duration; write one with its unit, such as 30s or 1m30s")


def seconds_of(text: str) -> float:
    return _nanoseconds(text) / _SECOND


def duration_text(text: object) -> str:
    """Spell a duration as Go prints it, such as 1m30s for 90s."""
    signed = _nanoseconds(text)
    sign, total = "-" * (signed < 0), abs(signed)
    if 0 < total < _SECOND:
        unit = next(unit for unit in ("ms", "\xb5s", "ns") if total >= _NANOSECONDS[unit])
        return f"{sign}{Decimal(total) / _NANOSECONDS[unit]:f}{unit}"
    minutes, rest = divmod(total, 60 * _SECOND)
    hours = f"{minutes // 60}h" if minutes >= 60 else ""
    return f"{sign}{hours}{f'{minutes % 60}m' if minutes else ''}{Decimal(rest) / _SECOND:f}s"


def bytes_of(value: object) -> int:
    """Return the bytes in a size such as 512m or 1.5GB. Every unit is a power of 1,024, and -1 means no limit."""
    if type(value) is int or (isinstance(value, str) and re.fullmatch(r"[-+]?[0-9]{1,19}", value)):
        return int(value)
    if isinstance(value, str) and (found := re.fullmatch(f"{_NUMBER} ?(?:([kmgtp])(?:i?b)?|b)?", value.lower())):
        return int(float(found[1]) * 1024 ** " kmgtp".index(found[2] or " "))
    raise ValueError(f"{value!r:.80} is not a size; write a whole number of bytes, or one such as 512m or 2gb")
