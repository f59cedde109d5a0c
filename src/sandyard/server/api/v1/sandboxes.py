"""Creating, finding, changing and ending sandboxes."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Annotated

from pydantic import Field

from sandyard.model.access import Permission
from sandyard.model.base import Model, Page
from sandyard.model.capabilities import DryRun, Report
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.mounts import Decision
from sandyard.model.request import AttachRequest, Extension, Pause, Resumption, SandboxRequest, TimeLimits
from sandyard.model.sandbox import BootInfo, Event, Outcome, Receipt, SandboxInfo, SandboxLoad, Selection, State
from sandyard.model.validation import Label, parse
from sandyard.server.api.call import Call
from sandyard.server.api.forwarding import Subject
from sandyard.server.api.inputs import Confirm, ConfirmKey, PageSize, PageToken, Wait
from sandyard.server.api.operation import Fingerprint, Operations, Replay
from sandyard.server.api.outputs import CREATED
from sandyard.server.control.idempotency import BULK_DELETE
from sandyard.server.node import inspecting
from sandyard.server.node.report import report_of
from sandyard.server.store import events, sandboxes
from sandyard.server.store.idempotency import IdempotencyRecord

operations = Operations("sandboxes")


class Filter(Model):
    """Only the sandboxes that match all of this are chosen."""

    state: list[State] | None = Field(default=None, description="Any of these states.")
    label: list[str] | None = Field(default=None, max_length=64, description="KEY=VALUE.")
    task_id: str | None = None
    owner: str | None = None

    def selection(self) -> Selection:
        pairs = self.label or []
        if any("=" not in pair for pair in pairs):
            raise invalid("label: write KEY=VALUE")
        labels = dict(pair.split("=", 1) for pair in pairs)
        if len(labels) < len(set(pairs)):
            raise invalid("label: a key is given with two values, and no sandbox can have both")
        return parse(
            Selection, {"state": self.state or [], "labels": labels, "task_id": self.task_id, "owner": self.owner}
        )


async def _first_mount(call: Call) -> Subject | None:
    """A sandbox with datasets or volumes is made by the server that has them."""
    if not await call.body():
        return None
    with suppress(ValueError, SandyardError):  # the operation says what is wrong with it
        asked = SandboxRequest.model_validate(await call.json())
        if asked.datasets:
            return Subject("dataset", asked.datasets[0].name)
        if asked.volumes:
            return Subject("volume", asked.volumes[0].name)
    return None


async def _started(call: Call, sandbox_id: str, wait: float) -> SandboxInfo:
    info = await call.services.sandboxes.started(sandbox_id, wait)
    if info.failure and not info.ready_at:
        raise info.unusable().after_acting()
    return info


async def _started_before(call: Call, earlier: IdempotencyRecord, wait: float) -> SandboxInfo:
    return await _started(call, str(earlier.sandbox_id), wait)


@operations.add(
    "POST /v1/sandboxes",
    Permission.CREATE,
    output=CREATED,
    replay=Replay("create", answer=_started_before, records_first=True),
    subject=_first_mount,
)
async def create_sandbox(
    call: Call,
    body: SandboxRequest,
    wait: Wait = 30,
    confirm: Confirm = False,
    confirm_inherit_auth: ConfirmKey = False,
) -> SandboxInfo:
    """Create a sandbox.

    The answer comes once it is ready, or after `wait` seconds with it still on its way.
    """
    sandbox_id = await call.services.sandboxes.create(
        call.context, body, call.fleet, confirm=confirm, confirm_key=confirm_inherit_auth
    )
    return await _started(call, sandbox_id, wait)


@operations.add(
    "POST /v1/sandboxes/{sandbox}/fork",
    Permission.CREATE,
    Permission.EXEC,
    output=CREATED,
    replay=Replay("fork", answer=_started_before),
)
async def fork_sandbox(
    call: Call,
    sandbox: str,
    body: SandboxRequest,
    wait: Wait = 30,
    confirm: Confirm = False,
    confirm_inherit_auth: ConfirmKey = False,
) -> SandboxInfo:
    """Create a sandbox with the files and settings of another.

    The body has the settings that are to differ. The fork has none of the other's processes, secrets or mounts.
    """
    fork_id = await call.services.snapshots.fork(
        call.context, sandbox, body, call.fleet(), confirm=confirm, confirm_key=confirm_inherit_auth
    )
    return await _started(call, fork_id, wait)


@operations.add(
    "POST /v1/attach",
    Permission.CREATE,
    Permission.ADMIN,
    output=CREATED,
    replay=Replay("attach", answer=_started_before),
)
async def attach_sandbox(call: Call, body: AttachRequest, wait: Wait = 30, confirm: Confirm = False) -> SandboxInfo:
    """Use something that already runs on a backend as a sandbox. This needs an admin of all tenants.

    It is ready once a file and a command have worked in it. By default it is left running when the sandbox ends.
    """
    sandbox_id = await call.services.sandboxes.attach(call.context, body, call.fleet, confirm=confirm)
    return await _started(call, sandbox_id, wait)


@operations.add("POST /v1/dry-run", Permission.CREATE, subject=_first_mount)
async def dry_run(call: Call, body: SandboxRequest) -> DryRun:
    """Say where a create would go and why, or give the error that it would get. This changes nothing."""
    return await call.services.scheduler.dry_run(call.caller, body, call.fleet())


@operations.add("GET /v1/sandboxes", Permission.READ)
async def list_sandboxes(
    call: Call,
    wanted: Filter,
    include_ended: bool = False,
    search: Annotated[Label | None, Field(description="A part of the name or the ID.")] = None,
    oldest_first: bool = False,
    limit: PageSize = 200,
    page: PageToken = None,
) -> Page[SandboxInfo]:
    """List sandboxes, by default newest first.

    With neither `state` nor `include_ended`, only live ones are listed.
    """
    selection = wanted.selection().model_copy(update={"include_ended": include_ended})
    await call.services.runners.caught_up()
    query = partial(sandboxes.search, before=page, limit=limit, text=search, oldest_first=oldest_first)
    return await call.services.database.run(query, call.caller.tenant, selection)


async def _all_cleaned_up(call: Call, ids: list[str], wait: float) -> Page[SandboxInfo]:
    ended = await asyncio.gather(*(call.services.sandboxes.cleaned_up(sandbox_id, wait) for sandbox_id in ids))
    return Page[SandboxInfo](items=ended)


@operations.add(
    "DELETE /v1/sandboxes",
    Permission.CREATE,
    replay=Replay(
        BULK_DELETE,
        lambda wanted: [wanted.selection().model_dump(mode="json", exclude_defaults=True)],
        lambda call, earlier, wait: _all_cleaned_up(call, earlier.result, wait),
        records_first=True,
    ),
)
async def delete_sandboxes(call: Call, wanted: Filter, everything: bool = False, wait: Wait = 30) -> Page[SandboxInfo]:
    """Delete the sandboxes that match, at most 10,000.

    With no filter, `everything` must be set. A repeat is about the same sandboxes, whichever match by then.
    """
    selection = wanted.selection()
    if selection.is_everything and not everything:
        raise invalid("give a filter, or say that everything is to be deleted")
    return await _all_cleaned_up(call, await call.services.sandboxes.delete_all(call.context, selection), wait)


@operations.add("GET /v1/sandboxes/{sandbox}/report", Permission.READ)
async def report_on_sandbox(call: Call, sandbox: str) -> Report:
    """Say what isolates a sandbox, what ends it, and which risks remain."""
    record = await call.services.sandboxes.current(call.caller, sandbox)
    return report_of(record, call.services.runners.of(record.id).assurances(record))


@operations.add("GET /v1/sandboxes/{sandbox}/boot", Permission.READ)
async def describe_boot(call: Call, sandbox: str) -> BootInfo:
    """Describe a sandbox's current boot. This fails unless the server is connected to the sandbox."""
    return await inspecting.describe_boot(call.services.runners, call.caller, sandbox)


