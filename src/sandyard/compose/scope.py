"""What a Compose file is read with: a folder, variables, and the limits of the project as a whole."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.compose.nodes import Node
from sandyard.compose.variables import interpolate
from sandyard.documents.document import text_of
from sandyard.documents.values import MAX_CHARACTERS, MAX_VALUES, LineError
from sandyard.model.units import MIB

LIMITS = {"values": MAX_VALUES, "characters": MAX_CHARACTERS, "files and documents": 256}


def decoded(name: str, data: bytes) -> Node:
    try:
        return Node(text_of(data), name)
    except LineError as error:
        raise Node(None, name, error.line).error(str(error)) from None


@dataclass(frozen=True)
class Scope:
    """A copy for an included or extended file shares `warnings` and `spent` with the original."""

    folder: Path  # relative paths start here
    root: Path  # messages name files from here
    variables: Mapping[str, str]
    check_path: Callable[[Path], Path] = Path  # raises for a path that may not be named, and returns the one to open
    warnings: dict[str, None] = field(default_factory=dict)  # an ordered set
    spent: Counter[str] = field(default_factory=Counter)

    def spend(self, node: Node, things: str, amount: int = 1) -> None:
        self.spent[things] += amount
        if self.spent[things] > LIMITS[things]:
            filled = "with its aliases, variables, ranges, extends and includes filled in"
            raise node.error(f"{filled}, the project has more than the limit of {LIMITS[things]:,} {things}")

    def spend_on(self, node: Node, copied: Node) -> None:
        """Count a further copy of a value that has been read."""
        self.spend(node, "values")
        if isinstance(copied.value, dict | list):
            for item in copied.value.values() if isinstance(copied.value, dict) else copied.value:
                self.spend_on(node, item)
        elif isinstance(copied.value, str):
            self.spend(node, "characters", len(copied.value))

    def warn(self, node: Node, message: str) -> None:
        self.warnings[f"{node.place}: {node.about(message)}"] = None

    def fill(self, node: Node) -> str:
        """Return a text with its variables filled in."""

        def value_of(name: str, has_default: bool) -> str | None:
            if (value := self.variables.get(name)) is None and not has_default:
                self.warn(node, f"the variable {name[:80]} is not set, so it is empty; write $$ for a dollar sign")
            self.spend(node, "values")
            self.spend(node, "characters", len(value or ""))
            return value

        self.spend(node, "characters", len(node.value))
        try:
            return interpolate(node.value, value_of)
        except ValueError as error:
            raise node.error(str(error)) from None

    def absolute(self, path: str) -> str:
        if path.startswith("~"):
            path = os.path.normpath(f"{self.variables.get('HOME') or os.path.expanduser('~')}/{path[1:]}")
        if path and not os.path.isabs(path):  # HOME may be relative too
            path = os.path.normpath(self.folder / path)
        if path:  # whether it is there or not, since a later error would say which
            self.check_path(Path(path))
        return path

    def read(self, path: Path, named_by: Node | None = None) -> Node:
        """Return the text of a file."""
        name = str(path.relative_to(self.root) if self.root in path.parents else path)
        allowed = self.check_path(path)
        try:
            with allowed.open("rb") as file:
                return decoded(name, file.read(MIB + 1))
        except (OSError, ValueError) as error:
            cause = str(getattr(error, "strerror", error)).lower()
            raise (named_by or Node(None, name)).error(f"{str(path)[:500]} cannot be read: {cause}") from None
