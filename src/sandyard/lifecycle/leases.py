"""Who may act on a sandbox. A server that takes one over raises its epoch, and no earlier holder can write again."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from sandyard.lifecycle.transitions import load
from sandyard.model.sandbox import Cleanup
from sandyard.store import events, nodes, sandboxes
from sandyard.store.database import Database
from sandyard.store.records import Placement, SandboxRecord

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
        """A transaction on its sandbox."""
        return await self.database.run_brief(self._fenced, work, *args, **kwargs)

    def _fenced(self, db: Connection, work: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
        if sandboxes.epoch_of(db, self.sandbox_id) != self.epoch:
            raise LeaseLostError(self.sandbox_id)
        return work(db, self.sandbox_id, *args, **kwargs)


class Leases:
    """A node's leases all last for as long as its server is heard from. A home's lock admits one server at a time, so
    an earlier holder on the same node need not be waited for."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.holder = secrets.token_hex(8)
        self.can_serve: Callable[[Placement | None], bool] = lambda placement: False  # of another node's sandboxes
        self.on_move: list[Callable[[], object]] = []  # a sandbox has come to this node, or may have left it

    def may_take(self, db: Connection, record: SandboxRecord) -> bool:
        if record.node == self._database.node:
            return True
        if record.pinned or ((node := nodes.everyone(db).get(record.node)) and node.alive):
            return False
        return self.can_serve(record.placement) or not node or node.silent_for > _ABANDONED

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

    async def take(self, sandbox_id: str) -> tuple[SandboxRecord, Lease | None]:
        """With no lease, it is another node's, or there is nothing left to do."""
        record, moved = await self._database.run_brief(self._claim, sandbox_id)
        for listener in self.on_move if moved else ():
            listener()
        return record, Lease(self._database, sandbox_id, record.epoch) if record.holder == self.holder else None
