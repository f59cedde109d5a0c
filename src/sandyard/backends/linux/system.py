"""Asks a machine how it can make sandboxes. The `ssh` driver asks a remote one through the same methods."""

import os
import pwd
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandyard.binaries import host_arch


@dataclass(frozen=True)
class Mount:
    root: Path
    point: Path
    type: str
    options: frozenset[str]  # of its file system
    flags: frozenset[str]  # of this one mount of it


def _path(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))


class System:
    """Answers for this machine, as this process sees it. Every method may block, and raise `OSError`."""

    def arch(self) -> str:
        return host_arch()

    def ids(self) -> tuple[int, int]:
        return os.geteuid(), os.getegid()

    def user_name(self) -> str:
        """Return the account's name, or raise `KeyError` if it has none."""
        return pwd.getpwuid(os.geteuid()).pw_name

    def pid(self) -> int | None:
        """Return the PID that starts launchers, if a write on its behalf can move it to another cgroup."""
        return os.getpid()

    def cpus(self) -> int:
        return len(os.sched_getaffinity(0))

    def memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def expect(self, paths: Iterable[Path | str], *, contents: bool = True) -> None:
        """Announce paths that are about to be asked for, which matters where each question takes a round trip."""

    def read(self, path: Path | str) -> str:
        return os.fsdecode(Path(path).read_bytes())

    def text_of(self, path: Path | str) -> str:
        """Read a file, or return nothing if that fails."""
        with suppress(OSError):
            return self.read(path)
        return ""

    def mounts(self) -> list[Mount]:
        table = []
        for line in self.read("/proc/self/mountinfo").split("\n")[:-1]:
            ours, theirs = (half.split(" ") for half in line.split(" - ", 1))
            options, flags = (frozenset(field.split(",")) for field in (theirs[-1], ours[5]))
            table.append(Mount(_path(ours[3]), _path(ours[4]), theirs[0], options, flags))
        return table

    def attribute(self, path: Path, name: str) -> bytes:
        return os.getxattr(path, name)

    def exists(self, path: Path | str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: Path) -> bool:
        """Return whether it is a folder, and not a link to one."""
        return path.is_dir() and not path.is_symlink()

    def entries(self, folder: Path) -> dict[Path, int]:
        """Return the mode of each thing in it, with no link followed."""
        return {path: path.lstat().st_mode for path in folder.iterdir()}

    def is_writable(self, path: Path) -> bool:
        return os.access(path, os.W_OK)

    def is_program(self, path: Path) -> bool:
        return bool(shutil.which(path))

    def write(self, path: Path, text: str) -> None:
        path.write_text(text)

    def make_folder(self, path: Path) -> None:
        path.mkdir(exist_ok=True)


HERE = System()
