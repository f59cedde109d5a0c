"""Every change to a sandbox's record, each with its event. These run inside a transaction."""

import math
import time
from dataclasses import replace
from decimal import Decimal

from sqlalchemy import Connection

from sandyard.backends.contract import Alive, Ended
from sandyard.model.errors import ErrorCode, RefusalError, SandyardError, Subtype
from sandyard.model.network import NetworkSetting
from sandyard.model.plane import Instance
from sandyard.model.process import ProcessStatus
from sandyard.model.request import TimeLimits
from sandyard.model.sandbox import BUG, RETENTION, TRANSITIONS, Cleanup, Clock, Failure, FailureCategory, State, moment
from sandyard.model.stack import WITH_STACK
from sandyard.model.units import format_size
from sandyard.server.control import admitting, dataset_work
from sandyard.server.control.admission.routing import explain
from sandyard.server.control.errors import not_found
from sandyard.server.control.router import Route
from sandyard.server.store import events, idempotency, images, keys, ledger, processes, sandboxes, stacks
from sandyard.server.store.events import Decision
from sandyard.server.store.ledger import Interval
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import Charges, Creation, DesiredState, SandboxRecord

_CLOCK_SKEW = 10  # between a provider's clock and ours


class IllegalTransitionError(Exception):
    pass


def load(db: Connection, sandbox_id: str) -> SandboxRecord:
    record = sandboxes.get(db, sandbox_id)
    assert record, f"{sandbox_id} has no record"
    return record


def resolve(db: Connection, tenant: str, reference: str) -> SandboxRecord:
    if record := sandboxes.resolve(db, tenant, reference):
        return record
    raise not_found("sandbox_not_found", f"there is no sandbox {reference[:80]!r}", "sandyard list")


def _save(db: Connection, record: SandboxRecord, kind: str, message: str, request_id: str | None) -> SandboxRecord:
    sandboxes.save(db, record)
    events.add(db, record, kind, message, request_id)
    return record


def _save_quietly(db: Connection, record: SandboxRecord) -> SandboxRecord:
    sandboxes.save(db, record)
    return record


def _move(db: Connection, old: State, record: SandboxRecord, message: str, request_id: str | None) -> SandboxRecord:
    if record.state not in TRANSITIONS.get(old, ()):
        raise IllegalTransitionError(f"{record.id} cannot go from {old} to {record.state}")
    return _save(db, record, "state", message, request_id)


def request(db: Connection, record: SandboxRecord, decision: Decision, route: Route, pool: str | None) -> SandboxRecord:
    """Add a new sandbox. One that has a backend at once is written only as placed, with the events of both states."""
    placed, message = _placed(record, route, pool) if route.placement else (record, None)
    sandboxes.add(db, placed)
    events.add(db, record, "state", f"requested by {record.owner}", record.request_id, decision)
    if not message:
        return enqueue(db, record.id, route)
    events.add(db, placed, "state", message, record.request_id)
    return placed


def enqueue(db: Connection, sandbox_id: str, route: Route) -> SandboxRecord:
    record = load(db, sandbox_id)
    if record.state.final:
        return record
    waiting = replace(record, waiting_for=route.waiting_for)
    return _save(db, waiting, "queued", f"waiting: {explain(route.verdicts)}", record.request_id)


def provision(db: Connection, sandbox_id: str, route: Route) -> SandboxRecord:
    """Give a waiting sandbox to its backend, unless it has ended or another has taken the slot meanwhile."""
    record = load(db, sandbox_id)
    if record.state.final or not route.still_has_room(db, record.created_at):
        return record
    assert route.placement
    try:
        admitting.check_start(db, route.entitlements.tenancy, route.placement, route.request.ttl, record.id)
    except RefusalError as refusal:
        return reject(db, sandbox_id, refusal)
    return _move(db, record.state, *_placed(record, route), record.request_id)


def reject(db: Connection, sandbox_id: str, refusal: RefusalError) -> SandboxRecord:
    """Fail a sandbox that was admitted, but not to the backend that it could have now."""
    decision = Decision(refusal.decision or "denied", refusal.rule)
    record = load(db, sandbox_id)
    events.add(db, record, "admission", refusal.message, record.request_id, decision)
    failure = Failure(category=FailureCategory.POLICY_DENIED, message=refusal.message, native={"rule": refusal.rule})
    return fail(db, sandbox_id, failure, Creation.NONE)


