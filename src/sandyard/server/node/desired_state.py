"""Carries out a stop, a pause or a resume that is on record, for a runner. Each can be cut short, and done again."""

import asyncio
import time
from contextlib import suppress

from sandyard.backends.contract import BackendError, Driver, refused
from sandyard.backends.registry import required
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import Failure, FailureCategory, State
from sandyard.model.units import format_duration
from sandyard.server.control import transitions
from sandyard.server.control.leases import Lease
from sandyard.server.node.drivers import is_elsewhere
from sandyard.server.node.link import Link
from sandyard.server.node.pooled import PooledSandboxes
from sandyard.server.node.provisioning import is_transient, unexpected_failure
from sandyard.server.store.records import SandboxRecord


async def check_host(driver: Driver, record: SandboxRecord) -> None:
    if await is_elsewhere(driver, record):
        raise refused("it is on another machine or engine than the one that its backend leads to now")


async def reach(
    record: SandboxRecord, lease: Lease, driver: Driver, link: Link, pooled: PooledSandboxes
) -> SandboxRecord:
    """Bring the sandbox to its desired state. Raise `BackendError` if that is still to be done."""
    desired = record.desired_state
    assert desired and record.instance
    if record.state == State.STOPPED:
        return await _boot(record, lease, driver, link, pooled)
    await check_host(driver, record)
    if desired.action == "stop":
        if record.state != State.PAUSED:
            await link.wind_down()
        await link.drain_and_drop()
        if await required(driver.stopping).stop(record.id):
            return await lease.run(transitions.become_stopped)
        return await lease.run(transitions.note_end, await driver.find(record.id), may_stop=False)
    if desired.terms and desired.terms.on_expiry == "stop" and driver.stopping:
        await driver.stopping.keep_files(record.id)
    deadline = time.time() + desired.ttl if desired.ttl else 0
    if deadline:
        await driver.extend(record.id, record.instance, deadline)
    if driver.pausing or desired.action == "pause":
        await required(driver.pausing).set_paused(record.id, record.instance, desired.action == "pause")
    if link.connection:
        link.connection.note_call()
    return await lease.run(transitions.set_paused, deadline)


async def _boot(
    record: SandboxRecord, lease: Lease, driver: Driver, link: Link, pooled: PooledSandboxes
) -> SandboxRecord:
    """A boot that nobody was told of changes no file, so after any failure the sandbox is as good as stopped."""
    assert record.instance and record.placement and record.desired_state
    request = record.request.model_copy(update={"ttl": record.desired_state.ttl})
    try:
        async with asyncio.timeout(request.startup_timeout):
            await pooled.make_room(record.placement)
            instance = await required(driver.stopping).resume(record.id, request, record.instance)
            boot = instance, await driver.connect(record.id, instance)
            connection = await link.set_up(record, lease, driver, boot, request.ttl)
    except BackendError as error:
        failure = error.failure
    except PlaneLostError as loss:
        failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=f"its guest did not answer: {loss}")
    except TimeoutError:
        message = f"it was not ready within its startup_timeout of {format_duration(request.startup_timeout)}"
        failure = Failure(category=FailureCategory.STARTUP_TIMEOUT, message=message + link.holdup)
    except Exception as error:
        if is_transient(error):
            raise
        failure = unexpected_failure(error)
    else:
        record = await link.become_ready(lease, connection, request.ttl)
        connection.note_call()
        return record
    with suppress(BackendError):
        if not await required(driver.stopping).stop(record.id) and not await is_elsewhere(driver, record):
            return await lease.run(transitions.note_end, None)
    return await lease.run(transitions.stay_stopped, failure)
