"""Holds what `e2b` and `bohrium` share. Metadata names a sandbox's owner, and its timeout is its deadline."""

import asyncio
import math
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar

from pydantic import AfterValidator

from sandyard.backends.contained import ID_LABEL
from sandyard.backends.contract import Alive, BackendError, Ended, Installation, Pausing, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.e2b.api import CLOCK_SKEW, Remote, read
from sandyard.backends.e2b.attaching import ProviderAttaching
from sandyard.backends.e2b.control import DELETE_TIMEOUT, ControlPlane, check_lives_until
from sandyard.backends.envd import guests
from sandyard.backends.envd.client import Envd
from sandyard.backends.envd.transport import CALL_TIMEOUT
from sandyard.backends.hosted.calls import CallError, Url, as_backend_error, only_reading, polls
from sandyard.backends.hosted.driver import HostedDriver
from sandyard.binaries import binary
from sandyard.concurrency import Tasks
from sandyard.model.base import Input
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory
from sandyard.model.units import Duration
from sandyard.model.validation import Arch, Label

_MAX_REMEMBERED = 10_000

GUEST_RISKS = [
    "the guest is an ordinary process there, so its root can forge results and outlast timeouts, though not its ttl",
    "the provider sees every command and file, and whoever has the account's key can enter it",
]


def _check_isolation(isolation: Isolation) -> Isolation:
    if not isolation.satisfies(Isolation.CONTAINER):
        raise ValueError("use one of container, user-kernel and vm")
    return isolation


StatedIsolation = Annotated[Isolation, AfterValidator(_check_isolation)]


class ProviderOptions(Input):
    api_key_env: KeyVariable
    url: Url
    sandbox_url: Url | None = None  # for a service that has one address for all of its sandboxes
    template: Label  # what `base` stands for
    templates: list[Label] = []
    arch: Arch = "x86_64"
    max_lifetime: Duration | None = None
    list_delay: Duration = 60.0  # how long the list is watched for a create that got no answer and cannot be repeated


@dataclass
class Known:
    """Holds what this server remembers of a sandbox. Any other server finds it out again."""

    id: str
    envd: Envd | None = None
    plane: guests.Plane | None = None
    joined: bool = True  # whether envd may still hold an earlier connection to its guest
    ended: Ended | None = None  # set once its guest is found to be gone, though the provider still runs it


@dataclass(frozen=True)
class Boot:
    """A sandbox that runs at the provider, and has no guest yet."""

    remote: Remote
    envd: Envd
    began: float  # the plan's limit on its life counts from here


def check_network(request: SandboxRequest, remote: Remote) -> None:
    """Check that the network is as requested, since a service drops the fields that it does not know."""
    if request.network != Network.OPEN and not remote.has_no_network:
        raise failed("the provider does not confirm that it has no network", FailureCategory.POLICY_DENIED)


