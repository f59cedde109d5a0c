"""The homes that share a database, and whose servers are alive. Their times are all by the database's own clock."""

import secrets
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, Double, cast, delete, func, insert, select, update

from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.server.store import queries
from sandyard.server.store.database import own_node
from sandyard.server.store.tables import nodes, settings

_NOW = cast(func.extract("epoch", func.clock_timestamp()), Double)
_REVISION = settings.c.key == "revision"


@dataclass(frozen=True)
class Profile:
    name: str
    url: str | None
    certificate: str | None  # the one that it shows at `url`
    version: str
    holder: str  # its server's, on the leases
    lease: float


@dataclass(frozen=True)
class Node(Profile):
    id: str
    silent_for: float
    alive: bool  # or not known to be dead yet

    @property
    def is_heard(self) -> bool:
        return self.alive and self.silent_for <= self.lease

    def unreachable(self, subject: str, why: str, *, pinned: bool) -> SandyardError:
        rest = "no other can serve it" if pinned else "one with the same backend takes over once it is down"
        message = f"{subject} is on the server {self.name}, which {why}; {rest}"
        hint = Hint(action="inspect", command="sandyard server status")
        return SandyardError(
            ErrorCode.UNAVAILABLE, "node_unreachable", message, retryable=True, hint=hint, details={"node": self.id}
        )


def join(db: Connection, profile: Profile) -> None:
    if db.scalar(select(settings.c.value).where(settings.c.key == f"forgotten/{own_node(db)}")):
        message = "this home was given up with `sandyard server forget`; save what you need from it, and use a new one"
        raise SandyardError(ErrorCode.CONFLICT, "node_forgotten", message)
    db.execute(delete(nodes).where(nodes.c.id == own_node(db)))
    db.execute(insert(nodes).values(**vars(profile), id=own_node(db), seen_at=_NOW, since=_NOW, present=True))


def renew(db: Connection, profile: Profile) -> Literal["held", "lapsed", "displaced"]:
    """Renew this node's leases, and return their status.

    If they have `lapsed`, others may have taken its sandboxes. It is `displaced` by a copy of its home, or by removal.
    """
    own = nodes.c.id == own_node(db)
    row = db.execute(select(nodes.c.holder, (_NOW - nodes.c.seen_at).label("gap")).where(own)).first()
    if not row or row.holder != profile.holder:
        return "displaced"
    has_lapsed = row.gap > profile.lease / 2
    db.execute(update(nodes).where(own).values(seen_at=_NOW, since=_NOW if has_lapsed else nodes.c.since))
    return "lapsed" if has_lapsed else "held"


def leave(db: Connection, holder: str) -> None:
    db.execute(update(nodes).where(nodes.c.id == own_node(db), nodes.c.holder == holder).values(present=False))


def forget(db: Connection, node: Node) -> None:
    db.execute(delete(nodes).where(nodes.c.id == node.id))
    db.execute(insert(settings).values(key=f"forgotten/{node.id}", value=node.name))


def everyone(db: Connection) -> dict[str, Node]:
    """Return all nodes. Silence counts only while this server could listen, so a database outage moves no sandbox."""
    if db.dialect.name == "sqlite":
        return {}
    rows = {row.id: row for row in db.execute(select(nodes, _NOW.label("now")).order_by(nodes.c.name, nodes.c.id))}
    own = rows.get(own_node(db))
    listened = own.now - own.since if own and own.now - own.seen_at <= own.lease / 2 else 0
    found = {}
    for key, row in rows.items():
        silent_for = row.now - row.seen_at
        is_alive = row.present and min(silent_for, listened) <= row.lease
        found[key] = queries.decode(Node, {**row._mapping, "silent_for": silent_for, "alive": is_alive})
    return found


def alive(db: Connection) -> list[str]:
    return [node.id for node in everyone(db).values() if node.alive]


def name_of(db: Connection, node: str) -> str:
    return str(db.scalar(select(nodes.c.name).where(nodes.c.id == node)) or node)


def note_change(db: Connection) -> None:
    """Tell the other servers to reload the keys and secrets that they hold in memory."""
    if db.dialect.name != "sqlite":
        db.execute(delete(settings).where(_REVISION))
        db.execute(insert(settings).values(key="revision", value=secrets.token_hex(8)))


def revision(db: Connection) -> str | None:
    found: str | None = db.scalar(select(settings.c.value).where(_REVISION))
    return found
