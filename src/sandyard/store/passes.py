"""Which keys have been handed a sandbox's E2B tokens."""

from typing import NamedTuple

from sqlalchemy import Connection, insert, select

from sandyard.store.tables import passes, sandboxes


class Pass(NamedTuple):
    sandbox_id: str
    key_id: str
    tenant: str


def add(db: Connection, given: Pass) -> None:
    pair = {"sandbox_id": given.sandbox_id, "key_id": given.key_id}
    if not db.execute(select(passes).filter_by(**pair)).first():
        db.execute(insert(passes), pair)


def of_the_live(db: Connection) -> list[Pass]:
    rows = db.execute(select(passes, sandboxes.c.tenant).join(sandboxes).where(sandboxes.c.held_for > ""))
    return [Pass(*row) for row in rows]
