"""Keeps a tenant's pull away from private addresses.

Every request of a pull passes through here, also those to a token service and those that follow a redirect. A name is
looked up once, and the connection goes to the very address that was checked, so a second answer cannot change it.
"""

import ssl
from collections.abc import Collection
from contextlib import suppress

import httpx2

from sandyard.model.image import ImageError
from sandyard.outbound import authorities, proxy_for
from sandyard.server.gateway import upstream
from sandyard.server.gateway.rules import is_public

_MAX_TRIED = 4  # of a name's addresses


def _refusal(url: httpx2.URL) -> ImageError:
    """Return the error for a private address. Naming the address would map the server's network."""
    message = (
        f"the pull leads to {url.netloc.decode()[:300]}, which has a private or loopback address; only the operator "
        "can allow that, by listing it and the image's registry in [images] private_registries"
    )
    return ImageError("denied", message)


async def check_public(registry: str) -> None:
    """Raise `ImageError` if a registry is known to have a private address."""
    with suppress(OSError, ValueError, httpx2.InvalidURL):
        url = httpx2.URL(f"https://{registry}")
        if not all(map(is_public, await upstream.resolve(url.raw_host.decode()))):
            raise _refusal(url)


class PublicTransport(httpx2.AsyncBaseTransport):
    """Connects only to public addresses. `named` has the hosts, with their ports, that may have any address. With
    `proxy_resolves`, a proxy is sent a host's name in place of its checked address, and a name that only the proxy
    knows is passed on."""

    def __init__(self, named: Collection[str], tls: ssl.SSLContext | None = None, *, proxy_resolves: bool) -> None:
        self._named, self._proxy_resolves = named, proxy_resolves
        self._tls = tls or authorities()
        # One for each name, since a connection's certificate was checked for only one of the names at its address.
        self._pools: dict[tuple[str, str | None], httpx2.AsyncHTTPTransport] = {}

    def _is_named(self, url: httpx2.URL) -> bool:
        netloc = url.netloc.decode()
        usual_port = 443 if url.scheme == "https" else 80
        return netloc in self._named or (url.port is None and f"{netloc}:{usual_port}" in self._named)

    async def _destinations(self, url: httpx2.URL, proxy: str | None) -> list[str]:
        if self._is_named(url):
            return [url.host]
        by_name = bool(proxy) and self._proxy_resolves
        try:
            addresses = await upstream.resolve(url.raw_host.decode())
        except (OSError, ValueError) as error:
            if by_name:
                return [url.host]
            advice = "; if only the proxy can look it up, the operator must set [network] proxy_resolves"
            raise httpx2.ConnectError("its name was not found" + (advice if proxy else "")) from error
        if not all(map(is_public, addresses)):
            raise _refusal(url)
        return [url.host] if by_name else [str(address) for address in addresses[:_MAX_TRIED]]

    async def _send(self, request: httpx2.Request, destination: str, proxy: str | None) -> httpx2.Response:
        name = request.url.raw_host.decode()
        if (name, proxy) not in self._pools:
            self._pools[name, proxy] = httpx2.AsyncHTTPTransport(verify=self._tls, proxy=proxy)
        pinned = httpx2.Request(
            request.method,
            request.url.copy_with(host=destination),
            headers=request.headers,
            stream=request.stream,
            extensions={**request.extensions, "sni_hostname": name},
        )
        return await self._pools[name, proxy].handle_async_request(pinned)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        if request.url.scheme not in ("http", "https") or not 0 <= (request.url.port or 0) < 65536:
            raise ImageError("unsupported", "its registry leads to an address that is not one of HTTP")
        proxy = proxy_for(str(request.url))
        *others, last = await self._destinations(request.url, proxy)
        for destination in others:
            with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                return await self._send(request, destination, proxy)
        return await self._send(request, last, proxy)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()
