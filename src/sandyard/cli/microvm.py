"""`microvm kernel`: gives this machine's `microvm` backends a kernel."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

from sandyard.cli.options import Group
from sandyard.cli.output import out, plain
from sandyard.cli.parser import Option
from sandyard.home import Home
from sandyard.model.errors import ErrorCode, SandyardError, invalid

group = Group("What the driver microvm needs on this machine.")

_USUAL_PACKAGE = "linux-image-cloud-amd64"
_CONTENTS = "vmlinuz", "modules"
_BOOT_HEADER = 0x202, b"HdrS"


def _run(folder: Path, *command: str | Path) -> str:
    env = os.environ | {"LC_ALL": "C"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        said = " ".join(done.stderr.split())[-300:]
        message = f"{command[0]} failed ({said}); run `sudo apt-get update`, or name a kernel with --file"
        raise SandyardError(ErrorCode.UNAVAILABLE, "kernel_unavailable", message)
    return done.stdout


def _fetch(package: str, work: Path, made: Path) -> str:
    """Unpack a kernel package, and return its name. For a meta-package, that is the package it depends on."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]{1,100}", package):
        raise invalid(f"{package[:100]!r} is not a package's name; try {_USUAL_PACKAGE}")
    if not all(map(shutil.which, ("apt-cache", "apt-get", "dpkg-deb"))):
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_apt", "this machine has no apt; name a kernel with --file")
    if named := re.search(r"^ +Depends: (linux-image-\S+)", _run(work, "apt-cache", "depends", package), re.MULTILINE):
        package = named[1]
    out.status(f"fetching {package}")
    _run(work, "apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", package)
    for archive in work.glob("*.deb"):
        _run(work, "dpkg-deb", "--extract", archive, work / "files")
    kernels, modules = ([*work.glob(f"files/{each}")] for each in ("boot/vmlinuz-*", "**/lib/modules/*"))
    if (len(kernels), len(modules)) != (1, 1):
        raise invalid(f"{package} does not hold one kernel with its modules; try {_USUAL_PACKAGE}, or --file")
    kernels[0].rename(made / "vmlinuz")
    modules[0].rename(made / "modules")
    return package


def _link_kernel(file: Path, modules: Path | None, made: Path) -> str:
    offset, magic = _BOOT_HEADER
    try:
        with open(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
            start = opened.read(offset + len(magic)) or b""
    except OSError as error:
        raise invalid(f"cannot read {file} ({error.strerror}); name a kernel that this user can read") from None
    if start[offset:] != magic and not start.startswith(b"\x7fELF"):
        raise invalid(f"{file} is no kernel for x86; name a vmlinuz or a vmlinux")
    if modules and not (modules / "kernel").is_dir():
        raise invalid(f"{modules} holds no kernel's modules; name a folder like /lib/modules/VERSION")
    (made / "vmlinuz").symlink_to(file.resolve())
    modules = modules or Path("/lib/modules", file.resolve().name.partition("-")[2])
    if (modules / "kernel").is_dir():
        (made / "modules").symlink_to(modules.resolve())
    return str(file.resolve())


@group.command("kernel", "sandyard microvm kernel", "sandyard microvm kernel --file /boot/vmlinuz-6.1.0-40-amd64")
def kernel(
    package: Annotated[str | None, Option("NAME", f"Unpack this package. Default: {_USUAL_PACKAGE}.")] = None,
    file: Annotated[Path | None, Option("FILE", "Use this kernel, where it is.")] = None,
    modules: Annotated[Path | None, Option("FOLDER", "Its modules. Default: its version's in /lib/modules.")] = None,
    folder: Annotated[Path | None, Option("FOLDER", "Put it here, for a backend's key `kernel`.")] = None,
) -> None:
    """Fetch a kernel through this machine's apt, without installing it, or name one. Sandboxes that run keep theirs."""
    if (file and package) or (modules and not file):
        raise invalid("give --package, or else --file and perhaps --modules")
    if folder is None:
        home = Home.locate()
        home.create()
        folder = home.path / "microvm/kernel"
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or set(os.listdir(folder)) - set(_CONTENTS)):
        raise invalid(f"{folder} holds something else than a kernel; name a new folder")
    if any(path.resolve().is_relative_to(folder) for path in (file, modules) if path):
        raise invalid(f"what is in {folder} would be replaced; name a kernel that is elsewhere")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as name:
        made = Path(name, "made")
        made.mkdir()
        source = _link_kernel(file, modules, made) if file else _fetch(package or _USUAL_PACKAGE, Path(name), made)
        if folder.exists():
            folder.rename(Path(name, "old"))
        made.rename(folder)
    text = f"{plain(folder)} has the kernel {plain(source)}; `sandyard doctor` tries it"
    out.done({"folder": str(folder), "source": source}, text)
