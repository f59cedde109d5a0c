"""Builds the `base` template: the host's programs, a Python whose pip works, and none of the host's data."""

import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandyard.backends.linux import base_python, host_trees
from sandyard.backends.linux.host_trees import HIDDEN, PROGRAM_FOLDERS, Layout
from sandyard.backends.linux.ids import ROOT_OWNERS, IdMode
from sandyard.backends.linux.spec import HostTree, RootFs
from sandyard.backends.linux.system import HERE, System
from sandyard.images.archives import OPAQUE_XATTR

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PATH = f"{base_python.VENV}/bin:{USUAL_PATH}"

# What programs need from /etc. Only what everyone on the host may read is copied.
COPIED = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d services protocols os-release debian_version lsb-release
    ssl/certs ssl/cert.pem ssl/ca-bundle.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf
    pki/tls/openssl.d pki/java pki/ca-trust/extracted ca-certificates/extracted crypto-policies
    mime.types magic fonts terminfo inputrc shells
    locale.alias login.defs adduser.conf deluser.conf python3* perl groff ImageMagick* texmf R/ldpaths R/Renviron
    R/Makeconf java*/security java*/jvm*.cfg java*/logging.properties maven/m2.conf maven/logging
"""

COPIED_FROM_ELSEWHERE = [Path("/var/lib/ca-certificates")]  # where SUSE's /etc/ssl/certs leads

WRITTEN = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/bash\nuser:x:1000:1000:user:/home/user:/bin/bash\n"
    "nobody:x:65534:65534:nobody:/nonexistent:/usr/sbin/nologin\n",
    "etc/group": "root:x:0:\ntty:x:5:\nusers:x:100:\nuser:x:1000:\nnogroup:x:65534:\n",
    "etc/hostname": "sandbox\n",
    "etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost ip6-localhost ip6-loopback\n",
    "etc/resolv.conf": "nameserver 127.0.0.53\n",
    "etc/nsswitch.conf": "passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n",
    "etc/profile": f"export PATH={_PATH}\n",
    "etc/pam.d/other": "auth sufficient pam_rootok.so\nauth required pam_deny.so\naccount required pam_permit.so\n"
    "password required pam_permit.so\nsession required pam_permit.so\n",
    "var/lib/dpkg/status": "",
}
FOLDERS = (
    "dev proc sys run root home mnt srv workspace etc/skel var/log var/cache var/lib/dpkg/info var/lib/dpkg/updates"
)
OPEN_FOLDERS = {"tmp": 0o1777, "var/tmp": 0o1777, "workspace": 0o777}  # every user's commands start in the last
LINKS = {"etc/mtab": "../proc/self/mounts", "var/run": "../run"}
MAX_MIRRORED = 1500


def _copy_public(source: Path, destination: Path) -> None:
    mode = source.lstat().st_mode
    if not mode & stat.S_IROTH:
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISLNK(mode):
        destination.symlink_to(source.readlink())
    elif stat.S_ISREG(mode):
        shutil.copyfile(source, destination)
    elif stat.S_ISDIR(mode) and os.access(source, os.R_OK | os.X_OK):
        destination.mkdir(exist_ok=True)
        for child in source.iterdir():
            _copy_public(child, destination / child.name)


def _mirror_folders(source: Path, destination: Path, depth: int) -> None:
    """Put empty folders above the host's, since an overlay cannot copy up one whose owner the sandbox does not know."""
    queue, count = deque([(source, destination, 0)]), 0
    while queue and count < MAX_MIRRORED:
        folder, upper, level = queue.popleft()
        upper.mkdir(parents=True)
        count += 1
        if level < depth + (folder.name == "man") and os.access(folder, os.R_OK | os.X_OK):
            for child in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if child.is_dir(follow_symlinks=False) and child.stat().st_mode & 0o005 == 0o005:
                    queue.append((Path(child), upper / child.name, level + 1))


def upper_path_of(store: Path, trees: list[HostTree], path: Path) -> Path | None:
    """Return where one of the host's paths lies in the layer above it."""
    tree = [tree for tree in trees if tree.path in path.parents][-1]
    return store / tree.layer / path.relative_to(tree.path) if tree.layer else None


