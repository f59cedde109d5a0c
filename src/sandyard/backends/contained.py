"""What is the same wherever the guest is the first process of somebody else's container."""

import posixpath

from sandyard.model.request import Isolation

MARK_LABEL, ID_LABEL = "sandyard.installation", "sandyard.sandbox"
GUEST_FOLDER = "/.sandyard"
GUEST = f"{GUEST_FOLDER}/guest"
CAPABILITIES = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "NET_BIND_SERVICE",
    "SYS_CHROOT",
]

_OOM_COUNTERS = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]
_UNTIL_TOLD = 60  # seconds that the guest gets beyond its ttl, until it is told when that began


def guest_arguments(ttl: float) -> list[str]:
    counters = [word for path in _OOM_COUNTERS for word in ("--oom-counter", path)]
    return ["--logs", "/", "--relay", "1", "--lifetime", str(round((ttl + _UNTIL_TOLD) * 1000)), *counters]


def isolation_of(program: str) -> Isolation:
    name = posixpath.basename(program).lower()
    if "runsc" in name or "gvisor" in name:
        return Isolation.USER_KERNEL
    return Isolation.VM if "kata" in name else Isolation.CONTAINER
