"""Tells an E2B call from one of ours, and which sandbox and port it is for."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from starlette.types import Scope

from sandyard.model.names import ID_PREFIX

ENVD, INTERPRETER = 49983, 49999  # the ports that this server answers itself

_IN_HOST = re.compile(rb"([0-9]{1,5})-(%s[0-9a-f]{16})(?:[.:].*)?" % ID_PREFIX.encode())
_CONTROL = re.compile(r"(/v[23]|/unstable)?/(sandboxes|snapshots|templates|volumes|secrets|default-templates)(/.*)?")
_WITHOUT_ADDRESS = "/files", "/health"


class Address(NamedTuple):
    sandbox_id: str
    port: int

    @property
    def is_own(self) -> bool:
        return self.port in (ENVD, INTERPRETER)


def address_in(headers: Mapping[bytes, bytes]) -> Address | None:
    """`headers` has its names in lower case."""
    if found := _IN_HOST.fullmatch(headers.get(b"host", b"").lower()):
        return Address(found[2].decode(), int(found[1]))
    if (sandbox_id := headers.get(b"e2b-sandbox-id")) is None:
        return None
    port = headers.get(b"e2b-sandbox-port", b"%d" % ENVD)
    return Address(sandbox_id.decode("latin-1")[:80], int(port) if port.isdigit() and len(port) < 6 else 0)


def is_for_a_port(head: bytes) -> bool:
    """Whether a request's head is for a server inside a sandbox."""
    if ID_PREFIX.encode() not in head and b"2b-" not in head.lower():
        return False
    lines = (line.partition(b":") for line in head.split(b"\r\n")[1:])
    address = address_in({name.lower(): value.strip() for name, _, value in lines})
    return bool(address and not address.is_own)


def is_control(scope: Scope) -> bool:
    """Some SDKs address a `connect` as they do a command."""
    address = address_in(dict(scope["headers"]))
    return (not address or address.port == ENVD) and bool(_CONTROL.fullmatch(scope["path"]))


def is_e2b(scope: Scope) -> bool:
    path = scope["path"]
    return bool(address_in(dict(scope["headers"])) or path in _WITHOUT_ADDRESS or _CONTROL.fullmatch(path))
