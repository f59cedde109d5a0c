"""E2B's pause has no timeout, and ours has. So it is our pause for as long as is allowed, and after that our stop."""

import math
import time

from sandyard.lifecycle.requests import Change, new_id
from sandyard.model.access import Caller
from sandyard.model.request import Amendment
from sandyard.model.sandbox import Action, State
from sandyard.server.e2b import terms
from sandyard.server.services import Services
from sandyard.store.records import SandboxRecord

WAIT = 300

_TIME_TO_STOP = 60  # between the end of a pause and the deadline that its backend knows


async def switch(services: Services, caller: Caller, sandbox_id: str, action: Action, ttl: float | None = None) -> None:
    change = Change(caller, new_id("req-"))
    await services.lifecycle.switch(change, sandbox_id, action, services.config.current, WAIT, ttl)


def _hold(services: Services, record: SandboxRecord) -> float:
    """Half of what the policy has left, so that there is time to use it afterwards."""
    config, now = services.config.recent(), time.time()
    allowed = config.tenants[record.tenant].max_ttl - record.usage(now)
    last = (record.instance and record.instance.ends_by) or math.inf
    return max(min(config.e2b.keep_paused, record.request.retain, min(allowed, last - now) / 2), 0.1)


async def pause(services: Services, caller: Caller, record: SandboxRecord) -> None:
    hold, stops = _hold(services, record), record.placement and "stop" in record.placement.features
    await switch(services, caller, record.id, "pause", hold + min(_TIME_TO_STOP, hold / 2))
    afterwards = Amendment(ttl=hold, on_expiry="stop" if stops else None)
    await services.lifecycle.amend(Change(caller, new_id("req-")), record.id, afterwards)


async def resume(services: Services, caller: Caller, record: SandboxRecord, ttl: float) -> SandboxRecord:
    await switch(services, caller, record.id, "resume", ttl)
    as_before = Amendment(ttl=ttl, on_expiry=record.asked.on_expiry)
    return await services.lifecycle.amend(Change(caller, new_id("req-")), record.id, as_before)


async def awake(services: Services, caller: Caller, sandbox_id: str) -> SandboxRecord:
    """Resumes one that has asked to be resumed by traffic. Raises unless it is then running."""
    record = await services.lifecycle.current(caller, sandbox_id)
    if terms.AUTO_RESUME in record.request.labels and record.state in (State.PAUSED, State.STOPPED):
        record = await resume(services, caller, record, record.request.ttl)
    if record.state != State.READY:
        raise record.info().unusable()
    return record
