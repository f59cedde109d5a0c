"""Works out which environment an Inspect sample declares, and with which settings."""

import inspect
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from sandyard.documents.document import Document
from sandyard.integrations.common import needs_extra
from sandyard.model.catalog import BuildOptions
from sandyard.model.errors import invalid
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

    @property
    def build_options(self) -> BuildOptions:
        """As with Inspect's Docker sandbox, a build has the network by default."""
        network = self.build_network or ("restricted" if self.build_allow else "open")
        options: BuildOptions = {"backend": self.backend, "network": network, "allow": self.build_allow}
        return options | {"cpus": self.build_cpus, "memory": self.build_memory}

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
        raise invalid(f"{config} is a Compose file; give it a name that ends in compose.yaml", "bad_config")
    return document.validate(SandyardConfig, document.value or {})


@dataclass(frozen=True)
class Origin:
    """What a sample and its task declare, and what the eval puts in their place."""

    declared: SandboxEnvironmentSpec | None = None
    of_eval: Config = None  # before a sample's own config replaces it
    folder: Path | None = None

    def find(self, names: list[str]) -> str | None:
        paths = [str(self.folder / name) for name in names] if self.folder else []
        return next(filter(os.path.isfile, paths), None)


def eval_frames() -> Iterator[FrameType]:
    """Yield the calls of Inspect's eval loop that led to this one, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("inspect_ai._eval."):
            yield frame


def current_origin() -> Origin:
    """Return the origin of the sample that is being set up.

    Inspect gives a provider only one config. It drops the task's own if `--sandbox` names one, or if it finds a file
    beside the task, and it has no call that tells. So this reads the arguments of the call that runs the sample.
    """
    is_in_eval = False
    for frame in eval_frames():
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
    compose: Path | BaseModel | None = None


def plan_for(config: Config, origin: Origin) -> Plan:
    """Choose a sample's environment: the one that Sandyard's own config names, or else the one that is declared."""
    declared = origin.declared
    kind, stated = (declared.type, declared.config) if declared else ("sandyard", None)
    if kind == "sandyard" and not is_for_docker(stated):
        stated = None
    if is_for_docker(config):
        own = origin.of_eval if origin.of_eval and not is_for_docker(origin.of_eval) else origin.find(OWN_FILES)
        settings = parse(SandyardConfig, load(own).model_dump(exclude={"template", "image", "snapshot"}))
        environment = config
    else:
        settings, environment = load(config), origin.find(DOCKER_FILES) if stated is None else stated
        if settings.template or settings.image or settings.snapshot:
            return Plan(settings, for_docker=kind == "docker" or is_for_docker(stated))
    if environment is None:
        return Plan(settings, True, image=DOCKER_DEFAULT_IMAGE) if kind == "docker" else Plan(settings)
    if isinstance(environment, ComposeConfig):
        return Plan(settings, True, compose=environment)
    if isinstance(environment, str) and (kind == "docker" or is_for_docker(environment)):
        beside = (origin.folder or Path()) / environment
        path = (beside if beside.exists() else Path(environment)).resolve()
        return Plan(settings, True, path) if is_dockerfile(environment) else Plan(settings, True, compose=path)
    message = f"the task declares a config for {kind}, which Sandyard cannot read; name an image in sandyard.yaml"
    raise invalid(message, "bad_config")
