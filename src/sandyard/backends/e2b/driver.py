"""The `e2b` driver runs sandboxes at E2B, or at a service that speaks its protocol."""

import asyncio
import hashlib
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import ClassVar
from urllib.parse import quote, urlencode

from e2b.api import AsyncApiClient
from e2b.api.client.models import NewSandboxV2, SandboxNetworkConfig
from e2b.api.client.types import UNSET
from pydantic import Field

from sandyard.backends.contract import Alive, Ended, Installation, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.e2b import sizes, stopping
from sandyard.backends.e2b.api import Api, Remote, post, read
from sandyard.backends.e2b.base import (
    GUEST_RISKS,
    Boot,
    ProviderDriver,
    ProviderOptions,
    StatedIsolation,
    check_network,
)
from sandyard.backends.e2b.service import E2bService
from sandyard.backends.e2b.sizes import Size, SizeOption, WholeCpus, WholeMemory
from sandyard.backends.e2b.snapshots import E2bSnapshots, Handle
from sandyard.backends.envd import guests
from sandyard.backends.envd.transport import CALL_TIMEOUT
from sandyard.backends.hosted.calls import Url, as_backend_error, only_reading, with_retries
from sandyard.model.base import Input, Model
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits
from sandyard.model.units import MIB, Duration
from sandyard.model.validation import Label

_E2B = "https://api.e2b.app"
_PAGE, _MAX_PAGES = 100, 1000


class E2bOptions(ProviderOptions):
    api_key_env: KeyVariable = "E2B_API_KEY"
    url: Url = _E2B
    template: Label = "base"
    max_lifetime: Duration | None = 3600.0  # the Hobby plan's
    isolation: StatedIsolation | None = None
    cpus: WholeCpus | None = None
    memory: WholeMemory | None = None
    sizes: list[SizeOption] = Field(default=[], max_length=32)
    stop: bool = True


class _Page(Model):
    sandboxes: list[Remote]


def _check_as_requested(request: SandboxRequest, remote: Remote) -> None:
    if request.on_expiry == "stop" and not remote.pauses_at_timeout:
        message = "the provider does not confirm that it keeps its files at its timeout"
        raise failed(message, FailureCategory.POLICY_DENIED)
    cpus, memory = request.cpus, request.memory
    if cpus not in (None, remote.cpu_count) or memory not in (None, (remote.memory_mb or 0) * MIB):
        has = f"{remote.cpu_count} CPUs and {remote.memory_mb} MiB"
        raise failed(f"the provider gave it {has}, and not the size that was asked for; check this backend's sizes")


