from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import Depends, Query, Response

from sandyard.model import tree
from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.errors import invalid
from sandyard.model.files import MAX_LISTING, Changed, FileEntry, MakeFolder, Move, PathRequest, Remove, Stored, Written
from sandyard.model.validation import parse
from sandyard.server.responses import JSON_LINES, Stream, json_line, json_response
from sandyard.server.routes.common import Call, ChangeCall, needs, new_router, streams, takes_bytes

router = new_router("files")

_FILES = "/sandboxes/{sandbox}/files"
_BYTES = "application/octet-stream"


async def _target(call: Call, path: str, user: str | None = None) -> PathRequest:
    return parse(PathRequest, {"path": call.exact("path"), "user": user})


Target = Annotated[PathRequest, Depends(_target)]
Limit = Annotated[int | None, Query(ge=1, le=MAX_LISTING)]


@router.get(f"{_FILES}/content", response_class=Response, responses=streams(_BYTES, "The file's bytes"))
@needs(Permission.READ)
async def read_file(call: Call, sandbox: str, target: Target) -> Response:
    """If the read fails midway, the connection is cut."""
    return Stream(call.services.files.read(call.caller, sandbox, target), _BYTES)


@router.put(f"{_FILES}/content", response_model=Written, openapi_extra=takes_bytes("The contents"))
@needs(Permission.EXEC)
async def write_file(
    call: ChangeCall, sandbox: str, target: Target, mode: Annotated[int | None, Query(ge=0, le=0o7777)] = None
) -> Response:
    """Makes missing folders. The file appears only when whole."""
    return json_response(await call.services.files.write(call.change, sandbox, target, mode, call.pieces()))


@router.get(f"{_FILES}/tree", response_class=Response, responses=streams(tree.MEDIA_TYPE, "A tree stream, in records"))
@needs(Permission.READ)
async def download(call: Call, sandbox: str, target: Target, file_only: bool = False) -> Response:
    return call.tree(call.services.files.download(call.caller, sandbox, target, file_only=file_only))


@router.put(f"{_FILES}/tree", response_model=Stored, openapi_extra=takes_bytes("A tree stream"))
@needs(Permission.EXEC)
async def upload(call: ChangeCall, sandbox: str, target: Target) -> Response:
    return json_response(await call.services.files.upload(call.change, sandbox, target, call.pieces()))


@router.get(f"{_FILES}/stat", response_model=FileEntry)
@needs(Permission.READ)
async def stat(call: Call, sandbox: str, target: Target) -> Response:
    """Of a link itself, not of what it points at."""
    return json_response(await call.services.files.stat(call.caller, sandbox, target))


@router.get(f"{_FILES}/list", response_model=Page[FileEntry])
@needs(Permission.READ)
async def list_folder(call: Call, sandbox: str, target: Target, limit: Limit = None) -> Response:
    entries = await call.services.files.entries(call.caller, sandbox, target, None, limit)
    return json_response(Page[FileEntry](items=entries))


@router.get(f"{_FILES}/find", response_model=Page[FileEntry])
@needs(Permission.READ)
async def find(call: Call, sandbox: str, target: Target, name: str, limit: Limit = None) -> Response:
    """Entries at any depth whose name matches a glob."""
    if not name or "/" in name or "\0" in name or len(name) > 1024:
        raise invalid(f"{name[:80]!r} cannot match a name; give a glob such as '*.py', and the folder as the path")
    entries = await call.services.files.entries(call.caller, sandbox, target, call.exact("name"), limit)
    return json_response(Page[FileEntry](items=entries))


@router.get(
    f"{_FILES}/watch", response_class=Response, responses=streams(JSON_LINES, "`watching`, then `change` lines")
)
@needs(Permission.READ)
async def watch(call: Call, sandbox: str, target: Target, recursive: bool = False) -> Response:
    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(call.services.files.watch(call.caller, sandbox, target, recursive=recursive)) as events:
            async for event in events:
                yield json_line("change", event=event) if event else json_line("watching")

    return call.json_lines(lines())


@router.post(f"{_FILES}/mkdir", response_model=Changed)
@needs(Permission.EXEC)
async def make_folder(call: ChangeCall, sandbox: str, body: MakeFolder) -> Response:
    return json_response(await call.services.files.mkdir(call.change, sandbox, body))


@router.post(f"{_FILES}/move", response_model=Changed)
@needs(Permission.EXEC)
async def move(call: ChangeCall, sandbox: str, body: Move) -> Response:
    return json_response(await call.services.files.move(call.change, sandbox, body))


@router.post(f"{_FILES}/remove", response_model=Changed)
@needs(Permission.EXEC)
async def remove(call: ChangeCall, sandbox: str, body: Remove) -> Response:
    return json_response(await call.services.files.remove(call.change, sandbox, body))
