"""The sandboxes that wait in warm pools. A row is written before its backend is called, and goes when the sandbox
is claimed or is known to be gone. Whoever takes a ready row in a transaction has the sandbox, so no two can."""

from collections.abc import Collection
from typing import NamedTuple

from pydantic import JsonValue
from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from sandyard.store.database import own_node
from sandyard.store.prepared import Prepared
from sandyard.store.records import Placement
from sandyard.store.tables import spares


class Claim(NamedTuple):
    sandbox_id: str
    pool: str


class Leftover(NamedTuple):
    driver: str
    options: dict[str, JsonValue]
    may_appear_until: float


_OF_SHAPE = spares.c.node == bindparam("node"), spares.c.shape == bindparam("shape")
_OLDEST = Prepared(select(spares.c.id, spares.c.pool).where(*_OF_SHAPE).order_by(spares.c.created_at).limit(1))
_REMOVE = Prepared(delete(spares).where(spares.c.id == bindparam("id")))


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
    db.execute(insert(spares), row)


def note_answer(db: Connection, sandbox_id: str, shape: str | None) -> None:
    """With a `shape`, it can be claimed."""
    ours = spares.c.id == sandbox_id, spares.c.node == own_node(db)
    db.execute(update(spares).where(*ours).values(shape=shape, may_appear_until=0))


def claim(db: Connection, shape: str) -> Claim | None:
    if not (row := _OLDEST.first(db, {"node": own_node(db), "shape": shape})):
        return None
    remove(db, row["id"])
    return Claim(row["id"], row["pool"])


def withdraw(db: Connection, sandbox_id: str) -> Leftover | None:
    """Nobody can claim it after this. None if somebody has."""
    db.execute(update(spares).where(spares.c.id == sandbox_id).values(shape=None, node=own_node(db)))
    about = select(spares.c.driver, spares.c.options, spares.c.may_appear_until)
    row = db.execute(about.where(spares.c.id == sandbox_id)).first()
    return Leftover(*row) if row else None


def remove(db: Connection, sandbox_id: str) -> None:
    _REMOVE.change(db, {"id": sandbox_id})


def exists(db: Connection, sandbox_id: str) -> bool:
    return db.scalar(select(spares.c.id).where(spares.c.id == sandbox_id)) is not None


def to_look_after(db: Connection, alive: Collection[str]) -> list[str]:
    """This node's, and those that can be taken from a node that is not `alive`."""
    whose = (spares.c.node == own_node(db)) | (~spares.c.pinned & spares.c.node.not_in(alive))
    return [*db.scalars(select(spares.c.id).where(whose))]


def count_on(db: Connection, backend: str, *, own: bool) -> int:
    """This node's, or else those of the others that share the backend with it."""
    whose = spares.c.node == own_node(db) if own else (spares.c.node != own_node(db)) & ~spares.c.pinned
    return db.execute(select(func.count()).where(spares.c.backend == backend, whose)).scalar_one()


def give_up_node(db: Connection, node: str) -> None:
    db.execute(delete(spares).where(spares.c.node == node, spares.c.pinned))
