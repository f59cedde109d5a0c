"""Pauses and resumes. E2B's pause has no time limit, so it becomes our longest allowed pause, and then our stop."""

import math
import time

from sandyard.model.request import LifetimeUpdate, Pause, Resumption
from sandyard.model.sandbox import SandboxInfo, State
from sandyard.model.units import MAX_DURATION
from sandyard.server.api.call import Call
from sandyard.server.api.e2b import labels
from sandyard.server.api.e2b.calls import WAIT, E2bCall
from sandyard.server.api.v1 import sandboxes

PAUSED_STATES = State.PAUSED, State.STOPPED  # E2B calls both of them paused

_TIME_TO_STOP = 60  # between the end of a pause and the deadline that its backend knows


def _pause_length(call: E2bCall, info: SandboxInfo) -> float:
    """Return how long to keep a sandbox's processes. Half of the time that it has left is saved for afterwards."""
    config = call.services.config.recent()
    time_left = config.tenants[info.tenant].on(info.backend or "").max_ttl - info.usage_seconds
    if info.ends_by:
        time_left = min(time_left, info.ends_by.timestamp() - time.time())
    return max(min(config.e2b.keep_paused, info.retain or math.inf, time_left / 2), 0.1)


async def pause(call: E2bCall, info: SandboxInfo) -> None:
    length = _pause_length(call, info)
    lifetime = LifetimeUpdate(ttl=length, on_expiry="stop" if "stop" in info.features else None)
    ttl = min(length + min(_TIME_TO_STOP, length / 2), MAX_DURATION)
    await sandboxes.pause_sandbox(call, info.id, Pause(ttl=ttl, lifetime=lifetime), wait=WAIT, confirm=call.confirmed)


async def resume(call: Call, info: SandboxInfo, ttl: float | None, *, confirm: bool) -> SandboxInfo:
    lifetime = LifetimeUpdate(ttl=ttl, on_expiry=info.initial_on_expiry)
    return await sandboxes.resume_sandbox(
        call, info.id, Resumption(ttl=ttl, lifetime=lifetime), wait=WAIT, confirm=confirm
    )


async def ensure_running(call: Call, sandbox: str) -> SandboxInfo:
    """Resume a sandbox that has asked to be resumed by traffic. Raise unless it is then running."""
    info = await sandboxes.describe_sandbox(call, sandbox)
    if labels.AUTO_RESUME in info.labels and info.state in PAUSED_STATES:
        info = await resume(call, info, info.ttl, confirm=False)  # traffic cannot agree to a cost
    if not info.usable:
        raise info.unusable()
    return info
