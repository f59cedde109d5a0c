"""The routes that describe, list, make, move, remove and watch files."""

import posixpath
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from starlette.responses import Response

from sandyard.model.access import Permission
from sandyard.model.errors import ErrorCode, FileError, SandyardError, error_from, file_error, invalid
from sandyard.model.files import MAX_LISTING, FileEntry, MakeFolder, Move, PathRequest, Remove
from sandyard.model.lines import ChangeLine
from sandyard.server.api.e2b import rpc
from sandyard.server.api.e2b.addressing import ENVD, route_prefix
from sandyard.server.api.e2b.calls import E2bCall, Watcher, answer
from sandyard.server.api.e2b.entries import describe_entries, describe_path, valid_utf8
from sandyard.server.api.e2b.rpc import Framed, Message, Unary
from sandyard.server.api.e2b.users import Acting, UserContext
from sandyard.server.api.operation import Operations
from sandyard.server.api.v1 import files
from sandyard.server.control.idempotency import new_id

operations = Operations()

_PREFIX = route_prefix(ENVD) + "/filesystem.Filesystem"
_MOST_WATCHERS = 32
_MOST_UNREAD = 10_000
_TYPES = {
    ("created", None): ["CREATE"],
    ("created", "upload"): ["CREATE", "WRITE"],
    ("modified", None): ["WRITE"],
    ("modified", "attributes"): ["CHMOD"],
    ("removed", None): ["REMOVE"],
    ("removed", "rename"): ["RENAME"],
}


class _Paths(Message):
    """This one message has the fields of all the routes that do not watch."""

    path: str = ""
    depth: int = 1
    source: str = ""
    destination: str = ""


@operations.add(f"POST {_PREFIX}/Stat", Permission.READ)
async def stat(call: E2bCall, request: Unary[_Paths], context: Acting) -> Response:
    try:
        return answer({"entry": await describe_path(call, context, request.path)})
    except NotADirectoryError:
        raise file_error("ENOENT", context.absolute(request.path), "in the sandbox") from None


@operations.add(f"POST {_PREFIX}/MakeDir", Permission.EXEC)
async def make_folder(call: E2bCall, sandbox: str, request: Unary[_Paths], context: Acting) -> Response:
    target = context.target(request.path)
    with suppress(FileNotFoundError):
        await files.describe_file(call.for_lookup(), sandbox, PathRequest(path=f"{target.path}/", user=target.user))
        raise file_error("EEXIST", target.path, "in the sandbox")
    await files.make_folder(call, sandbox, MakeFolder(**dict(target)))
    return answer({"entry": await describe_path(call, context, target.path)})


@operations.add(f"POST {_PREFIX}/Move", Permission.EXEC)
async def move(call: E2bCall, sandbox: str, request: Unary[_Paths], context: Acting) -> Response:
    destination = context.target(request.destination).path
    await files.move_file(call, sandbox, Move(**dict(context.target(request.source)), destination=destination))
    return answer({"entry": await describe_path(call, context, destination)})


@operations.add(f"POST {_PREFIX}/Remove", Permission.EXEC)
async def remove(call: E2bCall, sandbox: str, request: Unary[_Paths], context: Acting) -> Response:
    if not request.path:
        raise invalid("the path is empty; write ~ to remove the whole home folder")
    with suppress(FileNotFoundError):
        await files.remove_file(call, sandbox, Remove(**dict(context.target(request.path)), recursive=True))
    return answer({})


@operations.add(f"POST {_PREFIX}/ListDir", Permission.READ)
async def list_folder(call: E2bCall, sandbox: str, request: Unary[_Paths], context: Acting) -> Response:
    """List a folder down to a depth. Each subfolder is followed by its own entries."""
    root = context.target(request.path).path
    depth = min(max(request.depth, 1), 255)
    found: list[FileEntry] = []

    async def add(folder: str, levels: int) -> None:
        for entry in (await files.list_folder(call, sandbox, context.target(folder))).items:
            found.append(entry)
            if len(found) > MAX_LISTING:
                message = f"{root!r} gives more than {MAX_LISTING:,} entries; ask for less depth"
                raise invalid(message, "too_many_entries")
            if entry.is_dir and levels > 1:
                with suppress(FileNotFoundError):
                    await add(entry.path, levels - 1)

    await add(root, depth)
    return answer({"entries": await describe_entries(call, context, found, root, depth)})


