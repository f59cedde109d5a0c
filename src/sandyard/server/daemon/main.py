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
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import filelock
import uvicorn
import uvloop

from sandyard.addresses import BACKLOG
from sandyard.home import Home
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.server.api.app import App
from sandyard.server.api.scope import HEAD_TIMEOUT
from sandyard.server.control.config import ConfigFile
from sandyard.server.daemon import logs, protocols
from sandyard.server.daemon.memory import Trimmer
from sandyard.server.daemon.server import Server
from sandyard.server.listeners import Listener, on_address, on_home
from sandyard.server.services import Services
from sandyard.server.store import sandboxes
from sandyard.server.store.opening import check_url
from sandyard.version import __version__

_log = logging.getLogger(__name__)

_TICK = 0.5
_SHARED_GRACE = 5


class _HttpServer(uvicorn.Server):
    """Leaves signals to us, and wakes twice a second where uvicorn would ten times."""

    def __init__(self, services: Services, on_ready: Callable[[], None]) -> None:
        self._grace = _SHARED_GRACE if services.listener else _TICK
        self.app = App(services)
        config = uvicorn.Config(
            self.app,
            http=protocols.HomeProtocol,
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
        self._on_ready = on_ready
        self._identity = services.home.server_lock.stat().st_ino

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._services.activity.stopping.set)
        yield

    def has_home(self) -> bool:
        try:
            return self._services.home.server_lock.stat().st_ino == self._identity
        except OSError:
            return False

    async def _is_idle(self) -> bool:
        services = self._services
        activity = services.activity

        def is_quiet() -> bool:
            waited = time.monotonic() - activity.last_busy
            return not activity.calls_in_flight and waited > services.config.last_good.server.idle_exit

        if not (services.private and is_quiet()) or services.sessions.in_use:
            return False
        with suppress(SandyardError):  # with no store, nobody knows
            has_sandboxes = await services.database.run(sandboxes.count_live)
            if not (has_sandboxes or services.mounts.settling or services.templates.preparing):
                return is_quiet()
        activity.last_busy = time.monotonic()
        return False

    def _protocol(self) -> protocols.ApiProtocol:
        return protocols.ApiProtocol(self.config, self.server_state, lambda outside: self.app.e2b.serve_port(outside))  # noqa: PLW0108 - it is loaded late

    async def serve_later_sockets(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            new = await self._services.sockets.queue.get()
            if isinstance(new, Listener):
                protocol = partial(protocols.ConsoleProtocol, self.config, self.server_state, {})
                self.servers.append(await loop.create_server(protocol, sock=new.socket))
                _log.info("the console is at %s", new.url)
            else:
                with suppress(OSError):
                    await loop.connect_accepted_socket(self._protocol, new)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Add the TCP listener ourselves, since uvicorn would give TLS to every socket or to none."""
        await super().startup(sockets)
        if listener := self._services.listener:
            timeout = HEAD_TIMEOUT if listener.tls else None
            server = await asyncio.get_running_loop().create_server(
                self._protocol,
                sock=listener.socket,
                backlog=BACKLOG,
                ssl=listener.tls,
                ssl_handshake_timeout=timeout,
            )
            self.servers.append(server)
            _log.info("it listens on %s, where every call needs a key", listener.url)
            if not (listener.tls or ipaddress.ip_address(listener.socket.getsockname()[0]).is_loopback):
                _log.warning("keys cross the network in the clear; give --tls-cert, or put a TLS proxy in front")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let short requests finish, and cut the rest, so that their clients try the next server."""

        def cut() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        self._services.activity.stopping.set()
        asyncio.get_running_loop().call_later(self._grace, cut)
        await self.app.close()
        await super().shutdown(sockets)
        await self.app.close()

    async def main_loop(self) -> None:
        self._on_ready()
        trimmer = Trimmer()
        activity = self._services.activity
        while self.has_home() and not await self._is_idle():
            self._services.pools.follow(self._services.config.recent().pools)
            trimmer.trim(time.monotonic() if activity.calls_in_flight else activity.last_busy)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._services.activity.stopping.wait(), _TICK)
                return


def _report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Report an error, unless it is a cancelled handler. Python 3.11 reports those, such as aiodocker's at a stop."""
    if not isinstance(context.get("exception"), asyncio.CancelledError):
        loop.default_exception_handler(context)


async def _run(
    home: Home, listener: Listener | None, database: str | None, *, private: bool, on_ready: Callable[[], None]
) -> None:
    asyncio.get_running_loop().set_exception_handler(_report)
    services = Services(home, private=private, listener=listener, database_url=database)
    parts = Server(services)
    server = _HttpServer(services, on_ready)
    if not private:  # a private one's log is a file that nobody rotates while it runs
        services.database.subscribe(logs.log_event)
    try:
        await parts.load()
        # A private server starts with a bad config too, so that sandboxes can still be listed and deleted.
        with suppress(SandyardError) if private else nullcontext():
            services.config.current()
        parts.start_housekeeping()
        services.tasks.spawn(server.serve_later_sockets())
        gc.freeze()
        gc.set_threshold(10_000)  # the default would collect several times in each call
        gc.enable()
        _log.info("sandyard %s serves %s as process %d", __version__, home.socket, os.getpid())
        await server.serve([on_home(home)])
    finally:
        if has_home := server.has_home():
            home.socket.unlink(missing_ok=True)
        # With its home gone, nobody could ever reach or delete these sandboxes again.
        await parts.close(end_sandboxes=not has_home)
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
    """Check the flags and the config, and listen, so that a mistake shows before a private server is stopped."""
    if address is None and (certificate or key or advertised):
        raise invalid("--tls-cert, --tls-key and --advertise need --listen", "tls")
    if database is not None:
        check_url(database)
    ConfigFile(home.config, home.path / "config.toml").current()
    return None if address is None else on_address(address, certificate, key, advertised)


def serve(
    home: Home,
    listener: Listener | None = None,
    database: str | None = None,
    *,
    private: bool,
    on_ready: Callable[[], None],
) -> None:
    """Run a server until it stops. A private server exits after some idle minutes. Sandboxes outlive either kind."""
    logs.set_up()
    os.umask(0o077)
    home.create()
    _, maximum = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (maximum, maximum))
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
