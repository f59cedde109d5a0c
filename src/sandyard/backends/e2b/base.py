"""What `e2b` and `bohrium` share. Metadata says whose a sandbox is, and the provider's timeout is its deadline."""

import asyncio
import math
import time
from abc import abstractmethod
from collections import OrderedDict
from dataclasses import dataclass
from typing import Annotated, ClassVar

from e2b.api import AsyncApiClient
from e2b.api.client.api.sandboxes import delete_sandboxes_sandbox_id, post_sandboxes_sandbox_id_timeout
from e2b.api.client.models import SandboxTimeoutRequest
from pydantic import AfterValidator

from sandyard.backends.contained import ID_LABEL, MARK_LABEL
from sandyard.backends.contract import Alive, BackendError, Driver, Ended, Installation, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.e2b import guests
from sandyard.backends.e2b.api import PATIENCE, Api, Remote, read
from sandyard.backends.e2b.envd import Envd, address_of
from sandyard.backends.hosted.calls import CallError, Url, as_backend_error
from sandyard.backends.hosted.probe import Probe
from sandyard.binaries import binary
from sandyard.concurrency import Tasks
from sandyard.model.base import Input
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.errors import SandyardError
from sandyard.model.image import Image
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits
from sandyard.model.units import MIB, Duration, format_duration
from sandyard.model.validation import Arch, Label

_CLOCK_SKEW = 10
_DELETE_PATIENCE = 20
_MOST_REMEMBERED = 10_000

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


@dataclass
class Known:
    """What this server remembers of a sandbox. Any other finds it out again."""

    id: str
    envd: Envd | None = None
    plane: guests.Plane | None = None
    joined: bool = True
    failure: Failure | None = None


def _seconds_until(deadline: float) -> int:
    """As a span, since the provider's clock may differ from ours. To Bohrium, 0 would mean for ever."""
    return max(math.ceil(deadline - time.time()), 1)


