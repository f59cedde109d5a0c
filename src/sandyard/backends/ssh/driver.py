"""Implements the driver contract for `ssh`."""

import asyncio
import errno
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sandyard.backends.contract import BackendError, Gateway, Installation, refused
from sandyard.backends.linux.host import Host, assurances_of, capabilities_of, instance_of
from sandyard.backends.linux.launched import TIMEOUT, LaunchedDriver, LaunchedGateway, LaunchedImages, translate_errors
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.ssh import probe
from sandyard.backends.ssh.layers import Layers
from sandyard.backends.ssh.link import LinkLostError
from sandyard.backends.ssh.login import UnreachableError
from sandyard.backends.ssh.options import SshOptions
from sandyard.backends.ssh.sandboxes import Sandboxes
from sandyard.backends.ssh.session import Session, Sessions
from sandyard.binaries import host_arch
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest

_T = TypeVar("_T")
_PROBE_TIMEOUT = 300


class SshDriver(LaunchedDriver):
    Options = SshOptions
    host_bound = False
    late_create = 90  # a multiplexer that hears nothing for a minute takes no more orders
    gateway: Gateway

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, SshOptions)
        super().__init__()
        self._options, self.default_limits = options, options.defaults
        self._min_free_disk = installation.min_free_disk
        self._sessions = Sessions(options, installation.mark)
        self._cleaned_up = False
        self.layers = Layers(installation.blobs)
        self.images = _Images(self)
        self.gateway = LaunchedGateway(self)

    async def call(
        self, summary: str, work: Callable[[Sandboxes], Awaitable[_T]], timeout: float | None = TIMEOUT
    ) -> _T:
        async def attempt(session: Session) -> _T:
            async with translate_errors(summary, timeout):
                return await work(Sandboxes(session))

        try:
            return await self._sessions.call(attempt)
        except UnreachableError as error:
            raise refused(str(error)) from None

    async def _probe(self, session: Session) -> None:
        try:
            async with translate_errors("it could not be probed", _PROBE_TIMEOUT):
                session.host, session.checks = await probe.examine(session)
                if session.host and not self._cleaned_up:  # later, a sandbox may be about to start from the one before
                    with suppress(LaunchError):
                        await probe.remove_old_templates(session, session.host)
                    self._cleaned_up = True
        except BackendError as error:
            session.host, session.checks = None, [Check(name="namespaces", ok=False, detail=str(error))]
        finally:
            session.probing = None

    async def _probed(self, session: Session, *, refresh: bool = False) -> tuple[Host | None, list[Check]]:
        """Probe unless that has worked. A failed machine is tried again, since its owner may have just mended it."""
        session.link.check()
        if refresh or not session.host:
            session.probing = session.probing or session.tasks.spawn(self._probe(session), expected=LinkLostError)
            await asyncio.shield(session.probing)
        return session.host, session.checks

    async def working_host(self, session: Session) -> Host:
        host, checks = await self._probed(session)
        if not host:
            raise refused(checks[-1].detail)
        return host

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        if refresh:
            self._sessions.forget_failure()
        try:
            host, checks = await self._sessions.call(partial(self._probed, refresh=refresh))
        except UnreachableError as error:
            host, checks = None, [error.check]
        except BackendError as error:
            host, checks = None, [Check(name="connection", ok=False, detail=str(error))]
        latest = self._sessions.latest
        probed = capabilities_of(latest.site.arch if latest else host_arch(), host, checks, disk_in_memory=True)
        self.stopping.available = not (host and host.setup.in_memory)
        self.gateway.available = Network.OPEN in probed.networks
        return probed.model_copy(update={"host_limits": host and self._options.on_host(host.cpus, host.memory)})

    async def _boot(
        self, sandboxes: Sandboxes, sandbox_id: str, request: SandboxRequest, image: Image | None, *, resuming: bool
    ) -> Instance:
        host = await self.working_host(session := sandboxes.session)
        root = await self.layers.root_of(session, host.setup, image) if image else host.base
        spec = host.spec(sandbox_id, request, host.limits_for(request, self._options), self._min_free_disk())
        spec = replace(spec, image=image, root=root, resuming=resuming)
        await sandboxes.start(host, spec)
        deadline = time.time() + request.ttl  # by our clock, whatever the machine's says
        return instance_of(spec, deadline, session.identity)

    async def _start(self, boot: Callable[[Sandboxes], Awaitable[Instance]]) -> Instance:
        mended = False

        async def work(sandboxes: Sandboxes) -> Instance:
            nonlocal mended
            try:
                return await boot(sandboxes)
            except LaunchError as error:
                if mended or error.errno != errno.ENOENT or not error.step.startswith(("tree ", "new-folder ")):
                    raise
                mended = True  # a new session puts back what another server, or a person, has removed
                sandboxes.session.link.close(f"Sandyard's files there have changed ({error})")
                raise LinkLostError(sandboxes.session.link.loss) from None

        return await self.call("it did not start", work, timeout=None)

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        assert not isinstance(image, str)
        return await self._start(lambda sandboxes: self._boot(sandboxes, sandbox_id, request, image, resuming=False))

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        async def boot(sandboxes: Sandboxes) -> Instance:
            if instance.host != sandboxes.session.identity:
                raise refused("its files are on another machine than the one that its backend leads to now")
            before, host = await sandboxes.state_file(sandbox_id), await self.working_host(sandboxes.session)
            if not before:
                raise refused("its files are gone")
            host.check_resumable(before, instance)
            return await self._boot(sandboxes, sandbox_id, request, before.image, resuming=True)

        return await self._start(boot)

    async def owned(self) -> list[str]:
        """List the sandboxes, with any trial sandbox that was left, so that the sweep removes it."""
        if (latest := self._sessions.latest) and latest.probing:
            await asyncio.wait([latest.probing])
        return await self.call("its sandboxes could not be listed", Sandboxes.names)

    async def host(self) -> str | None:
        try:
            return (await self._sessions.current()).identity
        except UnreachableError as error:
            raise refused(str(error)) from None

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return assurances_of(instance, "the remote account")

    async def close(self) -> None:
        await self._sessions.close()


class _Images(LaunchedImages[SshDriver]):
    async def prepare_image(self, image: Image) -> None:
        async def work(sandboxes: Sandboxes) -> None:
            host = await self._owner.working_host(sandboxes.session)
            await self._owner.layers.root_of(sandboxes.session, host.setup, image)

        await self._owner.call("its image could not be unpacked", work, timeout=None)

    async def keep_only_images(self, images: list[Image]) -> None:
        await self._owner.call("old layers could not be removed", partial(self._owner.layers.keep_only, images=images))
