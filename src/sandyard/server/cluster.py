"""All that a server needs beside its own parts, once its database is shared."""

import socket
from typing import TYPE_CHECKING

from sandyard.concurrency import Tasks
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.server.forwarding import Forwarder
from sandyard.server.listening import Listener
from sandyard.server.membership import Membership
from sandyard.server.peers import Peers
from sandyard.store import nodes, schema
from sandyard.store.nodes import Profile
from sandyard.store.records import Placement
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
            on_lapse=self._fail_closed,
            on_displaced=services.stopping.set,
        )
        self.peers = Peers(database.node, services.vault.derive, lambda: self.membership.nodes)
        self.forwarder = Forwarder(database, reconciler, self.membership, self.peers)
        reconciler.leases.can_serve = self._can_serve
        reconciler.leases.on_move.append(lambda: self._tasks.spawn(services.previews.load(), expected=SandyardError))

    def _can_serve(self, placement: Placement | None) -> bool:
        configured = [(each.terms.driver, each.options) for each in self._services.config.fleet().backends]
        return not placement or (placement.driver, placement.options) in configured

    def _fail_closed(self) -> None:
        """It could miss a revocation now, or that another server has closed a preview."""
        self._services.keyring.cut_off_all()
        self._services.previews.suspend()
        self._services.reconciler.stand_back()

    async def _reload(self) -> None:
        await self._services.keyring.load()
        await self._services.vault.load()

    async def _take_over(self, node: str) -> None:
        await self._services.catalog.fail_leftovers(node)
        await self._services.reconciler.reconcile()

    async def join(self) -> None:
        services = self._services
        if services.private and (await services.database.run(nodes.everyone)).keys() - {services.database.node}:
            message = "this home's server is not running, and it is one of several, so it does not start by itself"
            hint = Hint(action="start", command="sandyard serve --listen HOST:PORT")
            raise SandyardError(ErrorCode.UNAVAILABLE, "server_not_started", message, hint=hint)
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
