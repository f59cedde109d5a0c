"""Works out what an engine can enforce, from its info."""

import shlex
import sys
from collections.abc import Mapping
from typing import Any

from sandyard.backends.contained import isolation_of
from sandyard.backends.docker.options import DockerOptions
from sandyard.binaries import binary, host_arch
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits
from sandyard.model.validation import normalize_arch

_MAX_PROCESSES = 1_000_000
_START = "open -a Docker  # or: colima start" if sys.platform == "darwin" else "sudo systemctl start docker"


def down(options: DockerOptions, detail: str, remedy: str = _START) -> Capabilities:
    return Capabilities(
        isolation=isolation_of(options.runtime or ""),
        isolation_is_probed=False,
        arch=host_arch(),
        base_image=options.base_image,
        terminals=True,
        ports=True,
        secrets=True,
        shm_size=True,
        no_new_privileges=True,
        maturity="supported",
        checks=[Check(name="engine", ok=False, detail=detail, remedy=remedy)],
    )


def unreachable(options: DockerOptions, why: str) -> Capabilities:
    if not options.host:
        return down(options, f"no engine was found; tried {options.found_by}")
    remedy = 'sudo usermod -aG docker "$USER"  # then log in again' if "Permission denied" in why else _START
    return down(options, f"no engine answers at {options.host}, found by {options.found_by} ({why})", remedy)


def identity_of(info: Mapping[str, Any]) -> str | None:
    return None if "BuildahVersion" in info else info.get("ID")  # Podman makes up a new one each time


def _gpus(info: Mapping[str, Any]) -> int:
    devices = [str(device.get("ID")) for device in info.get("DiscoveredDevices") or []]
    numbered = [name for name in devices if name.startswith("nvidia.com/gpu=") and name.partition("=")[2].isdigit()]
    is_podman = "BuildahVersion" in info  # it lists every runtime that it has heard of
    return len(numbered) or int("nvidia" in (info.get("Runtimes") or {}) and not is_podman)


def _limits(info: Mapping[str, Any]) -> tuple[Limits, Check]:
    maximum = Limits(
        cpus=float(info["NCPU"]) if info.get("CpuCfsQuota") else None,
        memory=info["MemTotal"] if info.get("MemoryLimit") else None,
        max_processes=_MAX_PROCESSES if info.get("PidsLimit") else None,
    )
    missing = [name for name in maximum.not_enforced if name != "disk"]
    lack = f"the engine cannot limit {', '.join(missing)}"
    detail = lack if missing else "memory, process and CPU limits are enforced"
    remedy = "docker info 2>&1 | grep WARNING  # a rootless engine needs cgroup v2 and systemd" if missing else None
    return maximum, Check(name="limits", ok=not missing, required=False, detail=detail, remedy=remedy)


def keeps_files(options: DockerOptions, info: Mapping[str, Any], isolation: Isolation) -> bool:
    """Return whether a container's changes reach the engine. By default, gVisor keeps them where they end with it."""
    setup = (info.get("Runtimes") or {}).get(options.runtime or info.get("DefaultRuntime")) or {}
    return isolation != Isolation.USER_KERNEL or "--overlay2=none" in (setup.get("runtimeArgs") or [])


def isolation_under(runtime: str, info: Mapping[str, Any]) -> Isolation:
    setup = (info.get("Runtimes") or {}).get(runtime) or {}
    return isolation_of(setup.get("runtimeType") or setup.get("path") or runtime)  # not by a name alone


def capabilities_of(options: DockerOptions, info: Mapping[str, Any]) -> Capabilities:
    arch, is_podman = normalize_arch(info.get("Architecture") or ""), "BuildahVersion" in info
    runtimes, runtime = info.get("Runtimes") or {}, options.runtime or info.get("DefaultRuntime") or ""
    if info.get("OSType") != "linux":
        return down(options, "the engine does not run Linux containers", "docker desktop engine use linux")
    if not binary("guest", arch).exists():
        remedy = f"SANDYARD_ARCHES={shlex.quote(arch)} {shlex.quote(sys.executable)} -m pip install --force-reinstall ."
        return down(options, f"the engine runs {arch}, and this installation has no guest for that", remedy)
    if options.runtime and is_podman and runtime != info.get("DefaultRuntime"):
        detail = f"Podman's API cannot choose a runtime; start the service with --runtime {runtime}"
        return down(options, detail, f"podman --runtime {shlex.quote(runtime)} system service --time 0")
    if options.runtime and runtime not in runtimes:
        detail = f"the engine has no runtime {runtime!r}, only {', '.join(sorted(runtimes))}"
        return down(options, detail, "sudoedit /etc/docker/daemon.json && sudo systemctl restart docker")
    isolation = isolation_under(runtime, info)
    maximum, limits = _limits(info)
    gateway = isolation == Isolation.CONTAINER  # the others have a network stack that no helper can join
    engine = f"{'Podman' if is_podman else 'Docker'} {info.get('ServerVersion')} answers at {options.host}"
    return Capabilities(
        isolation=isolation,
        arch=arch,
        base_image=options.base_image,
        networks=[*Network] if gateway else [Network.NONE],
        ports=True,
        secrets=True,
        max_limits=maximum,
        host_limits=options.on_host(info["NCPU"], info["MemTotal"]),
        min_processes=64 if isolation == Isolation.USER_KERNEL else 0,  # gVisor's own threads count
        max_gpus=_gpus(info) if options.gpus is None else options.gpus,
        users=True,
        shm_size=isolation == Isolation.CONTAINER,
        refused_keys=["read_only", "cap_add"],  # the guest is put into its root, and that root can be the host's
        no_new_privileges=True,
        terminals=isolation != Isolation.USER_KERNEL,  # the gVisor that is tested has no Ctrl-C
        maturity="supported",
        checks=[Check(name="engine", ok=True, detail=f"{engine}, with the runtime {runtime}"), limits],
    )
