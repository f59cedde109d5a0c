"""Turns the merged files into the project that runs: its active services, and the resources that they use."""

import os
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sandyard.compose.checks import check_resource, check_services, references
from sandyard.compose.env_files import read_env_files
from sandyard.compose.nodes import Node
from sandyard.compose.schema import RESOURCES
from sandyard.compose.scope import Scope
from sandyard.model.base import suggest


def _add_implied(service: Node) -> None:
    """Add the default network, and a dependency on each service that this one links to or shares something with."""
    if not {"network_mode", "networks", "provider"} & service.value.keys():
        service.value["networks"] = service.holding({"default": None})
    shared = [service.at(key) for key in ("network_mode", "ipc", "pid", "uts") if service.get(key)]
    implied = [(link, link.value.partition(":")[0], True) for link in service.get("links", [])]
    implied += [(mode, mode.value.partition(":")[2], True) for mode in shared if mode.value.startswith("service:")]
    sources = [source for source in service.get("volumes_from", []) if not source.value.startswith("container:")]
    for node, name, restart in implied + [(source, source.value.partition(":")[0], False) for source in sources]:
        dependency = {"condition": "service_started", "required": True} | ({"restart": True} if restart else {})
        service.value.setdefault("depends_on", node.holding({})).value.setdefault(name, node.holding(dependency))


def _add_files(service: Node, scope: Scope) -> None:
    """Put the entries of `env_file` and `label_file` under those that the service states itself."""
    stated = {name: item.value for name, item in service.get("environment", {}).items() if item.value is not None}
    env_files = [
        (Path(file.get("path")), file, file.get("format") == "raw")
        for file in service.get("env_file", [])
        if file.get("required", True) or os.path.exists(file.get("path"))
    ]
    label_files = [(Path(file.value), file, False) for file in service.get("label_file", [])]
    for key, source, files, variables in (
        ("environment", "env_file", env_files, ChainMap(scope.variables, stated)),  # type: ignore[arg-type]
        ("labels", "label_file", label_files, ChainMap()),
    ):
        named_by = service.at(source)
        if entries := read_env_files(files, replace(scope, variables=variables)):
            service.value[key] = service.value.get(key, named_by).holding(entries | service.get(key, {}))
    service.value.pop("env_file", None)


def _active(services: dict[str, Node], profiles: set[str]) -> dict[str, Node]:
    return {
        name: service
        for name, service in services.items()
        if "*" in profiles or not (own := service.get("profiles")) or any(each.value in profiles for each in own)
    }


def _selected(active: dict[str, Node], names: Sequence[str]) -> dict[str, Node]:
    wanted, waiting = set(), list(names)
    while waiting:
        if (name := waiting.pop()) in active and name not in wanted:
            wanted.add(name)
            waiting += active[name].get("depends_on", {})
    return {name: service for name, service in active.items() if name in wanted}


def resolve(project: Node, scope: Scope, profiles: Sequence[str], names: Sequence[str]) -> None:
    """Change a finished project in place. With `names`, keep only those services and what they depend on."""
    every = project.get("services")
    for service in every.values():
        _add_implied(service)
    for name in names:
        if name not in every:
            advice = suggest(name, every) if every else "the project defines none"
            raise project.at("services").error(f"there is no service {name!r}; {advice}")
    services = active = _active(every, {*profiles})
    if names:
        further = {each.value for name in names if name not in active for each in every[name].get("profiles")}
        services = _selected(_active(every, {*profiles, *further}), names)
    networks = project.value.setdefault("networks", project.holding({}))
    networks.value.setdefault("default", networks.holding({"ipam": {}}))
    check_services(project, active | services)
    for service in services.values():
        _add_files(service, scope)
        if names and (dependencies := service.value.pop("depends_on", None)):
            kept = {name: item for name, item in dependencies.value.items() if name in services}
            service.value.update({"depends_on": dependencies.holding(kept)} if kept else {})
    project.value["services"] = project.at("services").holding(services)
    used = {(kind, name) for service in services.values() for kind, name, _ in references(service)}
    for kind in RESOURCES:
        section = project.value.pop(kind, project.holding({}))
        for name, resource in section.value.items():
            check_resource(kind, resource)
            full = name if resource.get("external") else f"{project.get('name')}_{name}"
            resource.value.setdefault("name", resource.holding(full))
        if kept := {name: resource for name, resource in section.value.items() if (kind, name) in used}:
            project.value[kind] = section.holding(kept)
