"""The ports that are exposed."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from sandyard.store.database import own_node
from sandyard.store.tables import previews, sandboxes


@dataclass(frozen=True)
class PreviewRecord:
    sandbox_id: str
    port: int
    id: str
    tenant: str
    outer_port: int
    public: bool
    expires_at: float


def remove(db: Connection, sandbox_id: str, port: int | None = None) -> None:
    query = delete(previews).where(previews.c.sandbox_id == sandbox_id)
    db.execute(query.where(previews.c.port == port) if port else query)


def put(db: Connection, record: PreviewRecord) -> None:
    remove(db, record.sandbox_id, record.port)
    db.execute(insert(previews), vars(record))


def served_here(db: Connection) -> list[PreviewRecord]:
    """Drops those that have ended first."""
    ended = select(sandboxes.c.id).where(sandboxes.c.id == previews.c.sandbox_id, sandboxes.c.ended_at.is_not(None))
    db.execute(delete(previews).where((previews.c.expires_at < time.time()) | ended.exists()))
    rows = db.execute(select(previews).join(sandboxes).where(sandboxes.c.node == own_node(db)))
    return [PreviewRecord(**row._mapping) for row in rows]


def exists(db: Connection, record: PreviewRecord) -> bool:
    return db.execute(select(previews).filter_by(sandbox_id=record.sandbox_id, id=record.id)).first() is not None
