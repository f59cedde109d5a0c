"""A sandbox's load. It is measured only when it is asked for, so that an idle one costs nothing."""

import asyncio
import math
import time

from fastapi import Response

from sandyard.backends.contract import Inspects, Measures
from sandyard.lifecycle.planes import Live
from sandyard.model.access import Permission
from sandyard.model.plane import Context
from sandyard.model.sandbox import State
from sandyard.server.e2b.calls import E2bCall, answer
from sandyard.server.e2b.errors import not_served
from sandyard.server.e2b.sandboxes import alive
from sandyard.server.e2b.views import stamp
from sandyard.server.routes.common import needs, new_router

router = new_router("e2b", "")

_WINDOW = 0.2  # seconds, over which its CPU time is counted


async def _measure(live: Live) -> dict[str, float | str]:
    plane, limits, now = live.plane, live.instance.limits, time.time()
    if not (isinstance(plane, Inspects) and isinstance(plane, Measures)):
        raise not_served("metrics on this sandbox's backend")
    before, began = await plane.load(), time.monotonic()
    await asyncio.sleep(_WINDOW)
    load, seconds = await plane.load(), time.monotonic() - began
    space, cpus = await plane.space(Context(live.instance.user, "/"), "/"), limits.cpus or load.cpus or 1
    return {
        "timestamp": stamp(now),
        "timestampUnix": int(now),
        "cpuCount": math.ceil(cpus),
        "cpuUsedPct": round(100 * min(max(load.cpu_seconds - before.cpu_seconds, 0) / seconds / cpus, 1), 2),
        "memUsed": load.memory_used,
        "memCache": load.memory_mapped,
        "memTotal": limits.memory or load.memory,
        "diskUsed": space.used,
        "diskTotal": space.capacity,
    }


@router.get("/sandboxes/{sandbox}/metrics")
@needs(Permission.READ)
async def metrics(call: E2bCall, sandbox: str, start: int = 0, end: int = 1 << 62) -> Response:
    lifecycle, record = call.services.lifecycle, await alive(call, sandbox)
    if record.state == State.STOPPED:
        return answer([])
    live = await lifecycle.attach(call.caller, record.id)
    samples = call.e2b.visits.boot_of(live).samples
    if record.state == State.READY and not (samples and samples[-1]["timestampUnix"] == int(time.time())):
        async with lifecycle.using(live):
            samples.append(await _measure(live))
    return answer([each for each in samples if start <= int(each["timestampUnix"]) <= end])
