"""Carries out a stop, a pause or a resume that is on record. Each can be cut short, and done again."""

import asyncio
import time
from contextlib import suppress

from sandyard.backends.contract import BackendError, Driver, Pauses, Stops
from sandyard.lifecycle import transitions
from sandyard.lifecycle.leases import Lease
from sandyard.lifecycle.planes import Live, Planes
from sandyard.lifecycle.provisioning import Provisioner
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import Failure, FailureCategory, State
from sandyard.model.units import format_duration
from sandyard.store.records import Goal, SandboxRecord


async def is_elsewhere(driver: Driver, record: SandboxRecord) -> bool:
    return bool(record.instance and record.instance.host and record.instance.host != await driver.host())


async def check_host(driver: Driver, record: SandboxRecord) -> None:
    if await is_elsewhere(driver, record):
        message = "it is on another machine or engine than the one that its backend leads to now"
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none")


async def pursue(
    record: SandboxRecord, lease: Lease, driver: Driver, planes: Planes, provisioner: Provisioner
) -> SandboxRecord:
    """Raises `BackendError` if the goal still stands."""
    goal, instance = record.goal, record.instance
    assert goal and instance
    if record.state == State.STOPPED:
        return await _boot(record, goal, lease, driver, planes, provisioner)
    await check_host(driver, record)
    if goal.action == "stop":
        assert isinstance(driver, Stops)
        await planes.drop(record.id)
        if await driver.stop(record.id):
            return await lease.run(transitions.become_stopped)
        return await lease.run(transitions.note_end, await driver.find(record.id), may_stop=False)
    if deadline := goal.ttl and time.time() + goal.ttl:
        await driver.extend(record.id, instance, deadline)
    if isinstance(driver, Pauses):
        await driver.set_paused(record.id, instance, goal.action == "pause")
    if live := planes.get(record.id):
        live.touch()
    return await lease.run(transitions.set_paused, deadline or 0)


async def _boot(
    record: SandboxRecord, goal: Goal, lease: Lease, driver: Driver, planes: Planes, provisioner: Provisioner
) -> SandboxRecord:
    """A boot that nobody was told of changes no file, so after any failure the sandbox is as good as stopped."""
    assert isinstance(driver, Stops) and record.instance and record.placement
    request = record.request.model_copy(update={"ttl": goal.ttl})
    try:
        async with asyncio.timeout(request.startup_timeout):
            await provisioner.spares.give_way(record.placement)
            instance = await driver.resume(record.id, request, record.instance)
            plane = await provisioner.open(record, driver, instance)
    except BackendError as error:
        failure = error.failure
    except PlaneLostError as loss:
        failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=f"its guest did not answer: {loss}")
    except TimeoutError:
        message = f"it was not ready within its startup_timeout of {format_duration(request.startup_timeout)}"
        failure = Failure(category=FailureCategory.STARTUP_TIMEOUT, message=message)
    else:
        try:
            record = await lease.run(transitions.become_ready, instance, request.ttl)
        except BaseException:
            plane.close()
            raise
        planes.hold(Live(record, instance, plane))
        return record
    with suppress(BackendError):
        if not await driver.stop(record.id) and not await is_elsewhere(driver, record):
            return await lease.run(transitions.note_end, None)
    return await lease.run(transitions.stay_stopped, failure)