@operations.add("GET /v1/sandboxes/{sandbox}/load", Permission.READ)
async def measure_load(call: Call, sandbox: str) -> SandboxLoad:
    """Measure a sandbox's use of CPU, memory and disk, which takes a fifth of a second."""
    return await inspecting.measure_load(call.services.runners, call.caller, sandbox)


@operations.add("GET /v1/sandboxes/{sandbox}", Permission.READ)
async def describe_sandbox(call: Call, sandbox: str, wait: Wait = 0) -> SandboxInfo:
    """Describe a sandbox.

    With `wait`, the answer waits for a change or a cleanup that is under way.
    """
    return await call.services.mounts.settled(await call.services.sandboxes.describe(call.caller, sandbox, wait), wait)


async def _cleaned_up(call: Call, sandbox_id: str, wait: float) -> SandboxInfo:
    return await call.services.mounts.settled(await call.services.sandboxes.cleaned_up(sandbox_id, wait), wait)


@operations.add(
    "DELETE /v1/sandboxes/{sandbox}",
    Permission.CREATE,
    also_needs=lambda work: Permission.DATA if work in ("commit", "discard") else None,
    replay=Replay(
        "delete",
        lambda sandbox, outcome, work: [sandbox, outcome, work] if work else [sandbox, outcome],
        lambda call, earlier, wait: _cleaned_up(call, earlier.sandbox_id, wait),
        records_first=True,
    ),
)
async def delete_sandbox(
    call: Call,
    sandbox: str,
    outcome: Outcome = "deleted",
    work: Decision | None = None,
    wait: Wait = 30,
    timed_out: Annotated[bool, Field(description="Its outcome is `failed` because its work ran out of time.")] = False,
) -> SandboxInfo:
    """Delete a sandbox.

    `outcome` becomes its final state. Nothing is left once `cleanup` is `confirmed`. `work` decides on its writable
    datasets, also after its end, and needs the permission `data`. With `later`, that decision can wait until the
    recovery deadline.
    """
    sandbox_id = await call.services.sandboxes.delete(call.context, sandbox, outcome, work, timed_out=timed_out)
    return await _cleaned_up(call, sandbox_id, wait)


