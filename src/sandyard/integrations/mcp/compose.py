"""Reads a Compose file within the grants. Such a file can name any file of the host, and any of its variables."""

from pathlib import Path

from sandyard.compose.plan import ServicePlan
from sandyard.compose.project import Project, Text
from sandyard.compose.reading import read_project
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


def _check_service(name: str, service: ServicePlan, grants: Grants) -> None:
    if beyond := service.fields.keys() - _MAY_STATE:
        what = "an external volume" if min(beyond) == "volumes" else min(beyond)
        raise not_granted(f"the service {name}, with {what},")
    if added := Container(cap_add=service.fields.get("cap_add", [])).unusual_capabilities:
        raise not_granted(f"the service {name}, with the capability {added[0]},")
    grants.check_image(service.fields["image"])
    for copy in service.copies:
        if isinstance(copy.source, Path):
            grants.path(copy.source.absolute())


def read_granted(source: Path | Text, grants: Grants) -> Project:
    """Return a project that keeps to the grants, provided that its binds are copied and its ports are not forwarded."""
    if isinstance(source, Path):
        source = grants.path(source)
    folder = source.parent if isinstance(source, Path) else next(iter([*grants.readable, *grants.writable]), Path("/"))
    project = read_project([source], folder=folder, name=_NAME, variables={}, check_path=grants.path)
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
