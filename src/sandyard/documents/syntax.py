"""The three syntaxes. Each gives a document's values, and a way to find the line of one."""

import json
import re
import tomllib
from collections.abc import Callable
from functools import partial

from sandyard.documents.toml_lines import lines_in_toml
from sandyard.documents.values import MAX_DEPTH, TOO_DEEP, Bare, Builder, LineError, Location

Parsed = tuple[object, Callable[[Location], int | None]]

_JSON_TOKEN = re.compile(r'"(?:[^"\\]+|\\.)*+"|[\[\]{}\n]|[^\s,:\[\]{}]+')


def _nearest(lines: dict[Location, int], location: Location) -> int | None:
    return next((lines[location[:size]] for size in range(len(location), 0, -1) if location[:size] in lines), None)


def _quoted(text: str, line: int) -> str:
    lines = text.split("\n")
    return repr(lines[min(line, len(lines)) - 1].strip(" ")[:80])


def _yaml_advice(problem: str, source: str) -> str:
    if "\t" in source[: len(source) - len(source.lstrip("\t -"))]:
        return "it is indented with a tab; use spaces"
    if "\xa0" in source:
        return "it has a no-break space; type a plain one"
    if "escape" in problem or "hexdecimal" in problem:
        return "use single quotes, which keep a backslash as it is"
    if re.search(r"""(: |- )\s*[*&!%@`{\["']|: .*:( |$)""", source):
        return "put the whole value in quotes, or write it on the lines below a |"
    return "write `key: value`, indented as far as the keys beside it"


def parse_yaml(text: str) -> Parsed:
    import yaml

    built = Builder()
    starts: list[int] = []  # of its documents
    try:
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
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
    except yaml.MarkedYAMLError as error:
        unclosed = "end of stream" in str(error.problem) or "simple key" in str(error.context)
        mark = (unclosed and error.context_mark) or error.problem_mark
        lines = text.rstrip("\n").split("\n")
        line = min(mark.line + 1 if mark else 1, len(lines))
        line -= line > 1 and ":\xa0" in lines[line - 2]  # that made the line before it plain text
        advice = _yaml_advice(str(error.problem), lines[line - 1])
        if "nesting depth" in str(error.problem):
            raise LineError(line, TOO_DEEP) from None
        raise LineError(line, f"{error.problem} in {_quoted(text, line)}; {advice}") from None
    except yaml.YAMLError:
        found = re.search(r"[^\t\n -~\x85\xa0-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, found.start() if found else 0) + 1
        raise LineError(line, f"{_quoted(text, line)} holds a control character; remove it") from None
    return built.value, partial(_nearest, built.lines)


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
    return built.value, partial(_nearest, built.lines)


def _as_typed(value: object, depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise LineError(None, TOO_DEEP)
    if isinstance(value, dict):
        return {key: _as_typed(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_typed(item, depth + 1) for item in value]
    return value if isinstance(value, str) else Bare(str(value).lower() if isinstance(value, bool) else value)


def parse_toml(text: str) -> Parsed:
    # Its parser takes time by the square of a key's length.
    if deep := re.search(rf"""^[ \t\[]*(?:[\w"' \t-]+\.){{{MAX_DEPTH}}}[^=\]\n]*[=\]]""", text, re.M):
        raise LineError(text.count("\n", 0, deep.start()) + 1, TOO_DEEP)
    try:
        return _as_typed(tomllib.loads(text, parse_float=Bare)), lambda at: _nearest(lines_in_toml(text), at)
    except ValueError as error:
        problem, _, place = str(error).partition(" (at ")
        at = re.match(r"line (\d+)", place)
        line = int(at[1]) if at else text.rstrip("\n").count("\n") + 1
        advice = 'write [table] or key = "value", each key once'
        raise LineError(line, f"{problem.lower()} in {_quoted(text, line)}; {advice}") from None
