"""Opens, lists and closes previews. `hooks/previews.py` serves them."""

import math
import random
import socket
import time
from contextlib import closing, suppress

from sqlalchemy import Connection

from sandyard.model.access import Caller, Permission
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.network import Preview, PreviewRequest
from sandyard.model.sandbox import moment
from sandyard.server.control import transitions
from sandyard.server.control.admission.entitlements import denial
from sandyard.server.control.admission.identity import check_reach
from sandyard.server.control.admission.policy import Violation
from sandyard.server.control.admitting import Admission
from sandyard.server.control.config import ConfigFile, Fleet
from sandyard.server.control.idempotency import RequestContext, new_id
from sandyard.server.gateway.preview import PARAMETER
from sandyard.server.node.hooks.previews import PreviewsHook
from sandyard.server.node.runners import Runners
from sandyard.server.store import events, previews
from sandyard.server.store.database import Database
from sandyard.server.store.previews import PreviewRecord
from sandyard.server.store.records import SandboxRecord

MAX_PORTS = 32  # of one sandbox


def _info(hook: PreviewsHook, record: PreviewRecord, caller: Caller, host: str | None) -> Preview:
    may_enter = Permission.EXEC in caller.permissions
    token = None if record.public else hook.token(record, caller.key_id)
    url = hook.address.url(host, record.outer_port)
    if token:
        url += f"?{PARAMETER}={token}"
    return Preview(
        sandbox_id=record.sandbox_id,
        port=record.port,
        url=url if may_enter else None,
        token=token if may_enter else None,
        public=record.public,
        expires_at=moment(record.expires_at),
    )


class Previews:
    """In each method, `host` is the name under which the caller reaches this server."""

    def __init__(self, database: Database, config: ConfigFile, runners: Runners) -> None:
        self._database = database
        self._config = config
        self._runners = runners

    async def load(self) -> None:
        """Open the previews of this node's sandboxes, and close any other."""
        on_record = {record.sandbox_id for record in await self._database.run(previews.served_here)}
        served = {runner.id for runner in self._runners if runner.hook(PreviewsHook).open}
        for sandbox_id in on_record | served:
            await self._runners.of(sandbox_id).hook(PreviewsHook).reopen()

    def suspend(self) -> None:
        """Close them all until the next `load`."""
        for runner in self._runners:
            runner.hook(PreviewsHook).on_release()

    async def _find(self, caller: Caller, reference: str) -> tuple[SandboxRecord, PreviewsHook]:
        sandbox = await self._database.run(transitions.resolve, caller.tenant, reference)
        return sandbox, self._runners.of(sandbox.id).hook(PreviewsHook)

    def _listen(self, hook: PreviewsHook) -> socket.socket:
        """Take a port at random, since a browser remembers things about an origin."""
        allowed = self._config.last_good.server.preview_ports
        for port in random.sample(allowed, len(allowed)) if allowed else [0]:
            with suppress(OSError):
                return hook.address.listen(port)
        message = "no port is free for another preview; close one, or widen [server] preview_ports"
        raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "preview_ports", message, retryable=True)

    async def expose(
        self, context: RequestContext, reference: str, wanted: PreviewRequest, fleet: Fleet, host: str | None
    ) -> Preview:
        """Open a preview. It replaces an earlier one of that port, whose URL stops working."""
        caller = context.caller
        seen, hook = await self._find(caller, reference)

        def add(db: Connection, new: PreviewRecord) -> None:
            sandbox = transitions.load(db, seen.id)
            if sandbox.state.final or sandbox.state.starting:
                raise sandbox.info().unusable()
            sandbox.require("ports")
            if wanted.public and (rule := fleet.tenants[caller.tenant].no_public_previews):
                raise denial(Violation(rule, "a preview must be private"))
            previews.put(db, new)
            context.record(db, seen.id, result=new.id)
            kind = "public" if wanted.public else "private"
            events.add(db, sandbox, "port", f"port {wanted.port} has a {kind} preview", context.request_id)

        check_reach(caller, seen.id, seen.request)
        async with hook.changing:
            if len(hook.open.keys() - {wanted.port}) >= MAX_PORTS:
                message = f"sandbox {seen.id} has {MAX_PORTS} previews, which is the limit; close one"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "previews", message, retryable=True)
            with closing(self._listen(hook)) as listener:
                until = min(time.time() + wanted.ttl, caller.expires_at or math.inf)
                terms = listener.getsockname()[1], wanted.public, until, caller.key_id
                record = PreviewRecord(seen.id, wanted.port, new_id("pre_"), caller.tenant, *terms)
                info = _info(hook, record, caller, host)
                await Admission(context, record=seen).run(add, record)
                replaced = hook.open.get(wanted.port)
                hook.start(record, listener.dup())
            if replaced:
                await replaced.close()
            return info

    async def search(
        self, caller: Caller, reference: str, host: str | None, preview_id: str | None = None
    ) -> list[Preview]:
        sandbox, hook = await self._find(caller, reference)
        check_reach(caller, sandbox.id, sandbox.request)
        records = [hook.open[port].record for port in sorted(hook.open)]
        return [_info(hook, record, caller, host) for record in records if preview_id in (None, record.id)]

    async def close_port(self, context: RequestContext, reference: str, port: int) -> None:
        sandbox, hook = await self._find(context.caller, reference)

        def remove(db: Connection) -> None:
            context.record(db, sandbox.id)
            if opened:
                events.add(db, transitions.load(db, sandbox.id), "port", f"port {port} is closed", context.request_id)
            previews.remove(db, sandbox.id, port)

        async with hook.changing:
            opened = hook.open.get(port)
            await self._database.run(remove)
            if opened:
                await opened.close()
