"""Finds out who is calling before anything else is looked at, and holds each tenant to its rate."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from starlette.types import Scope

from sandyard.admission.identity import acting_as
from sandyard.home import TENANT_HEADER
from sandyard.model.access import DEFAULT_TENANT, Caller, Permission, Role
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.names import check_name
from sandyard.server.keyring import unauthenticated
from sandyard.server.listening import CUT, FROM_PEER, OWN_SOCKET, PEER_HEADER
from sandyard.server.services import Services

_TENANT = TENANT_HEADER.lower().encode()
HEALTH_PATHS = "/healthz", "/readyz"
_PROBE = Caller(DEFAULT_TENANT, "", Role.BOOTSTRAP, frozenset({Permission.READINESS}), key_id="")
_BURST = 2  # seconds' worth of requests


class Gate:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._buckets: dict[str, tuple[float, float]] = {}  # by tenant, how many requests were left, and when
        self._open: dict[str, set[Callable[[], None]]] = defaultdict(set)
        services.keyring.on_revoke = self._cut_off

    def _cut_off(self, key_id: str) -> None:
        for cut in self._open.pop(key_id, ()):
            cut()

    def _identify(self, scope: Scope, authorization: bytes | None, peer: bytes | None, known: Caller | None) -> Caller:
        if peer is not None and (cluster := self._services.cluster):
            admin, scope[FROM_PEER] = cluster.peers.verify(scope, peer), True
            if admin:
                return replace(self._services.local_caller, owner=admin)
        if known:
            return known
        if authorization is None and scope.get(OWN_SOCKET):
            return self._services.local_caller
        if (
            authorization is None
            and scope["path"] in HEALTH_PATHS
            and self._services.config.recent().server.public_health
        ):
            return _PROBE
        scheme, _, key = (authorization or b"").partition(b" ")
        if scheme.lower() != b"bearer" or not key.strip():
            message = "this server needs a key; set SANDYARD_API_KEY, or send `Authorization: Bearer KEY`"
            raise unauthenticated("no_key", message)
        return self._services.keyring.authenticate(key.strip())

    def _count(self, tenant: str) -> None:
        rate, now = self._services.config.recent().tenants[tenant].settings.max_requests_per_second, time.monotonic()
        left, then = self._buckets.get(tenant, (math.inf, now))
        left = min(left + (now - then) * rate, max(rate * _BURST, 1))
        self._buckets[tenant] = left - (left >= 1), now
        if left < 1:
            message = f"tenant {tenant} may send {rate:g} requests a second; try again more slowly"
            details = {"limit": rate, "retry_after": round((1 - left) / rate, 3)}
            raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "rate_limited", message, retryable=True, details={**details})

    def admit(self, scope: Scope, known: Caller | None = None) -> Caller:
        """`known` has shown who it is in another way than ours."""
        headers = dict(scope["headers"])
        caller = scope["caller"] = self._identify(scope, headers.get(b"authorization"), headers.get(PEER_HEADER), known)
        if caller.key_id and not scope.get(FROM_PEER):
            self._count(caller.tenant)
        if (tenant := headers.get(_TENANT)) and not caller.names_tenant:
            try:
                caller = scope["caller"] = acting_as(caller, check_name(tenant.decode("latin-1")))
            except ValueError as error:
                raise invalid(f"tenant: {error}") from None
        return caller

    @contextmanager
    def while_valid(self, caller: Caller, scope: Scope) -> Iterator[None]:
        """A call that is open when its key is revoked or expires is cut off, unless it is that very revocation."""
        if not caller.key_id or scope["path"] == f"/v1/keys/{caller.key_id}":
            yield
            return
        cut, loop = scope[CUT], asyncio.get_running_loop()
        timer = loop.call_later(caller.expires_at - time.time(), cut) if caller.expires_at else None
        (calls := self._open[caller.key_id]).add(call := lambda: cut())  # noqa: PLW0108 - one for each call
        try:
            yield
        finally:
            calls.discard(call)
            if timer:
                timer.cancel()
