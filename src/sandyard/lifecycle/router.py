"""Finds the backend for a request: asks each what it can do and how full it is, and lets admission judge."""

import asyncio
import itertools
import math
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection

from sandyard.admission import routing
from sandyard.admission.applicant import Applicant
from sandyard.admission.classes import Need, needs
from sandyard.admission.tenants import Tenants
from sandyard.backends.limits import granted
from sandyard.backends.registry import Backend, Drivers, has_bills
from sandyard.gateway.settings import NetworkSettings
from sandyard.model.capabilities import BackendInfo, Capabilities, Verdict
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.request import Isolation, Requirements, SandboxRequest
from sandyard.model.units import format_size
from sandyard.store import nodes, sandboxes, spares
from sandyard.store.database import Database
from sandyard.store.records import Origin, Placement, SandboxRecord, Supplies

_LATER = "full", "down"


@dataclass(frozen=True)
class Fleet:
    """What the config offers."""

    backends: list[Backend]
    classes: Mapping[str, Requirements]
    tenants: Tenants
    network: NetworkSettings
    min_free_disk: int
    origin: Origin


class Offer(NamedTuple):
    request: SandboxRequest
    placement: Placement


@dataclass
class Route:
    """`request` has its class filled in. With no `placement`, no backend can take it now."""

    asked: SandboxRequest
    request: SandboxRequest
    origin: Origin
    applicant: Applicant
    placement: Placement | None = None
    offer: Offer | None = None  # what it gets, or the first that it would wait for
    verdicts: list[Verdict] = field(default_factory=list)
    probed: dict[str, Capabilities] = field(default_factory=dict)

    @property
    def waiting_for(self) -> tuple[str, ...]:
        """The backends that could take it later."""
        return tuple(sorted({verdict.backend for verdict in self.verdicts if verdict.outcome in _LATER}))

    def refusal(self) -> SandyardError:
        return routing.refusal(self.request, self.verdicts, self.probed)

    def still_has_room(self, db: Connection, asked_at: float) -> bool:
        """For the transaction that takes the place."""
        assert self.placement
        return not why_full(db, self.placement, self.probed[self.placement.backend].max_sandboxes, asked_at)


def taken_on(db: Connection, placement: Placement) -> int:
    """Places on its backend. This server's warm pools give theirs up on demand, and another's cannot be asked to."""
    elsewhere = 0 if placement.host_bound else spares.count_on(db, placement.backend, own=False)
    return sandboxes.count_on(db, placement.backend, placement.host_bound) + elsewhere


def why_full(db: Connection, placement: Placement, most: int | None, asked_at: float) -> str | None:
    """Those who have waited longer come first, so a place that has just become free may be spoken for."""
    if most is None:
        return None
    held, ahead = (
        taken_on(db, placement),
        sandboxes.count_waiting(db, placement.backend, placement.host_bound, asked_at),
    )
    if held + ahead < most:
        return None
    return f"is full, with {held} of {most} sandboxes" + (f" and {ahead} waiting" if ahead else "")


