"""Watches, as a stream or as a watcher that is polled."""

import asyncio
import posixpath
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from fastapi import Response

from sandyard.lifecycle.requests import new_id
from sandyard.model.access import Permission
from sandyard.model.errors import ErrorCode, ErrorInfo, FileError, SandyardError, error_from
from sandyard.server.e2b import rpc
from sandyard.server.e2b.addressing import ENVD
from sandyard.server.e2b.calls import E2bCall, Message, answer, router_at
from sandyard.server.e2b.entries import entry_at, text
from sandyard.server.e2b.visits import Visit
from sandyard.server.routes.common import needs

router = router_at(ENVD, "/filesystem.Filesystem")

_MOST_WATCHERS, _MOST_UNREAD = 32, 10_000
_TYPES = {
    ("created", None): ["CREATE"],
    ("created", "upload"): ["CREATE", "WRITE"],
    ("modified", None): ["WRITE"],
    ("modified", "attributes"): ["CHMOD"],
    ("removed", None): ["REMOVE"],
    ("removed", "rename"): ["RENAME"],
}


class _Watch(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False


class _Named(Message):
    watcher_id: str = ""


@dataclass
class Watcher:
    unread: list[object] = field(default_factory=list)
    error: ErrorInfo | None = None
    task: asyncio.Task[None] | None = None


def _missed() -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, "overflowed", "changes came faster than they were read; watch again")


async def _events(call: E2bCall, visit: Visit, asked: _Watch) -> AsyncGenerator[object]:
    """Yields None once the watch is in place."""
    target = visit.target(asked.path)
    async with aclosing(call.services.files.watch(call.caller, visit.id, target, recursive=asked.recursive)) as changes:
        async for change in changes:
            if not change:
                yield None
                continue
            if change.change == "overflowed":
                raise _missed()
            fields: dict[str, object] = {"name": text(posixpath.relpath(change.path, target.path))}
            if asked.include_entry and change.change != "removed":
                with suppress(FileError):
                    fields["entry"] = await entry_at(call, visit, change.path)
            for kind in _TYPES[change.change, change.by]:
                yield fields | {"type": f"EVENT_TYPE_{kind}"}


@router.post("/WatchDir")
@needs(Permission.READ)
async def watch(call: E2bCall, sandbox: str) -> Response:
    asked, visit = await rpc.only_message(call, _Watch), await call.e2b.visits.enter(call, sandbox)

    async def frames() -> AsyncGenerator[bytes]:
        async with aclosing(_events(call, visit, asked)) as events:
            async for event in events:
                yield rpc.frame({"filesystem": event} if event else {"start": {}})
        yield rpc.end()

    return call.frames(frames(), {"keepalive": {}})


async def _collect(watcher: Watcher, events: AsyncGenerator[object]) -> None:
    try:
        async with aclosing(events):
            async for event in events:
                if len(watcher.unread) >= _MOST_UNREAD:
                    raise _missed()
                watcher.unread.append(event)
    except SandyardError as error:
        watcher.error = error.info()


@router.post("/CreateWatcher")
@needs(Permission.READ)
async def create_watcher(call: E2bCall, sandbox: str) -> Response:
    asked, visit = await rpc.message(call, _Watch), await call.e2b.visits.enter(call, sandbox)
    if len(visit.boot.watchers) >= _MOST_WATCHERS:
        message = f"the sandbox has {_MOST_WATCHERS} watchers, which is the limit; stop one"
        raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "watchers", message)
    await anext(events := _events(call, visit, asked))
    watcher = visit.boot.watchers[name := new_id("w")] = Watcher()
    watcher.task = call.e2b.tasks.spawn(_collect(watcher, events))
    return answer({"watcherId": name})


async def _find(call: E2bCall, sandbox: str) -> tuple[dict[str, Watcher], str]:
    name, visit = (await rpc.message(call, _Named)).watcher_id, await call.e2b.visits.enter(call, sandbox)
    if name not in visit.boot.watchers:
        message = f"watcher {name[:40]!r} not found; one ends when its sandbox is stopped, or the server restarts"
        raise SandyardError(ErrorCode.NOT_FOUND, "watcher_not_found", message)
    return visit.boot.watchers, name


@router.post("/GetWatcherEvents")
@needs(Permission.READ)
async def poll(call: E2bCall, sandbox: str) -> Response:
    watchers, name = await _find(call, sandbox)
    watcher = watchers[name]
    if watcher.error and not watcher.unread:
        raise error_from(watcher.error)
    events, watcher.unread = watcher.unread, []
    return answer({"events": events})


@router.post("/RemoveWatcher")
@needs(Permission.READ)
async def remove_watcher(call: E2bCall, sandbox: str) -> Response:
    watchers, name = await _find(call, sandbox)
    if task := watchers.pop(name).task:
        task.cancel()
    return answer({})
