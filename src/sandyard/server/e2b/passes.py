"""A sandbox's tokens and signed URLs. Each stands for the key that got it, and ends with that key."""

import asyncio
import base64
import hashlib
import hmac
import time
from typing import Literal

from starlette.types import Scope

from sandyard.admission.identity import acting_as
from sandyard.execution.vault import Vault
from sandyard.model.access import Caller
from sandyard.model.validation import raw
from sandyard.server.keyring import Keyring, unauthenticated
from sandyard.server.routes.common import exact_query
from sandyard.store import passes
from sandyard.store.database import Database
from sandyard.store.passes import Pass

Kind = Literal["access", "traffic"]

_REST = 0.25  # between two readings of the store, which is all that strangers can cause


class Passes:
    def __init__(self, database: Database, keyring: Keyring, vault: Vault) -> None:
        self._database, self._keyring, self._vault = database, keyring, vault
        self._known: dict[str, dict[Pass, str]] = {}  # by sandbox, each with its access token
        self._read_at, self._reading = 0.0, asyncio.Lock()

    def _token(self, kind: Kind, given: Pass) -> str:
        return f"{given.key_id}.{self._vault.derive('e2b', kind, *given)[:20].hex()}.{given.tenant}"

    async def issue(self, caller: Caller, sandbox_id: str) -> dict[Kind, str]:
        assert caller.key_id
        given = Pass(sandbox_id, caller.key_id, caller.tenant)
        if given not in self._known.get(sandbox_id, {}):
            await self._database.run(passes.add, given)
        return {"access": self._token("access", given), "traffic": self._token("traffic", given)}

    async def _refresh(self) -> None:
        asked_at = time.monotonic()
        async with self._reading:
            if self._read_at < asked_at:
                await asyncio.sleep(self._read_at + _REST - time.monotonic())
                self._read_at, known = time.monotonic(), dict[str, dict[Pass, str]]()
                for each in await self._database.run(passes.of_the_live):
                    token = self._known.get(each.sandbox_id, {}).get(each) or self._token("access", each)
                    known.setdefault(each.sandbox_id, {})[each] = token
                self._known = known

    async def tenant_of(self, sandbox_id: str) -> str | None:
        """None unless an E2B client has created it, or connected to it."""
        if sandbox_id not in self._known:
            await self._refresh()
        return next((each.tenant for each in self._known.get(sandbox_id, {})), None)

    def _caller(self, given: Pass) -> Caller:
        return acting_as(self._keyring.holder_of(given.key_id), given.tenant)

    def holder(self, kind: Kind, sandbox_id: str, token: bytes | None) -> Caller:
        key_id, _, tenant = [*(token or b"").decode("latin-1").split(".", 2), "", ""][:3]
        given = Pass(sandbox_id, key_id, tenant)
        if not hmac.compare_digest(token or b"", self._token(kind, given).encode("latin-1")):
            header = "X-Access-Token" if kind == "access" else "E2B-Traffic-Access-Token"
            raise unauthenticated("bad_token", f"this needs the sandbox's {kind} token in the header {header}")
        return self._caller(given)

    def _signer(self, sandbox_id: str | None, before: str, after: str, signature: str) -> Pass | None:
        for tokens in [self._known.get(sandbox_id, {})] if sandbox_id else self._known.values():
            for given, token in tokens.items():
                digest = base64.b64encode(hashlib.sha256(raw(before + token + after)).digest()).rstrip(b"=")
                if hmac.compare_digest(b"v1_" + digest, raw(signature)):
                    return given
        return None

    async def signer(self, scope: Scope, sandbox_id: str | None) -> tuple[Caller, str]:
        """Also gives the sandbox, which the URL names only if it is routed by its host."""
        query = exact_query(scope)
        operation, until = "read" if scope["method"] == "GET" else "write", query.get("signature_expiration")
        signed = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:", f":{until}" if until else ""
        if "signature" not in query or ":" in query.get("username", "") or len(signed[0]) > 8192 or len(signed[1]) > 20:
            raise unauthenticated("bad_token", "this needs the sandbox's access token, or a signed URL")
        if not (given := self._signer(sandbox_id, *signed, query["signature"])):
            await self._refresh()
            given = self._signer(sandbox_id, *signed, query["signature"])
        if not given:
            raise unauthenticated("bad_signature", "invalid signature; the URL was changed, or its sandbox has ended")
        if until and not (until.isascii() and until.isdigit() and int(until) >= time.time()):
            raise unauthenticated("expired_signature", "signature is already expired; make a new URL")
        return self._caller(given), given.sandbox_id
