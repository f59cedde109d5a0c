"""Builds every machine's first file system: Sandyard's three programs, and the kernel modules that they need."""

import re
import stat
from collections.abc import Iterator
from pathlib import Path

from sandyard.binaries import binary
from sandyard.images.archives import decompressed

PROGRAMS = {"init": binary("init"), "launcher": binary("launcher"), "guest": binary("guest")}

# The machine has no modprobe, so this includes what the kernel would ask for by itself.
_WANTED = ("virtio_mmio", "virtio_blk", "virtio_console", "crc32c_generic", "ext4", "overlay")
_FOR_THE_GATEWAY = ("nft_chain_nat", "nft_redir")
_CONSOLE = 5, 1


def _modules(folder: Path) -> list[bytes]:
    """Return the modules in loading order. One that is missing may be built in, and the trial will tell."""
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in folder.glob("kernel/**/*.ko*")}
    ordered = []

    def add(name: str) -> None:
        if path := files.pop(name.replace("-", "_"), None):
            with decompressed(path) as file:
                module = file.read()
            depends = re.search(rb"\0depends=([\w,-]*)\0", module)
            for other in depends[1].decode().split(",") if depends else []:
                add(other)
            ordered.append(module)

    for name in (*_WANTED, *_FOR_THE_GATEWAY):
        add(name)
    return ordered


def _entry(name: str, mode: int, data: bytes = b"", device: tuple[int, int] = (0, 0)) -> bytes:
    """Encode a file in cpio's format `newc`."""
    fields = 0, mode, 0, 0, 1, 0, len(data), 0, 0, *device, len(name) + 1, 0
    header = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return header + bytes(-len(header) % 4) + data + bytes(-len(data) % 4)


def archive(modules: Path) -> Iterator[bytes]:
    for name in ("dev", "modules"):
        yield _entry(name, stat.S_IFDIR | 0o755)
    yield _entry("dev/console", stat.S_IFCHR | 0o600, device=_CONSOLE)
    for name, path in PROGRAMS.items():
        yield _entry(name, stat.S_IFREG | 0o755, path.read_bytes())
    for number, module in enumerate(_modules(modules)):
        yield _entry(f"modules/{number}", stat.S_IFREG | 0o600, module)
    yield _entry("TRAILER!!!", 0)