def _placed(record: SandboxRecord, route: Route, pool: str | None = None) -> tuple[SandboxRecord, str]:
    """Return the record as placed, and the event's message. With `pool`, its backend has made it already."""
    assert route.placement
    placement = route.placement
    creation = Creation.SENT
    message = f"given to backend {route.placement.backend}"
    if pool:  # a provider's bill would count its time in the pool, so its price is charged
        placement = placement.model_copy(update={"pool": pool, "provider_bills": False})
        creation = Creation.ANSWERED
        message += f", from the pool {pool}"
    if route.placement.fallback:
        message += f" as its fallback class {route.request.environment_class}"
    if passed_over := explain(route.verdicts):
        message += f" ({passed_over})"
    placed = replace(record, state=State.PROVISIONING, request=route.request, placement=placement, creation=creation)
    return placed, message


def leave_pool(db: Connection, sandbox_id: str) -> None:
    """Record that the pooled sandbox has been removed, and that a cold start follows."""
    record = load(db, sandbox_id)
    assert record.placement
    cold = replace(record, placement=record.placement.model_copy(update={"pool": None}), creation=Creation.SENT)
    _save(db, cold, "cold_start", f"the one from the pool {record.placement.pool} was of no use", record.request_id)


def _note_creation(db: Connection, sandbox_id: str, creation: Creation) -> SandboxRecord:
    return _save_quietly(db, replace(load(db, sandbox_id), creation=creation))


def requeue(db: Connection, sandbox_id: str, why: Failure) -> SandboxRecord:
    """Take a sandbox back from a backend that has made nothing of it."""
    record = _note_creation(db, sandbox_id, Creation.NONE)
    if record.state.final:
        return record
    message = f"taken back, with nothing made: {why.message}"
    return _move(db, record.state, replace(record, state=State.REQUESTED), message, record.request_id)


def fail(db: Connection, sandbox_id: str, failure: Failure, creation: Creation) -> SandboxRecord:
    _note_creation(db, sandbox_id, creation)
    return end(db, sandbox_id, State.FAILED, failure.message, failure=failure)


def begin_main(
    db: Connection, sandbox_id: str, instance: Instance, ttl: float, main: ProcessRecord | None
) -> ProcessRecord | None:
    """Record that a boot runs its caller's code before it is ready. Its time counts even if it never becomes so.

    Return the record of its main process, which a server that died may have written already.
    """
    record = load(db, sandbox_id)
    if record.state.final:
        raise record.info().unusable()
    sandboxes.save(db, replace(record, up_since=instance.expires_at - ttl, expires_at=instance.expires_at))
    if main and (earlier := processes.get(db, main.id)):
        return earlier
    for process in processes.running_in(db, sandbox_id):
        advance_process(db, process.cut_short(ProcessStatus.LOST, "its sandbox has restarted since"))
    if main:
        processes.add(db, main)
        events.add_command(db, main)
    return main


def restart_main(db: Connection, sandbox_id: str, instance: Instance, main: ProcessRecord) -> bool:
    """Record the next run of a main process. Return False if its boot is over, or about to be."""
    record = load(db, sandbox_id)
    if not record.up_since or record.is_stopping:
        return False
    if record.instance and record.state.up:
        changes = {"main_process_id": main.id, "restarts": instance.restarts}
        sandboxes.save(db, replace(record, instance=record.instance.model_copy(update=changes)))
    processes.add(db, main)
    events.add_command(db, main)
    return True


def halts_stack(record: SandboxRecord) -> bool:
    """Return whether a sandbox is stopped though nobody asked for that. The rest of its stack must then stop too."""
    return record.state == State.STOPPED and not record.desired_state and bool(record.failure or record.expired_by)


def _stop_together(db: Connection, record: SandboxRecord) -> SandboxRecord:
    """Stop the services of a stack that one of them has halted. One that is booting is stopped once it is ready."""
    members = [record, *stacks.others(db, record)]
    if record.member and (cause := next(filter(halts_stack, members), None)) and cause.member:
        why = f"its stack's service {cause.member.service} has stopped"
        stop = DesiredState(action="stop", why=why, clock=cause.expired_by, at=time.time())
        running = [each for each in members if each.state.up and not each.is_stopping]
        stacks.announce_change(db, [set_desired_state(db, each, stop) for each in running])
        return load(db, record.id)
    return record


