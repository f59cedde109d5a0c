"""The sandbox in a machine, which is a `local` one, and how it ended. native/init/machine.c prepares these paths."""

import os
from pathlib import Path

from sandyard.backends.contract import Ended
from sandyard.backends.local.cgroups import CONTROLLERS, Hierarchy
from sandyard.backends.local.ids import SHARED_BASE, IdMode
from sandyard.backends.local.plan import Blueprint, Plan, Setup, launch_plan
from sandyard.backends.local.rootfs import RootFs
from sandyard.guest.protocol import EXIT_BAD_IMAGE
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits

NOTE_SIZE = 4096
_CGROUP = Hierarchy(2, Path("/sys/fs/cgroup"), CONTROLLERS)


def plan_for(sandbox_id: str, request: SandboxRequest, limits: Limits, root: RootFs) -> Plan:
    blueprint = Blueprint(
        sandbox_id=sandbox_id,
        folder=Path("/sandbox"),
        setup=Setup(IdMode.PRIVATE, in_memory=False, cgroups=[_CGROUP], disks="fixed"),
        root=root,
        guest=Path("/guest"),
        base_id=SHARED_BASE,
        limits=limits,
        startup_timeout=request.startup_timeout,
        ttl=request.ttl,
        holds_secrets=request.holds_secrets,
        shm_size=request.shm_size,
        device="/dev/disk",
    )
    return launch_plan(blueprint)


def ending(note: Path, outside: Ended) -> Ended:
    """Says better why QEMU exited, from what the machine left. It is not trusted, and may have left anything."""
    native = outside.failure and outside.failure.native
    if not isinstance(native, dict) or native["reason"] != "guest":
        return outside
    category, said = FailureCategory.INFRASTRUCTURE_ERROR, str(native["stderr"])
    code = os.waitstatus_to_exitcode(int(str(native["wait_status"])))
    with note.open("rb") as file:
        first, _, last_words = file.read(600).partition(b"\0")[0].decode(errors="replace").strip().partition("\n")
    match first.split():
        case ["deadline", _, _]:
            return Ended(outside.at, None, outside.keep_until)
        case ["guest", _, status] if status == str(EXIT_BAD_IMAGE << 8):
            category, message = FailureCategory.IMAGE_FAILURE, last_words
        case ["guest", _, status]:
            message = f"its first process ended, with the wait status {status}"
        case ["init", _, _]:
            message = f"its machine could not be prepared ({last_words})"
        case ["stopped", _, _]:
            message = "its machine was told to stop"
        case _ if code:
            message = f"QEMU was killed by signal {-code}" if code < 0 else f"QEMU exited {code} ({said})"
        case _:
            message = f"its machine ended by itself, as when its kernel panics{f' ({said})' * bool(said)}"
    failure = Failure(category=category, message=message, native=native | {"note": f"{first}\n{last_words}".strip()})
    return Ended(outside.at, failure, outside.keep_until)
