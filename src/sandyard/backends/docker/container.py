"""Builds a container's specification, and interprets the engine's answers. Its only I/O is reading the guest."""

import secrets
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any

from sandyard.backends import masks, watches, wiring
from sandyard.backends.contained import (
    GUEST,
    GUEST_FOLDER,
    ID_LABEL,
    INSTALLATION_LABEL,
    RESULTS,
    STACK_LABEL,
    guest_arguments,
)
from sandyard.backends.contract import Alive, Ended
from sandyard.binaries import binary
from sandyard.guest.protocol import EXIT_BAD_IMAGE, EXIT_DEADLINE
from sandyard.images.archives import END, entry, header, padding
from sandyard.model import privileges
from sandyard.model.container import Container, Member
from sandyard.model.plane import Folder
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits
from sandyard.model.secrets import FOLDER as SECRETS_FOLDER
from sandyard.model.units import GIB, MIB, format_size

FOLDER_PREFIX = "sandyard-folder-"
_RETAIN_LABEL, _ON_EXPIRY_LABEL = "sandyard.retain", "sandyard.on-expiry"
_MEMBER_LABEL = "sandyard.member"
_KILLED_FROM_OUTSIDE = 137, 143, 255, -1  # an engine gives the last two to a container whose end it did not see
_GUEST_AS_ROOT = {"Entrypoint": [GUEST], "User": "0:0", "WorkingDir": "/", "Healthcheck": {"Test": ["NONE"]}}

# Not the owner of the guest's file, which it may run but not read: so nothing can look into the helper, even before
# its first instruction.
HELPER_USER = "65533:65533"


def name_of(sandbox_id: str) -> str:
    return f"sandyard-{sandbox_id}"


@cache
def guest_archive(arch: str) -> bytes:
    """Archive the guest. Nothing follows the end marker, since Podman stops there and fails at a broken pipe."""
    program = binary("guest", arch).read_bytes()
    folder, file = entry(GUEST_FOLDER[1:], tarfile.DIRTYPE, 0o711), entry(GUEST[1:], mode=0o711, size=len(program))
    return header(folder) + header(file) + program + padding(len(program)) + END


def _limit_settings(limits: Limits) -> dict[str, int]:
    settings = {
        "NanoCpus": limits.cpus and round(limits.cpus * 1e9),
        "Memory": limits.memory,
        "PidsLimit": limits.max_processes,
    }
    return {name: int(value) for name, value in settings.items() if value}


def _masked_paths(cpus: int) -> list[str]:
    """List the paths to mask, since an older engine masks fewer by itself. An engine skips missing paths, and its host
    may have CPUs that it does not use."""
    for_cpus = (f"{masks.CPUS}/cpu{number}/{masks.MASKED_FOR_EACH_CPU}" for number in range(max(2 * cpus, 64)))
    return [*masks.MASKED, *for_cpus]


