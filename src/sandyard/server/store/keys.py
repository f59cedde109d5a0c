"""Keys' records. Only a key's hash is kept."""

import time
from dataclasses import dataclass, replace

from sqlalchemy import Connection, delete, insert, select, update

from sandyard.model.access import Caller, KeyInfo, Permission, Role
from sandyard.model.sandbox import moment
from sandyard.server.store import queries
from sandyard.server.store.database import announce
from sandyard.server.store.nodes import note_change
from sandyard.server.store.tables import keys


@dataclass(frozen=True)
class KeyRecord:
    id: str
    hash: str
    tenant: str
    owner: str
    role: Role
    permissions: list[Permission]
    all_tenants: bool
    created_by: str
    created_at: float
    expires_at: float | None
    revoked_at: float | None = None
    sandbox_id: str | None = None

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    def caller(self) -> Caller:
        permissions = frozenset(self.permissions)
        return Caller(
            self.tenant,
            self.owner,
            self.role,
            permissions,
            self.all_tenants,
            key_id=self.id,
            expires_at=self.expires_at,
            sandbox_id=self.sandbox_id,
        )

    def info(self, key: str | None = None) -> KeyInfo:
        times = {name: moment(getattr(self, name)) for name in ("created_at", "expires_at", "revoked_at")}
        status = "revoked" if self.revoked_at else "expired" if self.expired else "active"
        return KeyInfo.model_validate(vars(self) | times | {"key_id": self.id, "key": key, "status": status})


def _publish(db: Connection, record: KeyRecord) -> None:
    announce(db, record)
    note_change(db)


def add(db: Connection, record: KeyRecord) -> None:
    db.execute(insert(keys), vars(record))
    _publish(db, record)


def get(db: Connection, key_id: str) -> KeyRecord | None:
    return queries.first(db, KeyRecord, select(keys).where(keys.c.id == key_id))


def revoke(db: Connection, record: KeyRecord) -> KeyRecord:
    if not record.revoked_at:
        record = replace(record, revoked_at=time.time())
        _publish(db, record)
        db.execute(update(keys).where(keys.c.id == record.id).values(revoked_at=record.revoked_at))
    return record


def end_inherited(db: Connection, sandbox_id: str) -> None:
    for record in queries.load(db, KeyRecord, select(keys).where(keys.c.sandbox_id == sandbox_id)):
        _publish(db, replace(record, revoked_at=time.time()))
    db.execute(delete(keys).where(keys.c.sandbox_id == sandbox_id))


def search(db: Connection, tenant: str | None) -> list[KeyRecord]:
    query = select(keys).order_by(keys.c.created_at)
    return queries.load(db, KeyRecord, query.where(keys.c.tenant == tenant) if tenant else query)


def count_active(db: Connection, tenant: str) -> int:
    active = keys.c.revoked_at.is_(None), keys.c.expires_at.is_(None) | (keys.c.expires_at > time.time())
    return queries.count(db, keys.c.tenant == tenant, keys.c.sandbox_id.is_(None), *active)