def _hide(path: Path, upper: Path) -> None:
    upper.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_dir():
        upper.touch()
        return
    shutil.rmtree(upper, ignore_errors=True)
    upper.mkdir()
    with suppress(OSError):  # then it is hidden by a mount
        os.setxattr(upper, OPAQUE_XATTR, b"y")


def _everything_in(folder: Path) -> Iterator[Path]:
    yield folder
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in folders + files)


def _build(store: Path, layout: Layout, hidden: dict[Path, bool], guest: Path, owner: int | None) -> None:
    root, trees = store / "root", layout.trees
    for folder in [*FOLDERS.split(), *OPEN_FOLDERS, "home/user", "etc/pam.d"]:
        (root / folder).mkdir(parents=True, exist_ok=True)
    in_etc = [path for pattern in COPIED.split() for path in Path("/etc").glob(pattern)]
    for source in [*in_etc, *filter(Path.exists, COPIED_FROM_ELSEWHERE), *layout.links]:
        _copy_public(source, root / source.relative_to("/"))
    for name, text in WRITTEN.items():
        (root / name).write_text(text)
    for name, target in LINKS.items():
        (root / name).symlink_to(target)
    for path in PROGRAM_FOLDERS:
        if path.is_symlink() and path.parent == Path("/"):
            (root / path.name).symlink_to(path.readlink())
    for tree in trees:
        point = root / tree.path.relative_to("/")
        (point if tree.path.is_dir() else point.parent).mkdir(parents=True, exist_ok=True)
        if tree.layer:
            _mirror_folders(tree.path, store / tree.layer, host_trees.mirrored_depth(tree.path))
        elif not tree.path.is_dir():
            point.touch()
    for path in hidden:
        if upper := upper_path_of(store, trees, path):
            _hide(path, upper)
    base_python.write_environment(root)
    shutil.copyfile(guest, store / "guest")

    for path in _everything_in(store):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path.parent.name == "bin" or path == store / "guest" else 0o644)
        if owner is not None:
            user = 1000 if path == root / "home/user" else 0
            os.lchown(path, owner + user, owner + user)
    for name, mode in OPEN_FOLDERS.items():
        (root / name).chmod(mode)
    if owner is None:  # it cannot be given to its user
        (root / "home/user").chmod(0o777)


def _is_there(path: Path) -> bool:
    return os.path.exists(path) and not os.path.islink(path)


def root_of(
    system: System, store: Path, trees: list[HostTree], hidden: dict[Path, bool], env: dict[str, str]
) -> RootFs:
    """Describe the root. What the layers above the host's folders do not hide is left for mounts to cover."""

    def hides(path: Path) -> bool:
        with suppress(OSError):
            upper = upper_path_of(store, trees, path)
            return upper is not None and (not hidden[path] or system.attribute(upper, OPAQUE_XATTR) == b"y")
        return False

    covered = {path: is_folder for path, is_folder in hidden.items() if not hides(path)}
    return RootFs(store, ["root"], env, host_trees=trees, hidden=covered, uses=[store])


def prepare(folder: Path, guest: Path, mode: IdMode) -> RootFs:
    """Build the template unless it exists."""
    layout, owner = host_trees.layout_of(privileged=mode == IdMode.PRIVATE), ROOT_OWNERS.get(mode)
    hidden = {path: path.is_dir() for path in HIDDEN if layout.shows(path) and _is_there(path)}
    for path in base_python.needed_paths():
        is_shared = any(map(path.is_relative_to, host_trees.shared_folders()))
        if not is_shared or any(map(path.is_relative_to, filter(_is_there, HIDDEN))):
            layout.trees.append(HostTree(path, as_owner=not path.stat().st_mode & stat.S_IROTH))

    sources = [guest, Path(__file__), Path(base_python.__file__), *map(Path, ("/etc/ld.so.cache", "/etc/alternatives"))]
    stamps = [path.stat().st_mtime_ns for path in [*sources, Path("/etc/ssl/certs")] if path.exists()]
    # It is not synced to disk, so one from before a restart cannot be trusted.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    identity = repr((boot, stamps, layout, hidden, owner, sys.version, base_python.interpreter()))
    store = folder / f"base-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if not store.exists():
        partial = Path(tempfile.mkdtemp(prefix="partial-", dir=folder))
        try:
            _build(partial, layout, hidden, guest, owner)
            partial.rename(store)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
    return root_of(HERE, store, layout.trees, hidden, {"PATH": _PATH, "LANG": "C.UTF-8"})
