"""nitrobox, as an ordinary user, which is how it is meant to run."""

import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ..catalog import Task
from ..commands import Command, disk_usage, run
from ..tools import NITROBOX_VERSION
from .side import TAG, Side

_REGISTRY = "localhost:5000"  # on the side's own loopback
_REGISTRY_CONFIG = """version: 0.1
storage: {{filesystem: {{rootdirectory: {folder}}}}}
http: {{addr: "127.0.0.1:5000"}}
"""
_BUILD = """import sys
from nitrobox.image.buildkit import BuildKitManager
BuildKitManager.get().build(sys.argv[1], "Dockerfile", sys.argv[2])
"""
_MAX_GROWTH = 8 << 30


class Nitrobox(Side):
    """It cannot import an image, so its copy of a task names the stand-ins in a registry of ours."""

    harbor_options = ("--env", "nitrobox_adapter:NitroboxEnvironment")
    version = f"nitrobox {NITROBOX_VERSION}"

    @contextmanager
    def running(self, images: Mapping[str, Path]) -> Iterator[None]:
        self._names, self._store = list(images), self.home / ".local/share/nitrobox"
        self.env |= {"PYTHONPATH": str(self.folder), "USER": "tasksets"}
        with self._new_folder(), self._own_namespaces(with_processes=True):
            shutil.copy(Path(__file__).with_name("nitrobox_adapter.py"), self.folder)
            (temporary := self.folder / "tmp").mkdir()
            temporary.chmod(0o1777)
            self._run("mount", "--no-mtab", "--bind", temporary, "/tmp")  # its sockets and sandboxes go there
            self._become_ordinary_user()
            (config := self.folder / "registry.yml").write_text(_REGISTRY_CONFIG.format(folder=self.home / "registry"))
            self._run("sh", "-c", 'docker-registry serve "$0" >/dev/null 2>&1 &', config)
            self._run("curl", "-fsS", "--retry", "30", "--retry-delay", "1", "--retry-connrefused", f"{_REGISTRY}/v2/")
            for number, archive in enumerate(images.values()):
                copy = ("skopeo", "--insecure-policy", "--tmpdir", "/tmp", "copy", "--dest-no-creds")
                self._run(
                    *copy, "--dest-tls-verify=false", f"docker-archive:{archive}", f"docker://{_REGISTRY}/{number}"
                )
            self._pull()
            yield

    def _pull(self) -> None:
        (context := self.folder / "context").mkdir(exist_ok=True)
        for number in range(len(self._names)):
            # A build with no step leaves the layers unfetched, and then fails.
            (context / "Dockerfile").write_text(f"FROM {_REGISTRY}/{number}\nCOPY Dockerfile /tmp/.stand-in\n")
            self._run("python", "-c", _BUILD, context, TAG)
        self._size_at_start = self.store_size()

    def adapted(self, task: Task) -> Task:
        shutil.rmtree(self.folder / "task", ignore_errors=True)
        folder = shutil.copytree(task.folder, self.folder / "task" / task.name, symlinks=True)
        text = (dockerfile := folder / "environment/Dockerfile").read_text()
        for number, name in enumerate(self._names):
            text = re.sub(rf"(?<=[\s=]){re.escape(name)}(?=\s)", f"{_REGISTRY}/{number}", text)
        dockerfile.write_text(text)
        return replace(task, folder=folder)

    def build_command(self, context: Path) -> Command:
        return self.inside("python", "-c", _BUILD, context, TAG)

    def clear(self) -> None:
        """Its build cache can only be dropped whole, which is slow, so that waits until it is large."""
        self._run("nitrobox", "kill", "--all")
        if self.store_size() - self._size_at_start > _MAX_GROWTH:
            self._run("nitrobox", "buildkit-stop")
            run("rm", "-rf", "--one-file-system", self._store)
            self._pull()

    def store_size(self) -> int:
        return disk_usage(self._store)
