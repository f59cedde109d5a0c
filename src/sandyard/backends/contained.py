"""Holds what is shared by the drivers that run the guest as the first process of a container."""

import posixpath
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from sandyard.backends.contract import BackendError, failed
from sandyard.model.capabilities import Capabilities
from sandyard.model.errors import Effect
from sandyard.model.request import Isolation

BASE_IMAGE = "python:3.12.11-slim-bookworm@sha256:519591d6871b7bc437060736b9f7456b8731f1499a57e22e6c285135ae657bf7"
INSTALLATION_LABEL, ID_LABEL, STACK_LABEL = "sandyard.installation", "sandyard.sandbox", "sandyard.stack"
GUEST_FOLDER = "/.sandyard"
GUEST = f"{GUEST_FOLDER}/guest"
RESULTS = "/.sandyard-results"  # the guest writes it as it ends, once nothing else runs

_OOM_COUNTERS = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]
_OPEN_FILES = 65536  # as on `local`; runtimes give anything from 1,024 to a billion
_PROBE_TTL = 60
_STARTUP_GRACE = 60  # seconds that the guest gets beyond its ttl, until it is told when that began


def watch_arguments(ttl: float) -> list[str]:
    """Return the arguments that have a guest watch its ttl and its container's memory kills."""
    counters = [word for path in _OOM_COUNTERS for word in ("--oom-counter", path)]
    return ["--lifetime", str(round((ttl + _STARTUP_GRACE) * 1000)), *counters]


def guest_arguments(ttl: float) -> list[str]:
    return ["--logs", "/", "--relay", "1", "--open-files", str(_OPEN_FILES), *watch_arguments(ttl)]


def isolation_of(program: str) -> Isolation:
    name = posixpath.basename(program).lower()
    if "runsc" in name or "gvisor" in name:
        return Isolation.USER_KERNEL
    return Isolation.VM if "kata" in name else Isolation.CONTAINER


def guest_unreachable(why: object) -> BackendError:
    return failed(f"its guest did not answer: {why}")


@contextmanager
def with_effect(effect: Effect) -> Iterator[None]:
    """Give this effect to any `BackendError` that the block raises."""
    try:
        yield
    except BackendError as error:
        error.effect = effect
        raise


class ProbeCache:
    """Caches a probe's answer for a minute. A backend that is down is asked again at once, unless asking is slow."""

    def __init__(self, probe: Callable[[], Awaitable[Capabilities]]) -> None:
        self._probe = probe
        self._kept: tuple[float, Capabilities] | None = None

    async def get(self, *, refresh: bool) -> Capabilities:
        if refresh or not self._kept or time.monotonic() > self._kept[0]:
            began = time.monotonic()
            found = await self._probe()
            lasts = min(3 * (time.monotonic() - began), _PROBE_TTL) if found.problem else _PROBE_TTL
            self._kept = time.monotonic() + lasts, found
        return self._kept[1]

    def forget(self) -> None:
        self._kept = None
