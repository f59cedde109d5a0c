import asyncio
import time
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Query, Response

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.capabilities import DryRun, Report
from sandyard.model.errors import invalid
from sandyard.model.mounts import Decision
from sandyard.model.request import Extension, Resumption, SandboxRequest
from sandyard.model.sandbox import Event, Outcome, Receipt, SandboxInfo, Selection, State
from sandyard.model.validation import Label, parse
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, ChangeCall, PageSize, PageToken, Wait, needs, new_router
from sandyard.store import events, sandboxes

router = new_router("sandboxes")


def _created(info: SandboxInfo) -> Response:
    if info.failure and not info.ready_at:
        raise info.unusable().after_acting()
    return json_response(info, 201)


@router.post("/sandboxes", response_model=SandboxInfo, status_code=201)
@needs(Permission.CREATE)
async def create_sandbox(
    call: ChangeCall, request: SandboxRequest | None = None, wait: Wait = 30, confirm: bool = False
) -> Response:
    """Answers once it is ready, or after `wait` seconds with it still on its way. `confirm` accepts what it costs."""
    lifecycle = call.services.lifecycle
    return _created(await lifecycle.create(call.change, request or SandboxRequest(), call.fleet, wait, confirm=confirm))


@router.post("/sandboxes/{sandbox}/fork", response_model=SandboxInfo, status_code=201)
@needs(Permission.CREATE)
async def fork_sandbox(
    call: ChangeCall, sandbox: str, changes: SandboxRequest | None = None, wait: Wait = 30, confirm: bool = False
) -> Response:
    """A new one with its files and settings, but for `changes`. It has none of its processes, secrets or mounts."""
    call.also_needs(Permission.EXEC)
    captures, changes = call.services.catalog.captures, changes or SandboxRequest()
    return _created(await captures.fork(call.change, sandbox, changes, call.fleet, wait, confirm=confirm))


@router.post("/dry-run", response_model=DryRun)
@needs(Permission.CREATE)
async def dry_run(call: Call, request: SandboxRequest | None = None) -> Response:
    """Where a create would go, and why, or the error that it would get. Changes nothing."""
    return json_response(await call.services.lifecycle.dry_run(call.caller, request or SandboxRequest(), call.fleet()))


async def _selection(
    state: Annotated[list[State] | None, Query()] = None,
    label: Annotated[list[str] | None, Query(description="KEY=VALUE", max_length=64)] = None,
    task_id: str | None = None,
    owner: str | None = None,
) -> Selection:
    if any("=" not in pair for pair in label or []):
        raise invalid("label: write KEY=VALUE")
    labels = dict(pair.split("=", 1) for pair in label or [])
    if len(labels) < len(set(label or [])):
        raise invalid("label: a key is given with two values, and no sandbox can have both")
    return parse(Selection, {"state": state or [], "labels": labels, "task_id": task_id, "owner": owner})


Wanted = Annotated[Selection, Depends(_selection)]


@router.get("/sandboxes", response_model=Page[SandboxInfo])
@needs(Permission.READ)
async def list_sandboxes(
    call: Call,
    wanted: Wanted,
    include_ended: bool = False,
    search: Label | None = None,
    limit: PageSize = 200,
    page: PageToken = None,
) -> Response:
    """Newest first. With no `state` or `include_ended`, only live ones. `search` is part of a name or ID."""
    await call.services.reconciler.caught_up()
    wanted = wanted.model_copy(update={"include_ended": include_ended})
    found = await call.services.database.run(
        sandboxes.search, call.caller.tenant, wanted, before=page, limit=limit, text=search
    )
    return json_response(found)


@router.delete("/sandboxes", response_model=Page[SandboxInfo])
@needs(Permission.CREATE)
async def delete_sandboxes(call: ChangeCall, wanted: Wanted, everything: bool = False, wait: Wait = 30) -> Response:
    """Those that match, at most 10,000. With no filter it takes `everything`."""
    if wanted.is_everything and not everything:
        raise invalid("give a filter, or say that everything is to be deleted")
    return json_response(Page[SandboxInfo](items=await call.services.lifecycle.delete_all(call.change, wanted, wait)))


@router.get("/sandboxes/{sandbox}/report", response_model=Report)
@needs(Permission.READ)
async def report_on_sandbox(call: Call, sandbox: str) -> Response:
    return json_response(await call.services.lifecycle.report(call.caller, sandbox))


