"""The sandboxes that wait in warm pools. A row is written before its backend is called, and goes when the sandbox
is claimed or is known to be gone. Whoever takes a ready row in a transaction has the sandbox, so no two can."""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from sandyard.server.store import queries
from sandyard.server.store.database import own_node
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.records import Placement
from sandyard.server.store.tables import pooled_sandboxes as pooled


class Claim(NamedTuple):
    sandbox_id: str
    pool: str


_OF_POOL_KEY = pooled.c.node == bindparam("node"), pooled.c.shape == bindparam("shape")
_OLDEST = Prepared(select(pooled.c.id, pooled.c.pool).where(*_OF_POOL_KEY).order_by(pooled.c.created_at).limit(1))
_REMOVE = Prepared(delete(pooled).where(pooled.c.id == bindparam("id")))


def add(db: Connection, claim: Claim, placement: Placement, may_appear_until: float) -> None:
    row = {
        "id": claim.sandbox_id,
        "pool": claim.pool,
        "node": own_node(db),
        "pinned": placement.host_bound,
        "backend": placement.backend,
        "driver": placement.driver,
        "options": placement.options,
        "created_at": placement.at,
        "may_appear_until": may_appear_until,
    }
    db.execute(insert(pooled), row)


def record_answer(db: Connection, sandbox_id: str, pool_key: str | None) -> None:
    """Record that the backend has answered the create. With a `pool_key`, the sandbox can be claimed."""
    ours = pooled.c.id == sandbox_id, pooled.c.node == own_node(db)
    db.execute(update(pooled).where(*ours).values(shape=pool_key, may_appear_until=0))


def claim(db: Connection, pool_key: str) -> Claim | None:
    if not (row := _OLDEST.first(db, {"node": own_node(db), "shape": pool_key})):
        return None
    remove(db, row["id"])
    return Claim(row["id"], row["pool"])


def withdraw(db: Connection, sandbox_id: str) -> Row[Any, Any, Any] | None:
    """Make a pooled sandbox unclaimable, and return its driver's columns. Return None if it is claimed already."""
    db.execute(update(pooled).where(pooled.c.id == sandbox_id).values(shape=None, node=own_node(db)))
    about = select(pooled.c.driver, pooled.c.options, pooled.c.may_appear_until)
    return db.execute(about.where(pooled.c.id == sandbox_id)).first()


def remove(db: Connection, sandbox_id: str) -> None:
    _REMOVE.change(db, {"id": sandbox_id})


def exists(db: Connection, sandbox_id: str) -> bool:
    return db.scalar(select(pooled.c.id).where(pooled.c.id == sandbox_id)) is not None


def owned_or_orphaned(db: Connection, alive: Collection[str]) -> list[str]:
    """Return this node's pooled sandboxes, and those that it can take from a node that is not `alive`."""
    whose = (pooled.c.node == own_node(db)) | (~pooled.c.pinned & pooled.c.node.not_in(alive))
    return [*db.scalars(select(pooled.c.id).where(whose))]


def count_on(db: Connection, backend: str, *, own: bool) -> int:
    """Count this node's pooled sandboxes on a backend, or else those of the nodes that share the backend."""
    whose = pooled.c.node == own_node(db) if own else (pooled.c.node != own_node(db)) & ~pooled.c.pinned
    return queries.count(db, pooled.c.backend == backend, whose)


def drop_node(db: Connection, node: str) -> None:
    db.execute(delete(pooled).where(pooled.c.node == node, pooled.c.pinned))