class Router:
    def __init__(self, database: Database, drivers: Drivers, home: Path) -> None:
        self._home = home
        self._database = database
        self._drivers = drivers

    def check_disk(self, fleet: Fleet) -> None:
        if (free := shutil.disk_usage(self._home).free) < fleet.min_free_disk:
            message = (
                f"the state folder's disk has {format_size(free)} free, and sandboxes start only with "
                f"{format_size(fleet.min_free_disk)}; delete a sandbox or an image, or lower [server] min_free_disk"
            )
            raise SandyardError(ErrorCode.UNAVAILABLE, "disk_full", message, retryable=True)

    async def readmit(self, record: SandboxRecord, fleet: Fleet) -> tuple[Placement, int | None]:
        """Checks that a stopped sandbox's own backend can still run it. Gives today's terms, and its places."""
        self.check_disk(fleet)
        was = record.placement
        assert was
        driver = self._drivers.get(was.driver, was.options)
        same = [each for each in fleet.backends if (each.terms.driver, each.options) == (was.driver, was.options)]
        listed = [*(each for each in fleet.backends if each.name == was.backend), *same]  # it may have been renamed
        terms, probed = listed[0].terms if listed else None, await driver.capabilities()
        probed = probed.model_copy(update={"region": (terms.region or probed.region) if terms else was.region})
        if (verdict := routing.judge(record.request, was.backend, was.driver, probed, record.grant.supplies)).reasons:
            raise routing.refusal(record.request, [verdict], {was.backend: probed}).about(sandbox_id=record.id)
        today: dict[str, object] = {
            "region": probed.region,
            "size": granted(record.request, driver.default_limits, probed.max_limits),
        }
        if terms:
            today |= {"backend": listed[0].name, "billable": listed[0].billable, "price": terms.price}
        counts = probed.max_sandboxes, terms.max_sandboxes if terms else None
        return was.model_copy(update=today), min((count for count in counts if count is not None), default=None)

    async def backends(self, fleet: Fleet, tenant: str | None, *, refresh: bool = False) -> list[BackendInfo]:
        """In the order in which they are preferred."""
        ranked = [backend for _, backend in routing.ranked(fleet.backends, None)]
        probed = await asyncio.gather(*(self._drivers.capabilities(backend, refresh=refresh) for backend in ranked))
        several = len(await self._database.run(nodes.everyone)) > 1
        return [
            BackendInfo(
                name=backend.name,
                driver=backend.terms.driver,
                priority=backend.terms.priority,
                billable=backend.billable,
                price=backend.terms.price,
                sandboxes=await self._database.run(
                    sandboxes.count_on, backend.name, self._drivers.of(backend).host_bound, tenant
                ),
                per_server=several and self._drivers.of(backend).host_bound,
                capabilities=capabilities,
            )
            for backend, capabilities in zip(ranked, probed, strict=True)
            if not (backend.implied and capabilities.problem and not all(other.problem for other in probed))
        ]

    async def _capabilities(self, route: Route, backend: Backend) -> Capabilities:
        if backend.name not in route.probed:
            route.probed[backend.name] = await self._drivers.capabilities(backend)
        return route.probed[backend.name]

    async def _candidates(self, route: Route, need: Need, fleet: Fleet) -> list[Backend]:
        """Among equals, one with no isolation goes first for a request that names that. As a fallback it goes last."""
        ranked = routing.ranked(fleet.backends, need.request.backend)
        if need.request.isolation != Isolation.NONE:
            return [backend for _, backend in ranked]
        isolated = {b.name: (await self._capabilities(route, b)).isolation != Isolation.NONE for _, b in ranked}
        if need.fallback:
            return sorted((backend for _, backend in ranked), key=lambda backend: not isolated[backend.name])
        equals = ([backend for _, backend in group] for _, group in itertools.groupby(ranked, lambda pair: pair[0]))
        return [backend for group in equals for backend in sorted(group, key=lambda backend: isolated[backend.name])]

    def _offer(self, need: Need, backend: Backend, capabilities: Capabilities, supplies: Supplies) -> Offer:
        disk = need.request.disk and capabilities.max_limits.disk
        lacks = {"stop", "resize"} if disk and capabilities.disk_in_memory else set() if disk else {"resize"}
        placement = Placement(
            backend=backend.name,
            driver=backend.terms.driver,
            options=backend.options,
            isolation=capabilities.isolation,
            arch=capabilities.arch,
            cost_class=capabilities.cost_class,
            region=capabilities.region,
            billable=backend.billable,
            price=backend.terms.price,
            provider_bills=backend.billable and has_bills(backend.terms.driver),
            size=granted(need.request, capabilities.default_limits, capabilities.max_limits),
            fallback=need.fallback,
            features=[name for name in capabilities.features if name not in lacks],
            host_bound=self._drivers.of(backend).host_bound,
            image=supplies.origin if supplies.image_digest else need.request.image or capabilities.base_image,
            at=time.time(),
        )
        return Offer(
            need.request.model_copy(update={"network": routing.network_on(need.request, capabilities)}), placement
        )

    async def route(
        self,
        asked: SandboxRequest,
        fleet: Fleet,
        applicant: Applicant,
        *,
        asked_at: float = math.inf,
        passed_over: Mapping[str, Verdict] = {},
        thorough: bool = False,
    ) -> Route:
        """Looks no further than the first backend that can take it, unless `thorough` is set."""
        wanted = needs(asked, fleet.classes)
        fleet.network.check_groups([entry for need in wanted for entry in need.request.allow or ()])
        applicant.check_request(wanted[0].request)
        route, supplies = Route(asked, wanted[0].request, fleet.origin, applicant), applicant.grant.supplies
        for need in wanted:
            for backend in await self._candidates(route, need, fleet):
                capabilities = await self._capabilities(route, backend)
                another_works = any(not other.problem for other in route.probed.values())
                if backend.implied and capabilities.problem and another_works and not asked.backend:
                    continue
                verdict = routing.judge(need.request, backend.name, backend.terms.driver, capabilities, supplies)
                if verdict.outcome != "unsuitable":
                    offer = self._offer(need, backend, capabilities, supplies)
                    if bar := next(applicant.bars(*offer, probed=not capabilities.problem), None):
                        verdict = Verdict(backend=backend.name, outcome="barred", rule=bar.rule, reasons=[bar.message])
                    elif verdict.outcome == "eligible":
                        verdict = passed_over.get(backend.name) or await self._with_room(
                            verdict, offer.placement, capabilities, asked_at
                        )
                    if verdict.outcome == "eligible" and not route.placement:
                        verdict = Verdict(backend=backend.name, outcome="chosen")
                        route.request, route.placement = route.offer = offer
                    elif verdict.outcome in _LATER:
                        route.offer = route.offer or offer
                route.verdicts.append(verdict.model_copy(update={"fallback": need.fallback}))
                if route.placement and not thorough:
                    break
            if route.placement:
                break
        return route

    async def _with_room(
        self, verdict: Verdict, placement: Placement, capabilities: Capabilities, asked_at: float
    ) -> Verdict:
        most = capabilities.max_sandboxes
        why = None if most is None else await self._database.run(why_full, placement, most, asked_at)
        return Verdict(backend=verdict.backend, outcome="full", reasons=[why]) if why else verdict
