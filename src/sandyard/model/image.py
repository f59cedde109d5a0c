"""The names, metadata and errors of container images."""

import hashlib
import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.startup import Startup
from sandyard.model.validation import Arch

DOCKER_HUB = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}"
MAX_PASSWORD = 16 * 1024

_HOST = re.compile(r"([A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?|\[[0-9A-Fa-f:]+\])(:(?P<port>[0-9]{1,5}))?")
_PART = re.compile(r"[a-z0-9]+((\.|__?|-+)[a-z0-9]+)*")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def _is_address(registry: str) -> bool:
    """Return False only if the host looks like an IP address and is not a valid one."""
    host = registry[1:].partition("]")[0] if registry.startswith("[") else registry.partition(":")[0]
    if registry.startswith("[") or re.fullmatch(r"[0-9]+(\.[0-9]+){3}", host):
        try:
            ipaddress.ip_address(host)
        except ValueError:
            return False
    return True


@dataclass(frozen=True)
class Reference:
    """An image's name, parsed as Docker does. `str` gives its short form, which is the same for all spellings."""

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
    """A request that names an image."""

    name: ImageName
    arch: Arch | None = Field(default=None, description="The CPU architecture, such as x86_64 or aarch64")


def registry_of(text: str) -> str:
    """Return a registry's host and port, spelled as in `Reference.registry`."""
    host = text.strip().lower().removeprefix("https://").removeprefix("http://").rstrip("/")
    if "/" not in host and (host == "localhost" or "." in host or ":" in host):
        with suppress(ValueError):
            return Reference.parse(f"{host}/image").registry
    # It is not quoted, since it may hold a password.
    raise ValueError("give a registry's host, and its port if it has one, as in registry.example.org:5000")


RegistryName = Annotated[str, AfterValidator(registry_of)]


def _check_username(username: str) -> str:
    if not re.fullmatch(r"[^:]{1,256}", username) or not username.isprintable():
        raise ValueError("a username is 1 to 256 characters on one line, with no colon")
    return username


def _check_password(password: str) -> str:
    if not 0 < len(password) <= MAX_PASSWORD or re.search(r"[\ud800-\udfff]", password):
        raise ValueError("a password is UTF-8 text, and cannot be empty or longer than the limit of 16 KiB")
    return password


class LoginRequest(Input):
    """The credentials to store for an image registry."""

    username: Annotated[str, AfterValidator(_check_username)]
    password: Annotated[str, AfterValidator(_check_password)] = Field(repr=False, description="A password or token")


class LoginInfo(Model):
    """A stored login for an image registry, without its password."""

    registry: str
    username: str
    set_by: str
    set_at: datetime
    replayed: Replayed = False


class Layer(Model):
    digest: str  # of the blob
    diff_id: str  # of the tar archive in it
    size: int
    unpacked_size: int


class ProviderCopy(Model):
    """Says where a provider keeps an image that it saved or built itself."""

    key: str  # Sandyard's name for it there
    backend: str
    handle: dict[str, JsonValue]  # the driver's own, with a version in it
    size: dict[str, int | float] = {}  # the `cpus` and `memory` of the sandbox that was saved, where known


class Image(Model):
    """An image whose blobs are all in the store, and verified. One that is `at_provider` has none."""

    digest: str
    config_digest: str
    config_size: int = 0
    arch: str
    layers: list[Layer]  # bottom first
    env: dict[str, str]
    user: str
    workdir: str  # with an empty one, its sandboxes are given no folders
    over: str | None = None  # the driver whose `base` template lies below its layers
    at_provider: ProviderCopy | None = None  # and then `over` is that provider's driver
    startup: Startup | None = None  # the store's records leave this in the config's blob

    def with_default_workdir(self, folder: str | None) -> "Image":
        """Return the image with `folder` as its working folder, unless it states one or lies on a template."""
        states_none = self.workdir and self.startup and not self.startup.working_dir and not self.over
        return self.model_copy(update={"workdir": folder}) if folder and states_none else self

    def chain(self) -> list[str]:
        """Return an ID for each layer that also covers all the layers below it."""
        names: list[str] = []
        below = self.over
        for layer in self.layers:
            below = hashlib.sha256((f"{below} {layer.diff_id}" if below else layer.diff_id).encode()).hexdigest()
            names.append(below)
        return names


class ImageInfo(Model):
    """An image in the tenant's image store."""

    name: str
    digest: str
    arch: str
    source: Literal["pulled", "imported", "built", "committed"]
    size: int
    layers: int = Field(description="How many layers the image has")
    env: dict[str, str]
    user: str = Field(description="The user that commands run as by default")
    workdir: str
    added_at: datetime
    used_at: datetime
    replayed: Replayed = False


class Progress(Model):
    """The progress of an image's pull."""

    phase: Literal["resolving", "downloading", "unpacking"]
    done: int = Field(default=0, description="The bytes that are done so far")
    total: int = Field(default=0, description="The bytes in all")


Cause = Literal[
    "not_found", "denied", "unreachable", "rate_limited", "corrupt", "unsupported", "wrong_architecture", "no_room"
]

_CODES: dict[Cause, ErrorCode] = {
    "not_found": ErrorCode.NOT_FOUND,
    "denied": ErrorCode.PERMISSION_DENIED,
    "unreachable": ErrorCode.UNAVAILABLE,
    "rate_limited": ErrorCode.UNAVAILABLE,
    "corrupt": ErrorCode.INVALID_ARGUMENT,
    "unsupported": ErrorCode.UNSUPPORTED,
    "wrong_architecture": ErrorCode.UNSUPPORTED,
    "no_room": ErrorCode.QUOTA_EXCEEDED,
}


class ImageError(SandyardError):
    """An image could not be fetched or used. `native` is the registry's or the engine's own message."""

    def __init__(self, cause: Cause, message: str, native: str | None = None) -> None:
        retryable = cause in ("unreachable", "rate_limited")
        details: dict[str, JsonValue] = {"cause": cause, "native": native and native[:2000]}
        super().__init__(_CODES[cause], "image_failure", message, retryable=retryable, details=details)
        self.cause = cause


def variables_of(entries: list[str] | None) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries or [] if "\0" not in entry)
    return {name: value for name, equals, value in pairs if name and equals}


def workdir_of(stated: str | None) -> str:
    return "/" + stated.lstrip("/") if stated else "/workspace"
