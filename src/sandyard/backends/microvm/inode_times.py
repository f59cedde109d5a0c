"""Writes exact times into a new ext4 disk. A program: `python -m sandyard.backends.microvm.inode_times TREE DISK`.

`mkfs.ext4 -d` copies only 32 bits of whole seconds, and debugfs cannot be given every file name. So this walks the
disk's folders beside the tree that they were copied from. It knows only the layout that `MKFS_OPTIONS` gives.
"""

import os
import stat
import struct
import sys
from collections.abc import Iterator

_BLOCK, _INODE, _ROOT = 4096, 256, 2
MKFS_OPTIONS = (
    f"-b{_BLOCK}",
    f"-I{_INODE}",
    "-Onone,extent,filetype,sparse_super,large_file,huge_file,dir_nlink,extra_isize,ext_attr,flex_bg,uninit_bg",
)

_INODES_PER_GROUP_AT = 1024 + 0x28
_DESCRIPTOR, _INODE_TABLE_AT = 32, 0x08
_MTIME_AT, _EXTENTS_AT, _MTIME_EXTRA_AT = 0x10, 0x28, 0x88
_EXTENT_HEADER, _EXTENT, _EXTENT_INDEX = struct.Struct("<HHHHI"), struct.Struct("<IHHI"), struct.Struct("<IIHH")
_FOLDER_ENTRY = struct.Struct("<IHBB")


class _Disk:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._inodes_per_group = self._number_at(_INODES_PER_GROUP_AT)

    def _number_at(self, offset: int) -> int:
        return int.from_bytes(os.pread(self._descriptor, 4, offset), "little")

    def _block(self, number: int) -> bytes:
        return os.pread(self._descriptor, _BLOCK, number * _BLOCK)

    def _offset_of(self, inode: int) -> int:
        group, index = divmod(inode - 1, self._inodes_per_group)
        return self._number_at(_BLOCK + group * _DESCRIPTOR + _INODE_TABLE_AT) * _BLOCK + index * _INODE

    def _blocks(self, node: bytes) -> Iterator[bytes]:
        """Yield the blocks below a node of an extent tree."""
        _, count, _, depth, _ = _EXTENT_HEADER.unpack_from(node)
        for offset in range(_EXTENT_HEADER.size, _EXTENT_HEADER.size + count * _EXTENT.size, _EXTENT.size):
            if depth:
                _, low, high, _ = _EXTENT_INDEX.unpack_from(node, offset)
                yield from self._blocks(self._block(high << 32 | low))
            else:
                _, length, high, low = _EXTENT.unpack_from(node, offset)
                yield from (self._block((high << 32 | low) + index) for index in range(length))

    def _children(self, folder: int) -> Iterator[tuple[bytes, int]]:
        for block in self._blocks(os.pread(self._descriptor, 60, self._offset_of(folder) + _EXTENTS_AT)):
            offset = 0
            while offset < _BLOCK:
                inode, length, name_size, _ = _FOLDER_ENTRY.unpack_from(block, offset)
                name = block[offset + _FOLDER_ENTRY.size :][:name_size]
                if inode and name not in (b".", b"..") and (folder, name) != (_ROOT, b"lost+found"):
                    yield name, inode
                offset += length

    def _set_time(self, inode: int, mtime_ns: int) -> None:
        """Write a time. The seconds' low 32 bits are signed; two more and the nanoseconds are in an extra field."""
        seconds, nanoseconds = divmod(mtime_ns, 10**9)
        epoch, offset = (seconds + (1 << 31)) >> 32 & 3, self._offset_of(inode)
        os.pwrite(self._descriptor, struct.pack("<I", seconds & 0xFFFFFFFF), offset + _MTIME_AT)
        os.pwrite(self._descriptor, struct.pack("<I", nanoseconds << 2 | epoch), offset + _MTIME_EXTRA_AT)

    def copy_times(self, source: bytes, folder: int = _ROOT) -> None:
        for name, inode in self._children(folder):
            status = os.lstat(path := os.path.join(source, name))
            self._set_time(inode, status.st_mtime_ns)
            if stat.S_ISDIR(status.st_mode):
                self.copy_times(path, inode)


def main(tree: str, disk: str) -> None:
    try:
        with open(disk, "r+b", buffering=0) as file:
            _Disk(file.fileno()).copy_times(os.fsencode(tree))
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
