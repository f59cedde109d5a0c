"""Who may act on a sandbox. A server that takes one over raises its epoch, and no earlier holder can write again."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from sandyard.lifecycle.transitions import load
from sandyard.model.sandbox import Cleanup
from sandyard.store import sandboxes
from sandyard.store.database import Database
from sandyard.store.sandboxes import SandboxRecord

_P = ParamSpec("_P")
_T = TypeVar("_T")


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
        return await self.database.run(self._fenced, work, *args, **kwargs)

    def _fenced(self, db: Connection, work: Callable[..., _T], /, *args: object, **kwargs: object) -> _T:
        if sandboxes.epoch_of(db, self.sandbox_id) != self.epoch:
            raise LeaseLostError(self.sandbox_id)
        return work(db, self.sandbox_id, *args, **kwargs)


class Leases:
    """A home's lock admits one server at a time, so an earlier holder need not be waited for."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.holder = secrets.token_hex(8)

    def _claim(self, db: Connection, sandbox_id: str) -> SandboxRecord:
        record = load(db, sandbox_id)
        if record.holder != self.holder and record.cleanup != Cleanup.CONFIRMED:
            sandboxes.hand_over(db, record := replace(record, holder=self.holder, epoch=record.epoch + 1))
        return record

    async def take(self, sandbox_id: str) -> tuple[SandboxRecord, Lease]:
        record = await self._database.run(self._claim, sandbox_id)
        return record, Lease(self._database, sandbox_id, record.epoch)
