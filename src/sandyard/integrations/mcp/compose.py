"""Reads a Compose file within the grants. Such a file can name any file of the host, and any of its variables."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.compose.env_files import with_env_files
from sandyard.compose.merging import merged
from sandyard.compose.nodes import Node
from sandyard.compose.plan import ServicePlan
from sandyard.compose.project import Project, Text
from sandyard.compose.resolving import resolve
from sandyard.compose.schema import DOCUMENT
from sandyard.compose.scope import Scope, decoded
from sandyard.compose.syntax import parse
from sandyard.compose.translating import plan_stack
from sandyard.integrations.mcp.grants import Grants, not_granted
from sandyard.model.container import Container

_NAME = "stack"  # of every project; nothing outside its own networks is named after it
_MAY_STATE = {
    *("image", "env", "cpus", "memory", "max_processes", "shm_size", "arch", "no_new_privileges"),
    *("entrypoint", "command", "user", "working_dir", "hostname", "tty", "stdin_open", "healthcheck", "depends_on"),
    *("restart", "max_restarts", "stop_signal", "stop_grace_period", "networks", "isolated", "extra_hosts"),
    *("stack_volumes", "tmpfs", "read_only", "ulimits", "sysctls", "cap_add", "cap_drop"),
}


@dataclass(frozen=True)
class _GrantedScope(Scope):
    """Checks each path as it is named, whether it is there or not, since a later error would say which."""

    grants: Grants = field(kw_only=True)

    def absolute(self, path: str) -> str:
        if whole := super().absolute(path):
            self.grants.path(whole)
        return whole

    def read(self, path: Path, named_by: Node | None = None) -> Node:
        return super().read(self.grants.path(path), named_by)


def _read(source: Path | Text, folder: Path, grants: Grants) -> Project:
    """Read one file as `read_project` does, but with none of this process's variables."""
    scope: Scope = _GrantedScope(folder, folder, {"COMPOSE_PROJECT_NAME": _NAME}, grants=grants)
    if isinstance(source, Text):
        text = decoded(source.name, source.text.encode(errors="surrogatepass"))
    else:
        text = scope.read(source)
        if os.path.lexists(dotenv := folder / ".env") and not grants.path(dotenv).is_dir():
            scope = with_env_files(scope, [dotenv])
    documents = parse(text, scope)
    if not any(document.value.keys() - {"version"} for document in documents):
        raise text.error("it is empty; add `services:`, with a service below it")
    whole = DOCUMENT.finish(merged(documents, scope))
    whole = whole.holding({**whole.value, "name": _NAME})
    resolve(whole, scope, [each.strip() for each in scope.variables.get("COMPOSE_PROFILES", "").split(",")], ())
    return Project(_NAME, folder, whole.plain(), scope.variables, list(scope.warnings), whole)


def _check_service(name: str, service: ServicePlan, grants: Grants) -> None:
    if beyond := service.fields.keys() - _MAY_STATE:
        what = "an external volume" if min(beyond) == "volumes" else min(beyond)
        raise not_granted(f"the service {name}, with {what},")
    if added := Container(cap_add=service.fields.get("cap_add", [])).unusual_capabilities:
        raise not_granted(f"the service {name}, with the capability {added[0]},")
    grants.check_image(service.fields["image"])
    for copy in service.copies:
        if isinstance(copy.source, Path):
            grants.path(copy.source)


def read_granted(source: Path | Text, grants: Grants) -> Project:
    """Return a project that keeps to the grants, provided that its binds are copied and its ports are not forwarded."""
    if isinstance(source, Path):
        source = grants.path(source)
    folder = source.parent if isinstance(source, Path) else next(iter([*grants.readable, *grants.writable]), Path("/"))
    project = _read(source, folder, grants)
    for name, service in project.config["services"].items():
        # A Dockerfile can pull from any host, and its result would replace the user's image of that name.
        if service.pop("build", None) is not None and not service.get("image"):
            raise not_granted(f"building the service {name} (give it an `image` that the user allowed)")
        service.pop("pull_policy", None)
        for mount in (each for each in service.get("volumes", ()) if each["type"] == "bind"):
            grants.path(Path(mount["source"]).absolute())  # one that is written as on Windows is still relative
    for name, planned in plan_stack(project, "copy").services.items():
        _check_service(name, planned, grants)
    return project
