"""Keeps a service in step with the rest of its stack, and puts its copies and secrets into it."""

import asyncio
import base64
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from typing import cast
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from sandyard.backends.contract import Driver
from sandyard.backends.registry import Drivers, required
from sandyard.guest.client import GuestPlane
from sandyard.model.container import Member
from sandyard.model.errors import SandyardError
from sandyard.model.mounts import is_within
from sandyard.model.plane import Context
from sandyard.model.sandbox import Cleanup, FailureCategory, State
from sandyard.model.secrets import FOLDER as SECRETS_FOLDER
from sandyard.model.stack import Copy
from sandyard.model.tree import Entry, TreeEncoder
from sandyard.model.validation import raw
from sandyard.server.control.leases import Lease
from sandyard.server.control.vault import Vault
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.base import CreateSpec, Hook, SetupError, not_ready
from sandyard.server.node.readiness import last_output
from sandyard.server.store import processes, stacks
from sandyard.server.store.database import Database
from sandyard.server.store.events import EventAdded
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import SandboxRecord

_ROOT = Context("0", "/")
_REMOVAL_TIME = 10  # seconds that a backend gets for each service, beyond that service's own grace period


class LiveStack:
    """What the runners of one stack's services share on this server."""

    def __init__(self) -> None:
        self.copies: dict[str, Sequence[Copy]] = {}  # by service, until it takes them; only a new stack has any
        self.has_image: set[str] = set()
        self.is_made: set[str] = set()
        self.connections: dict[str, SandboxConnection] = {}  # by service
        self.is_removed: set[str] = set()  # the IDs of sandboxes
        self.changed = asyncio.Event()

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class LiveStacks:
    """Finds the `LiveStack` of a stack. One lasts for as long as a runner's hook refers to it."""

    def __init__(self, database: Database) -> None:
        self._by_id: WeakValueDictionary[str, LiveStack] = WeakValueDictionary()
        self.watched: WeakValueDictionary[str, LiveStack] = WeakValueDictionary()  # by the ID of a service's sandbox
        database.subscribe(self._on_announcement)

    def of(self, stack_id: str) -> LiveStack:
        return self._by_id.setdefault(stack_id, LiveStack())

    def _on_announcement(self, announcement: object) -> None:
        if isinstance(announcement, EventAdded) and (stack := self.watched.get(announcement.row["sandbox_id"] or "")):
            stack.notify()


def _is_booting(record: SandboxRecord) -> bool:
    return record.state.starting or (record.state == State.STOPPED and record.desired_state is not None)


async def _why_waiting(
    stack: LiveStack, member: Member, name: str, other: SandboxRecord, main: ProcessRecord | None
) -> str | None:
    """Say why a service must still wait for the dependency `name`. Raise if that can never be met."""
    wanted = member.container.depends_on[name]
    if _is_booting(other):
        has_started = wanted.condition == "service_started" and other.up_since
        return None if has_started else f"it was waiting for the service {name}"
    if other.state == State.STOPPED and other.failure:
        raise not_ready(f"the service {name}, which it depends on, did not start")
    startup = other.instance and other.instance.startup
    if wanted.condition == "service_healthy" and wanted.required and not (startup and startup.health_command()):
        raise not_ready(f"it waits for the service {name} to be healthy, and that has no healthcheck; give it one")
    if wanted.condition != "service_completed_successfully" or not main or not other.state.up:
        return None
    if main.running or (not main.info().ok and other.member and other.member.container.restart != "no"):
        return f"it was waiting for the service {name} to complete"
    if wanted.required and not main.info().ok:
        said = await last_output(stack.connections[name], main) if name in stack.connections else ""
        ending = f"{main.info().ending}, and wrote:\n{said}" if said else main.info().ending
        raise not_ready(f"the service {name}, which it depends on, {ending}")
    return None


def _dependencies(db: Connection, member: Member) -> dict[str, tuple[SandboxRecord, ProcessRecord | None]]:
    found = {}
    for record in stacks.members(db, member.stack_id):
        if record.member and record.member.service in member.container.depends_on:
            main_id = record.instance and record.instance.main_process_id
            found[record.member.service] = record, processes.get(db, main_id) if main_id else None
    return found


def _has_dependent_going_down(db: Connection, member: Member) -> bool:
    records = stacks.members(db, member.stack_id)
    dependents = (each for each in records if each.member and member.service in each.member.container.depends_on)
    return any(each.is_stopping or each.cleanup == Cleanup.PENDING for each in dependents)


async def _put(connection: SandboxConnection, path: str, tree: bytes, owner: str | None) -> None:
    async def pieces() -> AsyncIterator[bytes]:
        yield tree

    try:
        await connection.plane.put(_ROOT, path, pieces())
    except SandyardError as error:
        if error.subtype != "user_unavailable":
            raise
        await connection.plane.put(Context(connection.instance.user, "/"), path, pieces())  # it has only that user
        return
    plane = cast(GuestPlane, connection.plane)
    if not owner:
        await plane.give(path, connection.instance.user)
    elif owner != "0:0":
        await plane.set_access(path, (await plane.stat(_ROOT, path)).mode, *map(int, owner.split(":")))


