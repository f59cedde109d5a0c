"""Fills in a Compose file's `$NAME` and `${NAME}`, with the forms that give a default or demand a value."""

import re
from collections.abc import Callable

from sandyard.documents.values import MAX_DEPTH

Lookup = Callable[[str, bool], str | None]  # takes a name, and whether the text provides for its being unset

_NAME = r"[A-Za-z_][A-Za-z0-9_]*+"
_START = re.compile(rf"\$(?:(?P<dollar>\$)|(?P<bare>{_NAME})|\{{(?:(?P<name>{_NAME})(?P<form>:?[-+?]|(?=\}})))?)")
_BRACE = re.compile(r"[{}\n]")


def _closing_brace(text: str, start: int) -> int:
    """Find the brace that balances the opening one, or else the last on the line."""
    depth, last = 1, None
    for found in _BRACE.finditer(text, start):
        if found[0] == "\n" or not depth:
            break
        depth, last = (depth + 1, last) if found[0] == "{" else (depth - 1, found.start())
    if last is None:
        raise ValueError("a ${ has no closing brace on its line; add one, or write $$ for a dollar sign")
    return last


def _value(name: str, form: str, word: str, lookup: Lookup, depth: int) -> str:
    value = lookup(name, bool(form))
    is_set = bool(value) if form.startswith(":") else value is not None
    if form.endswith("+"):
        return interpolate(word, lookup, depth + 1) if is_set else ""
    if is_set or not form:
        return value or ""
    word = interpolate(word, lookup, depth + 1)
    if form.endswith("?"):
        raise ValueError(f"the variable {name[:80]} needs a value: {word[:500] or 'set it, or add it to .env'}")
    return word


def interpolate(text: str, lookup: Lookup, depth: int = 0) -> str:
    """Return the text with its variables filled in. An error quotes none of it, since it may be a secret."""
    if depth > MAX_DEPTH:
        raise ValueError(f"its variables are nested more than {MAX_DEPTH} deep, which is the limit")
    parts, position = [], 0
    while found := _START.search(text, position):
        parts.append(text[position : found.start()])
        position = found.end()
        if found["dollar"] or found["bare"]:
            parts.append(found["dollar"] or lookup(found["bare"], False) or "")
        elif found["name"]:
            end = _closing_brace(text, position)
            parts.append(_value(found["name"], found["form"], text[position:end], lookup, depth))
            position = end + 1
        else:
            raise ValueError("a ${ starts no variable; write ${NAME} or ${NAME:-default}, or $$ for a dollar sign")
    return "".join([*parts, text[position:]])
