"""Sets up the `e2b` SDK's connections, with nothing taken from its own variables."""

from collections.abc import Mapping
from functools import cache

from e2b.api import connection_retries, max_connections, pool_idle_timeout, pool_max_idle_per_host
from e2b.api.client_async import ConnectionRetryTransport
from e2b.connection_config import ConnectionConfig
from pyqwest import HTTPTransport, Proxy, Transport

CALL_TIMEOUT = 60


@cache
def transport_through(proxy: str | None) -> Transport:
    """Return the one pool for that proxy, or for direct connections. It is tuned as the SDK's own is, but that
    would send even a call to loopback through HTTP_PROXY, with the key."""
    # pyqwest ignores the environment only when it has a proxy, so a direct pool gets one that exempts every host.
    route = Proxy(proxy) if proxy else Proxy("http://unused.invalid", no_proxy="*,0.0.0.0/0,::/0")
    pool = HTTPTransport(
        proxy=route,
        use_system_dns=True,
        tls_include_system_certs=True,
        follow_redirects=False,
        pool_idle_timeout=pool_idle_timeout,
        pool_max_idle_per_host=pool_max_idle_per_host,
        max_connections_per_address=max_connections,
    )
    return ConnectionRetryTransport(pool, max_retries=connection_retries)


def settings(url: str, key: str, headers: Mapping[str, str], *, for_sandbox: bool = False) -> ConnectionConfig:
    """Set all that the SDK would otherwise take from the E2B_ variables, which may lead to this very server."""
    return ConnectionConfig(
        api_url=url,
        sandbox_url=url,
        domain="unused.invalid",
        api_key=key,
        debug=False,
        http_version="2",
        retries=0,
        request_timeout=CALL_TIMEOUT,
        headers=None if for_sandbox else dict(headers),
        extra_sandbox_headers=dict(headers) if for_sandbox else None,
    )
