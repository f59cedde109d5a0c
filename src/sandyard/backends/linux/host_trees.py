"""Chooses which of the host's folders the `base` template shows, and how each gets a writable layer."""

import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.backends.linux.spec import HostTree
from sandyard.backends.linux.system import HERE, System

PROGRAM_FOLDERS = [Path(path) for path in ("/usr", "/usr/local", "/bin", "/sbin", "/lib", "/lib32", "/lib64")]
_LOCAL = Path("/usr/local")

# Where configuration and data live among the programs.
HIDDEN = [
    *(Path("/usr", name) for name in ("etc", "home", "src", "tmp", "var", "pip.conf")),
    *(_LOCAL / name for name in ("etc", "src", "var", "pip.conf")),
    *(prefix / "lib/node_modules/npm/npmrc" for prefix in (Path("/usr"), _LOCAL)),
]

_MAX_TREES = 300  # each costs a mount at every start
_PUBLIC = stat.S_IROTH | stat.S_IXOTH


@dataclass
class Layout:
    trees: list[HostTree] = field(default_factory=list)
    links: list[Path] = field(default_factory=list)  # those in folders that are shown entry by entry

    def shows(self, path: Path) -> bool:
        return any(tree.path in path.parents for tree in self.trees)


def shared_folders(system: System = HERE) -> list[Path]:
    return [path for path in PROGRAM_FOLDERS if system.is_folder(path)]


def mirrored_depth(folder: Path) -> int:
    """Return how many levels below `folder` a sandbox can add files, where it does not own the host's folders."""
    top = _LOCAL if folder.is_relative_to(_LOCAL) else Path(*folder.parts[:2])
    return (4 if top == _LOCAL else 2) - len(folder.relative_to(top).parts)


def _layered(path: Path) -> HostTree:
    """Give a folder a writable layer. /usr/local holds what the host's owner put there, so its permissions stand."""
    return HostTree(path, "over" + str(path).replace("/", "-"), as_owner=path in PROGRAM_FOLDERS and path != _LOCAL)


def _add_around_mounts(layout: Layout, folder: Path, points: set[Path], system: System) -> None:
    """Add a folder. Without privileges, one with mounts below it cannot lie under an overlay, so each of its entries is
    added by itself. WSL2 has such mounts in /usr/lib, and so has a container with a GPU."""
    if not any(folder in point.parents for point in points):
        layout.trees.append(_layered(folder))
        return
    entries = system.entries(folder) if mirrored_depth(folder) > 0 else {}
    if not entries or len(layout.trees) + len(entries) > _MAX_TREES:
        layout.trees.append(HostTree(folder))
        return
    for path, mode in sorted(entries.items()):
        if stat.S_ISLNK(mode):
            layout.links.append(path)
        elif path in HIDDEN or path in PROGRAM_FOLDERS:
            continue
        elif stat.S_ISDIR(mode) and mode & _PUBLIC == _PUBLIC and path not in points and _is_plain(path.name):
            _add_around_mounts(layout, path, points, system)
        elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
            layout.trees.append(HostTree(path))


def _is_plain(name: str) -> bool:
    """Return whether a name can stand in an overlay's options."""
    return bool(re.fullmatch(r"[A-Za-z0-9_.+-]{1,60}", name))


def layout_of(system: System = HERE, *, privileged: bool) -> Layout:
    layout, points = Layout(), set() if privileged else {mount.point for mount in system.mounts()}
    for folder in shared_folders(system):
        _add_around_mounts(layout, folder, points, system)
    return layout


def rearranged(before: dict[str, str], now: list[HostTree]) -> Path | None:
    """Return a folder that had a writable layer at a sandbox's last boot, and that the host now shows another way."""
    layered = {tree.path for tree in now if tree.layer} | {Path("/")}
    for path in sorted(set(map(Path, before.values())) - layered):
        if any(path.is_relative_to(tree.path) or tree.path.is_relative_to(path) for tree in now):
            return path
    return None
