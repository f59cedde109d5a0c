"""Snapshots and forks. Both are of files alone."""

from typing import Annotated

from fastapi import Query, Response
from pydantic import Field

from sandyard.model.access import Permission
from sandyard.model.catalog import SnapshotInfo
from sandyard.model.errors import SandyardError
from sandyard.model.names import Name
from sandyard.model.request import SandboxRequest
from sandyard.server.e2b import terms, views
from sandyard.server.e2b.calls import E2bCall, answer
from sandyard.server.e2b.errors import of_a_sandbox
from sandyard.server.e2b.pausing import WAIT
from sandyard.server.e2b.sandboxes import alive, untagged, with_tokens
from sandyard.server.routes.common import PageSize, needs, new_router

router = new_router("e2b", "")


def _view(info: SnapshotInfo) -> dict[str, object]:
    return {"snapshotID": info.id, "names": [info.name] if info.name else []}


class _NewSnapshot(terms.Body):
    name: Name | None = None
    memory: bool | None = None


@router.post("/sandboxes/{sandbox}/snapshots")
@needs(Permission.IMAGES)
async def take(call: E2bCall, sandbox: str, given: _NewSnapshot | None = None) -> Response:
    call.also_needs(Permission.EXEC)
    terms.only_files((wanted := given or _NewSnapshot()).memory, "a snapshot")
    return answer(
        _view(await call.services.catalog.captures.snapshot(call.keyed(), sandbox, wanted.name, call.fleet())), 201
    )


@router.get("/snapshots")
@needs(Permission.READ)
async def list_snapshots(
    call: E2bCall,
    of: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    limit: PageSize = 100,
    past: Annotated[str | None, Query(alias="nextToken")] = None,
) -> Response:
    """Newest first."""
    places = {
        f"{info.created_at.timestamp():020.6f}-{info.id}": info
        for info in await call.services.catalog.captures.search(call.caller)
        if of in (None, info.sandbox_id) and (not name or untagged(name) in (info.name, info.id))
    }
    left = sorted((place for place in places if not past or place < past), reverse=True)
    more = {"X-Next-Token": left[limit - 1]} if len(left) > limit else {}
    return answer([_view(places[place]) for place in left[:limit]], 200, more)


@router.delete("/templates/{name}")
@needs(Permission.IMAGES)
async def delete(call: E2bCall, name: str) -> Response:
    await call.services.catalog.captures.delete(call.step(), untagged(name))
    return Response(status_code=204)


class _Forks(terms.Body):
    timeout: terms.Seconds = 300
    count: int = Field(default=1, ge=1, le=20)


@router.post("/sandboxes/{sandbox}/fork")
@needs(Permission.CREATE)
async def fork(call: E2bCall, sandbox: str, given: _Forks | None = None) -> Response:
    """The later ones are forks of the first, which nobody has yet, so that all have the files of one moment."""
    call.also_needs(Permission.EXEC)
    wanted, source = given or _Forks(), await alive(call, sandbox)
    labels = {terms.TEMPLATE: views.template_of(source)}
    changes = SandboxRequest(ttl=wanted.timeout, on_expiry=source.asked.on_expiry, labels=labels)

    async def fork_of(parent: str, suffix: str) -> dict[str, object]:
        captures, change = call.services.catalog.captures, call.keyed(suffix)
        return await with_tokens(
            call, await captures.fork(change, parent, changes, call.fleet, WAIT, confirm=call.confirmed)
        )

    first = await fork_of(source.id, "")
    results: list[object] = [{"sandbox": first}]
    for number in range(1, wanted.count):
        try:
            results.append({"sandbox": await fork_of(str(first["sandboxID"]), f"-{number}")})
        except SandyardError as error:
            results.append({"error": {"code": of_a_sandbox(error)[0], "message": error.message}})
    return answer(results, 201)
