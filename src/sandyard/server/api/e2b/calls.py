"""One call of the E2B API, the forms of its answer, and what calls remember about each boot of a sandbox."""

import asyncio
import copy
import hashlib
import re
from collections import deque
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Self

from starlette.responses import Response
from starlette.types import Receive, Scope

from sandyard.concurrency import Tasks
from sandyard.model.access import Permission
from sandyard.model.errors import ErrorInfo
from sandyard.model.sandbox import BootInfo, SandboxLoad
from sandyard.server.api.call import Call, exact_query
from sandyard.server.api.e2b import errors, rpc
from sandyard.server.api.outputs import Stream, json_response
from sandyard.server.api.v1 import sandboxes
from sandyard.server.control.idempotency import new_id
from sandyard.server.control.settings import E2bSettings
from sandyard.server.services import Services

WAIT = 300  # E2B's clients cannot poll for an outcome, so each change waits as long as an operation allows


@dataclass
class StartedProcess:
    process_id: str
    tag: str | None = None
    config: dict[str, object] | None = None  # as the client sent it
    cursor: int = 0  # a client has been sent the output up to here


@dataclass
class Watcher:
    unread: list[object] = field(default_factory=list)
    error: ErrorInfo | None = None
    task: asyncio.Task[None] | None = None


@dataclass
class Boot:
    """This is kept in memory, and lost when the server restarts."""

    info: BootInfo
    preparing: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_prepared: bool = False
    has_bash: bool = True
    has_one_uid: bool = False  # then the account `user` gives only a home folder
    homes: dict[str, str] = field(default_factory=dict)  # by user name
    users: dict[str, str] = field(default_factory=dict)  # names by ID
    groups: dict[str, str] = field(default_factory=dict)
    processes: dict[int, StartedProcess] = field(default_factory=dict)  # by PID
    watchers: dict[str, Watcher] = field(default_factory=dict)
    samples: deque[SandboxLoad] = field(default_factory=lambda: deque(maxlen=720))


class E2bCall(Call):
    """The protocol has no request IDs, so an operation that is given this call gets a new one. See `idempotent`."""

    def __init__(
        self, scope: Scope, receive: Receive, services: Services, boots: dict[str, Boot], tasks: Tasks
    ) -> None:
        super().__init__(scope, receive, services)
        self._boots = boots  # by sandbox ID, and shared by all calls
        self.tasks = tasks

    @property
    def settings(self) -> E2bSettings:
        return self.services.config.recent().e2b

    @property
    def confirmed(self) -> bool:
        return self.headers.get("sandyard-confirm", "").lower() in ("yes", "true", "1")

    def query(self, name: str) -> str | None:
        return exact_query(self.scope).get(name)

    def for_lookup(self) -> Self:
        """Return this call with the permission `read`, for the look-ups that translating it takes.

        Each route has asked for its own permission, and a key that has only that one must be able to use the route.
        """
        other = copy.copy(self)
        other.caller = replace(self.caller, permissions=self.caller.permissions | {Permission.READ})
        return other

    async def boot_of(self, sandbox_id: str) -> Boot:
        """Return what is known of a boot. At each new one, forget the sandboxes that this server no longer has."""
        info = await sandboxes.describe_boot(self.for_lookup(), sandbox_id)
        boot = self._boots.get(sandbox_id)
        if not boot or boot.info.boot_id != info.boot_id:
            for gone in [each for each in self._boots if not self.services.runners.connection(each)]:
                del self._boots[gone]
            boot = self._boots[sandbox_id] = Boot(info)
        return boot

    def idempotent(self, suffix: str = "") -> Self:
        """Return this call under the request ID that its idempotency key stands for. Only a few calls can have one."""
        key = self.headers.get("idempotency-key") or new_id("req-")
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,119}", key):
            key = "e2b-" + hashlib.sha256(key.encode()).hexdigest()
        self.scope["request_id"] = key
        return self.with_request_id(key + suffix)

    def stream_of_frames(self, frames: AsyncGenerator[bytes], keepalive: object) -> Stream:
        heartbeat = self.services.config.last_good.server.heartbeat, rpc.frame(keepalive)
        return Stream(frames, rpc.STREAM, on_error=errors.last_frame, heartbeat=heartbeat)


def answer(body: object, status: int = 200, *, next_token: str | None = None) -> Response:
    return json_response(body, status, {"X-Next-Token": next_token} if next_token else None)
