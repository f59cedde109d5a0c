"""Tells whether a TCP connection on this machine's loopback was made by this user."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_TABLES = Path("/proc/net/tcp"), Path("/proc/net/tcp6")
_TRIES = 3  # the kernel can skip a row while other sockets close


def _as_in_table(address: tuple[str, int]) -> set[str]:
    """Format an address as /proc/net does. A client may also reach an IPv4 address from an IPv6 socket."""
    host, mapped = (int.from_bytes(each, sys.byteorder) for each in (socket.inet_aton(address[0]), b"\0\0\xff\xff"))
    return {f"{host:08X}:{address[1]:04X}", f"{mapped:024X}{host:08X}:{address[1]:04X}"}


def _owner_on_linux(theirs: tuple[str, int], ours: tuple[str, int]) -> int | None:
    sources, destinations = _as_in_table(theirs), _as_in_table(ours)
    for table in _TABLES * _TRIES:
        with suppress(OSError), table.open() as rows:
            for row in map(str.split, rows):
                # A socket that its process has closed has no inode, and is shown as root's.
                if row[1] in sources and row[2] in destinations and row[9] != "0":
                    return int(row[7])
    return None


def _lsof_shows(user: int, theirs: tuple[str, int], ours: tuple[str, int]) -> bool:
    command = "lsof", "-nP", "-Fn", "-a", f"-u{user}", f"-iTCP:{theirs[1]}"
    with suppress(OSError, subprocess.TimeoutExpired):
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout
        return "n{}:{}->{}:{}".format(*theirs, *ours) in listing.splitlines()
    return False


def is_from_this_user(connection: socket.socket) -> bool:
    """Return False if in doubt. Root counts as this user, since it could take this user's place anyway."""
    try:
        ends = connection.getpeername(), connection.getsockname()
    except OSError:
        return False
    if _TABLES[0].exists():
        return _owner_on_linux(*ends) in (0, os.geteuid())
    return hasattr(os, "geteuid") and _lsof_shows(os.geteuid(), *ends)
