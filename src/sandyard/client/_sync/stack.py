# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""A stack of services."""

import builtins
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self, Unpack

from sandyard.client._sync.forwards import Forwards
from sandyard.client.endpoint import segment
from sandyard.client.stack_requests import Sources, UpOptions, body_of
from sandyard.model.base import Input, suggest
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.sandbox import Cleanup, Outcome
from sandyard.model.stack import StackDryRun, StackExtension, StackInfo, StackResumption
from sandyard.model.units import DurationLike
from sandyard.model.validation import parse

from . import runtime
from .composing import Composing, create_stack
from .sandbox import Sandbox, own_transport
from .transport import Resource, Transport


class Stack(Mapping[str, Sandbox]):
    """A stack, from `up` or `connect`. It maps each service's name to its sandbox.

    `latest` is the state that the server last reported.
    """

    def __init__(self, transport: Transport, info: StackInfo, *, delete_on_exit: bool) -> None:
        self._transport = transport
        self._path = f"/stacks/{segment(info.id)}"
        self._delete_on_exit = delete_on_exit
        self._owns_transport = False
        self._forwards: Forwards | None = None
        self._boxes = {
            name: Sandbox(transport, each.sandbox, delete_on_exit=False) for name, each in info.services.items()
        }
        self.id = info.id
        self.latest = info

    @staticmethod
    @runtime.opener
    def up(files: Sources = None, **options: Unpack[UpOptions]) -> "Stack":
        """Build and start a Compose project's services, healthy on return. Leaving its `with` block deletes it.

        `files` is a Compose file, a folder with one, or several files that are merged; by default the one in the
        current folder. Its published ports are forwarded from this machine's loopback until this object is closed.
        """
        with own_transport() as transport:
            stack = Stacks(transport).up(files, **options)
        stack._owns_transport = True
        return stack

    @staticmethod
    @runtime.opener
    def connect(stack: str) -> "Stack":
        """Find a stack by ID or name. Leaving its `with` block does not delete it."""
        with own_transport() as transport:
            found = Stacks(transport).connect(stack)
        found._owns_transport = True
        return found

    def __getitem__(self, service: str) -> Sandbox:
        if service not in self._boxes:
            raise KeyError(f"the stack has no service {service!r}; {suggest(str(service), self._boxes)}")
        return self._boxes[service]

    def __iter__(self) -> Iterator[str]:
        return iter(self._boxes)

    def __len__(self) -> int:
        return len(self._boxes)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with runtime.shielded():
            try:
                if self._delete_on_exit and (self.down()).cleanup != Cleanup.CONFIRMED:
                    warnings.warn(f"the cleanup of {self.id} is not confirmed yet", RuntimeWarning, stacklevel=2)
            except SandyardError as error:
                if kind is None:
                    raise
                warnings.warn(f"{self.id} is left to its ttl: {error}", RuntimeWarning, stacklevel=2)
            finally:
                self.close()

    def close(self) -> None:
        """Close this object's connections and its forwarded ports. The stack keeps running."""
        self._close_forwards()
        if self._owns_transport:
            self._transport.close()

    def _close_forwards(self) -> None:
        if self._forwards:
            self._forwards.close()
            self._forwards = None

    def port(self, service: str, target: int) -> int:
        """Return the port of this machine's loopback that leads to a service's port `target`."""
        self[service]  # which raises for a name that is not there
        for port in self.latest.services[service].ports:
            if port.target == target and port.published:
                return port.published
        raise invalid(f"port {target} of the service {service} is not forwarded; list it under `ports`")

    def _take_in(self, info: StackInfo) -> StackInfo:
        self.latest = info
        for name, box in self._boxes.items():
            box._take_in(info.services[name].sandbox)
        return info

    def _describe(self, wait: float) -> StackInfo:
        return self._take_in(self._transport.call(StackInfo, "GET", self._path, query={"wait": wait}))

    def info(self) -> StackInfo:
        """Fetch the stack's current state, and that of each service."""
        return self._describe(0)

    def _change(self, route: str, body: Input | None, request_id: str | None, **query: Any) -> StackInfo:
        fields = body.model_dump(exclude_defaults=True) if body else None
        options = {"body": fields, "query": {"wait": 300, **query}, "no_timeout": True}
        info = self._transport.change(StackInfo, "POST", f"{self._path}/{route}", request_id, **options)
        return self._take_in(info)

    def extend(self, ttl: DurationLike, *, confirm: bool = False, request_id: str | None = None) -> StackInfo:
        """Let the stack live for at least `ttl` from now. `confirm` accepts what that costs on a billable backend."""
        return self._change("extend", parse(StackExtension, {"ttl": ttl}), request_id, confirm=confirm or None)

    def stop(self, *, request_id: str | None = None) -> StackInfo:
        """End every service's processes, and keep their files and the stack's volumes for `retain`."""
        return self._change("stop", None, request_id)

    def resume(
        self, ttl: DurationLike | None = None, *, confirm: bool = False, request_id: str | None = None
    ) -> StackInfo:
        """Start the stopped services again, in the order of their dependencies. They are healthy on return."""
        return self._change("resume", parse(StackResumption, {"ttl": ttl}), request_id, confirm=confirm or None)

    def down(self, *, outcome: Outcome = "deleted", request_id: str | None = None) -> StackInfo:
        """Delete the stack, with its networks and its own volumes. Nothing is left once `cleanup` is `confirmed`."""
        self._close_forwards()
        options = {"query": {"outcome": outcome, "wait": 300}, "no_timeout": True}
        return self._take_in(self._transport.change(StackInfo, "DELETE", self._path, request_id, **options))


class Stacks(Resource):
    """The server's stacks."""

    def _open(self, info: StackInfo, forwards: Forwards | None, *, delete_on_exit: bool) -> Stack:
        stack = Stack(self._transport, info, delete_on_exit=delete_on_exit)
        stack._forwards = forwards
        try:
            stack._take_in(info)
        except BaseException:
            stack.__exit__(BaseException)
            raise
        return stack

    @runtime.opener
    def up(self, files: Sources = None, **options: Unpack[UpOptions]) -> Stack:
        """Do what `Stack.up` does, on this client's server."""
        composing = Composing.of(self._transport, files, options)
        return self._open(*composing.up(), delete_on_exit=True)

    def dry_run(self, files: Sources = None, **options: Unpack[UpOptions]) -> StackDryRun:
        """Report where `up` would run the stack, and its cost. Raise what `up` would, and build or change nothing."""
        return (Composing.of(self._transport, files, options)).dry_run()

    @runtime.opener
    def create(self, request: Mapping[str, object], *, confirm: bool = False, request_id: str | None = None) -> Stack:
        """Create a stack with no Compose file, from the fields of the API's `StackRequest`. No port is forwarded."""
        info = create_stack(self._transport, body_of(request), request_id, confirm=confirm)
        return self._open(info, None, delete_on_exit=True)

    @runtime.opener
    def connect(self, stack: str) -> Stack:
        """Find a stack by ID or name."""
        info = self._transport.call(StackInfo, "GET", f"/stacks/{segment(stack)}")
        return self._open(info, None, delete_on_exit=False)

    def list(self, *, include_ended: bool = False) -> builtins.list[StackInfo]:
        """List stacks, newest first."""
        return self._transport.pages(StackInfo, "/stacks", include_ended=include_ended)
