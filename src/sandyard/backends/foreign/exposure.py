"""Judges whether what a container is given amounts to a way onto its host, with no I/O."""

import posixpath
from collections.abc import Iterable
from pathlib import PurePosixPath

_POWERS = {"ALL", "BPF", "DAC_READ_SEARCH", "MAC_ADMIN", "SYS_ADMIN", "SYS_BOOT", "SYS_MODULE", "SYS_RAWIO"}
_ENGINES = "containerd", "containers", "crio", "docker", "k3s", "kubelet", "podman", "rancher"
_CONTROLS = [
    *("/boot", "/dev", "/etc/kubernetes", "/proc", "/root/.ssh", "/run/dbus", "/run/systemd", "/run/user", "/sys"),
    *(f"{parent}/{engine}" for parent in ("/run", "/var/lib") for engine in _ENGINES),
]
_SYSTEM = "/bin", "/etc", "/lib", "/sbin", "/usr", "/var/spool"
_HARMLESS = "/dev/dri", "/dev/fuse", "/dev/kvm", "/dev/net/tun", "/dev/null", "/dev/nvidia", "/dev/urandom"


def has_host_powers(capabilities: Iterable[str]) -> bool:
    return any(name.upper().removeprefix("CAP_") in _POWERS for name in capabilities)


def leads_to_host(source: str, *, writable: bool) -> bool:
    """Return whether this path of the host, as a mount or a device, lets a container act on the host itself.

    A socket takes orders even through a read-only mount, and so does a folder that holds one.
    """
    path = PurePosixPath(posixpath.normpath("/" + source.lstrip("/")))
    if path.is_relative_to("/var/run"):
        path = "/run" / path.relative_to("/var/run")
    if str(path).startswith(_HARMLESS):
        return False
    near = [PurePosixPath(each) for each in (*_CONTROLS, *(_SYSTEM if writable else ()))]
    return path.suffix in (".sock", ".socket") or any(path.is_relative_to(n) or n.is_relative_to(path) for n in near)
