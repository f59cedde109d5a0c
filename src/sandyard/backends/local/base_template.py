"""The `base` template: the host's programs, a Python whose pip works, and none of the host's data."""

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

from sandyard.backends.local import base_python
from sandyard.backends.local.mountinfo import mounts
from sandyard.backends.local.rootfs import HostTree, RootFs
from sandyard.backends.local.system import HERE, System
from sandyard.images.archives import OPAQUE_XATTR

USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PATH = f"{base_python.VENV}/bin:{USUAL_PATH}"
PROGRAM_FOLDERS = [Path(path) for path in ("/usr", "/usr/local", "/bin", "/sbin", "/lib", "/lib32", "/lib64")]
_LOCAL = Path("/usr/local")

# Where configuration and data live among the programs.
HIDDEN = """
    /usr/etc /usr/home /usr/src /usr/tmp /usr/var /usr/pip.conf /usr/lib/node_modules/npm/npmrc
    /usr/local/etc /usr/local/src /usr/local/var /usr/local/pip.conf /usr/local/lib/node_modules/npm/npmrc
"""

# What programs need from /etc. Only what everyone on the host may read is copied.
COPIED = """
    alternatives ld.so.cache ld.so.conf ld.so.conf.d services protocols os-release debian_version lsb-release
    ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs/ca-bundle.crt pki/tls/cert.pem pki/tls/openssl.cnf
    pki/ca-trust/extracted ca-certificates/extracted crypto-policies mime.types magic fonts terminfo inputrc shells
    locale.alias login.defs adduser.conf deluser.conf python3* perl groff ImageMagick* texmf R/ldpaths R/Renviron
    R/Makeconf java*/security java*/jvm*.cfg java*/logging.properties maven/m2.conf maven/logging
"""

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
LINKS = {"etc/mtab": "../proc/self/mounts", "var/run": "../run"}
MOST_MIRRORED = 1500


def mirrored_depth(tree: HostTree) -> int:
    return 4 if tree.path == _LOCAL else 2


def shared_folders(system: System = HERE) -> list[Path]:
    return [path for path in PROGRAM_FOLDERS if system.is_folder(path)]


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
    """An overlay cannot copy up a folder whose owner the sandbox does not know, so it gets empty twins above them."""
    queue, count = deque([(source, destination, 0)]), 0
    while queue and count < MOST_MIRRORED:
        folder, twin, level = queue.popleft()
        twin.mkdir(parents=True)
        count += 1
        if level < depth + (folder.name == "man") and os.access(folder, os.R_OK | os.X_OK):
            for child in sorted(os.scandir(folder), key=lambda entry: entry.name):
                if child.is_dir(follow_symlinks=False) and child.stat().st_mode & 0o005 == 0o005:
                    queue.append((Path(child), twin / child.name, level + 1))


def twin_of(store: Path, trees: list[HostTree], path: Path) -> Path | None:
    """The place of one of the host's paths in the layer above it."""
    tree = [tree for tree in trees if tree.path in path.parents][-1]
    return store / tree.layer / path.relative_to(tree.path) if tree.layer else None


def _hide(path: Path, twin: Path) -> None:
    twin.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_dir():
        twin.touch()
        return
    shutil.rmtree(twin, ignore_errors=True)
    twin.mkdir()
    with suppress(OSError):  # then it is hidden by a mount
        os.setxattr(twin, OPAQUE_XATTR, b"y")


def _hides(twin: Path | None) -> bool:
    with suppress(OSError):
        return twin is not None and (twin.is_file() or os.getxattr(twin, OPAQUE_XATTR) == b"y")
    return False


def _everything_in(folder: Path) -> Iterator[Path]:
    yield folder
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in folders + files)


def _build(store: Path, trees: list[HostTree], hidden: list[Path], guest: Path, owner: int | None) -> None:
    root = store / "root"
    for folder in [*FOLDERS.split(), "tmp", "var/tmp", "home/user", "etc/pam.d"]:
        (root / folder).mkdir(parents=True, exist_ok=True)
    for source in (path for pattern in COPIED.split() for path in Path("/etc").glob(pattern)):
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
            _mirror_folders(tree.path, store / tree.layer, mirrored_depth(tree))
        elif not tree.path.is_dir():
            point.touch()
    for path in hidden:
        if twin := twin_of(store, trees, path):
            _hide(path, twin)
    base_python.write_environment(root)
    shutil.copyfile(guest, store / "guest")

    for path in _everything_in(store):
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path.parent.name == "bin" or path == store / "guest" else 0o644)
        if owner is not None:
            user = 1000 if path == root / "home/user" else 0
            os.lchown(path, owner + user, owner + user)
    for name in ("tmp", "var/tmp"):
        (root / name).chmod(0o1777)
    (root / "workspace").chmod(0o777)  # every user's commands start there
    if owner is None:  # it cannot be given to its user
        (root / "home/user").chmod(0o777)


def host_trees(privileged: bool, system: System = HERE) -> list[HostTree]:
    points = [mount.point for mount in mounts(system)]
    trees = []
    for path in shared_folders(system):
        # Without privileges, a folder with mounts below it can be had only whole, and an overlay cannot use that.
        whole = not privileged and any(path in point.parents for point in points)
        # /usr/local holds what the host's owner put there, so its permissions stand.
        layer = None if whole else "over" + str(path).replace("/", "-")
        trees.append(HostTree(path, layer, as_owner=path != _LOCAL and not whole))
    return trees


def prepare(folder: Path, guest: Path, owner: int | None, *, privileged: bool) -> RootFs:
    """Builds the template unless it is there. `owner` is the first ID of its files, if they are to be given away."""
    trees = host_trees(privileged)
    hidden = [Path(path) for path in HIDDEN.split() if os.path.exists(path) and not os.path.islink(path)]
    for path in base_python.needed_paths():
        if not any(map(path.is_relative_to, shared_folders())) or any(map(path.is_relative_to, hidden)):
            trees.append(HostTree(path, as_owner=not path.stat().st_mode & stat.S_IROTH))

    sources = [guest, Path(__file__), Path(base_python.__file__), *map(Path, ("/etc/ld.so.cache", "/etc/alternatives"))]
    stamps = [path.stat().st_mtime_ns for path in [*sources, Path("/etc/ssl/certs")] if path.exists()]
    # It is not synced to disk, so one from before a restart cannot be trusted.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    identity = repr((boot, stamps, trees, hidden, owner, sys.version, base_python.interpreter()))
    store = folder / f"base-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if not store.exists():
        partial = Path(tempfile.mkdtemp(prefix="partial-", dir=folder))
        try:
            _build(partial, trees, hidden, guest, owner)
            partial.rename(store)
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
    hidden = [path for path in hidden if not _hides(twin_of(store, trees, path))]
    files, env = [path for path in hidden if not path.is_dir()], {"PATH": _PATH, "LANG": "C.UTF-8"}
    return RootFs(store, ["root"], env, host_trees=trees, hidden=hidden, hidden_files=files, uses=[store])
