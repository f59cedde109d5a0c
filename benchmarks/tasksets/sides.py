"""What runs the tasks: Docker, and Sandyard as root and as an ordinary user. Each has namespaces of its own."""

import json
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from .commands import Command, HarnessError, disk_usage, run
from .indexes import CONDA_FORGE, PackageIndexes
from .relay import addresses_of, relay_into
from .standins import recipe_for
from .tools import ENGINE_RIG, NO_TELEMETRY, REPO, Tools

DOCKER, ROOT, USER = SIDES = ("docker", "root", "user")
TAG = "tasksets/built:1"
_ACCOUNT = 54322
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Side(ABC):
    harbor_options: Command
    version: str

    def __init__(self, name: str, folder: Path, tools: Tools, indexes: PackageIndexes) -> None:
        self.name, self.folder, self._tools, self._indexes = name, folder, tools, indexes
        self.home = folder / "home"  # of the account that runs Harbor
        # Nothing else of the caller's environment is passed on, so no login or proxy reaches a task.
        self.env = NO_TELEMETRY | {
            "PATH": f"{tools.venv}/bin:{_SYSTEM_PATH}",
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


class Docker(Side):
    harbor_options = ("--env", "docker")

    @contextmanager
    def running(self, images: Mapping[str, Path]) -> Iterator[None]:
        state, clients, engine = self.folder / "engine", self._tools.docker_clients / "bin", self._tools.docker_engine
        self.env |= {"PATH": f"{clients}:{self.env['PATH']}", "DOCKER_HOST": f"unix://{state}/engine.sock"}
        rig_env = self.env | {"PATH": f"{clients}:{engine}/usr/sbin:{engine}/usr/bin:{_SYSTEM_PATH}"}
        run(ENGINE_RIG, "down", state)  # a run that was killed leaves its engine up
        with self._new_folder():
            (self.home / ".docker").mkdir()
            plugins = [str(clients), f"{engine}/usr/libexec/docker/cli-plugins"]
            (self.home / ".docker/config.json").write_text(json.dumps({"cliPluginsExtraDirs": plugins}))
            try:
                run(ENGINE_RIG, "up", "docker", state, env=rig_env)
                pid = int((state / "init.pid").read_text().split()[0])
                self._enter = ("nsenter", "--target", str(pid), "--net", "--mount")
                with relay_into(pid, self._indexes, self.folder):
                    self.version = "Docker " + self._run("docker", "version", "--format", "{{.Server.Version}}").strip()
                    for archive in images.values():
                        self._run("docker", "load", "--input", archive)
                    self._stand_ins = self._images()
                    yield
            finally:
                run(ENGINE_RIG, "down", state)

    def build_command(self, context: Path) -> Command:
        return self.inside("docker", "buildx", "build", "--progress", "plain", "--tag", TAG, context)

    def _images(self) -> set[str]:
        listed = self._run("docker", "image", "ls", "--format", "{{.Repository}}:{{.Tag}}").split()
        return {name for name in listed if "<none>" not in name}

    def clear(self) -> None:
        if containers := self._run("docker", "ps", "--all", "--quiet").split():
            self._run("docker", "rm", "--force", "--volumes", *containers)
        if images := self._images() - self._stand_ins:
            self._run("docker", "rmi", *images)
        self._run("docker", "system", "prune", "--force", "--volumes")
        self._run("docker", "builder", "prune", "--force", "--all")

    def store_size(self) -> int:
        return disk_usage(self.folder / "engine/data/overlay2", self.folder / "engine/data/image")


class Sandyard(Side):
    _ALLOW = ("package-indexes", f"{CONDA_FORGE}:443")
    harbor_options = (
        *("--env", "sandyard.integrations.harbor:SandyardEnvironment"),
        *("--environment-kwarg", f"allow={','.join(_ALLOW)}"),
    )

    @contextmanager
    def running(self, images: Mapping[str, Path]) -> Iterator[None]:
        self._state = self.home / "sandyard"
        self.env |= self._indexes.env | {"SANDYARD_HOME": str(self._state)}
        self.version = f"Sandyard {_revision()}"
        if self._state.exists():  # a run that was killed can leave its server up
            self._enter = ("unshare", "--net", *self._account_options())
            self._stop()
        with self._new_folder(), _namespaces() as pid, relay_into(pid, self._indexes, self.folder):
            self._state.mkdir(0o700)
            address = addresses_of(self._indexes)[CONDA_FORGE]
            (self._state / "config.toml").write_text(f'[network]\nhosts = {{ "{CONDA_FORGE}" = "{address}" }}\n')
            self._enter = ("nsenter", "--target", str(pid), "--net", "--mount")
            if self.name == USER:
                self._add_account()
            self._enter = (*self._enter, *self._account_options())
            try:
                for name, archive in images.items():
                    self._run("sandyard", "image", "import", archive, name)
                    if recipe_for(name).suite:  # a layer is unpacked at its first use, which Docker does in `load`
                        self._run("sandyard", "run", "--image", name, "--", "true")
                self._stand_ins = self._images()
                yield
            finally:
                self._stop()

    def _account_options(self) -> Command:
        return (f"--setuid={_ACCOUNT}", f"--setgid={_ACCOUNT}") if self.name == USER else ()

    def _add_account(self) -> None:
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

    def _stop(self) -> None:
        try:
            self._run("sandyard", "delete", "--all", "--yes")
        finally:
            self._run("sandyard", "server", "stop")

    def build_command(self, context: Path) -> Command:
        allow = (f"--allow={entry}" for entry in self._ALLOW)
        return self.inside("sandyard", "image", "build", context, "--tag", TAG, *allow)

    def _images(self) -> set[str]:
        return {image["name"] for image in json.loads(self._run("sandyard", "image", "list", "-o", "json"))["items"]}

    def clear(self) -> None:
        self._run("sandyard", "delete", "--all", "--yes")
        for name in self._images() - self._stand_ins:
            self._run("sandyard", "image", "delete", name, "--yes")

    def store_size(self) -> int:
        return disk_usage(*filter(Path.is_dir, self._state.iterdir()))


def make_side(name: str, cache: Path, tools: Tools, indexes: PackageIndexes) -> Side:
    return (Docker if name == DOCKER else Sandyard)(name, cache / "sides" / name, tools, indexes)


def _revision() -> str:
    try:
        return run("git", "-C", REPO, "describe", "--always", "--dirty").strip()
    except HarnessError:
        return "of an unknown commit"


@contextmanager
def _namespaces() -> Iterator[int]:
    """Yield a process with new network and mount namespaces. It ends when its input does, so also if we are killed."""
    command = ["unshare", "--net", "--mount", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as holder:
        if not holder.stdout.readline():
            raise HarnessError("This machine does not allow new network and mount namespaces.")
        yield holder.pid
