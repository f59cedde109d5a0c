"""Passes a call on to the server that has its sandbox, dataset or volume, so that a client can call any of them."""

import asyncio
import json
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass

import httpx2
from fastapi import Request, Response
from sqlalchemy import Connection
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from sandyard.lifecycle.reconciler import Reconciler
from sandyard.model.errors import SandyardError
from sandyard.model.request import SandboxRequest
from sandyard.server.listening import CUT, FROM_PEER
from sandyard.server.membership import PULSE, Membership
from sandyard.server.peers import Peers, target_of
from sandyard.store import datasets, nodes, sandboxes
from sandyard.store.database import Database
from sandyard.store.nodes import Node
from sandyard.store.records import SandboxRecord

_OF_ONE_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"upgrade", b"te"}
_WITH_MOUNTS = "/v1/sandboxes", "/v1/dry-run"


@dataclass(frozen=True)
class _Owner:
    node: Node
    of: str
    for_good: bool

    def unreachable(self, why: str) -> SandyardError:
        return self.node.unreachable(self.of, why, for_good=self.for_good)


async def _subject(call: Request) -> tuple[str, str] | None:
    """The kind and the name of what the call is about, if that is something that one node keeps."""
    for kind in ("sandbox", "dataset", "volume"):
        if kind in call.path_params:
            return kind, call.path_params[kind]
    if call.method == "POST" and call.scope["path"] in _WITH_MOUNTS:
        with suppress(ValueError, RecursionError):  # the route says what is wrong with it
            asked = SandboxRequest.model_validate(json.loads(await call.body()))
            if asked.datasets or asked.volumes:
                return ("dataset", asked.datasets[0].name) if asked.datasets else ("volume", asked.volumes[0].name)
    return None


class _Relayed(Response):
    """Any trouble cuts the caller's connection, just as if it had called the other server itself."""

    def __init__(self, answer: httpx2.Response | None, watch: Callable[[Receive], "asyncio.Task[None]"]) -> None:
        self._answer, self._watch = answer, watch
        self.background = None

    async def _pass_on(self, answer: httpx2.Response, send: Send) -> None:
        headers = [(name, value) for name, value in answer.headers.raw if name.lower() not in _OF_ONE_HOP]
        await send({"type": "http.response.start", "status": answer.status_code, "headers": headers})
        async for piece in answer.aiter_raw():
            await send({"type": "http.response.body", "body": piece, "more_body": True})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if answer := self._answer:
            passing = asyncio.create_task(self._pass_on(answer, send))
            try:
                if await _finishes(passing, self._watch(receive)) and not passing.exception():
                    await send({"type": "http.response.body", "body": b""})
                    return
            finally:
                await answer.aclose()
        scope[CUT]()
        await _until_gone(receive)


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _finishes(work: "asyncio.Task[object]", trouble: "asyncio.Task[None]") -> bool:
    """Before the trouble comes."""
    try:
        await asyncio.wait([work, trouble], return_when=asyncio.FIRST_COMPLETED)
        return work.done()
    finally:
        work.cancel()
        trouble.cancel()
        await asyncio.gather(work, trouble, return_exceptions=True)


class Forwarder:
    def __init__(self, database: Database, reconciler: Reconciler, membership: Membership, peers: Peers) -> None:
        self._database, self._reconciler, self._membership, self._peers = database, reconciler, membership, peers

    def _owner(self, db: Connection, tenant: str, kind: str, name: str) -> _Owner | SandboxRecord | None:
        """None if this server can answer, and a sandbox if it can once it has taken that over."""
        if kind == "sandbox":
            record = sandboxes.resolve(db, tenant, name)
            if not record or record.is_history or record.node == self._database.node:
                return None
            if self._reconciler.leases.may_take(db, record):
                return record
            node, for_good = record.node, record.pinned
        else:
            found = (datasets.find if kind == "dataset" else datasets.find_volumes)(db, tenant=tenant, name=name)
            if not found or found[0].node == self._database.node:
                return None
            node, for_good = found[0].node, True
        return _Owner(known, f"{kind} {name}", for_good) if (known := nodes.everyone(db).get(node)) else None

    async def _until_down(self, node: Node) -> None:
        """A server that is frozen or cut off leaves its connections open."""
        while True:
            await asyncio.sleep(2 * PULSE)
            if not ((known := self._membership.nodes.get(node.id)) and known.alive):
                return

    def _watcher(self, node: Node) -> Callable[[Receive], "asyncio.Task[None]"]:
        async def watch(receive: Receive) -> None:
            await _finishes(asyncio.create_task(_until_gone(receive)), asyncio.create_task(self._until_down(node)))

        return lambda receive: asyncio.create_task(watch(receive))

    async def _pass_on(self, call: Request, node: Node) -> Response:
        """Raises if nothing was sent."""
        scope, caller = call.scope, call.scope["caller"]
        headers = [(name, value) for name, value in scope["headers"] if name not in _OF_ONE_HOP]

        async def pieces() -> AsyncIterator[bytes]:
            async for piece in call.stream():
                yield piece

        has_body = "transfer-encoding" in call.headers or call.headers.get("content-length", "0") != "0"
        body: bytes | AsyncIterable[bytes] = pieces() if has_body else b""
        admin = "" if caller.key_id else caller.owner
        sending = asyncio.create_task(
            self._peers.send(node, call.method, target_of(scope), headers, admin=admin, body=body)
        )
        answer = None
        if await _finishes(sending, asyncio.create_task(self._until_down(node))):
            try:
                answer = sending.result()
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                raise
            except (httpx2.TransportError, ClientDisconnect):
                pass
        return _Relayed(answer, self._watcher(node))

    async def _elsewhere(self, tenant: str, kind: str, name: str) -> _Owner | None:
        """Takes a sandbox over, if it can."""
        if kind == "sandbox" and self._membership.has_leases and self._reconciler.planes.get(name):
            return None
        while isinstance(owner := await self._database.run(self._owner, tenant, kind, name), SandboxRecord):
            await self._reconciler.leases.take(owner.id)
            self._reconciler.advance(owner.id)
        return owner

    async def holder(self, tenant: str, sandbox_id: str) -> Node | None:
        """None if it is this server."""
        if (owner := await self._elsewhere(tenant, "sandbox", sandbox_id)) and not owner.node.alive:
            raise owner.unreachable("is down")
        return owner.node if owner else None

    async def answer(self, call: Request) -> Response | None:
        """None if the call is for this server."""
        subject, began = await _subject(call), time.monotonic()
        while subject and (owner := await self._elsewhere(call.scope["caller"].tenant, *subject)):
            if not owner.node.alive or call.scope.get(FROM_PEER):
                raise owner.unreachable("has just taken it over" if owner.node.alive else "is down")
            try:
                return await self._pass_on(call, owner.node)
            except httpx2.TransportError as error:
                if owner.for_good or not owner.node.url or time.monotonic() > began + owner.node.lease + 4 * PULSE:
                    raise owner.unreachable(f"this one cannot reach ({error or 'no answer'})") from None
            await asyncio.sleep(PULSE / 2)
        return None
