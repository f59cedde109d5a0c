"""Reading and changing the files in a sandbox."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from typing import Annotated

from pydantic import Field

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.errors import invalid
from sandyard.model.files import (
    MAX_LISTING,
    Changed,
    FileAttributes,
    FileEntry,
    MakeFolder,
    Move,
    PathRequest,
    Remove,
    SetAttribute,
    Stored,
    Written,
)
from sandyard.model.lines import ChangeLine, WatchingLine
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import Upload
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import Bytes, Lines, Tree, mapped
from sandyard.server.node.files import FileUpload

operations = Operations("files")

_FILES = "/v1/sandboxes/{sandbox}/files"
_TAR = "application/x-tar"
_TAR_BODY = Upload("The body is a tar archive: plain, or compressed with gzip, zstd, xz or bzip2.", media_type=_TAR)
_UPLOAD = Replay("upload", lambda sandbox, target: [sandbox, None, target], reruns=True)

Limit = Annotated[
    int | None, Field(ge=1, le=MAX_LISTING, description="Without it, an answer that would be incomplete is an error.")
]


def _change(kind: str) -> Replay:
    return Replay(kind, lambda sandbox, body: [sandbox, None, body])


@operations.add(f"GET {_FILES}/content", Permission.READ, output=Bytes("The answer is the file's contents."))
async def read_file(call: Call, sandbox: str, target: PathRequest) -> AsyncGenerator[bytes]:
    """Read a file. If that fails midway, the connection is cut."""
    return call.services.files.read(call.caller, sandbox, target)


async def _store(call: Call, sandbox: str, target: PathRequest, tree: AsyncIterable[bytes]) -> Stored:
    digest = await call.services.files.upload(call.context, sandbox, target, tree, call.earlier)
    return Stored(request_id=call.context.request_id, replayed=False, digest=digest)


@operations.add(f"PUT {_FILES}/content", Permission.EXEC, replay=_UPLOAD)
async def write_file(
    call: Call,
    sandbox: str,
    target: PathRequest,
    contents: Annotated[AsyncIterable[bytes], Upload("The body is the file's contents.")],
    mode: Annotated[int | None, Field(ge=0, le=0o7777)] = None,
) -> Written:
    """Write a file, and make its folders. The file appears only when it is whole."""
    file = FileUpload(contents, mode)
    request_id = (await _store(call, sandbox, target, file)).request_id
    return Written(request_id=request_id, replayed=False, path=target.path, size=file.end.size, sha256=file.end.sha256)


@operations.add(f"GET {_FILES}/tree", Permission.READ, output=Tree())
async def download(call: Call, sandbox: str, target: PathRequest, file_only: bool = False) -> AsyncGenerator[bytes]:
    """Download a file or a folder as a tree stream, which carries the hash of each file."""
    return call.services.files.download(call.caller, sandbox, target, file_only=file_only)


@operations.add(f"PUT {_FILES}/tree", Permission.EXEC, replay=_UPLOAD)
async def upload(
    call: Call,
    sandbox: str,
    target: PathRequest,
    tree: Annotated[AsyncIterable[bytes], Upload("The body is a tree stream.")],
) -> Stored:
    """Upload a file or a folder as a tree stream. Each file appears only when it is whole."""
    return await _store(call, sandbox, target, tree)


@operations.add(f"GET {_FILES}/stat", Permission.READ)
async def describe_file(call: Call, sandbox: str, target: PathRequest) -> FileEntry:
    """Describe a file or a folder. A link is described itself, and not what it points at."""
    return await call.services.files.stat(call.caller, sandbox, target)


@operations.add(f"GET {_FILES}/list", Permission.READ)
async def list_folder(call: Call, sandbox: str, target: PathRequest, limit: Limit = None) -> Page[FileEntry]:
    """List what is in a folder."""
    return Page[FileEntry](items=await call.services.files.entries(call.caller, sandbox, target, None, limit))


@operations.add(f"GET {_FILES}/find", Permission.READ)
async def find_files(call: Call, sandbox: str, target: PathRequest, name: str, limit: Limit = None) -> Page[FileEntry]:
    """Find the entries at any depth below a folder whose name matches a glob."""
    if not name or "/" in name or "\0" in name or len(name) > 1024:
        raise invalid(f"{name[:80]!r} cannot match a name; give a glob such as '*.py', and the folder as the path")
    return Page[FileEntry](items=await call.services.files.entries(call.caller, sandbox, target, name, limit))


@operations.add(
    f"GET {_FILES}/watch",
    Permission.READ,
    output=Lines(
        "A `watching` line comes first, and then a `change` line for each change.", kinds=(WatchingLine, ChangeLine)
    ),
)
async def watch_files(
    call: Call, sandbox: str, target: PathRequest, recursive: bool = False
) -> AsyncGenerator[WatchingLine | ChangeLine]:
    """Report each change in a folder, for as long as the answer is read."""
    events = call.services.files.watch(call.caller, sandbox, target, recursive=recursive)
    return mapped(lambda event: ChangeLine(event=event) if event else WatchingLine(), events)


@operations.add(f"GET {_FILES}/attributes", Permission.READ)
async def list_attributes(
    call: Call,
    sandbox: str,
    target: PathRequest,
    depth: Annotated[int, Field(ge=0, le=255, description="How many levels below the path to include.")] = 0,
) -> Page[FileAttributes]:
    """List the `user.*` extended attributes at and below a path, within one file system.

    A file that has none is left out.
    """
    return Page[FileAttributes](items=await call.services.files.attributes(call.caller, sandbox, target, depth))


@operations.add(f"POST {_FILES}/attributes", Permission.EXEC, replay=_change("set attribute"))
async def set_attribute(call: Call, sandbox: str, body: SetAttribute) -> Changed:
    """Set a `user.*` extended attribute of a file or a folder."""
    await call.services.files.change(call.context, sandbox, body)
    return call.changed()


@operations.add(f"POST {_FILES}/mkdir", Permission.EXEC, replay=_change("mkdir"))
async def make_folder(call: Call, sandbox: str, body: MakeFolder) -> Changed:
    """Make a folder, and those above it."""
    await call.services.files.change(call.context, sandbox, body)
    return call.changed()


@operations.add(f"POST {_FILES}/move", Permission.EXEC, replay=_change("move"))
async def move_file(call: Call, sandbox: str, body: Move) -> Changed:
    """Move or rename a file or a folder."""
    await call.services.files.change(call.context, sandbox, body)
    return call.changed()


@operations.add(f"POST {_FILES}/remove", Permission.EXEC, replay=_change("remove"))
async def remove_file(call: Call, sandbox: str, body: Remove) -> Changed:
    """Remove a file or a folder."""
    await call.services.files.change(call.context, sandbox, body)
    return call.changed()


@operations.add(f"GET {_FILES}/archive", Permission.READ, output=Bytes("The answer is a plain tar archive.", _TAR))
async def download_archive(call: Call, sandbox: str, target: PathRequest) -> AsyncGenerator[bytes]:
    """Download what is in a folder, or one file, as a tar archive.

    Each file can have 8 GiB. Devices, pipes and sockets are left out. If this fails midway, the connection is cut.
    """
    tree = call.services.files.download(call.caller, sandbox, target, file_only=False)
    return call.services.archives.to_tar(call.caller.tenant, tree, target.path)


@operations.add(
    f"PUT {_FILES}/archive",
    Permission.EXEC,
    replay=Replay("upload", lambda sandbox, target: [sandbox, "archive", target], reruns=True),
)
async def upload_archive(
    call: Call, sandbox: str, target: PathRequest, archive: Annotated[AsyncIterable[bytes], _TAR_BODY]
) -> Stored:
    """Unpack a tar archive into a folder, which is made if it is missing.

    The archive can have 250,000 members and 8 GiB once unpacked. Nothing is written if it is damaged, or if a member
    is a special file or leads outside the folder. A hard link becomes a copy.
    """
    async with aclosing(call.services.archives.to_tree(call.caller.tenant, archive)) as tree:
        return await _store(call, sandbox, target, tree)
