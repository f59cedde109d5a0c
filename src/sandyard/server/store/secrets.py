"""Secrets' records. Their values are sealed."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, exists, func, insert, select, update

from sandyard.model.sandbox import moment
from sandyard.model.secrets import SecretInfo, broker_host
from sandyard.server.store import queries
from sandyard.server.store.nodes import note_change
from sandyard.server.store.tables import sandboxes, secrets


@dataclass(frozen=True)
class SecretRecord:
    tenant: str
    name: str
    sealed: bytes
    host: str | None
    header: str | None
    set_by: str
    set_at: float
    retired_at: float = 0  # an earlier value is kept, to be masked, while a sandbox may hold it

    def info(self) -> SecretInfo:
        more = {"url": self.host and f"http://{broker_host(self.name)}", "set_at": moment(self.set_at)}
        return SecretInfo.model_validate(vars(self) | more)


def retire(db: Connection, tenant: str, name: str, now: float) -> None:
    current = secrets.c.tenant == tenant, secrets.c.name == name, secrets.c.retired_at == 0
    db.execute(update(secrets).where(*current).values(retired_at=now))
    note_change(db)
    forget_retired(db)


def forget_retired(db: Connection) -> None:
    since = func.coalesce(sandboxes.c.up_since, sandboxes.c.created_at)
    of_tenant = sandboxes.c.held_for == secrets.c.tenant
    holder = exists().where(of_tenant, sandboxes.c.slots > 0, since <= secrets.c.retired_at)
    db.execute(delete(secrets).where(secrets.c.retired_at > 0, secrets.c.host.is_not(None) | ~holder))


def put(db: Connection, record: SecretRecord) -> None:
    retire(db, record.tenant, record.name, record.set_at)
    db.execute(insert(secrets), vars(record))


def find(db: Connection, /, **wanted: str) -> list[SecretRecord]:
    return queries.load(db, SecretRecord, select(secrets).filter_by(**wanted))