def specification(
    request: SandboxRequest,
    limits: Limits,
    *,
    image: str,
    engine: Mapping[str, Any],
    volumes: Sequence[tuple[str, Folder]],
    user: str = "0",
    workdir: str = "",
    runtime: str | None = None,
    min_free_disk: int | None = None,
    member: Member | None = None,
) -> dict[str, Any]:
    """Specify a container. `engine` is the engine's info. With no `min_free_disk`, the disk is not watched."""
    masked = _masked_paths(engine.get("NCPU") or 0)
    podman_options = [f"mask={':'.join(masked)}"] if "BuildahVersion" in engine else []  # it ignores MaskedPaths
    arguments = ["--workdir", workdir, "--owner", user, "--results", RESULTS, *guest_arguments(request.ttl)]
    if min_free_disk is not None:
        on_disk = [each.path for _, each in volumes if each.writable]
        on_disk += [each.path for each in member.container.stack_volumes if each.mode == "write"] if member else []
        arguments += watches.disk_arguments(min_free_disk, ["/", *on_disk])
    in_memory = [each.path for each in member.tmpfs] if member else []
    arguments += watches.memory_arguments(limits.watched_memory, ["/dev/shm", *in_memory])
    memory = limits.memory or limits.watched_memory
    may_gain = request.no_new_privileges is False  # never by default, since its root can be the host's
    gpus = [{"Count": request.gpus, "Capabilities": [["gpu"]]}] if request.gpus else []
    return {
        "Image": image,
        **_GUEST_AS_ROOT,
        "Cmd": arguments,
        "Env": [f"SANDYARD_GUEST_KEY={secrets.token_hex(16)}"],
        "Labels": {_RETAIN_LABEL: str(request.retain), _ON_EXPIRY_LABEL: request.on_expiry},
        "Hostname": "sandbox",
        "OpenStdin": True,
        "StdinOnce": True,
        "Tty": False,
        "StopSignal": "SIGKILL",
        "HostConfig": {
            "NetworkMode": "none",
            "ExtraHosts": ["sandbox:127.0.0.1"],
            "CapDrop": ["ALL"],
            "CapAdd": [*(privileges.DOCKERS if may_gain else privileges.FEW)],
            "SecurityOpt": podman_options if may_gain else ["no-new-privileges", *podman_options],
            "ReadonlyPaths": [*masks.READ_ONLY, GUEST_FOLDER],
            "MaskedPaths": masked,
            "IpcMode": "private",
            "Init": False,
            "LogConfig": {"Type": "none"},
            "ShmSize": request.shm_size or (memory // 2 if memory else 512 * MIB),
            "Binds": [f"{name}:{folder.path}:nocopy,{'rw' if folder.writable else 'ro'}" for name, folder in volumes],
            "DeviceRequests": gpus,
            "Tmpfs": {SECRETS_FOLDER: "mode=1777,size=4m"} if request.holds_secrets else {},
            **_limit_settings(limits),
            **({"MemorySwap": limits.memory} if limits.memory else {}),
            **({"Runtime": runtime} if runtime else {}),
        },
    }


def as_service(usual: dict[str, Any], member: Member, binds: list[str]) -> dict[str, Any]:
    """Change a sandbox's specification to that of a service. Its member is in a label, for a resume."""
    settings = usual["HostConfig"]
    capabilities = {name: privileges.DOCKERS[name] for name in (*settings["CapAdd"], "NET_RAW")}  # that is for ping
    half = settings.get("Memory", GIB) // 2
    in_memory = {
        each.path: f"mode={each.mode:o},size={each.size or half},uid={each.uid},gid={each.gid}"
        + ",exec" * each.executable
        for each in member.tmpfs
    }
    kept = member.model_copy(update={"secrets": [], "container": Container()})
    return usual | {
        "Cmd": [*usual["Cmd"], *wiring.guest_arguments(member, capabilities)],
        "Labels": usual["Labels"] | {STACK_LABEL: member.stack_id, _MEMBER_LABEL: kept.model_dump_json()},
        "Hostname": member.hostname,
        "HostConfig": settings
        | {
            "ExtraHosts": [f"{name}:{address}" for address, name in member.hosts],
            "CapAdd": [*privileges.changed(capabilities, ["SETPCAP", *member.container.cap_add], ())],
            "Binds": [*settings["Binds"], *binds],
            "Tmpfs": in_memory | settings["Tmpfs"],
            "Sysctls": {"net.ipv4.ip_forward": "0"} | member.container.sysctls,
        },
    }


def member_of(inspected: Mapping[str, Any]) -> Member | None:
    """Return a service's place on its stack's networks."""
    text = (inspected["Config"].get("Labels") or {}).get(_MEMBER_LABEL)
    return Member.model_validate_json(text) if text else None


def _helper(image: str, arguments: list[str], labels: Mapping[str, str], settings: dict[str, Any]) -> dict[str, Any]:
    confined = {"CapDrop": ["ALL"], "SecurityOpt": ["no-new-privileges"], "Init": False}
    return {"Image": image, **_GUEST_AS_ROOT, "Cmd": arguments, "Labels": labels, "HostConfig": confined | settings}


def hub(image: str, labels: Mapping[str, str]) -> dict[str, Any]:
    """Specify the container that holds the namespace of a stack's bridges."""
    return _helper(image, ["--hub"], labels, {"NetworkMode": "none"}) | {"StopSignal": "SIGKILL"}


def network_helper(
    inspected: Mapping[str, Any], steps: Sequence[tuple[str, str]], processes_of: str | None
) -> dict[str, Any]:
    """Specify a container that sends netlink messages in a sandbox's network namespace."""
    labels = {name: inspected["Config"]["Labels"][name] for name in (INSTALLATION_LABEL, ID_LABEL)}
    settings = {"NetworkMode": f"container:{inspected['Id']}", "CapAdd": ["NET_ADMIN"]}
    settings |= {"PidMode": f"container:{processes_of}"} if processes_of else {}
    return _helper(inspected["Image"], ["--netlink", *(word for step in steps for word in step)], labels, settings)


def not_applied(wanted: Mapping[str, Any], inspected: Mapping[str, Any]) -> list[str]:
    """List the settings that the engine dropped. It does so for any that it cannot honour, with at most a warning."""
    asked, applied = wanted["HostConfig"], inspected["HostConfig"]
    limits = "NanoCpus", "Memory", "PidsLimit"
    dropped = [name for name in limits if name in asked and asked[name] != applied.get(name)]
    if asked["DeviceRequests"] and not applied.get("DeviceRequests") and not applied.get("Devices"):
        dropped.append("DeviceRequests")
    if applied.get("NetworkMode") != "none":
        dropped.append("NetworkMode")
    return dropped


def _keep_until(inspected: Mapping[str, Any]) -> float:
    """Return until when to keep an ended container. One that was stopped looks like one that was killed."""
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
    was_killed = False
    if state.get("Status") in ("created", "configured", "initialized"):
        message = "its container was never started"
    elif code == EXIT_BAD_IMAGE:
        category, message = FailureCategory.IMAGE_FAILURE, stderr or "the image's USER or WORKDIR cannot be used"
    elif code == 137 and state.get("OOMKilled"):
        limit = format_size(inspected["HostConfig"].get("Memory") or 0)
        message = f"its container was killed, after reaching its memory limit of {limit}"
    elif state.get("Status") == "removing":
        message = "its container was removed"
    elif was_killed := code in _KILLED_FROM_OUTSIDE:
        message = f"its container was killed, or its engine or machine restarted (code {code})"
    else:
        message = f"its container ended with code {code}: {stderr or state.get('Error') or 'it was stopped or killed'}"
    native = {name: state.get(name) for name in ("Status", "ExitCode", "OOMKilled", "Error", "FinishedAt")}
    failure = Failure(category=category, message=message, native=native)
    return Ended(None, failure, _keep_until(inspected), interrupted=was_killed)
