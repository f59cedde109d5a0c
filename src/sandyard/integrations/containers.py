"""What a sandbox needs in order to stand in for the container of a task that was written for Docker."""

from collections.abc import Sequence
from typing import Any

import anyio

from sandyard import AsyncSandbox, ProcessStatus, SandyardError
from sandyard.model.errors import ErrorCode
from sandyard.model.process import ProcessInfo

# From its last call; a model can think, or wait for its turn, for longer than the usual default.
RENEWED_TTL = {"ttl": "1h", "renew_ttl": True}

# The commands with which the frameworks keep a container up.
HARBOR_KEEP_ALIVE = ["sh", "-c", "sleep infinity"]
INSPECT_KEEP_ALIVE = ["tail", "-f", "/dev/null"]

_IDLE = (HARBOR_KEEP_ALIVE, INSPECT_KEEP_ALIVE, ["sleep", "infinity"])
_HEAD_START = 3  # seconds; about what passes on a busy Docker between a container's start and its agent's
_LIST_PROCESSES = r'cd /proc; for p in [0-9]*; do [ $p = $$ ] || { printf "\001%s\000" $p; cat $p/cmdline; }; done'
_MAX_PROCESSES = 16384  # Docker sets no limit, and a compiler's or a browser's threads pass the usual one


def like_docker(command: Sequence[str]) -> dict[str, Any]:
    """Return the request fields that match `docker compose up --wait` for a service with this `command`.

    As on Docker, a limit that the host cannot enforce stops no task.
    """
    return {
        "start": list(command),
        "ready_when": "healthcheck",
        "default_workdir": "/",
        "max_processes": _MAX_PROCESSES,
        "limits": "best_effort",
        "unstated_limits": "host",
    }


async def _is_idle(box: AsyncSandbox, main_pid: int | None) -> bool:
    """Return whether the ENTRYPOINT has handed over to the keep-alive command, and left nothing else running."""
    listing = (await box.exec(["sh", "-c", _LIST_PROCESSES], cwd="/", timeout=_HEAD_START)).stdout
    processes = [entry.strip("\0").split("\0") for entry in listing.split("\1")]
    # The main process itself may stay, as tini does, or a script that runs its arguments without `exec`.
    commands = [words for pid, *words in processes if words and (pid != str(main_pid) or words in _IDLE)]
    commands = [words for words in commands if "sandyard-guest" not in words[0]]
    return bool(commands) and all(words in _IDLE for words in commands)


async def give_head_start(box: AsyncSandbox) -> None:
    """Let the main process set its scene, and raise if it fails at that, as `docker compose up --wait` does.

    Tasks with no health check rely on Docker being slow: their ENTRYPOINT writes files or starts a server, and is
    done before the first command arrives. A sandbox is ready too soon for that.
    """
    if not (main := box.main) or main.latest.command in _IDLE:
        return
    deadline, pause = anyio.current_time() + _HEAD_START, 0.01
    while (ended := await main.info()).status == ProcessStatus.RUNNING or ended.ok:
        if anyio.current_time() >= deadline or await _is_idle(box, ended.pid):
            return
        await anyio.sleep(pause := min(2 * pause, 0.25))
    result = await main.wait()
    said = (result.stdout + result.stderr).strip()[-2000:]
    message = f"the main process, {ended.command_line}, {ended.ending} as it started, and wrote: {said or 'nothing'}"
    raise SandyardError(ErrorCode.UNAVAILABLE, "start_failure", message, sandbox_id=box.id, process_id=main.id)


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
    elif memory_advice and (ended.status == ProcessStatus.OUT_OF_MEMORY or ended.memory_kills):
        message = f"a process was killed at a memory limit that the task does not state; {memory_advice}"
        error = SandyardError(ErrorCode.UNAVAILABLE, "sandbox_exhausted", message, effect="applied")
    if error:
        raise error.about(sandbox_id=box.id, process_id=ended.id)
