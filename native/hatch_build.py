"""Compiles the C programs into the wheel, with the system's C compiler or else with Zig's.

With SANDYARD_RELEASE=1, as scripts/release sets it, nothing of the building machine has a say: Zig compiles for every
architecture, against its own musl.
"""

import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path(__file__).parent
FLAGS = ["-std=c11", "-D_GNU_SOURCE", "-O2", "-static", "-s", "-fstack-protector-strong"]
ARCH = {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine().lower())
RELEASE = os.environ.get("SANDYARD_RELEASE") == "1"
# What Zig links in, and where its package keeps the licence of each.
LINKED = {"musl": "ziglang/lib/libc/musl/COPYRIGHT", "Zig's runtime library": "ziglang/LICENSE"}
PROBE = '#include <linux/seccomp.h>\n#include <stdio.h>\nint main(void) { return puts("") < 0; }\n'


@cache
def system_compiler() -> list[str] | None:
    """The system's compiler, if it can link a static Linux program."""
    compiler = shlex.split(os.environ.get("CC", "cc"))
    with tempfile.TemporaryDirectory() as folder:
        command = [*compiler, *FLAGS, "-x", "c", "-", "-o", f"{folder}/probe"]
        try:
            subprocess.run(command, input=PROBE, text=True, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    return compiler


def own_compiler(arch: str) -> list[str] | None:
    """None where it takes Zig's."""
    return system_compiler() if arch == ARCH and not RELEASE else None


def arches() -> list[str]:
    """SANDYARD_ARCHES adds others, for an engine on another kind of machine."""
    if RELEASE:
        return ["aarch64", "x86_64"]
    return sorted({ARCH, *os.environ.get("SANDYARD_ARCHES", "").replace(",", " ").split()})


def notice() -> str:
    zig = importlib.metadata.distribution("ziglang")
    return "\n".join(
        f"The programs in this folder contain parts of {name}, under this licence:\n\n"
        + Path(str(zig.locate_file(path))).read_text("utf-8")
        for name, path in LINKED.items()
    )


class NativeHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if all(map(own_compiler, arches())) else ["ziglang>=0.13"]

    def compile(self, arch: str) -> None:
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{arch}-linux-musl"]
        compiler = own_compiler(arch) or zig
        folder = Path(self.root, "src/sandyard/_native", arch)
        folder.mkdir(parents=True, exist_ok=True)
        for program in ("launcher", "guest", *["init"] * (arch == "x86_64")):  # QEMU has microVMs for no other
            sources = sorted([*NATIVE.glob(f"{program}/*.c"), *NATIVE.glob("common/*.c")])
            # Renamed into place, since a running sandbox may be using the old one.
            partial = folder / f"{program}.partial"
            extra = [] if RELEASE else shlex.split(os.environ.get("SANDYARD_CFLAGS", ""))
            subprocess.run([*compiler, *FLAGS, *extra, *sources, "-o", partial], check=True)
            partial.replace(folder / f"sandyard-{program}")
        if compiler is zig:
            (folder / "NOTICE").write_text(notice(), "utf-8")
        else:
            (folder / "NOTICE").unlink(missing_ok=True)

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for arch in arches():
            self.compile(arch)
            build_data["artifacts"] += [f"/src/sandyard/_native/{arch}/{name}" for name in ("sandyard-*", "NOTICE")]
        # A release suits any machine: Python loads none of the programs, and a Mac sends them to its engine.
        if sys.platform == "linux" and not RELEASE:
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-linux_{ARCH}"
