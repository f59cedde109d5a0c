"""Runs a server on its home's socket until it is stopped, falls idle or loses its home."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import filelock
import uvicorn
import uvloop

from sandyard.concurrency import Tasks
from sandyard.home import Home
from sandyard.lifecycle.reconciler import INTERVAL
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.server import listening, logs
from sandyard.server.app import App
from sandyard.server.config import ConfigFile
from sandyard.server.listening import Listener
from sandyard.server.services import Services
from sandyard.store import retention, sandboxes
from sandyard.store.opening import check_url
from sandyard.streams import SocketStream, Stream, pump
from sandyard.version import __version__

_log = logging.getLogger(__name__)

_TICK = 0.5
_SHARED_GRACE = 5


class _Server(uvicorn.Server):
    """Leaves signals to us, and wakes twice a second where uvicorn would ten times."""

    def __init__(self, services: Services, listener: Listener | None, on_ready: Callable[[], None]) -> None:
        self._grace = _SHARED_GRACE if listener else _TICK
        self.app = App(services)
        config = uvicorn.Config(
            self.app,
            http=listening.HomeProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=int(self._grace) + 1,
        )
        super().__init__(config)
        self._services = services
        self._listener = listener
        self._on_ready = on_ready
        self._for_console: Listener | None = None
        self._identity = services.home.server_lock.stat().st_ino

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._services.stopping.set)
        yield

    def has_home(self) -> bool:
        try:
            return self._services.home.server_lock.stat().st_ino == self._identity
        except OSError:
            return False

    async def _is_idle(self) -> bool:
        services = self._services

        def quiet() -> bool:
            waited = time.monotonic() - services.last_busy
            return not services.requests_in_flight and waited > services.config.last_good.server.idle_exit

        if not (services.private and quiet()) or services.is_watched:
            return False
        with suppress(SandyardError):  # with no store, nobody knows
            if not (await services.database.run(sandboxes.count_live) or services.catalog.is_busy):
                return quiet()
        services.last_busy = time.monotonic()
        return False

    def _protocol(self) -> listening.Protocol:
        """Every call on it needs a key."""
        protocol = listening.Protocol(self.config, self.server_state, {})
        protocol.on_port = self._serve_port
        return protocol

    def _serve_port(self, outside: Stream) -> None:
        self.app.e2b.tasks.spawn(self.app.e2b.ports.serve(outside)).add_done_callback(lambda _: outside.close())

    async def serve_sandbox(self, inside: Stream) -> None:
        ours, theirs = socket.socketpair()
        with closing(SocketStream(ours)) as api:
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, theirs)
            await pump(inside, api)

    async def listen_for_console(self) -> str:
        if not self._for_console:
            self._for_console = listening.on_address("127.0.0.1:0", None, None)
            protocol = partial(listening.ConsoleProtocol, self.config, self.server_state, {})
            self.servers.append(await asyncio.get_running_loop().create_server(protocol, sock=self._for_console.socket))
            _log.info("the console is at %s", self._for_console.url)
        return self._for_console.url

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would give TLS to every socket or to none."""
        await super().startup(sockets)
        if listener := self._listener:
            patience = listening.HEAD_PATIENCE if listener.tls else None
            server = await asyncio.get_running_loop().create_server(
                self._protocol,
                sock=listener.socket,
                backlog=listening.BACKLOG,
                ssl=listener.tls,
                ssl_handshake_timeout=patience,
            )
            self.servers.append(server)
            _log.info("it listens on %s, where every call needs a key", listener.url)
            if not (listener.tls or ipaddress.ip_address(listener.socket.getsockname()[0]).is_loopback):
                _log.warning("keys cross the network in the clear; give --tls-cert, or put a TLS proxy in front")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Short requests finish. The rest are cut, so that their clients try the next server."""

        def cut() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        self._services.stopping.set()
        asyncio.get_running_loop().call_later(self._grace, cut)
        await self.app.close()
        await super().shutdown(sockets)
        await self.app.close()

    async def main_loop(self) -> None:
        self._on_ready()
        while self.has_home() and not await self._is_idle():
            self._services.pools.follow(self._services.config.recent().pools)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._services.stopping.wait(), _TICK)
                return


def _complain(what: str, error: Exception) -> None:
    if isinstance(error, SandyardError) and error.subtype == "database":
        _log.warning("%s: %s", what, error)
    else:
        _log.error(what, exc_info=error)


async def _keep_tidying(services: Services) -> None:
    """Apart from the reconciler, which a slow store must not hold up."""
    await services.reconciler.caught_up()
    while True:
        try:
            await services.catalog.tidy()
        except Exception as error:
            _complain("a pass over the catalog failed", error)
        await asyncio.sleep(INTERVAL)


async def _keep_reconciling(services: Services) -> None:
    while True:
        try:
            await services.reconciler.reconcile()
            await services.pools.tidy()
            await services.reconciler.sweep(services.config.fleet().backends)
            await services.reconciler.collect_bills()
            await services.vault.tidy()
            while await services.database.run(
                retention.purge, time.time() - services.config.recent().server.keep_records
            ):
                pass
        except Exception as error:
            _complain("a pass of the reconciler failed", error)
        await asyncio.sleep(INTERVAL)


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Python 3.11 reports a connection's handler that was cancelled, as aiodocker's are at a stop."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


async def _run(
    home: Home, listener: Listener | None, database: str | None, *, private: bool, on_ready: Callable[[], None]
) -> None:
    asyncio.get_running_loop().set_exception_handler(_report)
    services, tasks = Services(home, private=private, listener=listener, database=database), Tasks()
    server = _Server(services, listener, on_ready)
    services.networks.api, services.listen_for_console = server.serve_sandbox, server.listen_for_console
    if not private:  # a private one's log is a file that nobody rotates while it runs
        services.database.observers.append(logs.log_event)
    try:
        await services.load()
        # A private server starts with a bad config too, so that sandboxes can still be listed and deleted.
        with suppress(*([SandyardError] if private else [])):
            services.config.current()
        tasks.spawn(_keep_reconciling(services))
        tasks.spawn(_keep_tidying(services))
        gc.freeze()
        gc.set_threshold(10_000)  # the default would collect several times in each call
        gc.enable()
        _log.info("sandyard %s serves %s as process %d", __version__, home.socket, os.getpid())
        await server.serve([listening.on_home(home)])
    finally:
        await tasks.close()
        if has_home := server.has_home():
            home.socket.unlink(missing_ok=True)
        # With its home gone, nobody could ever reach or delete these sandboxes again.
        await services.close(end_sandboxes=not has_home)
        if closing := asyncio.all_tasks() - {asyncio.current_task()}:  # connections that libraries are winding up
            await asyncio.wait(closing, timeout=_TICK)
    _log.info("stopped")


def prepare(
    home: Home,
    address: str | None,
    certificate: str | None,
    key: str | None,
    advertised: str | None,
    database: str | None,
) -> Listener | None:
    """All that a mistake can make fail, so that it is found before a private server is made to give way."""
    if address is None and (certificate or key or advertised):
        raise invalid("--tls-cert, --tls-key and --advertise need --listen", "tls")
    if database is not None:
        check_url(database)
    ConfigFile(home.config, home.path / "config.toml").current()
    return None if address is None else listening.on_address(address, certificate, key, advertised)


def serve(
    home: Home,
    listener: Listener | None = None,
    database: str | None = None,
    *,
    private: bool,
    on_ready: Callable[[], None],
) -> None:
    """A private server exits after some idle minutes. Sandboxes outlive either kind."""
    logs.set_up()
    os.umask(0o077)
    home.create()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    lock = filelock.FileLock(home.server_lock, mode=0o600)
    try:
        lock.acquire(timeout=10 if private else 0)  # one that is on its way out may still hold it
    except filelock.Timeout:
        message = f"a server is already running for {home.path}; stop it with `sandyard server stop`"
        raise SandyardError(ErrorCode.CONFLICT, "server_running", message) from None
    try:
        uvloop.run(_run(home, listener, database, private=private, on_ready=on_ready))
    finally:
        lock.release()
