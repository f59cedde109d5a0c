"""Merges a project's documents into one: overrides, `include` and `extends`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandyard.compose.env_files import with_env_files
from sandyard.compose.nodes import Node
from sandyard.compose.schema import DOCUMENT, REMOTE, RESOURCES, SERVICE
from sandyard.compose.scope import Scope
from sandyard.compose.syntax import filled, parse
from sandyard.documents.values import MAX_DEPTH, Location
from sandyard.model.base import suggest


def _without(node: Node, resets: set[Location], path: Location = ()) -> Node:
    if not resets or not isinstance(node.value, dict):
        return node
    kept = {key: item for key, item in node.value.items() if (*path, key) not in resets}
    return node.holding({key: _without(item, resets, (*path, key)) for key, item in kept.items()})


def _local(name: Node, scope: Scope) -> Path:
    if REMOTE.match(name.value):
        raise name.error("Sandyard fetches no remote Compose file; download it, and give its path")
    return Path(os.path.normpath(scope.absolute(name.value or ".")))


def _documents(path: Path, named_by: Node, scope: Scope) -> list[Node]:
    file = scope.read(path, named_by)
    scope.spend(named_by, "characters", len(file.value))
    return parse(file, scope)


@dataclass
class _Services:
    """The services of one document or file, whose `extends` are resolved on demand."""

    services: dict[str, Node]
    resets: set[Location]
    scope: Scope
    files: dict[Path, "_Services"] = field(default_factory=dict)

    def _of_file(self, name: Node) -> "_Services":
        if (path := _local(name, self.scope)) not in self.files:
            scope, merged, resets = replace(self.scope, folder=path.parent), name.holding({}), set[Location]()
            for document in _documents(path, name, scope):
                read = DOCUMENT.read(filled(document, scope, resets := set()), scope)
                merged = DOCUMENT.merge(_without(merged, resets), read)
            self.files[path] = _Services(merged.get("services", {}), resets, scope, self.files)
        return self.files[path]

    def resolved(self, name: str, chain: tuple[Node, ...] = ()) -> Node:
        service = self.services[name]
        if service.get("extends") is None:
            return service
        extends = service.at("extends")
        if any(extends is earlier for earlier in chain):
            raise extends.error("services extend each other in a cycle; remove one `extends`")
        if len(chain) == MAX_DEPTH:
            raise extends.error(f"services extend each other more than {MAX_DEPTH} deep, which is the limit")
        source = self._of_file(extends.at("file")) if extends.get("file") else self
        if (other := extends.get("service", "")) not in source.services:
            advice = suggest(other[:80], source.services) if source.services else "that file defines none"
            raise extends.error(f"there is no service {other[:80]!r} to extend; {advice}")
        base = source.resolved(other, (*chain, extends))
        self.scope.spend_on(extends, base)
        own = service.holding({key: item for key, item in service.value.items() if key != "extends"})
        self.services[name] = service.holding(SERVICE.merge(_without(base, self.resets, ("services", name)), own).value)
        return self.services[name]


def _included(entry: Node, scope: Scope, chain: tuple[Path, ...]) -> Node:
    paths = [(_local(name, scope), name) for name in entry.get("path")]
    first = paths[0][0]
    if first in chain:
        raise entry.error(f"{first.name} includes itself, directly or through other files; remove one `include`")
    if len(chain) == MAX_DEPTH:
        raise entry.error(f"files include each other more than {MAX_DEPTH} deep, which is the limit")
    folder = Path(entry.get("project_directory", first.parent))
    default = [folder / ".env"] if os.path.isfile(folder / ".env") else []
    env_files = [Path(name.value) for name in entry.get("env_file", [])] or default
    inner = with_env_files(replace(scope, folder=folder), env_files, entry)
    documents = [document for path, name in paths for document in _documents(path, name, inner)]
    whole = merged(documents, inner, (*chain, first)) if documents else entry.holding({})
    return whole.holding({key: item for key, item in whole.value.items() if key in ("services", *RESOURCES)})


def merged(documents: Sequence[Node], scope: Scope, chain: tuple[Path, ...] = ()) -> Node:
    """Return what the documents say together, in long forms and with absolute paths. `chain` has the open includes."""
    whole = documents[0].holding({})
    for document in documents:
        resets: set[Location] = set()
        read = DOCUMENT.read(filled(document, scope, resets), scope)
        includes = read.value.pop("include", None)
        for entry in DOCUMENT.fields["include"].finish(includes).value if includes and includes.value else ():
            read = DOCUMENT.merge(_without(_included(entry, scope, chain), resets), read)
        services = _Services(read.get("services", {}), resets, scope)
        for name in list(services.services):
            services.resolved(name)
        whole = DOCUMENT.merge(_without(whole, resets), read)
    for service in whole.get("services", {}).values():
        if (build := service.get("build")) is not None and not service.at("build").get("context"):
            service.value["build"] = service.at("build").holding(build | {"context": str(scope.folder)})
    return whole
