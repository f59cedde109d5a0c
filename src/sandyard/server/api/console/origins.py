"""Keeps other sites' pages, and sandboxes' pages on other ports of this host, away from the console."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import Scope

from sandyard.server.control.admission.identity import denied

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_ALWAYS = [
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
FOR_FILES = [(b"content-security-policy", _POLICY.encode()), (b"cache-control", b"no-cache"), *_ALWAYS]
FOR_DATA = [
    (b"content-security-policy", b"sandbox; default-src 'none'; frame-ancestors 'none'"),
    (b"cache-control", b"no-store"),
    *_ALWAYS,
]


def _name_in(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check_host(scope: Scope, names: Collection[str]) -> None:
    """Refuse an unknown host name, since any site can point its own at loopback. TLS gives that away by itself."""
    if scope["scheme"] == "https" or not _is_loopback((scope.get("server") or [""])[0]):
        return
    name = _name_in(Headers(scope=scope).get("host", ""))
    if not _is_loopback(name) and name not in names:
        advice = "open it at 127.0.0.1, or add that name to server.console_hosts"
        raise denied("host", f"the console does not answer to the name {name[:80]!r}; {advice}")


def check_origin(scope: Scope) -> None:
    """Refuse another origin's request. SameSite is not enough, since every port of a host is one site."""
    headers = Headers(scope=scope)
    origin = headers.get("origin")
    is_ours = origin is None or origin.partition("://")[2] == headers.get("host")
    if not is_ours or headers.get("sec-fetch-site", "same-origin") != "same-origin":
        advice = "a proxy in front must pass the Host header on unchanged"
        raise denied("origin", f"only the console's own pages can send this; {advice}")


def is_secure(scope: Scope) -> bool:
    """Return whether the browser uses HTTPS, to this server or to a proxy in front of it."""
    return scope["scheme"] == "https" or Headers(scope=scope).get("origin", "").startswith("https://")
