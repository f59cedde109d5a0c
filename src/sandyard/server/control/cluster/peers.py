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

from sandyard.images.manifests import Descriptor
from sandyard.model.image import ImageError
from sandyard.server.control.cluster.membership import Membership
from sandyard.server.control.keyring import unauthenticated
from sandyard.server.gateway import upstream
from sandyard.server.store.nodes import Node
from sandyard.server.store.secrets_key import SecretsKey
from sandyard.streams import Stream, Tls

PEER_HEADER = b"sandyard-peer"
PEER_BLOBS = "/peer/blobs"

_SIGNED = b"authorization", b"idempotency-key", b"sandyard-tenant"
_TTL = 300
_CONNECT_TIMEOUT, _BLOB_TIMEOUT = 3, 30

Headers = list[tuple[bytes, bytes]]


def target_of(scope: Scope) -> bytes:
    return bytes(scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b""))


def _trusting(certificate: str | None) -> ssl.SSLContext:
    """Return a TLS context that trusts only the certificate which a node has put on record, whatever its names."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if certificate:
        context.load_verify_locations(cadata=certificate)
    return context


class Peers:
    """Calls the other servers, and fetches from them the blobs that this home lacks."""

    def __init__(self, node: str, key: SecretsKey, membership: Membership) -> None:
        self._node = node
        self._key = key
        self._membership = membership
        self._clients: dict[str | None, httpx2.AsyncClient] = {}

    def _signature(self, node: str, method: str, target: bytes, headers: Headers, claim: str) -> str:
        values = (dict(headers).get(name, b"").hex() for name in _SIGNED)
        return self._key.derive("peer", node, method, target.hex(), claim, *values).hex()

    def verify(self, scope: Scope, given: bytes) -> str:
        """Check a peer's signature. Return the admin who called on its socket, or "" for a caller with a key."""
        claim, _, signature = given.decode("latin-1").rpartition(" ")
        wanted = self._signature(self._node, scope["method"], target_of(scope), scope["headers"], claim)
        moment, _, admin = claim.partition(" ")
        is_genuine = hmac.compare_digest(signature.encode("latin-1"), wanted.encode())
        if not is_genuine or abs(time.time() - int(moment)) > _TTL:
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
        timeout: float | None = None,
    ) -> httpx2.Response:
        """Send a signed request, or raise `httpx2.TransportError`."""
        if not node.url:
            raise httpx2.ConnectError("it was started without --listen")
        if node.certificate not in self._clients:
            limits = httpx2.Limits(max_connections=None, max_keepalive_connections=64)
            tls = _trusting(node.certificate)
            self._clients[node.certificate] = httpx2.AsyncClient(verify=tls, trust_env=False, limits=limits)
        claim = f"{int(time.time())} {quote(admin)}"
        signature = self._signature(node.id, method, target, headers, claim)
        signed = [*headers, (PEER_HEADER, f"{claim} {signature}".encode())]
        extensions = {"target": target, "timeout": httpx2.Timeout(timeout, connect=_CONNECT_TIMEOUT).as_dict()}
        request = httpx2.Request(method, node.url, headers=signed, content=body, extensions=extensions)
        return await self._clients[node.certificate].send(request, stream=True)

    async def connect(self, node: Node) -> Stream:
        """Open a plain connection, for traffic that carries its own credentials, or raise `OSError`."""
        if not node.url:
            raise ConnectionError(f"the server {node.name} was started without --listen")
        url = httpx2.URL(node.url)
        default_port = 443 if url.scheme == "https" else 80
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            plain = await upstream.connect(await upstream.resolve(url.host), url.port or default_port)
        return Tls(plain, _trusting(node.certificate), url.host) if url.scheme == "https" else plain

    async def manifest(self, digest: str | None) -> bytes:
        raise ImageError("not_found", "other servers hand out only blobs")

    async def _copy(self, node: Node, digest: str, path: Path) -> bool:
        target = f"{PEER_BLOBS}/{digest}".encode()
        answer = await self.send(node, "GET", target, [], admin="a server", timeout=_BLOB_TIMEOUT)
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
        for node in (node for node in self._membership.nodes.values() if node.id != self._node):
            try:
                if not node.alive:
                    silent.append(node.name)
                elif await self._copy(node, blob.digest, path):
                    return
            except httpx2.TransportError:
                silent.append(node.name)
        advice = f"start the server {' or '.join(silent)}" if silent else "make it again"
        message = f"no server that answers has its image's files; {advice}"
        raise ImageError("unreachable" if silent else "not_found", message)

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()
