"""Makes the one connection to a machine, and makes it again when it is lost."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import asyncssh

from sandyard.backends.contract import BackendError
from sandyard.backends.linux.host import Host
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.spec import Facts
from sandyard.backends.linux.steps import Step
from sandyard.backends.ssh import launcher, programs
from sandyard.backends.ssh.launcher import Item
from sandyard.backends.ssh.link import Link, LinkLostError
from sandyard.backends.ssh.login import UnreachableError, log_in
from sandyard.backends.ssh.options import SshOptions
from sandyard.backends.ssh.programs import InstallLocation
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.model.capabilities import Check
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import MIB, format_duration
from sandyard.retrying import Backoff

_T = TypeVar("_T")
_log = logging.getLogger(__name__)

_MACHINE_IDS = "/etc/machine-id", "/var/lib/dbus/machine-id"
_AFTER_LOSS = Backoff(first=0, longest=0, tries=5)
_AFTER_DENIED_LOGIN = Backoff(first=1, longest=480)
_TIMEOUT_IF_DOWN = 2  # so that it does not hold up every request that another backend could take
_MAX_FAILURE_TTL = 15


@dataclass(frozen=True)
class MachineInfo:
    uid: int
    gid: int
    cpus: int
    memory: int
    free_disk: int
    ahead: float  # seconds by which its clock is ahead of ours

    @classmethod
    def of(cls, described: Item) -> "MachineInfo":
        uid, gid, cpus, memory, free_disk, now = map(int, described.data.split())
        return cls(uid, gid, cpus, memory, free_disk, now / 1000 - time.time())


@dataclass(eq=False)
class Session:
    link: Link
    site: InstallLocation
    folder: Path  # holds this installation's files
    user: str
    identity: str
    machine_info: MachineInfo
    tasks: Tasks  # this and `locks` outlive the session
    locks: KeyedLock

    # What this session has probed. The next may find the machine restarted, and has other cgroups.
    facts: Facts | None = None
    host: Host | None = None
    checks: list[Check] = field(default_factory=list)
    probing: asyncio.Task[None] | None = None

    async def in_turn(self, sandbox_id: str, work: Callable[[], Awaitable[_T]]) -> _T:
        """Run `work` after the sandbox's last change, even if its caller has left: an order cannot be recalled."""

        async def locked() -> _T:
            async with self.locks(sandbox_id):
                return await work()

        return await asyncio.shield(self.tasks.spawn(locked(), expected=Exception))