def become_ready(db: Connection, sandbox_id: str, instance: Instance, ttl: float) -> SandboxRecord:
    """Record that a create or a resume has succeeded. A sandbox that was ended meanwhile stays so."""
    record = load(db, sandbox_id)
    if record.state.final:
        return _note_creation(db, sandbox_id, Creation.ANSWERED)
    if instance.image_digest:
        images.note_use(db, record.tenant, instance.image_digest)
    ready = replace(
        record,
        state=State.READY,
        creation=Creation.ANSWERED,
        instance=instance,
        ready_at=record.ready_at or instance.expires_at - ttl,
        up_since=instance.expires_at - ttl,
        expires_at=instance.expires_at,
        ttl_left=None,
        retained_until=None,
        expired_by=None,
        failure=None,
    )
    message = f"ready until {_when(instance.expires_at)}"
    if record.desired_state:
        return _stop_together(db, _reach(db, record, ready, f"resumed, and {message}"))
    return _reach(db, record, ready, message)


def set_desired_state(db: Connection, record: SandboxRecord, desired: DesiredState) -> SandboxRecord:
    _withdraw_desired_state(db, record)
    if desired.terms and desired.terms.on_expiry == "stop":  # its ttl may run out before that state is reached
        record = replace(record, request=record.request.model_copy(update={"on_expiry": "stop"}))
    message = f"to {desired.action}: {desired.why}"
    return _save(db, replace(record, desired_state=desired), "pending", message, desired.request_id)


def _reach(db: Connection, old: SandboxRecord, new: SandboxRecord, message: str) -> SandboxRecord:
    request_id = old.desired_state.request_id if old.desired_state else old.request_id
    if old.desired_state and request_id:
        idempotency.settle(db, old.tenant, request_id, "done", None)
    new = replace(new, desired_state=None)
    if new.state == old.state:
        sandboxes.save(db, new)
    else:
        _move(db, old.state, new, message, request_id)
    terms = old.desired_state.terms if old.desired_state else None
    return update_lifetime(db, new, terms, request_id) if terms else new


def _withdraw_desired_state(db: Connection, record: SandboxRecord) -> None:
    """Release the request ID of a pending change that can no longer have an effect."""
    if record.desired_state and record.desired_state.request_id:
        idempotency.remove(db, record.tenant, record.desired_state.request_id)


def advance_process(db: Connection, process: ProcessRecord) -> ProcessRecord:
    """Save a process's progress. If its end is on record already, return that instead."""
    if not processes.save(db, process):
        return processes.refreshed(db, process)
    if not process.running:
        events.add_command(db, process)
    return process


def _go_down(db: Connection, record: SandboxRecord, at: float, why: str, *, on_request: bool) -> SandboxRecord:
    """End a sandbox's processes and usage. Only a caller's request cancels them; else they may have ended unseen."""
    for process in processes.running_in(db, record.id):
        advance_process(db, process.cut_short(ProcessStatus.CANCELLED if on_request else ProcessStatus.LOST, why))
    for asked in idempotency.pending(db, record.id, "extend"):
        idempotency.remove(db, asked.tenant, asked.request_id)
    if record.request.inherit_auth:
        keys.end_inherited(db, record.id)
    return replace(_close_interval(db, record, at), up_since=None, promised_until=None, busy=False)


def _close_interval(db: Connection, record: SandboxRecord, at: float) -> SandboxRecord:
    if not (record.up_since and (placement := record.placement)):
        return record
    ledger.add(db, replace(ledger.open_interval(record, at), settled=not placement.provider_bills))
    seconds = record.up_for(at)
    return replace(record, used=record.used + seconds, charges=record.charges.plus(placement, seconds))


