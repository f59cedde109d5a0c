"""What a plan needs to know of the machine that will run it."""

from dataclasses import dataclass

from sandyard.backends.local.ids import Subordinate, subordinates
from sandyard.backends.local.system import HERE, System

INOTIFY_LIMITS = [f"/proc/sys/user/{name}" for name in ("max_inotify_instances", "max_inotify_watches")]


@dataclass(frozen=True)
class Facts:
    arch: str
    uid: int
    gid: int
    subordinates: list[Subordinate]
    inotify_limits: dict[str, int]


def facts_of(system: System = HERE) -> Facts:
    limits = {path: int(system.read(path)) for path in INOTIFY_LIMITS if system.exists(path)}
    return Facts(system.arch(), *system.ids(), subordinates(system), limits)
