# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""HTTP to a URL, with TLS and proxies."""

import os
import ssl
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager

import httpx2

from sandyard.client.http import BrokenStreamError, NoConnectionError, RequestHead
from sandyard.outbound import authorities, proxy_for, socks_errors

from . import runtime


@contextmanager
def _translated() -> Iterator[None]:
    try:
        with socks_errors():
            yield
    except httpx2.TransportError as error:
        unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        kind = NoConnectionError if unsent else BrokenStreamError
        is_tls_refusal = unsent and "[SSL" in str(error) and "EOF" not in str(error)
        raise kind(error, permanent=is_tls_refusal or isinstance(error, httpx2.TimeoutException)) from error


def _client_for(url: httpx2.URL) -> httpx2.Client:
    """Load the certificate authorities only for HTTPS, so that a wrong SSL_CERT_FILE does not stop plain HTTP."""
    verify = authorities() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=32)
    transport = httpx2.HTTPTransport(verify=verify, proxy=proxy_for(str(url)), limits=limits)
    return httpx2.Client(transport=transport)


class UrlResponse:
    def __init__(self, response: httpx2.Response) -> None:
        self._response = response
        self.status = response.status_code

    def pieces(self) -> Generator[bytes]:
        with _translated():
            yield from self._response.iter_bytes()

    def close(self) -> None:
        with runtime.shielded():
            self._response.close()


class UrlClient:
    def __init__(self, base: str) -> None:
        self._base = base
        self._client: httpx2.Client | None = None
        self._owner = 0

    def send(self, head: RequestHead, content: bytes | Iterable[bytes]) -> UrlResponse:
        if self._client is None or self._owner != os.getpid():  # a forked child must not share connections
            self._client = _client_for(httpx2.URL(self._base))
            self._owner = os.getpid()
        timeout = httpx2.Timeout(head.write_timeout, read=head.read_timeout)
        url = self._base + head.target
        request = self._client.build_request(head.method, url, headers=head.headers, content=content, timeout=timeout)
        with _translated():
            return UrlResponse(self._client.send(request, stream=True))

    def close(self) -> None:
        if client := self._client:
            self._client = None
            with runtime.shielded():
                client.close()