class ProviderDriver(Driver):
    host_bound = False
    billable = True
    forgets_ended = True
    networks: ClassVar[list[Network]]
    tested_against: ClassVar[str]

    def __init__(self, installation: Installation, options: ProviderOptions, api: Api, control_url: str) -> None:
        self._mark = installation.mark
        self._common = options
        self._api = api
        self._control_url = control_url
        self._probe = Probe(options.api_key_env, options.url, self._reach)
        self._guest = binary("guest", options.arch)
        self._known: OrderedDict[str, Known] = OrderedDict()
        self._tasks = Tasks()

    @abstractmethod
    async def _reach(self) -> Check:
        """Makes a call that costs nothing."""

    @abstractmethod
    async def _list(self, sandbox_id: str | None) -> list[Remote]:
        """At least all that have this ID; with none, all that have our mark."""

    @abstractmethod
    async def _make(self, sandbox_id: str, request: SandboxRequest, template: str, seconds: int) -> Remote:
        """Makes at most one."""

    @abstractmethod
    async def _enter(self, client: AsyncApiClient, provider_id: str, seconds: int) -> object:
        """The protocol's `connect`, which gives its token, wakes it, and sets its timeout."""

    async def _capabilities(self, isolation: Isolation, *, refresh: bool) -> Capabilities:
        options, checks = self._common, await self._probe.checks(refresh=refresh)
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
            pause=True,
            terminals=True,
            placement="hosted",
            cost_class="L4",
            maturity="preview",
            tested_against=self.tested_against,
            checks=checks,
        )

    def _labels(self, sandbox_id: str | None) -> dict[str, str]:
        return {MARK_LABEL: self._mark} | ({ID_LABEL: sandbox_id} if sandbox_id else {})

    def _remember(self, sandbox_id: str, provider_id: str) -> Known:
        if sandbox_id not in self._known or self._known[sandbox_id].id != provider_id:
            self._known[sandbox_id] = Known(provider_id)
        if len(self._known) > _MOST_REMEMBERED:
            self._known.popitem(last=False)
        return self._known[sandbox_id]

    async def _describe(self, provider_id: str) -> Remote | None:
        try:
            return read(Remote, await self._api.get(f"/sandboxes/{provider_id}"))
        except CallError as error:
            if error.status != 404:
                raise
            return None

    async def _present(self, provider_id: str) -> Remote:
        if not (remote := await self._describe(provider_id)):
            raise failed("the provider no longer has it")
        return remote

    async def _marked(self, sandbox_id: str | None) -> list[Remote]:
        """A service may ignore a filter, and its list may lag behind a create."""
        wanted = self._labels(sandbox_id).items()
        found = [each for each in await self._list(sandbox_id) if wanted <= (each.metadata or {}).items()]
        if not found and (known := self._known.get(sandbox_id or "")) and (remote := await self._describe(known.id)):
            return [remote]
        return found

    async def _way_in(self, remote: Remote, deadline: float) -> Envd:
        """`connect` is asked for no less time than is left, since a service may take that as the new timeout."""
        if not (remote.envd_access_token and remote.envd_version and remote.state == "running"):
            provider_id, ends = remote.id, max(remote.ends, deadline)
            remote = read(Remote, await self._api.call(lambda api: self._enter(api, provider_id, _seconds_until(ends))))
        return Envd(remote, self._common.sandbox_url or address_of(remote, self._control_url), self._api.key)

    async def _live_until(self, provider_id: str, deadline: float) -> Remote:
        """Reads it back, since a plan's limit cuts a timeout short with no error."""
        await self._api.call(
            lambda client: post_sandboxes_sandbox_id_timeout.asyncio_detailed(
                provider_id, client=client, body=SandboxTimeoutRequest(timeout=_seconds_until(deadline))
            )
        )
        if (remote := await self._present(provider_id)).ends < deadline - _CLOCK_SKEW:
            left = format_duration(max(int(remote.ends - time.time()), 0))
            message = f"the provider keeps it for only {left} more; set this backend's max_lifetime to your plan's"
            raise failed(message, FailureCategory.POLICY_DENIED)
        return remote

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        options, began = self._common, time.time()
        if request.ttl > (most := options.max_lifetime or math.inf):
            message = f"its ttl is over this backend's max_lifetime of {format_duration(most)}, which is the plan's"
            raise BackendError(FailureCategory.POLICY_DENIED, message, effect="none")
        template = request.template if request.template in options.templates else options.template
        until_ready = math.ceil(min(request.ttl + request.startup_timeout, most))
        with as_backend_error(made=False):
            try:
                made = await self._make(sandbox_id, request, template or options.template, until_ready)
            except CallError as error:
                if error.status != 404 or error.in_doubt:
                    raise
                raise BackendError(FailureCategory.IMAGE_FAILURE, str(error), {"status": 404}, effect="none") from None
        known = self._remember(sandbox_id, made.id)
        with as_backend_error():
            self._check_terms(request, remote := await self._present(made.id))
            known.envd = await self._way_in(made if made.envd_access_token else remote, began + until_ready)
            env, known.joined = await guests.install(known.envd, self._guest, options.arch), False
            ends_by = min(began, remote.started_at.timestamp() if remote.started_at else began) + most
            await self._live_until(made.id, expires_at := min(time.time() + request.ttl, ends_by))
            key = self._api.key
        return Instance(
            handle={"version": 1, "sandbox": made.id, "template": template},
            expires_at=expires_at,
            ends_by=ends_by if options.max_lifetime else None,
            limits=Limits(cpus=remote.cpu_count or None, memory=(remote.memory_mb or 0) * MIB or None),
            env={name: value for name, value in env.items() if key not in value},  # a provider may put it there
            user="root",
            workdir=guests.WORKDIR,
        )

    def _check_terms(self, request: SandboxRequest, remote: Remote) -> None:
        """A service drops the fields that it does not know."""
        if request.network != Network.OPEN and remote.allow_internet_access is not False:
            raise failed("the provider does not confirm that it has no network", FailureCategory.POLICY_DENIED)

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        with as_backend_error():
            if not (found := await self._marked(sandbox_id)):
                return None
        if (known := self._known.get(sandbox_id)) and known.failure:
            return Ended(None, known.failure)
        if not (found := [each for each in found if each.state != "destroying"]):
            return None
        if any(each.state != "paused" or each.ends > time.time() for each in found):
            return Alive()
        message = "it was paused at the provider, and its time there is over"
        return Ended(None, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message))

    async def connect(self, sandbox_id: str, instance: Instance) -> guests.Plane:
        known = self._remember(sandbox_id, str(instance.handle["sandbox"]))
        envd, known.envd = known.envd, None  # until it has worked, for its token may be void or its sandbox paused
        with as_backend_error():
            envd = envd or await self._way_in(await self._present(known.id), instance.expires_at)
            if known.joined:
                await guests.hang_up_others(envd)
            known.joined = True
            try:
                connection = await guests.join(envd, self._tasks)
            except guests.NoGuestError as error:
                known.failure = error.failure
                raise
        known.envd, known.plane = envd, guests.Plane(connection, lambda: self.delete(sandbox_id))
        return known.plane

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        """By the guest: the provider's own pause would lift the deadline, and put the output out of reach."""
        held = self._remember(sandbox_id, str(instance.handle["sandbox"])).plane
        try:
            plane = held if held and not held.closed else await self.connect(sandbox_id, instance)
            try:
                await asyncio.wait_for(plane.set_paused(paused), PATIENCE)
            finally:
                if plane is not held:
                    plane.close()
        except (PlaneLostError, SandyardError, TimeoutError) as error:
            raise failed(f"its guest did not answer: {error}") from None

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        with as_backend_error():
            remote = await self._present(str(instance.handle["sandbox"]))
            if deadline > remote.ends - _CLOCK_SKEW:
                await self._live_until(remote.id, max(deadline, remote.ends))

    async def _kill(self, provider_id: str) -> None:
        try:
            await self._api.call(lambda api: delete_sandboxes_sandbox_id.asyncio_detailed(provider_id, client=api))
        except CallError as error:
            if error.status != 404:  # which follows a try whose answer was lost
                raise

    async def delete(self, sandbox_id: str) -> bool:
        until, pause, killed = time.monotonic() + _DELETE_PATIENCE, 0.02, set[str]()
        with as_backend_error():
            while left := {each.id for each in await self._marked(sandbox_id)}:
                if time.monotonic() > until:
                    raise failed("the provider has accepted its deletion, and still lists it")
                if left <= killed:
                    await asyncio.sleep(pause := min(pause * 2, 2))
                for provider_id in left - killed:
                    await self._kill(provider_id)
                killed |= left
        self._known.pop(sandbox_id, None)
        return bool(killed)

    async def owned(self) -> list[str]:
        with as_backend_error():
            return sorted({name for each in await self._marked(None) if (name := (each.metadata or {}).get(ID_LABEL))})

    async def close(self) -> None:
        await self._tasks.close()
