"""Every change to a sandbox's record, each with its event. These run inside a transaction."""

import time
from dataclasses import replace
from decimal import Decimal

from sqlalchemy import Connection

from sandyard.admission.routing import explain
from sandyard.backends.contract import Ended
from sandyard.lifecycle import reserving, work
from sandyard.lifecycle.router import Route
from sandyard.model.errors import ErrorCode, Hint, RefusalError, SandyardError
from sandyard.model.network import NetworkSetting
from sandyard.model.plane import Instance
from sandyard.model.process import ProcessStatus
from sandyard.model.request import Amendment
from sandyard.model.sandbox import RETENTION, TRANSITIONS, Cleanup, Clock, Failure, FailureCategory, State, moment
from sandyard.model.units import format_size
from sandyard.store import events, images, keys, ledger, operations, processes, sandboxes
from sandyard.store.events import Decision
from sandyard.store.ledger import Interval
from sandyard.store.processes import ProcessRecord
from sandyard.store.records import Charges, Creation, Goal, SandboxRecord


class IllegalTransitionError(Exception):
    pass


def load(db: Connection, sandbox_id: str) -> SandboxRecord:
    record = sandboxes.get(db, sandbox_id)
    assert record, f"{sandbox_id} has no record"
    return record


def resolve(db: Connection, tenant: str, reference: str) -> SandboxRecord:
    if record := sandboxes.resolve(db, tenant, reference):
        return record
    hint = Hint(action="list", command="sandyard list")
    raise SandyardError(ErrorCode.NOT_FOUND, "sandbox_not_found", f"there is no sandbox {reference[:80]!r}", hint=hint)


def _save(db: Connection, record: SandboxRecord, kind: str, message: str, request_id: str | None) -> SandboxRecord:
    sandboxes.save(db, record)
    events.add(db, record, kind, message, request_id)
    return record


def _move(db: Connection, old: State, record: SandboxRecord, message: str, request_id: str | None) -> SandboxRecord:
    if record.state not in TRANSITIONS.get(old, ()):
        raise IllegalTransitionError(f"{record.id} cannot go from {old} to {record.state}")
    return _save(db, record, "state", message, request_id)


def check_name(db: Connection, tenant: str, name: str | None) -> None:
    if name and (other := sandboxes.resolve(db, tenant, name)) and not other.state.final:
        message = f"the live sandbox {other.id} is already named {name!r}; use it, delete it or choose another name"
        raise SandyardError(ErrorCode.CONFLICT, "name_in_use", message, details={"holder": other.id})


def request(db: Connection, record: SandboxRecord, decision: Decision, route: Route, pool: str | None) -> None:
    """One that has a backend at once is written only as placed, with the events of both states."""
    placed, message = _placed(record, route, pool) if route.placement else (record, None)
    sandboxes.add(db, placed)
    events.add(db, record, "state", f"requested by {record.owner}", record.request_id, decision)
    if message:
        events.add(db, placed, "state", message, record.request_id)
    else:
        enqueue(db, record.id, route)


def enqueue(db: Connection, sandbox_id: str, route: Route) -> SandboxRecord:
    record = load(db, sandbox_id)
    if record.state.final:
        return record
    waiting = replace(record, waiting_for=route.waiting_for)
    return _save(db, waiting, "queued", f"waiting: {explain(route.verdicts)}", record.request_id)


def provision(db: Connection, sandbox_id: str, route: Route) -> SandboxRecord:
    """Does nothing if it was ended, or another took the place, meanwhile."""
    record = load(db, sandbox_id)
    if record.state.final or not route.still_has_room(db, record.created_at):
        return record
    assert route.placement
    try:
        reserving.check_start(db, route.applicant.tenancy, route.placement, route.request.ttl, record.id)
    except RefusalError as refusal:
        return turn_away(db, sandbox_id, refusal)
    return _move(db, record.state, *_placed(record, route), record.request_id)


def turn_away(db: Connection, sandbox_id: str, refusal: RefusalError) -> SandboxRecord:
    """For one that was admitted, but not to the backend that it could have now."""
    decision = Decision(refusal.decision or "denied", refusal.rule)
    events.add(db, record := load(db, sandbox_id), "admission", refusal.message, record.request_id, decision)
    failure = Failure(category=FailureCategory.POLICY_DENIED, message=refusal.message, native={"rule": refusal.rule})
    return give_up(db, sandbox_id, failure, Creation.NONE)


