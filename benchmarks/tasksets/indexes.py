"""The package indexes that tasks may reach."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path

from sandyard.server.gateway import indexes

from .commands import HarnessError

CONDA_FORGE = "conda.anaconda.org"
DEBIAN_SOURCES = Path("/etc/apt/sources.list.d/debian.sources")


@dataclass(frozen=True)
class PackageIndexes:
    ports: dict[str, set[int]]  # by host name
    env: dict[str, str]  # leads pip and npm to them


def debian_sources() -> str:
    if not DEBIAN_SOURCES.exists():
        raise HarnessError(f"{DEBIAN_SOURCES} is missing. The stand-in images are made from the mirror that it names.")
    return re.sub(r"(?m)^#.*\n", "", DEBIAN_SOURCES.read_text())


def find_indexes() -> PackageIndexes:
    """Return conda-forge and Sandyard's group `package-indexes`, without the host's third-party apt repositories."""
    found = asyncio.run(indexes.find_indexes())
    wanted = " ".join([debian_sources(), *found.env.values(), "https://files.pythonhosted.org"])
    ports = {CONDA_FORGE: {443}}
    for target in found.targets:
        if target.name and target.port and target.name in wanted:
            ports.setdefault(target.name, set()).add(target.port)
    return PackageIndexes(dict(sorted(ports.items())), dict(sorted(found.env.items())))
