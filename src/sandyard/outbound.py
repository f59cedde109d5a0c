"""The proxy and the certificate authorities that the environment names, for every HTTP client of Sandyard's.

Each HTTP library has rules of its own for these variables, so they are all told what to use.
"""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx2
import socksio

from sandyard.model.errors import invalid

PROXY_SCHEMES = "http", "https", "socks5", "socks5h"
_RESTART = "a server that is running keeps its old value until `sandyard server stop`"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def proxy_url(text: str) -> str:
    """Return a proxy's address with its scheme. Raises `ValueError`, which does not repeat a login in it."""
    url = text if "://" in text else f"http://{text}"
    if url.startswith("socks://"):  # as GNOME and many VPN clients write it
        url = url.replace("socks", "socks5", 1)
    with suppress(ValueError):
        if (parts := urlsplit(url)).scheme in PROXY_SCHEMES and parts.hostname and parts.port != 0:
            return url
    raise ValueError("write http://, https:// or socks5://, then [USER:PASSWORD@]HOST:PORT; percent-encode the login")


def without_login(proxy: str) -> str:
    return re.sub(r"^(\w+://)?.*@", r"\1", proxy, flags=re.DOTALL)


def exemptions() -> list[str]:
    """Return the entries of NO_PROXY."""
    return getproxies().get("no", "").replace(",", " ").split()


def _is_in_exempt_network(host: str) -> bool:
    for entry in exemptions():
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry, strict=False):
                return True
    return False


def is_exempt(url: str) -> bool:
    """Return whether NO_PROXY has the URL's host, domain or network. Loopback is exempt: a proxy's is not ours."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    return is_loopback(host) or bool(proxy_bypass(parts.netloc)) or _is_in_exempt_network(host)


def configured_proxy(scheme: str) -> str | None:
    """Return the proxy for `http` or `https`, whatever NO_PROXY says."""
    proxies = getproxies()
    name = scheme if proxies.get(scheme) else "all"
    if not (text := proxies.get(name)):
        return None
    try:
        proxy = proxy_url(text)
    except ValueError as error:
        raise invalid(f"{name.upper()}_PROXY is {without_login(text)[:200]}; {error}; {_RESTART}", "proxy") from None
    # With `socks5h` the proxy looks names up. The machine behind it often cannot.
    return proxy.replace("socks5", "socks5h", 1) if proxy.startswith("socks5:") else proxy


def proxy_for(url: str) -> str | None:
    """Return the proxy that leads to `url`, or None for a direct connection."""
    return None if is_exempt(url) else configured_proxy(urlsplit(url).scheme)


@contextmanager
def socks_errors() -> Iterator[None]:
    """Raise a broken SOCKS handshake as the failed connection that it is. httpx2 lets socksio's own error through."""
    try:
        yield
    except socksio.ProtocolError:
        raise httpx2.ConnectError("the SOCKS proxy hung up, or does not speak SOCKS5") from None


def authorities() -> ssl.SSLContext:
    """Return a new context that trusts SSL_CERT_FILE, or else SSL_CERT_DIR, or else the system's authorities."""
    file, folders = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if folders and not file and not any(map(os.path.isdir, folders.split(os.pathsep))):
        raise invalid(f"SSL_CERT_DIR names {folders}, which is no folder; correct it or unset it; {_RESTART}", "tls")
    try:
        return httpx2.create_ssl_context()
    except ssl.SSLError:
        why = "holds no certificate in PEM form"
    except OSError as error:
        why = f"cannot be read ({error.strerror})"
    raise invalid(f"SSL_CERT_FILE names {file}, which {why}; correct it or unset it; {_RESTART}", "tls")
