"""Keeps a sandbox's disk as a sparse file with ext4 in it. Only root can mount one."""

import errno
import fcntl
import os
import shutil
import struct
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal, get_args

from sandyard.backends.linux.kernel import syscall
from sandyard.model.units import MIB

# Resizing a mounted one takes CAP_SYS_RESOURCE. Without that, one is made ROOM times as large, and the rest held back.
Kind = Literal["resizable", "roomy", "fixed"]  # best first
ROOM = 16

_BLOCK, _USUAL_RESERVE = 4096, 4096
_GET_FREE, _CONFIGURE, _GET_STATUS, _SET_CAPACITY, _RESIZE = 0x4C82, 0x4C0A, 0x4C05, 0x4C07, 0x40086610
_AUTOCLEAR, _DIRECT_IO = 4, 16
_FSOPEN, _FSCONFIG, _FSMOUNT = 430, 431, 432


def mkfs() -> str | None:
    return shutil.which("mkfs.ext4", path="/usr/sbin:/sbin:/run/current-system/sw/bin")


def make(file: Path, size: int, owner: int, room: int = 1) -> None:
    if not (program := mkfs()):
        raise OSError(errno.ENOENT, "mkfs.ext4 is not installed")
    with file.open("xb") as created:
        created.truncate(room * (size - size % _BLOCK))
    options = f"root_owner={owner}:{owner},lazy_itable_init=1,lazy_journal_init=1,nodiscard"
    journal = min(max(size // MIB // 64, 4), 64)
    inode_ratio = 8192 if room == 1 else 16384
    command = [program, "-qF", "-m0", f"-b{_BLOCK}", f"-i{inode_ratio}", f"-Jsize={journal}", "-E", options, str(file)]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise OSError(errno.EIO, f"mkfs.ext4 failed ({done.stderr.strip()[-200:]})")


def _find(file: Path, closers: ExitStack) -> tuple[str, int] | None:
    status = file.stat()
    for note in Path("/sys/block").glob("loop*/loop"):
        with suppress(OSError), ExitStack() as mine:
            device = mine.enter_context(open(path := f"/dev/{note.parent.name}", "r+b", buffering=0))
            if struct.unpack_from("QQ", fcntl.ioctl(device, _GET_STATUS, bytes(232))) == (status.st_dev, status.st_ino):
                closers.push(mine.pop_all())
                return path, device.fileno()
    return None


def _attach(file: Path, closers: ExitStack) -> tuple[str, int]:
    with open("/dev/loop-control", "rb") as control, file.open("r+b") as backing:
        settings = struct.pack("II52xI240x", backing.fileno(), _BLOCK, _AUTOCLEAR | _DIRECT_IO)
        while True:
            path = f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}"
            device = closers.enter_context(open(path, "r+b", buffering=0))  # noqa: SIM115
            try:
                fcntl.ioctl(device, _CONFIGURE, settings)
            except OSError as error:
                if error.errno != errno.EBUSY:  # another took it first
                    raise
            else:
                return path, device.fileno()


@contextmanager
def attached(file: Path) -> Iterator[tuple[str, int]]:
    """Yield the file's one loop device, and a descriptor of it. The kernel frees it once neither open nor mounted."""
    with ExitStack() as closers:
        yield _find(file, closers) or _attach(file, closers)


@contextmanager
def opened(file: Path) -> Iterator[int]:
    """Yield a descriptor of the disk's top folder, through a mount that is in no namespace."""
    with attached(file) as (device, _), ExitStack() as closers:
        closers.callback(os.close, context := syscall(_FSOPEN, b"ext4", 1))
        syscall(_FSCONFIG, context, 1, b"source", device.encode(), 0)
        for flag in (b"discard", b"noinit_itable"):  # so that it takes no more of the host's disk than it holds
            syscall(_FSCONFIG, context, 0, flag, None, 0)
        syscall(_FSCONFIG, context, 6, None, None, 0)
        closers.callback(os.close, mount := syscall(_FSMOUNT, context, 1, 0))
        closers.callback(os.close, top := os.open(".", os.O_RDONLY, dir_fd=mount))
        yield top


@contextmanager
def limited(file: Path, size: int) -> Iterator[tuple[str, int]]:
    """Yield the device and its capacity. Any room beyond `size` is reserved for as long as it stays mounted."""
    with attached(file) as (device, _), opened(file) as top:
        reserve = Path("/sys/fs/ext4", os.path.basename(device), "reserved_clusters")
        if file.stat().st_size > size or (reserve.exists() and int(reserve.read_text()) > _USUAL_RESERVE):
            reserve.write_text(str(max(os.fstatvfs(top).f_blocks - size // _BLOCK, 0)))
        space = os.fstatvfs(top)
        yield device, (space.f_blocks - space.f_bfree + space.f_bavail) * _BLOCK


def grow(file: Path, size: int, *, can_resize: bool = True) -> int:
    """Grow the disk, and return its new capacity."""
    if (whole := size - size % _BLOCK) >= file.stat().st_size and can_resize:
        with attached(file) as (_, device), opened(file) as top:
            os.truncate(file, whole)
            fcntl.ioctl(device, _SET_CAPACITY)
            fcntl.ioctl(top, _RESIZE, struct.pack("Q", whole // _BLOCK))
    with limited(file, size) as (_, capacity):
        return capacity


def _try(kind: Kind, file: Path) -> None:
    if kind == "roomy":
        make(file, 32 * MIB, 0)
        with limited(file, 16 * MIB):
            return
    make(file, 16 * MIB, 0)
    with opened(file):
        if kind == "resizable":
            grow(file, 20 * MIB)


def probe(file: Path) -> Kind | None:
    """Return the best kind of disk that works here."""
    kinds: tuple[Kind, ...] = get_args(Kind)
    for kind in kinds:
        try:
            file.unlink(missing_ok=True)
            with suppress(OSError):
                _try(kind, file)
                return kind
        finally:
            file.unlink(missing_ok=True)
    return None
