"""The console's sessions, and the tickets that become them."""

import time
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from sandyard.store.tables import sessions

MOST_SESSIONS = 100  # of one key, and as many tickets; the oldest gives way


@dataclass(frozen=True)
class Session:
    id: str
    key_id: str | None
    tenant: str
    is_ticket: bool
    expires_at: float


def add(db: Connection, session: Session) -> None:
    alike = select(sessions.c.id).filter_by(key_id=session.key_id, is_ticket=session.is_ticket)
    surplus = alike.order_by(sessions.c.expires_at.desc()).offset(MOST_SESSIONS - 1)
    db.execute(delete(sessions).where((sessions.c.expires_at <= time.time()) | sessions.c.id.in_(surplus)))
    db.execute(insert(sessions), vars(session))


def get(db: Connection, session_id: str) -> Session | None:
    row = db.execute(select(sessions).where(sessions.c.id == session_id, sessions.c.expires_at > time.time())).first()
    return Session(**row._mapping) if row else None


def remove(db: Connection, session_id: str) -> None:
    db.execute(delete(sessions).where(sessions.c.id == session_id))
