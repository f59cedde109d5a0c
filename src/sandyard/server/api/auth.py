"""Finds out who is calling before anything else is looked at, and holds each tenant to its rate."""

import math
import time
from contextlib import AbstractContextManager
from dataclasses import replace

from starlette.types import Scope

from sandyard.home import TENANT_HEADER
from sandyard.model.access import DEFAULT_TENANT, Caller, Permission, Role
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.names import check_name
from sandyard.server.api.scope import CUT, FROM_PEER, OWN_SOCKET
from sandyard.server.control.admission.identity import acting_as
from sandyard.server.control.cluster.peers import PEER_HEADER
from sandyard.server.control.keyring import Keyring, unauthenticated
from sandyard.server.services import Services

_TENANT = TENANT_HEADER.lower().encode()
HEALTH_PATHS = "/healthz", "/readyz"
_PROBE = Caller(DEFAULT_TENANT, "", Role.BOOTSTRAP, frozenset({Permission.READINESS}), key_id="")
_BURST = 2  # seconds' worth of requests


def key_holder(keyring: Keyring, key: bytes, if_unknown: str) -> Caller:
    """Authenticate a key for an adapter, whose callers need other advice than ours about one that is unknown."""
    try:
        return keyring.authenticate(key)
    except SandyardError as error:
        if error.subtype != "unknown_key":
            raise
        raise unauthenticated(error.subtype, if_unknown) from None


def for_strangers(error: SandyardError) -> SandyardError:
    """Return an error as a caller may see it who is not known yet."""
    if error.subtype != "database":
        return error
    message = "the server cannot reach its database; its log says why"
    return SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True)


class Authenticator:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._buckets: dict[str, tuple[float, float]] = {}  # by tenant, how many requests were left, and when

    def _identify(self, scope: Scope, authorization: bytes | None, peer: bytes | None, known: Caller | None) -> Caller:
        if peer is not None and self._services.peers:
            admin, scope[FROM_PEER] = self._services.peers.verify(scope, peer), True
            if admin:
                return replace(self._services.local_caller, owner=admin)
        if known:
            return known
        if authorization is None and scope.get(OWN_SOCKET):
            return self._services.local_caller
        is_probe = authorization is None and scope["path"] in HEALTH_PATHS
        if is_probe and self._services.config.recent().server.public_health:
            return _PROBE
        scheme, _, key = (authorization or b"").partition(b" ")
        if scheme.lower() != b"bearer" or not key.strip():
            message = "this server needs a key; set SANDYARD_API_KEY, or send `Authorization: Bearer KEY`"
            raise unauthenticated("no_key", message)
        return self._services.keyring.authenticate(key.strip())

    def _count(self, tenant: str) -> None:
        rate = self._services.config.recent().tenants[tenant].settings.max_requests_per_second
        now = time.monotonic()
        left, then = self._buckets.get(tenant, (math.inf, now))
        left = min(left + (now - then) * rate, max(rate * _BURST, 1))
        self._buckets[tenant] = left - 1 if left >= 1 else left, now
        if left < 1:
            message = f"tenant {tenant} may send {rate:g} requests a second; try again more slowly"
            details = {"limit": rate, "retry_after": round((1 - left) / rate, 3)}
            raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "rate_limited", message, retryable=True, details={**details})

    def admit(self, scope: Scope, known: Caller | None = None) -> Caller:
        """Identify the caller, and count its request. `known` is a caller that an adapter has authenticated already."""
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

    def while_valid(self, caller: Caller, scope: Scope) -> AbstractContextManager[None]:
        """Cut a call off if its key is revoked or expires while it is open, unless it is that very revocation."""
        is_revocation = scope["path"] == f"/v1/keys/{caller.key_id}"
        return self._services.keyring.while_valid(None if is_revocation else caller.key_id, scope[CUT])
