"""Finds the backend for a request: asks each what it can do and how full it is, and lets admission judge."""

import asyncio
import itertools
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, not_attachable
from sandyard.backends.registry import Backend, Drivers, capabilities_of
from sandyard.backends.watches import min_free_inodes
from sandyard.model.capabilities import BackendInfo, Capabilities, Verdict
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.request import AttachRequest, Isolation, SandboxRequest
from sandyard.model.units import format_size
from sandyard.server.control.admission import fairness, routing
from sandyard.server.control.admission.classes import Need, needs
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admission.policy import BackendPolicy
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.control.config import Fleet
from sandyard.server.control.emulation import emulating
from sandyard.server.control.errors import unsupported
from sandyard.server.store import nodes, pooled, queue
from sandyard.server.store.database import Database
from sandyard.server.store.records import Attachment, Origin, Placement, ResolvedSources, SandboxRecord

_LATER = "full", "down"


class Offer(NamedTuple):
    request: SandboxRequest
    placement: Placement


@dataclass
class Route:
    """Where a request goes. `request` has its class filled in. With no `placement`, no backend can take it now."""

    asked: SandboxRequest
    request: SandboxRequest
    origin: Origin
    entitlements: Entitlements
    placement: Placement | None = None
    offer: Offer | None = None  # what it gets, or the first that it would wait for
    verdicts: list[Verdict] = field(default_factory=list)
    probed: dict[str, Capabilities] = field(default_factory=dict)

    @property
    def waiting_for(self) -> tuple[str, ...]:
        """The backends that could take it later."""
        return tuple(sorted({verdict.backend for verdict in self.verdicts if verdict.outcome in _LATER}))

    def refusal(self) -> SandyardError:
        return routing.refusal(self.request, self.entitlements.grant.supplies, self.verdicts, self.probed)

    def still_has_room(self, db: Connection, asked_at: float) -> bool:
        """Check the backend's capacity again, in the transaction that takes the slot."""
        assert self.placement
        maximum = self.probed[self.placement.backend].max_sandboxes
        return not why_full(db, self.entitlements.tenancy, self.placement, maximum, asked_at)


def taken_on(db: Connection, placement: Placement) -> int:
    """Count a backend's taken slots. This server's warm pools give theirs up on demand, and another's do not."""
    elsewhere = 0 if placement.host_bound else pooled.count_on(db, placement.backend, own=False)
    return queue.count_held(db, placement.backend, placement.host_bound) + elsewhere


def why_full(
    db: Connection, tenancy: Tenancy, placement: Placement, maximum: int | None, asked_at: float
) -> str | None:
    """Return why a request gets no slot, or None. A free slot may be due to a request that waits ahead of it."""
    if maximum is None:
        return None
    held = taken_on(db, placement)
    holders = queue.holders(db, placement.backend, placement.host_bound)
    waiting = queue.waiting(db, placement.backend, placement.host_bound)
    if held < maximum and (own := holders.get(tenancy.name, 0)) >= fairness.share_of(tenancy, maximum):
        return f"keeps its last places for other tenants, and this one holds {own} of its {maximum}"
    ahead = fairness.count_ahead(tenancy.name, asked_at, holders, waiting)
    if held + ahead < maximum:
        return None
    return f"is full, with {held} of {maximum} sandboxes" + (f" and {ahead} waiting" if ahead else "")


def _as_shown(policy: BackendPolicy | None, tenant: str | None) -> dict[str, JsonValue]:
    """Return the rules that a backend's policy states. A tenant is not told the names of the others."""
    shown = policy.model_dump(mode="json", exclude_defaults=True) if policy else {}
    for table in (shown, shown.get("unless_approved", {})):
        if tenant and "tenants" in table:
            table["tenants"] = [name for name in table["tenants"] if name == tenant]
    return shown


