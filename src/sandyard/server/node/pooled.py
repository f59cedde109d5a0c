"""The sandboxes that wait in warm pools, and which requests may have one."""

import asyncio
import hashlib
from dataclasses import dataclass, field

from sqlalchemy import Connection

from sandyard.backends.contract import DataPlane
from sandyard.model.base import to_json
from sandyard.model.plane import Instance
from sandyard.server.control.router import Route, taken_on
from sandyard.server.control.settings import POOLED_TTL
from sandyard.server.store import pooled
from sandyard.server.store.database import Database
from sandyard.server.store.records import Placement

# These choose the backend, or are the server's business alone. Any other field must be the same as the pool's.
_IGNORED_FIELDS = {
    *("environment_class", "fallback_class", "backend", "isolation", "arch", "region", "placement", "limits"),
    *("needs", "start", "ready_when"),
    *("name", "labels", "task_id", "env", "network", "allow", "deny", "secrets", "inherit_auth", "template"),
    *("ttl", "renew_ttl", "idle_timeout", "queue_timeout", "startup_timeout"),
}


def pool_key_of(route: Route) -> str:
    """Return a key that is the same for two requests if their backend would make the same sandbox for both."""
    request, placement, resolved = route.request, route.placement, route.entitlements.grant.supplies
    assert placement
    parts = (
        placement.model_dump(mode="json", include={"backend", "driver", "options", "size", "image"}),
        request.model_dump(mode="json", exclude=_IGNORED_FIELDS),
        resolved.image_digest or request.template or "base",
        request.image and route.entitlements.tenancy.name,  # each tenant has its own names for images
        None if "gateway" in placement.features else request.network,
        request.holds_secrets,
    )
    return hashlib.sha256(to_json(parts, sort_keys=True).encode()).hexdigest()


@dataclass
class PooledSandbox:
    id: str
    pool: str
    tenant: str  # whose image it has
    pool_key: str
    placement: Placement
    capacity: int | None  # on its backend
    image_id: str | None = None
    boot: tuple[Instance, DataPlane] | None = None
    is_ready: bool = False
    is_claimed: bool = False
    is_taken: bool = False  # by its claimant, who found it fit
    dismissed: asyncio.Event = field(default_factory=asyncio.Event)
    gone: asyncio.Event = field(default_factory=asyncio.Event)


def dismiss(unwanted: list[PooledSandbox]) -> None:
    for sandbox in unwanted:
        sandbox.dismissed.set()


def free_slots(db: Connection, placement: Placement, capacity: int) -> int:
    return capacity - taken_on(db, placement) - pooled.count_on(db, placement.backend, own=True)


class PooledSandboxes:
    """This server's pooled sandboxes, from their start until they are taken or removed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.by_id: dict[str, PooledSandbox] = {}

    def of(self, pool: str) -> list[PooledSandbox]:
        return [sandbox for sandbox in self.by_id.values() if sandbox.pool == pool and not sandbox.dismissed.is_set()]

    def forget(self, sandbox: PooledSandbox) -> None:
        del self.by_id[sandbox.id]
        sandbox.gone.set()

    def key_for(self, route: Route) -> str | None:
        """Return the key of the pooled sandboxes that would suit a request, if there may be any."""
        return pool_key_of(route) if self.by_id and route.placement and route.request.ttl >= POOLED_TTL else None

    def take(self, sandbox_id: str, tenant: str, image_id: str | None) -> tuple[Instance, DataPlane] | None:
        """Take a sandbox that is claimed in the store, unless it has ended or its image's name now means another."""
        if not (sandbox := self.by_id.get(sandbox_id)):
            return None
        sandbox.is_claimed = True
        sandbox.is_taken = sandbox.image_id == image_id and not sandbox.dismissed.is_set()
        stale = sandbox.image_id != image_id and sandbox.tenant == tenant
        dismiss([sandbox, *(each for each in self.of(sandbox.pool) if stale and each.image_id == sandbox.image_id)])
        return sandbox.boot if sandbox.is_taken else None

    async def make_room(self, placement: Placement, waiting: int = 0) -> None:
        """Free slots on a backend, for a sandbox that is about to use its own, or for the `waiting` requests."""

        def in_the_way(sandbox: PooledSandbox) -> bool:
            return (
                sandbox.placement.backend == placement.backend
                and sandbox.capacity is not None
                and not sandbox.is_claimed
            )

        while there := [*filter(in_the_way, self.by_id.values())]:
            if (over := waiting - await self._database.run(free_slots, placement, there[-1].capacity or 0)) <= 0:
                return
            # One that is still starting would have to be waited for.
            leaving = sorted(filter(in_the_way, there), key=lambda s: (not s.is_ready, not s.dismissed.is_set()))[:over]
            dismiss(leaving)
            await asyncio.gather(*(sandbox.gone.wait() for sandbox in leaving))
