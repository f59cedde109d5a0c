"""A Compose project that has been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandyard.compose.nodes import Node


@dataclass(frozen=True)
class Text:
    """A Compose document that is no file, such as a framework's own override. `name` is for messages."""

    name: str
    text: str


@dataclass(frozen=True)
class Project:
    """`config` is what `docker-compose config --format json` prints, but with `x-` keys and unescaped dollar signs."""

    name: str
    folder: Path
    config: dict[str, Any] = field(repr=False)  # this and the variables may hold secrets
    variables: Mapping[str, str] = field(repr=False)
    warnings: list[str]
    origins: Node = field(default=Node(None, "the Compose file"), repr=False, compare=False)

    def is_active(self, name: str) -> bool:
        service = self.config["services"].get(name)
        return bool(service) and 0 not in (service.get("scale"), (service.get("deploy") or {}).get("replicas"))

    def where(self, *keys: str | int) -> str:
        """Return the file and the line that stated the value at this path of `config`, or the nearest one above it."""
        return self.origins.at(*keys).place
