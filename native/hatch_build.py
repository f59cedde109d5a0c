"""Compiles the C programs into the wheel, with the system's C compiler or else with Zig's."""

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


def arches() -> list[str]:
    """SANDYARD_ARCHES adds others, for an engine on another kind of machine."""
    return sorted({ARCH, *os.environ.get("SANDYARD_ARCHES", "").replace(",", " ").split()})


class NativeHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if system_compiler() and arches() == [ARCH] else ["ziglang>=0.13"]

    def compile(self, arch: str) -> None:
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{arch}-linux-musl"]
        compiler = (system_compiler() if arch == ARCH else None) or zig
        folder = Path(self.root, "src/sandyard/_native", arch)
        folder.mkdir(parents=True, exist_ok=True)
        for program in ("launcher", "guest", *["init"] * (arch == "x86_64")):  # QEMU has microVMs for no other
            sources = sorted([*NATIVE.glob(f"{program}/*.c"), *NATIVE.glob("common/*.c")])
            # Renamed into place, since a running sandbox may be using the old one.
            partial = folder / f"{program}.partial"
            extra = shlex.split(os.environ.get("SANDYARD_CFLAGS", ""))
            subprocess.run([*compiler, *FLAGS, *extra, *sources, "-o", partial], check=True)
            partial.replace(folder / f"sandyard-{program}")

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for arch in arches():
            self.compile(arch)
            build_data["artifacts"].append(f"/src/sandyard/_native/{arch}/sandyard-*")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{ARCH}" if sys.platform == "linux" else "py3-none-any"
