"""Which tenants hold a backend's slots, and which wait for one."""

from sqlalchemy import ColumnElement, Connection, func, select, true

from sandyard.model.sandbox import Cleanup, State
from sandyard.server.store import queries
from sandyard.server.store.database import own_node
from sandyard.server.store.tables import sandboxes

_WAITING = sandboxes.c.cleanup == Cleanup.NOT_STARTED.value, sandboxes.c.state == State.REQUESTED.value


def _on_node(db: Connection, host_bound: bool) -> ColumnElement[bool]:
    """Match only this node's sandboxes if the backend is host-bound, since each node then has its own."""
    return sandboxes.c.node == own_node(db) if host_bound else true()


def holders(db: Connection, backend: str, host_bound: bool) -> dict[str, int]:
    """Return how many of a backend's slots each tenant holds."""
    query = select(sandboxes.c.tenant, func.count()).where(sandboxes.c.backend == backend, _on_node(db, host_bound))
    return {row[0]: row[1] for row in db.execute(query.group_by(sandboxes.c.tenant))}


def count_held(db: Connection, backend: str, host_bound: bool, tenant: str | None = None) -> int:
    whose = sandboxes.c.held_for == tenant if tenant else true()
    return queries.count(db, sandboxes.c.backend == backend, _on_node(db, host_bound), whose)


def waiting(db: Connection, backend: str, host_bound: bool) -> list[tuple[str, float]]:
    """Return the tenant and the time of each request that waits for a backend."""
    query = select(sandboxes.c.tenant, sandboxes.c.created_at, sandboxes.c.waiting_for)
    rows = db.execute(query.where(*_WAITING, _on_node(db, host_bound)))
    return [(row.tenant, row.created_at) for row in rows if backend in row.waiting_for]


def count_waiting(db: Connection, tenant: str) -> int:
    return queries.count(db, *_WAITING, sandboxes.c.held_for == tenant)
