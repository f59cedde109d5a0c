"""Says what works on this host, why the rest does not, and how to mend it."""

import errno
import hashlib
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from sandyard.backends.linux import cgroups, host_trees
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.seccomp import AUDIT_ARCH
from sandyard.backends.linux.spec import Setup
from sandyard.backends.linux.system import HERE, System
from sandyard.binaries import binary, host_arch
from sandyard.model.capabilities import Check

STARTED = Check(name="namespaces", ok=True, detail="a trial sandbox started, with seccomp and an overlay root")
REINSTALL = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall .  # in a checkout of Sandyard"
_RESTART = "sandyard server stop"
_MOVE_HOME = "export SANDYARD_HOME=/var/tmp/sandyard-$(id -u)"
_EMPTY_IN_PROC = "/proc/sys/fs/binfmt_misc", "/proc/fs/nfsd"
_CONTAINER_FLAGS = (
    "--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined"
)


def failed_check(name: str, detail: str, remedy: str) -> Check:
    return Check(name=name, ok=False, detail=detail, remedy=remedy)


def _optional_check(name: str, detail: str, remedy: str | None = None) -> Check:
    """Return a check that sandboxes can do without. It has failed if it has a remedy."""
    return Check(name=name, ok=not remedy, required=False, detail=detail, remedy=remedy)


def _setting(system: System, name: str) -> str:
    return system.text_of(Path("/proc/sys", name.replace(".", "/"))).strip()


def _in_container(system: System = HERE) -> bool:
    marks = "/.dockerenv", "/run/.containerenv", "/run/systemd/container", "/var/run/secrets/kubernetes.io"
    return any(map(system.exists, marks)) or "Seccomp:\t2" in system.read("/proc/self/status")


def _cgroups_are_mounted_writable() -> bool:
    points = [mount.point for mount in HERE.mounts() if mount.type in ("cgroup", "cgroup2")]
    return any(not os.statvfs(point).f_flag & os.ST_RDONLY for point in points if point.exists())


def platform_problem() -> Check | None:
    """Return the failed check that rules the launcher out, if any."""
    if (system := platform.system()) != "Linux":
        name = "macOS" if system == "Darwin" else system
        remedy = "brew install colima && colima start  # or start any other Docker engine, which Sandyard then uses"
        return failed_check("platform", f"local sandboxes need Linux, and this is {name}", remedy)
    if host_arch() not in AUDIT_ARCH or not os.access(binary("launcher"), os.X_OK):
        detail = f"this installation has no launcher that runs on {host_arch()} (x86_64 and aarch64 are supported)"
        return failed_check("platform", detail, REINSTALL)
    return None


def host_problem(folder: Path) -> Check | None:
    """Return the failed check that rules this host out before anything is tried, if any."""
    if problem := platform_problem():
        return problem
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 12):
        detail = f"local sandboxes need Linux 5.12 or later, and this is {platform.release()}"
        return failed_check("platform", detail, "sudo apt install linux-generic-hwe-$(lsb_release -rs) && sudo reboot")
    if any(map(folder.is_relative_to, host_trees.shared_folders())):
        detail = f"the state folder {folder.parent} lies among the host's programs, which every sandbox sees"
        return failed_check("state folder", detail, _MOVE_HOME)
    return None


def launch_failed(error: LaunchError | OSError) -> Check:
    if isinstance(error, OSError):
        detail = f"the base template could not be made: {error}"
        return failed_check("state folder", detail, f"{_MOVE_HOME}  # a disk with room")
    return trial_failed(error, HERE, binary("launcher").resolve())


def _apparmor_remedy(launcher: Path) -> str:
    """Return the command that adds a profile. Each installation has its own, so none replaces another's."""
    name = f"sandyard-{hashlib.sha256(os.fsencode(launcher)).hexdigest()[:12]}"
    pattern = re.sub(r'[\\"*?\[\]{}^]', r"\\\g<0>", str(launcher))
    profile = f'abi <abi/4.0>, profile {name} "{pattern}" flags=(unconfined) {{ userns, }}'
    file = f"/etc/apparmor.d/{name}"
    return f"printf '%s\\n' {shlex.quote(profile)} | sudo tee {file} && sudo apparmor_parser -r {file}"


def _covered_parts_of_proc(system: System) -> list[str]:
    """Return the mounts that hide something in /proc. The kernel then gives a user namespace no /proc of its own."""
    points = [mount.point for mount in system.mounts() if Path("/proc") in mount.point.parents]
    return sorted({str(point) for point in points if not any(map(point.is_relative_to, _EMPTY_IN_PROC))})


