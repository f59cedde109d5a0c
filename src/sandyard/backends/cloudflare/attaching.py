"""Attaches a Durable Object of the user's own class, which the bridge reaches through a binding of its own.

The sandbox is still one of the bridge's objects, with its deadline and its commands. Only its files are the other's.
"""

import re
from collections.abc import Awaitable, Callable

from sandyard.backends.cloudflare.bridge import Bridge, Nothing
from sandyard.backends.contract import Alive, Attaching, DataPlane, Driver, Ended, not_attachable, refused
from sandyard.backends.hosted.calls import CallError, as_backend_error
from sandyard.model.capabilities import Assurances
from sandyard.model.plane import Instance, Resource
from sandyard.model.request import Isolation, Network, SandboxRequest

_Start = Callable[[str, SandboxRequest, dict[str, str]], Awaitable[Instance]]

_ADDRESS = re.compile(r"(?P<binding>[\w$-]+)(?:/(?P<name>.+)|:(?P<id>[0-9a-fA-F]{64}))", re.ASCII | re.DOTALL)
_WHY_KEPT = "only its own class can erase a Durable Object"


def _address(native_id: str) -> dict[str, str]:
    if not (found := _ADDRESS.fullmatch(native_id)):
        forms = "BINDING/NAME, or BINDING:ID with its ID of 64 hex digits"
        raise not_attachable(native_id, f"give {forms}, where BINDING is in the bridge's wrangler.json")
    where = {"id": found["id"].lower()} if found["id"] else {"name": found["name"]}
    return {"binding": found["binding"], **where}


class AttachedObjects(Attaching):
    def __init__(self, driver: Driver, bridge: Bridge, start: _Start) -> None:
        self._driver = driver
        self._bridge = bridge
        self._start = start

    async def look_up(self, native_id: str) -> Resource | None:
        address = _address(native_id)
        with as_backend_error():
            try:
                await self._bridge.call(Nothing, "look", object=address)
            except CallError as error:
                if error.code != "not_attachable":
                    raise
                raise not_attachable(native_id, str(error).partition(": ")[2]) from None
        # A name is not replaced by its ID, since an object that is woken by its ID is not told its name.
        known_as = f"{address['binding']}:{address['id']}" if "id" in address else native_id
        return Resource(id=known_as, isolation=Isolation.JS_ISOLATE, network=Network.NONE, why_kept=_WHY_KEPT)

    async def adopt(self, sandbox_id: str, resource: Resource, request: SandboxRequest) -> Instance:
        return await self._start(sandbox_id, request, _address(resource.id))

    async def find(self, sandbox_id: str, resource: Resource) -> Alive | Ended | None:
        return await self._driver.find(sandbox_id)

    async def connect(self, sandbox_id: str, resource: Resource, instance: Instance) -> DataPlane:
        return await self._driver.connect(sandbox_id, instance)

    async def extend(self, sandbox_id: str, resource: Resource, instance: Instance, deadline: float) -> None:
        await self._driver.extend(sandbox_id, instance, deadline)

    async def release(self, sandbox_id: str, resource: Resource) -> None:
        await self._driver.delete(sandbox_id)

    async def destroy(self, resource: Resource) -> None:
        raise refused(_WHY_KEPT)

    def assurances(self, resource: Resource) -> Assurances:
        return Assurances(
            boundary=f"a shell in a V8 isolate with no network, which is given only the files of {resource.id}",
            reaping="an alarm in the bridge's own Durable Object ends its commands, and erases their output",
            risks=[
                "the object's own code reads and changes the same files, and may act on what a command writes",
                "whoever has the Worker's key can reach the files of every object behind its bindings",
                "its shell is experimental",
            ],
        )
