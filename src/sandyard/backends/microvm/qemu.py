"""QEMU's command line, and the plan that confines it on the host."""

import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandyard.backends.local.plan import CONTROL_SOCKET, FILES, GUEST_LOG, GUEST_SOCKET, KEEP, Plan
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB, MIB

# In a sandbox's folder. The server holds the port behind GUEST_SOCKET, and uses the other for a moment at a time.
ERRANDS_SOCKET, MONITOR_SOCKET = "errands.sock", "monitor.sock"
DISK, LOGS, KVM, NOTE = f"{FILES}/disk", f"{FILES}/logs", f"{FILES}/kvm", "note"
LOGS_SIZE = 3 * GIB // 2

_NAMESPACES = 0x10000000 | 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000 | 0x40000000  # all but cgroup and time
_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC = 1, 2, 4, 8
_SYSTEM = "/usr", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache"
_OF_ITS_PREFIX = "lib", "lib64", "share/qemu", "share/seabios"
_PORTS = GUEST_SOCKET, ERRANDS_SOCKET
_FIRST_PORT, _STATE, _MONITOR = 3, 5, 6  # descriptors
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


@dataclass(frozen=True)
class Shape:
    cpus: int
    mebibytes: int

    @classmethod
    def of(cls, limits: Limits) -> "Shape":
        """With room for the kernel, so that a cgroup in the machine meets the limit before the machine does."""
        assert limits.cpus and limits.memory
        cpus = math.ceil(limits.cpus)
        return cls(cpus, math.ceil(limits.memory * 1.06 / MIB / 2) * 2 + 144 + 2 * cpus)


@dataclass(frozen=True)
class Kit:
    """What machines are started with. `folder` holds the kernel, the initramfs and saved states."""

    qemu: Path
    folder: Path
    tsc_khz: int | None  # of the host, for an emulated machine; None means KVM

    def state(self, shape: Shape) -> Path:
        return self.folder / f"state-{shape.cpus}-{shape.mebibytes}"


@dataclass(frozen=True)
class Machine:
    kit: Kit
    shape: Shape
    image: Path
    disk_size: int
    state: Path | None = None  # a saved one, to start from
    is_trial: bool = False  # it has a console and a monitor, since nothing of a tenant's runs in it


def _options(machine: Machine) -> Iterator[tuple[str, str]]:
    kit, line = machine.kit, "console=ttyS0 quiet panic=-1 reboot=t"
    yield "-machine", "microvm,rtc=on"
    if kit.tsc_khz is None:
        yield from (("-accel", "kvm"), ("-cpu", "host"))
    else:
        # The richest CPU is the slowest to emulate. This one is enough for programs built for x86-64-v2.
        yield from (("-accel", "tcg,tb-size=128"), ("-cpu", "Nehalem-v1,+rdrand"))
        line += f" tsc=reliable tsc_early_khz={kit.tsc_khz} no_timer_check mitigations=off"
    yield from (("-smp", str(machine.shape.cpus)), ("-m", f"{machine.shape.mebibytes}M"))
    yield from (("-kernel", "/vm/kernel"), ("-initrd", "/vm/initramfs"), ("-append", line))
    yield from (("-display", "none"), ("-nic", "none"), ("-sandbox", _SECCOMP))
    yield "-serial", "stdio" if machine.is_trial else "null"
    sparse = "discard=unmap,detect-zeroes=unmap,werror=report"
    drives = {"image": "readonly=on", "disk": sparse, "logs": f"{sparse},cache=unsafe", "note": "cache=unsafe"}
    for name, how in drives.items():
        yield "-drive", f"id={name},file=/vm/{name},format=raw,if=none,file.locking=off,{how}"
        yield "-device", f"virtio-blk-device,drive={name},serial={name}"
    yield "-device", f"virtio-serial-device,max_ports={len(_PORTS) + 1}"
    for index in range(len(_PORTS)):
        yield "-chardev", f"socket,id=port{index},fd={_FIRST_PORT + index},server=on,wait=off"
        yield "-device", f"virtserialport,chardev=port{index},nr={index + 1}"
    if machine.state:
        yield "-incoming", f"fd:{_STATE}"
    if machine.is_trial:
        yield from (("-chardev", f"socket,id=qmp,fd={_MONITOR},server=on,wait=off"), ("-mon", "qmp,mode=control"))


