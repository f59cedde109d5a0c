"""The tools for stacks. Each service is a sandbox for the other tools, and counts as one against the grants."""

import asyncio
from pathlib import Path
from typing import Annotated

import anyio
from mcp.types import CallToolResult
from pydantic import Field

from sandyard.client.endpoint import request_id_or_new
from sandyard.client.stack_requests import request_of
from sandyard.compose.project import Text
from sandyard.compose.translating import plan_stack
from sandyard.integrations.mcp.compose import read_granted
from sandyard.integrations.mcp.grants import not_granted
from sandyard.integrations.mcp.replies import Services, clipped, reply
from sandyard.integrations.mcp.sandboxes import RequestId, Sandboxes
from sandyard.model.errors import invalid
from sandyard.model.stack import StackInfo, StackOptions

_MOST_WARNINGS = 10


def _services(info: StackInfo, warnings: list[str]) -> CallToolResult:
    return reply(
        Services(
            stack_id=info.id,
            state=info.state,
            cleanup=info.cleanup,
            services={name: each.sandbox.id for name, each in info.services.items()},
            expires_at=info.expires_at,
            warnings=[clipped(each, 300) for each in warnings[:_MOST_WARNINGS]],
        )
    )


class StackTools:
    def __init__(self, sandboxes: Sandboxes, host: anyio.Lock) -> None:
        self._sandboxes, self._host = sandboxes, host

    async def create_stack(
        self,
        compose: Annotated[str | None, Field(description="The text of a Compose file")] = None,
        file: Annotated[str | None, Field(description="In its place, a Compose file in an allowed folder")] = None,
        network: Annotated[bool, Field(description="Give it the network that the user allowed")] = False,
        task_id: str | None = None,
        request_id: RequestId = None,
    ) -> Annotated[CallToolResult, Services]:
        """Start the services of a Compose file, which reach each other by name, and wait until they are healthy.
        Each is a sandbox for the other tools. Only allowed images run, and none is built. Bind mounts are copies.
        No port is published; use expose_port. Delete the stack when you are done."""
        if (compose is None) == (file is None):
            raise invalid("give either `compose` or `file`")
        sandboxes, grants = self._sandboxes, self._sandboxes.grants
        mode, allow = grants.network_for(wanted=network)
        options = StackOptions(
            network=mode,
            allow=allow,
            isolation="container",
            ttl=grants.ttl,
            renew_ttl=True,
            labels=sandboxes.labels,
            task_id=task_id,
        )
        source = Text("compose", compose) if compose is not None else Path(str(file))
        async with self._host:  # so that no download changes a path between its check and its copy
            plan = await asyncio.to_thread(lambda: plan_stack(read_granted(source, grants), "copy"))
            request = await asyncio.to_thread(request_of, plan, options)
        async with sandboxes.room_for(len(plan.services), request_id := request_id_or_new(request_id)):
            stack = await sandboxes.client.stacks.create(request, confirm=grants.confirm, request_id=request_id)
        return _services(stack.latest, plan.warnings)

    async def delete_stack(
        self, stack: Annotated[str, Field(description="Its ID")]
    ) -> Annotated[CallToolResult, Services]:
        """End all of a stack's services, and erase their files and volumes.
        Nothing is left once `cleanup` is `confirmed`."""
        found = await self._sandboxes.client.stacks.connect(stack)
        if not all(self._sandboxes.has_made(box.latest) for box in found.values()):
            raise not_granted(f"deleting {found.id}, which was made elsewhere,")
        return _services(await found.down(), [])
