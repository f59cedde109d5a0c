# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Brings a Compose project up: reads it, builds its images, listens on its ports and creates its stack."""

import socket
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from sandyard.client import stack_requests
from sandyard.client._sync.forwards import Forwards, listen
from sandyard.client.arguments import given
from sandyard.client.endpoint import request_id_or_new, segment
from sandyard.client.stack_requests import ProjectOptions, Sources, UpOptions
from sandyard.compose.mounts import Binds
from sandyard.compose.plan import Forward, StackPlan
from sandyard.compose.project import Project
from sandyard.compose.translating import plan_stack
from sandyard.model.capabilities import BackendInfo
from sandyard.model.catalog import BuildOptions
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.image import Reference
from sandyard.model.sandbox import Receipt
from sandyard.model.stack import StackDryRun, StackInfo, StackOptions

from . import runtime
from .images import Images
from .transport import Transport


def _listen_for(service: str, forward: Forward, *, anywhere: bool) -> socket.socket:
    advice = f'the service {service} publishes it, so free it, or pass --ports any (ports="any") for another one'
    *others, last = [0] if anywhere or not forward.published else forward.published
    for port in others:
        with suppress(SandyardError):
            return listen(port, advice)
    return listen(last, advice)


def _listen_again(info: StackInfo) -> Iterator[tuple[str, int, socket.socket]]:
    """Listen on the ports of a stack that an earlier call made, unless that call still does."""
    for name, service in info.services.items():
        for port in service.ports:
            with suppress(SandyardError):
                if port.published:
                    yield name, port.target, listen(port.published, "")


def create_stack(transport: Transport, body: Mapping[str, Any], request_id: str | None, *, confirm: bool) -> StackInfo:
    """Create a stack, and wait until it is ready. Interrupting or cancelling this deletes it."""
    may_be_repeat, began = request_id is not None, time.time()
    options = {"body": body, "request_id": request_id_or_new(request_id)}

    def post(wait: float) -> StackInfo:
        query = {"wait": wait, "confirm": confirm or None}
        return transport.call(StackInfo, "POST", "/stacks", query=query, **options)

    try:
        info = post(transport.long_poll)
        while info.state.starting:  # a repeat waits on, and raises if the start has failed
            info = (post(transport.long_poll)).model_copy(update={"replayed": info.replayed})
    except SandyardError:
        raise
    except BaseException:
        # The request may or may not have arrived. Repeating it settles that, and gives the ID.
        with runtime.shielded(), suppress(SandyardError):
            info = post(0)
            if not may_be_repeat or info.created_at.timestamp() >= began:  # or else an earlier call made it
                ending = {"query": {"outcome": "cancelled"}, "no_timeout": True}
                transport.change(StackInfo, "DELETE", f"/stacks/{segment(info.id)}", None, **ending)
        raise
    if info.state.final:
        raise info.unusable()
    return info


