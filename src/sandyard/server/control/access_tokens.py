"""Access tokens for one sandbox. Each stands for the key that it was issued to, and ends with that key.

A token is derived from the server's secret, so the store holds only which keys have been issued one.
"""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from sandyard.model.access import Caller
from sandyard.model.errors import SandyardError
from sandyard.server.control.admission.identity import acting_as
from sandyard.server.control.keyring import Keyring
from sandyard.server.store import access_tokens
from sandyard.server.store.access_tokens import TokenGrant
from sandyard.server.store.database import Database
from sandyard.server.store.secrets_key import SecretsKey

Kind = Literal["access", "traffic"]  # for calls about the sandbox, and for connections to its ports

_REFRESH_INTERVAL = 0.25  # callers with no key can cause a read of the store, so two are at least this far apart


class AccessTokens:
    def __init__(self, database: Database, key: SecretsKey, keyring: Keyring) -> None:
        self._database = database
        self._key = key
        self._keyring = keyring
        self._known: dict[str, dict[TokenGrant, str]] = {}  # by sandbox, each with its access token
        self._refreshed_at = 0.0
        self._refreshing = asyncio.Lock()

    def _token(self, kind: Kind, grant: TokenGrant) -> str:
        return f"{grant.key_id}.{self._key.derive('e2b', kind, *grant)[:20].hex()}.{grant.tenant}"

    def _caller(self, grant: TokenGrant) -> Caller:
        return acting_as(self._keyring.holder_of(grant.key_id), grant.tenant)

    async def issue(self, caller: Caller, sandbox_id: str) -> dict[Kind, str]:
        assert caller.key_id
        grant = TokenGrant(sandbox_id, caller.key_id, caller.tenant)
        if grant not in self._known.get(sandbox_id, {}):
            await self._database.run(access_tokens.add, grant)
        return {"access": self._token("access", grant), "traffic": self._token("traffic", grant)}

    def authenticate(self, kind: Kind, sandbox_id: str, token: bytes) -> Caller | None:
        """Return whom a token stands for, or None if it is not this sandbox's. Raise if its key has ended."""
        key_id, _, rest = token.decode("latin-1").partition(".")
        grant = TokenGrant(sandbox_id, key_id, tenant=rest.partition(".")[2])
        is_genuine = hmac.compare_digest(token, self._token(kind, grant).encode("latin-1"))
        return self._caller(grant) if is_genuine else None

    async def _refresh(self) -> None:
        asked_at = time.monotonic()
        async with self._refreshing:
            if self._refreshed_at >= asked_at:
                return
            await asyncio.sleep(self._refreshed_at + _REFRESH_INTERVAL - time.monotonic())
            self._refreshed_at = time.monotonic()
            known: dict[str, dict[TokenGrant, str]] = {}
            for grant in await self._database.run(access_tokens.of_live_sandboxes):
                token = self._known.get(grant.sandbox_id, {}).get(grant) or self._token("access", grant)
                known.setdefault(grant.sandbox_id, {})[grant] = token
            self._known = known

    async def tenant_of(self, sandbox_id: str) -> str | None:
        """Return the tenant of a live sandbox, or None if no token has been issued for it."""
        if sandbox_id not in self._known:
            await self._refresh()
        return next((grant.tenant for grant in self._known.get(sandbox_id, {})), None)

    def _first_holder(self, sandbox_id: str) -> Caller | None:
        for grant in self._known.get(sandbox_id, {}):
            with suppress(SandyardError):
                return self._caller(grant)
        return None

    async def any_holder(self, sandbox_id: str) -> Caller | None:
        """Return a caller who has been issued a sandbox's tokens, and whose key is still valid."""
        if not self._first_holder(sandbox_id):
            await self._refresh()
        return self._first_holder(sandbox_id)

    def _search(self, sandbox_id: str | None, matches: Callable[[str], bool]) -> TokenGrant | None:
        candidates = [self._known.get(sandbox_id, {})] if sandbox_id else self._known.values()
        return next((grant for tokens in candidates for grant, token in tokens.items() if matches(token)), None)

    async def find(self, sandbox_id: str | None, matches: Callable[[str], bool]) -> tuple[Caller, str] | None:
        """Return the holder and the sandbox of an access token that `matches`, such as the one that signed a URL."""
        grant = self._search(sandbox_id, matches)
        if not grant:
            await self._refresh()
            grant = self._search(sandbox_id, matches)
        return (self._caller(grant), grant.sandbox_id) if grant else None
