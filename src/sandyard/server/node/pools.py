"""Keeps the warm pools of the config filled."""

import asyncio
import logging
import random
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, Driver
from sandyard.backends.registry import Drivers
from sandyard.concurrency import Tasks
from sandyard.model.access import Caller
from sandyard.model.capabilities import PoolInfo
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.names import ID_PREFIX
from sandyard.model.plane import PlaneLostError
from sandyard.retrying import Backoff
from sandyard.server.control.catalog.image_search import ImageFinder, ImageSearch, identify
from sandyard.server.control.config import ConfigFile
from sandyard.server.control.idempotency import new_id
from sandyard.server.control.router import Route
from sandyard.server.control.scheduler import Scheduler
from sandyard.server.control.settings import POOLED_TTL, PoolSettings
from sandyard.server.control.startup import StartupClock
from sandyard.server.node.pooled import PooledSandbox, PooledSandboxes, dismiss, free_slots, pool_key_of
from sandyard.server.node.runners import Runners
from sandyard.server.store import nodes, pooled, queue
from sandyard.server.store.database import Database
from sandyard.server.store.records import Placement

_log = logging.getLogger(__name__)

_CONCURRENT_STARTS = 4  # starts, of one pool
_POLL_INTERVAL = 2
_REFILL = Backoff(first=0.5, longest=60)
_REFILL_DELAY = 0.05  # a refill waits for the first command of the sandbox that it replaces
_CLOSE_TIMEOUT = 10
_EXPECTED_ERRORS = BackendError, PlaneLostError, SandyardError, TimeoutError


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
            _log.warning("pool %s: %s", self.name, why, exc_info=None if isinstance(error, _EXPECTED_ERRORS) else error)
        self.problem, self.failures = why, self.failures + 1
        self.retry_at = time.monotonic() + _REFILL.pause(self.failures)


def _waiting_for(db: Connection, placement: Placement) -> int:
    return len(queue.waiting(db, placement.backend, placement.host_bound))


def _add_if_room(db: Connection, sandbox: PooledSandbox, may_appear_until: float) -> bool:
    """Record a new pooled sandbox, if there is a slot that no request has or waits for."""
    placement = sandbox.placement
    if sandbox.capacity is not None and free_slots(db, placement, sandbox.capacity) <= _waiting_for(db, placement):
        return False
    pooled.add(db, pooled.Claim(sandbox.id, sandbox.pool), placement, may_appear_until)
    return True


