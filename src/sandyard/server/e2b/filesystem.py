"""The file calls that move no contents."""

from contextlib import suppress

from fastapi import Response

from sandyard.model.access import Permission
from sandyard.model.errors import file_error, invalid
from sandyard.model.files import MAX_LISTING, FileEntry, MakeFolder, Move, PathRequest, Remove
from sandyard.server.e2b import rpc
from sandyard.server.e2b.addressing import ENVD
from sandyard.server.e2b.calls import E2bCall, Message, answer, router_at
from sandyard.server.e2b.entries import described, entry_at
from sandyard.server.e2b.visits import Visit
from sandyard.server.routes.common import needs

router = router_at(ENVD, "/filesystem.Filesystem")


class _Paths(Message):
    """The fields of every one of these calls."""

    path: str = ""
    depth: int = 1
    source: str = ""
    destination: str = ""


async def _begin(call: E2bCall, sandbox: str) -> tuple[_Paths, Visit]:
    return await rpc.message(call, _Paths), await call.e2b.visits.enter(call, sandbox)


@router.post("/Stat")
@needs(Permission.READ)
async def stat(call: E2bCall, sandbox: str) -> Response:
    asked, visit = await _begin(call, sandbox)
    try:
        return answer({"entry": await entry_at(call, visit, asked.path)})
    except NotADirectoryError:
        raise file_error("ENOENT", visit.absolute(asked.path), "in the sandbox") from None


@router.post("/MakeDir")
@needs(Permission.EXEC)
async def make_folder(call: E2bCall, sandbox: str) -> Response:
    asked, visit = await _begin(call, sandbox)
    files, target = call.services.files, visit.target(asked.path)
    with suppress(FileNotFoundError):
        await files.stat(call.caller, sandbox, PathRequest(path=f"{target.path}/", user=target.user))
        raise file_error("EEXIST", target.path, "in the sandbox")
    await files.mkdir(call.step(), sandbox, MakeFolder(**dict(target)))
    return answer({"entry": await entry_at(call, visit, target.path)})


@router.post("/Move")
@needs(Permission.EXEC)
async def move(call: E2bCall, sandbox: str) -> Response:
    asked, visit = await _begin(call, sandbox)
    destination = visit.target(asked.destination).path
    await call.services.files.move(
        call.step(), sandbox, Move(**dict(visit.target(asked.source)), destination=destination)
    )
    return answer({"entry": await entry_at(call, visit, destination)})


@router.post("/Remove")
@needs(Permission.EXEC)
async def remove(call: E2bCall, sandbox: str) -> Response:
    asked, visit = await _begin(call, sandbox)
    if not asked.path:
        raise invalid("the path is empty; write ~ to remove the whole home folder")
    with suppress(FileNotFoundError):
        await call.services.files.remove(call.step(), sandbox, Remove(**dict(visit.target(asked.path)), recursive=True))
    return answer({})


@router.post("/ListDir")
@needs(Permission.READ)
async def list_folder(call: E2bCall, sandbox: str) -> Response:
    """Each folder is followed by what is in it."""
    asked, visit = await _begin(call, sandbox)
    root, depth, found = visit.target(asked.path).path, min(max(asked.depth, 1), 255), list[FileEntry]()

    async def add(folder: str, levels: int) -> None:
        for entry in await call.services.files.entries(call.caller, sandbox, visit.target(folder), None, None):
            found.append(entry)
            if len(found) > MAX_LISTING:
                raise invalid(
                    f"{root!r} gives more than {MAX_LISTING:,} entries; ask for less depth", "too_many_entries"
                )
            if entry.is_dir and levels > 1:
                with suppress(FileNotFoundError):
                    await add(entry.path, levels - 1)

    await add(root, depth)
    return answer({"entries": await described(call, visit, found, root, depth)})