def note_bill(db: Connection, sandbox_id: str, bill: tuple[Decimal, str] | None) -> SandboxRecord:
    """Record a provider's bill. With none yet, schedule the next query, less and less often."""
    record, now = load(db, sandbox_id), time.time()
    placement, ended_at = record.placement, record.ended_at
    assert placement and ended_at
    if not record.bill_at:  # another server has been told
        return record
    if not bill:
        waited = now - ended_at
        return _save_quietly(db, replace(record, bill_at=now + min(waited, 3600) if waited < RETENTION else None))
    ledger.restate(db, Interval(record.id, record.tenant, placement.backend, ended_at, ended_at, True, *bill, True))
    billed = replace(record, bill_at=None, charges=Charges(amounts={bill[1]: bill[0]}, from_provider=True))
    return _save(db, billed, "billed", f"its provider charges {bill[0]:f} {bill[1]}", None)


def set_paused(db: Connection, sandbox_id: str, deadline: float) -> SandboxRecord:
    record = load(db, sandbox_id)
    if not record.desired_state:
        return record
    record = extend(db, sandbox_id, deadline, record.desired_state.request_id)
    assert record.desired_state
    state = State.PAUSED if record.desired_state.action == "pause" else State.READY
    return _reach(db, record, replace(record, state=state), "paused" if state == State.PAUSED else "resumed")


def become_stopped(db: Connection, sandbox_id: str) -> SandboxRecord:
    record, now = load(db, sandbox_id), time.time()
    if not (desired := record.desired_state):
        return record
    why = desired.failure.message if desired.failure else "its sandbox was stopped first"
    stopped = replace(
        _go_down(db, record, desired.at or now, why, on_request=not (desired.clock or desired.failure)),
        failure=desired.failure,
        state=State.STOPPED,
        ttl_left=max((record.expires_at or 0) - (desired.at or now), 0),
        expires_at=None,
        retained_until=now + record.request.retain,
        expired_by=desired.clock,
    )
    message = f"stopped; its files are kept until {_when(now + record.request.retain)}"
    others = stacks.others(db, record)
    if all(other.state == State.STOPPED for other in others):  # the clocks of the last to stop are the stack's
        for other in others:
            sandboxes.save(db, replace(other, ttl_left=stopped.ttl_left, retained_until=stopped.retained_until))
    return _stop_together(db, _reach(db, record, stopped, message))


def stay_stopped(db: Connection, sandbox_id: str, failure: Failure) -> SandboxRecord:
    record = load(db, sandbox_id)
    if not record.desired_state:
        return record
    message = f"sandbox {record.id} could not be resumed, and stays stopped: {failure.message}"
    is_bug = failure.native == BUG
    code = ErrorCode.INTERNAL if is_bug else ErrorCode.UNAVAILABLE
    subtype: Subtype = "bug" if is_bug else failure.category.value
    error = SandyardError(code, subtype, message, retryable=not is_bug, sandbox_id=record.id)
    error.details["failure"] = failure.model_dump(mode="json")
    if request_id := record.desired_state.request_id:
        idempotency.settle(db, record.tenant, request_id, "failed", error.info().model_dump(mode="json"))
    down = _go_down(db, record, time.time(), "its sandbox stayed stopped", on_request=False)
    down = replace(down, desired_state=None, expires_at=None)
    if record.member and not request_id:  # its whole stack was to resume
        down = replace(down, failure=failure)
    return _stop_together(db, _save(db, down, "resume_failed", failure.message, request_id))


def _expire(
    db: Connection, record: SandboxRecord, clock: Clock, at: float, why: str, *, may_stop: bool
) -> SandboxRecord:
    if may_stop and record.state.up and record.request.on_expiry == "stop":
        return set_desired_state(db, record, DesiredState(action="stop", why=why, clock=clock, at=at))
    return end(db, record.id, State.EXPIRED, why, at=at, clock=clock)


def expire_by_clock(db: Connection, sandbox_id: str, at: float, clock: Clock) -> SandboxRecord:
    """Expire a sandbox by the server's own clock, unless an extension or another change is pending."""
    record = load(db, sandbox_id)
    if record.desired_state and (record.state == State.STOPPED or record.desired_state.action == "stop"):
        return record
    if clock == "retain" and any(other.state.up or other.desired_state for other in stacks.others(db, record)):
        return _save_quietly(db, replace(record, retained_until=time.time() + record.request.retain))
    if clock == "ttl":
        asked = (each.result for each in idempotency.pending(db, sandbox_id, "extend"))
        if any(isinstance(deadline, float) and deadline > time.time() for deadline in asked):
            return record
        why = "its ttl ran out, and the server ended it"
        return _expire(db, record, clock, record.expires_at or at, why, may_stop=True)
    return record if record.busy else _expire(db, record, clock, at, f"its {clock} ran out", may_stop=True)


