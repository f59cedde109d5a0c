"""Keeps the warm pools of the config filled."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field, model_validator
from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, Driver
from sandyard.backends.registry import Drivers
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.lifecycle.requests import new_id
from sandyard.lifecycle.router import Fleet, Route
from sandyard.lifecycle.service import Lifecycle
from sandyard.lifecycle.sourcing import ImageSearch, Sourcer, identify
from sandyard.lifecycle.spares import HOLD, Spare, Spares, dismiss, places_left, shape_of
from sandyard.model.access import DEFAULT_TENANT, Caller
from sandyard.model.capabilities import PoolInfo
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.names import ID_PREFIX, Name
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import Requirements, SandboxRequest
from sandyard.model.units import Duration
from sandyard.model.validation import Label
from sandyard.store import nodes, sandboxes, spares
from sandyard.store.database import Database
from sandyard.store.records import Placement

_log = logging.getLogger(__name__)

_AT_ONCE = 4  # starts, of one pool
_LOOK_AGAIN = 2
_LONGEST_PAUSE = 60
_COURTESY = 0.05  # a refill waits for the first command of the sandbox that it replaces
_CLOSING_PATIENCE = 10
_TROUBLES = BackendError, PlaneLostError, SandyardError, TimeoutError


class PoolSettings(Requirements):
    """A `[pools.NAME]` table: how many to keep ready, and the request that they are made for."""

    size: int = Field(ge=0, le=1000)
    environment_class: Label | None = None
    backend: Label | None = None
    limits: Literal["required", "best_effort"] = "required"
    on_expiry: Literal["delete", "stop"] = "delete"
    retain: Duration | None = None
    tenant: Name = DEFAULT_TENANT
    holds_secrets: bool = False
    max_age: Duration = 3600.0
    accept_cost: bool = False

    @model_validator(mode="after")
    def _check_request(self) -> Self:
        self.request()
        return self

    def request(self) -> SandboxRequest:
        stated = {key: value for key, value in self if key in SandboxRequest.model_fields and value is not None}
        return SandboxRequest.model_validate(stated | {"ttl": HOLD})


@dataclass
class _Pool:
    name: str
    settings: PoolSettings
    backend: str | None = None
    problem: str | None = None
    failures: int = 0
    retry_at: float = 0
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def fail(self, error: Exception) -> None:
        if (why := str(error) or "its backend did not answer in time") != self.problem:
            _log.warning("pool %s: %s", self.name, why, exc_info=None if isinstance(error, _TROUBLES) else error)
        self.problem, self.failures = why, self.failures + 1
        self.retry_at = time.monotonic() + min(0.25 * 2 ** min(self.failures, 10), _LONGEST_PAUSE)


def _waiting_for(db: Connection, placement: Placement) -> int:
    return sandboxes.count_waiting(db, placement.backend, placement.host_bound, time.time())


def _enter(db: Connection, spare: Spare, may_appear_until: float) -> bool:
    """Only into a place that no request has, or waits for."""
    placement = spare.placement
    if spare.places is not None and places_left(db, placement, spare.places) <= _waiting_for(db, placement):
        return False
    spares.add(db, spares.Claim(spare.id, spare.pool), placement, may_appear_until)
    return True


class Pools:
    def __init__(
        self,
        database: Database,
        drivers: Drivers,
        lifecycle: Lifecycle,
        sourcer: Sourcer,
        stock: Spares,
        locks: KeyedLock,
        fleet: Callable[[], Fleet],
    ) -> None:
        self._database, self._drivers, self._lifecycle, self._sourcer = database, drivers, lifecycle, sourcer
        self._stock, self._locks, self._fleet = stock, locks, fleet
        self._pools: dict[str, _Pool] = {}
        self._tasks = Tasks()

    def follow(self, wanted: Mapping[str, PoolSettings]) -> None:
        for name in self._pools.keys() - wanted.keys():
            self._pools.pop(name).wake.set()
        for name, settings in wanted.items():
            if not (pool := self._pools.get(name)):
                self._pools[name] = pool = _Pool(name, settings)
                self._tasks.spawn(self._tend(pool))
            elif pool.settings != settings:
                pool.settings, pool.retry_at = settings, 0
                pool.wake.set()

    def describe(self, tenant: str | None) -> list[PoolInfo]:
        return [
            PoolInfo(
                name=name,
                backend=pool.backend,
                size=pool.settings.size,
                ready=sum(spare.is_ready for spare in self._stock.of(name)),
                problem=pool.problem,
            )
            for name, pool in self._pools.items()
            if tenant in (None, pool.settings.tenant)
        ]

    async def _tend(self, pool: _Pool) -> None:
        while self._pools.get(pool.name) is pool:
            pool.wake.clear()
            try:
                await self._mind_queue(pool)
                if time.monotonic() >= pool.retry_at:
                    await self._fill(pool)
            except Exception as error:
                pool.fail(error)
                if isinstance(error, SandyardError) and error.code != ErrorCode.UNAVAILABLE:
                    dismiss(self._stock.of(pool.name))  # they are of no use, as when their template is gone
            with suppress(TimeoutError):
                await asyncio.wait_for(pool.wake.wait(), _LOOK_AGAIN)
                await asyncio.sleep(_COURTESY)
        dismiss(self._stock.of(pool.name))

    async def _mind_queue(self, pool: _Pool) -> None:
        """A request on another server cannot ask for a place, but it can be seen to wait."""
        for spare in self._stock.of(pool.name)[:1]:
            if spare.places is not None and (waiting := await self._database.run(_waiting_for, spare.placement)):
                await self._stock.give_way(spare.placement, waiting)

    async def _route(self, settings: PoolSettings) -> Route:
        """Where its tenant's admin would be sent with that request."""
        caller = Caller.the_server(settings.tenant)
        route = await self._lifecycle.route(caller, settings.request(), self._fleet(), confirmed=True)
        assert route.placement
        if route.placement.billable and not settings.accept_cost:
            raise invalid(
                f"backend {route.placement.backend} is billable; to pay for idle ones, set accept_cost = true"
            )
        if route.placement.provider_bills and not route.placement.price:
            raise invalid(
                f"give backend {route.placement.backend} a price, since its provider's bills would count the wait"
            )
        if settings.holds_secrets:  # all that a driver sees of either kind
            route.request = route.request.model_copy(update={"inherit_auth": True})
        return route

    async def _fill(self, pool: _Pool) -> None:
        settings = pool.settings
        dismiss(self._stock.of(pool.name)[settings.size :])
        route = await self._route(settings)
        assert route.placement
        pool.backend, shape = route.placement.backend, shape_of(route)
        dismiss([spare for spare in self._stock.of(pool.name) if spare.shape != shape])
        kept, places = self._stock.of(pool.name), route.probed[pool.backend].max_sandboxes
        if len(kept) >= settings.size and all(spare.is_ready for spare in kept):
            pool.problem = None
        starts = (1 if pool.problem else _AT_ONCE) - sum(not spare.is_ready for spare in kept)
        driver = self._drivers.get(route.placement.driver, route.placement.options)
        for _ in range(min(settings.size - len(kept), starts)):
            spare = Spare(new_id(ID_PREFIX), pool.name, settings.tenant, shape, route.placement, places)
            late = driver.late_create and time.time() + route.request.startup_timeout + driver.late_create
            self._stock.by_id[spare.id] = spare  # before its row, or `tidy` would take that for a leftover
            entered = False
            try:
                entered = await self._database.run(_enter, spare, late)
            finally:
                if not entered:
                    del self._stock.by_id[spare.id]
                    spare.gone.set()
            if not entered:
                pool.problem = f"backend {pool.backend} has no place to spare"
                return
            self._tasks.spawn(self._keep(pool, spare, driver, route))

    async def _keep(self, pool: _Pool, spare: Spare, driver: Driver, route: Route) -> None:
        """A spare's whole life."""
        try:
            try:
                await self._boot(spare, driver, route)
                pool.problem = None
                pool.wake.set()
                await self._hold(pool, spare, driver)
            except Exception as error:
                pool.fail(error)
            finally:
                spare.dismissed.set()
                pool.wake.set()
                if spare.boot and not spare.is_taken:
                    spare.boot[1].close()
            if spare.is_taken:
                pool.failures = 0
            else:
                await self._remove(spare.id)
        finally:
            del self._stock.by_id[spare.id]
            spare.gone.set()

    async def _boot(self, spare: Spare, driver: Driver, route: Route) -> None:
        search = ImageSearch(route.applicant.tenancy.name, route.request, route.applicant.grant.supplies, route.origin)
        is_answered = True
        try:
            with ExitStack() as holds:
                async with asyncio.timeout(route.request.startup_timeout):
                    image = await self._sourcer.image(search, spare.placement, holds)
                    spare.image_id, is_answered = await identify(driver, image), False
                    instance = await driver.create(spare.id, route.request, image)
                    is_answered = True
                    spare.boot = instance, await driver.connect(spare.id, instance)
        except _TROUBLES as error:
            if is_answered or (isinstance(error, BackendError) and error.effect != "unknown"):
                await self._database.run(spares.note_answer, spare.id, None)
            raise
        await self._database.run(spares.note_answer, spare.id, spare.shape)
        spare.is_ready = True

    async def _hold(self, pool: _Pool, spare: Spare, driver: Driver) -> None:
        """Until it is taken, unwanted or old. With no server to renew it, its backend ends it."""
        assert spare.boot
        (instance, plane), began, share = spare.boot, time.time(), random.uniform(0.8, 1)  # so that not all go at once
        watch = self._tasks.spawn(plane.wait_closed())
        watch.add_done_callback(lambda _: spare.dismissed.set())
        try:
            while (left := began + share * pool.settings.max_age - time.time()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(spare.dismissed.wait(), min(HOLD / 3, left))
                async with self._locks(spare.id):
                    if plane.closed and await self._database.run(spares.exists, spare.id):
                        raise PlaneLostError("one of its sandboxes ended by itself")
                    if spare.dismissed.is_set():
                        return
                    async with asyncio.timeout(HOLD / 2):
                        await driver.extend(spare.id, instance, time.time() + HOLD)
                    pool.failures = 0
        finally:
            watch.cancel()

    async def _remove(self, sandbox_id: str) -> None:
        """Its row stays until it is known to be gone."""
        with suppress(BackendError, SandyardError):
            if row := await self._database.run(spares.withdraw, sandbox_id):
                was_there = await self._drivers.get(row.driver, row.options).delete(sandbox_id)
                if was_there or time.time() > row.may_appear_until:
                    await self._database.run(spares.remove, sandbox_id)

    async def tidy(self) -> None:
        """Removes those that an earlier server left, or that could not be removed before."""

        def look(db: Connection) -> list[str]:
            return spares.to_look_after(db, nodes.alive(db))

        async def remove(sandbox_id: str) -> None:
            async with self._locks(sandbox_id):
                await self._remove(sandbox_id)

        await asyncio.gather(
            *(remove(each) for each in await self._database.run(look) if each not in self._stock.by_id)
        )

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(SandyardError, TimeoutError):
            await asyncio.wait_for(self.tidy(), _CLOSING_PATIENCE)
