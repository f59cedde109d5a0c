"""Secrets' records. Their values are sealed."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from sandyard.model.sandbox import moment
from sandyard.model.secrets import SecretInfo, broker_host
from sandyard.store.tables import secrets


@dataclass(frozen=True)
class SecretRecord:
    tenant: str
    name: str
    sealed: bytes
    host: str | None
    header: str | None
    set_by: str
    set_at: float

    def info(self, *, replayed: bool = False) -> SecretInfo:
        more = {"url": self.host and f"http://{broker_host(self.name)}", "set_at": moment(self.set_at)}
        return SecretInfo.model_validate(vars(self) | more | {"replayed": replayed})


def remove(db: Connection, tenant: str, name: str) -> None:
    db.execute(delete(secrets).where(secrets.c.tenant == tenant, secrets.c.name == name))


def put(db: Connection, record: SecretRecord) -> None:
    remove(db, record.tenant, record.name)
    db.execute(insert(secrets), vars(record))


def everything(db: Connection) -> list[SecretRecord]:
    return [SecretRecord(**row._mapping) for row in db.execute(select(secrets))]


def names(db: Connection, tenant: str) -> list[str]:
    return [*db.scalars(select(secrets.c.name).where(secrets.c.tenant == tenant))]
