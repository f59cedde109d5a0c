"""The database, used from one thread of its own so that the event loop does not wait for a slow disk."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

_log = logging.getLogger(__name__)

_P = ParamSpec("_P")
_T = TypeVar("_T")

Work = Callable[[Connection], object]


def announce(db: Connection, announcement: object) -> None:
    """Pass `announcement` to this server's observers and wake its listeners, if this transaction commits."""
    db.info["announcements"].append(announcement)


def loaded(db: Connection) -> dict[str, Any]:
    """Return the records that this transaction has read or written, by ID, so that it decodes each only once."""
    known: dict[str, Any] = db.info["loaded"]
    return known


def begin(db: Connection) -> list[object]:
    """Reset what belongs to one transaction, and return the list that collects its announcements."""
    announcements: list[object] = []
    db.info.update(announcements=announcements, loaded={})
    return announcements


def own_node(db: Connection) -> str:
    """Return the ID of the node whose server runs this transaction."""
    node: str = db.info["node"]
    return node


def _kind_of(work: object) -> Hashable:
    return _kind_of(work.func) if isinstance(work, partial) else getattr(work, "__code__", None)


class Database(ABC):
    """A plain queue feeds the thread: an executor's futures and locks cost more than a small transaction."""

    is_shared: ClassVar[bool]
    """Whether other servers may use it too."""

    def __init__(self, installation_id: str, node: str) -> None:
        self.installation_id, self.node = installation_id, node
        self._queue: SimpleQueue[tuple[Work, Hashable, asyncio.Future[Any]] | None] = SimpleQueue()
        self._listeners: set[asyncio.Event] = set()
        self._observers: list[Callable[[Any], None]] = []
        self._thread = Thread(target=self._serve, name="store", daemon=True)
        self._thread.start()

    @abstractmethod
    def _transact(self, work: Work, kind: Hashable) -> tuple[object, list[object]]:
        """Run `work`, and return its result and announcements. `kind` identifies the function behind `work`."""

    def disk_usage(self) -> tuple[int, int] | None:
        """Return the total and the free bytes of the database's disk, if this server can see them."""
        return None

    async def shrink(self) -> bool:
        """Give the space of deleted rows back to the disk. Return False if that needs more than is free."""
        return True

    def empty_log(self, db: Connection) -> bool:
        """Drop the old versions of rows from the database's log, if it is ours. Return False to be called again."""
        return True

    def rewrite(self, db: Connection) -> bool:
        """Drop what deleted rows have left in the database's file, if it is ours. Return False if there is no room."""
        return True

    def _after_answering(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _disconnect(self) -> None: ...

    def subscribe(self, observer: Callable[[Any], None]) -> None:
        """Call `observer` on the event loop with all that a transaction announces, once it has committed."""
        self._observers.append(observer)

    def wake_listeners(self) -> None:
        for listener in self._listeners:
            listener.set()

    def _conclude(
        self, future: asyncio.Future[Any], result: object, error: Exception | None, announcements: list[Any]
    ) -> None:
        if error and not future.cancelled():
            future.set_exception(error)
        elif not future.cancelled():
            future.set_result(result)
        if announcements:
            self.wake_listeners()
        for item in announcements:
            for observer in self._observers:
                try:
                    observer(item)
                except Exception:  # the transaction stands, so its caller must not be told otherwise
                    _log.exception("an observer of the store failed")

    def _serve(self) -> None:
        while job := self._queue.get():
            work, kind, future = job
            try:
                (result, announcements), error = self._transact(work, kind), None
            except Exception as problem:
                result, announcements, error = None, [], problem
            future.get_loop().call_soon_threadsafe(self._conclude, future, result, error, announcements)
            self._after_answering()

    async def run(self, work: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `work` in one transaction, which is on disk when this returns. Transactions take effect one after
        another, also those of several servers. One that was asked for runs even if its caller is cancelled.

        `work` may be begun again, after all that it wrote has been undone."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._queue.put((lambda db: work(db, *args, **kwargs), _kind_of(work), future))
        return await future

    @contextmanager
    def listening(self) -> Iterator[asyncio.Event]:
        listener = asyncio.Event()
        self._listeners.add(listener)
        try:
            yield listener
        finally:
            self._listeners.remove(listener)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        self._disconnect()
