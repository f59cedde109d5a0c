"""Defines the config keys of a `docker` backend, and finds its engine as Docker's own command line does."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from pydantic import Field, JsonValue, field_validator

from sandyard.backends.contained import BASE_IMAGE
from sandyard.backends.limits import DefaultLimits
from sandyard.home import docker_folder
from sandyard.model.image import ImageName
from sandyard.model.validation import Label

_RUNTIME = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
_USUAL_SOCKETS = (
    "/var/run/docker.sock",
    os.path.expanduser("~/.docker/run/docker.sock"),
    f"{_RUNTIME}/docker.sock",
    f"{_RUNTIME}/podman/podman.sock",
    "/run/podman/podman.sock",
)


class DockerOptions(DefaultLimits):
    host: str | None = None
    context: Label | None = None
    tls_folder: str | None = None
    tls_verify: bool = True
    runtime: Label | None = None
    gpus: int | None = Field(default=None, ge=0)
    base_image: ImageName = BASE_IMAGE
    found_by: str = "the config"  # filled in with `host`, for messages

    @field_validator("host")
    @classmethod
    def _accept_a_path(cls, host: str | None) -> str | None:
        return f"unix://{host}" if host and host.startswith("/") else host


def _active_context(folder: Path) -> str | None:
    try:
        name = json.loads((folder / "config.json").read_bytes()).get("currentContext")
    except (OSError, ValueError, AttributeError):
        return None
    return name if isinstance(name, str) else None


def _of_context(folder: Path, name: str) -> dict[str, JsonValue]:
    key = hashlib.sha256(os.fsencode(name)).hexdigest()
    meta, tls = folder / "contexts/meta" / key / "meta.json", folder / "contexts/tls" / key / "docker"
    try:
        endpoint = json.loads(meta.read_bytes())["Endpoints"]["docker"]
        found: dict[str, JsonValue] = {"host": str(endpoint["Host"]), "found_by": f"the Docker context {name!r}"}
    except (OSError, ValueError, LookupError, TypeError):
        return {"found_by": f"the Docker context {name!r}, which is not in {folder}"}
    if tls.is_dir() or endpoint.get("SkipTLSVerify"):
        found |= {"tls_folder": str(tls), "tls_verify": not endpoint.get("SkipTLSVerify")}
    return found


def locate(context: str, environment: Mapping[str, str]) -> dict[str, JsonValue]:
    """Return options with a `host`, or with only `found_by` to say what was tried."""
    folder = docker_folder(environment)
    if not context and (host := environment.get("DOCKER_HOST")):
        found: dict[str, JsonValue] = {"host": host, "found_by": "DOCKER_HOST"}
        if environment.get("DOCKER_TLS_VERIFY"):
            found["tls_folder"] = environment.get("DOCKER_CERT_PATH") or str(folder)
        return found
    if (name := context or environment.get("DOCKER_CONTEXT") or _active_context(folder)) and name != "default":
        return _of_context(folder, name)
    for path in filter(os.path.exists, _USUAL_SOCKETS):
        return {"host": f"unix://{path}", "found_by": "its usual place"}
    return {"found_by": f"DOCKER_HOST and the Docker context, which are not set, and {', '.join(_USUAL_SOCKETS)}"}
