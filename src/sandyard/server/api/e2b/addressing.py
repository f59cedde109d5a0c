"""Tells an E2B call from one of ours, and finds the sandbox and the port that it is for."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from starlette.types import Scope

from sandyard.model.names import ID_PREFIX

# At E2B, a daemon and a code interpreter listen on these ports of each sandbox. Here the server answers for both.
ENVD = 49983
INTERPRETER = 49999

_IN_HOST = re.compile(rb"([0-9]{1,5})-(%s[0-9a-f]{16})(?:[.:].*)?" % ID_PREFIX.encode())
_CONTROL = re.compile(r"(/v[23]|/unstable)?/(sandboxes|snapshots|templates|volumes|secrets|default-templates)(/.*)?")
_WITHOUT_ADDRESS = "/files", "/health"


class Address(NamedTuple):
    sandbox_id: str
    port: int

    @property
    def is_served_here(self) -> bool:
        return self.port in (ENVD, INTERPRETER)


def route_prefix(port: int) -> str:
    """Return the start of the routes for one port. `E2bApi.identify` puts it before the path that a client sent."""
    return f"/{port}/{{sandbox}}"


def address_in(headers: Mapping[bytes, bytes]) -> Address | None:
    """Return the sandbox and the port that a request names. The headers' names must be in lower case."""
    if found := _IN_HOST.fullmatch(headers.get(b"host", b"").lower()):
        return Address(found[2].decode(), int(found[1]))
    sandbox_id = headers.get(b"e2b-sandbox-id")
    if sandbox_id is None:
        return None
    port = headers.get(b"e2b-sandbox-port", b"%d" % ENVD)
    return Address(sandbox_id.decode("latin-1")[:80], int(port) if port.isdigit() and len(port) < 6 else 0)


def is_for_a_port(head: bytes) -> bool:
    """Return whether a request's head is for a server inside a sandbox."""
    if ID_PREFIX.encode() not in head and b"2b-" not in head.lower():
        return False
    lines = (line.partition(b":") for line in head.split(b"\r\n")[1:])
    address = address_in({name.lower(): value.strip() for name, _, value in lines})
    return bool(address and not address.is_served_here)


def is_control(scope: Scope) -> bool:
    """Return whether a call is for E2B's control API. Some SDKs address a `connect` as they do a command."""
    address = address_in(dict(scope["headers"]))
    return (not address or address.port == ENVD) and bool(_CONTROL.fullmatch(scope["path"]))


def is_e2b(scope: Scope) -> bool:
    path = scope["path"]
    return bool(address_in(dict(scope["headers"])) or path in _WITHOUT_ADDRESS or _CONTROL.fullmatch(path))
