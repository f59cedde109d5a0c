"""Works out which environment an Inspect sample declares, and with which settings."""

import inspect
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from sandyard.documents.document import Document
from sandyard.integrations.common import needs_extra
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.network import Allow
from sandyard.model.request import Cpus, Memory, Network, SandboxRequest
from sandyard.model.validation import User, parse

with needs_extra("inspect"):
    from inspect_ai import Task
    from inspect_ai.dataset import Sample
    from inspect_ai.util import ComposeConfig, SandboxEnvironmentSpec, is_compose_yaml, is_dockerfile

OWN_FILES = ["sandyard.yaml", "sandyard.toml", "sandyard.json"]
# In the order in which Inspect's Docker sandbox looks for them.
DOCKER_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]
DOCKER_DEFAULT_IMAGE = "python:3.12-bookworm"  # what that runs if it finds none

Config = BaseModel | str | None

_log = logging.getLogger(__name__)


class SandyardConfig(SandboxRequest):
    """The request for each sample's sandbox. `user` is the user to act as when Inspect names none.

    The fields that start with `build_` apply to the steps of the task's Dockerfile.
    """

    user: User | None = None
    confirm: bool = False
    confirm_inherit_auth: bool = False
    dataset_token_env: str | list[str] | None = None
    build_network: Network | None = None
    build_allow: Allow | None = None
    build_cpus: Cpus | None = None
    build_memory: Memory | None = None

    @model_serializer(mode="wrap")
    def _only_what_was_stated(self, everything: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit defaults, which a retry would read back from the log as stated, overriding the template's."""
        return {name: value for name, value in everything(self).items() if name in self.model_fields_set}

    def __hash__(self) -> int:
        """Hash only some fields, since Inspect keeps configs in sets and this one holds lists."""
        return hash((self.template, self.image, self.snapshot))


def is_for_docker(config: Config) -> bool:
    return isinstance(config, ComposeConfig) or bool(is_dockerfile(config) or is_compose_yaml(config))


def load(config: Config) -> SandyardConfig:
    """Return the settings in one of Sandyard's own configs."""
    if isinstance(config, SandyardConfig):
        return config
    if isinstance(config, SandboxRequest):
        return parse(SandyardConfig, config.model_dump(exclude_unset=True))
    if not config:
        return SandyardConfig()
    if not isinstance(config, str):
        raise invalid(f"sandyard cannot use a {type(config).__name__}; give a SandyardConfig, or the path of a file")
    try:
        document = Document.read(Path(config), "bad_config")
    except OSError as error:
        raise invalid(f"the sandbox config {config!r} cannot be read: {error.strerror}", "bad_config") from None
    if isinstance(document.value, dict) and "services" in document.value:
        raise _no_compose(config)
    return document.validate(SandyardConfig, document.value or {})


def _no_compose(config: Config) -> SandyardError:
    what = f"the Compose file {config}" if isinstance(config, str) else "a ComposeConfig"
    return invalid(f"the task declares {what}, which Sandyard cannot run; use `--sandbox docker` for it", "bad_config")


@dataclass(frozen=True)
class Origin:
    """What a sample and its task declare, and what the eval puts in their place."""

    declared: SandboxEnvironmentSpec | None = None
    of_eval: Config = None  # before a sample's own config replaces it
    folder: Path | None = None

    def find(self, names: list[str]) -> str | None:
        paths = [str(self.folder / name) for name in names] if self.folder else []
        return next(filter(os.path.isfile, paths), None)


def current_origin() -> Origin:
    """Return the origin of the sample that is being set up.

    Inspect gives a provider only one config. It drops the task's own if `--sandbox` names one, or if it finds a file
    beside the task, and it has no call that tells. So this reads the arguments of the call that runs the sample.
    """
    frame = inspect.currentframe()
    is_in_eval = False
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("inspect_ai._eval."):
            continue
        is_in_eval, names = True, frame.f_locals
        task, sample, folder = names.get("task"), names.get("sample"), names.get("task_dir")
        if isinstance(task, Task) and isinstance(sample, Sample) and folder and "sandbox" in names:
            has_own = sample.sandbox and (sample.sandbox.config is not None or not task.sandbox)
            of_eval = names["sandbox"] and names["sandbox"].config
            return Origin(sample.sandbox if has_own else task.sandbox, of_eval, Path(folder).absolute())
    if is_in_eval:
        _log.warning("Sandyard cannot see what a task declares in this version of Inspect, but only the config it gets")
    return Origin()


@dataclass(frozen=True)
class Plan:
    """A sample's environment."""

    settings: SandyardConfig
    for_docker: bool = False  # whether the task expects what a container of Docker's has
    dockerfile: Path | None = None
    image: str | None = None  # if the settings name none


def plan_for(config: Config, origin: Origin) -> Plan:
    """Choose a sample's environment: the one that Sandyard's own config names, or else the one that is declared."""
    declared = origin.declared
    kind, stated = (declared.type, declared.config) if declared else ("sandyard", None)
    if kind == "sandyard" and not is_for_docker(stated):
        stated = None
    found = origin.find(DOCKER_FILES)
    if is_for_docker(config):
        own = origin.of_eval if origin.of_eval and not is_for_docker(origin.of_eval) else origin.find(OWN_FILES)
        settings = parse(SandyardConfig, load(own).model_dump(exclude={"template", "image", "snapshot"}))
        # Inspect puts a file that it finds beside the task before the one that the task names.
        environment = stated if stated is not None and config == found else config
    else:
        settings, environment = load(config), found if stated is None else stated
        if settings.template or settings.image or settings.snapshot:
            return Plan(settings, for_docker=kind == "docker" or is_for_docker(stated))
    if environment is None:
        return Plan(settings, True, image=DOCKER_DEFAULT_IMAGE) if kind == "docker" else Plan(settings)
    if isinstance(environment, str) and is_dockerfile(environment):
        beside = (origin.folder or Path()) / environment
        return Plan(settings, True, (beside if beside.exists() else Path(environment)).resolve())
    if kind == "docker" or is_for_docker(environment):
        raise _no_compose(environment)
    message = f"the task declares a config for {kind}, which Sandyard cannot read; name an image in sandyard.yaml"
    raise invalid(message, "bad_config")