def _placed(record: SandboxRecord, route: Route, pool: str | None = None) -> tuple[SandboxRecord, str]:
    """With `pool`, its backend has made it already."""
    assert route.placement
    placement, creation, message = route.placement, Creation.SENT, f"given to backend {route.placement.backend}"
    if pool:  # a provider's bill would count its time in the pool, so its price is charged
        placement, creation = placement.model_copy(update={"pool": pool, "provider_bills": False}), Creation.ANSWERED
        message += f", from the pool {pool}"
    if route.placement.fallback:
        message += f" as its fallback class {route.request.environment_class}"
    if passed_over := explain(route.verdicts):
        message += f" ({passed_over})"
    placed = replace(record, state=State.PROVISIONING, request=route.request, placement=placement, creation=creation)
    return placed, message


def leave_pool(db: Connection, sandbox_id: str) -> None:
    """Its spare has been removed, and it is about to be made anew."""
    record = load(db, sandbox_id)
    assert record.placement
    cold = replace(record, placement=record.placement.model_copy(update={"pool": None}), creation=Creation.SENT)
    _save(db, cold, "cold_start", f"the one from the pool {record.placement.pool} was of no use", record.request_id)


def _note_creation(db: Connection, sandbox_id: str, creation: Creation) -> SandboxRecord:
    sandboxes.save(db, record := replace(load(db, sandbox_id), creation=creation))
    return record


def take_back(db: Connection, sandbox_id: str, why: Failure) -> SandboxRecord:
    """From a backend that has nothing of it."""
    record = _note_creation(db, sandbox_id, Creation.NONE)
    if record.state.final:
        return record
    message = f"taken back, with nothing made: {why.message}"
    return _move(db, record.state, replace(record, state=State.REQUESTED), message, record.request_id)


def give_up(db: Connection, sandbox_id: str, failure: Failure, creation: Creation) -> SandboxRecord:
    _note_creation(db, sandbox_id, creation)
    return end(db, sandbox_id, State.FAILED, failure.message, failure=failure)


def become_ready(db: Connection, sandbox_id: str, instance: Instance, ttl: float) -> SandboxRecord:
    """After a create or a resume. A sandbox that was ended meanwhile stays so."""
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
    )
    return _reach(db, record, ready, f"{'resumed, and ' * bool(record.goal)}ready until {_when(instance.expires_at)}")


def aim(db: Connection, record: SandboxRecord, goal: Goal) -> SandboxRecord:
    _withdraw_goal(db, record)
    return _save(db, replace(record, goal=goal), "pending", f"to {goal.action}: {goal.why}", goal.request_id)


def _reach(db: Connection, old: SandboxRecord, new: SandboxRecord, message: str) -> SandboxRecord:
    request_id = old.goal.request_id if old.goal else old.request_id
    if old.goal and request_id:
        operations.settle(db, old.tenant, request_id, "done", None)
    new = replace(new, goal=None)
    if new.state == old.state:
        sandboxes.save(db, new)
        return new
    return _move(db, old.state, new, message, request_id)


def _withdraw_goal(db: Connection, record: SandboxRecord) -> None:
    """A request that can no longer have an effect gives its ID back."""
    if record.goal and record.goal.request_id:
        operations.remove(db, record.tenant, record.goal.request_id)


def advance_process(db: Connection, process: ProcessRecord) -> ProcessRecord:
    """An ending that is already recorded stands, and is returned."""
    if not processes.save(db, process):
        return processes.refreshed(db, process)
    if not process.running:
        events.add_command(db, process)
    return process


def _go_down(db: Connection, record: SandboxRecord, at: float, why: str, *, on_request: bool) -> SandboxRecord:
    """Only a caller's own request is known to have cut a process short. Otherwise it may have ended unseen."""
    for process in processes.running_in(db, record.id):
        advance_process(db, process.cut_short(ProcessStatus.CANCELLED if on_request else ProcessStatus.LOST, why))
    for asked in operations.pending(db, record.id, "extend"):
        operations.remove(db, asked.tenant, asked.request_id)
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
    """With none yet, its provider is asked again, less and less often."""
    record, now = load(db, sandbox_id), time.time()
    placement, ended_at = record.placement, record.ended_at
    assert placement and ended_at
    if not record.bill_at:  # another server has been told
        return record
    if not bill:
        waited = now - ended_at
        sandboxes.save(db, record := replace(record, bill_at=now + min(waited, 3600) if waited < RETENTION else None))
        return record
    ledger.restate(db, Interval(record.id, record.tenant, placement.backend, ended_at, ended_at, True, *bill, True))
    billed = replace(record, bill_at=None, charges=Charges(amounts={bill[1]: bill[0]}, from_provider=True))
    return _save(db, billed, "billed", f"its provider charges {bill[0]:f} {bill[1]}", None)


