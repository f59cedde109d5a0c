"""The records of tenants' registry logins. Their passwords are sealed."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from sandyard.model.image import LoginInfo
from sandyard.model.sandbox import moment
from sandyard.server.store import queries
from sandyard.server.store.tables import registry_logins


@dataclass(frozen=True)
class LoginRecord:
    tenant: str
    registry: str
    username: str
    sealed: bytes
    set_by: str
    set_at: float

    def info(self) -> LoginInfo:
        return LoginInfo(registry=self.registry, username=self.username, set_by=self.set_by, set_at=moment(self.set_at))


def remove(db: Connection, tenant: str, registry: str) -> None:
    db.execute(delete(registry_logins).filter_by(tenant=tenant, registry=registry))


def put(db: Connection, record: LoginRecord) -> None:
    remove(db, record.tenant, record.registry)
    db.execute(insert(registry_logins), vars(record))


def find(db: Connection, /, **wanted: str) -> list[LoginRecord]:
    return queries.load(db, LoginRecord, select(registry_logins).filter_by(**wanted).order_by("registry"))
