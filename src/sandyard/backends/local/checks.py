"""Says what works on this host, why the rest does not, and how to mend it."""

import errno
import getpass
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from sandyard.backends.local import base_template, cgroups
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.mountinfo import mounts
from sandyard.backends.local.plan import Setup
from sandyard.backends.local.seccomp import AUDIT_ARCH
from sandyard.backends.local.system import HERE, System
from sandyard.binaries import binary, host_arch
from sandyard.model.capabilities import Check

_RESTART = "sandyard server stop"
_CONTAINER_FLAGS = (
    "--security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined"
)


def _failed(name: str, detail: str, remedy: str) -> Check:
    return Check(name=name, ok=False, detail=detail, remedy=remedy)


def _setting(system: System, name: str) -> str | None:
    try:
        return system.read(Path("/proc/sys", name.replace(".", "/"))).strip()
    except OSError:
        return None


def _in_container(system: System = HERE) -> bool:
    marks = "/.dockerenv", "/run/.containerenv", "/run/systemd/container", "/var/run/secrets/kubernetes.io"
    return any(map(system.exists, marks)) or "Seccomp:\t2" in system.read("/proc/self/status")


def _cgroups_are_mounted_writable() -> bool:
    points = [mount.point for mount in mounts() if mount.type in ("cgroup", "cgroup2")]
    return any(not os.statvfs(point).f_flag & os.ST_RDONLY for point in points if point.exists())


def unfit_platform() -> Check | None:
    """What rules the launcher out."""
    if (system := platform.system()) != "Linux":
        name = "macOS" if system == "Darwin" else system
        remedy = "brew install colima && colima start  # or start any other Docker engine, which Sandyard then uses"
        return _failed("platform", f"local sandboxes need Linux, and this is {name}", remedy)
    if host_arch() not in AUDIT_ARCH or not os.access(binary("launcher"), os.X_OK):
        detail = f"this installation has no launcher that runs on {host_arch()} (x86_64 and aarch64 are supported)"
        remedy = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall .  # in a checkout of Sandyard"
        return _failed("platform", detail, remedy)
    return None


def unfit_host(folder: Path) -> Check | None:
    """What rules this driver out before anything is tried."""
    if problem := unfit_platform():
        return problem
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 12):
        detail = f"local sandboxes need Linux 5.12 or later, and this is {platform.release()}"
        return _failed("platform", detail, "sudo apt install linux-generic-hwe-$(lsb_release -rs) && sudo reboot")
    if any(map(folder.is_relative_to, base_template.shared_folders())):
        detail = f"the state folder {folder.parent} lies among the host's programs, which every sandbox sees"
        return _failed("state folder", detail, "export SANDYARD_HOME=/var/tmp/sandyard-$(id -u)")
    return None


def launch_failed(error: LaunchError | OSError) -> Check:
    if isinstance(error, OSError):
        detail = f"the base template could not be made: {error}"
        return _failed("state folder", detail, "export SANDYARD_HOME=/var/tmp/sandyard-$(id -u)  # a disk with room")
    return trial_failed(error, HERE, binary("launcher"))


def trial_failed(error: LaunchError, system: System, launcher: Path) -> Check:
    denied = error.errno in (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.ENOSYS)
    if denied and system.ids()[0] != 0 and _setting(system, "kernel.apparmor_restrict_unprivileged_userns") == "1":
        profile = f'abi <abi/4.0>, profile sandyard "{launcher}" flags=(unconfined) {{ userns, }}'
        remedy = (
            f"echo {shlex.quote(profile)} | sudo tee /etc/apparmor.d/sandyard"
            " && sudo apparmor_parser -r /etc/apparmor.d/sandyard"
        )
        return _failed("namespaces", f"Ubuntu's AppArmor restriction on user namespaces is on ({error})", remedy)
    for name, value in (("kernel.unprivileged_userns_clone", 1), ("user.max_user_namespaces", 15000)):
        if denied and _setting(system, name) == "0":
            detail = f"user namespaces are turned off by {name}=0 ({error})"
            return _failed("namespaces", detail, f"sudo sysctl -w {name}={value}")
    if denied and _in_container(system):
        detail = f"this seems to be a container that forbids namespaces or mounts ({error})"
        return _failed("namespaces", detail, f"docker run {_CONTAINER_FLAGS} IMAGE  # start the container like this")
    if error.errno == errno.ENODEV:
        return _failed("namespaces", f"the kernel has no overlay file system ({error})", "sudo modprobe overlay")
    remedy = "unshare --user --map-root-user --mount --pid --net --fork --mount-proc true && sudo dmesg | tail"
    return _failed("namespaces", f"a trial sandbox did not start ({error})", remedy)


