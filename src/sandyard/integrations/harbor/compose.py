"""Reads Compose files that only configure Harbor's `main` service. A key that cannot be honoured is refused."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from dotenv import dotenv_values
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from sandyard.integrations.harbor.variables import interpolate

KEEP_ALIVE = ["sh", "-c", "sleep infinity"]  # the command that Harbor gives every container

_MAIN = "main"
_LOG_FOLDERS = ("/logs", "/logs/agent", "/logs/verifier", "/logs/artifacts")
_LOG_MOUNT = re.compile(r"\$\{?HOST_(\w+)_PATH\}?:\$\{?ENV_\1_PATH\}?")
# These name or describe a container, or say how it ends. No command in it can tell.
_WITHOUT_EFFECT = ("container_name", "expose", "init", "labels", "pull_policy", "stop_grace_period", "stop_signal")


class ComposeError(ValueError):
    """A Compose file is not valid, or asks for what a sandbox cannot give."""


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _unless_empty(value: object) -> object:
    return None if value == "" else value


def _bytes(value: object) -> object:
    if isinstance(value, str) and (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)i?b?", value.lower())):
        return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))
    return _unless_empty(value)


_Words = Annotated[list[str], BeforeValidator(_words)]
_Cpus = Annotated[float | None, BeforeValidator(_unless_empty)]
_Bytes = Annotated[int | None, BeforeValidator(_bytes)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Build(_Section):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: dict[str, str] = {}
    target: str | None = None


class _Limits(_Section):
    cpus: _Cpus = None
    memory: _Bytes = None
    pids: int | None = None


class _Resources(_Section):
    limits: _Limits = _Limits()


class _Deploy(_Section):
    resources: _Resources = _Resources()


class _Healthcheck(_Section):
    test: str | list[str] = []
    disable: bool = False
    interval: str | None = None
    timeout: str | None = None
    retries: int | None = None
    start_period: str | None = None
    start_interval: str | None = None

    def instruction(self) -> str:
        kind, *words = ["CMD-SHELL", self.test] if isinstance(self.test, str) else self.test or [""]
        if self.disable or kind == "NONE":
            return "HEALTHCHECK NONE"
        if kind not in ("CMD", "CMD-SHELL") or not words:
            raise ComposeError("healthcheck.test must be a string, or a list that starts with CMD, CMD-SHELL or NONE")
        stated = self.model_dump(exclude={"test", "disable"}, exclude_none=True)
        flags = [f"--{name.replace('_', '-')}={_quoted(str(value))}" for name, value in stated.items()]
        command = words if kind == "CMD" else ["/bin/sh", "-c", " ".join(words)]
        return " ".join(["HEALTHCHECK", *flags, "CMD", json.dumps(command)])


def _quoted(text: str) -> str:
    """Return the text as one word of a Dockerfile."""
    if not text.isprintable():
        raise ComposeError(f"{text!r} must be one line of text")
    return re.sub(r"""([\\$"' ])""", r"\\\1", text)


class Service(_Section):
    """The `main` service. With no Compose file, every field has its default."""

    image: str | None = None
    build: _Build | None = None
    platform: str | None = None
    command: _Words = KEEP_ALIVE
    entrypoint: _Words | None = None
    user: str | None = None
    working_dir: str | None = None
    environment: dict[str, str] = {}
    healthcheck: _Healthcheck | None = None
    network_mode: Literal["none"] | None = None
    cpus: _Cpus = None
    mem_limit: _Bytes = None
    pids_limit: int | None = None
    shm_size: _Bytes = None
    deploy: _Deploy = _Deploy()

    def instructions(self) -> list[str]:
        """Return the Dockerfile's instructions that set what this service overrides in its image."""
        lines = [f"WORKDIR {_quoted(self.working_dir)}"] if self.working_dir else []
        lines += [f"USER {_quoted(self.user)}"] if self.user else []
        lines += [f"ENTRYPOINT {json.dumps(self.entrypoint)}"] if self.entrypoint is not None else []
        return lines + ([self.healthcheck.instruction()] if self.healthcheck else [])

    def request(self) -> dict[str, Any]:
        """Return the fields of a sandbox's request that this service states."""
        limits = self.deploy.resources.limits
        fields = {
            "cpus": self.cpus or limits.cpus,
            "memory": self.mem_limit or limits.memory,
            "max_processes": max(self.pids_limit or limits.pids or 0, 0),  # -1 means no limit
            "shm_size": self.shm_size,
            "arch": self.platform and self.platform.removeprefix("linux/").removesuffix("/v8"),
        }
        return {name: value for name, value in fields.items() if value}


def _filled(value: Any, variables: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each, variables) for key, each in value.items()}
    if isinstance(value, list):
        return [_filled(each, variables) for each in value]
    return interpolate(value, variables) if isinstance(value, str) else value