def set_paused(db: Connection, sandbox_id: str, deadline: float) -> SandboxRecord:
    record = load(db, sandbox_id)
    if not record.goal:
        return record
    record = extend(db, sandbox_id, deadline, record.goal.request_id)
    assert record.goal
    state = State.PAUSED if record.goal.action == "pause" else State.READY
    return _reach(db, record, replace(record, state=state), "paused" if state == State.PAUSED else "resumed")


def become_stopped(db: Connection, sandbox_id: str) -> SandboxRecord:
    record, now = load(db, sandbox_id), time.time()
    if not (goal := record.goal):
        return record
    stopped = replace(
        _go_down(db, record, goal.at or now, "its sandbox was stopped first", on_request=not goal.clock),
        state=State.STOPPED,
        ttl_left=max((record.expires_at or 0) - (goal.at or now), 0),
        expires_at=None,
        retained_until=now + record.request.retain,
        expired_by=goal.clock,
    )
    return _reach(db, record, stopped, f"stopped; its files are kept until {_when(now + record.request.retain)}")


def stay_stopped(db: Connection, sandbox_id: str, failure: Failure) -> SandboxRecord:
    record = load(db, sandbox_id)
    if not record.goal:
        return record
    keys.end_inherited(db, record.id)
    message = f"sandbox {record.id} could not be resumed, and stays stopped: {failure.message}"
    error = SandyardError(ErrorCode.UNAVAILABLE, failure.category.value, message, retryable=True, sandbox_id=record.id)
    error.details["failure"] = failure.model_dump(mode="json")
    if request_id := record.goal.request_id:
        operations.settle(db, record.tenant, request_id, "failed", error.info().model_dump(mode="json"))
    return _save(db, replace(record, goal=None), "resume_failed", failure.message, request_id)


def _expire(
    db: Connection, record: SandboxRecord, clock: Clock, at: float, why: str, *, may_stop: bool
) -> SandboxRecord:
    if may_stop and record.state.up and record.request.on_expiry == "stop":
        return aim(db, record, Goal(action="stop", why=why, clock=clock, at=at))
    return end(db, record.id, State.EXPIRED, why, at=at, clock=clock)


def run_out(db: Connection, sandbox_id: str, at: float, clock: Clock) -> SandboxRecord:
    """By the server's own clock. What was asked for meanwhile, or is not known yet, comes first."""
    record = load(db, sandbox_id)
    if record.goal and (record.state == State.STOPPED or record.goal.action == "stop"):
        return record
    if clock == "ttl":
        asked = [each.result for each in operations.pending(db, sandbox_id, "extend") if isinstance(each.result, float)]
        if max(asked, default=0) > time.time():
            return record
        return _expire(
            db, record, clock, record.expires_at or at, "its ttl ran out, and the server ended it", may_stop=True
        )
    return record if record.busy else _expire(db, record, clock, at, f"its {clock} ran out", may_stop=True)


def note_end(db: Connection, sandbox_id: str, found: object, *, may_stop: bool = True) -> SandboxRecord:
    """`found` is what its backend said of it."""
    record = load(db, sandbox_id)
    if may_stop and record.goal and record.goal.action == "stop":  # its files may be there to keep
        return record
    if isinstance(found, Ended) and not found.failure:
        at = found.at or min(record.expires_at or time.time(), time.time())
        return _expire(db, record, "ttl", at, "its ttl ran out", may_stop=may_stop)
    was_to_stop = may_stop and record.state.up and record.request.on_expiry == "stop"
    if (
        isinstance(found, Ended)
        and found.only_files
        and was_to_stop
        and (due := record.expires_at)
        and due < time.time()
    ):
        return _expire(db, record, "ttl", due, "its ttl ran out, and only its files were found", may_stop=True)
    gone = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message="its backend no longer has it")
    at, failure = (found.at or time.time(), found.failure or gone) if isinstance(found, Ended) else (time.time(), gone)
    return end(db, sandbox_id, State.FAILED, failure.message, failure=failure, at=at)


