"""Which of the host's user IDs a sandbox's users are."""

import errno
import os
import pwd
import secrets
import shutil
import socket
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

RANGE = 65536

# Above what useradd hands out as subordinate IDs, and below systemd's limit for containers.
_FIRST_ID = 0x40000000
_RANGES = 12000


class IdMode(StrEnum):
    PRIVATE = "private"  # root: a range for each sandbox, with ID-mapped mounts
    SHARED = "shared"  # root, where mounts cannot be ID-mapped: one unprivileged range for all
    SUBORDINATE = "subordinate"  # an ordinary user, with a range from /etc/subuid
    SINGLE = "single"  # an ordinary user, as the sandbox's only one


SHARED_BASE = _FIRST_ID + _RANGES * RANGE


@dataclass(frozen=True)
class Subordinate:
    helper: str
    own: int
    first: int


def _subordinate(kind: str, own: int) -> Subordinate | None:
    helper = shutil.which(f"new{kind}map", path="/usr/bin:/bin:/run/wrappers/bin")
    try:
        names = {str(os.geteuid()), pwd.getpwuid(os.geteuid()).pw_name}
        rows = [line.split(":") for line in Path(f"/etc/sub{kind}").read_text().split()]
        first = next(int(row[1]) for row in rows if row[0] in names and int(row[2]) >= RANGE - 1)
    except (OSError, LookupError, ValueError, StopIteration):
        return None
    return Subordinate(helper, own, first) if helper else None


def subordinates() -> list[Subordinate]:
    """For users and for groups, or nothing."""
    users, groups = _subordinate("uid", os.geteuid()), _subordinate("gid", os.getegid())
    return [users, groups] if users and groups else []


def candidates() -> list[IdMode]:
    """The modes to try, best first. The host's own root is never a sandbox's root."""
    rows = [[int(word) for word in line.split()] for line in Path("/proc/self/uid_map").read_text().splitlines()]
    if os.geteuid() == 0 and any(
        first <= _FIRST_ID and first + count >= SHARED_BASE + RANGE for first, _, count in rows
    ):
        return [IdMode.PRIVATE, IdMode.SHARED]
    if any(outside == 0 and first == os.geteuid() for first, outside, _ in rows):
        return [IdMode.SHARED]
    return [IdMode.SUBORDINATE, IdMode.SINGLE] if subordinates() else [IdMode.SINGLE]


def claim_range() -> tuple[int, socket.socket]:
    """A free range's first ID, taken for as long as some process holds the socket, whichever home it is of."""
    start = secrets.randbelow(_RANGES)
    claim = socket.socket(socket.AF_UNIX)
    for index in range(start, start + _RANGES):
        base = _FIRST_ID + index % _RANGES * RANGE
        try:
            claim.bind(f"\0sandyard-ids-{base}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
        else:
            return base, claim
    claim.close()
    raise OSError(errno.EUSERS, "no range of user IDs is free")
