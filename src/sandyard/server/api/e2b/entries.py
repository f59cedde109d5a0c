"""Describes files as an E2B client expects."""

import base64
import posixpath
import stat

from sandyard.model.errors import FileError, SandyardError
from sandyard.model.files import FileEntry, PathRequest
from sandyard.model.validation import raw
from sandyard.server.api.e2b.calls import E2bCall
from sandyard.server.api.e2b.users import UserContext, read_accounts
from sandyard.server.api.e2b.views import timestamp
from sandyard.server.api.v1 import files

METADATA_PREFIX = "user.e2b."  # metadata is kept in extended attributes, so that it moves with its file

_FILE = "FILE_TYPE_FILE"
_FOLDER = "FILE_TYPE_DIRECTORY"
_LINK = "FILE_TYPE_SYMLINK"
_KINDS = {"file": (_FILE, stat.S_IFREG), "directory": (_FOLDER, stat.S_IFDIR), "symlink": (_LINK, stat.S_IFLNK)}


def valid_utf8(name: str) -> str:
    """Replace the bytes of a name that are not UTF-8, since Protobuf cannot carry them."""
    return raw(name).decode(errors="replace")


async def _kind_of_target(call: E2bCall, context: UserContext, link: str) -> str:
    through_link = PathRequest(path=f"{link}/", user=context.user)
    try:
        await files.describe_file(call.for_lookup(), context.sandbox_id, through_link)
    except FileError as error:
        return _FILE if isinstance(error, NotADirectoryError) else _LINK
    return _FOLDER


async def _metadata(call: E2bCall, context: UserContext, root: str, depth: int) -> dict[str, dict[str, str]]:
    if not context.boot.info.extended_attributes:
        return {}
    try:
        found = await files.list_attributes(call.for_lookup(), context.sandbox_id, context.target(root), depth)
    except SandyardError as error:
        # A link may lead nowhere, and a key that may list files may not be allowed to read what they hold.
        if isinstance(error, FileError) or error.subtype == "permission":
            return {}
        raise
    return {
        file.path: {
            valid_utf8(name.removeprefix(METADATA_PREFIX)): base64.b64decode(value).decode(errors="replace")
            for name, value in file.attributes.items()
            if name.startswith(METADATA_PREFIX)
        }
        for file in found.items
    }


async def describe_entries(
    call: E2bCall, context: UserContext, entries: list[FileEntry], root: str, depth: int
) -> list[object]:
    """Describe entries that lie at most `depth` levels below `root`."""
    boot = context.boot
    metadata = await _metadata(call, context, root, depth)
    if any(str(entry.uid) not in boot.users or str(entry.gid) not in boot.groups for entry in entries):
        await read_accounts(call, context.sandbox_id, boot)
    views: list[object] = []
    for entry in entries:
        kind, bits = _KINDS.get(entry.type, (_FILE, 0))
        view = {
            "name": valid_utf8(entry.name),
            "type": kind,
            "path": valid_utf8(entry.path),
            "size": str(entry.size),
            "mode": entry.mode & 0o777,
            "permissions": stat.filemode(bits | entry.mode),
            "owner": boot.users.get(str(entry.uid), str(entry.uid)),
            "group": boot.groups.get(str(entry.gid), str(entry.gid)),
            "modifiedTime": timestamp(entry.modified_at),
            "metadata": metadata.get(entry.path, {}),
        }
        if entry.target:
            target = posixpath.normpath(posixpath.join(posixpath.dirname(entry.path), entry.target))
            view |= {
                "isSymlink": True,
                "symlinkTarget": valid_utf8(target),
                "type": await _kind_of_target(call, context, entry.path),
            }
        views.append(view)
    return views


async def describe_path(call: E2bCall, context: UserContext, path: str) -> object:
    target = context.target(path)
    entry = await files.describe_file(call.for_lookup(), context.sandbox_id, target)
    [view] = await describe_entries(call, context, [entry], target.path, 0)
    return view
