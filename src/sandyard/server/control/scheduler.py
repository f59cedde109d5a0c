"""Decides where a request for a sandbox would run, and whether its caller may ask for that."""

from collections.abc import Mapping

from sandyard.model.access import Caller
from sandyard.model.capabilities import DryRun, Verdict
from sandyard.model.container import Member
from sandyard.model.request import SandboxRequest
from sandyard.server.control import admitting
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admission.identity import check_inheritance
from sandyard.server.control.catalog.resolving import Resolver
from sandyard.server.control.config import Fleet
from sandyard.server.control.router import Route, Router
from sandyard.server.control.vault import Vault
from sandyard.server.store.database import Database
from sandyard.server.store.records import ResolvedSources

_BUILD_STEP_TTL = 3600.0


class Scheduler:
    def __init__(self, database: Database, resolver: Resolver, vault: Vault, router: Router) -> None:
        self._database = database
        self._resolver = resolver
        self._vault = vault
        self._router = router

    async def route(
        self,
        caller: Caller,
        request: SandboxRequest,
        fleet: Fleet,
        resolved: ResolvedSources | None = None,
        *,
        confirmed: bool,
        thorough: bool = False,
        for_pool: bool = False,
        member: Member | None = None,
        passed_over: Mapping[str, Verdict] = {},
    ) -> Route:
        """Return the backend that takes the request, or the queue that it waits in. Raise if there is neither."""
        self._router.check_disk(fleet)
        stated = request.model_fields_set
        if request.renew_ttl is None and "ttl" not in stated:
            request = request.model_copy(update={"renew_ttl": True})
        if resolved and resolved.serves == "build" and "ttl" not in stated:
            request = request.model_copy(update={"ttl": _BUILD_STEP_TTL})
        if not resolved:
            request, resolved = await self._resolver.resolve(caller, request, fleet)
        if member:
            resolved = resolved.model_copy(update={"member": member})
        check_inheritance(caller, request)
        entitlements = Entitlements.of(caller, fleet.tenants[caller.tenant]).with_grant(
            confirmed=confirmed,
            supplies=resolved,
            elastic_start="startup_timeout" not in stated,
            elastic_ttl="ttl" not in stated,
            for_pool=for_pool,
            brokered_hosts=self._vault.brokered_hosts(caller.tenant, request.secrets),
        )
        for host in entitlements.grant.brokered_hosts:
            entitlements.check_brokered(host, is_new=False)
        request = entitlements.with_allowed_ttl(request)
        route = await self._router.route(request, fleet, entitlements, passed_over=passed_over, thorough=thorough)
        if not route.placement and not (request.queue_timeout and route.offer):
            raise route.refusal()
        return route

    async def dry_run(
        self, caller: Caller, request: SandboxRequest, fleet: Fleet, resolved: ResolvedSources | None = None
    ) -> DryRun:
        route = await self.route(caller, request, fleet, resolved, confirmed=False, thorough=True)
        return await self._database.run(admitting.dry_run, route)