@router.get("/sandboxes/{sandbox}", response_model=SandboxInfo)
@needs(Permission.READ)
async def describe_sandbox(call: Call, sandbox: str, wait: Wait = 0) -> Response:
    """`sandbox` is an ID or a name, here and in every route. `wait` is for a change or a cleanup under way."""
    info = await call.services.lifecycle.describe(call.caller, sandbox, wait)
    return json_response(await call.services.catalog.mounting.settled(info, wait))


@router.delete("/sandboxes/{sandbox}", response_model=SandboxInfo)
@needs(Permission.CREATE)
async def delete_sandbox(
    call: ChangeCall, sandbox: str, outcome: Outcome = "deleted", work: Decision | None = None, wait: Wait = 30
) -> Response:
    """`outcome` becomes its final state. Nothing is left once `cleanup` is `confirmed`.

    `work` decides on its writable datasets, also after its end. With `later`, that waits until its recovery deadline.
    """
    call.also_needs(*[Permission.DATA] * (work in ("commit", "discard")))
    info = await call.services.lifecycle.delete(call.change, sandbox, outcome, wait, work)
    return json_response(await call.services.catalog.mounting.settled(info, wait))


@router.post("/sandboxes/{sandbox}/extend", response_model=SandboxInfo)
@needs(Permission.CREATE)
async def extend_sandbox(call: ChangeCall, sandbox: str, extension: Extension, wait: Wait = 30) -> Response:
    """Lets it live at least `ttl` from now."""
    return json_response(await call.services.lifecycle.extend(call.change, sandbox, extension.ttl, call.fleet, wait))


@router.post("/sandboxes/{sandbox}/stop", response_model=SandboxInfo)
@needs(Permission.CREATE)
async def stop_sandbox(call: ChangeCall, sandbox: str, wait: Wait = 30) -> Response:
    """Ends its processes, and keeps its files for `retain`."""
    return json_response(await call.services.lifecycle.switch(call.change, sandbox, "stop", call.fleet, wait))


@router.post("/sandboxes/{sandbox}/pause", response_model=SandboxInfo)
@needs(Permission.CREATE)
async def pause_sandbox(call: ChangeCall, sandbox: str, wait: Wait = 30) -> Response:
    """Holds its processes still. Its ttl runs on."""
    return json_response(await call.services.lifecycle.switch(call.change, sandbox, "pause", call.fleet, wait))


@router.post("/sandboxes/{sandbox}/resume", response_model=SandboxInfo)
@needs(Permission.CREATE)
async def resume_sandbox(call: ChangeCall, sandbox: str, body: Resumption | None = None, wait: Wait = 30) -> Response:
    ttl = body.ttl if body else None
    return json_response(await call.services.lifecycle.switch(call.change, sandbox, "resume", call.fleet, wait, ttl))


@router.get("/events", response_model=Page[Event])
@needs(Permission.READ)
async def list_events(
    call: Call,
    sandbox: str | None = None,
    task_id: Label | None = None,
    commands: bool = False,
    kind: Annotated[Label | None, Query(alias="type")] = None,
    newest_first: bool = False,
    wait: Wait = 0,
    limit: PageSize = 1000,
    page: PageToken = None,
) -> Response:
    """Oldest first. To follow them, pass the last `event_id` as `page`, and `wait` for more."""
    sandbox_id = (await call.services.lifecycle.describe(call.caller, sandbox, 0)).id if sandbox else None
    database, deadline = call.services.database, time.monotonic() + wait
    with database.listening() as news:
        while True:
            news.clear()
            found = await database.run(
                events.search,
                call.caller.tenant,
                sandbox_id,
                task_id,
                commands=commands,
                after=page or 0,
                limit=limit,
                kind=kind,
                newest_first=newest_first,
            )
            if found.items or (left := deadline - time.monotonic()) <= 0:
                return json_response(found)
            await asyncio.sleep(0.05)  # others' events must not keep this busy
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), left)


@router.get("/requests/{request_id}", response_model=Receipt)
@needs(Permission.READ)
async def describe_request(call: Call, request_id: str) -> Response:
    """What became of a request ID."""
    await call.services.reconciler.caught_up()
    return json_response(await call.services.requests.receipt(call.caller, request_id))
