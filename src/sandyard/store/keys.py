"""Keys' records. Only a key's hash is kept."""

import time
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, delete, func, insert, select, update

from sandyard.model.access import Caller, KeyInfo, Permission, Role
from sandyard.model.sandbox import moment
from sandyard.store.database import announce
from sandyard.store.nodes import note_change
from sandyard.store.tables import keys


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

    def info(self, key: str | None = None, *, replayed: bool = False) -> KeyInfo:
        times = {name: moment(getattr(self, name)) for name in ("created_at", "expires_at", "revoked_at")}
        status = "revoked" if self.revoked_at else "expired" if self.expired else "active"
        more = {"key_id": self.id, "key": key, "status": status, "replayed": replayed}
        return KeyInfo.model_validate(vars(self) | times | more)


def _record(row: Row[Any]) -> KeyRecord:
    fields = {**row._mapping, "role": Role(row.role), "permissions": [*map(Permission, row.permissions)]}
    return KeyRecord(**fields)


def _publish(db: Connection, record: KeyRecord) -> None:
    announce(db, record)
    note_change(db)


def add(db: Connection, record: KeyRecord) -> None:
    db.execute(insert(keys), vars(record))
    _publish(db, record)


def get(db: Connection, key_id: str) -> KeyRecord | None:
    row = db.execute(select(keys).where(keys.c.id == key_id)).first()
    return _record(row) if row else None


def revoke(db: Connection, record: KeyRecord) -> KeyRecord:
    if not record.revoked_at:
        _publish(db, record := replace(record, revoked_at=time.time()))
        db.execute(update(keys).where(keys.c.id == record.id).values(revoked_at=record.revoked_at))
    return record


def end_inherited(db: Connection, sandbox_id: str) -> None:
    for row in db.execute(select(keys).where(keys.c.sandbox_id == sandbox_id)).all():
        _publish(db, replace(_record(row), revoked_at=time.time()))
    db.execute(delete(keys).where(keys.c.sandbox_id == sandbox_id))


def search(db: Connection, tenant: str | None) -> list[KeyRecord]:
    """Oldest first."""
    query = select(keys).order_by(keys.c.created_at)
    return [*map(_record, db.execute(query.where(keys.c.tenant == tenant) if tenant else query))]


def count_active(db: Connection, tenant: str) -> int:
    active = keys.c.revoked_at.is_(None), keys.c.expires_at.is_(None) | (keys.c.expires_at > time.time())
    return db.execute(
        select(func.count()).where(keys.c.tenant == tenant, keys.c.sandbox_id.is_(None), *active)
    ).scalar_one()