class Router:
    def __init__(self, database: Database, drivers: Drivers, home: Path) -> None:
        self._home = home
        self._database = database
        self._drivers = drivers

    def check_disk(self, fleet: Fleet) -> None:
        disk, least_inodes = os.statvfs(self._home), min_free_inodes(fleet.min_free_disk)
        if (free := disk.f_bavail * disk.f_frsize) < fleet.min_free_disk:
            has, needed = format_size(free), format_size(fleet.min_free_disk)
        elif disk.f_files and disk.f_favail < least_inodes:  # some file systems have no fixed number of inodes
            has, needed = f"{disk.f_favail:,} inodes", f"{least_inodes:,}"
        else:
            return
        message = (
            f"the state folder's disk has {has} free, and sandboxes start only with {needed}; "
            "delete a sandbox or an image, or lower [server] min_free_disk"
        )
        raise SandyardError(ErrorCode.UNAVAILABLE, "disk_full", message, retryable=True)

    async def readmit(self, record: SandboxRecord, fleet: Fleet, ttl: float | None) -> tuple[Placement, int | None]:
        """Check that a stopped sandbox's backend can still run it. Return today's placement and its slot count."""
        self.check_disk(fleet)
        was = record.placement
        assert was
        driver = self._drivers.get(was.driver, was.options)
        same = [each for each in fleet.backends if (each.terms.driver, each.options) == (was.driver, was.options)]
        listed = [*(each for each in fleet.backends if each.name == was.backend), *same]  # it may have been renamed
        terms = listed[0].terms if listed else None
        request = record.request.model_copy(update={"ttl": ttl}) if ttl else record.request
        tenancy = fleet.tenants[record.tenant].on(listed[0].name if listed else was.backend)
        request = Entitlements(tenancy, record.grant).with_allowed_defaults(request)
        resolved = record.grant.supplies
        probed = await emulating(driver, await capabilities_of(driver), resolved.arch or request.arch)
        probed = probed.model_copy(update={"region": (terms.region or probed.region) if terms else was.region})
        if (verdict := routing.judge(request, was.backend, was.driver, probed, resolved)).reasons:
            raise routing.refusal(request, resolved, [verdict], {was.backend: probed}).about(sandbox_id=record.id)
        size = routing.size_on(request, probed.model_copy(update={"default_limits": driver.default_limits}), resolved)
        today: dict[str, object] = {"region": probed.region, "size": size}
        if terms:
            today |= {"backend": listed[0].name, "billable": listed[0].billable, "price": terms.price}
        counts = probed.max_sandboxes, terms.max_sandboxes if terms else None
        return was.model_copy(update=today), min((count for count in counts if count is not None), default=None)

    async def look_up(self, wanted: AttachRequest, fleet: Fleet) -> Attachment:
        """Ask a backend what it is that the caller wants to attach."""
        [(_, backend)] = routing.ranked(fleet.backends, wanted.backend)
        if not (attaching := self._drivers.of(backend).attaching):
            raise unsupported("no_capability", f"backend {backend.name} has nothing that can be attached")
        if problem := (await self._drivers.capabilities(backend)).problem:
            message = f"backend {backend.name} does not work: {problem.detail}"
            hint = Hint(action="diagnose", command="sandyard doctor")
            raise SandyardError(ErrorCode.UNAVAILABLE, "backend_down", message, hint=hint)
        try:
            resource = await attaching.look_up(wanted.native_id)
        except BackendError as error:
            raise error.as_refusal() from None
        if not resource:
            message = f"backend {backend.name} has nothing named {wanted.native_id[:200]!r}"
            raise SandyardError(ErrorCode.NOT_FOUND, "resource_not_found", message)
        if wanted.on_end == "delete" and (why := resource.why_kept):
            raise not_attachable(wanted.native_id, f"{why}, so it cannot be deleted at the end; keep it instead")
        return Attachment(driver=backend.terms.driver, resource=resource, on_end=wanted.on_end)

    async def backends(self, fleet: Fleet, tenant: str | None, *, refresh: bool = False) -> list[BackendInfo]:
        """Describe the backends, in the order in which they are preferred."""
        ranked = [backend for _, backend in routing.ranked(fleet.backends, None)]
        probed = await asyncio.gather(*(self._drivers.capabilities(backend, refresh=refresh) for backend in ranked))
        several = len(await self._database.run(nodes.everyone)) > 1
        return [
            BackendInfo(
                name=backend.name,
                driver=backend.terms.driver,
                owner=backend.terms.owner,
                policy=_as_shown(fleet.tenants.backend_policies.get(backend.name), tenant),
                priority=backend.terms.priority,
                billable=backend.billable,
                price=backend.terms.price,
                sandboxes=await self._database.run(
                    queue.count_held, backend.name, self._drivers.of(backend).host_bound, tenant
                ),
                per_server=several and self._drivers.of(backend).host_bound,
                capabilities=capabilities,
            )
            for backend, capabilities in zip(ranked, probed, strict=True)
            if not (backend.implied and capabilities.problem and not all(other.problem for other in probed))
        ]

    async def _capabilities(self, route: Route, backend: Backend) -> Capabilities:
        if backend.name not in route.probed:
            probed, attached = await self._drivers.capabilities(backend), route.entitlements.grant.supplies.attached
            route.probed[backend.name] = routing.as_attached(probed, attached.resource) if attached else probed
        return route.probed[backend.name]

    async def _for_arch(self, route: Route, need: Need, backend: Backend, candidates: list[Backend]) -> Capabilities:
        """Return a backend's capabilities. It emulates an architecture only if no working backend has it natively."""
        capabilities = await self._capabilities(route, backend)
        if (arch := route.entitlements.grant.supplies.arch or need.request.arch) in (None, capabilities.arch):
            return capabilities
        if (driver := self._drivers.of(backend)).emulation:
            probed = [await self._capabilities(route, each) for each in candidates]
            if not any(each.arch == arch and each.images and not each.problem for each in probed):
                return await emulating(driver, capabilities, arch)
        return capabilities

    async def _candidates(self, route: Route, need: Need, fleet: Fleet) -> list[Backend]:
        """Rank the backends. One with no isolation leads its equals if that is asked for, and is last as a fallback."""
        ranked = routing.ranked(fleet.backends, need.request.backend)
        if need.request.isolation != Isolation.NONE:
            return [backend for _, backend in ranked]
        isolated = {b.name: (await self._capabilities(route, b)).isolation != Isolation.NONE for _, b in ranked}
        if need.fallback:
            return sorted((backend for _, backend in ranked), key=lambda backend: not isolated[backend.name])
        equals = ([backend for _, backend in group] for _, group in itertools.groupby(ranked, lambda pair: pair[0]))
        return [backend for group in equals for backend in sorted(group, key=lambda backend: isolated[backend.name])]

    def _offer(self, need: Need, backend: Backend, capabilities: Capabilities, resolved: ResolvedSources) -> Offer:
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
            provider_bills=backend.billable and not resolved.attached and self._drivers.of(backend).billing is not None,
            size=routing.size_on(need.request, capabilities, resolved),
            max_retain=capabilities.max_retain,
            fallback=need.fallback,
            features=routing.features_for(need.request, capabilities, is_service=bool(resolved.member)),
            maturity=capabilities.maturity,
            host_bound=self._drivers.of(backend).host_bound,
            image=resolved.origin if resolved.image_digest else need.request.image or capabilities.base_image,
            at=time.time(),
        )
        request = need.request.model_copy(update={"network": routing.network_on(need.request, capabilities)})
        return Offer(request, placement)

    async def route(
        self,
        asked: SandboxRequest,
        fleet: Fleet,
        entitlements: Entitlements,
        *,
        asked_at: float = math.inf,
        passed_over: Mapping[str, Verdict] = {},
        thorough: bool = False,
    ) -> Route:
        """Find the first backend that can take a request. With `thorough`, judge the others too."""
        wanted = needs(asked, fleet.classes)
        fleet.network.check_groups([entry for need in wanted for entry in need.request.allow or ()])
        entitlements.check_request(wanted[0].request)
        route = Route(asked, wanted[0].request, fleet.origin, entitlements)
        resolved = entitlements.grant.supplies
        for need in wanted:
            candidates = await self._candidates(route, need, fleet)
            for backend in candidates:
                capabilities = await self._for_arch(route, need, backend, candidates)
                another_works = any(not other.problem for other in route.probed.values())
                if backend.implied and capabilities.problem and another_works and not asked.backend:
                    continue
                there = entitlements.on(backend.name)
                request = there.with_allowed_defaults(there.with_allowed_ttl(need.request, capabilities.max_lifetime))
                verdict = routing.judge(request, backend.name, backend.terms.driver, capabilities, resolved)
                if verdict.outcome != "unsuitable":
                    offer = self._offer(Need(request, need.fallback), backend, capabilities, resolved)
                    if barred := next(entitlements.backend_violations(*offer, probed=not capabilities.problem), None):
                        reasons = [barred.message]
                        verdict = Verdict(backend=backend.name, outcome="barred", rule=barred.rule, reasons=reasons)
                    elif verdict.outcome == "eligible":
                        verdict = passed_over.get(backend.name) or await self._with_room(
                            verdict, entitlements.tenancy, offer.placement, capabilities, asked_at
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
        self, verdict: Verdict, tenancy: Tenancy, placement: Placement, capabilities: Capabilities, asked_at: float
    ) -> Verdict:
        maximum = capabilities.max_sandboxes
        why = None if maximum is None else await self._database.run(why_full, tenancy, placement, maximum, asked_at)
        return Verdict(backend=verdict.backend, outcome="full", reasons=[why]) if why else verdict
