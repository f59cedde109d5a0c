"""Fills in a Compose file's `$NAME` and `${NAME}`, with the forms that give a default or demand a value."""

import re
from collections.abc import Mapping

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_START = re.compile(rf"\$(?:(?P<dollar>\$)|(?P<bare>{_NAME})|\{{(?:(?P<name>{_NAME})(?P<form>:?[-+?]|(?=\}})))?)")


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for position in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[position], 0)
        if not depth:
            return position
    raise ValueError(f"{text!r} has a ${{ with no closing brace")


def _value(name: str, form: str, word: str, variables: Mapping[str, str]) -> str:
    is_set = bool(variables.get(name)) if form.startswith(":") else name in variables
    if form.endswith("+"):
        return interpolate(word, variables) if is_set else ""
    if is_set or not form:
        return variables.get(name, "")
    if form.endswith("?"):
        raise ValueError(f"the variable {name} needs a value{f': {word}' if word else ''}")
    return interpolate(word, variables)


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Return the text with its variables filled in. One that is not set is empty, as in Compose."""
    parts, position = [], 0
    while found := _START.search(text, position):
        parts.append(text[position : found.start()])
        position = found.end()
        if found["dollar"] or found["bare"]:
            parts.append(found["dollar"] or variables.get(found["bare"], ""))
        elif found["name"]:
            end = _closing_brace(text, position)
            parts.append(_value(found["name"], found["form"], text[position:end], variables))
            position = end + 1
        else:
            raise ValueError(f"{text!r} is not a valid use of a variable; write ${{NAME}}, or $$ for a dollar sign")
    return "".join([*parts, text[position:]])
