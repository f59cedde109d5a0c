"""Creating, finding, changing and ending stacks."""

from functools import partial

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.sandbox import Outcome, State
from sandyard.model.stack import StackDryRun, StackExtension, StackInfo, StackRequest, StackResumption
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import Confirm, PageSize, PageToken, Wait
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import CREATED
from sandyard.server.store import stacks
from sandyard.server.store.idempotency import IdempotencyRecord

operations = Operations("stacks")


def _writes_files(body: StackRequest) -> Permission | None:
    return Permission.EXEC if any(service.copies for service in body.services.values()) else None


def _without_published_ports(body: StackRequest) -> list[object]:
    """A caller that repeats a request, as after an approval, may listen on other ports by then."""
    published = {"services": {"__all__": {"ports": {"__all__": {"published"}}}}}
    return [body.model_dump(exclude_defaults=True, exclude=published)]


async def _started(call: Call, stack_id: str, wait: float) -> StackInfo:
    info = await call.services.stacks.describe(call.caller, stack_id, wait)
    if info.failure and not all(each.sandbox.ready_at for each in info.services.values()):
        raise info.unusable().after_acting()
    return info


@operations.add(
    "POST /v1/stacks",
    Permission.CREATE,
    also_needs=_writes_files,
    output=CREATED,
    replay=Replay(
        "stack create",
        _without_published_ports,
        lambda call, earlier, wait: _started(call, earlier.result, wait),
        records_first=True,
    ),
)
async def create_stack(call: Call, body: StackRequest, wait: Wait = 30, confirm: Confirm = False) -> StackInfo:
    """Create a stack: a sandbox for each service, with the networks and volumes between them.

    The answer comes once every service has started and is healthy, or after `wait` seconds with it still on its way.
    If one fails to, they all end. `copies` need the permission `exec`.
    """
    return await _started(
        call, await call.services.stacks.create(call.context, body, call.fleet(), confirm=confirm), wait
    )


@operations.add("POST /v1/stacks/dry-run", Permission.CREATE)
async def dry_run_stack(call: Call, body: StackRequest) -> StackDryRun:
    """Say where a stack would go and what it would cost, or give the error that it would get. This changes nothing."""
    return await call.services.stacks.dry_run(call.caller, body, call.fleet())


@operations.add("GET /v1/stacks", Permission.READ)
async def list_stacks(
    call: Call, include_ended: bool = False, limit: PageSize = 50, page: PageToken = None
) -> Page[StackInfo]:
    """List stacks, newest first."""
    await call.services.runners.caught_up()
    search = partial(stacks.search, include_ended=include_ended, before=page, limit=limit)
    return await call.services.database.run(search, call.caller.tenant)


@operations.add("GET /v1/stacks/{stack}", Permission.READ)
async def describe_stack(call: Call, stack: str, wait: Wait = 0) -> StackInfo:
    """Describe a stack.

    With `wait`, the answer waits for a start, a change or a cleanup that is under way.
    """
    return await call.services.stacks.describe(call.caller, stack, wait)


@operations.add(
    "DELETE /v1/stacks/{stack}",
    Permission.CREATE,
    replay=Replay(
        "stack delete",
        lambda stack, outcome: [stack, outcome],
        lambda call, earlier, wait: call.services.stacks.describe(call.caller, earlier.result, wait),
        records_first=True,
    ),
)
async def delete_stack(call: Call, stack: str, outcome: Outcome = "deleted", wait: Wait = 30) -> StackInfo:
    """Delete a stack, with its networks and its own volumes.

    `outcome` becomes its final state. Nothing is left once `cleanup` is `confirmed`.
    """
    stack_id = await call.services.stacks.delete(call.context, stack, outcome)
    return await call.services.stacks.describe(call.caller, stack_id, wait)


async def _changed_before(call: Call, earlier: IdempotencyRecord, wait: float) -> StackInfo:
    return await call.services.stacks.changed(call.context, str(earlier.result), wait)


async def _resumed(call: Call, stack_id: str, wait: float) -> StackInfo:
    if (info := await call.services.stacks.changed(call.context, stack_id, wait)).state != State.READY:
        raise info.unusable().after_acting()
    return info


@operations.add(
    "POST /v1/stacks/{stack}/stop",
    Permission.CREATE,
    replay=Replay("stack stop", answer=_changed_before, records_first=True),
)
async def stop_stack(call: Call, stack: str, wait: Wait = 30) -> StackInfo:
    """End every service's processes, and keep their files and the stack's volumes for `retain`."""
    return await call.services.stacks.changed(call.context, await call.services.stacks.stop(call.context, stack), wait)


@operations.add(
    "POST /v1/stacks/{stack}/resume",
    Permission.CREATE,
    replay=Replay(
        "stack resume", answer=lambda call, earlier, wait: _resumed(call, earlier.result, wait), records_first=True
    ),
)
async def resume_stack(
    call: Call, stack: str, body: StackResumption, wait: Wait = 30, confirm: Confirm = False
) -> StackInfo:
    """Boot every stopped service again, in the order of their dependencies. If one fails to, they all stop."""
    stack_id = await call.services.stacks.resume(call.context, stack, body.ttl, call.fleet, confirm=confirm)
    return await _resumed(call, stack_id, wait)


@operations.add(
    "POST /v1/stacks/{stack}/extend",
    Permission.CREATE,
    replay=Replay("stack extend", answer=_changed_before, records_first=True),
)
async def extend_stack(
    call: Call, stack: str, body: StackExtension, wait: Wait = 30, confirm: Confirm = False
) -> StackInfo:
    """Let a stack live at least `ttl` from now."""
    stack_id = await call.services.stacks.extend(call.context, stack, body.ttl, call.fleet(), confirm=confirm)
    return await call.services.stacks.changed(call.context, stack_id, wait)