def trial_failed(error: LaunchError, system: System, launcher: Path) -> Check:
    denied = error.errno in (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.ENOSYS)
    if denied and system.ids()[0] != 0 and _setting(system, "kernel.apparmor_restrict_unprivileged_userns") == "1":
        remedy = _apparmor_remedy(launcher)
        return failed_check("namespaces", f"Ubuntu's AppArmor restriction on user namespaces is on ({error})", remedy)
    for name, value in (("kernel.unprivileged_userns_clone", 1), ("user.max_user_namespaces", 15000)):
        if denied and _setting(system, name) == "0":
            detail = f"user namespaces are turned off by {name}=0 ({error})"
            return failed_check("namespaces", detail, f"sudo sysctl -w {name}={value}")
    container_remedy = f"docker run {_CONTAINER_FLAGS} IMAGE  # start the container like this"
    in_container = _in_container(system)
    if denied and "proc" in error.step.split() and (covered := _covered_parts_of_proc(system)):
        detail = f"mounts cover parts of /proc, so a sandbox may have none: {', '.join(covered[:5])} ({error})"
        on_a_host = "sudo mkdir -p /run/whole-proc && sudo mount -t proc proc /run/whole-proc"
        return failed_check("namespaces", detail, container_remedy if in_container else on_a_host)
    if denied and in_container:
        detail = f"this seems to be a container that forbids namespaces or mounts ({error})"
        return failed_check("namespaces", detail, container_remedy)
    if error.errno == errno.ENODEV:
        return failed_check("namespaces", f"the kernel has no overlay file system ({error})", "sudo modprobe overlay")
    remedy = "unshare --user --map-root-user --mount --pid --net --fork --mount-proc true && sudo dmesg | tail"
    return failed_check("namespaces", f"a trial sandbox did not start ({error})", remedy)


def _limits_remedy(have: list[str]) -> str:
    if _in_container() and (os.geteuid() == 0 or not _cgroups_are_mounted_writable()):
        return "docker run --privileged --cgroupns=host IMAGE  # start the container like this"
    if not Path("/sys/fs/cgroup/cgroup.controllers").exists():
        group = f"/sys/fs/cgroup/$c/user-{os.geteuid()}"
        return (
            f"for c in memory pids cpu; do sudo mkdir -p {group} && sudo chown -R $(id -u) {group}"
            f" && echo $$ | sudo tee {group}/cgroup.procs; done; {_RESTART}"
        )
    if have:
        return (
            "sudo mkdir -p /etc/systemd/system/user@.service.d && printf '[Service]\\nDelegate=cpu memory pids\\n'"
            " | sudo tee /etc/systemd/system/user@.service.d/delegate.conf && sudo reboot"
        )
    return f"{_RESTART}; systemd-run --user --scope -p Delegate=yes sandyard server start"


def limits(setup: Setup, remedy: Callable[[list[str]], str] = _limits_remedy) -> Check:
    """Say which limits are enforced. `remedy` is called with the controllers that are there."""
    have = [name for hierarchy in setup.cgroups for name in hierarchy.controllers]
    words = {"memory": "memory", "pids": "process", "cpu": "CPU"}
    if not (missing := [words[name] for name in cgroups.CONTROLLERS if name not in have]):
        detail = f"memory, process and CPU limits are enforced (cgroup v{setup.cgroups[0].version})"
        return _optional_check("limits", detail)
    detail = (
        f"{', '.join(missing)} limits are not enforced, since no cgroup is delegated to this user: a hog in a "
        "sandbox can slow the host, and a request that states such a limit is refused"
    )
    if "memory" not in have:
        detail += "; memory is watched instead, and a command that goes over is killed"
    return _optional_check("limits", detail, remedy(have))


def users(mode: IdMode) -> Check:
    if mode == IdMode.SINGLE:
        detail = (
            "root is a sandbox's only user, since this account has no subordinate IDs to give: "
            "every file stays root's, and no program can switch to another user"
        )
        remedy = (
            "sudo apt install uidmap; grep -q ^$USER: /etc/subuid"
            " || sudo usermod --add-subuids 600000000-600065535 --add-subgids 600000000-600065535 $USER"
        )
        return _optional_check("users", detail, remedy)
    detail = {
        IdMode.PRIVATE: "each sandbox has unprivileged user IDs of its own",
        IdMode.SHARED: "sandboxes share one range of unprivileged user IDs, since mounts cannot be ID-mapped here",
        IdMode.SUBORDINATE: "a sandbox's root is this account, and its other users are this account's subordinate IDs",
    }[mode]
    return _optional_check("users", detail)


def working(setup: Setup) -> list[Check]:
    storage = _optional_check("storage", "sandboxes' files are kept in the state folder")
    if setup.in_memory:
        detail = "sandboxes' files are kept in memory, since the state folder's file system cannot hold an overlay"
        storage = _optional_check("storage", detail, f"{_MOVE_HOME}  # on ext4, XFS or Btrfs; in a container, a volume")
    return [STARTED, limits(setup), users(setup.ids), storage]


def network(problem: str | None) -> Check:
    if not problem:
        return _optional_check("network", "sandboxes' TCP can be relayed, where it is allowed")
    detail = f"sandboxes can have no network, since the kernel's nftables NAT cannot be used ({problem})"
    return _optional_check("network", detail, "sudo modprobe -a nft_chain_nat nft_redir")
