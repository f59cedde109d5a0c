"""Calls from one server to another. They are signed with the secrets.key that all of them have."""

import asyncio
import hmac
import ssl
import time
from collections.abc import AsyncIterable, Callable
from pathlib import Path
from urllib.parse import quote, unquote

import httpx2
from starlette.types import Scope

from sandyard.gateway import upstream
from sandyard.images.manifests import Descriptor
from sandyard.model.image import ImageError
from sandyard.server.keyring import unauthenticated
from sandyard.server.listening import PEER_BLOBS, PEER_HEADER
from sandyard.store.nodes import Node
from sandyard.streams import Stream, Tls

_SIGNED = b"authorization", b"idempotency-key", b"sandyard-tenant"
_LASTS = 300
_CONNECT_TIMEOUT, _BLOB_TIMEOUT = 3, 30

Headers = list[tuple[bytes, bytes]]


def target_of(scope: Scope) -> bytes:
    return bytes(scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b""))


def _trusting(certificate: str | None) -> ssl.SSLContext:
    """The very certificate that the node has put on record, whichever names it has."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if certificate:
        context.load_verify_locations(cadata=certificate)
    return context


class Peers:
    """It is also the source of the blobs that this home lacks."""

    def __init__(self, node: str, derive: Callable[..., bytes], everyone: Callable[[], dict[str, Node]]) -> None:
        self._node, self._derive, self._everyone = node, derive, everyone
        self._clients: dict[str | None, httpx2.AsyncClient] = {}

    def _signature(self, node: str, method: str, target: bytes, headers: Headers, claim: str) -> str:
        values = (dict(headers).get(name, b"").hex() for name in _SIGNED)
        return self._derive("peer", node, method, target.hex(), claim, *values).hex()

    def verify(self, scope: Scope, given: bytes) -> str:
        """The name of the admin who called on the other home's socket. It is empty for a caller with a key."""
        claim, _, signature = given.decode("latin-1").rpartition(" ")
        wanted = self._signature(self._node, scope["method"], target_of(scope), scope["headers"], claim)
        moment, _, admin = claim.partition(" ")
        if (
            not hmac.compare_digest(signature.encode("latin-1"), wanted.encode())
            or abs(time.time() - int(moment)) > _LASTS
        ):
            message = "this call is not from a server that meant this one; check each one's --advertise and clock"
            raise unauthenticated("bad_peer", message)
        return unquote(admin)

    async def send(
        self,
        node: Node,
        method: str,
        target: bytes,
        headers: Headers,
        *,
        admin: str,
        body: bytes | AsyncIterable[bytes] = b"",
        patience: float | None = None,
    ) -> httpx2.Response:
        """Raises `httpx2.TransportError`."""
        if not node.url:
            raise httpx2.ConnectError("it was started without --listen")
        if node.certificate not in self._clients:
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=64)
            self._clients[node.certificate] = httpx2.AsyncClient(
                verify=_trusting(node.certificate), trust_env=False, limits=limits
            )
        claim = f"{int(time.time())} {quote(admin)}"
        signed = [
            *headers,
            (PEER_HEADER, f"{claim} {self._signature(node.id, method, target, headers, claim)}".encode()),
        ]
        extensions = {"target": target, "timeout": httpx2.Timeout(patience, connect=_CONNECT_TIMEOUT).as_dict()}
        request = httpx2.Request(method, node.url, headers=signed, content=body, extensions=extensions)
        return await self._clients[node.certificate].send(request, stream=True)

    async def connect(self, node: Node) -> Stream:
        """For what is no call of ours, and carries its own proof. Raises `OSError`."""
        if not node.url:
            raise ConnectionError(f"the server {node.name} was started without --listen")
        url = httpx2.URL(node.url)
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            plain = await upstream.connect(
                await upstream.resolve(url.host), url.port or (80, 443)[url.scheme == "https"], None
            )
        return Tls(plain, _trusting(node.certificate), url.host) if url.scheme == "https" else plain

    async def manifest(self, digest: str | None) -> bytes:
        raise ImageError("not_found", "other servers hand out only blobs")

    async def _copy(self, node: Node, digest: str, path: Path) -> bool:
        answer = await self.send(
            node, "GET", f"{PEER_BLOBS}/{digest}".encode(), [], admin="a server", patience=_BLOB_TIMEOUT
        )
        try:
            if answer.status_code == 200:
                with path.open("wb") as file:
                    async for piece in answer.aiter_raw():
                        file.write(piece)
            return answer.status_code == 200
        finally:
            await answer.aclose()

    async def fetch(self, blob: Descriptor, path: Path, on_size: Callable[[int], None]) -> None:
        silent = []
        for node in (node for node in self._everyone().values() if node.id != self._node):
            try:
                if not node.alive:
                    silent.append(node.name)
                elif await self._copy(node, blob.digest, path):
                    return
            except httpx2.TransportError:
                silent.append(node.name)
        advice = f"start the server {' or '.join(silent)}" if silent else "make it again"
        raise ImageError(
            "unreachable" if silent else "not_found", f"no server that answers has its image's files; {advice}"
        )

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()
