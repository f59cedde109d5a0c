"""Renews this server's leases in a shared database, and learns which other servers are alive."""

import time
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection

from sandyard.model.errors import SandyardError
from sandyard.server.store import events, nodes, sandboxes
from sandyard.server.store.database import Database
from sandyard.server.store.nodes import Node, Profile

HEARTBEAT_INTERVAL = 0.5


@dataclass(frozen=True)
class Heartbeat:
    """What one renewal of the leases has shown."""

    lease_status: str  # "lapsed" if the leases had run out, and "displaced" if another server is this node now
    has_new_events: bool
    ended: list[str]  # this node's sandboxes whose end is on record, and whose cleanup has not been tried
    newly_down: list[Node]


class Membership:
    def __init__(self, database: Database, profile: Profile) -> None:
        self._database = database
        self._last_event = 0
        self.profile = profile
        self.nodes: dict[str, Node] = {}
        self.leases_last_until = 0.0  # by `time.monotonic`

    @property
    def has_leases(self) -> bool:
        """Whether it is certain that no other server has taken any of this one's sandboxes."""
        return time.monotonic() < self.leases_last_until

    async def join(self) -> None:
        await self._database.run(nodes.join, self.profile)

    def _renew(self, db: Connection) -> tuple[str, dict[str, Node], int, list[str]]:
        return nodes.renew(db, self.profile), nodes.everyone(db), events.last_serial(db), sandboxes.just_ended(db)

    async def renew(self) -> Heartbeat:
        began = time.monotonic()
        known_down = {node.id for node in self.nodes.values() if not node.alive}
        lease_status, self.nodes, last_event, ended = await self._database.run(self._renew)
        if lease_status != "displaced":
            self.leases_last_until = began + self.profile.lease
        has_new_events = last_event != self._last_event
        self._last_event = last_event
        newly_down = [node for node in self.nodes.values() if not node.alive and node.id not in known_down]
        return Heartbeat(lease_status, has_new_events, ended, newly_down)

    async def leave(self) -> None:
        """Give the leases up, once this server acts no more, so that the others can take over at once."""
        with suppress(SandyardError):
            await self._database.run(nodes.leave, self.profile.holder)
