"""The tools for sandboxes. They can use only those that this server created, or that the operator named."""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import anyio
from mcp.types import CallToolResult
from pydantic import Field

from sandyard import AsyncClient, AsyncSandbox
from sandyard.client.endpoint import request_id_or_new
from sandyard.integrations.mcp.grants import Grants, not_granted
from sandyard.integrations.mcp.replies import Box, Boxes, Url, reply
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.sandbox import SandboxInfo

SandboxName = Annotated[str, Field(description="Its ID or name")]
RequestId = Annotated[
    str | None, Field(description="Only to repeat a call whose outcome is unknown: it then happens at most once")
]

TASK_LABEL = "sandyard.mcp.tool"  # on the sandboxes of `run_task`


def _box(info: SandboxInfo) -> Box:
    return Box.model_validate(info, from_attributes=True)


class Sandboxes:
    def __init__(self, client: AsyncClient, grants: Grants) -> None:
        self.client, self.grants = client, grants
        self.labels = {"sandyard.mcp": secrets.token_hex(8)}
        self.has_made_any = False
        self._counting = anyio.Lock()
        self._coming: list[tuple[str, int]] = []  # each request that is under way, with its number of sandboxes

    def has_made(self, info: SandboxInfo) -> bool:
        return self.labels.items() <= info.labels.items()

    async def _made(self) -> list[SandboxInfo]:
        """List the sandboxes that this server created, except a task's, which only its runner uses and deletes."""
        return [info for info in await self.client.list(labels=self.labels) if TASK_LABEL not in info.labels]

    @asynccontextmanager
    async def room_for(self, count: int, request_id: str) -> AsyncIterator[None]:
        """Hold room for a request's sandboxes while it is under way, or refuse it. A repeat needs no more."""
        async with self._counting:
            coming = {**dict(sorted(self._coming)), request_id: 0}  # taken first, since one may end during the listing
            others = sum(coming.values()) + sum(info.request_id not in coming for info in await self._made())
            if others + count > (most := self.grants.most_sandboxes):
                what = f"having more than {most} sandboxes (there are {others}, and this needs {count})"
                raise not_granted(what, "--max-sandboxes N")
            self._coming.append((request_id, count))
        self.has_made_any = True
        try:
            yield
        finally:
            self._coming.remove((request_id, count))

    async def use(self, reference: str, *, for_seconds: float = 0) -> AsyncSandbox:
        """Connect to an allowed sandbox. One of ours then lives for the ttl, as far as the policy allows."""
        box, ttl = await self.client.connect(reference), self.grants.ttl
        soon = datetime.now(UTC) + timedelta(seconds=for_seconds + ttl * 0.9)
        if not self.has_made(info := box.latest):
            if info.id not in self.grants.sandboxes:
                raise not_granted(f"using {info.id}, which was made elsewhere,", f"--sandbox {info.id}")
        elif info.billable and info.expires_at and info.expires_at < soon:  # the server renews only the others
            with suppress(SandyardError):
                whole = await self.client.stacks.connect(info.stack_id) if info.stack_id else box
                await whole.extend(ttl + for_seconds, confirm=self.grants.confirm)
        return box

    async def create_sandbox(
        self,
        name: str | None = None,
        template: Annotated[str | None, Field(description="By default `base`, which has python3 and a shell")] = None,
        image: Annotated[str | None, Field(description="In place of a template, one that the user allowed")] = None,
        network: Annotated[bool, Field(description="Give it the network that the user allowed")] = False,
        isolation: Literal["container", "user-kernel", "vm"] = "container",
        cpus: float | None = None,
        memory: Annotated[str | None, Field(description="Such as 512M")] = None,
        task_id: str | None = None,
        request_id: RequestId = None,
    ) -> Annotated[CallToolResult, Box]:
        """Make an isolated Linux sandbox. It has none of the host's files, and no network unless asked for.
        It ends some time after its last use; delete it when you are done."""
        grants = self.grants
        grants.check_image(image)
        mode, allow = grants.network_for(wanted=network)
        async with self.room_for(1, request_id := request_id_or_new(request_id)):
            box = await self.client.create(
                name=name,
                template=template,
                image=image,
                network=mode,
                allow=allow,
                isolation=isolation,
                cpus=cpus,
                memory=memory,
                ttl=grants.ttl,
                renew_ttl=True,
                labels=self.labels,
                task_id=task_id,
                confirm=grants.confirm,
                request_id=request_id,
                wait=False,
            )
        return reply(_box(await box.wait_ready()))

    async def list_sandboxes(self) -> Annotated[CallToolResult, Boxes]:
        """List the live sandboxes that you can use, the services of stacks among them."""
        shared = [(await self.client.connect(each)).latest for each in self.grants.sandboxes]
        found = [*await self._made(), *(info for info in shared if not info.state.final)]
        return reply(Boxes(sandboxes=[*map(_box, found)]))

    async def expose_port(self, sandbox: SandboxName, port: int) -> Annotated[CallToolResult, Url]:
        """Get a private URL, for the user's browser, of a server that listens on this port in a sandbox."""
        preview = await (await self.use(sandbox)).ports.expose(port)
        return reply(Url(url=preview.url, expires_at=preview.expires_at))

    async def delete_sandbox(self, sandbox: SandboxName) -> Annotated[CallToolResult, Box]:
        """End a sandbox and erase its files. Nothing is left once `cleanup` is `confirmed`."""
        if not self.has_made((box := await self.client.connect(sandbox)).latest):
            raise not_granted(f"deleting {box.id}, which was made elsewhere,")
        if stack_id := box.latest.stack_id:
            message = f"{box.id} is a service of the stack {stack_id}, which ends as a whole; use delete_stack"
            raise SandyardError(ErrorCode.CONFLICT, "part_of_stack", message, sandbox_id=box.id)
        return reply(_box(await box.delete()))

    async def close(self) -> None:
        """Delete this server's sandboxes and stacks. Any that cannot be deleted now is left to its ttl."""
        with anyio.move_on_after(30, shield=True), suppress(SandyardError):
            if self.has_made_any:
                await self.client.delete_all(labels=self.labels)
