"""A home's own database."""

import os
import shutil
import sqlite3
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Select, create_engine
from sqlalchemy.exc import DatabaseError, OperationalError

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.units import KIB, MIB
from sandyard.server.store import erasing, schema
from sandyard.server.store.database import Database, Work, begin

_LOG_SIZE = 4_200_000  # the 1,000 pages after which it starts again from its beginning
_SETTINGS = (
    "auto_vacuum=INCREMENTAL",  # a database that was made without it gets it at its next VACUUM
    "journal_mode=WAL",
    f"journal_size_limit={_LOG_SIZE}",
    "synchronous=FULL",
    "foreign_keys=ON",
    "secure_delete=ON",
)
_SPARE_PAGES, _PAGES_AT_ONCE = 1000, 250
_RESERVE_SIZE = 4 * MIB
_RESERVE_SLICE = 128 * KIB  # little at a time, since whatever filled the disk may still be writing


def _open(path: Path) -> tuple[Connection, str]:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    connection = create_engine(URL.create("sqlite", database=str(path)), json_serializer=erasing.sqlite_json).connect()
    for setting in _SETTINGS:
        connection.exec_driver_sql(f"PRAGMA {setting}")
    # The driver begins a transaction by itself only before a change of rows, not of tables.
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    connection.info["node"] = installation_id = schema.prepare(connection)
    connection.commit()
    return connection, installation_id


def _lay_out_log(log: Path) -> None:
    """Pad the log with zeros, which SQLite ignores. A commit that grows it would wait for the file system's journal."""
    with suppress(OSError), log.open("ab", buffering=0) as file:
        if (missing := _LOG_SIZE - file.tell()) > 0 and shutil.disk_usage(log).free > 16 * _LOG_SIZE:
            file.write(bytes(missing))


def _is_out_of_room(error: Exception) -> bool:
    code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
    return code & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


class _Reserve:
    """Disk that is set aside, so that results and deletes can still be recorded once the rest is full."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_whole = False

    def refill(self) -> None:
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            missing = _RESERVE_SIZE - file.tell()
            if missing > 0 and shutil.disk_usage(self._path).free > 2 * _RESERVE_SIZE:
                missing -= file.write(os.urandom(missing))  # zeros might be compressed away
            self.is_whole = missing <= 0

    def release(self) -> bool:
        """Free a slice, and return whether there was one."""
        self.is_whole = False
        with suppress(OSError):
            if size := self._path.stat().st_size:
                os.truncate(self._path, max(size - _RESERVE_SLICE, 0))
                return True
        return False


class Sqlite(Database):
    is_shared = False

    def __init__(self, path: Path) -> None:
        self._path, self._log = path, path.with_name(f"{path.name}-wal")
        self._reserve = _Reserve(path.parent / "reserve")
        while True:
            try:
                self._connection, installation_id = _open(path)
                break
            except DatabaseError as error:
                if not self._make_room(error):
                    message = f"cannot open the database {path} ({error.orig}); free some disk, or move the file away"
                    raise SandyardError(ErrorCode.UNAVAILABLE, "database", message) from error
        self._driver = self._connection.connection
        with suppress(sqlite3.OperationalError):
            self.empty_log(self._connection)  # a crash may have come before that was done
        self._connection.begin()
        super().__init__(installation_id, installation_id)

    def _make_room(self, error: Exception) -> bool:
        return _is_out_of_room(error) and self._reserve.release()

    def _pragma(self, text: str) -> Any:
        rows = self._driver.cursor().execute(f"PRAGMA {text}").fetchall()
        return rows[0][0] if rows and rows[0] else None

    def _checkpoint(self, mode: str) -> bool:
        """Checkpoint without waiting for another program that is reading, and return whether that succeeded."""
        self._pragma("busy_timeout=0")
        try:
            return not self._pragma(f"wal_checkpoint({mode})")
        finally:
            self._pragma("busy_timeout=5000")

    def _rewind_log(self) -> bool:
        """Let the next transaction overwrite the log, which needs no new space. Return whether that succeeded."""
        with suppress(sqlite3.OperationalError):
            return self._checkpoint("RESTART")
        return False

    def disk_usage(self) -> tuple[int, int]:
        usage = shutil.disk_usage(self._path)
        return usage.total, usage.free

    def _shrink_some(self, db: Connection) -> bool | None:
        """Free some pages. Return None while there are more, and then whether shrinking succeeded."""
        if self._pragma("freelist_count") <= _SPARE_PAGES:
            return True
        if not self._pragma("auto_vacuum"):
            return self.rewrite(db)
        self._driver.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
        self._rewind_log()  # the file gets shorter only then
        return None

    async def shrink(self) -> bool:
        while (done := await self.run(self._shrink_some)) is None:
            pass
        return done

    def empty_log(self, db: Connection) -> bool:
        is_empty = self._checkpoint("TRUNCATE")
        _lay_out_log(self._log)
        return is_empty

    def rewrite(self, db: Connection) -> bool:
        needed = (self._pragma("page_count") - self._pragma("freelist_count")) * self._pragma("page_size")
        if 2 * needed > self.disk_usage()[1] + self._log.stat().st_size:  # for a temporary copy, and for the log
            return False
        self._driver.executescript("VACUUM")
        self.empty_log(db)
        return True

    def _commit(self) -> None:
        self._driver.commit()

    def _in_transaction(self, work: Work) -> object:
        """Run `work` in the driver's transaction. SQLAlchemy's own stays open for good, and so does nothing."""
        try:
            result = work(self._connection)
            self._commit()
        except BaseException:
            self._driver.rollback()
            raise
        return result

    def _transact(self, work: Work, kind: Hashable) -> tuple[object, list[object]]:
        rewound = False
        while True:
            announcements = begin(self._connection)
            try:
                return self._in_transaction(work), announcements
            except (OperationalError, sqlite3.OperationalError) as error:
                if not rewound and _is_out_of_room(error) and self._rewind_log():
                    rewound = True
                    continue
                if not self._make_room(error):
                    cause = getattr(error, "orig", error)
                    message = f"the database cannot be used ({cause}); check that the state folder's disk has room"
                    raise SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True) from None

    def peek(self, query: Select[*tuple[Any, ...]]) -> bool:
        """Return whether a query finds a row. Call it only before the first transaction."""
        return self._connection.execute(query.limit(1)).first() is not None

    def _after_answering(self) -> None:
        if not self._reserve.is_whole:
            self._reserve.refill()

    def _disconnect(self) -> None:
        self._connection.close()
        self._connection.engine.dispose()
