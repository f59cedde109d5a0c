"""Cuts and replaces text by a pattern, as `${NAME#PATTERN}` and its like do. A pattern has `*` and `?`, and no more.

The parts between the stars are found one after another, since a regular expression would try every way to share the
text among the stars.
"""

import re
from collections.abc import Iterator

_Parts = list[list[str]]  # for each part, an expression for each of its characters


def _parts(pattern: str) -> _Parts:
    parts: _Parts = [[]]
    for token in re.findall(r"\\.|.", pattern, re.DOTALL):
        if token == "*":
            parts.append([])
        else:
            parts[-1].append("." if token == "?" else re.escape(token[-1]))
    return parts


def _expression(part: list[str], before: str = "") -> re.Pattern[str]:
    return re.compile(before + "".join(part), re.DOTALL)


def _end(parts: _Parts, text: str, at: int, *, longest: bool) -> int | None:
    """Return where the parts after a star end in `text`, or None if they are not there."""
    for number, part in enumerate(parts, 1):
        is_greedy = longest and number == len(parts)
        if not (found := _expression(part, ".*" if is_greedy else ".*?").match(text, at)):
            return None
        at = found.end()
    return at


def cut(text: str, pattern: str, *, from_end: bool, longest: bool) -> str:
    """Remove a prefix or a suffix."""
    step = -1 if from_end else 1
    first, *rest = (part[::step] for part in _parts(pattern)[::step])
    turned = text[::step]
    end = _end(rest, turned, len(first), longest=longest) if _expression(first).match(turned) else None
    return turned[end:][::step]


def _matches(text: str, pattern: str) -> Iterator[tuple[int, int]]:
    first, *rest = _parts(pattern)
    start, at = _expression(first), 0
    while pattern and (found := start.search(text, at)):
        if (end := _end(rest, text, found.end(), longest=True)) is None:
            return
        yield found.start(), end
        if (at := end) == len(text):
            return


def around(text: str, pattern: str, *, every: bool) -> list[str]:
    """Split text at the first longest match, or at every one."""
    pieces, at = [], 0
    for start, end in _matches(text, pattern):
        pieces.append(text[at:start])
        at = end
        if not every:
            break
    return [*pieces, text[at:]]
