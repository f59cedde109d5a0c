"""The `base` template on the remote machine: its programs, and none of its data. What that means is as on `local`."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from sandyard.backends.local import base_template as local
from sandyard.backends.local.facts import Facts
from sandyard.backends.local.ids import SHARED_BASE, IdMode
from sandyard.backends.local.plan import Plan
from sandyard.backends.local.rootfs import HostTree, RootFs
from sandyard.backends.ssh import trees
from sandyard.backends.ssh.launcher import Item
from sandyard.backends.ssh.session import Session
from sandyard.backends.ssh.system import RemoteSystem
from sandyard.backends.ssh.trees import Changes, Tree
from sandyard.concurrency import in_thread
from sandyard.images.archives import OPAQUE_XATTR

_STAMPS = "/etc/ld.so.cache", "/etc/alternatives", "/etc/ssl/certs"
_WRITTEN = local.WRITTEN | {"etc/profile": f"export PATH={local.USUAL_PATH}\n"}
_MODES = {"tmp": 0o1777, "var/tmp": 0o1777, "workspace": 0o777}
_MOST_COPIED_DEPTH = 16

# A sandbox's changes to the machine's Python are its own, so there is nothing for pip to protect.
_ENV = {"PATH": local.USUAL_PATH, "LANG": "C.UTF-8", "PIP_BREAK_SYSTEM_PACKAGES": "1"}


@dataclass(frozen=True)
class _Outline:
    store: Path
    trees: list[HostTree]
    hidden: dict[Path, bool]  # whether each is a folder
    owner: int | None


def _outline(system: RemoteSystem, folder: Path, mode: IdMode) -> _Outline:
    system.expect([*local.PROGRAM_FOLDERS, *local.HIDDEN.split(), *_STAMPS], contents=False)
    host_trees = local.host_trees(mode == IdMode.PRIVATE, system)
    found = {Path(path): system.item(path) for path in local.HIDDEN.split()}
    hidden = {path: item.is_folder for path, item in found.items() if item and not item.is_link}
    hidden = {path: hidden[path] for path in hidden if any(tree.path in path.parents for tree in host_trees)}
    owner = {IdMode.PRIVATE: 0, IdMode.SHARED: SHARED_BASE}.get(mode)
    stamps = [item and item.modified for item in map(system.item, _STAMPS)]
    recipe = [Path(module).read_bytes() for module in (__file__, local.__file__)]
    identity = hashlib.sha256(repr((stamps, host_trees, hidden, owner, recipe)).encode()).hexdigest()
    return _Outline(folder / f"base-{identity[:16]}", host_trees, hidden, owner)


def _copied(system: RemoteSystem) -> dict[str, Item]:
    plan, etc = Plan(), system.item("/etc", contents=True)
    for pattern in local.COPIED.split():
        first, *rest = pattern.split("/")
        for name in [name for name in etc.names if fnmatchcase(name, first)] if etc else []:
            plan.first("survey", Path("/etc", name, *rest), _MOST_COPIED_DEPTH, "files")
    for path in local.PROGRAM_FOLDERS:
        if path.parent == Path("/") and (item := system.item(path)) and item.is_link:
            plan.first("survey", path, 0, "files")
    return system.run(plan)


def _mirrored(system: RemoteSystem, tree: HostTree) -> list[Path]:
    plan = Plan()
    plan.first("survey", tree.path, local.mirrored_depth(tree))
    plan.first("survey", tree.path / "share/man", 1)
    found = sorted(map(Path, system.run(plan)), key=lambda path: (len(path.parts), path))
    return [path.relative_to(tree.path) for path in found[: local.MOST_MIRRORED]]


def _changes(system: RemoteSystem, outline: _Outline) -> Changes:
    tree = Tree(outline.owner)
    for name in [*local.FOLDERS.split(), *_MODES]:
        yield tree.change("d", f"/root/{name}", mode=_MODES.get(name, 0o755))
    yield tree.change("d", "/root/home/user", mode=0o777 if outline.owner is None else 0o755, owner=(1000, 1000))
    for path, item in _copied(system).items():
        if item.is_link or item.is_folder:
            yield tree.change("l" if item.is_link else "d", f"/root{path}", target=item.text)
        else:
            yield tree.file(f"/root{path}", item.data)
    yield from (tree.file(f"/root/{name}", text.encode()) for name, text in _WRITTEN.items())
    yield from (tree.change("l", f"/root/{name}", target=target) for name, target in local.LINKS.items())
    for shared in outline.trees:
        yield tree.change("d", f"/root{shared.path}")
        for folder in [Path(), *_mirrored(system, shared)] if shared.layer else []:
            yield tree.change("d", str(Path("/", str(shared.layer), folder)))
    for hidden, is_folder in outline.hidden.items():
        if twin := local.twin_of(Path("/"), outline.trees, hidden):
            yield tree.change("r", str(twin))
            yield tree.change("d", str(twin)) if is_folder else tree.file(str(twin), b"")
            if is_folder:
                yield tree.attribute(str(twin), OPAQUE_XATTR, b"y")


def _root_of(system: RemoteSystem, outline: _Outline) -> RootFs:
    """What the layers above the machine's folders do not hide is left for mounts to cover."""

    def hides(path: Path) -> bool:
        with suppress(OSError):
            twin = local.twin_of(outline.store, outline.trees, path)
            return twin is not None and (not outline.hidden[path] or system.attribute(twin, OPAQUE_XATTR) == b"y")
        return False

    hidden = [path for path in outline.hidden if not hides(path)]
    root = RootFs(outline.store, ["root"], _ENV, host_trees=outline.trees, uses=[outline.store])
    return replace(root, hidden=hidden, hidden_files=[path for path in hidden if not outline.hidden[path]])


async def prepare(session: Session, system: RemoteSystem, facts: Facts, mode: IdMode) -> RootFs:
    """Builds the template unless it is there."""
    outline = await in_thread(lambda: _outline(system, session.folder / "templates", mode))
    if not await in_thread(lambda: system.exists(outline.store)):
        await trees.make(session.link, mode, facts, outline.store, _changes(system, outline))
        system.forget_below(outline.store)
    return await in_thread(lambda: _root_of(system, outline))
