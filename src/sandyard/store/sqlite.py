"""A home's own database."""

import shutil
import sqlite3
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Select, create_engine
from sqlalchemy.exc import DatabaseError, OperationalError

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.store import schema
from sandyard.store.database import Database, Work, remembered
from sandyard.store.reserve import Reserve

_LOG_SIZE = 4_200_000  # the 1,000 pages after which it starts again from its beginning


def _open(path: Path) -> tuple[Connection, str]:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    connection = create_engine(URL.create("sqlite", database=str(path))).connect()
    for setting in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.exec_driver_sql(f"PRAGMA {setting}")
    # The driver begins a transaction by itself only before a change of rows, not of tables.
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    connection.info["node"] = mark = schema.prepare(connection)
    connection.commit()
    return connection, mark


def _lay_out_log(log: Path) -> None:
    """A commit that makes the log longer must also wait for the file system's journal. SQLite ignores the zeros."""
    with suppress(OSError), log.open("ab", buffering=0) as file:
        if (missing := _LOG_SIZE - file.tell()) > 0 and shutil.disk_usage(log).free > 16 * _LOG_SIZE:
            file.write(bytes(missing))


class Sqlite(Database):
    is_shared = False

    def __init__(self, path: Path) -> None:
        self._reserve = Reserve(path.parent / "reserve")
        while True:
            try:
                self._connection, mark = _open(path)
                break
            except DatabaseError as error:
                if not self._make_room(error):
                    message = f"cannot open the database {path} ({error.orig}); free some disk, or move the file away"
                    raise SandyardError(ErrorCode.UNAVAILABLE, "database", message) from error
        _lay_out_log(path.with_name(f"{path.name}-wal"))
        self._driver = self._connection.connection
        self._connection.begin()
        self._version = None
        super().__init__(mark, mark)

    def _make_room(self, error: Exception) -> bool:
        code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
        return code & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) and self._reserve.release()

    def _commit(self) -> None:
        self._driver.commit()

    def _in_transaction(self, work: Work) -> object:
        """Past SQLAlchemy, whose own transaction stays open for good and so does nothing."""
        try:
            if (version := self._driver.cursor().execute("PRAGMA data_version").fetchone()) != self._version:
                self._version = version  # another program has written to the file
                remembered(self._connection).clear()
            result = work(self._connection)
            self._commit()
        except BaseException:
            remembered(self._connection).clear()
            self._driver.rollback()
            raise
        return result

    def _transact(self, work: Work, kind: Hashable) -> tuple[object, list[object]]:
        while True:
            news = self._connection.info["news"] = list[object]()
            try:
                return self._in_transaction(work), news
            except (OperationalError, sqlite3.OperationalError) as error:
                if not self._make_room(error):
                    cause = getattr(error, "orig", error)
                    message = f"the database cannot be used ({cause}); check that the state folder's disk has room"
                    raise SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True) from None

    def peek(self, query: Select[*tuple[Any, ...]]) -> bool:
        """Whether it has a row. For before any transaction is run."""
        return self._connection.execute(query.limit(1)).first() is not None

    def _after_answering(self) -> None:
        if not self._reserve.is_whole:
            self._reserve.refill()

    def _disconnect(self) -> None:
        self._connection.close()
        self._connection.engine.dispose()
