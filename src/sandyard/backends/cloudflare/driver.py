"""Runs sandboxes as Durable Objects. Each is named by its installation and its ID, so any call can be repeated."""

import time

from pydantic import BaseModel

from sandyard.backends.cloudflare.attaching import AttachedObjects
from sandyard.backends.cloudflare.bridge import Bridge, Nothing
from sandyard.backends.cloudflare.isolate import Isolate, Life
from sandyard.backends.contract import Alive, DataPlane, Ended, Installation, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.hosted.calls import Url, as_backend_error
from sandyard.backends.hosted.driver import HostedDriver
from sandyard.backends.hosted.plane import HostedPlane
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Limits

_TESTED_AGAINST = "its Worker on workerd 1.20261211.1 from npm, with @cloudflare/computer 0.8.0 and no account"


class CloudflareOptions(Input):
    url: Url
    api_key_env: KeyVariable = "CLOUDFLARE_BRIDGE_KEY"


class _Created(BaseModel):
    boot: str
    workdir: str


class _Deleted(BaseModel):
    existed: bool


class _Listed(BaseModel):
    ids: list[str]


class CloudflareDriver(HostedDriver):
    Options = CloudflareOptions

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, CloudflareOptions)
        super().__init__(installation, options.url, options.api_key_env)
        self._bridge = Bridge(options.url, options.api_key_env, installation.mark)
        self.attaching = AttachedObjects(self, self._bridge, self._start)

    async def _reach(self) -> Check:
        await self._bridge.call(_Listed, "list", limit=1)
        return Check(name="provider", ok=True, detail=f"the Worker at {self._url} accepts the key")

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return Capabilities(
            isolation=Isolation.JS_ISOLATE,
            arch="none",
            networks=[Network.NONE],
            interactive=False,
            watches=False,
            placement="hosted",
            cost_class="L3",
            maturity="preview",
            tested_against=_TESTED_AGAINST,
            checks=await self._checks(refresh=refresh),
        )

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        return await self._start(sandbox_id, request, None)

    async def _start(self, sandbox_id: str, request: SandboxRequest, attached: dict[str, str] | None) -> Instance:
        call = "attach" if attached else "create"  # an older Worker's `create` would ignore the object
        with as_backend_error(made=False):
            made = await self._bridge.call(_Created, f"{sandbox_id}/{call}", seconds=request.ttl, object=attached)
        instance = Instance(
            handle={"version": 1, "boot": made.boot},
            expires_at=time.time() + request.ttl,
            limits=Limits(),
            env={},
            user="root",
            workdir=made.workdir,
            other_users=False,
        )
        await self.extend(sandbox_id, instance, instance.expires_at)  # the answer took time to come
        return instance

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        with as_backend_error():
            left = (await self._bridge.call(Life, f"{sandbox_id}/find")).left
        if left is None:
            return None
        return Alive() if left > 0 else Ended(time.time() + left, None)

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        return HostedPlane(Isolate(self._bridge, sandbox_id), str(instance.handle["boot"]))

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        with as_backend_error():
            await self._bridge.call(Nothing, f"{sandbox_id}/extend", seconds=max(deadline - time.time(), 0.001))

    async def delete(self, sandbox_id: str) -> bool:
        with as_backend_error():
            existed = (await self._bridge.call(_Deleted, f"{sandbox_id}/delete")).existed
        if await self.find(sandbox_id):
            raise failed("the Worker still has it")
        return existed

    async def owned(self) -> list[str]:
        found = [""]
        with as_backend_error():
            while (page := (await self._bridge.call(_Listed, "list", after=found[-1])).ids) and page[-1] > found[-1]:
                found += page
        return found[1:]

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return Assurances(
            boundary="a shell written in JavaScript, in a V8 isolate of its own with no network and no Linux programs",
            reaping="its Durable Object's alarm ends its commands and erases its files",
            risks=["whoever has the Worker's key can reach every sandbox behind it", "its shell is experimental"],
        )

    async def close(self) -> None:
        await self._bridge.close()
