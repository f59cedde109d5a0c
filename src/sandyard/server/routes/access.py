from contextlib import suppress

from fastapi import Response

from sandyard.lifecycle import rulings
from sandyard.model.access import Approval, ConsoleTicket, KeyInfo, KeyRequest, Permission, Ruling
from sandyard.model.base import Page
from sandyard.model.errors import SandyardError
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, ChangeCall, PageSize, PageToken, needs, new_router
from sandyard.store import approvals

router = new_router("access")


@router.post("/keys", response_model=KeyInfo, status_code=201)
@needs(Permission.ADMIN)
async def create_key(call: ChangeCall, request: KeyRequest | None = None) -> Response:
    """The key itself is in this answer alone, and not in that to a replay."""
    made = await call.services.keyring.create(call.change, request or KeyRequest())
    return json_response(made, 201, {"Cache-Control": "no-store"})


@router.get("/keys", response_model=Page[KeyInfo])
@needs(Permission.ADMIN)
async def list_keys(call: Call) -> Response:
    return json_response(Page[KeyInfo](items=await call.services.keyring.search(call.caller)))


@router.delete("/keys/{key}", response_model=KeyInfo)
@needs(Permission.ADMIN)
async def revoke_key(call: ChangeCall, key: str) -> Response:
    """`key` is its ID. Its open calls are cut off; its sandboxes live on."""
    return json_response(await call.services.keyring.revoke(call.change, key))


@router.post("/console/tickets", response_model=ConsoleTicket, status_code=201)
@needs(Permission.READ)
async def issue_ticket(call: Call) -> Response:
    """It works once, within two minutes. Over the home's socket, this also opens a port on loopback for the console."""
    with suppress(SandyardError):
        call.fleet()  # so that a private server shows this caller's config
    return json_response(
        await call.services.console.ticket(call.scope, call.caller), 201, {"Cache-Control": "no-store"}
    )


@router.get("/approvals", response_model=Page[Approval])
@needs(Permission.ADMIN)
async def list_approvals(
    call: Call, include_decided: bool = False, limit: PageSize = 200, page: PageToken = None
) -> Response:
    """Oldest first."""
    found = await call.services.database.run(
        approvals.search, call.caller.scope, decided=include_decided, after=page or 0, limit=limit
    )
    return json_response(found)


@router.get("/approvals/{approval}", response_model=Approval)
@needs(Permission.READ)
async def describe_approval(call: Call, approval: str) -> Response:
    return json_response((await call.services.database.run(rulings.find, call.caller, approval)).info())


@router.post("/approvals/{approval}/approve", response_model=Approval)
@needs(Permission.ADMIN)
async def approve(call: ChangeCall, approval: str, ruling: Ruling | None = None) -> Response:
    """Starts nothing. The same caller can then repeat that exact request, under its request ID, once."""
    note = ruling.note if ruling else None
    return json_response(await call.services.database.run(rulings.rule, call.change, approval, "approved", note))


@router.post("/approvals/{approval}/deny", response_model=Approval)
@needs(Permission.ADMIN)
async def deny(call: ChangeCall, approval: str, ruling: Ruling | None = None) -> Response:
    note = ruling.note if ruling else None
    return json_response(await call.services.database.run(rulings.rule, call.change, approval, "denied", note))