@dataclass
class Pools:
    _database: Database
    _drivers: Drivers
    _config: ConfigFile
    _scheduler: Scheduler
    _images: ImageFinder
    _pooled: PooledSandboxes
    _runners: Runners
    _pools: dict[str, _Pool] = field(default_factory=dict)
    _tasks: Tasks = field(default_factory=Tasks)

    def follow(self, wanted: Mapping[str, PoolSettings]) -> None:
        for name in self._pools.keys() - wanted.keys():
            self._pools.pop(name).wake.set()
        for name, settings in wanted.items():
            if not (pool := self._pools.get(name)):
                self._pools[name] = pool = _Pool(name, settings)
                self._tasks.spawn(self._maintain(pool))
            elif pool.settings != settings:
                pool.settings, pool.retry_at = settings, 0
                pool.wake.set()

    def describe(self, tenant: str | None) -> list[PoolInfo]:
        return [
            PoolInfo(
                name=name,
                backend=pool.backend,
                size=pool.settings.size,
                ready=sum(sandbox.is_ready for sandbox in self._pooled.of(name)),
                problem=pool.problem,
            )
            for name, pool in self._pools.items()
            if tenant in (None, pool.settings.tenant)
        ]

    async def _maintain(self, pool: _Pool) -> None:
        while self._pools.get(pool.name) is pool:
            pool.wake.clear()
            try:
                await self._yield_to_queue(pool)
                if time.monotonic() >= pool.retry_at:
                    await self._fill(pool)
            except Exception as error:
                pool.fail(error)
                if isinstance(error, SandyardError) and error.code != ErrorCode.UNAVAILABLE:
                    dismiss(self._pooled.of(pool.name))  # they are of no use, as when their template is gone
            with suppress(TimeoutError):
                await asyncio.wait_for(pool.wake.wait(), _POLL_INTERVAL)
                await asyncio.sleep(_REFILL_DELAY)
        dismiss(self._pooled.of(pool.name))

    async def _yield_to_queue(self, pool: _Pool) -> None:
        """Free slots for queued requests, since one on another server cannot ask for that."""
        for sandbox in self._pooled.of(pool.name)[:1]:
            if sandbox.capacity is not None and (waiting := await self._database.run(_waiting_for, sandbox.placement)):
                await self._pooled.make_room(sandbox.placement, waiting)

    async def _route(self, settings: PoolSettings) -> Route:
        """Route the pool's request as if its tenant's admin had sent it."""
        caller = Caller.the_server(settings.tenant)
        route = await self._scheduler.route(
            caller, settings.request(), self._config.fleet(), confirmed=True, for_pool=True
        )
        assert route.placement
        backend = route.placement.backend
        if route.placement.billable and not settings.accept_cost:
            raise invalid(f"backend {backend} is billable; to pay for idle ones, set accept_cost = true")
        if route.placement.provider_bills and not route.placement.price:
            raise invalid(f"give backend {backend} a price, since its provider's bills would count the wait")
        if settings.holds_secrets:  # all that a driver sees of either kind
            route.request = route.request.model_copy(update={"inherit_auth": True})
        return route

    async def _fill(self, pool: _Pool) -> None:
        settings = pool.settings
        dismiss(self._pooled.of(pool.name)[settings.size :])
        route = await self._route(settings)
        assert route.placement
        pool.backend, pool_key = route.placement.backend, pool_key_of(route)
        dismiss([sandbox for sandbox in self._pooled.of(pool.name) if sandbox.pool_key != pool_key])
        kept, capacity = self._pooled.of(pool.name), route.probed[pool.backend].max_sandboxes
        if len(kept) >= settings.size and all(sandbox.is_ready for sandbox in kept):
            pool.problem = None
        starts = (1 if pool.problem else _CONCURRENT_STARTS) - sum(not sandbox.is_ready for sandbox in kept)
        driver = self._drivers.get(route.placement.driver, route.placement.options)
        for _ in range(min(settings.size - len(kept), starts)):
            sandbox = PooledSandbox(new_id(ID_PREFIX), pool.name, settings.tenant, pool_key, route.placement, capacity)
            late = driver.late_create and time.time() + route.request.startup_timeout + driver.late_create
            self._pooled.by_id[sandbox.id] = sandbox  # before its row, or `tidy` would take that for a leftover
            added = False
            try:
                added = await self._database.run(_add_if_room, sandbox, late)
            finally:
                if not added:
                    self._pooled.forget(sandbox)
            if not added:
                pool.problem = f"backend {pool.backend} has no place to spare"
                return
            self._tasks.spawn(self._keep(pool, sandbox, driver, route))

    async def _keep(self, pool: _Pool, sandbox: PooledSandbox, driver: Driver, route: Route) -> None:
        try:
            try:
                await self._boot(sandbox, driver, route)
                pool.problem = None
                pool.wake.set()
                await self._hold(pool, sandbox, driver)
            except Exception as error:
                pool.fail(error)
            finally:
                sandbox.dismissed.set()
                pool.wake.set()
                if sandbox.boot and not sandbox.is_taken:
                    sandbox.boot[1].close()
            if sandbox.is_taken:
                pool.failures = 0
            else:
                await self._remove(sandbox.id)
        finally:
            self._pooled.forget(sandbox)

    async def _boot(self, sandbox: PooledSandbox, driver: Driver, route: Route) -> None:
        search = ImageSearch(sandbox.tenant, route.request, route.entitlements.grant.supplies, route.origin)
        is_answered = True
        try:
            with ExitStack() as holds:
                async with asyncio.timeout(route.request.startup_timeout) as timeout:
                    search.clock = StartupClock(timeout, elastic=True)
                    image = await self._images.image(search, sandbox.placement, holds)
                    sandbox.image_id = await identify(driver, image)
                    is_answered = False
                    instance = await driver.create(sandbox.id, route.request, image)
                    is_answered = True
                    sandbox.boot = instance, await driver.connect(sandbox.id, instance)
        except _EXPECTED_ERRORS as error:
            if is_answered or (isinstance(error, BackendError) and error.effect != "unknown"):
                await self._database.run(pooled.record_answer, sandbox.id, None)
            raise
        await self._database.run(pooled.record_answer, sandbox.id, sandbox.pool_key)
        sandbox.is_ready = True

    async def _hold(self, pool: _Pool, sandbox: PooledSandbox, driver: Driver) -> None:
        """Renew a sandbox until it is taken, unwanted or old. With no server to renew it, its backend ends it."""
        assert sandbox.boot
        instance, plane = sandbox.boot
        began = time.time()
        share = random.uniform(0.8, 1)  # so that not all go at once
        runner = self._runners.of(sandbox.id)  # which takes the sandbox over once it is claimed
        watch = self._tasks.spawn(plane.wait_closed())
        watch.add_done_callback(lambda _: sandbox.dismissed.set())
        try:
            while (left := began + share * pool.settings.max_age - time.time()) > 0:
                with suppress(TimeoutError):
                    await asyncio.wait_for(sandbox.dismissed.wait(), min(POOLED_TTL / 3, left))
                async with runner.lock:
                    if plane.closed and await self._database.run(pooled.exists, sandbox.id):
                        raise PlaneLostError("one of its sandboxes ended by itself")
                    if sandbox.dismissed.is_set():
                        return
                    async with asyncio.timeout(POOLED_TTL / 2):
                        await driver.extend(sandbox.id, instance, time.time() + POOLED_TTL)
                    pool.failures = 0
        finally:
            watch.cancel()

    async def _remove(self, sandbox_id: str) -> None:
        """Delete a pooled sandbox. Its row stays until it is known to be gone."""
        with suppress(BackendError, SandyardError):
            if row := await self._database.run(pooled.withdraw, sandbox_id):
                was_there = await self._drivers.get(row.driver, row.options).delete(sandbox_id)
                if was_there or time.time() > row.may_appear_until:
                    await self._database.run(pooled.remove, sandbox_id)

    async def tidy(self) -> None:
        """Remove the pooled sandboxes that an earlier server left, or that could not be removed before."""

        async def remove(sandbox_id: str) -> None:
            runner = self._runners.of(sandbox_id)
            async with runner.lock:
                await self._remove(sandbox_id)

        recorded = await self._database.run(lambda db: pooled.owned_or_orphaned(db, nodes.alive(db)))
        await asyncio.gather(*(remove(each) for each in recorded if each not in self._pooled.by_id))

    async def close(self) -> None:
        await self._tasks.close()
        with suppress(SandyardError, TimeoutError):
            await asyncio.wait_for(self.tidy(), _CLOSE_TIMEOUT)
