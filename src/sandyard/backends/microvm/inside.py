"""Describes the namespace sandbox in a machine, and reads how it ended. native/init/machine.c prepares these paths."""

import os
from pathlib import Path

from sandyard.backends.contract import Ended
from sandyard.backends.linux.cgroups import CONTROLLERS, Hierarchy
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.spec import RootFs, SandboxSpec, Setup
from sandyard.guest.protocol import EXIT_BAD_IMAGE
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits

NOTE_SIZE = 4096
_CGROUP = Hierarchy(2, Path("/sys/fs/cgroup"), CONTROLLERS)


def spec_of(sandbox_id: str, request: SandboxRequest, limits: Limits, root: RootFs) -> SandboxSpec:
    setup = Setup(IdMode.PRIVATE, in_memory=False, cgroups=[_CGROUP], disks="fixed")
    return SandboxSpec(sandbox_id, Path("/sandbox"), setup, root, Path("/guest"), request, limits, device="/dev/disk")


def ending(note: Path, outside: Ended) -> Ended:
    """Explain why QEMU exited, from the machine's note. The machine is not trusted, and may have written anything."""
    native = outside.failure and outside.failure.native
    if not isinstance(native, dict) or native["reason"] != "guest":
        return outside
    category, said = FailureCategory.INFRASTRUCTURE_ERROR, str(native["stderr"])
    code = os.waitstatus_to_exitcode(int(str(native["wait_status"])))
    with note.open("rb") as file:
        first, _, last_output = file.read(600).partition(b"\0")[0].decode(errors="replace").strip().partition("\n")
    match first.split():
        case ["deadline", _, _]:
            return Ended(outside.at, None, outside.keep_until)
        case ["guest", _, status] if status == str(EXIT_BAD_IMAGE << 8):
            category, message = FailureCategory.IMAGE_FAILURE, last_output
        case ["guest", _, status]:
            message = f"its first process ended, with the wait status {status}"
        case ["init", _, _]:
            message = f"its machine could not be prepared ({last_output})"
        case ["stopped", _, _]:
            message = "its machine was told to stop"
        case _ if code:
            message = f"QEMU was killed by signal {-code}" if code < 0 else f"QEMU exited {code} ({said})"
        case _:
            message = "its machine ended by itself, as when its kernel panics" + (f" ({said})" if said else "")
    failure = Failure(category=category, message=message, native=native | {"note": f"{first}\n{last_output}".strip()})
    return Ended(outside.at, failure, outside.keep_until)