class E2bDriver(ProviderDriver):
    """E2B creates and connects under `/v2`. A self-hosted E2B may have only the older routes, with no prefix, whose
    create takes neither an idempotency key nor a size."""

    Options = E2bOptions
    repeats_create = False  # until the service is known to have the routes that deduplicate it
    networks: ClassVar[list[Network]] = [Network.NONE, Network.OPEN]
    tested_against = "Sandyard's own E2B API on loopback, with containers for sandboxes, through the e2b SDK 2.68"

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, E2bOptions)
        self._service = E2bService(Api(options.url, options.api_key_env, {}), options.sandbox_url)
        super().__init__(installation, options, self._service)
        self._options = options
        self._template_sizes: dict[str, Size] = {}  # as the provider last gave them
        self.default_limits = Limits(cpus=options.cpus, memory=options.memory)
        self._stopping = stopping.E2bStopping(self._service, self._tasks, self._look, self._boot_again)
        self.stopping = self._stopping if options.stop else None
        self.provider_images = self._snapshots = E2bSnapshots(self._api, self._standing_still)

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        """Probe the service. Only E2B's own is known to use virtual machines."""
        usual = Isolation.VM if self._options.url == _E2B else Isolation.CONTAINER
        can = await self._capabilities(self._options.isolation or usual, refresh=refresh)
        checks = can.checks
        unknown = [
            each.template for each in self._options.sizes if not (each.cpus or each.template in self._template_sizes)
        ]
        if unknown and not can.problem:
            detail = f"the provider does not say what size {', '.join(unknown)} has; give cpus and memory in `sizes`"
            checks = [*checks, Check(name="sizes", ok=False, required=False, detail=detail)]
        named = [self._template_sizes[name] for name in self._options.templates if name in self._template_sizes]
        offered = [each.offered_as("base") for each in self._base_sizes()]
        offered += [each.offered_as(each.template) for each in named]
        largest = sizes.largest([*self._base_sizes(), *named])
        return can.model_copy(update={"max_limits": largest, "sizes": offered, "checks": checks})

    async def _reach(self) -> Check:
        await self._page(self._labels(), None, 1)
        options, detail = self._options, f"{self._options.url} accepts the key"
        routes = await self._service.routes(refresh=True)
        self.repeats_create = routes.is_current
        self._stopping.available, self._snapshots.available = routes.pauses_files_alone, routes.has_snapshots
        await self._learn_sizes()
        if routes.is_current:
            return Check(name="provider", ok=True, detail=detail)
        detail += ", and has E2B's older routes"
        if not routes.pauses_files_alone:
            detail += ", with no pause that keeps only files, and so no stop or snapshots"
        if options.cpus or options.memory:
            detail += ", where a sandbox gets its template's size; a create fails unless that is `cpus` and `memory`"
            return Check(name="provider", ok=False, required=False, detail=detail)
        return Check(name="provider", ok=True, detail=detail)

    async def _sizes_of(self, templates: Sequence[str]) -> dict[str, Size]:
        with only_reading():
            return await sizes.look_up(self._api, templates, is_current=(await self._service.routes()).is_current)

    async def _learn_sizes(self) -> None:
        options = self._options
        unstated = [each.template for each in options.sizes if not each.cpus]
        self._template_sizes = await self._sizes_of([options.template, *options.templates, *unstated])
        if own := self._template_sizes.get(options.template):
            self.default_limits = Limits(cpus=options.cpus or own.cpus, memory=options.memory or own.memory)

    def _base_sizes(self) -> list[Size]:
        options, found = self._options, []
        if own := self._template_sizes.get(options.template):
            found.append(own)
        elif options.cpus and options.memory:
            found.append(Size(options.template, options.cpus, options.memory))
        for each in options.sizes:
            if each.cpus and each.memory:
                found.append(Size(each.template, each.cpus, each.memory))
            elif each.template in self._template_sizes:
                found.append(self._template_sizes[each.template])
        return found

    async def _sizes_for(self, template: str, saved: Handle | None, *, is_named: bool) -> list[Size]:
        """Return the sizes to choose from. A template may be rebuilt, so they are read anew."""
        if saved:
            size = (await self._sizes_of([template])).get(template) or saved.size
        else:
            await self._learn_sizes()
            if not is_named:
                return self._base_sizes()
            size = self._template_sizes.get(template)
        return [size] if size else []

    async def _choose(self, request: SandboxRequest, saved: Handle | None) -> tuple[str, float | None, int | None]:
        """Return the template, CPUs and memory to ask for."""
        options = self._options
        named = request.template if request.template in options.templates else None
        template = saved.snapshot if saved else named or options.template
        default = Limits(cpus=(saved or options).cpus, memory=(saved or options).memory)
        size = None
        if request.cpus or request.memory:
            size = sizes.choose(await self._sizes_for(template, saved, is_named=bool(named)), request, default)
        elif not (saved or named):
            size = sizes.exactly(self._base_sizes(), default)
        return (size.template, size.cpus, size.memory) if size else (template, default.cpus, default.memory)

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        await self.capabilities()  # a create that follows a crash may come before any request has asked
        copy = image.at_provider if isinstance(image, Image) else None
        with as_backend_error(made=False):
            template, cpus, memory = await self._choose(request, Handle.model_validate(copy.handle) if copy else None)
        request = request.model_copy(update={"cpus": cpus, "memory": memory})
        boot = await self._make_and_open(sandbox_id, request, partial(self._make, sandbox_id, request, template))
        _check_as_requested(request, boot.remote)
        if copy:
            with as_backend_error():
                boot = await self._without_old_guest(boot, request, must_be_cold=True)
        return await self._start_guest(sandbox_id, request, template, boot)

    async def _boot(self, provider_id: str, request: SandboxRequest) -> Boot:
        began = time.time()
        envd = await self._service.boot(provider_id, self._until_ready(request))
        check_network(request, remote := await self._service.require(provider_id))
        return Boot(remote, envd, began)

    async def _without_old_guest(self, boot: Boot, request: SandboxRequest, *, must_be_cold: bool) -> Boot:
        """Remove an earlier boot's guest. If that still answers, memory has come back with the files, so reboot."""
        if await guests.is_running(boot.envd):
            await self._service.pause(boot.remote.id)
            boot = await self._boot(boot.remote.id, request)
            if must_be_cold and await guests.is_running(boot.envd):
                raise failed("the provider keeps its source's processes even through a reboot")
        await guests.remove(boot.envd, self._tasks)
        return boot

    async def _boot_again(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        known = self._remember(sandbox_id, str(instance.handle["sandbox"]))  # for the stop that follows a failure
        with as_backend_error():
            boot = await self._without_old_guest(await self._boot(known.id, request), request, must_be_cold=False)
        booted = await self._start_guest(sandbox_id, request, str(instance.handle["template"]), boot)
        return booted.model_copy(update={"image_digest": instance.image_digest})

    async def _look(self, sandbox_id: str) -> Remote | None:
        if known := self._known.get(sandbox_id):
            return await self._service.describe(known.id)
        found = await self._labelled(sandbox_id)
        return await self._service.describe(found[0].id) if found else None

    async def _state_of(self, sandbox_id: str, found: list[Remote]) -> Alive | Ended | None:
        if any(each.state != "paused" for each in found):
            return await super()._state_of(sandbox_id, found)
        if not (remote := await self._service.describe(found[0].id)):
            return None
        return stopping.state_of_paused(remote) if remote.state == "paused" else Alive()

    @asynccontextmanager
    async def _standing_still(self, sandbox_id: str, instance: Instance) -> AsyncIterator[None]:
        """Hold its commands still, so that they do not run on in a copy either, if memory is saved with the files."""
        async with self._plane(sandbox_id, instance) as plane, AsyncExitStack() as hold:
            async with asyncio.timeout(CALL_TIMEOUT):
                await hold.enter_async_context(plane.held_still())
                envd = await self._service.open_envd(await self._service.require(str(instance.handle["sandbox"])))
                synced, _, _ = await envd.run_with_retries(["/bin/sync", "-f", "/"])
                if not synced:
                    raise failed("its files could not be written to its disk")
            yield

    async def _page(self, labels: dict[str, str], token: str | None, size: int) -> tuple[list[Remote], str | None]:
        wanted = urlencode({quote(name): quote(value) for name, value in labels.items()})
        query = {"metadata": wanted, "limit": str(size)} | ({"nextToken": token} if token else {})

        async def send(client: AsyncApiClient) -> tuple[list[Remote], str | None]:
            answer = await client.get_async_httpx_client().get("/v2/sandboxes", params=query)
            return read(_Page, {"sandboxes": answer.json()}).sandboxes, answer.headers.get("x-next-token")

        return await self._api.call(send)

    async def _list(self, sandbox_id: str | None) -> list[Remote]:
        found, token = list[Remote](), None
        for _ in range(_MAX_PAGES):
            page, token = await self._page(self._labels(sandbox_id), token, _PAGE)
            found += page
            if not token:
                return found
        raise failed(f"the provider's list does not end within {_MAX_PAGES:,} pages")

    async def _make(self, sandbox_id: str, request: SandboxRequest, template: str, seconds: int) -> Remote:
        routes = await self._service.routes()
        asked = NewSandboxV2(
            template_id=template,
            timeout=seconds,
            auto_pause=False,
            metadata=self._labels(sandbox_id) | {stopping.RETAIN_LABEL: str(math.ceil(request.retain))},
            allow_internet_access=request.network == Network.OPEN,
            network=SandboxNetworkConfig(allow_public_traffic=False),
            cpu_count=int(request.cpus) if request.cpus else UNSET,
            memory_mb=request.memory // MIB if request.memory else UNSET,
        )
        if self.stopping and routes.pauses_files_alone:
            asked.auto_pause, asked.auto_pause_memory = True, False
        if asked.auto_pause and routes.is_current:
            is_kept = request.on_expiry == "stop"
            asked.paused_retention_seconds = stopping.LONGEST_RETENTION if is_kept else stopping.SHORTEST_RETENTION
        body = asked.to_dict()
        if routes.is_current:
            key = hashlib.sha256(f"{self._installation_id} {sandbox_id}".encode()).hexdigest()
            return read(Remote, await self._api.call(post("/v2/sandboxes", body, {"Idempotency-Key": key})))
        send = post("/sandboxes", body | {"secure": True})  # or else anyone could run commands in it
        return await self._make_once(sandbox_id, lambda: with_retries(lambda: self._api.once(send), repeatable=False))

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        url = self._options.url
        elsewhere = f"a sandbox at {url}, whose isolation is taken to be {isolation}, and was not checked"
        reaping = "the provider kills it at its timeout"
        if self.stopping and self.stopping.available:
            reaping = "the provider ends its processes at its timeout, and keeps its files for a server to delete"
        return Assurances(
            boundary="a virtual machine at E2B, by E2B's own account" if url == _E2B else elsewhere,
            reaping=reaping,
            risks=[*GUEST_RISKS, "its network is the provider's to enforce, and passes no gateway of Sandyard's"],
        )
