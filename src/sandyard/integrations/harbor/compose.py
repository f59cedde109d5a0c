"""Reads a task's Compose files, between the overrides with which Harbor's Docker environment surrounds them."""

import json
import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.models.trial.config import ServiceVolumeConfig

from sandyard.compose.project import Project, Text
from sandyard.compose.reading import read_project
from sandyard.integrations.containers import HARBOR_KEEP_ALIVE

MAIN = "main"


def _override(name: str, main: Mapping[str, Any], **more: object) -> Text:
    stated = {key: value for key, value in main.items() if value}
    return Text(name, json.dumps({"services": {MAIN: stated}, **more}, ensure_ascii=False).replace("$", "$$"))


@dataclass(frozen=True)
class MainService:
    """What Harbor says of the service `main`."""

    folder: Path
    prebuilt: str | None
    cpus: float | None
    memory_mb: int | None
    gpus: int | None
    env: Mapping[str, str]
    log_mounts: Sequence[ServiceVolumeConfig]
    host_mounts: Sequence[ServiceVolumeConfig]

    def _log_variables(self) -> dict[str, str]:
        """Older tasks mount Harbor's logs by these. Each becomes a volume, from which the logs are downloaded."""
        paths = legacy_log_mount_env_vars([*self.log_mounts], host_value="target")
        return {
            name: f"harbor-{posixpath.basename(path)}" if name.startswith("HOST_") else path
            for name, path in paths.items()
        }

    def project(self, files: Sequence[Path]) -> Project:
        logs, memory = self._log_variables(), f"{self.memory_mb}M" if self.memory_mb else None
        volumes = {name: logs[key.replace("HOST_", "ENV_")] for key, name in logs.items() if key.startswith("HOST_")}
        is_built = not self.prebuilt and (self.folder / "Dockerfile").exists()
        defaults = {
            "image": self.prebuilt,
            "build": is_built and {"context": str(self.folder)},
            "command": HARBOR_KEEP_ALIVE,
            "cpus": self.cpus,
            "mem_limit": memory,
            "gpus": self.gpus and [{"count": self.gpus}],
            "volumes": [f"{name}:{path}" for name, path in volumes.items()],
        }
        first = _override("Harbor's defaults", defaults, volumes={name: {} for name in volumes})
        last = _override("Harbor's options", {"environment": self.env, "volumes": self.host_mounts})
        harbors = {
            "CONTEXT_DIR": self.folder,
            "MAIN_IMAGE_NAME": "localhost/harbor/main",
            "PREBUILT_IMAGE_NAME": self.prebuilt,
            "CPUS": self.cpus,
            "MEMORY": memory,
        }
        variables = {**os.environ, **self.env, **logs} | {name: str(value) for name, value in harbors.items() if value}
        return read_project([first, *files, last], folder=self.folder, name="harbor", variables=variables)
