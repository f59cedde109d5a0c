"""The database, used from one thread of its own so that the event loop never waits for a disk."""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, create_engine, insert, inspect, select, text
from sqlalchemy.exc import DatabaseError, OperationalError

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.store import tables

_P = ParamSpec("_P")
_T = TypeVar("_T")

_MIGRATIONS = Path(__file__).parent / "migrations"


def _migrate(connection: Connection) -> None:
    # Files are named for their revisions, so an up-to-date database is known without loading Alembic.
    known = sorted(path.name.partition("_")[0] for path in (_MIGRATIONS / "versions").glob("[0-9]*.py"))
    current = None
    if inspect(connection).has_table("alembic_version"):
        current = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if current == known[-1]:
        return
    if current is not None and current not in known:
        message = "the database was written by a newer Sandyard; upgrade this one, or use another SANDYARD_HOME"
        raise SandyardError(ErrorCode.UNAVAILABLE, "database_too_new", message)

    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")


def _installation_mark(connection: Connection) -> str:
    mark = connection.scalar(select(tables.settings.c.value).where(tables.settings.c.key == "mark"))
    if mark is None:
        mark = secrets.token_hex(8)
        connection.execute(insert(tables.settings).values(key="mark", value=mark))
    return str(mark)


class Database:
    def __init__(self, path: Path) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="store")
        try:
            self._connection, self.mark = self._thread.submit(self._open, path).result()
        except DatabaseError as error:
            message = f"cannot open the database {path} ({error.orig}); free some disk, or move the file away"
            raise SandyardError(ErrorCode.UNAVAILABLE, "database", message) from error

    @staticmethod
    def _open(path: Path) -> tuple[Connection, str]:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        connection = create_engine(URL.create("sqlite", database=str(path))).connect()
        for setting in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
            connection.exec_driver_sql(f"PRAGMA {setting}")
        # The driver begins a transaction by itself only before a change of rows, not of tables.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        _migrate(connection)
        mark = _installation_mark(connection)
        connection.commit()
        return connection, mark

    async def run(self, work: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Runs `work` in one transaction, which is on disk when this returns. Transactions never overlap."""

        def transaction() -> _T:
            try:
                with self._connection.begin():
                    return work(self._connection, *args, **kwargs)
            except (OperationalError, sqlite3.OperationalError) as error:
                cause = getattr(error, "orig", error)
                message = f"the database cannot be used ({cause}); check that the state folder's disk has room"
                raise SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True) from error

        return await asyncio.get_running_loop().run_in_executor(self._thread, transaction)

    def close(self) -> None:
        self._thread.submit(self._connection.close).result()
        self._thread.submit(self._connection.engine.dispose).result()
        self._thread.shutdown()
