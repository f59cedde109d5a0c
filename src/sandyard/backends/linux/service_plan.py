"""The steps that `plan.py` adds for a service of a stack."""

from collections.abc import Iterator
from pathlib import Path

from sandyard.backends import wiring
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.spec import SandboxSpec, Service
from sandyard.backends.linux.steps import NO_DEV, NO_EXEC, NO_SUID, READ_ONLY, Plan

_HUB_DESCRIPTOR = 0  # in the launcher


def connect(plan: Plan, service: Service) -> None:
    if service.member.interfaces:
        plan.before("hub", *([] if service.hub is None else [service.hub]))
        plan.outside("netlink-from-outside", *wiring.messages(service.member, hub_fd=_HUB_DESCRIPTOR))


def volume_trees(plan: Plan, spec: SandboxSpec, service: Service) -> Iterator[tuple[str, Path, int]]:
    """Make the volumes that are missing, and yield the slot, the folder and the attributes of each tree to take."""
    for index, mount in enumerate(service.volumes):
        folder = service.folder / mount.name
        if not (spec.resuming or folder.exists()):
            plan.before("mkdir", folder)
            if spec.setup.ids == IdMode.SHARED:
                plan.before("chown", folder, spec.base_id)
        yield f"volume{index}", folder, NO_SUID | NO_DEV | (READ_ONLY if mount.mode == "read" else 0)
        if not (mount.nocopy or spec.resuming):
            yield f"fill{index}", folder, NO_SUID | NO_DEV


def fill_volumes(plan: Plan, spec: SandboxSpec, service: Service) -> None:
    """Copy the image's files into empty volumes. That must come before any mount hides them."""
    for index, mount in enumerate(service.volumes):
        if not (mount.nocopy or spec.resuming):
            plan.inside("fill", f"fill{index}", mount.path)


def mounts(plan: Plan, spec: SandboxSpec, service: Service, default_size: int) -> Iterator[tuple[str, str]]:
    """Make its folders in memory, and yield the path and the slot of each of them and of each volume."""
    for index, mount in enumerate(service.volumes):
        yield mount.path, f"volume{index}"
    for index, each in enumerate(service.member.tmpfs):
        options = [f"mode={each.mode:o}", f"size={each.size or default_size}"]
        if spec.setup.ids != IdMode.SINGLE:
            options += [f"uid={each.uid}", f"gid={each.gid}"]
        plan.inside(
            "filesystem", f"tmpfs{index}", "tmpfs", NO_SUID | NO_DEV | (0 if each.executable else NO_EXEC), *options
        )
        yield each.path, f"tmpfs{index}"


def set_up_network(plan: Plan, service: Service) -> None:
    """A new namespace can inherit forwarding from the host, and a service on two networks would then join them."""
    plan.inside("?write", "/proc/sys/net/ipv4/ip_forward", 0)
    for position in range(len(service.member.interfaces)):
        plan.inside("?write", f"/proc/sys/net/ipv6/conf/eth{position}/disable_ipv6", 1)
    for name, value in service.member.container.sysctls.items():
        plan.inside("write", f"/proc/sys/{name.replace('.', '/')}", value)


def make_read_only(plan: Plan, spec: SandboxSpec) -> None:
    """What the guest would write as it starts is written first."""
    plan.inside("?replace", "/etc/resolv.conf", "nameserver 127.0.0.53\n")
    plan.inside("?mkdir", spec.root.workdir)
    plan.inside("read-only", "/")