class _Watch(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False


class _Named(Message):
    watcher_id: str = ""


def _missed() -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, "overflowed", "changes came faster than they were read; watch again")


async def _events(call: E2bCall, context: UserContext, request: _Watch) -> AsyncGenerator[object]:
    """Yield None once the watch is in place, and then each event."""
    target = context.target(request.path)
    async with aclosing(await files.watch_files(call, context.sandbox_id, target, request.recursive)) as lines:
        async for line in lines:
            if not isinstance(line, ChangeLine):
                yield None
                continue
            change = line.event
            if change.change == "overflowed":
                raise _missed()
            fields: dict[str, object] = {"name": valid_utf8(posixpath.relpath(change.path, target.path))}
            if request.include_entry and change.change != "removed":
                with suppress(FileError):
                    fields["entry"] = await describe_path(call, context, change.path)
            for kind in _TYPES[change.change, change.by]:
                yield fields | {"type": f"EVENT_TYPE_{kind}"}


@operations.add(f"POST {_PREFIX}/WatchDir", Permission.READ)
async def watch(call: E2bCall, request: Framed[_Watch], context: Acting) -> Response:
    async def frames() -> AsyncGenerator[bytes]:
        async with aclosing(_events(call, context, request)) as events:
            async for event in events:
                yield rpc.frame({"filesystem": event} if event else {"start": {}})
        yield rpc.end()

    return call.stream_of_frames(frames(), {"keepalive": {}})


async def _collect(watcher: Watcher, events: AsyncGenerator[object]) -> None:
    try:
        async with aclosing(events):
            async for event in events:
                if len(watcher.unread) >= _MOST_UNREAD:
                    raise _missed()
                watcher.unread.append(event)
    except SandyardError as error:
        watcher.error = error.info()


@operations.add(f"POST {_PREFIX}/CreateWatcher", Permission.READ)
async def create_watcher(call: E2bCall, request: Unary[_Watch], context: Acting) -> Response:
    if len(context.boot.watchers) >= _MOST_WATCHERS:
        message = f"the sandbox has {_MOST_WATCHERS} watchers, which is the limit; stop one"
        raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "watchers", message)
    events = _events(call, context, request)
    await anext(events)
    name = new_id("w")
    watcher = context.boot.watchers[name] = Watcher()
    watcher.task = call.tasks.spawn(_collect(watcher, events))
    return answer({"watcherId": name})


def _watcher(context: UserContext, name: str) -> Watcher:
    if name not in context.boot.watchers:
        message = f"watcher {name[:40]!r} not found; one ends when its sandbox is stopped, or the server restarts"
        raise SandyardError(ErrorCode.NOT_FOUND, "watcher_not_found", message)
    return context.boot.watchers[name]


@operations.add(f"POST {_PREFIX}/GetWatcherEvents", Permission.READ)
async def poll(call: E2bCall, request: Unary[_Named], context: Acting) -> Response:
    watcher = _watcher(context, request.watcher_id)
    if watcher.error and not watcher.unread:
        raise error_from(watcher.error)
    events, watcher.unread = watcher.unread, []
    return answer({"events": events})


@operations.add(f"POST {_PREFIX}/RemoveWatcher", Permission.READ)
async def remove_watcher(call: E2bCall, request: Unary[_Named], context: Acting) -> Response:
    if task := _watcher(context, request.watcher_id).task:
        task.cancel()
    del context.boot.watchers[request.watcher_id]
    return answer({})
