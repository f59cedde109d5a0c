"""How long sandboxes took to start, and commands to end."""

from typing import Literal, NamedTuple

from sqlalchemy import Connection, select

from sandyard.store.tables import processes, sandboxes

Subject = Literal["starts", "commands"]


class Timing(NamedTuple):
    serial: int
    tenant: str
    began: float
    ended: float | None


def page(db: Connection, subject: Subject, before: int | None, limit: int) -> list[Timing]:
    """Newest first. Of every tenant, so that a page takes the same time however rare the wanted one is."""
    table, end = (sandboxes, sandboxes.c.ready_at) if subject == "starts" else (processes, processes.c.ended_at)
    query = select(table.c.serial, table.c.tenant, table.c.created_at, end).order_by(table.c.serial.desc()).limit(limit)
    return [Timing(*row) for row in db.execute(query if before is None else query.where(table.c.serial < before))]
