"""What the harness needs of a side, and the namespaces and the ordinary account that it can give one."""

import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from subprocess import PIPE

from ..catalog import Task
from ..commands import Command, HarnessError, run
from ..indexes import PackageIndexes
from ..relay import relay_into
from ..tools import NO_TELEMETRY, Tools

DOCKER, ROOT, USER, NITROBOX = SIDES = ("docker", "root", "user", "nitrobox")
TAG = "tasksets/built:1"
_ACCOUNT = 54322
AS_ORDINARY_USER = (f"--setuid={_ACCOUNT}", f"--setgid={_ACCOUNT}")  # for nsenter and unshare
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Side(ABC):
    harbor_options: Command
    version: str

    def __init__(self, name: str, folder: Path, tools: Tools, indexes: PackageIndexes) -> None:
        self.name, self.folder, self._tools, self._indexes = name, folder, tools, indexes
        self.home = folder / "home"  # of the account that runs Harbor
        # Nothing else of the caller's environment is passed on, so no login or proxy reaches a task.
        self.env = NO_TELEMETRY | {
            "PATH": f"{tools.venv}/bin:{SYSTEM_PATH}",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
        }
        self._enter: Command = ()

    @abstractmethod
    def running(self, images: Mapping[str, Path]) -> AbstractContextManager[None]:
        """Start with a store that holds only these archives' images, and leave nothing behind."""

    @abstractmethod
    def build_command(self, context: Path) -> Command:
        """Return the command that builds the context's Dockerfile as TAG."""

    @abstractmethod
    def clear(self) -> None:
        """Remove every container, every image but the stand-ins, and the build cache."""

    @abstractmethod
    def store_size(self) -> int:
        """Return the bytes on disk of all images and the build cache."""

    def adapted(self, task: Task) -> Task:
        """Return the task as this side runs it. Docker and Sandyard run it unchanged."""
        return task

    def inside(self, *command: str | Path) -> Command:
        return [*self._enter, *command]

    def _run(self, *command: str | Path) -> str:
        return run(*self.inside(*command), env=self.env)

    @contextmanager
    def _new_folder(self) -> Iterator[None]:
        run("rm", "-rf", "--one-file-system", self.folder)
        self.home.mkdir(parents=True)
        try:
            yield
        finally:
            run("rm", "-rf", "--one-file-system", self.folder)

    @contextmanager
    def _own_namespaces(self, *, with_processes: bool = False) -> Iterator[None]:
        """Give the side a network with only the relay. Its holder ends when we do, also if we are killed.

        With `with_processes`, it has a PID namespace too, so all its processes end with the holder.
        """
        init = ["--pid", "--fork", "--mount-proc", "catatonit", "--"] if with_processes else []
        command = ["unshare", "--net", "--mount", *init, "sh", "-c", "echo; exec cat"]
        with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True) as holder:
            if not holder.stdout.readline():
                raise HarnessError("This machine does not allow new namespaces.")
            pids = [f"--pid=/proc/{holder.pid}/ns/pid_for_children"] if with_processes else []
            self._enter = ("nsenter", "--target", str(holder.pid), "--net", "--mount", *pids)
            with relay_into(holder.pid, self._indexes, self.folder):
                yield

    def _become_ordinary_user(self) -> None:
        """The account and its subordinate IDs exist only in this side's mount namespace."""
        files = {
            "passwd": Path("/etc/passwd").read_text() + f"tasksets:x:{_ACCOUNT}:{_ACCOUNT}::{self.home}:/bin/sh\n",
            "subuid": "tasksets:710000000:65536\n",
            "subgid": "tasksets:710000000:65536\n",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
            self._run("mount", "--no-mtab", "--bind", self.folder / name, f"/etc/{name}")
        run("chown", "-R", f"{_ACCOUNT}:{_ACCOUNT}", self.home)
        self._enter = (*self._enter, *AS_ORDINARY_USER)