def _pairs(value: Any, variables: Mapping[str, str]) -> Any:
    """Turn either form of `environment` or `args` into a mapping. A name with no value takes the caller's."""
    if isinstance(value, list):
        value = {name: text if equals else None for name, equals, text in (str(each).partition("=") for each in value)}
    if not isinstance(value, dict):
        return value
    found = {name: variables.get(name) if text is None else text for name, text in value.items()}
    return {name: text for name, text in found.items() if text is not None}


def _env_file(path: Path) -> dict[str, str]:
    if not path.is_file():
        raise ValueError(f"the env_file {path} is missing")
    values = {name: text for name, text in dotenv_values(path, interpolate=False).items() if text is not None}
    for name in (name for name, text in values.items() if "$" in text):
        raise ValueError(f"Sandyard cannot fill in the variable in {name} of {path}; write the value out")
    return values


def _is_log_mount(volume: object) -> bool:
    """Return whether this is an old task's mount of Harbor's logs, which are downloaded in any case."""
    if not isinstance(volume, str):
        return False
    source, _, target = volume.partition(":")
    return bool(_LOG_MOUNT.fullmatch(volume)) or (source.startswith("${HOST_") and target in _LOG_FOLDERS)


class _Loader(yaml.SafeLoader):
    """Keeps values as they are written, since YAML 1.1 would make `no` false and `010` eight."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _stated(section: object, what: str) -> dict[str, Any]:
    if not isinstance(section or {}, dict):
        raise ValueError(f"{what} must be a mapping")
    items = section.items() if isinstance(section, dict) else ()
    return {str(key): value for key, value in items if value is not None and not str(key).startswith("x-")}


def _main_of(path: Path, folder: Path, variables: Mapping[str, str]) -> dict[str, Any]:
    document = _stated(yaml.load(path.read_text("utf-8"), _Loader), "the file")
    services = _stated(document.get("services"), "services")
    if others := sorted(services.keys() - {_MAIN}):
        raise ValueError(f"it declares further services ({', '.join(others)}), and Sandyard runs only one container")
    if unknown := sorted(
        key for key, value in document.items() if value and key not in ("services", "version", "name")
    ):
        raise ValueError(f"Sandyard cannot honour {', '.join(unknown)}")
    main = {key: value for key, value in _stated(services.get(_MAIN), _MAIN).items() if key not in _WITHOUT_EFFECT}
    if isinstance(volumes := main.get("volumes"), list) and all(map(_is_log_mount, volumes)):
        del main["volumes"]
    main = {key: _filled(value, variables) for key, value in main.items()}
    if isinstance(build := main.get("build"), str):
        main["build"] = {"context": build}
    elif isinstance(build, dict) and "args" in build:
        build["args"] = _pairs(build["args"], variables)
    files = main.pop("env_file", [])
    main["env_file"] = {}
    for name in files if isinstance(files, list) else [files]:
        if not isinstance(name, str):
            raise ValueError("Sandyard takes env_file only as a path, or a list of paths")
        main["env_file"] |= _env_file(folder / name)
    main["environment"] = _pairs(main.get("environment", {}), variables)
    if not isinstance(main["environment"], dict):
        raise ValueError("environment must be a list or a mapping")
    return main


def _merged(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


def _problem(error: ValidationError) -> str:
    found = [(".".join(map(str, each["loc"])), each) for each in error.errors()]
    if unknown := [key for key, each in found if each["type"] in ("extra_forbidden", "literal_error")]:
        return f"Sandyard cannot honour {', '.join(unknown)} of the main service"
    return "; ".join(f"{key}: {each['msg']}" for key, each in found)


def read_service(paths: Sequence[Path], folder: Path, variables: Mapping[str, str]) -> Service:
    """Return the `main` service of these files, of which the later ones win. Relative paths start in `folder`."""
    main: dict[str, Any] = {}
    where: object = folder / ".env"
    try:
        if paths and (folder / ".env").is_file():
            variables = {**_env_file(folder / ".env"), **variables}
        for where in paths:
            main = _merged(main, _main_of(where, folder, variables))
        where = " with ".join(map(str, paths))
        main["environment"] = main.pop("env_file", {}) | main.get("environment", {})
        # These keep a container up, or give its idle command a terminal. A sandbox stays up in any case.
        is_idle = _words(main.get("command", KEEP_ALIVE)) == KEEP_ALIVE
        for key in ("restart", "stdin_open", "tty"):
            if is_idle or main.get(key) in ("no", "false"):
                main.pop(key, None)
        service = Service.model_validate(main)
        if not service.command:
            raise ValueError("command is empty; leave it out, or give one")
        service.instructions()
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        problem = _problem(error) if isinstance(error, ValidationError) else error
        raise ComposeError(f"{where} cannot be run: {problem}; change it, or run this task with `-e docker`") from None
    return service
