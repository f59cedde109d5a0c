"""The instructions that change an image's config, and no file. Each raises `ValueError` for what it cannot read."""

import posixpath
import re
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from sandyard.model.image import variables_of
from sandyard.model.sizes import Limit
from sandyard.model.tree import MAX_ENTRIES
from sandyard.model.units import parse_duration
from sandyard.model.validation import MAX_ARGUMENT_BYTES, MAX_VARIABLES, check_c_string, check_path
from sandyard.server.node.builds import words
from sandyard.server.node.builds.dockerfile import MAX_INSTRUCTIONS, Document, Instruction

MAX_WORDS = 4096  # of one instruction

_MAX_ENV_SIZE = Limit().characters  # as for an image that is pulled
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Budget:
    """What all the stages of one build share. There is room for every port of each protocol, once."""

    ports: words.Allowance = field(default_factory=lambda: words.Allowance(200_000, "exposed ports"))
    characters: words.Allowance = field(default_factory=lambda: words.Allowance(8 << 20, "characters from variables"))
    names: words.Allowance = field(default_factory=lambda: words.Allowance(4 * MAX_ENTRIES, "paths to match or copy"))
    triggers: words.Allowance = field(default_factory=lambda: words.Allowance(MAX_INSTRUCTIONS, "ONBUILD steps"))


def _check_count(count: int, maximum: int, things: str) -> None:
    if count > maximum:
        raise ValueError(f"there are {count:,} {things}; the limit is {maximum:,}")


class Settings:
    """The settings of one stage so far. `config` is as in an image; `given` are the build's arguments.

    Stages share the values in `config`, so each is replaced and never changed.
    """

    def __init__(
        self, config: Mapping[str, Any], given: Mapping[str, str], defaults: Mapping[str, str], budget: Budget
    ) -> None:
        self.config: dict[str, Any] = dict(config)
        self._budget = budget
        self._env = variables_of(self.config.get("Env"))
        self.args: dict[str, str] = {}
        self._given, self._defaults = given, defaults
        self._has_own_command = False

    def add_path(self) -> None:
        if "PATH" not in self.variables:
            self.config["Env"] = [*self.config.get("Env", []), f"PATH={_PATH}"]
            self._env["PATH"] = _PATH

    @property
    def variables(self) -> dict[str, str]:
        """The variables that a step sees. If an ARG and an ENV share a name, the later one counts."""
        return self._env | self.args

    @property
    def user(self) -> str:
        return self.config.get("User") or "0"

    @property
    def workdir(self) -> str:
        return posixpath.join("/", self.config.get("WorkingDir", ""))

    def expand(self, step: Instruction, text: str) -> str:
        return words.expand(text, ChainMap(self.args, self._env), step.escape, self._budget.characters)

    def expand_document(self, document: Document) -> str:
        if not document.expands:
            return document.text
        return words.expand(document.text, ChainMap(self.args, self._env), "\\", self._budget.characters, quotes="")

    def words(self, step: Instruction) -> list[str]:
        _check_count(len(step.args), MAX_WORDS, "words")
        return [self.expand(step, each) for each in step.args]

    @property
    def shell(self) -> list[str]:
        return self.config.get("Shell") or ["/bin/sh", "-c"]

    def command(self, step: Instruction) -> list[str]:
        return step.args if step.is_json else [*self.shell, step.text]

    def _pairs(self, step: Instruction) -> dict[str, str]:
        pairs = [*zip(step.args[::3], step.args[1::3], strict=True)]
        if not all(name for name, _ in pairs):
            raise ValueError("write NAME=VALUE, with quotes around a value that has spaces")
        return {self.expand(step, name): self.expand(step, value) for name, value in pairs}

    def _set_env(self, step: Instruction) -> None:
        pairs = self._pairs(step)
        for name, value in pairs.items():
            check_c_string(f"{name}={value}", MAX_ARGUMENT_BYTES, name[:80])
        self._env |= pairs
        _check_count(len(self._env), MAX_VARIABLES, "variables")
        _check_count(sum(map(len, chain(self._env, self._env.values()))), _MAX_ENV_SIZE, "characters in variables")
        self.args = {name: value for name, value in self.args.items() if name not in pairs}
        self.config["Env"] = [f"{name}={value}" for name, value in self._env.items()]

    def _arg(self, step: Instruction) -> None:
        for name, has_default, default in (each.partition("=") for each in step.args):
            if not name:
                raise ValueError("write NAME, or NAME=DEFAULT")
            if name in self._given:
                self.args[name] = self._given[name]
            elif has_default:
                self.args[name] = self.expand(step, default)
            elif name in self._defaults:
                self.args[name] = self._defaults[name]
        _check_count(len(self.args), MAX_VARIABLES, "arguments")

    def _expose(self, step: Instruction) -> None:
        exposed = dict(self.config.get("ExposedPorts") or {})
        for port in (each[0].lower() for word in self.words(step) for each in re.finditer(r"\S+", word)):
            own = port.rpartition(":")[2]  # Docker passes over a host's address and port before it
            found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?", own)
            if not found or not int(found[1]) <= int(found[2] or found[1]) < 65536:
                raise ValueError(f"{port[:40]!r} is no port; write 80, 53/udp or 8000-8010")
            numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
            protocol = found[3] or "tcp"
            self._budget.ports.spend(len(numbers))
            exposed |= {f"{number}/{protocol}": {} for number in numbers}
        self.config["ExposedPorts"] = exposed

    def _healthcheck(self, step: Instruction) -> None:
        kind, *command = step.args
        if (kind.upper(), bool(command)) not in (("NONE", False), ("CMD", True)):
            raise ValueError("write HEALTHCHECK NONE, or HEALTHCHECK CMD and a command")
        check: dict[str, Any] = {"Test": ["CMD" if step.is_json else "CMD-SHELL", *command] if command else ["NONE"]}
        for flag, value in step.flags:
            if flag == "retries" and not re.fullmatch("[0-9]{1,9}", value):
                raise ValueError(f"--retries takes a whole number, not {value[:40]!r}")
            if number := int(value) if flag == "retries" else round(parse_duration(value) * 1e9):
                check[flag.title().replace("-", "")] = number  # as in StartPeriod
        self.config["Healthcheck"] = check

    def apply(self, step: Instruction) -> None:
        config = self.config
        match step.name:
            case "ENV":
                self._set_env(step)
            case "ARG":
                self._arg(step)
            case "EXPOSE":
                self._expose(step)
            case "HEALTHCHECK":
                self._healthcheck(step)
            case "LABEL":
                config["Labels"] = config.get("Labels", {}) | self._pairs(step)
            case "VOLUME":
                config["Volumes"] = config.get("Volumes", {}) | {check_path(path): {} for path in self.words(step)}
            case "USER":
                config["User"] = check_c_string(self.expand(step, step.text), 129, "the user")
            case "STOPSIGNAL":
                config["StopSignal"] = self.expand(step, step.text)
            case "WORKDIR":
                path = posixpath.join(self.workdir, check_path(self.expand(step, step.text)))
                config["WorkingDir"] = check_path(posixpath.normpath("/" + path.lstrip("/")))
            case "SHELL":
                if not (step.is_json and step.args):
                    raise ValueError('write it as a JSON list, as in ["/bin/bash", "-c"]')
                config["Shell"] = step.args
            case "ONBUILD":
                config["OnBuild"] = [*config.get("OnBuild", []), step.text]
            case "CMD":
                config["Cmd"], self._has_own_command = self.command(step), True
            case "ENTRYPOINT":
                config["Entrypoint"] = self.command(step)
                if not self._has_own_command:
                    config.pop("Cmd", None)
