"""The database, used from one thread of its own so that the event loop never waits for a disk."""

import asyncio
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, create_engine, insert, inspect, select, text
from sqlalchemy.exc import DatabaseError, OperationalError

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.store import tables
from sandyard.store.reserve import Reserve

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


def announce(db: Connection, news: object) -> None:
    """Tells the observers and wakes the listeners, if this transaction commits."""
    db.info["news"].append(news)


def _settle(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)


class Database:
    """A plain queue feeds the thread: an executor's futures and locks cost more than a small transaction."""

    def __init__(self, path: Path) -> None:
        self._reserve = Reserve(path.parent / "reserve")
        while True:
            try:
                self._connection, self.mark = _open(path)
                break
            except DatabaseError as error:
                if not self._make_room(error):
                    message = f"cannot open the database {path} ({error.orig}); free some disk, or move the file away"
                    raise SandyardError(ErrorCode.UNAVAILABLE, "database", message) from error
        self._queue: SimpleQueue[tuple[Callable[[], object], asyncio.Future[Any]] | None] = SimpleQueue()
        self._listeners: set[asyncio.Event] = set()
        self.observers: list[Callable[[Any], None]] = []
        self._thread = Thread(target=self._serve, name="store", daemon=True)
        self._thread.start()

    def _make_room(self, error: Exception) -> bool:
        code = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
        return code & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) and self._reserve.release()

    def _transact(self, work: Callable[[], object]) -> tuple[object, Exception | None]:
        while True:
            self._connection.info["news"] = []
            try:
                with self._connection.begin():
                    return work(), None
            except (OperationalError, sqlite3.OperationalError) as error:
                if self._make_room(error):
                    continue
                cause = getattr(error, "orig", error)
                message = f"the database cannot be used ({cause}); check that the state folder's disk has room"
                return None, SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True)
            except Exception as error:
                return None, error

    def _conclude(self, future: asyncio.Future[Any], result: object, error: Exception | None, news: list[Any]) -> None:
        _settle(future, result, error)
        for listener in self._listeners if news else ():
            listener.set()
        for item in news:
            for observer in self.observers:
                observer(item)

    def _serve(self) -> None:
        while job := self._queue.get():
            work, future = job
            result, error = self._transact(work)
            news = [] if error else self._connection.info["news"]
            future.get_loop().call_soon_threadsafe(self._conclude, future, result, error, news)
            if not self._reserve.is_whole:
                self._reserve.refill()

    async def run(self, work: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Runs `work` in one transaction, which is on disk when this returns. Transactions never overlap, and one
        that was asked for runs even if its caller is cancelled."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._queue.put((lambda: work(self._connection, *args, **kwargs), future))
        return await future

    @contextmanager
    def listening(self) -> Iterator[asyncio.Event]:
        self._listeners.add(news := asyncio.Event())
        try:
            yield news
        finally:
            self._listeners.remove(news)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        self._connection.close()
        self._connection.engine.dispose()
