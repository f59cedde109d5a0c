"""Who may act on a sandbox. A server that takes one over raises its epoch, and no earlier holder can write again."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from sandyard.model.sandbox import Cleanup
from sandyard.server.control.config import ConfigFile
from sandyard.server.control.transitions import load
from sandyard.server.store import events, nodes, sandboxes
from sandyard.server.store.database import Database
from sandyard.server.store.nodes import Node
from sandyard.server.store.records import Placement, SandboxRecord

_P = ParamSpec("_P")
_T = TypeVar("_T")

_ABANDONED = 600  # seconds of a node's silence, after which a server takes its sandboxes whatever its own config says


class LeaseLostError(Exception):
    pass


@dataclass(frozen=True)
class Lease:
    database: Database
    sandbox_id: str
    epoch: int

    async def run(
        self, work: Callable[Concatenate[Connection, str, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Run a transaction on the sandbox, or raise `LeaseLostError` if another server has taken it over."""
        return await self.database.run(self._fenced, work, *args, **kwargs)

    def _fenced(self, db: Connection, work: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
        if sandboxes.epoch_of(db, self.sandbox_id) != self.epoch:
            raise LeaseLostError(self.sandbox_id)
        return work(db, self.sandbox_id, *args, **kwargs)


class Leases:
    """Takes leases. A lease has no expiry of its own, and lasts while its node is heard from, so renewing costs the
    same for any number. A home's lock admits one server, so an earlier holder on the same node is not waited for."""

    def __init__(self, database: Database, config: ConfigFile) -> None:
        self._database = database
        self._config = config
        self.holder = secrets.token_hex(8)

    def _can_serve(self, placement: Placement | None) -> bool:
        configured = [(each.terms.driver, each.options) for each in self._config.fleet().backends]
        return not placement or (placement.driver, placement.options) in configured

    def may_take(self, db: Connection, record: SandboxRecord) -> bool:
        if record.node == self._database.node:
            return True
        if record.pinned or ((node := nodes.everyone(db).get(record.node)) and node.alive):
            return False
        return self._can_serve(record.placement) or not node or node.silent_for > _ABANDONED

    def _claim(self, db: Connection, sandbox_id: str) -> tuple[SandboxRecord, bool]:
        record = load(db, sandbox_id)
        if record.holder == self.holder or record.cleanup == Cleanup.CONFIRMED or not self.may_take(db, record):
            return record, False
        taken = replace(record, node=self._database.node, holder=self.holder, epoch=record.epoch + 1)
        sandboxes.hand_over(db, taken)
        if moved := record.node != taken.node:
            new, old = (nodes.name_of(db, each.node) for each in (taken, record))
            events.add(db, taken, "takeover", f"served by {new} now, since {old} is down", None)
        return taken, moved

    def of(self, record: SandboxRecord) -> Lease | None:
        """Return this server's lease. It has none on another node's sandbox, or on one that is long over."""
        return Lease(self._database, record.id, record.epoch) if record.holder == self.holder else None

    async def take(self, sandbox_id: str) -> tuple[SandboxRecord, bool]:
        """Take the lease if this server may. Return the record, and whether it has come from another node."""
        return await self._database.run(self._claim, sandbox_id)


def silent_owner(db: Connection, record: SandboxRecord) -> Node | None:
    """Return the node that alone can serve a sandbox, if that node is down."""
    node = nodes.everyone(db).get(record.node) if record.pinned and not record.is_history else None
    return node if node and not node.is_heard else None
