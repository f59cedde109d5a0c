"""This server's part among those that share a database: it keeps its leases, and follows what the others do."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.model.errors import SandyardError
from sandyard.store import events, nodes, sandboxes
from sandyard.store.database import Database
from sandyard.store.nodes import Node, Profile

_log = logging.getLogger(__name__)

PULSE = 0.5


class Membership:
    """`reload` reads keys and secrets again. `on_death` gets a node that has fallen silent."""

    def __init__(
        self,
        database: Database,
        reconciler: Reconciler,
        profile: Profile,
        *,
        reload: Callable[[], Awaitable[None]],
        on_death: Callable[[str], Coroutine[None, None, None]],
        on_lapse: Callable[[], None],
        on_displaced: Callable[[], None],
    ) -> None:
        self._database, self._reconciler, self.profile = database, reconciler, profile
        self._reload, self._on_death, self._on_displaced = reload, on_death, on_displaced
        self._on_lapse, self._has_lapsed = on_lapse, False
        self._tasks, self._looking = Tasks(), asyncio.Lock()
        self._next_look: asyncio.Task[None] | None = None
        self._revision: str | None = None
        self._last_event, self._sure_until = 0, 0.0
        self._lapse: asyncio.TimerHandle | None = None
        self.nodes: dict[str, Node] = {}

    @property
    def has_leases(self) -> bool:
        """Whether it is certain that no other server has taken any of its sandboxes."""
        return time.monotonic() < self._sure_until

    async def join(self) -> None:
        await self._database.run(nodes.join, self.profile)
        await self._pulse()
        self._tasks.spawn(self._keep_up())

    async def _look(self) -> None:
        async with self._looking:
            self._next_look = None
            if (revision := await self._database.run(nodes.revision)) != self._revision:
                await self._reload()
                self._revision = revision

    async def catch_up(self) -> None:
        """With every change of a key or a secret that any server has answered. Callers share one look at the store."""
        self._next_look = self._next_look or self._tasks.spawn(self._look(), expected=SandyardError)
        await asyncio.shield(self._next_look)

    def _renew(self, db: Connection) -> tuple[str, dict[str, Node], int, list[str]]:
        return nodes.renew(db, self.profile), nodes.everyone(db), events.last_serial(db), sandboxes.just_ended(db)

    def _note_lapse(self) -> None:
        self._has_lapsed = True
        self._on_lapse()

    async def _pulse(self) -> None:
        began, before = time.monotonic(), self.nodes
        standing, self.nodes, last_event, ended = await self._database.run(self._renew)
        if standing == "displaced":
            _log.error("this server stops: a copy of this home has joined the database, or it has been forgotten")
            self._on_displaced()
            return
        if self._lapse:
            self._lapse.cancel()
        self._sure_until = began + self.profile.lease
        self._lapse = asyncio.get_running_loop().call_later(self._sure_until - time.monotonic(), self._note_lapse)
        if standing == "lapsed" or self._has_lapsed:
            self._has_lapsed = True  # until that has succeeded
            await self._reconciler.check_leases()
            self._has_lapsed = not self.has_leases
        if last_event != self._last_event:
            self._last_event = last_event
            self._database.wake_listeners()
            self._reconciler.attend(ended)
        for node in self.nodes.values():
            if not node.alive and (node.id not in before or before[node.id].alive):
                _log.info("the server %s is down", node.name)
                self._tasks.spawn(self._on_death(node.id), expected=SandyardError)
        await self.catch_up()

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(PULSE)
            try:
                await self._pulse()
            except SandyardError:
                pass
            except Exception:
                _log.exception("the leases were not renewed")

    async def close(self) -> None:
        """Once it acts no more, so that the others can take over at once."""
        await self._tasks.close()
        if self._lapse:
            self._lapse.cancel()
        with suppress(SandyardError):
            await self._database.run(nodes.leave, self.profile.holder)
