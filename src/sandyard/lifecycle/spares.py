"""The sandboxes that wait in warm pools, and which requests may have one."""

import asyncio
import hashlib
from dataclasses import dataclass, field

from sqlalchemy import Connection

from sandyard.backends.contract import DataPlane
from sandyard.lifecycle.router import Route, taken_on
from sandyard.model.base import to_json
from sandyard.model.plane import Instance
from sandyard.store import spares
from sandyard.store.database import Database
from sandyard.store.records import Placement

# The ttl of a spare, which is renewed while it waits. No backend can shorten a ttl, so a shorter request starts cold.
HOLD = 60.0

# These choose the backend, or are the server's business alone. Any other field must be the same as the spare's.
_OF_NO_ACCOUNT = {
    *("environment_class", "fallback_class", "backend", "isolation", "arch", "region", "placement", "limits"),
    *("name", "labels", "task_id", "env", "network", "allow", "deny", "secrets", "inherit_auth", "template"),
    *("ttl", "idle_timeout", "queue_timeout", "startup_timeout"),
}


def shape_of(route: Route) -> str:
    """The same for two requests if their backend would make the same thing for both."""
    request, placement, supplies = route.request, route.placement, route.applicant.grant.supplies
    assert placement
    parts = (
        placement.model_dump(mode="json", include={"backend", "driver", "options", "size", "image"}),
        request.model_dump(mode="json", exclude=_OF_NO_ACCOUNT),
        supplies.image_digest or request.template or "base",
        request.image and route.applicant.tenancy.name,  # each tenant has its own names for images
        None if "gateway" in placement.features else request.network,
        request.holds_secrets,
    )
    return hashlib.sha256(to_json(parts, sort_keys=True).encode()).hexdigest()


@dataclass
class Spare:
    id: str
    pool: str
    tenant: str  # whose image it has
    shape: str
    placement: Placement
    places: int | None  # on its backend
    image_id: str | None = None
    boot: tuple[Instance, DataPlane] | None = None
    is_ready: bool = False
    is_claimed: bool = False
    is_taken: bool = False  # by its claimant, who found it fit
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


def dismiss(unwanted: list[Spare]) -> None:
    for spare in unwanted:
        spare.dismissed.set()


def places_left(db: Connection, placement: Placement, places: int) -> int:
    return places - taken_on(db, placement) - spares.count_on(db, placement.backend, own=True)


class Spares:
    """Those of this server, from their start until they are taken or removed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.by_id: dict[str, Spare] = {}

    def of(self, pool: str) -> list[Spare]:
        return [spare for spare in self.by_id.values() if spare.pool == pool and not spare.dismissed.is_set()]

    def shape_for(self, route: Route) -> str | None:
        """That of the spares which would do, if there may be any."""
        return shape_of(route) if self.by_id and route.placement and route.request.ttl >= HOLD else None

    def take(self, sandbox_id: str, tenant: str, image_id: str | None) -> tuple[Instance, DataPlane] | None:
        """One that has been claimed in the store, unless it has ended or its image's name means another now."""
        if not (spare := self.by_id.get(sandbox_id)):
            return None
        spare.is_claimed, spare.is_taken = True, spare.image_id == image_id and not spare.dismissed.is_set()
        stale = spare.image_id != image_id and spare.tenant == tenant
        dismiss([spare, *(each for each in self.of(spare.pool) if stale and each.image_id == spare.image_id)])
        return spare.boot if spare.is_taken else None

    async def give_way(self, placement: Placement, waiting: int = 0) -> None:
        """For a sandbox that has a place on that backend and is about to use it, or for those `waiting` for one."""

        def in_the_way(spare: Spare) -> bool:
            return spare.placement.backend == placement.backend and spare.places is not None and not spare.is_claimed

        while there := [*filter(in_the_way, self.by_id.values())]:
            if (over := waiting - await self._database.run(places_left, placement, there[-1].places or 0)) <= 0:
                return
            # One that is still starting would have to be waited for.
            leaving = sorted(filter(in_the_way, there), key=lambda s: (not s.is_ready, not s.dismissed.is_set()))[:over]
            dismiss(leaving)
            await asyncio.gather(*(spare.gone.wait() for spare in leaving))
