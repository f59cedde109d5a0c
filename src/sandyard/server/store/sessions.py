"""The console's sessions, and the tickets that become them."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from sandyard.server.store import queries
from sandyard.server.store.tables import sessions

MAX_SESSIONS = 100  # of one key, and as many tickets; the oldest gives way


@dataclass(frozen=True)
class Session:
    id: str
    key_id: str | None
    tenant: str
    is_ticket: bool
    expires_at: float


def add(db: Connection, session: Session) -> None:
    alike = select(sessions.c.id).filter_by(key_id=session.key_id, is_ticket=session.is_ticket)
    surplus = alike.order_by(sessions.c.expires_at.desc()).offset(MAX_SESSIONS - 1)
    db.execute(delete(sessions).where((sessions.c.expires_at <= time.time()) | sessions.c.id.in_(surplus)))
    db.execute(insert(sessions), vars(session))


def get(db: Connection, session_id: str) -> Session | None:
    query = select(sessions).where(sessions.c.id == session_id, sessions.c.expires_at > time.time())
    return queries.first(db, Session, query)


def remove(db: Connection, session_id: str) -> None:
    db.execute(delete(sessions).where(sessions.c.id == session_id))
