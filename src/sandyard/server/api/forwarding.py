"""Passes a call on to the server that has its sandbox, dataset or volume, so that a client can call any of them."""

import asyncio
import time
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import httpx2
from sqlalchemy import Connection
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandyard.model.errors import SandyardError
from sandyard.retrying import Backoff
from sandyard.server.api.scope import CUT, FROM_PEER
from sandyard.server.control.cluster.membership import HEARTBEAT_INTERVAL, Membership
from sandyard.server.control.cluster.peers import Peers, target_of
from sandyard.server.services import Services
from sandyard.server.store import datasets, nodes, sandboxes, stacks
from sandyard.server.store.nodes import Node
from sandyard.server.store.records import SandboxRecord
from sandyard.streams import Stream

_UNTIL_TAKEOVER = Backoff(first=HEARTBEAT_INTERVAL / 2, longest=HEARTBEAT_INTERVAL / 2)
_HOP_BY_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"upgrade", b"te"}


class Subject(NamedTuple):
    """What a call is about, if that is something that one node keeps."""

    kind: str  # sandbox, stack, dataset or volume
    name: str


@dataclass(frozen=True)
class _Owner:
    node: Node
    of: str
    pinned: bool

    def unreachable(self, why: str) -> SandyardError:
        return self.node.unreachable(self.of, why, pinned=self.pinned)


class _Relayed(Response):
    """Relays another server's answer. Any failure cuts the caller's connection, as if it had called that server."""

    def __init__(self, answer: httpx2.Response | None, until_down: Callable[[], Awaitable[None]]) -> None:
        self._answer, self._until_down = answer, until_down
        self.background = None

    async def _pass_on(self, answer: httpx2.Response, send: Send) -> None:
        headers = [(name, value) for name, value in answer.headers.raw if name.lower() not in _HOP_BY_HOP]
        await send({"type": "http.response.start", "status": answer.status_code, "headers": headers})
        async for piece in answer.aiter_raw():
            await send({"type": "http.response.body", "body": piece, "more_body": True})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if answer := self._answer:
            passing = asyncio.create_task(self._pass_on(answer, send))
            try:
                if await _finishes(passing, _until_gone(receive), self._until_down()) and not passing.exception():
                    await send({"type": "http.response.body", "body": b""})
                    return
            finally:
                await answer.aclose()
        scope[CUT]()
        await _until_gone(receive)


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _finishes(work: "asyncio.Task[object]", *aborts: Awaitable[None]) -> bool:
    """Wait until `work` or any of `aborts` ends, and cancel the rest. Return True if `work` finished."""
    tasks = [work, *map(asyncio.ensure_future, aborts)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return work.done()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass
class Forwarder:
    _services: Services
    _membership: Membership
    _peers: Peers

    @classmethod
    def of(cls, services: Services) -> "Forwarder | None":
        """Return None for a server that shares its database with no other."""
        return cls(services, services.membership, services.peers) if services.membership and services.peers else None

    def _owner(self, db: Connection, tenant: str, kind: str, name: str) -> _Owner | SandboxRecord | None:
        """Return the subject's owner, or None if that is this server, or a sandbox that this server can take over."""
        if kind == "sandbox":
            record = sandboxes.resolve(db, tenant, name)
            if not record or record.is_history or record.node == self._services.database.node:
                return None
            if self._services.leases.may_take(db, record):
                return record
            node, pinned = record.node, record.pinned
        elif kind == "stack":
            live = [record for record in stacks.resolve(db, tenant, name) if not record.is_history]
            if not live or live[0].node == self._services.database.node:
                return None
            node, pinned = live[0].node, True
        else:
            found = (datasets.find if kind == "dataset" else datasets.find_volumes)(db, tenant=tenant, name=name)
            if not found or found[0].node == self._services.database.node:
                return None
            node, pinned = found[0].node, True
        known = nodes.everyone(db).get(node)
        return _Owner(known, f"{kind} {name}", pinned) if known else None

    async def _until_down(self, node: Node) -> None:
        """Wait until a node is down, since a server that is frozen or cut off leaves its connections open."""
        while True:
            await asyncio.sleep(2 * HEARTBEAT_INTERVAL)
            if not ((known := self._membership.nodes.get(node.id)) and known.alive):
                return

    async def _pass_on(self, call: Request, node: Node) -> Response:
        """Forward a call. Raise `httpx2.TransportError` only if nothing was sent."""
        scope, caller = call.scope, call.scope["caller"]
        headers = [(name, value) for name, value in scope["headers"] if name not in _HOP_BY_HOP]

        has_body = "transfer-encoding" in call.headers or call.headers.get("content-length", "0") != "0"
        body: bytes | AsyncIterable[bytes] = call.stream() if has_body else b""
        admin = "" if caller.key_id else caller.owner
        request = self._peers.send(node, call.method, target_of(scope), headers, admin=admin, body=body)
        sending = asyncio.create_task(request)
        answer = None
        if await _finishes(sending, self._until_down(node)):
            try:
                answer = sending.result()
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                raise
            except (httpx2.TransportError, ClientDisconnect):
                pass
        return _Relayed(answer, lambda: self._until_down(node))

    async def _elsewhere(self, tenant: str, kind: str, name: str) -> _Owner | None:
        """Return the subject's owner if that is another server, after taking a sandbox over if that is possible."""
        if kind == "sandbox" and self._membership.has_leases and self._services.runners.connection(name):
            return None
        while isinstance(owner := await self._services.database.run(self._owner, tenant, kind, name), SandboxRecord):
            runner = self._services.runners.of(owner.id)
            await runner.take_lease()
            runner.advance()
        if owner and not owner.node.alive:
            raise owner.unreachable("is down")
        return owner

    async def connect(self, tenant: str, sandbox_id: str) -> Stream | None:
        """Connect to the server that has a sandbox, or return None if that is this one.

        This is for traffic to its ports, which `answer` cannot relay, since it may go on in any protocol.
        """
        owner = await self._elsewhere(tenant, "sandbox", sandbox_id)
        return await self._peers.connect(owner.node) if owner else None

    async def answer(self, call: Request, subject: Subject) -> Response | None:
        """Return the answer of the server that has the subject, or None if that is this one."""
        began = time.monotonic()

        async def attempt() -> Response | None:
            if not (owner := await self._elsewhere(call.scope["caller"].tenant, *subject)):
                return None
            if call.scope.get(FROM_PEER):
                raise owner.unreachable("has just taken it over")
            try:
                return await self._pass_on(call, owner.node)
            except httpx2.TransportError as error:
                takeover_by = began + owner.node.lease + 4 * HEARTBEAT_INTERVAL
                if owner.pinned or not owner.node.url or time.monotonic() > takeover_by:
                    raise owner.unreachable(f"this one cannot reach ({error or 'no answer'})") from None
                raise

        return await _UNTIL_TAKEOVER.retrying(httpx2.TransportError)(attempt)
