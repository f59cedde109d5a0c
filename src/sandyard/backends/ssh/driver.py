"""The `ssh` driver."""

import asyncio
import errno
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended, Installation
from sandyard.backends.limits import granted
from sandyard.backends.local.driver import assurances_of, instance_of, requested, why_not_resumable
from sandyard.backends.local.facts import Facts
from sandyard.backends.local.launched import translated
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.probe import Host, capabilities_of
from sandyard.backends.ssh import probe
from sandyard.backends.ssh.layers import Layers
from sandyard.backends.ssh.link import LinkLostError
from sandyard.backends.ssh.login import UnreachableError
from sandyard.backends.ssh.options import SshOptions
from sandyard.backends.ssh.sandboxes import Sandboxes
from sandyard.backends.ssh.session import Session, Sessions
from sandyard.binaries import host_arch
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.model.sandbox import FailureCategory

_T = TypeVar("_T")
_PROBE_PATIENCE = 300


@dataclass
class _Known:
    """Of one session: the next may find the machine restarted, and has other cgroups."""

    session: Session | None
    facts: Facts | None = None
    host: Host | None = None
    checks: list[Check] = field(default_factory=list)
    probing: asyncio.Task[None] | None = None


def _failure(message: str) -> BackendError:
    return BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none")


class SshDriver(Driver):
    Options = SshOptions
    host_bound = False
    late_create = 90  # a switchboard that hears nothing for a minute takes no more orders

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, SshOptions)
        self.default_limits = options.defaults
        self._tasks, self._locks = Tasks(), KeyedLock()
        self._sessions = Sessions(options, installation.mark, self._tasks)
        self._layers = Layers(installation.blobs)
        self._known = _Known(None)
        self._tidied = False

    def _known_of(self, session: Session) -> _Known:
        session.link.check()
        if self._known.session is not session:
            self._known = _Known(session)
        return self._known

    async def _facts(self, session: Session) -> Facts:
        known = self._known_of(session)
        known.facts = known.facts or await probe.read_facts(session)
        return known.facts

    async def _probe(self, session: Session, known: _Known) -> None:
        try:
            async with translated("it could not be probed", _PROBE_PATIENCE):
                known.facts = await probe.read_facts(session)
                known.host, known.checks = await probe.examine(session, known.facts)
                if known.host and not self._tidied:  # later on, a sandbox may be about to start from the one before
                    with suppress(LaunchError):
                        await probe.remove_old_templates(session, known.host)
                    self._tidied = True
        except BackendError as error:
            known.host, known.checks = None, [Check(name="namespaces", ok=False, detail=str(error))]
        finally:
            known.probing = None

    async def _probed(self, session: Session, *, refresh: bool = False) -> _Known:
        """A machine that did not work is tried again, since its owner may have just applied the remedy."""
        known = self._known_of(session)
        if refresh or not known.host:
            known.probing = known.probing or self._tasks.spawn(self._probe(session, known), expected=LinkLostError)
            await asyncio.shield(known.probing)
        return known

    async def _host(self, session: Session) -> Host:
        if not (known := await self._probed(session)).host:
            raise _failure(known.checks[-1].detail)
        return known.host

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        if refresh:
            self._sessions.forget_failure()
        host = None
        try:
            known = await self._sessions.call(lambda session: self._probed(session, refresh=refresh))
            host, checks = known.host, known.checks
        except UnreachableError as error:
            checks = [error.check]
        except BackendError as error:
            checks = [Check(name="connection", ok=False, detail=str(error))]
        last = self._known.session
        can = capabilities_of(last.site.arch if last else host_arch(), host, checks)
        return can.model_copy(update={"disk_in_memory": True})

    async def _call(self, doing: str, work: Callable[[Session], Awaitable[_T]], patience: float | None = 120) -> _T:
        async def attempt(session: Session) -> _T:
            async with translated(doing, patience):
                return await work(session)

        try:
            return await self._sessions.call(attempt)
        except UnreachableError as error:
            raise _failure(str(error)) from None

    async def _change(self, sandbox_id: str, work: Callable[[], Awaitable[_T]]) -> _T:
        """An order that has been sent cannot be called back, so the next one waits for its answer even if its own
        caller has left."""

        async def in_turn() -> _T:
            async with self._locks(sandbox_id):
                return await work()

        return await asyncio.shield(self._tasks.spawn(in_turn(), expected=Exception))

    async def _boot(
        self, session: Session, sandbox_id: str, request: SandboxRequest, image: Image | None, *, again: bool
    ) -> Instance:
        host, sandboxes = await self._host(session), Sandboxes(session)
        root = await self._layers.root_of(session, host.setup, image) if image else host.base
        limits = granted(request, self.default_limits, host.most)
        blueprint = requested(probe.blueprint_of(session, host, sandbox_id, limits), root, request, self.default_limits)
        footprint, keep = host.footprint(blueprint, image, request.retain), request.on_expiry == "stop"
        await self._change(sandbox_id, lambda: sandboxes.start(blueprint, footprint, keep=keep, again=again))
        deadline = time.time() + request.ttl  # by our clock, whatever the machine's says
        return instance_of(blueprint, image, deadline, session.identity)

    async def _start(self, boot: Callable[[Session], Awaitable[Instance]]) -> Instance:
        mended = False

        async def work(session: Session) -> Instance:
            nonlocal mended
            try:
                return await boot(session)
            except LaunchError as error:
                if mended or error.errno != errno.ENOENT or not error.step.startswith(("tree ", "new-folder ")):
                    raise
                mended = True  # a new session puts back what another server, or a person, has removed
                session.link.close(f"Sandyard's files there have changed ({error})")
                raise LinkLostError(session.link.loss) from None

        return await self._call("it did not start", work, patience=None)

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        assert not isinstance(image, str)
        return await self._start(lambda session: self._boot(session, sandbox_id, request, image, again=False))

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        async def boot(session: Session) -> Instance:
            if instance.host != session.identity:
                raise _failure("its files are on another machine than the one that its backend leads to now")
            before, setup = await Sandboxes(session).footprint(sandbox_id), (await self._host(session)).setup
            if not before:
                raise _failure("its files are gone")
            if message := why_not_resumable(before, setup, instance):
                raise _failure(message)
            return await self._boot(session, sandbox_id, request, before.image, again=True)

        return await self._start(boot)

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        return await self._call("it could not be looked up", lambda session: Sandboxes(session).find(sandbox_id))

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        return await self._call("it could not be reached", lambda session: Sandboxes(session).connect(sandbox_id))

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        doing = "it could not be extended"
        if not await self._call(doing, lambda session: Sandboxes(session).extend(sandbox_id, deadline)):
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, "it has already ended")

    async def divert(self, sandbox_id: str) -> None:
        await self._call("its network could not be set up", lambda session: Sandboxes(session).divert(sandbox_id))

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        async def work(session: Session) -> None:
            with closing(await Sandboxes(session).connect(sandbox_id)) as plane:
                try:
                    await plane.set_paused(paused)
                except PlaneLostError:
                    session.link.check()
                    raise

        await self._call("it could not be reached", work)

    async def stop(self, sandbox_id: str) -> bool:
        async def work(session: Session) -> bool:
            facts = await self._facts(session)
            return await self._change(sandbox_id, lambda: Sandboxes(session).stop(sandbox_id, facts))

        return await self._call("it could not be stopped", work, patience=600)  # the whole disk is synced

    async def delete(self, sandbox_id: str) -> bool:
        async def work(session: Session) -> bool:
            facts = await self._facts(session)
            return await self._change(sandbox_id, lambda: Sandboxes(session).remove(sandbox_id, facts))

        return await self._call("it could not be removed", work)

    async def owned(self) -> list[str]:
        """With any trial sandbox that was left, for the sweep."""
        if self._known.probing:
            await asyncio.wait([self._known.probing])
        return await self._call("its sandboxes could not be listed", lambda session: Sandboxes(session).names())

    async def host(self) -> str | None:
        try:
            return (await self._sessions.current()).identity
        except UnreachableError as error:
            raise _failure(str(error)) from None

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return assurances_of(instance, "the remote account")

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        return False

    async def prepare_image(self, image: Image) -> None:
        async def work(session: Session) -> None:
            await self._layers.root_of(session, (await self._host(session)).setup, image)

        await self._call("its image could not be unpacked", work, patience=None)

    async def keep_only_images(self, images: list[Image]) -> None:
        async def work(session: Session) -> None:
            await self._layers.keep_only(session, await self._facts(session), images)

        await self._call("old layers could not be removed", work)

    async def close(self) -> None:
        self._sessions.close()  # first, since a probe's thread may be waiting for an answer
        await self._tasks.close()
        self._sessions.close()
