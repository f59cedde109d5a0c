"""Records which keys have been issued a sandbox's access tokens."""

from typing import NamedTuple

from sqlalchemy import Connection, insert, select

from sandyard.server.store.tables import passes, sandboxes


class TokenGrant(NamedTuple):
    sandbox_id: str
    key_id: str
    tenant: str


def add(db: Connection, grant: TokenGrant) -> None:
    pair = {"sandbox_id": grant.sandbox_id, "key_id": grant.key_id}
    if not db.execute(select(passes).filter_by(**pair)).first():
        db.execute(insert(passes), pair)


def of_live_sandboxes(db: Connection) -> list[TokenGrant]:
    rows = db.execute(select(passes, sandboxes.c.tenant).join(sandboxes).where(sandboxes.c.held_for > ""))
    return [TokenGrant(*row) for row in rows]
