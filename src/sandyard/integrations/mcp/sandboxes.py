"""The tools for sandboxes. They can use only those that this server created, or that the operator named."""

import secrets
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import anyio
from mcp.types import CallToolResult
from pydantic import Field

from sandyard import AsyncClient, AsyncSandbox
from sandyard.integrations.mcp.grants import Grants, not_granted
from sandyard.integrations.mcp.replies import Box, Boxes, Url, reply
from sandyard.model.errors import SandyardError
from sandyard.model.network import Network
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
        self._creating = anyio.Lock()

    def _has_made(self, info: SandboxInfo) -> bool:
        return self.labels.items() <= info.labels.items()

    async def _made(self) -> list[SandboxInfo]:
        """List the sandboxes that this server created, except a task's, which only its runner uses and deletes."""
        return [info for info in await self.client.list(labels=self.labels) if TASK_LABEL not in info.labels]

    async def use(self, reference: str, *, for_seconds: float = 0) -> AsyncSandbox:
        """Connect to an allowed sandbox. One of ours then lives for the ttl, as far as the policy allows."""
        box, ttl = await self.client.connect(reference), self.grants.ttl
        soon = datetime.now(UTC) + timedelta(seconds=for_seconds + ttl * 0.9)
        if not self._has_made(info := box.latest):
            if info.id not in self.grants.sandboxes:
                raise not_granted(f"using {info.id}, which was made elsewhere,", f"--sandbox {info.id}")
        elif info.billable and info.expires_at and info.expires_at < soon:  # the server renews only the others
            with suppress(SandyardError):
                await box.extend(ttl + for_seconds, confirm=self.grants.confirm)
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
        if network and grants.network.mode == Network.NONE:
            raise not_granted("a network", "--allow HOST or --network open")
        async with self._creating:
            others = [info for info in await self._made() if info.request_id != request_id]
            if len(others) >= grants.most_sandboxes:
                raise not_granted(f"having more than {len(others)} sandboxes (delete one)", "--max-sandboxes N")
            self.has_made_any = True
            box = await self.client.create(
                name=name,
                template=template,
                image=image,
                network=grants.network.mode if network else Network.NONE,
                allow=(network and grants.network.allow) or None,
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
        """List the live sandboxes that you can use."""
        shared = [(await self.client.connect(each)).latest for each in self.grants.sandboxes]
        found = [*await self._made(), *(info for info in shared if not info.state.final)]
        return reply(Boxes(sandboxes=[*map(_box, found)]))

    async def expose_port(self, sandbox: SandboxName, port: int) -> Annotated[CallToolResult, Url]:
        """Get a private URL, for the user's browser, of a server that listens on this port in a sandbox."""
        preview = await (await self.use(sandbox)).ports.expose(port)
        return reply(Url(url=preview.url, expires_at=preview.expires_at))

    async def delete_sandbox(self, sandbox: SandboxName) -> Annotated[CallToolResult, Box]:
        """End a sandbox and erase its files. Nothing is left once `cleanup` is `confirmed`."""
        if not self._has_made((box := await self.client.connect(sandbox)).latest):
            raise not_granted(f"deleting {box.id}, which was made elsewhere,")
        return reply(_box(await box.delete()))

    async def close(self) -> None:
        """Delete this server's sandboxes. Any that cannot be deleted now is left to its ttl."""
        with anyio.move_on_after(30, shield=True), suppress(SandyardError):
            if self.has_made_any:
                await self.client.delete_all(labels=self.labels)
