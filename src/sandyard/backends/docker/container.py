"""A sandbox as a container: what is asked of the engine, and what its answers mean. No I/O but reading the guest."""

import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

from sandyard.backends import diversion
from sandyard.backends.contained import CAPABILITIES, GUEST, GUEST_FOLDER, ID_LABEL, MARK_LABEL, guest_arguments
from sandyard.backends.contract import Alive, Ended
from sandyard.binaries import binary
from sandyard.guest.protocol import EXIT_BAD_IMAGE, EXIT_DEADLINE
from sandyard.images.archives import END, entry, header, padding
from sandyard.model import secrets
from sandyard.model.plane import Folder
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits
from sandyard.model.units import MIB, format_size

FOLDER_PREFIX = "sandyard-folder-"
_RETAIN_LABEL, _ON_EXPIRY_LABEL = "sandyard.retain", "sandyard.on-expiry"

# Not the owner of the guest's file, which it may run but not read: so nothing can look into the helper, even before
# its first instruction.
HELPER_USER = "65533:65533"

_READ_ONLY = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger", GUEST_FOLDER]


def name_of(sandbox_id: str) -> str:
    return f"sandyard-{sandbox_id}"


@cache
def guest_archive(arch: str) -> bytes:
    """With nothing after its end marker, where Podman stops reading, and then fails at a broken pipe."""
    program = binary("guest", arch).read_bytes()
    folder, file = entry(GUEST_FOLDER[1:], tarfile.DIRTYPE, 0o711), entry(GUEST[1:], mode=0o711, size=len(program))
    return header(folder) + header(file) + program + padding(len(program)) + END


def limit_settings(limits: Limits) -> dict[str, int]:
    settings = {
        "NanoCpus": limits.cpus and round(limits.cpus * 1e9),
        "Memory": limits.memory,
        "PidsLimit": limits.max_processes,
    }
    return {name: int(value) for name, value in settings.items() if value}


def specification(
    request: SandboxRequest,
    limits: Limits,
    *,
    image: str,
    user: str,
    workdir: str,
    runtime: str | None,
    key: str,
    volumes: Sequence[tuple[str, Folder]] = (),
) -> dict[str, Any]:
    arguments = ["--workdir", workdir, "--owner", user, *guest_arguments(request.ttl)]
    gpus = [{"Count": request.gpus, "Capabilities": [["gpu"]]}] if request.gpus else []
    return {
        "Image": image,
        "Entrypoint": [GUEST],
        "Cmd": arguments,
        "Env": [f"SANDYARD_GUEST_KEY={key}"],
        "Labels": {_RETAIN_LABEL: str(request.retain), _ON_EXPIRY_LABEL: request.on_expiry},
        "User": "0:0",
        "WorkingDir": "/",
        "Hostname": "sandbox",
        "OpenStdin": True,
        "StdinOnce": True,
        "Tty": False,
        "StopSignal": "SIGKILL",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "NetworkMode": "none",
            "ExtraHosts": ["sandbox:127.0.0.1"],
            "CapDrop": ["ALL"],
            "CapAdd": CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            "ReadonlyPaths": _READ_ONLY,
            "IpcMode": "private",
            "Init": False,
            "LogConfig": {"Type": "none"},
            "ShmSize": request.shm_size or (limits.memory // 2 if limits.memory else 512 * MIB),
            "Binds": [f"{name}:{folder.path}:nocopy,{'rw' if folder.writable else 'ro'}" for name, folder in volumes],
            "DeviceRequests": gpus,
            "Tmpfs": {secrets.FOLDER: "mode=1777,size=4m"} if request.holds_secrets else {},
            **limit_settings(limits),
            **({"MemorySwap": limits.memory} if limits.memory else {}),
            **({"Runtime": runtime} if runtime else {}),
        },
    }


def diverter(inspected: Mapping[str, Any]) -> dict[str, Any]:
    """A container that changes a sandbox's network and exits, so that the sandbox itself never has the power to."""
    return {
        "Image": inspected["Image"],
        "Entrypoint": [GUEST],
        "Cmd": ["--netlink", *(word for step in diversion.steps() for word in step)],
        "Labels": {name: inspected["Config"]["Labels"][name] for name in (MARK_LABEL, ID_LABEL)},
        "User": "0:0",
        "WorkingDir": "/",
        "Healthcheck": {"Test": ["NONE"]},
        "HostConfig": {
            "NetworkMode": f"container:{inspected['Id']}",
            "CapDrop": ["ALL"],
            "CapAdd": ["NET_ADMIN"],
            "SecurityOpt": ["no-new-privileges"],
            "Init": False,
        },
    }


def not_applied(wanted: Mapping[str, Any], inspected: Mapping[str, Any]) -> list[str]:
    """An engine drops a setting that it cannot honour, with at most a warning."""
    asked, applied = wanted["HostConfig"], inspected["HostConfig"]
    dropped = [
        name for name in ("NanoCpus", "Memory", "PidsLimit") if name in asked and asked[name] != applied.get(name)
    ]
    if asked["DeviceRequests"] and not applied.get("DeviceRequests") and not applied.get("Devices"):
        dropped.append("DeviceRequests")
    if applied.get("NetworkMode") != "none":
        dropped.append("NetworkMode")
    return dropped


def _keep_until(inspected: Mapping[str, Any]) -> float:
    """One that was stopped looks like one that was killed."""
    labels, state = inspected["Config"].get("Labels") or {}, inspected["State"]
    with suppress(LookupError, ValueError, OverflowError):
        if state["ExitCode"] != EXIT_DEADLINE or labels[_ON_EXPIRY_LABEL] == "stop":
            return datetime.fromisoformat(state["FinishedAt"]).timestamp() + float(labels[_RETAIN_LABEL])
    return 0


def state_of(inspected: Mapping[str, Any], stderr: str = "") -> Alive | Ended:
    state, category = inspected["State"], FailureCategory.INFRASTRUCTURE_ERROR
    code = state.get("ExitCode")
    if state.get("Running") or state.get("Paused"):
        return Alive()
    if code == EXIT_DEADLINE:
        return Ended(None, None, _keep_until(inspected))
    if state.get("Status") in ("created", "configured", "initialized"):
        message = "its container was never started"
    elif code == EXIT_BAD_IMAGE:
        category, message = FailureCategory.IMAGE_FAILURE, stderr or "the image's USER or WORKDIR cannot be used"
    elif code == 137 and state.get("OOMKilled"):
        limit = format_size(inspected["HostConfig"].get("Memory") or 0)
        message = f"its container was killed, after reaching its memory limit of {limit}"
    else:
        message = f"its container ended with code {code}: {stderr or state.get('Error') or 'it was stopped or killed'}"
    native = {name: state.get(name) for name in ("Status", "ExitCode", "OOMKilled", "Error", "FinishedAt")}
    return Ended(None, Failure(category=category, message=message, native=native), _keep_until(inspected))
