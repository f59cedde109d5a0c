"""What is the same wherever the guest is the first process of somebody else's container."""

import posixpath
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from sandyard.backends.contract import BackendError, failed
from sandyard.model.capabilities import Capabilities
from sandyard.model.errors import Effect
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
_PROBE_LASTS = 60
_UNTIL_TOLD = 60  # seconds that the guest gets beyond its ttl, until it is told when that began


def guest_arguments(ttl: float) -> list[str]:
    counters = [word for path in _OOM_COUNTERS for word in ("--oom-counter", path)]
    return ["--logs", "/", "--relay", "1", "--lifetime", str(round((ttl + _UNTIL_TOLD) * 1000)), *counters]


def isolation_of(program: str) -> Isolation:
    name = posixpath.basename(program).lower()
    if "runsc" in name or "gvisor" in name:
        return Isolation.USER_KERNEL
    return Isolation.VM if "kata" in name else Isolation.CONTAINER


def silent(why: object) -> BackendError:
    return failed(f"its guest did not answer: {why}")


@contextmanager
def with_effect(effect: Effect) -> Iterator[None]:
    """For a block whose failure has that effect, whichever of its calls fails."""
    try:
        yield
    except BackendError as error:
        error.effect = effect
        raise


class Probed:
    """Keeps a probe's answer for a minute. A backend that is down is asked again at once, unless asking is slow."""

    def __init__(self, probe: Callable[[], Awaitable[Capabilities]]) -> None:
        self._probe = probe
        self._kept: tuple[float, Capabilities] | None = None

    async def get(self, *, refresh: bool) -> Capabilities:
        if refresh or not self._kept or time.monotonic() > self._kept[0]:
            began = time.monotonic()
            found = await self._probe()
            lasts = min(3 * (time.monotonic() - began), _PROBE_LASTS) if found.problem else _PROBE_LASTS
            self._kept = time.monotonic() + lasts, found
        return self._kept[1]

    def forget(self) -> None:
        self._kept = None
