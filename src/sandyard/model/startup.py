"""What a sandbox runs as it starts, and when it counts as ready."""

import re
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, model_validator
from pydantic.alias_generators import to_pascal

from sandyard.model.base import Bounded, Input
from sandyard.model.process import MAX_ARGUMENTS, SIGTERM, CommandLine, check_command, parse_signal
from sandyard.model.sizes import Limit
from sandyard.model.validation import describe_problem

_NANOSECONDS = 1e9
_MAX_KEYS = 256
_DEFAULT_SHELL = "/bin/sh", "-c"
_SHELL_SYNTAX = re.compile(r"[^\w ./:,=@%+-]|^ *\w+=")

_Words = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Start = Annotated[
    bool | str | list[str],
    PlainValidator(
        lambda value: value if isinstance(value, bool) else check_command(value),
        json_schema_input_type=bool | str | list[str],
    ),
    Limit(MAX_ARGUMENTS),
    Field(description="The main process: false for none, true to run a bare CMD too, or a command in place of CMD"),
]


class ReadyWhen(Input):
    """What must pass before a sandbox is ready. It can also be written as a port, a command or `healthcheck`."""

    command: CommandLine | None = Field(default=None, description="A command that must exit with 0")
    port: int | None = Field(default=None, ge=1, le=65535, description="A TCP port that must accept a connection")
    healthcheck: bool = Field(default=False, description="Whether the image's HEALTHCHECK must pass, if it has one")

    @model_validator(mode="wrap")
    @classmethod
    def _read_short_form(cls, data: Any, handler: Any) -> Any:
        if data == "healthcheck":
            data = {"healthcheck": True}
        elif type(data) is int or (isinstance(data, str) and data.isascii() and data.isdigit()):
            data = {"port": data}
        elif isinstance(data, str | list | tuple):
            data = {"command": data}
        return handler(data)

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(map(bool, (self.command, self.port, self.healthcheck))) != 1:
            raise ValueError("give exactly one of a command, a port and healthcheck")
        return self


class _FromConfig(Bounded, alias_generator=to_pascal, populate_by_name=True):
    """A part of an image's config, whose keys are written as in `StartPeriod`."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value} if isinstance(data, dict) else data


class Healthcheck(_FromConfig):
    """An image's HEALTHCHECK, with Docker's defaults. Its times are in nanoseconds."""

    test: list[str] = []
    interval: float = 30 * _NANOSECONDS
    timeout: float = 30 * _NANOSECONDS
    start_period: float = 0
    start_interval: float = 5 * _NANOSECONDS
    retries: int = 3

    @property
    def timeout_seconds(self) -> float:
        return self.timeout / _NANOSECONDS

    @property
    def first_check_after(self) -> float:
        """The seconds after which Docker makes its first check."""
        return (min(self.start_interval, self.interval) if self.start_period else self.interval) / _NANOSECONDS

    @property
    def unhealthy_after(self) -> float:
        """The seconds after which Docker calls a container unhealthy if no check has passed."""
        return (self.start_period + self.retries * self.interval) / _NANOSECONDS


class Startup(_FromConfig):
    """What an image's config says about the start of a sandbox."""

    entrypoint: _Words = []
    cmd: _Words = []
    shell: _Words = []
    working_dir: str = ""
    healthcheck: Healthcheck = Healthcheck()
    exposed_ports: list[str] = []  # each as in "80/tcp"
    volumes: list[str] = []
    stop_signal: str = ""

    @property
    def stop_signal_number(self) -> int:
        with suppress(ValueError):
            return parse_signal(self.stop_signal)
        return SIGTERM

    @classmethod
    def of_config(cls, config: object) -> Self:
        """Keep only the first of the ports and volumes, since an image can expose every port."""
        if isinstance(config, dict):
            keyed = (key for key in ("ExposedPorts", "Volumes") if isinstance(config.get(key), dict))
            config = config | {key: sorted(config[key])[:_MAX_KEYS] for key in keyed}
        return cls.model_validate(config)

    @classmethod
    def read(cls, config: object) -> Self:
        """Read the `config` object of an image. Raise `ValueError` if Docker could not start it either."""
        try:
            startup = cls.of_config(config)
        except ValidationError as error:
            raise ValueError(f"its config is malformed ({describe_problem(error.errors()[0])})") from None
        for command in (startup.main_command(True), startup.health_command()):
            if command:
                check_command(command)
        return startup

    def main_command(self, start: bool | str | list[str] | None) -> str | list[str] | None:
        """Return the command of the main process, or None if there is to be none."""
        entrypoint = [] if self.entrypoint == [""] else self.entrypoint  # Docker's way to clear an inherited one
        if start is False or not (start or entrypoint):
            return None
        if isinstance(start, str) and entrypoint:
            script = [*(self.shell or _DEFAULT_SHELL), start]
            return [*entrypoint, *(script if _SHELL_SYNTAX.search(start) else start.split())]
        if isinstance(start, str):
            return start
        return [*entrypoint, *(start if isinstance(start, list) else self.cmd)] or None

    def health_command(self) -> list[str] | None:
        match self.healthcheck.test:
            case ["CMD", *command]:
                return command or None
            case ["CMD-SHELL", *script] if script:
                return [*(self.shell or _DEFAULT_SHELL), *script]
        return None