def _shown(machine: Machine, as_root: bool) -> dict[str, tuple[Path, int]]:
    """All that QEMU can see: each path, with its source and its mount's attributes."""
    kit, data = machine.kit, _NO_SUID | _NO_DEV | _NO_EXEC
    programs = [Path(path) for path in _SYSTEM]
    if not any(map(kit.qemu.is_relative_to, programs)):
        programs += [kit.qemu, *(kit.qemu.parent.parent / name for name in _OF_ITS_PREFIX)]
    shown = {str(path): (path, _READ_ONLY | _NO_SUID | _NO_DEV) for path in programs if path.exists()}
    for name, path in (("kernel", kit.folder / "kernel"), ("initramfs", kit.folder / "initramfs")):
        shown[f"/vm/{name}"] = path, _READ_ONLY | data
    shown["/vm/image"] = machine.image, _READ_ONLY | data
    shown |= {f"/vm/{Path(name).name}": (Path(name), data) for name in (DISK, LOGS, NOTE)}
    shown |= {path: (Path(path), _NO_SUID | _NO_EXEC) for path in ("/dev/null", "/dev/urandom")}
    if kit.tsc_khz is None:
        shown["/dev/kvm"] = Path(KVM if as_root else "/dev/kvm"), _NO_SUID | _NO_EXEC
    return shown


def plan_for(machine: Machine, own_id: int | None, lifetime: float) -> Plan:
    """The launcher runs it in the sandbox's folder. Root gives QEMU an ID of its own; another user has only its own."""
    plan, shown = Plan(), _shown(machine, own_id is not None)
    plan.before("sandbox", _NAMESPACES, 30_000, round(lifetime * 1000))
    plan.before("create", "log", GUEST_LOG)
    plan.before("listen", "control", CONTROL_SOCKET)
    for name in (*_PORTS, *[MONITOR_SOCKET] * machine.is_trial):
        plan.before("listen", name, name)
    plan.before("open", "null", "/dev/null")
    if machine.state:
        plan.before("open", "state", machine.state)
    if own_id is None:
        plan.outside("map", "setgroups", "deny")
    else:
        for name in (DISK, LOGS, NOTE, *[KVM] * (machine.kit.tsc_khz is None)):
            plan.before("chown", name, own_id)
    plan.outside("map", "uid_map", f"0 {own_id or os.geteuid()} 1")
    plan.outside("map", "gid_map", f"0 {own_id or os.getegid()} 1")

    plan.inside("private")
    for path, (source, attributes) in shown.items():
        plan.inside("tree", path, source, attributes, "recursive")
    plan.inside("become-root")
    plan.inside("filesystem", "root", "tmpfs", _NO_SUID | _NO_DEV | _NO_EXEC, "mode=755", "size=64k", "nr_inodes=256")
    plan.inside("attach", "root", "/dev")  # any folder would do
    plan.inside("pivot", "/dev")
    for path in shown:
        plan.inside("attach", path, path)
    plan.inside("open", "qemu", machine.kit.qemu)
    largest_file = max(machine.disk_size, LOGS_SIZE, machine.shape.mebibytes * MIB)
    for number, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, largest_file)):
        plan.inside("rlimit", number, most, most)
    plan.inside("no-new-privileges")
    plan.inside("capabilities", 0)
    descriptors = "null", "log", "log", *_PORTS, "state", MONITOR_SOCKET
    flags = "-nodefaults", "-no-user-config", "-no-reboot"
    arguments = (word for pair in _options(machine) for word in pair)
    plan.inside("exec", "qemu", len(descriptors), *descriptors, machine.kit.qemu, *flags, *arguments)

    for name in (LOGS, KVM):
        plan.after("remove", name)
    plan.after("keep-if", KEEP)
    plan.after("remove", FILES)
    return plan