@dataclass
class Composing:
    """One project on its way up."""

    _transport: Transport
    _options: UpOptions
    project: Project
    plan: StackPlan
    _body: dict[str, Any]

    @classmethod
    def of(cls, transport: Transport, sources: Sources, options: UpOptions) -> "Composing":
        def only(kind: Any) -> Any:
            return {key: value for key, value in options.items() if key in kind.__annotations__}

        for key in sorted(options.keys() - UpOptions.__annotations__.keys()):
            raise invalid(f"a stack has no option {key!r}; its services' settings belong in the Compose file")
        for key, choices in (("binds", ("share", "copy", "either")), ("ports", ("published", "any", "none"))):
            if options.get(key) not in (None, *choices):
                raise invalid(f"{key} cannot be {options.get(key)!r:.40}; write {' or '.join(choices)}")
        project = runtime.in_thread(stack_requests.project_of, sources, only(ProjectOptions))
        plan = runtime.in_thread(plan_stack, project, _binds(transport, project, options))
        body = runtime.in_thread(stack_requests.request_of, plan, only(StackOptions))
        return cls(transport, options, project, plan, body)

    def _warn(self, text: str) -> None:
        report: Callable[[str], object] = self._options.get("on_warning") or partial(warnings.warn, stacklevel=5)
        report(text)

    def dry_run(self) -> StackDryRun:
        with stack_requests.with_lines(self.project):
            return self._transport.call(StackDryRun, "POST", "/stacks/dry-run", body=self._body)

    def _get_images(self) -> None:
        """Build and pull what Compose would. A built image is named by its digest, which no other build can take."""
        options, images, stated = self._options, Images(self._transport), self._options.get("images") or {}
        usual = given(**{key: options.get(key) for key in ("network", "allow", "backend")})
        usual = {**usual, **(options.get("build") or {})}
        if any(service.build and name not in stated for name, service in self.plan.services.items()):
            self.dry_run()  # a refusal comes before the builds
        for name, service in self.plan.services.items():
            fields = self._body["services"][name]
            if name in stated:
                fields["image"] = stated[name]
            elif build := service.build:
                settings = cast(BuildOptions, usual | build.options)
                more = {"on_log": options.get("on_log"), "confirm": bool(options.get("confirm"))}
                with stack_requests.dockerfile_of(build) as file, stack_requests.building(name):
                    built = images.build(build.context, build.name, file=file, **more, **settings)  # type: ignore[arg-type]
                fields["image"] = f"{Reference.parse(build.name).name}@{built.digest}"
            elif service.pull_policy == "always":
                images.pull(fields["image"], arch=fields.get("arch"))
            elif service.pull_policy == "never":
                images.inspect(fields["image"], arch=fields.get("arch"))

    def _is_repeat(self) -> bool:
        """Return whether an earlier call with this request ID has made the stack, and so may hold its ports."""
        request_id = self._options.get("request_id")
        if not (request_id and any(service.forwards for service in self.plan.services.values())):
            return False
        try:
            return bool(self._transport.call(Receipt, "GET", f"/requests/{segment(request_id)}"))
        except SandyardError as error:
            if error.code != ErrorCode.NOT_FOUND:
                raise
            return False

    def up(self) -> tuple[StackInfo, Forwards | None]:
        options, ports, is_repeat = self._options, self._options.get("ports"), self._is_repeat()
        for text in self.plan.warnings:
            self._warn(text)
        with ExitStack() as unless_used:
            listeners = [
                (name, each.target, unless_used.enter_context(_listen_for(name, each, anywhere=ports == "any")))
                for name, service in self.plan.services.items()
                for each in (() if ports == "none" or is_repeat else service.forwards)
            ]
            stack_requests.note_ports(self._body, listeners)
            self._get_images()
            stack_requests.make_missing_folders(self.plan)
            with stack_requests.with_lines(self.project):
                confirm = bool(options.get("confirm"))
                info = create_stack(self._transport, self._body, options.get("request_id"), confirm=confirm)
            unless_used.pop_all()
        if is_repeat and ports != "none":
            listeners = [*_listen_again(info)]
        forwards = Forwards(self._transport.endpoint) if listeners else None
        for name, target, listener in listeners:
            assert forwards
            forwards.add(listener, info.services[name].sandbox.id, target)
        for text in stack_requests.unenforced_limits(self.plan, info):
            self._warn(text)
        return info, forwards


def _binds(transport: Transport, project: Project, options: UpOptions) -> Binds:
    """Return how this machine's files reach the services. Only a server on it can mount them."""
    if (wanted := options.get("binds")) in ("share", "copy") or not stack_requests.has_binds(project):
        return "copy" if wanted == "copy" else "share"
    backends = transport.pages(BackendInfo, "/backends") if transport.endpoint.home else []
    usable = (each.capabilities for each in backends if options.get("backend") in (None, each.name))
    if any(can.stacks and can.host_mounts and not can.problem for can in usable):
        return "share"
    return "copy" if wanted == "either" else "unshared"
