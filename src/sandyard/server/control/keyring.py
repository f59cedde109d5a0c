"""Makes, recognises and revokes keys. They are held in memory, so that a stranger's call costs the store nothing."""

import asyncio
import hashlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.model.access import KEY_PREFIX, ROLES, Caller, KeyInfo, KeyRequest, Permission, Role
from sandyard.model.errors import ErrorCode, SandyardError, Subtype
from sandyard.server.control import transitions
from sandyard.server.control.admission.identity import delegate, denied
from sandyard.server.control.config import ConfigFile
from sandyard.server.control.errors import not_found
from sandyard.server.control.idempotency import RequestContext, new_id
from sandyard.server.control.vault import Vault
from sandyard.server.store import keys, nodes
from sandyard.server.store.database import Database
from sandyard.server.store.keys import KeyRecord
from sandyard.server.store.records import SandboxRecord

_log = logging.getLogger(__name__)

MAX_KEYS = 1000  # active ones, of one tenant


def unauthenticated(subtype: Subtype, message: str) -> SandyardError:
    return SandyardError(ErrorCode.UNAUTHENTICATED, subtype, message)


def _hash(key: bytes) -> str:
    """Hash a key. It has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key).hexdigest()


def _new_record(key: str, rights: Caller, created_by: str, now: float) -> KeyRecord:
    key_id = new_id("key_")
    return KeyRecord(
        id=key_id,
        hash=_hash(key.encode()),
        tenant=rights.tenant,
        owner=rights.owner or key_id,
        role=rights.role,
        permissions=[each for each in Permission if each in rights.permissions],
        all_tenants=rights.all_tenants,
        created_by=created_by,
        created_at=now,
        expires_at=rights.expires_at,
        sandbox_id=rights.sandbox_id,
    )


def _visible(db: Connection, caller: Caller, key_id: str) -> KeyRecord:
    if (record := keys.get(db, key_id)) and caller.scope in (None, record.tenant):
        return record
    message = "give the key's ID, not the key" if key_id.startswith(KEY_PREFIX) else f"there is no key {key_id[:80]!r}"
    raise not_found("key_not_found", message, "sandyard key list")


class OpenCalls:
    """The calls that are open under each key or session, so that they can be cut off when it ends."""

    def __init__(self) -> None:
        self._cuts: dict[str, dict[object, Callable[[], object]]] = {}

    @contextmanager
    def watch(self, credential_id: str, expires_at: float | None, cut: Callable[[], object]) -> Iterator[None]:
        timer = asyncio.get_running_loop().call_later(expires_at - time.time(), cut) if expires_at else None
        handle = object()  # calls on one connection share their `cut`
        cuts = self._cuts.setdefault(credential_id, {})
        cuts[handle] = cut
        try:
            yield
        finally:
            if timer:
                timer.cancel()
            del cuts[handle]
            if not cuts and self._cuts.get(credential_id) is cuts:
                del self._cuts[credential_id]

    def cut_off(self, credential_id: str) -> None:
        for cut in [*self._cuts.pop(credential_id, {}).values()]:
            cut()

    def cut_off_all(self) -> None:
        for credential_id in [*self._cuts]:
            self.cut_off(credential_id)


class Keyring:
    def __init__(self, database: Database, vault: Vault, config: ConfigFile, tasks: Tasks) -> None:
        self._database = database
        self._vault = vault
        self._config = config
        self._by_hash: dict[str, KeyRecord] = {}
        self._by_id: dict[str, KeyRecord] = {}
        self._open = OpenCalls()
        self._tasks = tasks
        self._revision: str | None = None
        self._reloading = asyncio.Lock()
        self._next_reload: asyncio.Task[None] | None = None
        database.subscribe(self._on_announcement)

    async def _reload_if_changed(self) -> None:
        async with self._reloading:
            self._next_reload = None
            revision = await self._database.run(nodes.revision)
            if revision != self._revision:
                await self.load()
                await self._vault.load()
                self._revision = revision

    async def catch_up(self) -> None:
        """Learn of every change to a key or a secret that another server has answered. Callers share one query.

        A notification could arrive after the next call, or be lost, so each call asks.
        """
        if self._database.is_shared:
            if not self._next_reload:
                self._next_reload = self._tasks.spawn(self._reload_if_changed(), expected=SandyardError)
            await asyncio.shield(self._next_reload)

    async def load(self) -> None:
        """Read all keys, and cut off the calls of those that another server has revoked."""
        records = await self._database.run(keys.search, None)
        before = self._by_id
        self._by_id = {record.id: record for record in records}
        self._by_hash = {record.hash: record for record in records}
        for key_id in before:
            if key_id not in self._by_id or (self._by_id[key_id].revoked_at and not before[key_id].revoked_at):
                self._open.cut_off(key_id)

    def _on_announcement(self, announcement: object) -> None:
        if isinstance(announcement, KeyRecord):
            self._by_hash[announcement.hash] = self._by_id[announcement.id] = announcement
            if announcement.revoked_at and announcement.sandbox_id:
                del self._by_hash[announcement.hash], self._by_id[announcement.id]
            facts = {"key_id": announcement.id, "tenant": announcement.tenant, "role": announcement.role}
            _log.info("key revoked" if announcement.revoked_at else "key created", extra={"facts": facts})
            if announcement.revoked_at:
                self._open.cut_off(announcement.id)

    def cut_off_all(self) -> None:
        self._open.cut_off_all()

    def while_valid(self, key_id: str | None, cut: Callable[[], object]) -> AbstractContextManager[None]:
        """Call `cut` if the key is revoked or expires within the block. Raise if it has ended already."""
        return self._open.watch(key_id, self.holder_of(key_id).expires_at, cut) if key_id else nullcontext()

    def authenticate(self, key: bytes) -> Caller:
        if not (record := self._by_hash.get(_hash(key))):
            message = "this server knows no such key; check SANDYARD_API_KEY and SANDYARD_URL"
            raise unauthenticated("unknown_key", message)
        return self.holder_of(record.id)

    def holder_of(self, key_id: str) -> Caller:
        if not (record := self._by_id.get(key_id)) or record.revoked_at or record.expired:
            status = record.info().status if record else "revoked"
            subtype: Subtype = "key_expired" if status == "expired" else "key_revoked"
            raise unauthenticated(subtype, f"key {key_id} is {status}; ask an admin for another")
        return record.caller()

    async def add_inherited(self, sandbox: SandboxRecord, key: str) -> None:
        """Add the key of one boot. It can do what the sandbox's creator could, but make no key and approve nothing."""
        maker = self._by_id.get(sandbox.grant.key_id or "")
        now = time.time()
        if sandbox.grant.key_id and (not maker or maker.revoked_at or maker.expired):
            raise unauthenticated("key_revoked", "the key that created it is no longer valid")
        allowed = ROLES[Role.AGENT].intersection(sandbox.grant.permissions)
        ttl = self._config.last_good.server.inherited_key_ttl
        until = min(now + ttl, (maker and maker.expires_at) or math.inf)
        rights = Caller(sandbox.tenant, sandbox.owner, Role.AGENT, allowed, expires_at=until, sandbox_id=sandbox.id)
        record = _new_record(key, rights, sandbox.grant.key_id or sandbox.owner, now)

        def add(db: Connection) -> None:
            keys.end_inherited(db, sandbox.id)
            if not transitions.load(db, sandbox.id).state.final:
                keys.add(db, record)

        await self._database.run(add)

    async def create(self, context: RequestContext, request: KeyRequest) -> KeyInfo:
        key = KEY_PREFIX + secrets.token_hex(32)

        def add(db: Connection) -> KeyInfo:
            now = time.time()
            new = delegate(context.caller, request, now)
            if keys.count_active(db, new.tenant) >= MAX_KEYS:
                message = f"tenant {new.tenant} has {MAX_KEYS:,} active keys, which is the limit; revoke some"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "keys", message, retryable=True)
            record = _new_record(key, new, context.caller.key_id or context.caller.owner, now)
            keys.add(db, record)
            context.record(db, result=record.id)
            return record.info(key)

        return await self._database.run(add)

    async def revoke(self, context: RequestContext, key_id: str) -> KeyInfo:
        def end(db: Connection) -> KeyInfo:
            record = _visible(db, context.caller, key_id)
            if record.all_tenants and not context.caller.all_tenants:
                raise denied("permission", f"{key_id} is for all tenants, and only an admin of all can revoke it")
            context.record(db)
            for inherited in keys.search(db, record.tenant if not record.all_tenants else None):
                if inherited.sandbox_id and inherited.created_by == key_id:
                    keys.end_inherited(db, inherited.sandbox_id)
            return keys.revoke(db, record).info()

        return await self._database.run(end)

    async def describe(self, caller: Caller, key_id: str) -> KeyInfo:
        return (await self._database.run(_visible, caller, key_id)).info()

    async def search(self, caller: Caller) -> list[KeyInfo]:
        return [record.info() for record in await self._database.run(keys.search, caller.scope)]
