"""Builds the `base` template on the remote machine, with its programs and none of its data, as on `local`."""

import hashlib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sandyard.backends.linux import base_template as template
from sandyard.backends.linux.host_trees import HIDDEN, PROGRAM_FOLDERS, layout_of, mirrored_depth
from sandyard.backends.linux.ids import ROOT_OWNERS, IdMode
from sandyard.backends.linux.spec import Facts, HostTree, RootFs
from sandyard.backends.ssh import trees
from sandyard.backends.ssh.launcher import Item
from sandyard.backends.ssh.session import Session
from sandyard.backends.ssh.system import RemoteSystem
from sandyard.backends.ssh.trees import Changes, Tree
from sandyard.concurrency import in_thread
from sandyard.images.archives import OPAQUE_XATTR

_STAMPS = "/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl/certs"
_WRITTEN = template.WRITTEN | {"etc/profile": f"export PATH={template.USUAL_PATH}\n"}
_MAX_COPIED_DEPTH = 16

# A sandbox's changes to the machine's Python are its own, so there is nothing for pip to protect.
_ENV = {"PATH": template.USUAL_PATH, "LANG": "C.UTF-8", "PIP_BREAK_SYSTEM_PACKAGES": "1"}


@dataclass(frozen=True)
class _Outline:
    store: Path
    trees: list[HostTree]
    links: list[Path]
    hidden: dict[Path, bool]  # whether each is a folder
    owner: int | None


def _outline(system: RemoteSystem, folder: Path, mode: IdMode) -> _Outline:
    system.expect([*PROGRAM_FOLDERS, *HIDDEN, *_STAMPS], contents=False)
    layout = layout_of(system, privileged=mode == IdMode.PRIVATE)
    found = {path: system.item(path) for path in HIDDEN if layout.shows(path)}
    hidden = {path: item.is_folder for path, item in found.items() if item and not item.is_link}
    owner = ROOT_OWNERS.get(mode)
    stamps = [item and item.modified for item in map(system.item, _STAMPS)]
    recipe = [Path(module).read_bytes() for module in (__file__, template.__file__)]
    identity = hashlib.sha256(repr((stamps, layout, hidden, owner, recipe)).encode()).hexdigest()
    return _Outline(folder / f"base-{identity[:16]}", layout.trees, layout.links, hidden, owner)


def _copied(system: RemoteSystem, links: list[Path]) -> dict[str, Item]:
    etc, whole = system.item("/etc", contents=True), []
    for pattern in template.COPIED.split():
        first, *rest = pattern.split("/")
        whole += [Path("/etc", name, *rest) for name in (etc.names if etc else []) if fnmatchcase(name, first)]
    steps = [("survey", path, _MAX_COPIED_DEPTH, "files") for path in (*whole, *template.COPIED_FROM_ELSEWHERE, *links)]
    for path in PROGRAM_FOLDERS:
        if path.parent == Path("/") and (item := system.item(path)) and item.is_link:
            steps.append(("survey", path, 0, "files"))
    return system.ask(*steps)


def _mirrored(system: RemoteSystem, tree: HostTree) -> list[Path]:
    manuals = tree.path / ("man" if tree.path.name == "share" else "share/man")
    surveyed = system.ask(("survey", tree.path, mirrored_depth(tree.path)), ("survey", manuals, 1))
    found = sorted(map(Path, surveyed), key=lambda path: (len(path.parts), path))
    return [path.relative_to(tree.path) for path in found[: template.MAX_MIRRORED]]


def _changes(system: RemoteSystem, outline: _Outline) -> Changes:
    tree = Tree(outline.owner)
    for name in [*template.FOLDERS.split(), *template.OPEN_FOLDERS]:
        yield tree.change("d", f"/root/{name}", mode=template.OPEN_FOLDERS.get(name, 0o755))
    yield tree.change("d", "/root/home/user", mode=0o777 if outline.owner is None else 0o755, owner=(1000, 1000))
    for path, item in _copied(system, outline.links).items():
        if item.is_link or item.is_folder:
            yield tree.change("l" if item.is_link else "d", f"/root{path}", target=item.text)
        else:
            yield tree.file(f"/root{path}", item.data)
    yield from (tree.file(f"/root/{name}", text.encode()) for name, text in _WRITTEN.items())
    yield from (tree.change("l", f"/root/{name}", target=target) for name, target in template.LINKS.items())
    for shared in outline.trees:
        yield tree.change("d", f"/root{shared.path if system.is_folder(shared.path) else shared.path.parent}")
        for folder in [Path(), *_mirrored(system, shared)] if shared.layer else []:
            yield tree.change("d", str(Path("/", str(shared.layer), folder)))
    for hidden, is_folder in outline.hidden.items():
        if upper := template.upper_path_of(Path("/"), outline.trees, hidden):
            yield tree.change("r", str(upper))
            yield tree.change("d", str(upper)) if is_folder else tree.file(str(upper), b"")
            if is_folder:
                yield tree.attribute(str(upper), OPAQUE_XATTR, b"y")


async def prepare(session: Session, system: RemoteSystem, facts: Facts, mode: IdMode) -> RootFs:
    """Build the template unless it exists."""
    outline = await in_thread(lambda: _outline(system, session.folder / "templates", mode))
    if not await in_thread(lambda: system.exists(outline.store)):
        await trees.make(session.link, mode, facts, outline.store, _changes(system, outline))
        system.forget_below(outline.store)
    return await in_thread(lambda: template.root_of(system, outline.store, outline.trees, outline.hidden, _ENV))