def _limits_remedy(have: list[str]) -> str:
    if _in_container() and (os.geteuid() == 0 or not _cgroups_are_mounted_writable()):
        remedy = "docker run --privileged --cgroupns=host IMAGE  # start the container like this"
    elif not Path("/sys/fs/cgroup/cgroup.controllers").exists():
        group = f"/sys/fs/cgroup/$c/{shlex.quote(getpass.getuser())}"
        remedy = (
            f"for c in memory pids cpu; do sudo mkdir -p {group} && sudo chown -R $(id -u) {group}"
            f" && echo $$ | sudo tee {group}/cgroup.procs; done; {_RESTART}"
        )
    elif have:
        remedy = (
            "sudo mkdir -p /etc/systemd/system/user@.service.d && printf '[Service]\\nDelegate=cpu memory pids\\n'"
            " | sudo tee /etc/systemd/system/user@.service.d/delegate.conf && sudo reboot"
        )
    else:
        remedy = f"{_RESTART}; systemd-run --user --scope -p Delegate=yes sandyard server start"
    return remedy


def limits(setup: Setup, remedy: Callable[[list[str]], str] = _limits_remedy) -> Check:
    """`remedy` is given the controllers that are there."""
    have = [name for hierarchy in setup.cgroups for name in hierarchy.controllers]
    words = {"memory": "memory", "pids": "process", "cpu": "CPU"}
    if not (missing := [words[name] for name in cgroups.CONTROLLERS if name not in have]):
        detail = f"memory, process and CPU limits are enforced (cgroup v{setup.cgroups[0].version})"
        return Check(name="limits", ok=True, required=False, detail=detail)
    detail = (
        f"{', '.join(missing)} limits are not enforced, since no cgroup is delegated to this user: a hog in a "
        "sandbox can slow the host, and a request that states such a limit is refused"
    )
    return Check(name="limits", ok=False, required=False, detail=detail, remedy=remedy(have))


def users(mode: IdMode) -> Check:
    if mode == IdMode.SINGLE:
        detail = "root is a sandbox's only user, since this account has no subordinate IDs to give"
        remedy = (
            "sudo apt install uidmap; grep -q ^$USER: /etc/subuid"
            " || sudo usermod --add-subuids 600000000-600065535 --add-subgids 600000000-600065535 $USER"
        )
        return Check(name="users", ok=False, required=False, detail=detail, remedy=remedy)
    detail = {
        IdMode.PRIVATE: "each sandbox has unprivileged user IDs of its own",
        IdMode.SHARED: "sandboxes share one range of unprivileged user IDs, since mounts cannot be ID-mapped here",
        IdMode.SUBORDINATE: "a sandbox's root is this account, and its other users are this account's subordinate IDs",
    }[mode]
    return Check(name="users", ok=True, required=False, detail=detail)


def working(setup: Setup) -> list[Check]:
    storage = Check(name="storage", ok=True, required=False, detail="sandboxes' files are kept in the state folder")
    if setup.in_memory:
        storage = Check(
            name="storage",
            ok=False,
            required=False,
            detail="sandboxes' files are kept in memory, since the state folder's file system cannot hold an overlay",
            remedy="export SANDYARD_HOME=/var/tmp/sandyard-$(id -u)  # on ext4, XFS or Btrfs; in a container, a volume",
        )
    started = Check(name="namespaces", ok=True, detail="a trial sandbox started, with seccomp and an overlay root")
    return [started, limits(setup), users(setup.ids), storage]


def network(problem: str | None) -> Check:
    if not problem:
        return Check(
            name="network", ok=True, required=False, detail="sandboxes' TCP can be relayed, where it is allowed"
        )
    detail = f"sandboxes can have no network, since the kernel's nftables NAT cannot be used ({problem})"
    return Check(
        name="network", ok=False, required=False, detail=detail, remedy="sudo modprobe -a nft_chain_nat nft_redir"
    )
