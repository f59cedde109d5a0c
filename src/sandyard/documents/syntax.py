"""Parsers for YAML, JSON and TOML. Each returns the values, and a function that finds the line of one."""

import json
import re
import tomllib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from sandyard.documents.values import MAX_DEPTH, TOO_DEEP, Bare, Builder, LineError, Location, each_scalar, plain

Parsed = tuple[object, Callable[[Location], int | None]]

_NO_BREAK_SPACE = "it has a no-break space; type a plain one"
_JSON_TOKEN = re.compile(r'"(?:[^"\\]+|\\.)*+"|[\[\]{}\n]|[^\s,:\[\]{}]+')
_DOT_AND_NAME = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]++|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_MOST_TOML_WORK = 40_000_000  # a key's parts, times the file's characters
_TOML_CLOSERS = {"Unterminated string": '"""', "'''": "'''", "inline table": "}"}  # by the parser's complaint


def _quoted(text: str, line: int) -> str:
    lines = text.split("\n")
    return repr(lines[min(line, len(lines)) - 1].strip(" ")[:80])


def _yaml_advice(problem: str, source: str) -> str:
    if "\t" in source[: len(source) - len(source.lstrip("\t -"))]:
        return "it is indented with a tab; use spaces"
    if "\xa0" in source:
        return _NO_BREAK_SPACE
    if "escape" in problem or "hexdecimal" in problem:
        return "use single quotes, which keep a backslash as it is"
    if re.search(r"""(: |- )\s*[*&!%@`{\["']|: .*:( |$)""", source):
        return "put the whole value in quotes, or write it on the lines below a |"
    return "write `key: value`, indented as far as the keys beside it"


def yaml_events(text: str) -> Iterator[Any]:
    """Yield the parser's events. Raise `LineError`, with advice, at a mistake in the syntax."""
    import yaml

    try:
        yield from yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        unclosed = "end of stream" in str(error.problem) or "simple key" in str(error.context)
        mark = (unclosed and error.context_mark) or error.problem_mark
        lines = text.rstrip("\n").split("\n")
        line = min(mark.line + 1 if mark else 1, len(lines))
        if line > 1 and ":\xa0" in lines[line - 2]:  # that made the line before it plain text
            line -= 1
        advice = _yaml_advice(str(error.problem), lines[line - 1][:1000])
        if "nesting depth" in str(error.problem):
            raise LineError(line, TOO_DEEP) from None
        raise LineError(line, f"{error.problem} in {_quoted(text, line)}; {advice}") from None
    except yaml.YAMLError:
        found = re.search(r"[^\t\n -~\x85\xa0-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise LineError(line, f"{_quoted(text, line)} holds a control character; remove it") from None


def parse_yaml(text: str) -> Parsed:
    import yaml

    built = Builder()
    starts: list[int] = []  # of its documents
    for event in yaml_events(text):
        line, tag = event.start_mark.line + 1 if event.start_mark else 1, getattr(event, "tag", None)
        if tag and not (tag.endswith(":str") and isinstance(event, yaml.ScalarEvent)):
            raise LineError(line, "a value that starts with ! is a tag, and none is known; put it in quotes")
        if len(starts) > 1:
            if isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                message = "a second document starts here; remove the ---, or give it a file of its own"
                raise LineError(starts[1], message)
        elif isinstance(event, yaml.ScalarEvent):
            bare = not (event.style or tag)
            empty = bare and event.value in ("", "~", "null") and not built.wants_key
            built.scalar(None if empty else Bare(event.value) if bare else event.value, line, event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            built.alias(str(event.anchor), line)
        elif isinstance(event, yaml.CollectionStartEvent):
            built.begin({} if isinstance(event, yaml.MappingStartEvent) else [], line, event.anchor)
        elif isinstance(event, yaml.CollectionEndEvent):
            built.end()
        elif isinstance(event, yaml.DocumentStartEvent):
            starts.append(line)
    return built.value, built.line_of


def parse_json(text: str) -> Parsed:
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        advice = "JSON needs double quotes, and allows no comment and no comma before ] or }"
        raise LineError(error.lineno, f"{error.msg.lower()} in {_quoted(text, error.lineno)}; {advice}") from None
    built, line = Builder(), 1
    for token in (found[0] for found in _JSON_TOKEN.finditer(text)):  # `json` keeps no positions
        if token == "\n":
            line += 1
        elif token in "[{":
            built.begin({} if token == "{" else [], line)
        elif token in "]}":
            built.end()
        else:
            built.scalar(json.loads(token) if token[0] == '"' or token == "null" else Bare(token), line)
    return built.value, built.line_of


def _load_toml_prefix(text: str) -> object:
    """Parse the first lines of a valid document, closing whatever the parser says is still open at their end."""
    for _ in range(MAX_DEPTH + 1):
        try:
            return tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            text += next((closer for words, closer in _TOML_CLOSERS.items() if words in str(error)), "]")
    return {}


def _depth_found(value: Any, location: Location) -> int:
    """Count the leading parts of `location` that exist in `value`."""
    for depth, part in enumerate(location):
        if part not in (range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()):
            return depth
        value = value[part]
    return len(location)


def _toml_line(text: str, location: Location) -> int | None:
    """Find the line by which the value has appeared. `tomllib` keeps no positions, so this bisects the text."""
    ends = [found.end() for found in re.finditer(r"\n|\Z", text)]
    if not (depth := _depth_found(tomllib.loads(text), location)):
        return None
    return bisect_left(ends, depth, key=lambda end: _depth_found(_load_toml_prefix(text[:end]), location)) + 1


def _as_typed(value: object) -> object:
    return value if isinstance(value, str) else Bare(str(value).lower() if isinstance(value, bool) else value)


def parse_toml(text: str) -> Parsed:
    # tomllib walks a dotted key once for each of its parts and each key below it. The search cannot tell a key from
    # the inside of a string, so it refuses only a run that is long enough to be slow in a file of this size.
    most = _MOST_TOML_WORK // (len(text) + 1)
    if run := re.search(f"(?:{_DOT_AND_NAME}){{{most}}}", text):
        message = f"more than {most:,} names are joined by dots; split the text, or if it is a key, {TOO_DEEP}"
        raise LineError(text.count("\n", 0, run.start()) + 1, message)
    try:
        return each_scalar(_as_typed, plain(tomllib.loads(text, parse_float=Bare))), partial(_toml_line, text)
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        at = re.match(r"line (\d+)", place)
        line = int(at[1]) if at else text.rstrip("\n").count("\n") + 1
        advice = 'write [table] or key = "value", each key once'
        advice = _NO_BREAK_SPACE if "\\xa0" in _quoted(text, line) else advice
        raise LineError(line, f"{problem.lower()} in {_quoted(text, line)}; {advice}") from None
