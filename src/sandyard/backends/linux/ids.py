"""Maps a sandbox's users to the host's user IDs."""

import errno
import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from sandyard.backends.linux.system import HERE, System
from sandyard.images.owners import ALL_IDS, HIGH_OFFSET, LOW_IDS

RANGE = LOW_IDS

# Above what useradd hands out as subordinate IDs, and below systemd's limit for containers.
_FIRST_ID = 0x40000000
_RANGES = 12000
_HELPER_FOLDERS = "/usr/bin", "/bin", "/run/wrappers/bin"


class IdMode(StrEnum):
    PRIVATE = "private"  # root: a range for each sandbox, with ID-mapped mounts
    SHARED = "shared"  # root, where mounts cannot be ID-mapped: one unprivileged range for all
    SUBORDINATE = "subordinate"  # an ordinary user, with a range from /etc/subuid
    SINGLE = "single"  # an ordinary user, as the sandbox's only one

    @property
    def id_count(self) -> int:
        """How many user IDs a sandbox has, and as many groups."""
        return {IdMode.SUBORDINATE: LOW_IDS, IdMode.SINGLE: 1}.get(self, ALL_IDS)


SHARED_BASE = _FIRST_ID + _RANGES * RANGE
SERVICES_BASE = SHARED_BASE + RANGE  # for what services' other users own in a folder of the host; nothing runs as these
ROOT_OWNERS = {IdMode.PRIVATE: 0, IdMode.SHARED: SHARED_BASE}  # on disk, in the modes where root can give files away


@dataclass(frozen=True)
class Subordinate:
    helper: str
    own: int
    first: int


def _subordinate(system: System, kind: str, own: int) -> Subordinate | None:
    helper = next(filter(system.is_program, (Path(folder, f"new{kind}map") for folder in _HELPER_FOLDERS)), None)
    names = {str(system.ids()[0])}
    with suppress(KeyError):
        names.add(system.user_name())
    try:
        rows = [line.split(":") for line in system.read(f"/etc/sub{kind}").split()]
        first = next(int(row[1]) for row in rows if row[0] in names and int(row[2]) >= RANGE - 1)
    except (OSError, LookupError, ValueError, StopIteration):
        return None
    return Subordinate(str(helper), own, first) if helper else None


def subordinates(system: System = HERE) -> list[Subordinate]:
    """Return the subordinate ranges for users and for groups, or nothing if either is missing."""
    uid, gid = system.ids()
    users, groups = _subordinate(system, "uid", uid), _subordinate(system, "gid", gid)
    return [users, groups] if users and groups else []


def candidates(system: System = HERE) -> list[IdMode]:
    """List the modes to try, best first. The host's own root is never a sandbox's root."""
    uid, _ = system.ids()
    rows = [[int(word) for word in line.split()] for line in system.read("/proc/self/uid_map").splitlines()]
    if uid == 0 and any(first <= _FIRST_ID and first + count >= HIGH_OFFSET + ALL_IDS for first, _, count in rows):
        return [IdMode.PRIVATE, IdMode.SHARED]
    if any(outside == 0 and first == uid for first, outside, _ in rows):
        return [IdMode.SHARED]
    return [IdMode.SUBORDINATE, IdMode.SINGLE] if subordinates(system) else [IdMode.SINGLE]


def ranges() -> Iterator[tuple[int, str]]:
    """Yield, from a random start, each range's first ID and the abstract socket address that claims it."""
    start = secrets.randbelow(_RANGES)
    for index in range(start, start + _RANGES):
        base = _FIRST_ID + index % _RANGES * RANGE
        yield base, f"sandyard-ids-{base}"


def claim_range() -> tuple[int, socket.socket]:
    """Claim a free range, and return its first ID. No home can take it while any process holds the socket."""
    claim = socket.socket(socket.AF_UNIX)
    for base, address in ranges():
        try:
            claim.bind(f"\0{address}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
        else:
            return base, claim
    claim.close()
    raise OSError(errno.EUSERS, "no range of user IDs is free")