def set_network(
    db: Connection, record: SandboxRecord, setting: NetworkSetting, request_id: str, why: Decision
) -> SandboxRecord:
    request = record.request.model_copy(
        update={"network": setting.mode, "allow": setting.allow or None, "deny": setting.deny}
    )
    sandboxes.save(db, record := replace(record, request=request))
    words = [f"network {setting.mode}", *setting.allow, *["but not"] * bool(setting.deny), *setting.deny]
    events.add(db, record, "network", " ".join(words), request_id, why)
    return record


def set_disk(db: Connection, sandbox_id: str, size: int, request_id: str, *, applied: bool) -> SandboxRecord:
    """First its quota is held, and then it is `applied`."""
    record = load(db, sandbox_id)
    assert record.placement and record.instance
    held = record.placement.size.model_copy(update={"disk": size})
    record = replace(record, placement=record.placement.model_copy(update={"size": held}))
    if not applied:
        sandboxes.save(db, record)
        return record
    assert record.instance
    instance = record.instance.model_copy(update={"limits": record.instance.limits.model_copy(update={"disk": size})})
    grown = replace(record, instance=instance, request=record.request.model_copy(update={"disk": size}))
    return _save(db, grown, "resized", f"its disk is {format_size(size)}", request_id)


def note_denial(db: Connection, sandbox_id: str, message: str) -> None:
    if (record := sandboxes.get(db, sandbox_id)) and record.cleanup != Cleanup.CONFIRMED:
        events.add(db, record, "denial", message, None)


def finish_extensions(db: Connection, sandbox_id: str, enforced: float) -> SandboxRecord:
    """Settles each request for a deadline that the backend now has."""
    for asked in operations.pending(db, sandbox_id, "extend"):
        if isinstance(asked.result, float) and asked.result <= enforced:
            operations.settle(db, asked.tenant, asked.request_id, "done", asked.result)
            extend(db, sandbox_id, asked.result, asked.request_id)
    return load(db, sandbox_id)


def extend(db: Connection, sandbox_id: str, deadline: float, request_id: str | None) -> SandboxRecord:
    record = load(db, sandbox_id)
    if not record.state.up or deadline <= (record.expires_at or 0):
        return record
    return _save(db, replace(record, expires_at=deadline), "extended", f"extended to {_when(deadline)}", request_id)


def amend(db: Connection, record: SandboxRecord, terms: Amendment, request_id: str) -> None:
    """Its backend keeps the later deadline, so that time stays reserved."""
    request = record.request.model_copy(update=terms.model_dump(exclude={"ttl"}, exclude_none=True))
    new = replace(record, request=request)
    if record.retained_until and terms.retain:
        new = replace(new, retained_until=time.time() + terms.retain)
    if terms.ttl is not None and (deadline := time.time() + terms.ttl) < (record.expires_at or 0):
        new = replace(new, expires_at=deadline, promised_until=record.deadline)
        _save(db, new, "shortened", f"shortened to {_when(deadline)}", request_id)
    elif new != record:
        sandboxes.save(db, new)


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
    """The first ending stands."""
    record = load(db, sandbox_id)
    if record.state.final:
        return record
    at = at or time.time()
    _withdraw_goal(db, record)
    ended = replace(
        _go_down(db, record, at, f"its sandbox ended first ({state})", on_request=bool(request_id)),
        state=state,
        cleanup=Cleanup.PENDING,
        failure=failure,
        goal=None,
        retained_until=None,
        expired_by=clock,
        ended_at=at,
    )
    return work.at_end(db, _move(db, record.state, ended, message, request_id))


def note_cleanup(
    db: Connection, sandbox_id: str, cleanup: Cleanup, message: str, creation: Creation | None
) -> SandboxRecord:
    record = load(db, sandbox_id)
    noted = replace(record, cleanup=cleanup, creation=creation or record.creation)
    made = record.creation != Creation.NONE and record.placement and record.placement.provider_bills
    if made and record.cleanup != cleanup == Cleanup.CONFIRMED:
        noted = replace(noted, bill_at=time.time())
    return record if noted == record else _save(db, noted, "cleanup", message, None)


def _when(timestamp: float) -> str:
    return moment(timestamp).isoformat(timespec="seconds")
