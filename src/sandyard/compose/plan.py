"""What a Compose project comes to: the images to build, the files to send and the request for its stack."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandyard.model.catalog import BuildOptions


@dataclass(frozen=True)
class Build:
    """An image to build. It has either the path or the text of a Dockerfile."""

    name: str
    context: Path
    dockerfile: Path | str
    options: BuildOptions


@dataclass(frozen=True)
class FileCopy:
    """A file or folder of this machine, or a file's contents, to be put into a service."""

    path: str
    source: Path | bytes
    mode: int | None = None
    owner: str | None = None  # by default the service's user
    secret: bool = False
    left_out: tuple[str, ...] = ()  # paths below `source`, at which the service has other mounts


@dataclass(frozen=True)
class Forward:
    """A port of a service, and the ports of this machine's loopback that would do for it. With none, any will."""

    target: int
    published: range | None


@dataclass
class ServicePlan:
    fields: dict[str, Any] = field(default_factory=dict)  # of `model.stack.Service`
    build: Build | None = None
    pull_policy: str = "missing"
    copies: list[FileCopy] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    missing_folders: list[Path] = field(default_factory=list)  # Compose makes the source of a bind mount


@dataclass
class StackPlan:
    services: dict[str, ServicePlan]
    networks: dict[str, dict[str, Any]]
    warnings: list[str]
