"""What providers keep for us, whether or not an image still refers to it."""

from dataclasses import dataclass

from pydantic import JsonValue
from sqlalchemy import Connection, delete, insert, select, update

from sandyard.server.store import queries
from sandyard.server.store.tables import provider_images


@dataclass(frozen=True)
class ProviderImageRecord:
    key: str
    node: str  # the one that made it
    driver: str
    options: dict[str, JsonValue]
    handle: dict[str, JsonValue]
    created_at: float


def add(db: Connection, record: ProviderImageRecord) -> None:
    db.execute(insert(provider_images), vars(record))


def set_handle(db: Connection, key: str, handle: dict[str, JsonValue]) -> None:
    db.execute(update(provider_images).where(provider_images.c.key == key).values(handle=handle))


def remove(db: Connection, key: str) -> None:
    db.execute(delete(provider_images).where(provider_images.c.key == key))


def everything(db: Connection) -> list[ProviderImageRecord]:
    return queries.load(db, ProviderImageRecord, select(provider_images))
