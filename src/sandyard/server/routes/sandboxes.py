from typing import Annotated

from fastapi import Query, Response

from sandyard.model.base import Page
from sandyard.model.capabilities import DryRun
from sandyard.model.errors import invalid
from sandyard.model.request import Extension, SandboxRequest
from sandyard.model.sandbox import Event, Outcome, Receipt, SandboxInfo, State
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, ChangeCall, PageSize, PageToken, Wait, new_router
from sandyard.store import sandboxes

router = new_router("sandboxes")


@router.post("/sandboxes", response_model=SandboxInfo, status_code=201)
async def create_sandbox(call: ChangeCall, request: SandboxRequest | None = None, wait: Wait = 30) -> Response:
    """Answers once the sandbox is ready, or after `wait` seconds with it still on its way."""
    lifecycle = call.services.lifecycle
    info = await lifecycle.create(call.change, request or SandboxRequest(), call.fleet, wait)
    if info.failure and not info.ready_at:
        error = info.unusable()
        error.effect = "applied"
        raise error
    return json_response(info, 201)


@router.post("/dry-run", response_model=DryRun)
async def dry_run(call: Call, request: SandboxRequest | None = None) -> Response:
    """Where a create would go, and why, or the error that it would get. Changes nothing."""
    return json_response(await call.services.lifecycle.dry_run(call.caller, request or SandboxRequest(), call.fleet()))


@router.get("/sandboxes", response_model=Page[SandboxInfo])
async def list_sandboxes(
    call: Call,
    state: Annotated[list[State] | None, Query()] = None,
    label: Annotated[list[str] | None, Query(description="KEY=VALUE", max_length=64)] = None,
    include_ended: bool = False,
    limit: PageSize = 200,
    page: PageToken = None,
) -> Response:
    """Newest first. With no `state`, only live ones unless `include_ended` is set."""
    if any("=" not in pair for pair in label or []):
        raise invalid("label: write KEY=VALUE")
    await call.services.reconciler.caught_up()
    found = await call.services.database.run(
        sandboxes.search,
        call.caller.tenant,
        states=state or [],
        include_ended=include_ended,
        with_labels=dict(pair.split("=", 1) for pair in label or []),
        before=page,
        limit=limit,
    )
    return json_response(found)


@router.get("/sandboxes/{sandbox}", response_model=SandboxInfo)
async def describe_sandbox(call: Call, sandbox: str, wait: Wait = 0) -> Response:
    """`sandbox` is an ID or a name, here and in every route. `wait` is for a start or a cleanup under way."""
    return json_response(await call.services.lifecycle.describe(call.caller, sandbox, wait))


@router.delete("/sandboxes/{sandbox}", response_model=SandboxInfo)
async def delete_sandbox(call: ChangeCall, sandbox: str, outcome: Outcome = "deleted", wait: Wait = 30) -> Response:
    """`outcome` becomes its final state. Nothing is left once `cleanup` is `confirmed`."""
    return json_response(await call.services.lifecycle.delete(call.change, sandbox, outcome, wait))


@router.post("/sandboxes/{sandbox}/extend", response_model=SandboxInfo)
async def extend_sandbox(call: ChangeCall, sandbox: str, extension: Extension) -> Response:
    """Lets it live at least `ttl` from now."""
    return json_response(await call.services.lifecycle.extend(call.change, sandbox, extension.ttl))


@router.get("/events", response_model=Page[Event])
async def list_events(
    call: Call, sandbox: str | None = None, limit: PageSize = 1000, page: PageToken = None
) -> Response:
    """Oldest first."""
    sandbox_id = (await call.services.lifecycle.describe(call.caller, sandbox, 0)).id if sandbox else None
    database = call.services.database
    return json_response(await database.run(sandboxes.list_events, call.caller.tenant, sandbox_id, page or 0, limit))


@router.get("/requests/{request_id}", response_model=Receipt)
async def describe_request(call: Call, request_id: str) -> Response:
    """What became of a request ID."""
    await call.services.reconciler.caught_up()
    return json_response(await call.services.requests.receipt(call.caller, request_id))
