"""Runs a command on this kernel as if the host were set up otherwise. Needs root.

    python other_host.py KIND SCRATCH COMMAND...

Every change is a mount in a namespace of its own, or a setting of this process.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from sandyard.backends.linux.seccomp import compile_filter
from sandyard.binaries import host_arch

ACCOUNT = 54321
REPO = Path(__file__).resolve().parents[2]
libc = ctypes.CDLL(None, use_errno=True)


def mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True)


def replace_file(path, text, scratch):
    stand_in = scratch / Path(path).name
    stand_in.write_text(text)
    stand_in.chmod(0o644)
    mount("--bind", stand_in, path)


def open_the_way_to(paths, scratch):
    """Python or the checkout can lie below a folder that only root may enter."""
    closed = {parent for path in paths for parent in (path, *path.parents) if not parent.stat().st_mode & 0o001}
    for number, folder in enumerate(sorted(closed)):
        kept = scratch / f"closed{number}"
        kept.mkdir(exist_ok=True)
        mount("--rbind", folder, kept)
        mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
        for child in kept.iterdir():
            if any(path == folder or path.is_relative_to(folder / child.name) for path in paths):
                (Path.mkdir if child.is_dir() else Path.touch)(folder / child.name)
                mount("--rbind", child, folder / child.name)
        subprocess.run(["umount", "--lazy", kept], check=True)


def become_ordinary(scratch, *, subordinate, named=True):
    open_the_way_to([REPO, Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve()], scratch)
    account = f"ordinary:x:{ACCOUNT}:{ACCOUNT}::{scratch}/user:/bin/sh\n"
    replace_file("/etc/passwd", Path("/etc/passwd").read_text() + account * named, scratch)
    for path in filter(os.path.exists, ("/etc/subuid", "/etc/subgid")):
        replace_file(path, "ordinary:700000000:65536\n" if subordinate else "", scratch)
    scratch.chmod(0o755)
    (scratch / "user").mkdir(exist_ok=True)
    os.chown(scratch / "user", ACCOUNT, ACCOUNT)
    os.environ.update(HOME=f"{scratch}/user", USER="ordinary", LOGNAME="ordinary", TEST_SCRATCH=f"{scratch}/user")
    if not named:
        del os.environ["USER"], os.environ["LOGNAME"], os.environ["HOME"]
    os.setgroups([])
    os.setresgid(ACCOUNT, ACCOUNT, ACCOUNT)
    os.setresuid(ACCOUNT, ACCOUNT, ACCOUNT)


def forbid_namespaces():
    """With a sandbox's own filter, which is much like a container's."""
    code = compile_filter(host_arch())

    class Program(ctypes.Structure):
        _fields_ = [("length", ctypes.c_ushort), ("code", ctypes.c_char_p)]

    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, ctypes.byref(Program(len(code) // 8, code)), 0, 0) == 0


def pretend_setting(name, value):
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", "/proc/sys/kernel")
    Path("/proc/sys/kernel/random").mkdir()
    for file, text in ((name, value), ("random/boot_id", "0")):
        Path("/proc/sys/kernel", file).write_text(text)


def mount_as_wsl_does():
    """A driver's files below /usr/lib, and no access times in /proc and /sys."""
    folder = next(filter(Path.is_dir, (Path("/usr/lib", name) for name in ("tmpfiles.d", "sysctl.d", "udev"))))
    mount("-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    (folder / "libcuda.so").write_text("a driver\n")
    for path in ("/proc", "/sys"):
        mount("-o", "remount,bind,nosuid,nodev,noexec,noatime", path)


def main(kind, scratch, *command):
    scratch = Path(scratch)
    assert libc.unshare(0x20000) == 0
    mount("--make-rprivate", "/")
    if kind in ("ordinary", "subordinate"):
        become_ordinary(scratch, subordinate=kind == "subordinate")
    elif kind == "nameless":  # as under `docker run --user N`
        become_ordinary(scratch, subordinate=False, named=False)
    elif kind == "wsl":
        mount_as_wsl_does()
        become_ordinary(scratch, subordinate=False)
    elif kind == "covered-proc":
        mount("--bind", "/dev/null", "/proc/cmdline")
        become_ordinary(scratch, subordinate=False)
    elif kind == "other-etc":  # with what the test has put in its folder `etc`
        (scratch / "work").mkdir()
        mount("-t", "overlay", "-o", f"lowerdir=/etc,upperdir={scratch}/etc,workdir={scratch}/work", "overlay", "/etc")
    elif kind == "no-idmap":
        assert libc.prctl(24, 21, 0, 0, 0) == 0  # without CAP_SYS_ADMIN, as in a container
    elif kind == "overlay-home":
        for name in ("lower", "upper", "work", "merged"):
            (scratch / name).mkdir()
        options = f"lowerdir={scratch}/lower,upperdir={scratch}/upper,workdir={scratch}/work"
        mount("-t", "overlay", "-o", options, "overlay", scratch / "merged")
        os.environ["TEST_SCRATCH"] = f"{scratch}/merged"
    elif kind == "small-disk":
        mount("-t", "tmpfs", "-o", "size=48m", "tmpfs", scratch)
    elif kind == "next-boot":  # with the home on the file system in disk.img
        (scratch / "disk").mkdir(exist_ok=True)
        mount("-o", "loop", scratch / "disk.img", scratch / "disk")
        shutil.rmtree(scratch / "disk/home/local/templates", ignore_errors=True)  # no boot trusts another's
        os.environ["TEST_SCRATCH"] = f"{scratch}/disk"
    elif kind == "container":
        forbid_namespaces()
    elif kind == "ubuntu":  # a stand-in: this kernel has no AppArmor
        pretend_setting("apparmor_restrict_unprivileged_userns", "1")
        become_ordinary(scratch, subordinate=False)
        forbid_namespaces()
    elif kind == "secrets-in-usr":
        for name in ("upper/etc", "upper/share", "work"):
            (scratch / name).mkdir(parents=True)
        for name, mode in (("etc/npmrc", 0o644), ("share/private", 0o600), ("share/public", 0o644)):
            (scratch / "upper" / name).write_text(f"{name}\n")
            (scratch / "upper" / name).chmod(mode)
        options = f"lowerdir=/usr/local,upperdir={scratch}/upper,workdir={scratch}/work"
        mount("-t", "overlay", "-o", options, "overlay", "/usr/local")
    os.environ["SANDYARD_HOME"] = f"{os.environ.get('TEST_SCRATCH', scratch)}/home"
    os.execv(command[0], command)


main(*sys.argv[1:])
