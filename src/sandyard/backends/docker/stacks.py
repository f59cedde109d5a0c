"""Connects the containers of a stack through a hub of their own, and keeps the stack's volumes.

The engine's networks are not used. They would let a service reach the engine's host, and each stack would need
addresses of its own.
"""

import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from sandyard.backends import netlink, wiring
from sandyard.backends.contained import ID_LABEL, STACK_LABEL
from sandyard.backends.contract import Stacks
from sandyard.backends.docker import container
from sandyard.backends.docker.container import FOLDER_PREFIX, name_of
from sandyard.backends.docker.engine import Engine
from sandyard.backends.docker.helpers import send_netlink
from sandyard.backends.statuses import suppress_status
from sandyard.concurrency import KeyedLock
from sandyard.model.container import Member
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance
from sandyard.model.request import SandboxRequest

_Create = Callable[[str, SandboxRequest, Image | str | None, Sequence[Folder], Member], Awaitable[Instance]]


def _hub_of(stack_id: str) -> str:
    return f"sandyard-{stack_id}-hub"


class EngineStacks(Stacks):
    def __init__(self, engine: Engine, create: _Create) -> None:
        self._engine, self._create = engine, create
        self.locks = KeyedLock()  # by stack; held while a container is made, which is when a volume is filled

    async def create_service(
        self,
        sandbox_id: str,
        request: SandboxRequest,
        image: Image | str | None,
        folders: Sequence[Folder],
        member: Member,
    ) -> Instance:
        return await self._create(sandbox_id, request, image, folders, member)

    def _labels(self, stack_id: str) -> dict[str, str]:
        return self._engine.labels | {STACK_LABEL: stack_id}

    async def binds(self, member: Member) -> list[str]:
        """Make the service's volumes, unless they are there, and return how its container mounts them."""
        binds = []
        async with self._engine.calling("a volume could not be made") as client:
            for each in member.container.stack_volumes:
                name = f"{FOLDER_PREFIX}{member.stack_id}-{each.name}"
                with suppress_status(409, 500):  # Podman's ways to say that it is there
                    await client._query_json(
                        "volumes/create", "POST", data={"Name": name, "Labels": self._labels(member.stack_id)}
                    )
                await client._query_json(f"volumes/{name}")
                binds.append(f"{name}:{each.path}:{'ro' if each.mode == 'read' else 'rw'}{',nocopy' * each.nocopy}")
        return binds

    async def _start_hub(self, stack_id: str, image: str, arch: str) -> None:
        async with self.locks(stack_id), self._engine.calling("its stack's hub could not be started") as client:
            with suppress_status(404):
                if (await self._engine.container(_hub_of(stack_id)).show())["State"]["Running"]:
                    return
            await self._engine.remove(_hub_of(stack_id))
            hub = await client.containers.create(container.hub(image, self._labels(stack_id)), name=_hub_of(stack_id))
            await self._engine.add_guest(_hub_of(stack_id), arch)
            await hub.start()

    async def connect(self, sandbox_id: str, member: Member, arch: str) -> None:
        """Connect a service that has just booted to its networks."""
        if member.interfaces:
            async with self._engine.calling("it could not be looked up"):
                image = (await self._engine.container(name_of(sandbox_id)).show())["Image"]
            await self._start_hub(member.stack_id, image, arch)
            steps = [(str(netlink.ROUTE), message) for message in wiring.messages(member)]
            await send_netlink(self._engine, sandbox_id, steps, arch, processes_of=_hub_of(member.stack_id))

    async def _listed(self, stack_id: str | None) -> tuple[list[Any], list[Any]]:
        """Return the containers and the volumes of a stack, or of all stacks."""
        labels = [f"{name}={value}" for name, value in self._engine.labels.items()]
        ours = json.dumps({"label": [*labels, f"{STACK_LABEL}={stack_id}" if stack_id else STACK_LABEL]})
        async with self._engine.calling("its stacks could not be listed") as client:
            volumes = (await client._query_json("volumes", params={"filters": ours}))["Volumes"] or []
            # Podman takes a volume that has any one of the labels.
            wanted = self._labels(stack_id) if stack_id else self._engine.labels
            volumes = [
                each for each in volumes if STACK_LABEL in each["Labels"] and each["Labels"].items() >= wanted.items()
            ]
            return await client.containers.list(all=True, filters=ours), volumes

    async def remove_stack(self, stack_id: str) -> None:
        async with self.locks(stack_id):
            await self._engine.remove(_hub_of(stack_id))
            for volume in (await self._listed(stack_id))[1]:
                with suppress_status(404):
                    async with (
                        self._engine.calling("its stack's volumes could not be removed", timeout=600) as client,
                        client._query(f"volumes/{volume['Name']}", "DELETE"),
                    ):
                        pass

    async def empty_stacks(self) -> list[str]:
        containers, volumes = await self._listed(None)
        in_use = {each["Labels"][STACK_LABEL] for each in containers if ID_LABEL in each["Labels"]}
        return sorted({each["Labels"][STACK_LABEL] for each in (*containers, *volumes)} - in_use)
