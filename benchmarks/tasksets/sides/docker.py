"""Docker, as the throw-away engine of the tests."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..commands import Command, disk_usage, run
from ..relay import relay_into
from ..tools import ENGINE_RIG
from .side import SYSTEM_PATH, TAG, Side


class Docker(Side):
    harbor_options = ("--env", "docker")

    @contextmanager
    def running(self, images: Mapping[str, Path]) -> Iterator[None]:
        state, clients, engine = self.folder / "engine", self._tools.docker_clients / "bin", self._tools.docker_engine
        self.env |= {"PATH": f"{clients}:{self.env['PATH']}", "DOCKER_HOST": f"unix://{state}/engine.sock"}
        rig_env = self.env | {"PATH": f"{clients}:{engine}/usr/sbin:{engine}/usr/bin:{SYSTEM_PATH}"}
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
