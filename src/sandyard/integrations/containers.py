"""What a sandbox needs in order to stand in for the container of a task that was written for Docker."""

from collections.abc import Sequence
from typing import Any

from sandyard import AsyncSandbox, ProcessStatus, SandyardError
from sandyard.model.errors import ErrorCode
from sandyard.model.process import ProcessInfo

# From its last call; a model can think, or wait for its turn, for longer than the usual default.
RENEWED_TTL = {"ttl": "1h", "renew_ttl": True}

_MAX_PROCESSES = 16384  # Docker sets no limit, and a compiler's or a browser's threads pass the usual one


def like_docker(command: Sequence[str]) -> dict[str, Any]:
    """Return the request fields that match `docker compose up --wait` for a service with this `command`.

    As on Docker, a limit that the host cannot enforce stops no task.
    """
    return {
        "max_processes": _MAX_PROCESSES,
        "limits": "best_effort",
    }


def forbids_open_network(error: SandyardError) -> bool:
    return error.subtype in ("networks", "egress")


async def raise_if_not_its_doing(box: AsyncSandbox, ended: ProcessInfo, *, memory_advice: str | None) -> None:
    """Raise if Sandyard ended a command for a reason that Docker would not have had, since no score may rest on that.

    `memory_advice` says how to raise a memory limit that the task did not state. It is None if the task stated one.
    """
    error = None
    if ended.status == ProcessStatus.CANCELLED and not (info := await box.info()).usable:
        error = info.unusable().after_acting()
    elif ended.status == ProcessStatus.OUT_OF_DISK:
        message = f"a command was killed: {ended.message}"
        error = SandyardError(ErrorCode.UNAVAILABLE, "disk_full", message, effect="applied")
    elif ended.status == ProcessStatus.OUT_OF_MEMORY and memory_advice:
        message = f"{ended.message}, and the task states no such limit; {memory_advice}"
        error = SandyardError(ErrorCode.UNAVAILABLE, "sandbox_exhausted", message, effect="applied")
    if error:
        raise error.about(sandbox_id=box.id, process_id=ended.id)
