"""Makes, recognises and revokes keys. They are held in memory, so that a stranger's call costs the store nothing."""

import hashlib
import logging
import math
import secrets
import time
from collections.abc import Callable

from sqlalchemy import Connection

from sandyard.admission.identity import delegate, denied
from sandyard.lifecycle import transitions
from sandyard.lifecycle.requests import Change, new_id
from sandyard.model.access import KEY_PREFIX, ROLES, Caller, KeyInfo, KeyRequest, Permission, Role
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.store import keys
from sandyard.store.database import Database
from sandyard.store.keys import KeyRecord
from sandyard.store.records import SandboxRecord

_log = logging.getLogger(__name__)

MOST_KEYS = 1000  # active ones, of one tenant


def unauthenticated(subtype: str, message: str) -> SandyardError:
    return SandyardError(ErrorCode.UNAUTHENTICATED, subtype, message)


def _hash(key: bytes) -> str:
    """A key has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key).hexdigest()


def _visible(db: Connection, caller: Caller, key_id: str) -> KeyRecord:
    if (record := keys.get(db, key_id)) and caller.scope in (None, record.tenant):
        return record
    message = "give the key's ID, not the key" if key_id.startswith(KEY_PREFIX) else f"there is no key {key_id[:80]!r}"
    hint = Hint(action="list", command="sandyard key list")
    raise SandyardError(ErrorCode.NOT_FOUND, "key_not_found", message, hint=hint)


class Keyring:
    def __init__(self, database: Database, inherited_ttl: Callable[[], float]) -> None:
        self._inherited_ttl = inherited_ttl
        self._database = database
        self._by_hash: dict[str, KeyRecord] = {}
        self._by_id: dict[str, KeyRecord] = {}
        self.on_revoke: Callable[[str], None] = lambda key_id: None
        database.observers.append(self._follow)

    async def load(self) -> None:
        """Also for what another server has changed."""
        records, before = await self._database.run(keys.search, None), self._by_id
        self._by_id = {record.id: record for record in records}
        self._by_hash = {record.hash: record for record in records}
        for key_id in before:
            if key_id not in self._by_id or (self._by_id[key_id].revoked_at and not before[key_id].revoked_at):
                self.on_revoke(key_id)

    def _follow(self, news: object) -> None:
        if isinstance(news, KeyRecord):
            self._by_hash[news.hash] = self._by_id[news.id] = news
            if news.revoked_at and news.sandbox_id:
                del self._by_hash[news.hash], self._by_id[news.id]
            facts = {"key_id": news.id, "tenant": news.tenant, "role": news.role}
            _log.info("key revoked" if news.revoked_at else "key created", extra={"facts": facts})
            if news.revoked_at:
                self.on_revoke(news.id)

    def cut_off_all(self) -> None:
        for key_id in self._by_id:
            self.on_revoke(key_id)

    def authenticate(self, key: bytes) -> Caller:
        if not (record := self._by_hash.get(_hash(key))):
            raise unauthenticated(
                "unknown_key", "this server knows no such key; check SANDYARD_API_KEY and SANDYARD_URL"
            )
        return self.holder_of(record.id)

    def holder_of(self, key_id: str) -> Caller:
        if not (record := self._by_id.get(key_id)) or record.revoked_at or record.expired:
            status = record.info().status if record else "revoked"
            raise unauthenticated(f"key_{status}", f"key {key_id} is {status}; ask an admin for another")
        return record.caller()

    async def bequeath(self, sandbox: SandboxRecord, key: str) -> None:
        """For one boot. It can do what the sandbox's creator could, but make no key and approve nothing."""
        maker, now = self._by_id.get(sandbox.grant.key_id or ""), time.time()
        if sandbox.grant.key_id and (not maker or maker.revoked_at or maker.expired):
            raise unauthenticated("key_revoked", "the key that created it is no longer valid")
        record = KeyRecord(
            id=new_id("key_"),
            hash=_hash(key.encode()),
            tenant=sandbox.tenant,
            owner=sandbox.owner,
            role=Role.AGENT,
            permissions=[
                each for each in Permission if each in sandbox.grant.permissions and each in ROLES[Role.AGENT]
            ],
            all_tenants=False,
            created_by=sandbox.grant.key_id or sandbox.owner,
            created_at=now,
            expires_at=min(now + self._inherited_ttl(), (maker and maker.expires_at) or math.inf),
            sandbox_id=sandbox.id,
        )

        def add(db: Connection) -> None:
            keys.end_inherited(db, sandbox.id)
            if not transitions.load(db, sandbox.id).state.final:
                keys.add(db, record)

        await self._database.run(add)

    async def create(self, change: Change, request: KeyRequest) -> KeyInfo:
        intent, key, key_id = change.intent("key create", request), KEY_PREFIX + secrets.token_hex(32), new_id("key_")

        def add(db: Connection) -> KeyInfo:
            if (earlier := intent.earlier(db)) and (made := keys.get(db, str(earlier.result))):
                return made.info(replayed=True)
            new = delegate(change.caller, request, now := time.time())
            if keys.count_active(db, new.tenant) >= MOST_KEYS:
                message = f"tenant {new.tenant} has {MOST_KEYS:,} active keys, which is the limit; revoke some"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "keys", message, retryable=True)
            record = KeyRecord(
                id=key_id,
                hash=_hash(key.encode()),
                tenant=new.tenant,
                owner=new.owner or key_id,
                role=new.role,
                permissions=[each for each in Permission if each in new.permissions],
                all_tenants=new.all_tenants,
                created_by=change.caller.key_id or change.caller.owner,
                created_at=now,
                expires_at=new.expires_at,
            )
            keys.add(db, record)
            intent.record(db, None, "done", result=key_id)
            return record.info(key)

        return await self._database.run(add)

    async def revoke(self, change: Change, key_id: str) -> KeyInfo:
        intent = change.intent("key revoke", key_id)

        def end(db: Connection) -> KeyInfo:
            earlier, record = intent.earlier(db), _visible(db, change.caller, key_id)
            if record.all_tenants and not change.caller.all_tenants:
                raise denied("permission", f"{key_id} is for all tenants, and only an admin of all can revoke it")
            if not earlier:
                intent.record(db, None, "done")
            for heir in keys.search(db, record.tenant if not record.all_tenants else None):
                if heir.sandbox_id and heir.created_by == key_id:
                    keys.end_inherited(db, heir.sandbox_id)
            return keys.revoke(db, record).info(replayed=bool(earlier))

        return await self._database.run(end)

    async def search(self, caller: Caller) -> list[KeyInfo]:
        return [record.info() for record in await self._database.run(keys.search, caller.scope)]
