"""Turns the plan for a Compose project into a stack's request, with what that needs of this machine."""

import base64
import os
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

from sandyard.client.arguments import given
from sandyard.client.sending import DataUpload, LocalPath, TreeUpload, Upload, local_errors
from sandyard.compose.plan import Build, FileCopy, StackPlan
from sandyard.compose.project import Project, Text
from sandyard.model.catalog import BuildOptions
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.secrets import MAX_SECRET
from sandyard.model.stack import MAX_COPIED, StackInfo, StackOptions, StackRequest
from sandyard.model.units import format_size
from sandyard.model.validation import parse

Sources = LocalPath | Text | Sequence[LocalPath | Text] | Project | None
Listeners = Sequence[tuple[str, int, socket.socket]]  # each with its service, and the port there

# Docker sets no limits of its own, and starts a container though one cannot be enforced.
_AS_ON_DOCKER = {"limits": "best_effort", "unstated_limits": "host"}


class ProjectOptions(TypedDict, total=False):
    """What `docker compose` takes beside its files."""

    folder: LocalPath | None
    variables: Mapping[str, str] | None
    env_files: Sequence[LocalPath]
    profiles: Sequence[str]
    services: Sequence[str]


class UpOptions(ProjectOptions, StackOptions, total=False):
    """All that `Stack.up` takes. `network`, `allow` and `backend` hold for its builds too, unless `build` says more."""

    binds: str | None
    ports: str | None
    build: BuildOptions | None
    images: Mapping[str, str] | None  # by service; these are not built or pulled
    confirm: bool
    on_log: Callable[[str], object] | None
    on_warning: Callable[[str], object] | None
    request_id: str | None


def project_of(sources: Sources, options: ProjectOptions) -> Project:
    if isinstance(sources, Project):
        return sources
    from sandyard.compose.reading import read_project  # most programs read no YAML, and start faster without it

    def listed(value: Any) -> list[Any]:
        return [value] if isinstance(value, str | os.PathLike | Text) else [*(value or ())]

    return read_project(
        listed(sources),
        folder=Path(folder) if (folder := options.get("folder")) else None,
        variables=options.get("variables"),
        env_files=[*map(Path, listed(options.get("env_files")))],
        profiles=listed(options.get("profiles")),
        services=listed(options.get("services")),
    )


def has_binds(project: Project) -> bool:
    """Return whether a service would mount a file or a folder of this machine."""
    services = project.config.get("services", {}).values()
    is_bound = any(mount["type"] == "bind" for service in services for mount in service.get("volumes", ()))
    return is_bound or any("file" in config for config in project.config.get("configs", {}).values())


def _upload_of(copy: FileCopy, room: int) -> Upload:
    source = copy.source
    if isinstance(source, Path):
        tree = TreeUpload(source, None, None)
        tree.excluded = lambda path: path.rstrip("/") in copy.left_out
    if (size := tree.measure() if isinstance(source, Path) else len(source)) > room:
        limit = (
            f"a secret can have {format_size(MAX_SECRET)}"
            if copy.secret
            else f"a stack can get {format_size(MAX_COPIED)}"
        )
        raise invalid(
            f"the copy for {copy.path} has {format_size(size)}, and {limit}; build it into the image", "too_large"
        )
    if isinstance(source, Path) and copy.mode is None:
        return tree
    with local_errors(source if isinstance(source, Path) else copy.path):
        return DataUpload(source.read_bytes() if isinstance(source, Path) else source, "", copy.mode)


def request_of(plan: StackPlan, options: StackOptions) -> dict[str, Any]:
    """Return the body of the request, with the copies read. It has no ports yet, and images by their names."""
    services, room = {}, MAX_COPIED
    for name, service in plan.services.items():
        copies = []
        for copy in service.copies:
            tree = b"".join(_upload_of(copy, MAX_SECRET if copy.secret else room).stream())
            room -= len(tree)
            sent = {"tree_base64": base64.b64encode(tree).decode(), "owner": copy.owner, "secret": copy.secret}
            copies.append({"path": copy.path, **sent})
        services[name] = service.fields | {
            "copies": copies,
            "ports": [{"target": each.target} for each in service.forwards],
        }
    return body_of(_AS_ON_DOCKER | given(**options) | {"services": services, "networks": plan.networks})


def body_of(request: Mapping[str, object]) -> dict[str, Any]:
    return parse(StackRequest, dict(request)).model_dump(mode="json", exclude_defaults=True)


def note_ports(body: dict[str, Any], listeners: Listeners) -> None:
    """Put the ports of this machine into the request, so that anyone who describes the stack sees them."""
    for service in {service for service, _, _ in listeners}:
        own = ((target, listener) for name, target, listener in listeners if name == service)
        body["services"][service]["ports"] = [{"target": at, "published": each.getsockname()[1]} for at, each in own]


def make_missing_folders(plan: StackPlan) -> None:
    for folder in (folder for service in plan.services.values() for folder in service.missing_folders):
        with local_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def dockerfile_of(build: Build) -> Iterator[Path]:
    if isinstance(build.dockerfile, Path):
        yield build.dockerfile
        return
    with TemporaryDirectory() as folder:
        (path := Path(folder, "Dockerfile")).write_text(build.dockerfile, "utf-8")
        yield path


@contextmanager
def with_lines(project: Project) -> Iterator[None]:
    """Add to the server's refusal of a service where that service, or the key at fault, is stated."""
    try:
        yield
    except SandyardError as error:
        stated = project.config["services"].get(service := error.details.get("service"))
        if stated and error.effect == "none":
            keys = [key for key in stated if f"cannot honour {key}," in error.message]
            error.message = f"{project.where('services', str(service), *keys[:1])}: {error.message}"
        raise


@contextmanager
def building(service: str) -> Iterator[None]:
    try:
        yield
    except SandyardError as error:
        error.message = f"the image of the service {service} could not be built: {error.message}"
        error.details["service"] = service
        raise


def unenforced_limits(plan: StackPlan, info: StackInfo) -> Iterator[str]:
    for name, service in plan.services.items():
        limits = info.services[name].sandbox.limits
        if limits and (
            unmet := [key for key in ("cpus", "memory") if key in service.fields and key in limits.not_enforced]
        ):
            yield f"the backend {info.backend} cannot enforce the {' and '.join(unmet)} of the service {name}"
