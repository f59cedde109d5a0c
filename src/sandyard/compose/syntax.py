"""Parses YAML as Compose does: several documents, YAML 1.2's scalars with Go's numbers, `!reset` and `!override`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

import yaml

from sandyard.compose.nodes import Node
from sandyard.compose.scope import Scope
from sandyard.documents.syntax import yaml_events
from sandyard.documents.values import MAX_DEPTH, TOO_DEEP, LineError, Location

_WORDS = {"": None, "~": None, "-0": -0.0} | {
    spell(word): value
    for word, value in (("null", None), ("true", True), ("false", False))
    for spell in (str.lower, str.title, str.upper)
}
_TYPE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}


def _scalar(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    if not re.fullmatch(r"[-+.0-9][!-~ ]{0,300}", text):
        return text
    digits = text.replace("_", "")
    with suppress(ValueError):
        number = int(digits, 8 if re.fullmatch(r"[-+]?0[0-7]+", digits) else 0)
        if -(2**63) <= number < 2**64 and " " not in digits:
            return number
    if re.fullmatch(r"[-+]?(\.[0-9]+|[0-9]++(\.[0-9]*)?)([eE][-+]?[0-9]+)?", digits) and abs(float(digits)) < 1e308:
        return float(digits)
    with suppress(ValueError):
        if re.fullmatch(r"\d{4}-\d\d-\d\d(T\d\d:\d\d:\d\dZ| \d\d:\d\d:\d\d)?", text):
            return datetime.fromisoformat(text)
    return text


class _Parser:
    def __init__(self, file: Node, scope: Scope) -> None:
        self.file, self.scope, self.events = file.file, scope, yaml_events(file.value)
        self.anchors: dict[str, Node] = {}

    def members(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.node(event, depth + 1)

    def mapping(self, members: Iterator[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        for key, item in zip(members, members, strict=True):
            if not isinstance(key.value, str):
                raise key.error("a key must be text; put it in quotes")
            if key.value in own:
                raise key.error(f"the key {key.value[:80]!r} is already on line {own[key.value].line}; remove one")
            own[key.value] = replace(item, line=key.line)
        merged: dict[str, Node] = {}
        if others := own.pop("<<", None):
            for other in others.value if isinstance(others.value, list) else [others]:
                if not isinstance(other.value, dict):
                    raise others.error("<< takes the keys of a mapping, as in `<<: *defaults`")
                self.scope.spend(others, "values", len(other.value))
                merged.update({key: item for key, item in other.value.items() if key not in merged})
        return merged | own

    def node(self, event: Any, depth: int) -> Node:
        here = Node(None, self.file, event.start_mark.line + 1)
        if depth > MAX_DEPTH:
            raise here.error(TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            if (anchor := str(event.anchor)) not in self.anchors:
                raise here.error(f"*{anchor[:80]} names no &anchor above it; if this is a value, put it in quotes")
            return self.anchors[anchor]
        if isinstance(event, yaml.ScalarEvent):
            value = _scalar(event.value) if event.tag in _TYPE_TAGS or not (event.style or event.tag) else event.value
        elif isinstance(event, yaml.MappingStartEvent):
            value = self.mapping(self.members(depth))
        else:
            value = list(self.members(depth))
        node = Node(value, self.file, here.line, tag=event.tag)
        if event.tag and event.tag.startswith("!") and event.tag not in ("!", "!reset", "!override"):
            self.scope.warn(node, f"the tag {event.tag[:80]} is ignored; if it is part of the value, add quotes")
        if event.anchor:
            self.anchors[event.anchor] = node
        return node


def parse(file: Node, scope: Scope) -> list[Node]:
    """Return the documents of a file. An alias shares its anchor's node, so only `filled` can bound their size."""
    parser, documents = _Parser(file, scope), []
    try:
        for event in parser.events:
            if isinstance(event, yaml.NodeEvent):
                documents.append(document := parser.node(event, 0))
                scope.spend(document, "files and documents")
                if not isinstance(document.value, dict):
                    raise document.error("a Compose document is a mapping, with a key such as `services:`")
    except LineError as error:
        raise replace(file, line=error.line).error(str(error)) from None
    return documents


def filled(node: Node, scope: Scope, resets: set[Location], path: Location = ()) -> Node:
    """Fill in aliases and variables. Add to `resets` the path of each value that discards what earlier files say."""

    def kept(items: Any) -> Iterator[tuple[Any, Node]]:
        for key, item in items:
            scope.spend(here, "values")
            scope.spend(here, "characters", len(str(key)))
            if item.tag in ("!reset", "!override"):
                resets.add((*path, key))
            if item.tag != "!reset":
                yield key, filled(item, scope, resets, (*path, key))

    here = Node(node.value, node.file, node.line, path)
    if len(path) > MAX_DEPTH:
        raise node.error(TOO_DEEP)
    if isinstance(node.value, dict):
        return here.holding(dict(kept(node.value.items())))
    if isinstance(node.value, list):
        return here.holding([item for _, item in kept(enumerate(node.value))])
    return here.holding(scope.fill(here)) if isinstance(node.value, str) else here
