"""What is asked of a machine to find out how it can make sandboxes. The `ssh` driver asks the same of another."""

import os
import pwd
import shutil
from collections.abc import Iterable
from pathlib import Path

from sandyard.binaries import host_arch


class System:
    """This machine, as this process sees it. Every method may block, and raise `OSError`."""

    def arch(self) -> str:
        return host_arch()

    def ids(self) -> tuple[int, int]:
        return os.geteuid(), os.getegid()

    def user_name(self) -> str:
        """Raises `KeyError` if the account has none."""
        return pwd.getpwuid(os.geteuid()).pw_name

    def pid(self) -> int | None:
        """Of the process that starts launchers, if a write on its behalf can move it to another cgroup."""
        return os.getpid()

    def cpus(self) -> int:
        return len(os.sched_getaffinity(0))

    def memory(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def expect(self, paths: Iterable[Path | str], *, contents: bool = True) -> None:
        """These are about to be asked for, which matters where each question takes a round trip."""

    def read(self, path: Path | str) -> str:
        return os.fsdecode(Path(path).read_bytes())

    def attribute(self, path: Path, name: str) -> bytes:
        return os.getxattr(path, name)

    def exists(self, path: Path | str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: Path) -> bool:
        """And no link to one."""
        return path.is_dir() and not path.is_symlink()

    def is_writable(self, path: Path) -> bool:
        return os.access(path, os.W_OK)

    def is_program(self, path: Path) -> bool:
        return bool(shutil.which(path))

    def write(self, path: Path, text: str) -> None:
        path.write_text(text)

    def make_folder(self, path: Path) -> None:
        path.mkdir(exist_ok=True)


HERE = System()
