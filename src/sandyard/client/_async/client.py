"""A connection to one server."""

import builtins
import os
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from datetime import date
from typing import Self, Unpack

from sandyard.client import private_server
from sandyard.client.endpoint import Endpoint, request_id_or_new, segment, selection, token_headers
from sandyard.model.access import ConsoleTicket, Readiness
from sandyard.model.accounts import Pricing, Quota, Usage
from sandyard.model.base import Page
from sandyard.model.capabilities import BackendInfo, Diagnosis, DryRun, PoolInfo, ServerStatus
from sandyard.model.files import Changed
from sandyard.model.request import RequestOptions, SandboxRequest
from sandyard.model.sandbox import Event, Receipt, SandboxInfo
from sandyard.model.units import DurationLike
from sandyard.model.validation import duration_of, parse

from . import runtime
from .access import AsyncApprovals, AsyncKeys
from .catalog import AsyncSnapshots, AsyncTemplates
from .datasets import AsyncDatasets, AsyncVolumes
from .doctor import diagnose
from .history import history
from .images import AsyncImages
from .sandbox import AsyncSandbox, create_at
from .secrets import AsyncSecrets
from .transport import AsyncTransport


class AsyncClient:
    """Talks to `url`, or else to the private server of `home`, which it starts when needed.

    The defaults come from SANDYARD_URL, SANDYARD_API_KEY, SANDYARD_HOME and SANDYARD_TENANT. `tenant` is for a caller
    who may act as any. `timeout` is how many seconds the server may stay silent. It never limits how long a
    command runs.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        tenant: str | None = None,
        timeout: DurationLike = 60,
    ) -> None:
        self._transport = AsyncTransport(Endpoint(url, api_key, home, tenant), duration_of(timeout, "timeout"))
        self.images = AsyncImages(self._transport)
        self.templates = AsyncTemplates(self._transport)
        self.snapshots = AsyncSnapshots(self._transport)
        self.datasets = AsyncDatasets(self._transport)
        self.volumes = AsyncVolumes(self._transport)
        self.secrets = AsyncSecrets(self._transport)
        self.keys = AsyncKeys(self._transport)
        self.approvals = AsyncApprovals(self._transport)

    @property
    def api_key(self) -> str | None:
        return self._transport.endpoint.api_key or None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        with runtime.shielded():
            await self._transport.aclose()

    @runtime.opener
    async def create(
        self,
        *,
        wait: bool = True,
        confirm: bool = False,
        on_wait: Callable[[SandboxInfo], object] | None = None,
        request_id: str | None = None,
        **request: Unpack[RequestOptions],
    ) -> AsyncSandbox:
        """Makes a sandbox, ready on return unless `wait` is false. Interrupting or cancelling this deletes it.

        `confirm` accepts what a billable backend costs. `on_wait` gets its state several times a second, for as long
        as it is queued or starting.
        """
        return await create_at(self._transport, "/sandboxes", request, request_id, on_wait, wait=wait, confirm=confirm)

    async def dry_run(self, **request: Unpack[RequestOptions]) -> DryRun:
        """Where `create` would go, and why. Raises what `create` would, and changes nothing."""
        headers = token_headers(request.pop("dataset_token_env", None))
        body = parse(SandboxRequest, request).model_dump(exclude_unset=True)
        return await self._transport.call(DryRun, "POST", "/dry-run", body=body, headers=headers)

    @runtime.opener
    async def connect(self, sandbox: str) -> AsyncSandbox:
        """Finds a sandbox by ID or name."""
        info = await self._transport.call(SandboxInfo, "GET", f"/sandboxes/{segment(sandbox)}")
        return AsyncSandbox(self._transport, info, delete_on_exit=False)

    async def list(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | Sequence[str] | None = None,
        task_id: str | None = None,
        owner: str | None = None,
        include_ended: bool = False,
    ) -> builtins.list[SandboxInfo]:
        """Newest first. With no `state`, only live ones unless `include_ended` is set."""
        query = selection(labels, state, task_id, owner) | {"include_ended": include_ended}
        return await self._transport.pages(SandboxInfo, "/sandboxes", query)

    async def list_page(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | Sequence[str] | None = None,
        task_id: str | None = None,
        owner: str | None = None,
        include_ended: bool = False,
        limit: int = 200,
        page: str | None = None,
    ) -> Page[SandboxInfo]:
        """`page` is an earlier answer's `next_page`."""
        query = selection(labels, state, task_id, owner) | {
            "include_ended": include_ended,
            "limit": limit,
            "page": page,
        }
        return await self._transport.call(Page[SandboxInfo], "GET", "/sandboxes", query=query)

    async def delete_all(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | Sequence[str] | None = None,
        task_id: str | None = None,
        owner: str | None = None,
        everything: bool = False,
        wait: bool = True,
        request_id: str | None = None,
    ) -> builtins.list[SandboxInfo]:
        """Deletes what `list` would give. With no filter, `everything` must be set. Check each one's `cleanup`."""
        query = selection(labels, state, task_id, owner) | {"everything": everything, "wait": 300 * wait}
        options = {"query": query, "request_id": request_id_or_new(request_id), "patient": True}
        return (await self._transport.call(Page[SandboxInfo], "DELETE", "/sandboxes", **options)).items

    async def events(self, sandbox: str | None = None, *, task_id: str | None = None) -> builtins.list[Event]:
        """Oldest first; of every sandbox, unless one or a task is named."""
        return await self._transport.pages(Event, "/events", {"sandbox": sandbox, "task_id": task_id})

    def history(
        self, sandbox: str | None = None, *, task_id: str | None = None, follow: bool = False, commands: bool = True
    ) -> AsyncGenerator[Event]:
        """Events and commands, oldest first. `follow` waits for more: for one sandbox, until nothing of it is left."""
        return history(self._transport, sandbox, task_id, commands=commands, follow=follow)

    async def receipt(self, request_id: str) -> Receipt:
        """What became of a request ID."""
        return await self._transport.call(Receipt, "GET", f"/requests/{segment(request_id)}")

    async def backends(self, *, refresh: bool = False) -> builtins.list[BackendInfo]:
        return await self._transport.pages(BackendInfo, "/backends", {"refresh": refresh})

    async def pools(self) -> builtins.list[PoolInfo]:
        """The warm pools of the config, and how full each is."""
        return await self._transport.pages(PoolInfo, "/pools", {})

    async def readiness(self) -> Readiness:
        """Who this is, and what billable backends still need of its tenant."""
        return await self._transport.call(Readiness, "GET", "/readiness")

    async def quota(self) -> Quota:
        return await self._transport.call(Quota, "GET", "/quota")

    async def pricing(self) -> builtins.list[Pricing]:
        return await self._transport.pages(Pricing, "/pricing", {})

    async def usage(
        self, by: str | Sequence[str] = "tenant", *, since: date | str | None = None, until: date | str | None = None
    ) -> Usage:
        """`by` is any of tenant, owner, task, backend, sandbox and label:KEY. A time with no zone is in UTC."""
        query = {"by": [by] if isinstance(by, str) else [*by], "since": since, "until": until}
        return await self._transport.call(Usage, "GET", "/usage", query=query, patient=True)

    async def console_ticket(self) -> ConsoleTicket:
        """A link that signs one browser in to the console, within two minutes."""
        ticket = await self._transport.call(ConsoleTicket, "POST", "/console/tickets")
        endpoint = self._transport.endpoint
        return ticket if endpoint.home else ticket.model_copy(update={"url": endpoint.base + ticket.url})

    async def doctor(self) -> Diagnosis:
        """Tries what a first user would, in a real sandbox. A failure is a check, never an error."""
        return await diagnose(self)

    async def server_status(self, *, start: bool = False) -> ServerStatus:
        """Starts no private server unless `start` is set."""
        home = self._transport.endpoint.home
        if home and not start and not private_server.answers(home):
            return ServerStatus(running=False, home=str(home.path))
        return await self._transport.call(ServerStatus, "GET", "/server")

    async def forget_node(self, node: str, *, request_id: str | None = None) -> Changed:
        """Gives up a server's home that will not come back. The sandboxes and volumes bound to it are lost."""
        path = f"/nodes/{segment(node)}"
        return await self._transport.call(Changed, "DELETE", path, request_id=request_id_or_new(request_id))

    async def stop_server(self) -> ServerStatus:
        """Sandboxes live on until their deadlines, and the next call starts the private server again."""
        status = await self.server_status()
        if status.running:
            await self._transport.call(ServerStatus, "POST", "/server/stop", repeatable=False)
            await self.aclose()
        if status.running and (home := self._transport.endpoint.home):
            await runtime.in_thread(lambda: private_server.await_exit(home))
        return status.model_copy(update={"running": False})  # `pid` is that of the server that was stopped
