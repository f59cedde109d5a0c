"""Decides which of a download's symbolic links stay within its destination."""

import os
import stat
from contextlib import suppress

Parts = tuple[str, ...]

_MAX_LINKS = 40


class LinkCheck:
    """Follows links through the tree that merging `staged` into `destination` will give.

    A `..` counts only straight after real folders. After a link or a missing name, a later download could change
    where it leads; a folder stays, since no download replaces one.
    """

    def __init__(self, staged: str, destination: str) -> None:
        self._roots = staged, destination
        self._ends: dict[Parts, Parts | None] = {}

    def stays_inside(self, link: Parts) -> bool:
        return self._end_of(link, 0) is not None

    def _find(self, parts: Parts) -> tuple[str, int]:
        """Return the path and the type of what will be there; the type is 0 for nothing."""
        for root in self._roots:
            with suppress(FileNotFoundError, NotADirectoryError):
                path = os.path.join(root, *parts)
                return path, stat.S_IFMT(os.lstat(path).st_mode)
        return "", 0

    def _end_of(self, link: Parts, depth: int) -> Parts | None:
        if link not in self._ends and depth < _MAX_LINKS:
            self._ends[link] = None  # for a circle, and for a path that cannot be followed
            with suppress(OSError):
                self._ends[link] = self._follow(link[:-1], os.readlink(self._find(link)[0]), depth)
        return self._ends.get(link)

    def _follow(self, folder: Parts, target: str, depth: int) -> Parts | None:
        if target.startswith("/"):
            return None
        here, only_folders = folder, True
        for name in target.split("/"):
            if name == "..":
                if not (here and only_folders):
                    return None
                here = here[:-1]
            elif name not in ("", "."):
                here = (*here, name)
                _, kind = self._find(here)
                only_folders &= kind == stat.S_IFDIR
                if kind == stat.S_IFLNK:
                    if (end := self._end_of(here, depth + 1)) is None:
                        return None
                    here = end
        return here