def _is_worth_keeping(record: SandboxRecord) -> bool:
    """Return whether to stop an interrupted sandbox. One that was made for a build has nobody to resume it."""
    return bool(record.state.up and record.offers("stop") and not record.grant.supplies.serves)


def note_end(db: Connection, sandbox_id: str, found: Alive | Ended | None, *, may_stop: bool = True) -> SandboxRecord:
    """Record that a sandbox has ended by itself. `found` is what its backend said of it."""
    record = load(db, sandbox_id)
    if may_stop and record.is_stopping:  # its files may be there to keep
        return record
    if isinstance(found, Ended) and found.or_deadline and (found.at or 0) > (record.expires_at or 0) - _CLOCK_SKEW:
        found = Ended(None, None)
    if isinstance(found, Ended) and not found.failure:
        at = found.at or min(record.expires_at or time.time(), time.time())
        return _expire(db, record, "ttl", at, "its ttl ran out", may_stop=may_stop)
    was_to_stop = may_stop and record.state.up and record.request.on_expiry == "stop"
    due = record.expires_at
    if isinstance(found, Ended) and found.only_files and was_to_stop and due and due < time.time():
        return _expire(db, record, "ttl", due, "its ttl ran out, and only its files were found", may_stop=True)
    if may_stop and isinstance(found, Ended) and found.failure and found.interrupted and _is_worth_keeping(record):
        at = min(found.at or time.time(), record.expires_at or math.inf)
        stop = DesiredState(action="stop", why=found.failure.message, at=at, failure=found.failure)
        return set_desired_state(db, record, stop)
    gone = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message="its backend no longer has it")
    at, failure = (found.at or time.time(), found.failure or gone) if isinstance(found, Ended) else (time.time(), gone)
    return end(db, sandbox_id, State.FAILED, failure.message, failure=failure, at=at)


def set_network(
    db: Connection, record: SandboxRecord, setting: NetworkSetting, request_id: str, why: Decision
) -> SandboxRecord:
    changes = {"network": setting.mode, "allow": setting.allow or None, "deny": setting.deny}
    request = record.request.model_copy(update=changes)
    record = _save_quietly(db, replace(record, request=request))
    words = [f"network {setting.mode}", *setting.allow]
    if setting.deny:
        words += ["but not", *setting.deny]
    events.add(db, record, "network", " ".join(words), request_id, why)
    return record


def set_disk(db: Connection, sandbox_id: str, size: int, request_id: str, *, applied: bool) -> SandboxRecord:
    """Hold the quota for a disk's new size, or record that the size has been `applied`."""
    record = load(db, sandbox_id)
    assert record.placement and record.instance
    held = record.placement.size.model_copy(update={"disk": size})
    record = replace(record, placement=record.placement.model_copy(update={"size": held}))
    if not applied:
        return _save_quietly(db, record)
    assert record.instance
    instance = record.instance.model_copy(update={"limits": record.instance.limits.model_copy(update={"disk": size})})
    grown = replace(record, instance=instance, request=record.request.model_copy(update={"disk": size}))
    return _save(db, grown, "resized", f"its disk is {format_size(size)}", request_id)


def note_denial(db: Connection, sandbox_id: str, message: str) -> None:
    if (record := sandboxes.get(db, sandbox_id)) and record.cleanup != Cleanup.CONFIRMED:
        events.add(db, record, "denial", message, None)


def finish_extensions(db: Connection, sandbox_id: str, enforced: float) -> SandboxRecord:
    """Settle each request for a deadline that the backend now has."""
    for asked in idempotency.pending(db, sandbox_id, "extend"):
        if isinstance(asked.result, float) and asked.result <= enforced:
            idempotency.settle(db, asked.tenant, asked.request_id, "done", asked.result)
            extend(db, sandbox_id, asked.result, asked.request_id)
    return load(db, sandbox_id)


