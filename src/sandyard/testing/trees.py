"""Makes a seeded random tree with every attribute that a file can have, and describes a tree for comparison.

It also runs as a script in a sandbox, with only a minimal Python: `make FOLDER SEED [FEATURE...]`, `show FOLDER`.
"""

import errno
import os
import random
import stat
import struct
import sys
import zlib
from collections.abc import Collection

Description = dict[str, dict[str, object]]

_BLOCK = 1 << 16  # no file system's holes are coarser
_NAMES = ["a", "b c", "é", "n\udcff", 'q"\n', "%3D=", "long" * 40]
_IDS = [0, 1, 1001, 65535]


def _acl(rng: random.Random, ids: list[int]) -> bytes:
    nobody = 0xFFFFFFFF
    tags = [(1, nobody), (2, rng.choice(ids)), (4, nobody), (8, rng.choice(ids)), (16, nobody), (32, nobody)]
    entries = (struct.pack("<HHI", tag, 7 if tag == 1 else rng.randrange(8), number) for tag, number in tags)
    return struct.pack("<I", 2) + b"".join(entries)


def _write(path: str, rng: random.Random, *, sparse: bool) -> None:
    with open(path, "wb") as file:
        if not sparse:
            file.write(rng.choice([b"", bytes(_BLOCK), rng.randbytes(rng.randrange(3000))]))
            return
        for block in rng.sample(range(12), rng.randrange(4)):
            file.seek(block * _BLOCK)
            file.write(rng.randbytes(_BLOCK))
        file.truncate(rng.choice([12 * _BLOCK, 11 * _BLOCK + 77, 20 * _BLOCK]))


def _decorate(path: str, rng: random.Random, features: Collection[str]) -> None:
    kind, users = stat.S_IFMT(os.lstat(path).st_mode), "users" in features
    if users:
        os.lchown(path, rng.choice(_IDS), rng.choice(_IDS))
    if kind in (stat.S_IFREG, stat.S_IFDIR):
        xattrs = {"user.plain": b"text", "user.%3D é": b"\xff\0\n1 a=b\n"}
        if "unusual" in features:
            xattrs |= {"user.empty": b"", "user.a=b": b"c"}
        for name in rng.sample(sorted(xattrs), rng.randrange(3)):
            os.setxattr(path, name, xattrs[name])
    if kind != stat.S_IFLNK:
        ids = _IDS if users else [os.getuid()]
        if "acls" in features and rng.random() < 0.4:
            os.setxattr(path, "system.posix_acl_access", _acl(rng, ids))
        if "acls" in features and kind == stat.S_IFDIR and rng.random() < 0.5:
            os.setxattr(path, "system.posix_acl_default", _acl(rng, ids))
        os.chmod(path, rng.randrange(0o10000) | (0 if users else 0o700))
    seconds = rng.choice([0, 1_700_000_000, 5_000_000_000, *([-1_000_000] if "before-1970" in features else [])])
    mtime = seconds * 10**9 + rng.choice([0, 1, 123_456_789, 999_999_999])
    os.utime(path, ns=(mtime, mtime), follow_symlinks=False)


def make(root: str, seed: int, features: Collection[str], count: int = 120) -> None:
    """Make a tree. Features are `users`, `acls`, `whiteouts` (.wh. names), `unusual` xattrs and `before-1970`."""
    rng, folders, others = random.Random(seed), [root], list[str]()
    os.makedirs(root, exist_ok=True)
    for number in range(count):
        name = rng.choice(_NAMES + ([".wh."] if "whiteouts" in features else [])) + str(number)
        path = os.path.join(rng.choice(folders[:12]), name)
        kind = rng.choice(["folder", "file", "file", "sparse", "link", "fifo", "hard link"])
        if kind == "hard link" and others:
            os.link(rng.choice(others), path, follow_symlinks=False)
        elif kind == "folder":
            os.mkdir(path)
            folders.append(path)
        else:
            if kind == "link":
                os.symlink(rng.choice(_NAMES), path)
            elif kind == "fifo":
                os.mkfifo(path)
            else:
                _write(path, rng, sparse=kind == "sparse")
            others.append(path)
    for path in (*others, *reversed(folders)):  # last, so that nothing inherits a default ACL
        _decorate(path, rng, features)


def _holes(path: str, size: int) -> list[int]:
    """Return the numbers of the blocks that hold no data."""
    holes = []
    with open(path, "rb", buffering=0) as file:
        for start in range(0, size, _BLOCK):
            try:
                if file.seek(start, os.SEEK_DATA) < start + _BLOCK:
                    continue
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
            holes.append(start // _BLOCK)
    return holes


def attributes(path: str) -> dict[str, object]:
    status = os.lstat(path)
    names = (name for name in os.listxattr(path, follow_symlinks=False) if not name.startswith("security."))
    xattrs = {name: os.getxattr(path, name, follow_symlinks=False).hex() for name in names}
    return {"mode": stat.filemode(status.st_mode), "owner": [status.st_uid, status.st_gid], "xattrs": xattrs}


def describe(root: str) -> Description:
    paths = [os.path.join(parent, name) for parent, folders, files in os.walk(root) for name in folders + files]
    found, first_names = {}, dict[int, str]()
    for path in (root, *sorted(paths)):
        status, name = os.lstat(path), os.path.relpath(path, root)
        found[name] = about = attributes(path) | {"mtime": status.st_mtime_ns}
        if not stat.S_ISDIR(status.st_mode):
            about["same as"] = first_names.setdefault(status.st_ino, name)
        if stat.S_ISLNK(status.st_mode):
            about["target"] = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                about |= {"contents": [status.st_size, zlib.crc32(file.read())], "holes": _holes(path, status.st_size)}
    return found


def as_downloaded(source: Description) -> Description:
    """Drop the setuid, setgid and sticky bits as a download does, since they would be the downloading user's."""
    plain = str.maketrans("sStT", "x-x-")
    return {name: about | {"mode": str(about["mode"]).translate(plain)} for name, about in source.items()}


def differences(source: Description, copy: Description, ignored: Collection[str] = ()) -> list[str]:
    found = [f"{name!a} is only on one side" for name in sorted(source.keys() ^ copy.keys())]
    return found + [
        f"{name[-40:]!a}: {key} {value} became {copy[name].get(key)}"
        for name in sorted(source.keys() & copy.keys())
        for key, value in source[name].items()
        if key not in ignored and value != copy[name].get(key)
    ]


if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(sys.argv[2], int(sys.argv[3]), sys.argv[4:])
    print(ascii(describe(sys.argv[2]) | {"/": attributes("/")}))
