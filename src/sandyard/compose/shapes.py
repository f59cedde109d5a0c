"""The kinds of value in a Compose file. Each knows how it is read, how two are merged, and how it is finished."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sandyard.compose.nodes import Node
from sandyard.compose.scalars import expected
from sandyard.compose.scope import Scope
from sandyard.model.base import suggest

Expand = Callable[[Node, Scope], Any]


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Any value. A later file's replaces an earlier file's."""

    expand: Expand = lambda node, _: node  # gives the long form
    complete: Callable[[Node], Any] = lambda node: node  # adds what depends on the merged value
    replaces: Callable[[Node, Node], bool] = lambda old, new: False  # whether to skip merging
    omitted: tuple[object, ...] = ("", 0, [], {})  # the values that Compose does not print
    nullable: bool = False

    def read(self, node: Node, scope: Scope) -> Node:
        """Check what one document says, and return it in its long form."""
        try:
            return node if node.value is None else self._read(node.holding(self.expand(node, scope)), scope)
        except ValueError as error:
            raise node.error(str(error)) from None

    def merge(self, old: Node, new: Node) -> Node:
        if old.value is None or self.replaces(old, new):
            return new
        return old if new.value is None else self._merge(old, new)

    def finish(self, node: Node) -> Node:
        """Check what all documents say together, and add the defaults."""
        if node.value is None and not self.nullable:
            raise node.error("it is empty; give it a value, or remove it")
        return node if node.value is None else node.holding(self.complete(self._finish(node)))

    def _read(self, node: Node, scope: Scope) -> Node:
        return node

    def _merge(self, old: Node, new: Node) -> Node:
        return new

    def _finish(self, node: Node) -> Node:
        return node


@dataclass(frozen=True)
class Scalar(Shape):
    convert: Callable[[Any], object]

    def _read(self, node: Node, scope: Scope) -> Node:
        return node.holding(self.convert(node.value))


@dataclass(frozen=True)
class Items(Shape):
    """A list, to which a later file adds. An item replaces an earlier one that has the same `identity`."""

    item: Shape
    identity: Callable[[Node], Hashable] | None = None

    def _unique(self, items: Iterable[Node]) -> list[Node]:
        return list({self.identity(item): item for item in items}.values() if self.identity else items)

    def _read(self, node: Node, scope: Scope) -> Node:
        if not isinstance(node.value, list):
            raise expected("a list", node.value)
        if empty := next((item for item in node.value if item.value is None), None):
            raise empty.error("it is empty; give it a value, or remove it")
        return node.holding(self._unique(self.item.read(item, scope) for item in node.value))

    def _merge(self, old: Node, new: Node) -> Node:
        known = {repr(item.plain()) for item in old.value}
        added = [item for item in new.value if self.identity or repr(item.plain()) not in known]
        return old.holding(self._unique(old.value + added))

    def _finish(self, node: Node) -> Node:
        return node.holding([self.item.finish(item) for item in node.value])


class _Mapping(Shape):
    def shape_of(self, key: str, item: Node) -> Shape:
        raise NotImplementedError

    def _read(self, node: Node, scope: Scope) -> Node:
        if not isinstance(node.value, dict):
            raise expected("a mapping", node.value)
        return node.holding({key: self.shape_of(key, item).read(item, scope) for key, item in node.value.items()})

    def _merge(self, old: Node, new: Node) -> Node:
        merged = dict(old.value)
        for key, item in new.value.items():
            merged[key] = self.shape_of(key, item).merge(merged[key], item) if key in merged else item
        return old.holding(merged)

    def _finish(self, node: Node) -> Node:
        return node.holding({key: self.shape_of(key, item).finish(item) for key, item in node.value.items()})


@dataclass(frozen=True)
class Names(_Mapping):
    """A mapping whose keys the author chooses. With `strict` they name services or resources."""

    item: Shape
    strict: bool = False

    def shape_of(self, key: str, item: Node) -> Shape:
        if self.strict and not re.fullmatch(r"[A-Za-z0-9._-]+", key):
            raise item.error("a name can hold only letters, digits and . _ -; rename it")
        return self.item


class _Extension(Shape):
    def _merge(self, old: Node, new: Node) -> Node:
        if type(old.value) is not type(new.value) or not isinstance(old.value, dict | list):
            return new
        return (Names(self) if isinstance(old.value, dict) else Items(self)).merge(old, new)


ANYTHING = _Extension(nullable=True, omitted=())


@dataclass(frozen=True)
class Record(_Mapping):
    """A mapping with known keys, and any that start with `x-`."""

    fields: Mapping[str, Shape]
    required: tuple[str, ...] = ()
    defaults: Mapping[str, object] = field(default_factory=dict)
    keeps_extensions: bool = False
    omitted: tuple[object, ...] = field(default=(), kw_only=True)

    def shape_of(self, key: str, item: Node) -> Shape:
        if key not in self.fields and not key.startswith("x-"):
            raise item.error(f"this key is not known; {suggest(key[:80], self.fields)}")
        return self.fields.get(key, ANYTHING)

    def _finish(self, node: Node) -> Node:
        items = super()._finish(node.holding({**self.defaults, **node.value})).value
        kept = {
            key: item
            for key, item in items.items()
            if (item.value not in self.fields[key].omitted if key in self.fields else self.keeps_extensions)
        }
        if missing := [key for key in self.required if key not in kept]:
            raise node.error(f"it needs a value for `{missing[0]}`; add one")
        return node.holding(kept)
