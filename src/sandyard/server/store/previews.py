"""The ports that are exposed."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from sandyard.server.store import queries
from sandyard.server.store.database import own_node
from sandyard.server.store.tables import keys, previews, sandboxes


@dataclass(frozen=True)
class PreviewRecord:
    sandbox_id: str
    port: int
    id: str
    tenant: str
    outer_port: int
    public: bool
    expires_at: float
    key_id: str | None  # the key that made it, unless the server's own user did


def remove(db: Connection, sandbox_id: str, port: int | None = None) -> None:
    query = delete(previews).where(previews.c.sandbox_id == sandbox_id)
    db.execute(query.where(previews.c.port == port) if port else query)


def put(db: Connection, record: PreviewRecord) -> None:
    remove(db, record.sandbox_id, record.port)
    db.execute(insert(previews), vars(record))


def served_here(db: Connection, sandbox_id: str | None = None) -> list[PreviewRecord]:
    """Drop the previews that have ended, and return the rest of this node's, or of one of its sandboxes."""
    ended = select(sandboxes.c.id).where(sandboxes.c.id == previews.c.sandbox_id, sandboxes.c.ended_at.is_not(None))
    maker = select(keys.c.id).where(keys.c.id == previews.c.key_id, keys.c.revoked_at.is_(None))
    revoked = previews.c.key_id.is_not(None) & ~maker.exists()
    db.execute(delete(previews).where((previews.c.expires_at < time.time()) | ended.exists() | revoked))
    query = select(previews).join(sandboxes).where(sandboxes.c.node == own_node(db))
    return queries.load(db, PreviewRecord, query.where(previews.c.sandbox_id == sandbox_id) if sandbox_id else query)