async def _changed_before(call: Call, earlier: IdempotencyRecord, wait: float) -> SandboxInfo:
    return await call.services.sandboxes.changed(call.context, str(earlier.sandbox_id), wait)


def _change(kind: str, fingerprint: Fingerprint = "path and body") -> Replay:
    return Replay(kind, fingerprint, _changed_before, records_first=True)


def _same_extension(sandbox: str, body: Extension) -> list[object]:
    return [sandbox, body.ttl, "exact"] if body.exact else [sandbox, body.ttl]


def _same_switch(sandbox: str, body: Pause | Resumption) -> list[object]:
    return [sandbox, body.ttl, body.lifetime] if body.lifetime else [sandbox, body.ttl]


@operations.add("POST /v1/sandboxes/{sandbox}/extend", Permission.CREATE, replay=_change("extend", _same_extension))
async def extend_sandbox(
    call: Call, sandbox: str, body: Extension, wait: Wait = 30, confirm: Confirm = False
) -> SandboxInfo:
    """Let a sandbox live at least `ttl` from now, and with `exact` no longer."""
    sandbox_id = await call.services.sandboxes.extend(
        call.context, sandbox, body.ttl, call.fleet(), exact=body.exact, confirm=confirm
    )
    return await call.services.sandboxes.changed(call.context, sandbox_id, wait)


@operations.add("POST /v1/sandboxes/{sandbox}/lifetime", Permission.CREATE, replay=_change("lifetime update"))
async def update_lifetime(call: Call, sandbox: str, body: TimeLimits, wait: Wait = 30) -> SandboxInfo:
    """Shorten a sandbox's lifetime, or change how long its files are kept once it is stopped.

    The server enforces a shorter lifetime. While none is running, the backend's earlier deadline holds.
    """
    sandbox_id = await call.services.sandboxes.amend(call.context, sandbox, body)
    return await call.services.sandboxes.changed(call.context, sandbox_id, wait)


@operations.add(
    "POST /v1/sandboxes/{sandbox}/stop", Permission.CREATE, replay=_change("stop", lambda sandbox: [sandbox, None])
)
async def stop_sandbox(call: Call, sandbox: str, wait: Wait = 30) -> SandboxInfo:
    """End a sandbox's processes, and keep its files for `retain`."""
    return await call.services.sandboxes.switch(call.context, sandbox, "stop", call.fleet, wait)


@operations.add("POST /v1/sandboxes/{sandbox}/pause", Permission.CREATE, replay=_change("pause", _same_switch))
async def pause_sandbox(
    call: Call, sandbox: str, body: Pause, wait: Wait = 30, confirm: Confirm = False
) -> SandboxInfo:
    """Hold a sandbox's processes still. Its ttl runs on."""
    return await call.services.sandboxes.switch(
        call.context, sandbox, "pause", call.fleet, wait, body.ttl, body.lifetime, confirm=confirm
    )


@operations.add("POST /v1/sandboxes/{sandbox}/resume", Permission.CREATE, replay=_change("resume", _same_switch))
async def resume_sandbox(
    call: Call, sandbox: str, body: Resumption, wait: Wait = 30, confirm: Confirm = False
) -> SandboxInfo:
    """Let a paused sandbox go on, or boot a stopped one again."""
    return await call.services.sandboxes.switch(
        call.context, sandbox, "resume", call.fleet, wait, body.ttl, body.lifetime, confirm=confirm
    )


@operations.add("GET /v1/events", Permission.READ)
async def list_events(
    call: Call,
    sandbox: str | None = None,
    task_id: Label | None = None,
    commands: Annotated[bool, Field(description="Also give the start and the end of each command.")] = False,
    kind: Annotated[Label | None, Field(alias="type")] = None,
    newest_first: bool = False,
    wait: Wait = 0,
    limit: PageSize = 1000,
    page: PageToken = None,
) -> Page[Event]:
    """List events, oldest first.

    To follow them, pass the last `event_id` as `page`, and `wait` for more.
    """
    sandbox_id = (await call.services.sandboxes.current(call.caller, sandbox)).id if sandbox else None
    find = partial(events.search, commands=commands, after=page or 0, limit=limit, kind=kind, newest_first=newest_first)
    database = call.services.database
    deadline = time.monotonic() + wait
    with database.listening() as news:
        while True:
            news.clear()
            found = await database.run(find, call.caller.tenant, sandbox_id, task_id)
            if found.items or (left := deadline - time.monotonic()) <= 0:
                return found
            await asyncio.sleep(0.05)  # others' events must not keep this busy
            with suppress(TimeoutError):
                await asyncio.wait_for(news.wait(), left)


@operations.add("GET /v1/requests/{request_id}", Permission.READ)
async def describe_request(call: Call, request_id: str) -> Receipt:
    """Say what became of the request that had this ID."""
    await call.services.runners.caught_up()
    return await call.services.requests.receipt(call.caller, request_id)
