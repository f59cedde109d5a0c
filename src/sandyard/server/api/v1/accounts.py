"""Readiness, quota, prices and usage."""

from typing import Annotated

from pydantic import Field

from sandyard.model.access import Permission, Readiness
from sandyard.model.accounts import Pricing, Quota, Series, Usage
from sandyard.model.base import Page
from sandyard.model.capabilities import Check
from sandyard.model.validation import Label, Moment
from sandyard.server.api.call import Call
from sandyard.server.api.operation import Operations
from sandyard.server.control.accounting import balance, series, usage
from sandyard.server.control.admission.routing import ranked

operations = Operations("accounts")


@operations.add("GET /v1/readiness", Permission.READINESS)
async def describe_readiness(call: Call) -> Readiness:
    """Say who the caller is, and whether the billable backends can be used. With none of those, it has no checks."""
    caller = call.caller
    fleet = call.fleet()
    checks = []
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
    tenancy = fleet.tenants[caller.tenant]
    rules = [rule_set.rules for backend in fleet.backends for rule_set in tenancy.on(backend.name).rules]
    return Readiness(
        **{name: getattr(caller, name) for name in ("tenant", "owner", "role", "key_id")},
        permissions=[each for each in Permission if each in caller.permissions],
        checks=tenancy.standing() + checks if checks else [],
        require_task_id=any(each.require_task_id for each in rules),
        required_labels=sorted({label for each in rules for label in each.required_labels or ()}),
    )


@operations.add("GET /v1/quota", Permission.READINESS)
async def describe_quota(call: Call) -> Quota:
    """Give the tenant's limits, and how much of each is used."""
    await call.services.runners.caught_up()
    tenancy = call.fleet().tenants[call.caller.tenant]
    storage = await call.services.storage_quota.lines(tenancy.name)
    return await call.services.database.run(balance.quota_of, tenancy, storage)


@operations.add("GET /v1/pricing", Permission.READINESS)
async def list_prices(call: Call) -> Page[Pricing]:
    """List what each backend costs."""
    items = [
        Pricing(backend=backend.name, billable=backend.billable, price=backend.terms.price)
        for _, backend in ranked(call.fleet().backends, None)
    ]
    return Page[Pricing](items=items)


@operations.add("GET /v1/usage", Permission.READ)
async def report_usage(
    call: Call,
    by: Annotated[
        list[Label] | None,
        Field(max_length=8, description="Group by tenant, owner, task, backend, sandbox or label:KEY."),
    ] = None,
    since: Moment | None = None,
    until: Moment | None = None,
) -> Usage:
    """Report usage and cost, by default by tenant and over all that is kept.

    For a key that is for all tenants, it covers them all.
    """
    await call.services.runners.caught_up()
    return await usage.usage(call.services.database, call.caller.scope, by or ["tenant"], since, until)


@operations.add("GET /v1/usage/series", Permission.READ)
async def report_series(
    call: Call,
    step: Annotated[int, Field(ge=1, le=31 * 86400, description="The length of a step, in seconds.")] = 3600,
    steps: Annotated[int, Field(ge=1, le=200)] = 24,
) -> Series:
    """Report usage, cost and latency in equal steps, of which the last holds the present."""
    await call.services.runners.caught_up()
    return await series.series(call.services.database, call.caller.scope, step, steps)
