"""The values of a Compose project, each with the file and the line that stated it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sandyard.documents.document import error_at
from sandyard.documents.values import Location
from sandyard.model.base import printable
from sandyard.model.errors import SandyardError


@dataclass(frozen=True, slots=True)
class Node:
    """A scalar, a list of nodes or a dictionary of nodes. `path` is the keys that lead to it in its own file."""

    value: Any
    file: str
    line: int | None = None
    path: Location = ()
    tag: str | None = None

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}" if self.line else self.file

    def holding(self, value: Any) -> "Node":
        """Return a node that has this one's place. Any node within `value` keeps its own."""
        if isinstance(value, Node):
            return value
        if isinstance(value, dict):
            value = {key: self.holding(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = [self.holding(item) for item in value]
        return Node(value, self.file, self.line, self.path)

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        return f"{self.value:%Y-%m-%dT%H:%M:%SZ}" if isinstance(self.value, datetime) else self.value

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value at a key of this mapping, or `default` if it is missing or null."""
        found = self.value.get(key) if isinstance(self.value, dict) else None
        return default if found is None or found.value is None else found.value

    def at(self, *keys: str | int) -> "Node":
        """Return the node that the keys lead to, or the nearest one above it."""
        node = self
        for key in keys:
            known = range(len(node.value)) if isinstance(node.value, list) else node.value
            if not isinstance(known, range | dict) or key not in known:
                break
            node = node.value[key]
        return node

    def about(self, message: str) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:80]}" for key in self.path)[1:]
        return printable(f"{path}: {message}" if path else message)

    def error(self, message: str) -> SandyardError:
        return error_at(self.file, self.line, self.about(message), "bad_request")