class ProviderDriver(HostedDriver, Pausing):
    forgets_ended = True
    networks: ClassVar[list[Network]]
    tested_against: ClassVar[str]
    plane_class: ClassVar[type[guests.Plane]] = guests.Plane

    def __init__(self, installation: Installation, options: ProviderOptions, control: ControlPlane) -> None:
        super().__init__(installation, options.url, options.api_key_env)
        self._common = options
        self._control = control
        self._api = control.api
        self._guest = binary("guest", options.arch)
        self._known: dict[str, Known] = {}
        self._tasks = Tasks()
        self.pausing = self
        self.attaching = ProviderAttaching(control, self.capabilities, self._guest, options.arch, self._tasks)

    @abstractmethod
    async def _list(self, sandbox_id: str | None) -> list[Remote]:
        """List at least the sandboxes with this ID or, with None, all of this installation's."""

    async def _capabilities(self, isolation: Isolation, *, refresh: bool) -> Capabilities:
        options, checks = self._common, await self._checks(refresh=refresh)
        if not self._guest.exists():
            detail = f"this installation has no guest for Linux on {options.arch}; run the server on such a machine"
            checks = [*checks, Check(name="guest", ok=False, detail=detail)]
        return Capabilities(
            isolation=isolation,
            arch=options.arch,
            templates=["base", *options.templates],
            networks=self.networks,
            ports=True,
            users=True,
            terminals=True,
            placement="hosted",
            max_lifetime=options.max_lifetime,
            cost_class="L4",
            maturity="preview",
            tested_against=self.tested_against,
            checks=checks,
        )

    def _remember(self, sandbox_id: str, provider_id: str) -> Known:
        if sandbox_id not in self._known or self._known[sandbox_id].id != provider_id:
            self._known[sandbox_id] = Known(provider_id)
        if len(self._known) > _MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        return self._known[sandbox_id]

    async def _labelled(self, sandbox_id: str | None) -> list[Remote]:
        """List the sandboxes with our labels. A service may ignore a filter, and its list may lag behind a create."""
        wanted = self._labels(sandbox_id).items()
        found = [each for each in await self._list(sandbox_id) if wanted <= (each.metadata or {}).items()]
        if (
            not found
            and (known := self._known.get(sandbox_id or ""))
            and (remote := await self._control.describe(known.id))
        ):
            return [remote]
        return found

    async def _watch_for(self, sandbox_id: str) -> Remote | None:
        async for _ in polls(self._common.list_delay):
            with suppress(CallError):
                for found in await self._labelled(sandbox_id):
                    if found.state == "running":
                        return found
        return None

    async def _make_once(self, sandbox_id: str, create: Callable[[], Awaitable[object]]) -> Remote:
        """Create a sandbox at a provider that cannot deduplicate that. Look for the sandbox of an earlier try first,
        and for this one's if its answer is lost."""
        with only_reading():
            earlier = await self._labelled(sandbox_id)
        if earlier:
            if found := await self._watch_for(sandbox_id):
                return found
            raise failed(f"the provider has it from an earlier create, and it is still {earlier[0].state}")
        try:
            return read(Remote, await create())
        except CallError as error:
            if error.in_doubt and (found := await self._watch_for(sandbox_id)):
                return found
            raise

    async def _live_until(self, known: Known, deadline: float) -> None:
        remote = await self._control.set_timeout(known.id, deadline)
        check_lives_until(remote, deadline, "set this backend's max_lifetime to your plan's")

    def _until_ready(self, request: SandboxRequest) -> int:
        """Return a boot's first timeout, since its ttl counts only from when it is ready."""
        return math.ceil(min(request.ttl + request.startup_timeout, self._common.max_lifetime or math.inf))

    async def _make_and_open(
        self, sandbox_id: str, request: SandboxRequest, make: Callable[[int], Awaitable[Remote]]
    ) -> Boot:
        """Call `make`, which is given the timeout in seconds and creates at most one sandbox."""
        began, until_ready = time.time(), self._until_ready(request)
        with as_backend_error(made=False):
            try:
                made = await make(until_ready)
            except CallError as error:
                if error.status != 404 or error.in_doubt:
                    raise
                raise BackendError(FailureCategory.IMAGE_FAILURE, str(error), {"status": 404}, effect="none") from None
        self._remember(sandbox_id, made.id)
        with as_backend_error():
            check_network(request, remote := await self._control.require(made.id))
            envd = await self._control.open_envd(made if made.envd_access_token else remote, began + until_ready)
        return Boot(remote, envd, min(began, remote.started or began))  # an earlier try may have made it

    async def _start_guest(self, sandbox_id: str, request: SandboxRequest, template: str, boot: Boot) -> Instance:
        """Start the guest, and then the ttl."""
        remote, envd = boot.remote, boot.envd
        options, known = self._common, self._remember(sandbox_id, remote.id)
        ends_by = boot.began + (options.max_lifetime or math.inf)
        with as_backend_error():
            env = await guests.install(envd, self._guest, options.arch)
            await self._live_until(known, expires_at := min(time.time() + request.ttl, ends_by))
        known.envd, known.joined, known.ended = envd, False, None
        return Instance(
            handle={"version": 1, "sandbox": remote.id, "template": template, "started": remote.started},
            expires_at=expires_at,
            ends_by=ends_by if options.max_lifetime else None,
            limits=remote.limits,
            env=envd.without_secrets(env),
            user="root",
            workdir=guests.WORKDIR,
        )

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        with as_backend_error():
            found = await self._labelled(sandbox_id)
            return await self._state_of(sandbox_id, found) if found else None

    async def _state_of(self, sandbox_id: str, found: list[Remote]) -> Alive | Ended | None:
        if (known := self._known.get(sandbox_id)) and known.ended:
            return known.ended
        if not (found := [each for each in found if each.state != "destroying"]):
            return None
        if any(each.state != "paused" or each.ends > time.time() for each in found):
            return Alive()
        message = "it was paused at the provider, and its time there is over"
        return Ended(None, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message))

    async def _restart_of(self, instance: Instance) -> Ended | None:
        """Return the end of this boot if somebody has booted the sandbox again since. Its files are then whole."""
        remote, started = await self._control.require(str(instance.handle["sandbox"])), instance.handle.get("started")
        if not (started and remote.started) or remote.started == started:
            return None
        failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message="it was restarted at the provider")
        return Ended(remote.started, failure, interrupted=True)

    async def connect(self, sandbox_id: str, instance: Instance) -> guests.Plane:
        known = self._remember(sandbox_id, str(instance.handle["sandbox"]))
        envd, known.envd = known.envd, None  # until it has worked, for its token may be void or its sandbox paused
        with as_backend_error():
            if not envd:
                remote = await self._control.require(known.id)
                envd = await self._control.open_envd(remote, instance.expires_at)
            if known.joined:
                await guests.close_other_connections(envd)
            known.joined = True
            delete = partial(self.delete, sandbox_id)
            try:
                known.plane = await guests.join(envd, self._tasks, delete, kind=self.plane_class)
            except guests.NoGuestError as error:
                known.ended = await self._restart_of(instance) or Ended(None, error.failure)
                raise
        known.envd = envd
        return known.plane

    def _plane(self, sandbox_id: str, instance: Instance) -> AbstractAsyncContextManager[guests.Plane]:
        held = self._remember(sandbox_id, str(instance.handle["sandbox"])).plane
        return guests.using(held, lambda: self.connect(sandbox_id, instance))

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        """Have the guest pause. The provider's own pause would lift the deadline, and put the output out of reach."""
        async with self._plane(sandbox_id, instance) as plane:
            await asyncio.wait_for(plane.set_paused(paused), CALL_TIMEOUT)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        known = self._remember(sandbox_id, str(instance.handle["sandbox"]))
        with as_backend_error():
            remote = await self._control.require(known.id)
            if deadline > remote.ends - CLOCK_SKEW:
                await self._live_until(known, max(deadline, remote.ends))

    async def delete(self, sandbox_id: str) -> bool:
        until = time.monotonic() + DELETE_TIMEOUT
        pause = 0.02
        killed = set[str]()
        with as_backend_error():
            while left := {each.id for each in await self._labelled(sandbox_id)}:
                if time.monotonic() > until:
                    raise failed("the provider has accepted its deletion, and still lists it")
                if left <= killed:
                    await asyncio.sleep(pause := min(pause * 2, 2))
                for provider_id in left - killed:
                    await self._control.kill(provider_id)
                killed |= left
        self._known.pop(sandbox_id, None)
        return bool(killed)

    async def owned(self) -> list[str]:
        with as_backend_error():
            found = await self._labelled(None)
        return sorted({name for each in found if (name := (each.metadata or {}).get(ID_LABEL))})

    async def close(self) -> None:
        await self._tasks.close()
