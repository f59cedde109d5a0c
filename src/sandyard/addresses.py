"""Parses a HOST:PORT address and listens on it."""

import os
import socket

from sandyard.model.errors import ErrorCode, SandyardError, invalid

BACKLOG = 1024


def listening_socket(address: str) -> socket.socket:
    """Listen on HOST:PORT. With no host it is loopback, and port 0 is any free port."""
    host, _, port = address.strip().rpartition(":")
    if "/" in host or not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise invalid(f"--listen {address[:80]!r}: write HOST:PORT, as in 127.0.0.1:8700 or [::]:8700", "listen")
    try:
        found = socket.getaddrinfo(host.strip("[]") or "127.0.0.1", int(port), type=socket.SOCK_STREAM)
        family, *_, where = min(found, key=lambda each: each[0] != socket.AF_INET)
        both = family == socket.AF_INET6 and where[0] == "::"
        return socket.create_server(where, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else error
        message = f"cannot listen on {address} ({why}); choose another"
        raise SandyardError(ErrorCode.UNAVAILABLE, "listen", message) from None


def url_of(listener: socket.socket, host: str | None = None, *, tls: bool = False) -> str:
    own, port = listener.getsockname()[:2]
    name = host or own
    return f"{'https' if tls else 'http'}://{f'[{name}]' if ':' in name else name}:{port}"
