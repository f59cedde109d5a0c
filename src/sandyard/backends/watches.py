"""Tells a guest what to watch where the kernel sets no limit. native/guest/*_watch.h say what it then does."""

from collections.abc import Sequence

from sandyard.model.units import KIB, MIB

DEFAULT_MIN_FREE_DISK = 100 * MIB


def min_free_inodes(min_free_disk: int) -> int:
    """Return the number of inodes that must stay free along with that many bytes."""
    return min(min_free_disk // (100 * KIB), 1024)


def disk_arguments(min_free_disk: int, folders: Sequence[str | int]) -> list[str]:
    """Watch free disk. `folders` are the paths or descriptors of all that the sandbox can write to on one disk."""
    floors = ["--min-free-bytes", str(min_free_disk), "--min-free-inodes", str(min_free_inodes(min_free_disk))]
    return [*floors, *(word for folder in folders for word in ("--disk-folder", str(folder)))]


def memory_arguments(limit: int | None, folders: Sequence[str | int]) -> list[str]:
    """Watch memory. `folders` are the paths or descriptors of the sandbox's tmpfs mounts."""
    if not limit:
        return []
    return ["--watch-memory", str(limit), *(word for folder in folders for word in ("--memory-folder", str(folder)))]
