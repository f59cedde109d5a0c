from typing import Annotated

from fastapi import Query, Response

from sandyard.accounting import balance, series, usage
from sandyard.admission.routing import ranked
from sandyard.model.access import Permission, Readiness
from sandyard.model.accounts import Pricing, Quota, Series, Usage
from sandyard.model.base import Page
from sandyard.model.capabilities import Check
from sandyard.model.validation import Label, Moment
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, needs, new_router

router = new_router("accounts")


@router.get("/readiness", response_model=Readiness)
@needs(Permission.READINESS)
async def readiness(call: Call) -> Response:
    """It has no checks where no backend is billable."""
    caller, fleet, checks = call.caller, call.fleet(), []
    for backend in (backend for backend in fleet.backends if backend.billable):
        problem = (await call.services.drivers.capabilities(backend)).problem
        checks.append(
            Check(
                name=f"provider {backend.name}",
                ok=not problem,
                detail=f"it does not work: {problem.detail}" if problem else "it is configured, and answers",
                remedy=problem.remedy if problem else None,
                mended_by="the server's operator" if problem else None,
            )
        )
    return json_response(
        Readiness(
            **{name: getattr(caller, name) for name in ("tenant", "owner", "role", "key_id")},
            permissions=[each for each in Permission if each in caller.permissions],
            checks=checks and fleet.tenants[caller.tenant].standing() + checks,
        )
    )


@router.get("/quota", response_model=Quota)
@needs(Permission.READINESS)
async def quota(call: Call) -> Response:
    await call.services.reconciler.caught_up()
    return json_response(await call.services.database.run(balance.quota_of, call.fleet().tenants[call.caller.tenant]))


@router.get("/pricing", response_model=Page[Pricing])
@needs(Permission.READINESS)
async def pricing(call: Call) -> Response:
    items = [
        Pricing(backend=backend.name, billable=backend.billable, price=backend.terms.price)
        for _, backend in ranked(call.fleet().backends, None)
    ]
    return json_response(Page[Pricing](items=items))


@router.get("/usage", response_model=Usage)
@needs(Permission.READ)
async def report_usage(
    call: Call,
    by: Annotated[
        list[Label] | None, Query(max_length=8, description="tenant, owner, task, backend, sandbox or label:KEY")
    ] = None,
    since: Moment | None = None,
    until: Moment | None = None,
) -> Response:
    """By default by tenant, over all that is kept. For a key that is for all tenants, it covers all."""
    await call.services.reconciler.caught_up()
    return json_response(await usage.usage(call.services.database, call.caller.scope, by or ["tenant"], since, until))


@router.get("/usage/series", response_model=Series)
@needs(Permission.READ)
async def report_series(
    call: Call,
    step: Annotated[int, Query(ge=1, le=31 * 86400, description="In seconds")] = 3600,
    steps: Annotated[int, Query(ge=1, le=200)] = 24,
) -> Response:
    """Usage, cost and latency in equal steps, of which the last holds the present. It covers what `/usage` does."""
    await call.services.reconciler.caught_up()
    return json_response(await series.series(call.services.database, call.caller.scope, step, steps))
