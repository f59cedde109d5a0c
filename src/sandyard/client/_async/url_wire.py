"""HTTP to a URL, with TLS and proxies."""

import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager

import httpx2

from sandyard.client.wire import BrokenStreamError, Head, NoConnectionError
from sandyard.model.errors import invalid


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except httpx2.TransportError as error:
        unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        kind = NoConnectionError if unsent else BrokenStreamError
        raise kind(
            error,
            hopeless=isinstance(error, httpx2.TimeoutException)
            or (unsent and "[SSL" in str(error) and "EOF" not in str(error)),
        ) from error


class UrlAnswer:
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response
        self.status = response.status_code

    async def pieces(self) -> AsyncGenerator[bytes]:
        with _translated():
            async for piece in self._response.aiter_bytes():
                yield piece

    async def aclose(self) -> None:
        await self._response.aclose()


class UrlWire:
    def __init__(self, base: str) -> None:
        self._base = base
        self._client: httpx2.AsyncClient | None = None
        self._owner = 0

    async def send(self, head: Head, content: bytes | AsyncIterable[bytes]) -> UrlAnswer:
        if self._client is None or self._owner != os.getpid():  # a forked child must not share connections
            try:
                self._client = httpx2.AsyncClient(
                    limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32)
                )
            except OSError as error:
                raise invalid(f"cannot load the authorities in SSL_CERT_FILE ({error.strerror})", "tls") from None
            self._owner = os.getpid()
        timeout = httpx2.Timeout(head.write_timeout, read=head.read_timeout)
        url = self._base + head.target
        request = self._client.build_request(head.method, url, headers=head.headers, content=content, timeout=timeout)
        with _translated():
            return UrlAnswer(await self._client.send(request, stream=True))

    async def aclose(self) -> None:
        if client := self._client:
            self._client = None
            await client.aclose()
