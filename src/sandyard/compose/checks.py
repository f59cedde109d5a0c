"""Checks that the parts of a project agree with each other."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from sandyard.compose.nodes import Node

_SECOND_SPELLINGS = {
    "cpus": ("resources", "limits", "cpus"),
    "mem_limit": ("resources", "limits", "memory"),
    "mem_reservation": ("resources", "reservations", "memory"),
    "pids_limit": ("resources", "limits", "pids"),
    "scale": ("replicas",),
}


def references(service: Node) -> Iterator[tuple[str, str, Node]]:
    """Yield the section and the name of each resource that a service uses, and the value that names it."""
    for name, node in service.get("networks", {}).items():
        yield "networks", name, node
    for node in service.get("volumes", []):
        if node.get("type") == "volume" and node.get("source"):
            yield "volumes", node.get("source"), node
    for kind, owner in ("configs", service), ("secrets", service), ("secrets", service.value.get("build")):
        for node in owner.get(kind, []) if owner else ():
            yield kind, node.get("source"), node


def _check_alone(service: Node) -> None:
    if not {"image", "build", "provider"} & service.value.keys():
        raise service.error("it has no `image` and no `build`; add one of them")
    if service.get("network_mode") and service.get("networks"):
        raise service.at("network_mode").error("it cannot be used with `networks`; remove one of them")
    if (build := service.at("build")).get("dockerfile") and build.get("dockerfile_inline"):
        raise build.error("it has both `dockerfile` and `dockerfile_inline`; remove one of them")
    if (test := service.at("healthcheck").get("test")) and test[0].value not in ("CMD", "CMD-SHELL", "NONE"):
        raise test[0].error("a list must start with CMD, CMD-SHELL or NONE; put CMD before the program")
    for key, (*parents, last) in _SECOND_SPELLINGS.items():
        if len({service.get(key), service.get("deploy") and service.at("deploy", *parents).get(last)} - {None}) > 1:
            raise service.at(key).error(f"it differs from deploy.{'.'.join([*parents, last])}; remove one of them")
    if service.get("container_name") and service.get("scale", service.at("deploy").get("replicas", 1)) > 1:
        raise service.at("container_name").error("several replicas cannot have one name; remove it")
    targets = {mount.get("target") for mount in service.get("volumes", [])}
    for tmpfs in service.get("tmpfs", []):
        if (target := tmpfs.value.partition(":")[0]) in targets:
            raise tmpfs.error(f"{target[:80]} is mounted twice; remove one of the mounts")
        targets.add(target)


def check_services(project: Node, active: dict[str, Node]) -> None:
    every, containers = project.get("services"), dict[str, str]()
    for name, service in active.items():
        _check_alone(service)
        if (container := service.get("container_name")) and containers.setdefault(container, name) != name:
            raise service.at("container_name").error(f"{containers[container]} has this name too; change one of them")
        for kind, used, node in references(service):
            if used not in project.get(kind, {}):
                raise node.error(f"the {kind[:-1]} {used[:80]!r} is not defined; add it to the top-level `{kind}`")
        for other, node in service.get("depends_on", {}).items():
            if other not in every:
                raise node.error(f"the service {other[:80]!r} is not defined; add it, or correct the name")
            if other not in active and node.get("required"):
                profile = every[other].get("profiles")[0].value
                raise node.error(f"the service {other!r} is not active; turn on its profile {profile[:80]!r}")
    try:
        TopologicalSorter({name: service.get("depends_on", {}) for name, service in active.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        message = f"services depend on each other in a cycle, {' -> '.join(cycle)[:500]}; remove one dependency"
        raise active[cycle[0]].at("depends_on", cycle[1]).error(message) from None


def check_resource(kind: str, resource: Node) -> None:
    if kind == "volumes" and resource.get("external") and (others := resource.value.keys() - {"name", "external"}):
        raise resource.error(f"an external volume exists already, so it cannot have `{min(others)}`; remove that")
    if kind in ("secrets", "configs"):
        given = {"file", "environment", "content"} & resource.value.keys()
        if len(given) > 1 or not (given or resource.get("external")):
            choices = "`file`, `environment` or `content`" if kind == "configs" else "`file` or `environment`"
            raise resource.error(f"it needs exactly one source; give {choices}")