class Sessions:
    def __init__(self, options: SshOptions, installation_id: str) -> None:
        self._options = options
        self._installation_id = installation_id
        self._tasks = Tasks()
        self._locks = KeyedLock()
        self._token = secrets.token_hex(16)  # identifies our remote processes, among whose arguments it is
        self.latest: Session | None = None
        self._attempt: asyncio.Task[Session] | None = None
        self._failure: tuple[float, UnreachableError] | None = None
        self._denials = 0

    async def _greet(self, connection: asyncssh.SSHClientConnection, link: Link, site: InstallLocation) -> Session:
        """Start the multiplexer, and ask it about the machine."""
        line = programs.shell_line('exec "$@"', site.program("launcher"), "--switchboard", self._token)
        await connection.create_session(lambda: link, line, window=4 * MIB, **programs.SESSION)
        await link.answered.wait()
        if link.exit_status and not link.pid:
            detail = f"the launcher does not run there ({link.loss}); set `folder` to one that allows programs"
            raise UnreachableError("folder", detail)
        steps: list[Step] = [("describe", site.folder), *(("?show", path, 100) for path in _MACHINE_IDS)]
        # Orders may still be on their way to the last one, and must not overtake those that follow.
        if self.latest and self.latest.link.pid:
            steps.insert(0, ("dismiss", self.latest.link.pid, self._token))
        items = await launcher.ask(link, *steps)
        key = connection.get_server_host_key()
        known = [items[path].data.strip() for path in _MACHINE_IDS if path in items]
        machine = next(filter(None, known), key.public_data if key else b"")
        identity = hashlib.sha256(b"sandyard" + machine + bytes(site.folder)).hexdigest()[:16]
        user, info = connection.get_extra_info("username"), MachineInfo.of(items[str(site.folder)])
        return Session(link, site, site.folder / self._installation_id, user, identity, info, self._tasks, self._locks)

    async def _open(self) -> Session:
        options, timeout = self._options, self._options.connect_timeout
        opened: list[asyncssh.SSHClientConnection] = []

        def hang_up() -> None:
            for connection in reversed(opened):
                connection.abort()

        link = Link(options.keepalive, hang_up)
        try:
            async with asyncio.timeout(timeout):
                connection = await log_in(options, opened)
            site = await programs.install(connection, options.folder, timeout)
            async with asyncio.timeout(timeout):
                return await self._greet(connection, link, site)
        except BaseException as error:
            link.close()
            if isinstance(error, TimeoutError):
                detail = f"{options.host} did not answer within its connect_timeout of {format_duration(timeout)}"
                raise UnreachableError("connection", detail) from None
            if isinstance(error, asyncssh.Error | OSError | LinkLostError | LaunchError):
                raise UnreachableError("connection", f"the connection to {options.host} failed: {error}") from None
            raise

    async def _try(self) -> Session:
        """Connect. A failure is cached, since it was slow to find, or since failed logins get an address banned."""
        began = time.monotonic()
        try:
            self.latest = await self._open()
        except UnreachableError as error:
            rest = min(time.monotonic() - began, _MAX_FAILURE_TTL)
            if error.check.name == "login":
                self._denials += 1
                rest = _AFTER_DENIED_LOGIN.pause(self._denials)
            self._failure = time.monotonic() + rest, error
            raise
        finally:
            self._attempt = None
        self._denials, self._failure = 0, None
        return self.latest

    def forget_failure(self) -> None:
        self._failure = None

    async def current(self) -> Session:
        """Return the live session, or connect. All callers share one attempt, which goes on if they leave."""
        if self.latest and not self.latest.link.loss:
            return self.latest
        if not self._attempt:
            if self._failure and time.monotonic() < self._failure[0]:
                raise self._failure[1].with_traceback(None)
            self._attempt = self._tasks.spawn(self._try(), expected=UnreachableError)
        attempt, failure = self._attempt, self._failure
        if failure and not (await asyncio.wait([attempt], timeout=_TIMEOUT_IF_DOWN))[0]:
            raise failure[1].with_traceback(None)
        return await asyncio.shield(attempt)

    async def call(self, work: Callable[[Session], Awaitable[_T]]) -> _T:
        """Run `work`, and again after a lost connection. Raise `UnreachableError` if it was never begun."""
        machine: str | None = None  # set once `work` has begun

        async def attempt() -> _T:
            nonlocal machine
            session = await (self._reconnect() if machine else self.current())
            if machine not in (None, session.identity):
                raise self._outcome_unknown("that name leads to another machine now")
            machine = session.identity
            try:
                return await work(session)
            except LinkLostError as loss:
                _log.info("the connection to %s was lost: %s", self._options.host, loss)
                raise

        try:
            return await _AFTER_LOSS.retrying(LinkLostError)(attempt)
        except LinkLostError as loss:
            raise self._outcome_unknown(loss) from None

    async def _reconnect(self) -> Session:
        backoff = Backoff(first=0.1, longest=2, within=self._options.connect_timeout + 2)  # with room for a last pause
        retrying = backoff.retrying(UnreachableError, only_if=lambda error: error.check.name == "connection")
        try:
            return await retrying(self.current)
        except UnreachableError as error:
            raise self._outcome_unknown(error) from None

    def _outcome_unknown(self, why: object) -> BackendError:
        message = f"the connection to {self._options.host} was lost, so the outcome is not known: {why}"
        return BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="unknown")

    async def close(self) -> None:
        self._hang_up()  # first, since a probe's thread may be waiting for an answer
        await self._tasks.close()
        self._hang_up()

    def _hang_up(self) -> None:
        if self.latest:
            self.latest.link.close()