def finish_renewal(db: Connection, sandbox_id: str, enforced: float) -> SandboxRecord:
    """Record a renewed deadline. It gets no event, since a busy sandbox is renewed every minute."""
    if (record := load(db, sandbox_id)).renewal:
        return _save_quietly(db, replace(record, expires_at=max(record.expires_at or 0, enforced)))
    return record


def extend(db: Connection, sandbox_id: str, deadline: float, request_id: str | None) -> SandboxRecord:
    record = load(db, sandbox_id)
    if not record.state.up or deadline <= (record.expires_at or 0):
        return record
    return _save(db, replace(record, expires_at=deadline), "extended", f"extended to {_when(deadline)}", request_id)


def update_lifetime(db: Connection, record: SandboxRecord, terms: TimeLimits, request_id: str | None) -> SandboxRecord:
    """Change a sandbox's lifetime. After a shortening its backend keeps the later deadline, so that stays reserved."""
    changes = terms.model_dump(exclude={"ttl"}, exclude_none=True)
    if terms.ttl is not None and record.request.renew_ttl:
        changes["renew_ttl"] = False
    new = replace(record, request=record.request.model_copy(update=changes))
    if record.retained_until and terms.retain:
        new = replace(new, retained_until=time.time() + terms.retain)
    if terms.ttl is not None and (deadline := time.time() + terms.ttl) < (record.expires_at or 0):
        new = replace(new, expires_at=deadline, promised_until=record.deadline)
        _save(db, new, "shortened", f"shortened to {_when(deadline)}", request_id)
    elif new != record:
        sandboxes.save(db, new)
    return new


def end(
    db: Connection,
    sandbox_id: str,
    state: State,
    message: str,
    *,
    failure: Failure | None = None,
    at: float | None = None,
    clock: Clock | None = None,
    request_id: str | None = None,
) -> SandboxRecord:
    """Record a sandbox's end, unless it has one already. The rest of its stack ends with it."""
    record = load(db, sandbox_id)
    if record.state.final:
        return record
    ended = _end_one(db, record, state, message, failure, at or time.time(), clock, request_id)
    if record.member:
        message = f"its stack's service {record.member.service} ended: {message}"
        shared = failure and Failure(category=failure.category, message=message, native=WITH_STACK)
        others = stacks.others(db, record)
        for other in others:
            _end_one(db, other, state, message, shared, time.time(), clock, request_id)
        stacks.announce_change(db, others, have_ended=True)
    return ended


def end_stack(db: Connection, stack_id: str, state: State, message: str, request_id: str) -> None:
    live = [record for record in stacks.members(db, stack_id) if not record.state.final]
    never_ran = state == State.SUCCEEDED and any(record.state.starting for record in live)
    for record in live:
        _end_one(db, record, State.CANCELLED if never_ran else state, message, None, time.time(), None, request_id)
    stacks.announce_change(db, live, have_ended=True)


def _end_one(
    db: Connection,
    record: SandboxRecord,
    state: State,
    message: str,
    failure: Failure | None,
    at: float,
    clock: Clock | None,
    request_id: str | None,
) -> SandboxRecord:
    if state == State.EXPIRED and record.state.starting:  # its stack's time ran out before it was ready
        state, failure = State.FAILED, Failure(category=FailureCategory.STARTUP_TIMEOUT, message=message)
    _withdraw_desired_state(db, record)
    ended = replace(
        _go_down(db, record, at, f"its sandbox ended first ({state})", on_request=bool(request_id)),
        state=state,
        cleanup=Cleanup.PENDING,
        failure=failure,
        desired_state=None,
        retained_until=None,
        expired_by=clock,
        ended_at=at,
    )
    return dataset_work.at_end(db, _move(db, record.state, ended, message, request_id))


def note_cleanup(
    db: Connection, sandbox_id: str, cleanup: Cleanup, message: str, creation: Creation | None
) -> SandboxRecord:
    record = load(db, sandbox_id)
    noted = replace(record, cleanup=cleanup, creation=creation or record.creation)
    made = record.creation != Creation.NONE and record.placement and record.placement.provider_bills
    if made and cleanup == Cleanup.CONFIRMED and record.cleanup != Cleanup.CONFIRMED:
        noted = replace(noted, bill_at=time.time())
    return record if noted == record else _save(db, noted, "cleanup", message, None)


def _when(timestamp: float) -> str:
    return moment(timestamp).isoformat(timespec="seconds")
