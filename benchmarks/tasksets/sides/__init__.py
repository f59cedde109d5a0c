"""What runs the tasks. Each side has a store and namespaces of its own."""

from pathlib import Path

from ..indexes import PackageIndexes
from ..tools import Tools
from .docker import Docker
from .nitrobox import Nitrobox
from .sandyard import Sandyard
from .side import DOCKER, NITROBOX, ROOT, SIDES, USER, Side

__all__ = ["DOCKER", "NITROBOX", "ROOT", "SIDES", "USER", "Side", "make_side"]


def make_side(name: str, cache: Path, tools: Tools, indexes: PackageIndexes) -> Side:
    kind = {DOCKER: Docker, ROOT: Sandyard, USER: Sandyard, NITROBOX: Nitrobox}[name]
    return kind(name, cache / "sides" / name, tools, indexes)
