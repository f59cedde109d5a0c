"""Says what a host lacks for microVMs, and how to mend it."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from sandyard.backends.linux import ids
from sandyard.backends.linux.checks import REINSTALL, failed_check
from sandyard.backends.linux.disks import mkfs
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.microvm.options import MicroVmOptions
from sandyard.binaries import binary, host_arch
from sandyard.model.capabilities import Check

AGAIN = "sandyard backends --refresh"


def id_mode() -> IdMode | None:
    """Return an ID mode in which an image's files can have their own owners."""
    return next((mode for mode in ids.candidates() if mode in (IdMode.PRIVATE, IdMode.SUBORDINATE)), None)


def find_qemu(options: MicroVmOptions) -> Path | None:
    found = shutil.which(os.path.expanduser(options.qemu))
    return Path(found).resolve() if found else None


def fetch_kernel(options: MicroVmOptions, kernel: Path) -> str:
    return "sandyard microvm kernel" + (f" --folder {shlex.quote(str(kernel))}" if options.kernel else "")


def lacks(options: MicroVmOptions, kernel: Path) -> list[Check]:
    """Return the failed checks that rule this driver out before anything is tried."""
    if (sys.platform, host_arch()) != ("linux", "x86_64"):
        detail = f"QEMU has microVMs only for Linux on x86_64, and this is {sys.platform} on {host_arch()}"
        return [Check(name="platform", ok=False, detail=detail)]
    missing = []
    if not os.access(binary("init"), os.X_OK):
        missing.append(failed_check("platform", "this installation has no first process for a machine", REINSTALL))
    if not find_qemu(options):
        detail = f"there is no program {options.qemu!r}"
        missing.append(failed_check("qemu", detail, "sudo apt install qemu-system-x86"))
    if not (os.access(kernel / "vmlinuz", os.R_OK) and (kernel / "vmlinuz").is_file()):
        missing.append(failed_check("kernel", f"there is no kernel in {kernel}", fetch_kernel(options, kernel)))
    if not mkfs():
        missing.append(failed_check("disks", "there is no mkfs.ext4 to make disks with", "sudo apt install e2fsprogs"))
    if not id_mode():
        detail = "an image's files cannot be given their owners: that takes the host's root, or subordinate IDs"
        remedy = (
            'sudo apt install uidmap && sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 "$USER"'
        )
        missing.append(failed_check("users", detail, remedy))
    return missing


def no_kvm(options: MicroVmOptions) -> str | None:
    """Say why KVM is not worth a trial, or return None if it is."""
    if not options.kvm:
        return "the config turns KVM off"
    if not os.path.exists("/dev/kvm"):
        return "there is no /dev/kvm"
    return None if os.access("/dev/kvm", os.R_OK | os.W_OK) else "this user may not open /dev/kvm"


def emulation(options: MicroVmOptions, why: str) -> Check:
    if options.accept_emulation:
        detail = f"{why}, so machines are emulated. That is no security boundary, and the config accepts it"
        return Check(name="kvm", ok=False, required=False, detail=detail)
    detail = f"{why}, and emulation is no security boundary; for trusted code, set accept_emulation = true"
    if "may not open" in why:
        remedy = 'sudo usermod -aG kvm "$USER"  # then log in again, and: sandyard server stop'
        return failed_check("kvm", detail, remedy)
    return failed_check("kvm", detail, f"{AGAIN}  # once this host has virtualization, nested if it is a VM itself")
