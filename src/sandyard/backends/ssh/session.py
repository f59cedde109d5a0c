"""The one connection to a machine: making it, and making it again."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import asyncssh

from sandyard.backends.contract import BackendError
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.plan import Plan
from sandyard.backends.ssh import launcher, programs
from sandyard.backends.ssh.launcher import Item
from sandyard.backends.ssh.link import Link, LinkLostError
from sandyard.backends.ssh.login import UnreachableError, log_in
from sandyard.backends.ssh.options import SshOptions
from sandyard.backends.ssh.programs import Site
from sandyard.concurrency import Tasks
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import MIB, format_duration

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_MACHINE_IDS = "/etc/machine-id", "/var/lib/dbus/machine-id"
_MOST_LOSSES = 5  # of one call
_PATIENCE_IF_DOWN = 2  # so that it does not hold up every request that another backend could take
_LONGEST_REST, _LONGEST_REST_IF_DENIED = 15, 600


@dataclass(frozen=True)
class Vitals:
    uid: int
    gid: int
    cpus: int
    memory: int
    free_disk: int
    ahead: float  # its clock, of ours

    @classmethod
    def of(cls, described: Item) -> "Vitals":
        uid, gid, cpus, memory, free_disk, now = map(int, described.data.split())
        return cls(uid, gid, cpus, memory, free_disk, now / 1000 - time.time())


@dataclass(frozen=True, eq=False)
class Session:
    link: Link
    site: Site
    folder: Path  # this installation's
    user: str
    identity: str
    vitals: Vitals


class Sessions:
    def __init__(self, options: SshOptions, mark: str, tasks: Tasks) -> None:
        self._options, self._mark, self._tasks = options, mark, tasks
        self._token = secrets.token_hex(16)  # among the arguments of our switchboards
        self._current: Session | None = None
        self._attempt: asyncio.Task[Session] | None = None
        self._failure: tuple[float, UnreachableError] | None = None
        self._denials = 0

    async def _start_switchboard(self, connection: asyncssh.SSHClientConnection, link: Link, site: Site) -> None:
        line = programs.shell_line('exec "$@"', site.program("launcher"), "--switchboard", self._token)
        await connection.create_session(lambda: link, line, window=4 * MIB, **programs.SESSION)
        await link.answered.wait()
        if link.exit_status and not link.pid:
            detail = f"the launcher does not run there ({link.loss}); set `folder` to one that allows programs"
            raise UnreachableError("folder", detail, None)

    async def _greet(self, connection: asyncssh.SSHClientConnection, link: Link, site: Site) -> Session:
        plan, folder = Plan(), site.folder / self._mark
        # Orders may still be on their way to the last one, and must not overtake those that follow.
        if self._current and self._current.link.pid:
            plan.first("dismiss", self._current.link.pid, self._token)
        plan.first("describe", site.folder)
        for path in _MACHINE_IDS:
            plan.first("?show", path, 100)
        items = (await launcher.run(link, plan)).items
        key = connection.get_server_host_key()
        known = [items[path].data.strip() for path in _MACHINE_IDS if path in items]
        machine = next(filter(None, known), key.public_data if key else b"")
        identity = hashlib.sha256(b"sandyard" + machine + bytes(site.folder)).hexdigest()[:16]
        user = connection.get_extra_info("username")
        return Session(link, site, folder, user, identity, Vitals.of(items[str(site.folder)]))

    async def _open(self) -> Session:
        options, patience = self._options, self._options.connect_timeout
        opened: list[asyncssh.SSHClientConnection] = []

        def hang_up() -> None:
            for connection in reversed(opened):
                connection.abort()

        link = Link(options.keepalive, hang_up)
        try:
            async with asyncio.timeout(patience):
                connection = await log_in(options, opened)
            site = await programs.install(connection, options.folder, patience)
            async with asyncio.timeout(patience):
                await self._start_switchboard(connection, link, site)
                return await self._greet(connection, link, site)
        except BaseException as error:
            link.close()
            if isinstance(error, TimeoutError):
                detail = f"{options.host} did not answer within its connect_timeout of {format_duration(patience)}"
                raise UnreachableError("connection", detail, None) from None
            if isinstance(error, asyncssh.Error | OSError | LinkLostError | LaunchError):
                raise UnreachableError(
                    "connection", f"the connection to {options.host} failed: {error}", None
                ) from None
            raise

    async def _try(self) -> Session:
        """A failure stands for a while, since it was slow to find, or since logins that fail get an address banned."""
        began = time.monotonic()
        try:
            self._current = await self._open()
        except UnreachableError as error:
            rest = min(time.monotonic() - began, _LONGEST_REST)
            if error.check.name == "login":
                rest = min(2 ** min(self._denials, 10), _LONGEST_REST_IF_DENIED)
                self._denials += 1
            self._failure = time.monotonic() + rest, error
            raise
        finally:
            self._attempt = None
        self._denials, self._failure = 0, None
        return self._current

    def forget_failure(self) -> None:
        self._failure = None

    async def current(self) -> Session:
        """All who ask share one attempt, which goes on if they leave."""
        if self._current and not self._current.link.loss:
            return self._current
        if not self._attempt:
            if self._failure and time.monotonic() < self._failure[0]:
                raise self._failure[1].with_traceback(None)
            self._attempt = self._tasks.spawn(self._try(), expected=UnreachableError)
        attempt, failure = self._attempt, self._failure
        if failure and not (await asyncio.wait([attempt], timeout=_PATIENCE_IF_DOWN))[0]:
            raise failure[1].with_traceback(None)
        return await asyncio.shield(attempt)

    async def call(self, work: Callable[[Session], Awaitable[_T]]) -> _T:
        """`work` must be safe to repeat, which it is after a loss. Raises `UnreachableError` if it was never begun."""
        losses, until, pause, machine = 0, 0.0, 0.05, ""
        while losses < _MOST_LOSSES:
            try:
                session = await self.current()
                if session.identity != (machine := machine or session.identity):
                    why = "that name leads to another machine now"
                    break
                return await work(session)
            except LinkLostError as loss:
                _log.info("the connection to %s was lost: %s", self._options.host, loss)
                losses, until, why = losses + 1, time.monotonic() + self._options.connect_timeout, str(loss)
            except UnreachableError as error:
                if not losses:
                    raise
                why = str(error)
                if error.check.name != "connection" or time.monotonic() >= until:
                    break
                await asyncio.sleep(pause := min(2 * pause, 2))
        message = f"the connection to {self._options.host} was lost, so the outcome is not known: {why}"
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="unknown")

    def close(self) -> None:
        if self._current:
            self._current.link.close()
