"""Images: their names, what is known of one, and how one can fail."""

import hashlib
import ipaddress
import re
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator

from sandyard.model.base import Input, Model
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.validation import Arch

DOCKER_HUB = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}"

_HOST = re.compile(r"([A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9A-Fa-f:]+\])(:(?P<port>[0-9]{1,5}))?")
_PART = re.compile(r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def _is_address(registry: str) -> bool:
    """Or no attempt at one."""
    host = registry[1:].partition("]")[0] if registry.startswith("[") else registry.partition(":")[0]
    try:
        return not (registry.startswith("[") or re.fullmatch(r"[0-9]+(\.[0-9]+){3}", host)) or bool(
            ipaddress.ip_address(host)
        )
    except ValueError:
        return False


@dataclass(frozen=True)
class Reference:
    """An image's name, read as Docker reads it. `str` gives its short form, which is the same for all spellings."""

    registry: str
    repository: str
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        name, at, digest = text.strip().removeprefix("docker://").partition("@")
        first, slash, rest = name.partition("/")
        has_host = slash and (first == "localhost" or "." in first or ":" in first)
        registry, name = (first.lower(), rest) if has_host else (DOCKER_HUB, name)
        repository, colon, tag = name.partition(":")
        host = _HOST.fullmatch(registry)
        problem = None
        if len(text) > 512:
            problem = "it is longer than 512 characters"
        elif "://" in text.strip().removeprefix("docker://"):
            problem = "leave the scheme out"
        elif at and not re.fullmatch(DIGEST, digest):
            problem = "a digest is sha256: and 64 hex digits"
        elif repository != repository.lower():
            problem = "its repository must be in lower case"
        elif (
            not (host and int(host["port"] or 1) in range(1, 65536))
            or not _is_address(registry)
            or not all(map(_PART.fullmatch, repository.split("/")))
            or (colon and not _TAG.fullmatch(tag))
        ):
            problem = "write [REGISTRY/]NAME[:TAG], as in python:3.12-slim; a file needs `sandyard image import`"
        if problem:
            raise ValueError(f"{text[:100]!r} is not an image's name; {problem}")
        if registry in ("index.docker.io", "registry-1.docker.io"):
            registry = DOCKER_HUB
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, None if at else tag or "latest", digest or None)

    @property
    def name(self) -> str:
        if self.registry != DOCKER_HUB:
            return f"{self.registry}/{self.repository}"
        official = self.repository.count("/") == 1
        short = self.repository.removeprefix("library/") if official else self.repository
        looks_like_host = "/" in short and ("." in short.split("/")[0] or short.startswith("localhost/"))
        return f"{DOCKER_HUB}/{short}" if looks_like_host else short

    def __str__(self) -> str:
        return f"{self.name}@{self.digest}" if self.digest else f"{self.name}:{self.tag}"


def _check_name(text: str) -> str:
    Reference.parse(text)
    return text.strip()


ImageName = Annotated[str, AfterValidator(_check_name)]


class ImageRequest(Input):
    name: ImageName
    arch: Arch | None = None


class Layer(Model):
    digest: str  # of the blob
    diff_id: str  # of the tar archive in it
    size: int
    unpacked_size: int


class Image(Model):
    """An image whose blobs are all in the store, and verified."""

    digest: str
    config_digest: str
    arch: str
    layers: list[Layer]  # bottom first
    env: dict[str, str]
    user: str
    workdir: str  # with an empty one, its sandboxes are given no folders
    over: str | None = None  # the driver whose `base` template lies below its layers

    def chain(self) -> list[str]:
        """A name for each layer together with all below it."""
        names: list[str] = []
        for layer in self.layers:
            names.append(
                hashlib.sha256(
                    " ".join([*(names[-1:] or filter(None, [self.over])), layer.diff_id]).encode()
                ).hexdigest()
            )
        return names


class ImageInfo(Model):
    name: str
    digest: str
    arch: str
    source: Literal["pulled", "imported", "built", "committed"]
    size: int
    layers: int
    env: dict[str, str]
    user: str
    workdir: str
    added_at: datetime
    used_at: datetime
    replayed: bool = False


class Progress(Model):
    """How far an image has come. `total` is in bytes."""

    phase: Literal["resolving", "downloading", "unpacking"]
    done: int = 0
    total: int = 0


Cause = Literal["not_found", "denied", "unreachable", "corrupt", "unsupported", "wrong_architecture", "no_room"]

_CODES: dict[Cause, ErrorCode] = {
    "not_found": ErrorCode.NOT_FOUND,
    "denied": ErrorCode.PERMISSION_DENIED,
    "unreachable": ErrorCode.UNAVAILABLE,
    "corrupt": ErrorCode.INVALID_ARGUMENT,
    "unsupported": ErrorCode.UNSUPPORTED,
    "wrong_architecture": ErrorCode.UNSUPPORTED,
    "no_room": ErrorCode.QUOTA_EXCEEDED,
}


class ImageError(SandyardError):
    """`native` holds the registry's or the engine's own words."""

    def __init__(self, cause: Cause, message: str, native: str | None = None) -> None:
        retryable = cause == "unreachable"
        details = {"cause": cause, "native": native and native[:2000]}
        super().__init__(_CODES[cause], "image_failure", message, retryable=retryable, details={**details})
        self.cause = cause


def variables_of(entries: list[str] | None) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries or [] if "\0" not in entry)
    return {name: value for name, equals, value in pairs if name and equals}


def workdir_of(stated: str | None) -> str:
    return "/" + stated.lstrip("/") if stated else "/workspace"
