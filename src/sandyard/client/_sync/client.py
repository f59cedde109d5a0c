# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""A connection to one server."""

import builtins
import os
from collections.abc import Callable, Generator, Mapping, Sequence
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
from .access import Approvals, Keys
from .catalog import Snapshots, Templates
from .datasets import Datasets, Volumes
from .doctor import diagnose
from .history import history
from .images import Images
from .sandbox import Sandbox, create_at
from .secrets import Secrets
from .transport import Transport


class Client:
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
        self._transport = Transport(Endpoint(url, api_key, home, tenant), duration_of(timeout, "timeout"))
        self.images = Images(self._transport)
        self.templates = Templates(self._transport)
        self.snapshots = Snapshots(self._transport)
        self.datasets = Datasets(self._transport)
        self.volumes = Volumes(self._transport)
        self.secrets = Secrets(self._transport)
        self.keys = Keys(self._transport)
        self.approvals = Approvals(self._transport)

    @property
    def api_key(self) -> str | None:
        return self._transport.endpoint.api_key or None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with runtime.shielded():
            self._transport.close()

    @runtime.opener
    def create(
        self,
        *,
        wait: bool = True,
        confirm: bool = False,
        on_wait: Callable[[SandboxInfo], object] | None = None,
        request_id: str | None = None,
        **request: Unpack[RequestOptions],
    ) -> Sandbox:
        """Makes a sandbox, ready on return unless `wait` is false. Interrupting or cancelling this deletes it.

        `confirm` accepts what a billable backend costs. `on_wait` gets its state several times a second, for as long
        as it is queued or starting.
        """
        return create_at(self._transport, "/sandboxes", request, request_id, on_wait, wait=wait, confirm=confirm)

    def dry_run(self, **request: Unpack[RequestOptions]) -> DryRun:
        """Where `create` would go, and why. Raises what `create` would, and changes nothing."""
        headers = token_headers(request.pop("dataset_token_env", None))
        body = parse(SandboxRequest, request).model_dump(exclude_unset=True)
        return self._transport.call(DryRun, "POST", "/dry-run", body=body, headers=headers)

    @runtime.opener
    def connect(self, sandbox: str) -> Sandbox:
        """Finds a sandbox by ID or name."""
        info = self._transport.call(SandboxInfo, "GET", f"/sandboxes/{segment(sandbox)}")
        return Sandbox(self._transport, info, delete_on_exit=False)

    def list(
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
        return self._transport.pages(SandboxInfo, "/sandboxes", query)

    def list_page(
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
        return self._transport.call(Page[SandboxInfo], "GET", "/sandboxes", query=query)

    def delete_all(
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
        return (self._transport.call(Page[SandboxInfo], "DELETE", "/sandboxes", **options)).items

    def events(self, sandbox: str | None = None, *, task_id: str | None = None) -> builtins.list[Event]:
        """Oldest first; of every sandbox, unless one or a task is named."""
        return self._transport.pages(Event, "/events", {"sandbox": sandbox, "task_id": task_id})

    def history(
        self, sandbox: str | None = None, *, task_id: str | None = None, follow: bool = False, commands: bool = True
    ) -> Generator[Event]:
        """Events and commands, oldest first. `follow` waits for more: for one sandbox, until nothing of it is left."""
        return history(self._transport, sandbox, task_id, commands=commands, follow=follow)

    def receipt(self, request_id: str) -> Receipt:
        """What became of a request ID."""
        return self._transport.call(Receipt, "GET", f"/requests/{segment(request_id)}")

    def backends(self, *, refresh: bool = False) -> builtins.list[BackendInfo]:
        return self._transport.pages(BackendInfo, "/backends", {"refresh": refresh})

    def pools(self) -> builtins.list[PoolInfo]:
        """The warm pools of the config, and how full each is."""
        return self._transport.pages(PoolInfo, "/pools", {})

    def readiness(self) -> Readiness:
        """Who this is, and what billable backends still need of its tenant."""
        return self._transport.call(Readiness, "GET", "/readiness")

    def quota(self) -> Quota:
        return self._transport.call(Quota, "GET", "/quota")

    def pricing(self) -> builtins.list[Pricing]:
        return self._transport.pages(Pricing, "/pricing", {})

    def usage(
        self, by: str | Sequence[str] = "tenant", *, since: date | str | None = None, until: date | str | None = None
    ) -> Usage:
        """`by` is any of tenant, owner, task, backend, sandbox and label:KEY. A time with no zone is in UTC."""
        query = {"by": [by] if isinstance(by, str) else [*by], "since": since, "until": until}
        return self._transport.call(Usage, "GET", "/usage", query=query, patient=True)

    def console_ticket(self) -> ConsoleTicket:
        """A link that signs one browser in to the console, within two minutes."""
        ticket = self._transport.call(ConsoleTicket, "POST", "/console/tickets")
        endpoint = self._transport.endpoint
        return ticket if endpoint.home else ticket.model_copy(update={"url": endpoint.base + ticket.url})

    def doctor(self) -> Diagnosis:
        """Tries what a first user would, in a real sandbox. A failure is a check, never an error."""
        return diagnose(self)

    def server_status(self, *, start: bool = False) -> ServerStatus:
        """Starts no private server unless `start` is set."""
        home = self._transport.endpoint.home
        if home and not start and not private_server.answers(home):
            return ServerStatus(running=False, home=str(home.path))
        return self._transport.call(ServerStatus, "GET", "/server")

    def forget_node(self, node: str, *, request_id: str | None = None) -> Changed:
        """Gives up a server's home that will not come back. The sandboxes and volumes bound to it are lost."""
        path = f"/nodes/{segment(node)}"
        return self._transport.call(Changed, "DELETE", path, request_id=request_id_or_new(request_id))

    def stop_server(self) -> ServerStatus:
        """Sandboxes live on until their deadlines, and the next call starts the private server again."""
        status = self.server_status()
        if status.running:
            self._transport.call(ServerStatus, "POST", "/server/stop", repeatable=False)
            self.close()
        if status.running and (home := self._transport.endpoint.home):
            runtime.in_thread(lambda: private_server.await_exit(home))
        return status.model_copy(update={"running": False})  # `pid` is that of the server that was stopped
