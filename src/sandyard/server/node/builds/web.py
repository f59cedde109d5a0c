"""Makes an ADD's connections from within one of the build's sandboxes, as a command there would.

So the server reaches only what that sandbox's gateway lets through, after a redirect too.
"""

import asyncio
import base64
import struct
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import cast
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import h11

from sandyard.backends.contract import Networked
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.plane import PlaneLostError
from sandyard.model.secrets import as_line
from sandyard.server.gateway import upstream
from sandyard.server.node.builds.remotes import shown, target_of
from sandyard.server.node.builds.running import advice_for
from sandyard.server.node.connection import SandboxConnection
from sandyard.streams import Stream, Tls, Wrapped
from sandyard.version import __version__

MAX_REDIRECTS = 10
MAX_SILENCE = 120

_RESOLVER = IPv4Address("127.0.0.53")

Headers = Mapping[str, bytes]


def failure(url: str, why: object) -> SandyardError:
    return SandyardError(ErrorCode.PARTIAL_FAILURE, "step_failed", f"{shown(url)} could not be fetched: {why}")


def authorization(secrets: Mapping[str, bytes], kind: str, suffix: str) -> Headers:
    """Return the header that the secrets with BuildKit's names give, such as HTTP_AUTH_TOKEN_example.org."""
    if header := secrets.get(f"{kind}_AUTH_HEADER{suffix}"):
        return {"authorization": as_line(header)}
    if not (token := as_line(secrets.get(f"{kind}_AUTH_TOKEN{suffix}", b""))):
        return {}
    basic = b"Basic " + base64.b64encode(b"x-access-token:" + token)
    return {"authorization": basic if kind == "GIT" else b"Bearer " + token}


class _Patient(Wrapped):
    async def read(self) -> bytes:
        async with asyncio.timeout(MAX_SILENCE):
            return await super().read()


@dataclass(frozen=True)
class Response:
    url: str  # after any redirects
    status: int
    headers: dict[str, str]
    body: AsyncGenerator[bytes]


async def _event(client: h11.Connection, stream: Stream) -> object:
    while (event := client.next_event()) is h11.NEED_DATA or isinstance(event, h11.InformationalResponse):
        if event is h11.NEED_DATA:
            client.receive_data(await stream.read())
    return event


async def _exchange(stream: Stream, url: str, headers: Headers, body: bytes | None) -> Response:
    parts, client = urlsplit(url), h11.Connection(h11.CLIENT)
    sent = {"host": parts.netloc.rpartition("@")[2].encode("idna"), "user-agent": f"sandyard/{__version__}".encode()}
    if parts.username:
        login = unquote_to_bytes(parts.username) + b":" + unquote_to_bytes(parts.password or "")
        sent["authorization"] = b"Basic " + base64.b64encode(login)
    sent |= {**headers, "content-length": b"%d" % len(body)} if body else headers
    path = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe="%/?&=:@+,;!$'()*[]~")
    try:
        request = h11.Request(
            method="POST" if body else "GET",
            target=path,
            headers=[(name.encode(), value) for name, value in sent.items()],
        )
    except h11.LocalProtocolError:  # its message would quote the header
        raise failure(url, "its host, or the secret that is its login, cannot go into a header") from None
    await stream.write(client.send(request) + (client.send(h11.Data(body)) if body else b""))
    if not isinstance(answer := await _event(client, stream), h11.Response):
        raise ConnectionResetError

    async def pieces() -> AsyncGenerator[bytes]:
        while isinstance(event := await _event(client, stream), h11.Data):
            yield bytes(event.data)

    received = {name.decode(): value.decode("latin-1") for name, value in answer.headers}
    return Response(url, answer.status_code, received, pieces())


class Web:
    """`start` makes the sandbox, which happens only once a connection is needed."""

    def __init__(self, start: Callable[[], Awaitable[SandboxConnection]]) -> None:
        self._start = start
        self._connection: SandboxConnection | None = None

    @contextmanager
    def explained(self, url: str) -> Iterator[None]:
        """Turn a failure of the network into that of the step."""
        try:
            yield
        except SandyardError:
            raise
        except (OSError, PlaneLostError, h11.RemoteProtocolError) as error:
            if isinstance(error, OSError) and error.filename:  # it is this host's disk
                raise
            if self._connection and self._connection.denials:
                raise failure(url, advice_for([*self._connection.denials][-1])) from None
            if self._connection and self._connection.plane.closed:
                raise failure(
                    url, "its sandbox has ended; if it ran out of time, give a longer --step-timeout"
                ) from None
            if isinstance(error, OSError) and not isinstance(error, ConnectionResetError | BrokenPipeError):
                raise failure(url, upstream.in_words(error)) from None
            raise failure(url, "its server refused the connection, or broke it off") from None

    async def _address(self, plane: Networked, name: str) -> IPv4Address:
        question = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        with closing(_Patient(await plane.dial(_RESOLVER, 53, udp=True))) as resolver:
            await resolver.write(struct.pack(">6H", 1, 0x100, 1, 0, 0, 0) + question + b"\0\0\1\0\1")
            answer = await resolver.read()
        if answer[6:8] != b"\0\1":
            raise OSError(f"the name {name} was not found")
        return IPv4Address(answer[-4:])

    @asynccontextmanager
    async def connected(self, url: str) -> AsyncIterator[Stream]:
        target = target_of(url)
        assert target.port
        if not self._connection:
            self._connection = await self._start()
            self._connection.record.require("gateway")
            await self._connection.wait_for_network()
        plane = cast(Networked, self._connection.plane)
        address = target.addresses.network_address if target.addresses else await self._address(plane, target.name)
        with closing(_Patient(await plane.dial(address, target.port))) as stream:
            if urlsplit(url).scheme != "https":
                yield stream
                return
            await (secure := Tls(stream, upstream.authorities(), target.name or str(address))).handshake()
            yield secure

    @asynccontextmanager
    async def request(self, url: str, headers: Headers, body: bytes | None = None) -> AsyncIterator[Response]:
        """Yield a successful answer to a GET, or with a `body` to a POST. A login goes only where it was meant for."""
        at = url
        for _ in range(MAX_REDIRECTS + 1):
            if not is_same_site(at, url):
                headers = {name: value for name, value in headers.items() if name != "authorization"}
            async with self.connected(at) as stream:
                response = await _exchange(stream, at, headers, body)
                if response.status == 200:
                    yield response
                    return
            if response.status not in (301, 302, 303, 307, 308) or "location" not in response.headers:
                advice = "; if it needs a login, give that with --secret" * (response.status in (401, 403))
                raise failure(url, f"its server answered {response.status}{advice}")
            if urlsplit(at := urljoin(at, response.headers["location"])).scheme not in ("http", "https"):
                raise failure(url, "it redirects to an address that is not one of HTTP")
        raise failure(url, f"it redirects more than {MAX_REDIRECTS} times")


def is_same_site(one: str, other: str) -> bool:
    return (urlsplit(one).scheme, target_of(one)) == (urlsplit(other).scheme, target_of(other))
