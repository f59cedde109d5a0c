# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""A connection to one server."""

import builtins
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Self, Unpack

from sandyard.client import diagnosis, private_server
from sandyard.client.arguments import given, sandbox_request, selection
from sandyard.client.endpoint import DEFAULT_TIMEOUT, Endpoint, segment
from sandyard.model.access import ConsoleTicket, Permission, Readiness
from sandyard.model.accounts import Pricing, Quota, Usage
from sandyard.model.base import Page
from sandyard.model.capabilities import BackendInfo, Check, Diagnosis, DryRun, PoolInfo, ServerStatus
from sandyard.model.errors import SandyardError
from sandyard.model.files import Changed
from sandyard.model.request import AttachRequest, Isolation, RequestOptions
from sandyard.model.sandbox import Event, Receipt, SandboxInfo
from sandyard.model.units import DurationLike
from sandyard.model.validation import duration_of, parse

from . import runtime
from .access import Approvals, Keys, Secrets
from .canaries import both_canaries, python_canary
from .catalog import Snapshots, Templates
from .datasets import Datasets, Volumes
from .history import history
from .images import Images
from .sandbox import Sandbox, connect_at, create_at
from .transport import Transport

if TYPE_CHECKING:
    from .stack import Stacks


class Client:
    """A client for the server at `url`, or else for the private server of `home`, which it starts when needed.

    The defaults come from SANDYARD_URL, SANDYARD_API_KEY, SANDYARD_HOME and SANDYARD_TENANT. `tenant` is for a caller
    who may act as any tenant. `timeout` is how many seconds the server may stay silent; it never limits how long a
    command runs.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        tenant: str | None = None,
        timeout: DurationLike = DEFAULT_TIMEOUT,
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

    @cached_property
    def stacks(self) -> "Stacks":
        from .stack import Stacks  # its models take as long to import as all the others

        return Stacks(self._transport)

    @property
    def api_key(self) -> str | None:
        return self._transport.endpoint.api_key or None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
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
        """Create a sandbox, ready on return unless `wait` is false. Interrupting or cancelling this deletes it.

        `confirm` accepts what a billable backend costs. `on_wait` is called with the sandbox's state several times a
        second, for as long as it is queued or starting.
        """
        return create_at(
            self._transport, "/sandboxes", sandbox_request(request), request_id, on_wait, wait=wait, confirm=confirm
        )

    @runtime.opener
    def attach(
        self,
        backend: str,
        native_id: str | os.PathLike[str],
        *,
        on_end: str = "keep",
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        task_id: str | None = None,
        ttl: DurationLike | None = None,
        idle_timeout: DurationLike | None = None,
        confirm: bool = False,
        request_id: str | None = None,
    ) -> Sandbox:
        """Use a container, a pod, a provider's sandbox or a folder that already exists on a backend as a sandbox.

        The sandbox's end, by a delete or its ttl, ends only its commands, unless `on_end` is "delete".
        """
        settings = given(name=name, env=env, labels=labels, task_id=task_id, ttl=ttl, idle_timeout=idle_timeout)
        body = parse(
            AttachRequest, {"backend": backend, "native_id": os.fspath(native_id), "on_end": on_end} | settings
        )
        options = {"body": body.model_dump(exclude_unset=True)}
        return create_at(self._transport, "/attach", options, request_id, None, wait=True, confirm=confirm)

    def dry_run(self, **request: Unpack[RequestOptions]) -> DryRun:
        """Report which backend `create` would choose, and why. Raise what `create` would, and change nothing."""
        return self._transport.call(DryRun, "POST", "/dry-run", **sandbox_request(request) | {"query": {}})

    @runtime.opener
    def connect(self, sandbox: str) -> Sandbox:
        """Find a sandbox by ID or name."""
        return connect_at(self._transport, sandbox)

    def list(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: str | Sequence[str] | None = None,
        task_id: str | None = None,
        owner: str | None = None,
        include_ended: bool = False,
    ) -> builtins.list[SandboxInfo]:
        """List sandboxes, newest first. With no `state`, list only live ones unless `include_ended` is set."""
        query = selection(labels, state, task_id, owner) | {"include_ended": include_ended}
        return self._transport.pages(SandboxInfo, "/sandboxes", **query)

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
        """Return one page of what `list` returns. `page` is the `next_page` of the page before."""
        query = selection(labels, state, task_id, owner)
        query |= {"include_ended": include_ended, "limit": limit, "page": page}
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
        """Delete what `list` would return. With no filter, `everything` must be set. Check each one's `cleanup`."""
        query = selection(labels, state, task_id, owner) | {"everything": everything, "wait": 300 if wait else 0}
        page = self._transport.change(
            Page[SandboxInfo], "DELETE", "/sandboxes", request_id, query=query, no_timeout=True
        )
        return page.items

    def events(self, sandbox: str | None = None, *, task_id: str | None = None) -> builtins.list[Event]:
        """List the events of one sandbox, of one task or of all sandboxes, oldest first."""
        return self._transport.pages(Event, "/events", sandbox=sandbox, task_id=task_id)

    def history(
        self, sandbox: str | None = None, *, task_id: str | None = None, follow: bool = False, commands: bool = True
    ) -> Generator[Event]:
        """Yield events and commands, oldest first. `follow` waits for more; for one sandbox, until it is gone."""
        return history(self._transport, sandbox, task_id, commands=commands, follow=follow)

    def receipt(self, request_id: str) -> Receipt:
        """Look up what became of the request with this ID."""
        return self._transport.call(Receipt, "GET", f"/requests/{segment(request_id)}")

    def backends(self, *, refresh: bool = False) -> builtins.list[BackendInfo]:
        """List the backends and what each can enforce. `refresh` probes them again."""
        return self._transport.pages(BackendInfo, "/backends", refresh=refresh)

    def pools(self) -> builtins.list[PoolInfo]:
        """List the configured warm pools, and how full each is."""
        return self._transport.pages(PoolInfo, "/pools")

    def readiness(self) -> Readiness:
        """Report who the caller is, and what billable backends still need from its tenant."""
        return self._transport.call(Readiness, "GET", "/readiness")

    def quota(self) -> Quota:
        """Report the tenant's limits, what it uses and what remains."""
        return self._transport.call(Quota, "GET", "/quota")

    def pricing(self) -> builtins.list[Pricing]:
        """List what each backend costs while a sandbox is up."""
        return self._transport.pages(Pricing, "/pricing")

    def usage(
        self, by: str | Sequence[str] = "tenant", *, since: date | str | None = None, until: date | str | None = None
    ) -> Usage:
        """Sum time and cost `by` tenant, owner, task, backend, sandbox or label:KEY. A time with no zone is UTC."""
        query = {"by": [by] if isinstance(by, str) else [*by], "since": since, "until": until}
        return self._transport.call(Usage, "GET", "/usage", query=query, no_timeout=True)

    def console_ticket(self) -> ConsoleTicket:
        """Create a link that signs one browser in to the console. It expires after two minutes."""
        ticket = self._transport.call(ConsoleTicket, "POST", "/console/tickets")
        endpoint = self._transport.endpoint
        return ticket if endpoint.home else ticket.model_copy(update={"url": endpoint.base + ticket.url})

    def doctor(self) -> Diagnosis:
        """Check what works by trying it in a real sandbox. A failure is reported as a check, and never raised."""
        try:
            status = self.server_status(start=True)
        except SandyardError as error:
            return diagnosis.unreachable(error)
        checks = [diagnosis.answering(status)]
        try:
            backends, who, pools = self.backends(refresh=True), self.readiness(), self.pools()
        except SandyardError as error:
            return Diagnosis(ready=False, checks=[*checks, diagnosis.backends_unknown(error, status)])
        checks += diagnosis.reported(backends, who, pools)
        if usable := [backend.capabilities.isolation for backend in backends if not backend.capabilities.problem]:
            isolated = any(isolation.satisfies(Isolation.CONTAINER) for isolation in usable)
            checks += self._trial(who, None if isolated else usable[0])
        return Diagnosis(ready=all(check.ok for check in checks if check.required), checks=checks)

    def _trial(self, who: Readiness, isolation: Isolation | None) -> builtins.list[Check]:
        """Run the canaries in a trial sandbox, unless that would cost money or need an approval."""
        if Permission.CREATE not in who.permissions:
            remedy = f"sandyard key create --tenant {who.tenant} --role agent"
            return [diagnosis.cannot_create(f"this {who.role} key may not create one", remedy)]
        task_id = "doctor" if who.require_task_id else None
        labels = dict.fromkeys(["sandyard", *who.required_labels], "doctor")
        try:
            plan = self.dry_run(isolation=isolation, task_id=task_id, labels=labels)
            if plan.needs_approval:
                return [diagnosis.cannot_create(f"{plan.needs_approval[0]} demands an approval for one")]
            if plan.billable:
                return [diagnosis.not_tried(f"backend {plan.backend} is billable", "sandyard run --yes -- true")]
            if not {Permission.EXEC, Permission.READ} <= {*who.permissions}:
                return [diagnosis.not_tried(f"this {who.role} key may create one, but not use it")]
            box = self.create(isolation=isolation, ttl=min(plan.ttl, 180), task_id=task_id, labels=labels)
        except SandyardError as error:
            return [diagnosis.not_created(error)]
        try:
            checks = [*both_canaries(box), python_canary(box)]
        finally:
            try:
                cleanup = diagnosis.cleanup_of(box.delete())
            except SandyardError as error:
                cleanup = diagnosis.failed("cleanup", error)
        return [*checks, cleanup]

    def server_status(self, *, start: bool = False) -> ServerStatus:
        """Report the server's status. A private server that is not running is started only with `start`."""
        home = self._transport.endpoint.home
        if home and not start and not private_server.is_listening(home):
            return ServerStatus(running=False, home=str(home.path))
        return self._transport.call(ServerStatus, "GET", "/server")

    def forget_node(self, node: str, *, request_id: str | None = None) -> Changed:
        """Remove a node that will not come back. The sandboxes and volumes that are bound to it are lost."""
        return self._transport.change(Changed, "DELETE", f"/nodes/{segment(node)}", request_id)

    def stop_server(self) -> ServerStatus:
        """Stop the server. Sandboxes live until their deadlines, and the next call restarts a private server."""
        status = self.server_status()
        if status.running:
            self._transport.call(ServerStatus, "POST", "/server/stop", repeatable=False)
            self.close()
            if home := self._transport.endpoint.home:
                runtime.in_thread(private_server.await_exit, home)
        return status.model_copy(update={"running": False})  # `pid` is that of the server that was stopped
