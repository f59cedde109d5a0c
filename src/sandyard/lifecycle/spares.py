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
from sandyard.store.sandboxes import Placement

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
    shape: str
    placement: Placement
    places: int | None  # on its backend
    image_id: str | None = None
    boot: tuple[Instance, DataPlane] | None = None
    is_ready: bool = False
    is_taken: bool = False
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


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

    def take(self, sandbox_id: str, image_id: str | None) -> tuple[Instance, DataPlane] | None:
        """One that has been claimed in the store, unless it has ended or its image's name has moved on."""
        if not (spare := self.by_id.get(sandbox_id)) or spare.dismissed.is_set():
            return None
        if spare.image_id != image_id:
            for stale in (each for each in self.of(spare.pool) if each.image_id == spare.image_id):
                stale.dismissed.set()
            return None
        spare.is_taken = True
        spare.dismissed.set()
        return spare.boot

    async def give_way(self, placement: Placement) -> None:
        """For a sandbox that has a place on that backend, and is about to use it."""
        while there := [s for s in self.by_id.values() if s.placement.backend == placement.backend and s.places]:
            if (over := -await self._database.run(places_left, placement, there[-1].places or 0)) <= 0:
                return
            leaving = sorted(there, key=lambda spare: (not spare.dismissed.is_set(), not spare.is_ready))[:over]
            for spare in leaving:
                spare.dismissed.set()
            await asyncio.gather(*(spare.gone.wait() for spare in leaving))
