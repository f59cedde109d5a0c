"""Finds names in a mount through an index of its paths, which stays in this server's memory."""

import asyncio
import fnmatch
import posixpath
import re
import time
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import PurePosixPath
from weakref import WeakValueDictionary

from sandyard.lifecycle.planes import Live, Mark
from sandyard.model.errors import FileError, SandyardError
from sandyard.model.files import FileEntry
from sandyard.model.mounts import MountInfo, is_within
from sandyard.model.plane import Context
from sandyard.model.validation import raw, unraw

LASTS = 600
MOST_PATHS, _MOST_IN_ALL, _MOST_INDEXES = 200_000, 2_000_000, 256
_MOST_CHECKED, _AT_ONCE = 200, 4  # with more hits, a walk is quicker


@dataclass(frozen=True)
class _Index:
    paths: list[bytes] | None  # None if there are too many
    built_at: float
    writes: int


class Finder:
    def __init__(self) -> None:
        self._marks: WeakValueDictionary[str, Mark] = WeakValueDictionary()
        self._indexes: OrderedDict[tuple[str, str, str], _Index] = OrderedDict()

    def _mark(self, live: Live, mount: MountInfo) -> Mark:
        """A volume's is shared by all who mount it."""
        key = mount.source_id if mount.kind == "volume" else live.record.id + mount.path
        return self._marks.setdefault(key, Mark())

    def hold(self, live: Live) -> None:
        live.watched = {mount.path: self._mark(live, mount) for mount in live.record.mounts}
        live.marks = [live.watched[mount.path] for mount in live.record.mounts if mount.mode == "write"]
        for key in [key for key in self._indexes if key[0] == live.record.id]:
            del self._indexes[key]

    async def _index(self, live: Live, context: Context, path: str, point: str) -> _Index:
        key, now, writes = (live.record.id, context.user, path), time.monotonic(), live.watched[point].begun
        index = self._indexes.pop(key, None)
        if not index or index.writes != writes or now > index.built_at + LASTS:
            try:
                for folder in (
                    each
                    for each in map(str, (PurePosixPath(path), *PurePosixPath(path).parents))
                    if is_within(each, point)
                ):
                    if (await live.plane.stat(context, folder)).type == "symlink":  # it may lead out of the mount
                        return _Index(None, now, writes)
                paths = [raw(entry.path) for entry in await live.plane.entries(context, path, "*", MOST_PATHS + 1)]
                index = _Index(paths if len(paths) <= MOST_PATHS else None, now, writes)
            except SandyardError as error:
                if error.subtype != "too_many_entries":
                    raise
                index = _Index(None, now, writes)
        self._indexes[key] = index
        while (
            len(kept := self._indexes.values()) > _MOST_INDEXES or sum(len(i.paths or ()) for i in kept) > _MOST_IN_ALL
        ):
            self._indexes.popitem(last=False)
        return index

    async def find(self, live: Live, context: Context, path: str, pattern: str, limit: int) -> list[FileEntry] | None:
        """None where only a walk will do."""
        path = posixpath.join(context.cwd, path)
        point = next((point for point in live.watched if is_within(path, point)), None)
        if not point or live.watched[point].open or ".." in path.split("/") or re.search(r"[\[\\]", pattern):
            return None
        if (paths := (await self._index(live, context, path, point)).paths) is None:
            return None
        matches = re.compile(fnmatch.translate(raw(pattern).decode("latin-1")).encode("latin-1")).match
        hits = await asyncio.to_thread(lambda: [each for each in paths if matches(each, each.rfind(b"/") + 1)][:limit])
        if len(hits) > _MOST_CHECKED:
            return None
        found: list[FileEntry] = []
        for start in range(0, len(hits), _AT_ONCE):
            checks = (live.plane.stat(context, unraw(hit)) for hit in hits[start : start + _AT_ONCE])
            for entry in await asyncio.gather(*checks, return_exceptions=True):
                if isinstance(entry, FileError):  # something has written there unseen
                    self._indexes.pop((live.record.id, context.user, path), None)
                    return None
                if isinstance(entry, BaseException):
                    raise entry
                found.append(entry)
        return found
