"""Which keys of a Compose file a stack cannot honour, and which make no difference to it."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sandyard.model.errors import ErrorCode, SandyardError

_OWN_KERNEL = "no backend gives that to a stack; a single sandbox on `microvm` has a kernel of its own"
_ONLY_DOCKER = "no backend offers that; run this file with Docker"

# These name or describe a container, or say what a sandbox does in any case.
WITHOUT_EFFECT = {"annotations", "attach", "develop", "expose", "init", "label_file", "labels", "logging", "profiles"}
# These only tune how the machine is shared, so a stack runs without them, and says so.
HINTS = {
    *("blkio_config", "cpu_shares", "cpuset", "mem_reservation", "mem_swappiness", "memswap_limit"),
    *("oom_kill_disable", "oom_score_adj", "storage_opt"),
}
WHY_REFUSED = {
    **dict.fromkeys(("privileged", "cap_add", "security_opt", "devices", "device_cgroup_rules"), _OWN_KERNEL),
    **dict.fromkeys(("pid", "ipc", "uts", "cgroup", "cgroup_parent", "userns_mode"), "a service shares no namespace"),
    **dict.fromkeys(("dns", "dns_search", "dns_opt"), "the gateway looks up every name; use `extra_hosts`"),
    "network_mode": "a service has a network namespace of its own; leave this out, or write `none`",
    "volumes_from": "name the volumes under `volumes`",
    "group_add": "add the user to those groups in the image",
    "scale": "a service is one sandbox; write a service for each",
}


class Refusals:
    """Collects what cannot be honoured, so that one error can name all of it."""

    def __init__(self) -> None:
        self._found: list[str] = []

    def add(self, where: str, what: str, why: str | None = None) -> None:
        self._found.append(f"{where}: {what} cannot be honoured: {why or _ONLY_DOCKER}")

    def check(self) -> None:
        if self._found:
            more = f"\nand {len(self._found) - 20} more" if len(self._found) > 20 else ""
            raise SandyardError(ErrorCode.UNSUPPORTED, "compose_key", "\n".join(self._found[:20]) + more)


def other_keys(section: Mapping[str, Any] | None, known: Collection[str]) -> Iterator[str]:
    """Yield the keys that ask for something, and are not among `known`."""
    for key, value in (section or {}).items():
        if key not in known and not key.startswith("x-") and value not in (None, False, "", [], {}):
            yield key
