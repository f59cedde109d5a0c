"""The `e2b` driver: E2B itself, or a service that speaks its protocol."""

import hashlib
import json
from typing import ClassVar
from urllib.parse import quote, urlencode

from e2b.api import AsyncApiClient
from e2b.api.client.api.sandboxes import get_v2_sandboxes, post_v2_sandboxes, post_v_2_sandboxes_sandbox_id_connect
from e2b.api.client.models import ConnectSandboxV2, NewSandboxV2, SandboxNetworkConfig
from e2b.api.client.types import UNSET
from pydantic import Field

from sandyard.backends.contract import Installation, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.e2b.api import Api, Remote, read
from sandyard.backends.e2b.base import GUEST_RISKS, ProviderDriver, ProviderOptions, StatedIsolation
from sandyard.backends.hosted.calls import Url
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Memory, Network, SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import MIB, Duration
from sandyard.model.validation import Label

_E2B = "https://api.e2b.app"
_PAGE, _MOST_PAGES = 100, 1000


class E2bOptions(ProviderOptions):
    api_key_env: KeyVariable = "E2B_API_KEY"
    url: Url = _E2B
    template: Label = "base"
    max_lifetime: Duration | None = 3600.0  # the Hobby plan's
    isolation: StatedIsolation | None = None
    cpus: int | None = Field(default=None, ge=1, le=4096)
    memory: Memory | None = Field(default=None, multiple_of=MIB)


class E2bDriver(ProviderDriver):
    Options = E2bOptions
    networks: ClassVar[list[Network]] = [Network.NONE, Network.OPEN]
    tested_against = "Sandyard's own E2B API on loopback, with containers for sandboxes, through the e2b SDK 2.68"

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, E2bOptions)
        super().__init__(installation, options, Api(options.url, options.api_key_env, {}), options.url)
        self._options = options
        self.default_limits = Limits(cpus=options.cpus, memory=options.memory)

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        """Only E2B's own service is known to use virtual machines."""
        usual = Isolation.VM if self._options.url == _E2B else Isolation.CONTAINER
        return await self._capabilities(self._options.isolation or usual, refresh=refresh)

    async def _reach(self) -> Check:
        await self._page(self._labels(None), None, 1)
        return Check(name="provider", ok=True, detail=f"{self._options.url} accepts the key")

    async def _page(self, labels: dict[str, str], token: str | None, size: int) -> tuple[list[Remote], str | None]:
        query = urlencode({quote(name): quote(value) for name, value in labels.items()})
        answer = await self._api.call(
            lambda client: get_v2_sandboxes.asyncio_detailed(
                client=client, metadata=query, next_token=token or UNSET, limit=size
            )
        )
        return [read(Remote, each) for each in json.loads(answer.content)], answer.headers.get("x-next-token")

    async def _list(self, sandbox_id: str | None) -> list[Remote]:
        found, token = list[Remote](), None
        for _ in range(_MOST_PAGES):
            page, token = await self._page(self._labels(sandbox_id), token, _PAGE)
            found += page
            if not token:
                return found
        raise failed(f"the provider's list does not end within {_MOST_PAGES:,} pages")

    async def _make(self, sandbox_id: str, request: SandboxRequest, template: str, seconds: int) -> Remote:
        options = self._options
        asked = NewSandboxV2(
            template_id=template,
            timeout=seconds,
            auto_pause=False,
            metadata=self._labels(sandbox_id),
            allow_internet_access=request.network == Network.OPEN,
            network=SandboxNetworkConfig(allow_public_traffic=False),
            cpu_count=options.cpus or UNSET,
            memory_mb=options.memory // MIB if options.memory else UNSET,
        )
        key = hashlib.sha256(f"{self._mark} {sandbox_id}".encode()).hexdigest()
        answer = await self._api.call(
            lambda client: post_v2_sandboxes.asyncio_detailed(client=client, body=asked, idempotency_key=key)
        )
        return read(Remote, json.loads(answer.content))

    def _check_terms(self, request: SandboxRequest, remote: Remote) -> None:
        super()._check_terms(request, remote)
        cpus, memory = self._options.cpus, self._options.memory
        if cpus not in (None, remote.cpu_count) or memory not in (None, (remote.memory_mb or 0) * MIB):
            has = f"{remote.cpu_count} CPUs and {remote.memory_mb} MiB"
            raise failed(f"the provider gave it {has}, and not this backend's `cpus` and `memory`")

    async def _enter(self, client: AsyncApiClient, provider_id: str, seconds: int) -> object:
        asked = ConnectSandboxV2(timeout=seconds)
        answer = await post_v_2_sandboxes_sandbox_id_connect.asyncio_detailed(provider_id, client=client, body=asked)
        return json.loads(answer.content)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        url = self._options.url
        elsewhere = f"a sandbox at {url}, whose isolation is taken to be {isolation}, and was not checked"
        return Assurances(
            boundary="a virtual machine at E2B, by E2B's own account" if url == _E2B else elsewhere,
            reaping="the provider kills it at its timeout",
            risks=[*GUEST_RISKS, "its network is the provider's to enforce, and passes no gateway of Sandyard's"],
        )
