"""Files, as E2B describes them."""

import posixpath
import stat
from contextlib import suppress

from sandyard.backends.contract import Inspects
from sandyard.model.errors import FileError
from sandyard.model.files import FileEntry, PathRequest
from sandyard.model.validation import raw
from sandyard.server.e2b.calls import E2bCall
from sandyard.server.e2b.views import stamp
from sandyard.server.e2b.visits import Visit

METADATA = "user.e2b."  # extended attributes, so that it moves with its file

_FILE, _FOLDER, _LINK = "FILE_TYPE_FILE", "FILE_TYPE_DIRECTORY", "FILE_TYPE_SYMLINK"
_KINDS = {"file": (_FILE, stat.S_IFREG), "directory": (_FOLDER, stat.S_IFDIR), "symlink": (_LINK, stat.S_IFLNK)}


def text(name: str) -> str:
    """Protobuf carries only valid UTF-8."""
    return raw(name).decode(errors="replace")


async def _kind_behind(call: E2bCall, visit: Visit, link: str) -> str:
    try:
        await call.services.files.stat(call.caller, visit.id, PathRequest(path=f"{link}/", user=visit.user))
    except FileError as error:
        return _FILE if isinstance(error, NotADirectoryError) else _LINK
    return _FOLDER


async def _metadata(call: E2bCall, visit: Visit, path: str, depth: int) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, bytes]] = {}
    if isinstance(plane := visit.live.plane, Inspects):
        with suppress(FileError):  # such as for a link that leads nowhere
            async with call.services.lifecycle.using(visit.live):
                found = await plane.xattrs(visit.context, path, depth)
    return {
        file: {
            text(name.removeprefix(METADATA)): value.decode(errors="replace")
            for name, value in attributes.items()
            if name.startswith(METADATA)
        }
        for file, attributes in found.items()
    }


async def described(call: E2bCall, visit: Visit, entries: list[FileEntry], root: str, depth: int) -> list[object]:
    """They are at most `depth` below `root`."""
    boot, metadata, shown = visit.boot, await _metadata(call, visit, root, depth), list[object]()
    if any(str(entry.uid) not in boot.users or str(entry.gid) not in boot.groups for entry in entries):
        await call.e2b.visits.read_accounts(call.caller, visit.live)
    for entry in entries:
        kind, bits = _KINDS.get(entry.type, (_FILE, 0))
        fields = {
            "name": text(entry.name),
            "type": kind,
            "path": text(entry.path),
            "size": str(entry.size),
            "mode": entry.mode & 0o777,
            "permissions": stat.filemode(bits | entry.mode),
            "owner": boot.users.get(str(entry.uid), str(entry.uid)),
            "group": boot.groups.get(str(entry.gid), str(entry.gid)),
            "modifiedTime": stamp(entry.modified_at),
            "metadata": metadata.get(entry.path, {}),
        }
        if entry.target:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(entry.path), entry.target))
            fields |= {
                "isSymlink": True,
                "symlinkTarget": text(target),
                "type": await _kind_behind(call, visit, entry.path),
            }
        shown.append(fields)
    return shown


async def entry_at(call: E2bCall, visit: Visit, path: str) -> object:
    entry = await call.services.files.stat(call.caller, visit.id, target := visit.target(path))
    return (await described(call, visit, [entry], target.path, 0))[0]
