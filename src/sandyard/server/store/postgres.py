"""A database that several servers share.

Transactions that write take one lock, so quotas are exact and events commit in their own order, as in SQLite.
No reader of events can then miss one that commits late, and both kinds of database run the same code.
Those that only read take none. A lost connection is made again, and a commit that was never answered is looked up.
"""

import itertools
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, Self

import psycopg
from sqlalchemy import Connection, NullPool, create_engine, select
from sqlalchemy.exc import DBAPIError

from sandyard.model.errors import Effect, ErrorCode, SandyardError, invalid
from sandyard.server.store import schema
from sandyard.server.store.database import Database, Work, begin
from sandyard.server.store.tables import nodes

_log = logging.getLogger(__name__)

OUTAGE_TIMEOUT = 15  # seconds without the database, after which transactions fail
_PAUSE = 0.2
_OLDEST = 13

_DEFAULTS = {
    "application_name": "sandyard",
    "connect_timeout": 3,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
_LOCK = f"SELECT pg_advisory_xact_lock({int.from_bytes(b'sandyard')})"
_BEGIN_READING = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# A server that freezes while it has the lock must not hold up the others.
_BEGIN_WRITING = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '3s'; {_LOCK}"


def _cause(error: Exception) -> BaseException:
    return (error.orig or error) if isinstance(error, DBAPIError) else error


def _error_text(error: Exception) -> str:
    return " ".join(str(_cause(error)).split())[:300]


def _raw(db: Connection) -> Any:
    return db.connection.driver_connection


def _send(db: Connection, statements: str) -> None:
    _raw(db).execute(statements, prepare=False)


class _Watchdog:
    """Cuts the connection to a PostgreSQL that has stopped answering while its machine still takes packets."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._socket: socket.socket | None = None
        self.waiting_since: float | None = None  # for the answer to a statement
        self.cut_after: float | None = None  # what that was, if this connection has been cut
        threading.Thread(target=self._run_checks, name="store watchdog", daemon=True).start()

    def watch(self, descriptor: int | None) -> None:
        """Watch another socket, or none. The descriptor is duplicated, since libpq may close its own at any time."""
        with self._lock:
            if self._socket:
                self._socket.close()
            self._socket = None if descriptor is None else socket.socket(fileno=os.dup(descriptor))
            self.cut_after = None

    def _run_checks(self) -> None:
        while not self._closed.wait(self._timeout / 10):
            with self._lock, suppress(OSError):
                if self._socket and (since := self.waiting_since) and time.monotonic() > since + self._timeout:
                    self.cut_after = since
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()


def _watched_by(watchdog: _Watchdog) -> type[psycopg.Cursor[Any]]:
    class Cursor(psycopg.Cursor[Any]):
        def execute(self, *arguments: Any, **options: Any) -> Self:
            watchdog.waiting_since = time.monotonic()
            try:
                return super().execute(*arguments, **options)
            finally:
                watchdog.waiting_since = None

    return Cursor


class Postgres(Database):
    """A PostgreSQL database. `address` is its connection string, without the password."""

    is_shared = True

    def __init__(self, url: str, node: str) -> None:
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:  # its words would quote the password
            raise invalid("--database is not a URL that PostgreSQL takes; percent-encode its password") from None
        self.address = psycopg.conninfo.make_conninfo(**{k: str(v) for k, v in given.items() if "password" not in k})
        self._watchdog = _Watchdog(OUTAGE_TIMEOUT)
        keys = _DEFAULTS | given | {"client_encoding": "utf8", "cursor_factory": _watched_by(self._watchdog)}
        self._engine = create_engine(
            "postgresql+psycopg://",
            creator=lambda: psycopg.connect(**keys),  # type: ignore[arg-type]
            poolclass=NullPool,
            isolation_level="AUTOCOMMIT",
            paramstyle="format",
        )
        self.node = node
        self._connection: Connection | None = None
        self._writers: set[Hashable] = set()
        self._tokens = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count())
        self._down_since: float | None = None
        self._last_error, self._next_try = "", 0.0
        try:
            installation_id = self._prepare(self._connected())
        except (DBAPIError, psycopg.Error) as error:
            why = _error_text(error)
            message = f"cannot open the database ({why}); check --database, and that its user may make tables"
            raise SandyardError(ErrorCode.UNAVAILABLE, "database", message) from None
        super().__init__(installation_id, node)

    def _prepare(self, db: Connection) -> str:
        if (db.dialect.server_version_info or ()) < (_OLDEST,):
            raise invalid(f"--database needs PostgreSQL {_OLDEST} or later")
        if db.exec_driver_sql("SHOW server_encoding").scalar() != "UTF8":
            raise invalid("--database must name one made with ENCODING 'UTF8'")
        self._watchdog.watch(None)  # a migration may take long
        _send(db, f"BEGIN ISOLATION LEVEL READ COMMITTED; {_LOCK}")
        installation_id = schema.prepare(db)
        _send(db, "COMMIT")
        self._watchdog.watch(_raw(db).fileno())
        return installation_id

    def _connected(self) -> Connection:
        if not self._connection:
            self._connection = self._engine.connect()
            self._connection.info["node"] = self.node
            self._watchdog.watch(_raw(self._connection).fileno())
        return self._connection

    def close(self) -> None:
        super().close()
        self._watchdog.close()

    def _disconnect(self) -> None:
        self._watchdog.watch(None)
        if connection := self._connection:
            self._connection = None
            with suppress(DBAPIError, psycopg.Error):
                connection.invalidate()
                connection.close()

    def _is_lost(self) -> bool:
        db = self._connection
        return not db or db.invalidated or bool(_raw(db).closed)

    def _wait_or_fail(self, *, in_doubt: bool) -> None:
        if self._down_since and time.monotonic() > self._down_since + OUTAGE_TIMEOUT:
            message = f"the database cannot be reached ({self._last_error})"
            effect: Effect = "unknown" if in_doubt else "none"
            raise SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True, effect=effect)
        time.sleep(_PAUSE)

    def _note_loss(self, error: Exception) -> None:
        silent_since = self._watchdog.cut_after
        self._disconnect()
        self._last_error = "it does not answer" if silent_since else _error_text(error)
        self._next_try = time.monotonic() + _PAUSE
        if not self._down_since:
            self._down_since = silent_since or time.monotonic()
            _log.warning("the connection to the database is lost: %s", self._last_error)

    def _has_committed(self, db: Connection, token: str) -> bool:
        """Return whether an unanswered commit took effect. Once the lock is held, that transaction is over."""
        _send(db, _BEGIN_WRITING)
        found = db.scalar(select(nodes.c.last_commit).where(nodes.c.id == self.node))
        _send(db, "COMMIT")
        return bool(found == token)

    def _commit(self, db: Connection, token: str) -> None:
        wrote = "pg_current_xact_id_if_assigned() IS NOT NULL"
        _send(db, f"UPDATE nodes SET last_commit = '{token}' WHERE id = '{self.node}' AND {wrote}; COMMIT")

    def _refusal(self, error: Exception) -> Exception:
        if isinstance(cause := _cause(error), psycopg.DataError | psycopg.errors.ProgramLimitExceeded):
            return invalid("a name or a number in this request cannot be stored, such as one with a NUL byte")
        if isinstance(cause, psycopg.errors.UniqueViolation):
            message = "another server did the same in the same instant; try again"
            return SandyardError(ErrorCode.CONFLICT, "changed", message, retryable=True)
        if isinstance(cause, psycopg.OperationalError | psycopg.errors.ReadOnlySqlTransaction):
            self._disconnect()  # it may have become a standby
            message = f"the database cannot be used ({_error_text(error)})"
            return SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True)
        return error

    def _transact(self, work: Work, kind: Hashable) -> tuple[object, list[object]]:
        unconfirmed: tuple[str, tuple[object, list[object]]] | None = None  # a sent commit's token and outcome
        while True:
            if not self._connection and time.monotonic() < self._next_try:
                self._wait_or_fail(in_doubt=bool(unconfirmed))
            writes = kind in self._writers
            try:
                db = self._connected()
                if unconfirmed and self._has_committed(db, unconfirmed[0]):
                    self._down_since = None
                    return unconfirmed[1]
                unconfirmed, announcements = None, begin(db)
                _send(db, _BEGIN_WRITING if writes else _BEGIN_READING)
                self._down_since = None
                outcome = work(db), announcements
                if writes:
                    unconfirmed = next(self._tokens), outcome
                    self._commit(db, unconfirmed[0])
                else:
                    _send(db, "COMMIT")
                return outcome
            except Exception as error:
                if isinstance(error, DBAPIError | psycopg.Error) and self._is_lost():
                    self._note_loss(error)
                    continue
                try:
                    _send(self._connected(), "ROLLBACK")
                except (DBAPIError, psycopg.Error):
                    self._disconnect()
                if writes or not isinstance(_cause(error), psycopg.errors.ReadOnlySqlTransaction):
                    raise self._refusal(error) from None
                self._writers.add(kind)
