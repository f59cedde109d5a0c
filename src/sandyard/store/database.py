"""The database, used from one thread of its own so that the event loop does not wait for a slow disk."""

import asyncio
import logging
import time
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

# After a transaction that took longer, the loop leaves them all to the thread for a hundred times as long.
_SLOW = 0.005


def announce(db: Connection, news: object) -> None:
    """Tells this server's observers and wakes its listeners, if this transaction commits."""
    db.info["news"].append(news)


def remembered(db: Connection) -> dict[str, Any]:
    """Records as they are in the store, by ID, so that they need not be decoded again. They are forgotten when a
    transaction is undone, and whenever another may have written."""
    known: dict[str, Any] = db.info.setdefault("remembered", {})
    return known


def own_node(db: Connection) -> str:
    """The ID of the home whose server runs this transaction."""
    node: str = db.info["node"]
    return node


def _settle(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)


def _kind_of(work: object) -> Hashable:
    return _kind_of(work.func) if isinstance(work, partial) else getattr(work, "__code__", None)


class Database(ABC):
    """A plain queue feeds the thread: an executor's futures and locks cost more than a small transaction."""

    is_shared: ClassVar[bool]
    """Whether other servers may use it too."""

    def __init__(self, mark: str, node: str) -> None:
        self.mark, self.node = mark, node
        self._queue: SimpleQueue[tuple[Work, Hashable, asyncio.Future[Any]] | None] = SimpleQueue()
        self._listeners: set[asyncio.Event] = set()
        self._unanswered = 0
        self._wary_until = 0.0
        self.is_quiet: Callable[[], bool] = lambda: False  # whether the loop has only one caller to serve
        self.observers: list[Callable[[Any], None]] = []
        self._thread = Thread(target=self._serve, name="store", daemon=True)
        self._thread.start()

    @abstractmethod
    def _transact(self, work: Work, kind: Hashable) -> tuple[object, list[object]]:
        """Returns its result and its news. `kind` is the same for each call of the same function."""

    def _after_answering(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def _disconnect(self) -> None: ...

    def wake_listeners(self) -> None:
        for listener in self._listeners:
            listener.set()

    def _spread(self, news: list[object]) -> None:
        if news:
            self.wake_listeners()
        for item in news:
            for observer in self.observers:
                try:
                    observer(item)
                except Exception:  # the transaction stands, so its caller must not be told otherwise
                    _log.exception("an observer of the store failed")

    def _conclude(self, future: asyncio.Future[Any], result: object, error: Exception | None, news: list[Any]) -> None:
        self._unanswered -= 1
        _settle(future, result, error)
        self._spread(news)

    def _timed(self, work: Work, kind: Hashable) -> tuple[Any, list[object]]:
        began = time.monotonic()
        try:
            return self._transact(work, kind)
        finally:
            if (took := time.monotonic() - began) > _SLOW:
                self._wary_until = max(self._wary_until, began + 100 * took)

    def _serve(self) -> None:
        while job := self._queue.get():
            work, kind, future = job
            try:
                (result, news), error = self._timed(work, kind), None
            except Exception as problem:
                result, news, error = None, [], problem
            future.get_loop().call_soon_threadsafe(self._conclude, future, result, error, news)
            self._after_answering()

    async def run(self, work: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Runs `work` in one transaction, which is on disk when this returns. Transactions take effect one after
        another, also those of several servers. One that was asked for runs even if its caller is cancelled.

        `work` may be begun again, after all that it wrote has been undone."""
        future: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._unanswered += 1
        self._queue.put((lambda db: work(db, *args, **kwargs), _kind_of(work), future))
        return await future

    async def run_brief(
        self, work: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """As `run`, for a few rows that a caller waits for. Waking the thread and being woken by it take a third of
        such a transaction, so the loop runs it itself while it has nobody else to serve and the disk is quick."""
        if self.is_shared or self._unanswered or not self.is_quiet() or time.monotonic() < self._wary_until:
            return await self.run(work, *args, **kwargs)
        result: _T
        result, news = self._timed(lambda db: work(db, *args, **kwargs), _kind_of(work))
        self._spread(news)
        return result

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
        self._disconnect()
