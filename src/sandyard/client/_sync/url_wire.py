# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""HTTP to a URL, with TLS and proxies."""

import os
from collections.abc import Generator, Iterable, Iterator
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

    def pieces(self) -> Generator[bytes]:
        with _translated():
            yield from self._response.iter_bytes()

    def close(self) -> None:
        self._response.close()


class UrlWire:
    def __init__(self, base: str) -> None:
        self._base = base
        self._client: httpx2.Client | None = None
        self._owner = 0

    def send(self, head: Head, content: bytes | Iterable[bytes]) -> UrlAnswer:
        if self._client is None or self._owner != os.getpid():  # a forked child must not share connections
            try:
                self._client = httpx2.Client(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32))
            except OSError as error:
                raise invalid(f"cannot load the authorities in SSL_CERT_FILE ({error.strerror})", "tls") from None
            self._owner = os.getpid()
        timeout = httpx2.Timeout(head.write_timeout, read=head.read_timeout)
        url = self._base + head.target
        request = self._client.build_request(head.method, url, headers=head.headers, content=content, timeout=timeout)
        with _translated():
            return UrlAnswer(self._client.send(request, stream=True))

    def close(self) -> None:
        if client := self._client:
            self._client = None
            client.close()
