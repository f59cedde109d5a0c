"""The value of `--chmod`: an octal number, or symbols as for chmod(1) with no umask."""

import re

_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}
_ACTION = r"([-+=])([ugo]|[rwxXst]*)"
_MAX_LENGTH = 100


def check(text: str) -> str:
    is_symbolic = all(re.fullmatch(f"[ugoa]*({_ACTION})+", clause) for clause in text[:_MAX_LENGTH].split(","))
    if len(text) > _MAX_LENGTH or not (is_symbolic or re.fullmatch("0*[0-7]{1,4}", text)):
        raise ValueError("--chmod takes an octal number, such as 755, or symbols, such as u=rwx,go=rx")
    return text


def changed(mode: int, text: str, *, is_folder: bool) -> int:
    """Apply a value that has passed `check`."""
    if text.isdigit():
        return int(text, 8)
    symbols = _BITS | {"X": 0o111 if is_folder or mode & 0o111 else 0}
    for clause in text.split(","):
        who = 0
        for letter in re.split("[-+=]", clause)[0] or "a":
            who |= _WHO[letter]
        for operator, what in re.findall(_ACTION, clause):
            bits = 0
            for letter in what:
                bits |= (mode >> _SHIFTS[letter] & 7) * 0o111 if letter in _SHIFTS else symbols[letter]
            kept = mode & ~who if operator == "=" else mode
            mode = kept & ~(bits & who) if operator == "-" else kept | bits & who
    return mode & 0o7777