async def _put_secret(connection: SandboxConnection, number: int, path: str, tree: bytes, owner: str | None) -> None:
    """Put a secret into memory, so that no snapshot gets it. A path outside the secrets' folder gets a link to it."""
    if is_within(path, SECRETS_FOLDER):
        await _put(connection, path, tree, owner)
        return
    await _put(connection, in_memory := f"{SECRETS_FOLDER}/.{number}", tree, owner)
    (folder, name), encoder = posixpath.split(path), TreeEncoder()
    entries = Entry("directory"), Entry("symlink", 1, raw(name), target=raw(in_memory))
    await _put(connection, folder, b"".join(map(encoder.entry, entries)) + encoder.end(), "0:0")


class StackHook(Hook):
    """All of a new stack's sandboxes are made before any main process starts, as Compose makes its containers.

    So a volume has its first files before a service can write to it, and the services' deadlines fall together.
    """

    def __init__(self, database: Database, drivers: Drivers, vault: Vault, live: LiveStacks) -> None:
        self._database, self._drivers, self._vault, self._live = database, drivers, vault, live
        self._stack: LiveStack | None = None
        self._is_released = False
        self._holdup: str | None = None

    def _stack_of(self, member: Member) -> LiveStack:
        self._stack = self._stack or self._live.of(member.stack_id)
        return self._stack

    def begin(self, member: Member, copies: Mapping[str, Sequence[Copy]]) -> None:
        """Take up a service of a stack that this server has just recorded."""
        self._stack_of(member).copies[member.service] = copies[member.service]

    def holdup(self) -> str | None:
        holdup, self._holdup = self._holdup, None
        return holdup

    def on_release(self) -> None:
        self._is_released = True
        if self._stack:
            self._stack.notify()

    async def _wait_for_all(self, member: Member, arrived: set[str]) -> None:
        stack = self._stack_of(member)
        arrived.add(member.service)
        stack.notify()
        while len(arrived) < member.service_count:
            if self._is_released:
                raise not_ready("it was ended first")
            self._holdup = "it was waiting for the other services to be made"
            await stack.changed.wait()
        self._holdup = None

    async def before_create(self, spec: CreateSpec) -> None:
        if not (member := spec.record.member):
            return
        stack = self._stack_of(member)
        if member.service not in stack.copies or member.service in stack.has_image:
            # To start it anew could run a main process twice, on volumes that the first run has half filled.
            raise SetupError("its server stopped while its stack was starting; create the stack again")
        with spec.search.clock.pulling():
            await self._wait_for_all(member, stack.has_image)

    async def before_ready(self, connection: SandboxConnection, driver: Driver) -> None:
        if not (member := connection.record.member):
            return
        path = ""
        try:
            for copy in self._stack_of(member).copies.pop(member.service, ()):
                await _put(connection, path := copy.path, base64.b64decode(copy.tree_base64), copy.owner)
            for number, secret in enumerate(member.secrets):
                if not (tree := self._vault.unseal(base64.b64decode(secret.sealed_base64), [member.stack_id])):
                    raise SetupError(f"its secret at {secret.path} was stored under another secrets key")
                await _put_secret(connection, number, path := secret.path, tree, secret.owner)
        except SandyardError as error:
            message = f"{path} could not be put in: {error.message}"
            raise SetupError(message, category=FailureCategory.START_FAILURE) from None

    async def after_connect(self, connection: SandboxConnection, lease: Lease, ttl: float) -> None:
        if not (member := connection.record.member):
            return
        stack = self._stack_of(member)
        stack.connections[member.service] = connection
        if connection.record.state.starting:
            await self._wait_for_all(member, stack.is_made)
        while member.container.depends_on:
            changed, found = stack.changed, await self._database.run(_dependencies, member)
            if self._is_released:
                raise not_ready("it was ended first")
            if unwatched := [record.id for record, _ in found.values() if record.id not in self._live.watched]:
                self._live.watched.update(dict.fromkeys(unwatched, stack))
                continue
            reasons = [await _why_waiting(stack, member, name, *each) for name, each in found.items()]
            self._holdup = next(filter(None, reasons), None)
            if not self._holdup:
                return
            with suppress(TimeoutError):  # a service with no main process begins with no event
                await asyncio.wait_for(changed.wait(), 1)

    async def before_stop(self, connection: SandboxConnection) -> None:
        """Let the services that depend on this one go down first, so that they can still use it as they do."""
        if not (member := connection.record.member):
            return
        stack, others = self._stack_of(member), await self._database.run(stacks.others, connection.record)
        self._live.watched.update(dict.fromkeys((other.id for other in others), stack))
        periods = (other.member.container.stop_grace_period + _REMOVAL_TIME for other in others if other.member)
        with suppress(TimeoutError):
            async with asyncio.timeout(sum(periods)):
                changed = stack.changed
                while await self._database.run(_has_dependent_going_down, member):
                    await changed.wait()
                    changed = stack.changed

    async def after_removal(self, record: SandboxRecord) -> None:
        """Remove the stack's networks and volumes with its last sandbox, whose cleanup is confirmed only then."""
        if not ((member := record.member) and record.placement):
            return
        (removed := self._stack_of(member).is_removed).add(record.id)
        others = await self._database.run(stacks.others, record)
        if all(each.id in removed or each.cleanup == Cleanup.CONFIRMED for each in others):
            driver = self._drivers.get(record.placement.driver, record.placement.options)
            await required(driver.stacks).remove_stack(member.stack_id)
