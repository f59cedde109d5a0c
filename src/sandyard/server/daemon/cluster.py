"""Keeps a server among those that share its database: it renews its leases, and acts on what the others do."""

import asyncio
import logging
import time

from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.server.control.cluster.membership import HEARTBEAT_INTERVAL, Membership
from sandyard.server.services import Services
from sandyard.server.store import nodes, schema

_log = logging.getLogger(__name__)


async def fail_leftovers(services: Services, node: str) -> None:
    """End the work that a server which is no more had under way."""
    await services.templates.fail_leftovers(node)
    await services.builds.fail_leftovers(node)
    await services.helpers.end_leftovers(node)


class Cluster:
    def __init__(self, services: Services, membership: Membership) -> None:
        self._services = services
        self._membership = membership
        self._tasks = services.last_tasks
        self._lapse: asyncio.TimerHandle | None = None
        self._has_lapsed = False

    async def _check_secrets_key(self) -> None:
        path = self._services.home.secrets_key
        had_key = path.exists()
        ours = (await asyncio.to_thread(self._services.secrets_key.derive, "fingerprint")).hex()
        if await self._services.database.run(schema.setting, "secrets_key", ours) != ours:
            if not had_key:
                path.unlink()
            message = f"servers of one database need the same secrets.key; copy another's to {path}"
            raise SandyardError(ErrorCode.CONFLICT, "secrets_key", message)

    async def join(self) -> None:
        database = self._services.database
        if self._services.private and (await database.run(nodes.everyone)).keys() - {database.node}:
            message = "this home's server is not running, and it is one of several, so it does not start by itself"
            hint = Hint(action="start", command="sandyard serve --listen HOST:PORT")
            raise SandyardError(ErrorCode.UNAVAILABLE, "server_not_started", message, hint=hint)
        await self._check_secrets_key()
        await self._membership.join()
        await self._beat()
        self._tasks.spawn(self._keep_beating())

    def _fail_closed(self) -> None:
        """Cut off calls and previews once the leases have lapsed, since this server could miss a revocation."""
        self._has_lapsed = True
        self._services.keyring.cut_off_all()
        self._services.previews.suspend()
        for runner in self._services.runners:
            runner.doubt_lease()

    async def _take_over(self, node: str) -> None:
        await fail_leftovers(self._services, node)
        await self._services.reconciler.reconcile()

    async def _beat(self) -> None:
        services = self._services
        heartbeat = await self._membership.renew()
        if heartbeat.lease_status == "displaced":
            _log.error("this server stops: a copy of this home has joined the database, or it has been forgotten")
            services.activity.stopping.set()
            return
        if self._lapse:
            self._lapse.cancel()
        left = self._membership.leases_last_until - time.monotonic()
        self._lapse = asyncio.get_running_loop().call_later(left, self._fail_closed)
        for node in heartbeat.newly_down:
            _log.info("the server %s is down", node.name)
            self._tasks.spawn(self._take_over(node.id), expected=SandyardError)
        if heartbeat.lease_status == "lapsed" or self._has_lapsed:
            self._has_lapsed = True  # until all of this has succeeded
            await services.runners.check_leases()
            await services.previews.load()
            self._has_lapsed = not self._membership.has_leases
        if heartbeat.has_new_events:
            services.database.wake_listeners()
            services.runners.attend(heartbeat.ended)
        await services.keyring.catch_up()

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            try:
                await self._beat()
            except SandyardError:
                pass
            except Exception:
                _log.exception("the leases were not renewed")

    async def close(self) -> None:
        """Leave, once all of this server's tasks have ended."""
        if self._lapse:
            self._lapse.cancel()
        await self._membership.leave()
