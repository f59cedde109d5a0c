"""Reads `.env` and the files that `env_file` names. No message quotes a value, since it may be a secret."""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sandyard.compose.nodes import Node
from sandyard.compose.scope import Scope

_GAP = re.compile(r"(?:\s++|#[^\n]*+)*+")
_ENTRY = re.compile(
    r"""(?:export[^\S\n]++)?(?P<name>[\w.\[\]-]++)[^\S\n]*+(?:(?=\n)|\Z|[=:][^\S\n]*+(?:
        "(?P<double>(?:[^"\\]++|\\.)*+)" | '(?P<single>(?:[^'\\]++|\\.)*+)' | (?P<open>["']) | (?P<bare>[^\n]*+)
    ))""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPES = dict(zip('abfnrtv"\\', '\a\b\f\n\r\t\v"\\', strict=True)) | {"$": "$$"}


def _unescaped(found: re.Match[str]) -> str:
    return chr(int(found[1], 8)) if found[1] else _ESCAPES.get(found[2], found[0])


def _entries(file: Node, scope: Scope) -> Iterator[tuple[str, Node]]:
    text, position, counted, line = file.value, 0, 0, 1
    while (gap := _GAP.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        here = Node(None, file.file, line)
        if not (found := _ENTRY.match(text, gap.end())):
            raise here.error("write NAME=value, with only letters, digits and _ . - in the name, or # for a comment")
        if found["open"]:
            raise here.error(f"the value of {found['name'][:80]} has no closing {found['open']}; add one")
        if found["single"] is not None:
            value: str | None = found["single"].replace("\\'", "'")
        elif found["double"] is not None:
            value = scope.fill(here.holding(re.sub(r"\\(?:0([0-3][0-7]{2})|(.))", _unescaped, found["double"])))
        elif found["bare"] is not None:
            value = scope.fill(here.holding(found["bare"].partition(" #")[0].rstrip()))
        else:
            value = None
        position = found.end()
        yield found["name"], here.holding(value)


def _raw_entries(file: Node, _: Scope) -> Iterator[tuple[str, Node]]:
    for line, text in enumerate(file.value.split("\n"), 1):
        if text.strip() and not text.lstrip().startswith("#"):
            name, equals, value = text.lstrip().partition("=")
            entry = Node(value if equals else None, file.file, line)
            if name.split() != [name]:
                raise entry.error("write NAME=value, with no space in the name or before the =")
            yield name, entry


def read_env_files(files: Iterable[tuple[Path, Node | None, bool]], scope: Scope) -> dict[str, Node]:
    """Read each path, given with the value that names it and whether it is raw. A later entry replaces an earlier.

    A value can use earlier entries, but a variable of `scope` comes first. A name alone takes that variable's value.
    """
    entries: dict[str, Node] = {}
    values: dict[str, str] = {}
    inner = replace(scope, variables=ChainMap(scope.variables, values))  # type: ignore[arg-type]
    for path, named_by, raw in files:
        file = scope.read(path, named_by)
        scope.spend(file, "characters", len(file.value))
        for name, entry in (_raw_entries if raw else _entries)(file, inner):
            scope.spend(entry, "values")
            if (value := scope.variables.get(name) if entry.value is None else entry.value) is not None:
                entries[name], values[name] = entry.holding(value), value
    return entries


def with_env_files(scope: Scope, paths: Iterable[Path], named_by: Node | None = None) -> Scope:
    """Add the variables of the files, under those that are set already."""
    entries = read_env_files([(path, named_by, False) for path in paths], scope)
    return replace(scope, variables={name: entry.value for name, entry in entries.items()} | dict(scope.variables))
