"""All that a server needs beside its own parts, once its database is shared."""

import socket
from typing import TYPE_CHECKING

from sandyard.concurrency import Tasks
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.forwarding import Forwarder
from sandyard.server.listening import Listener
from sandyard.server.membership import Membership
from sandyard.server.peers import Peers
from sandyard.store import schema
from sandyard.store.nodes import Profile
from sandyard.store.sandboxes import Placement
from sandyard.version import __version__

if TYPE_CHECKING:
    from sandyard.server.services import Services


class Cluster:
    def __init__(self, services: "Services", listener: Listener | None) -> None:
        self._services, self._tasks = services, Tasks()
        database, reconciler = services.database, services.reconciler
        profile = Profile(
            name=listener.own_url.partition("//")[2] if listener else socket.gethostname(),
            url=listener.own_url if listener else None,
            certificate=listener.certificate if listener else None,
            version=__version__,
            holder=reconciler.leases.holder,
            lease=services.config.recent().server.lease,
        )
        self.membership = Membership(
            database,
            reconciler,
            profile,
            reload=self._reload,
            on_death=self._take_over,
            on_displaced=services.stopping.set,
        )
        self.peers = Peers(database.node, services.vault.derive, lambda: self.membership.nodes)
        self.forwarder = Forwarder(database, reconciler, self.membership, self.peers)
        reconciler.leases.can_serve = self._can_serve
        reconciler.leases.on_move.append(lambda: self._tasks.spawn(services.previews.load(), expected=SandyardError))

    def _can_serve(self, placement: Placement | None) -> bool:
        """A private server takes nothing, since no other could pass a call on to it."""
        configured = [(each.terms.driver, each.options) for each in self._services.config.fleet().backends]
        return not self._services.private and (not placement or (placement.driver, placement.options) in configured)

    async def _reload(self) -> None:
        await self._services.keyring.load()
        await self._services.vault.load()

    async def _take_over(self, node: str) -> None:
        await self._services.catalog.fail_leftovers(node)
        await self._services.reconciler.reconcile()

    async def join(self) -> None:
        services = self._services
        had_key = services.home.secrets_key.exists()
        ours = services.vault.derive("fingerprint").hex()
        if await services.database.run(schema.setting, "secrets_key", ours) != ours:
            if not had_key:
                services.home.secrets_key.unlink()
            message = (
                f"servers of one database need the same secrets.key; copy another's to {services.home.secrets_key}"
            )
            raise SandyardError(ErrorCode.CONFLICT, "secrets_key", message)
        await self.membership.join()

    async def close(self) -> None:
        await self._tasks.close()
        await self.membership.close()
        await self.peers.close()
