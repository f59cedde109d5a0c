"""The instructions that change an image's config, and no file. Each raises `ValueError` for what it cannot read."""

import copy
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from sandyard.catalog.building import words
from sandyard.catalog.building.dockerfile import Instruction
from sandyard.model.image import variables_of
from sandyard.model.units import parse_duration
from sandyard.model.validation import MAX_ARGUMENT_BYTES, check_c_string, check_path

_PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TIMES = {
    "interval": "Interval",
    "timeout": "Timeout",
    "start-period": "StartPeriod",
    "start-interval": "StartInterval",
}


class Settings:
    """Those of one stage so far. `config` is as in an image; `given` are the build's arguments."""

    def __init__(self, config: Mapping[str, Any], given: Mapping[str, str], defaults: Mapping[str, str]) -> None:
        self.config: dict[str, Any] = copy.deepcopy(dict(config))
        self.args: dict[str, str] = {}
        self._given, self._defaults = given, defaults
        self._has_own_command = False

    def add_path(self) -> None:
        if "PATH" not in self.variables:
            self.config["Env"] = [*self.config.get("Env", []), _PATH]

    @property
    def variables(self) -> dict[str, str]:
        """Of an ARG and an ENV, the later one counts."""
        return variables_of(self.config.get("Env")) | self.args

    @property
    def user(self) -> str:
        return self.config.get("User") or "0"

    @property
    def workdir(self) -> str:
        return posixpath.join("/", self.config.get("WorkingDir", ""))

    def expand(self, step: Instruction, text: str) -> str:
        return words.expand(text, self.variables, step.escape)

    def words(self, step: Instruction) -> list[str]:
        return [self.expand(step, each) for each in step.listed or words.split(step.text, step.escape)]

    def command(self, step: Instruction) -> list[str]:
        return [*self.config.get("Shell", ["/bin/sh", "-c"]), step.text] if step.listed is None else step.listed

    def _pairs(self, step: Instruction) -> dict[str, str]:
        parts = words.split(step.text, step.escape)
        pairs = [each.split("=", 1) for each in parts] if "=" in parts[0] else [step.text.split(None, 1)]
        if any(len(pair) < 2 or not pair[0] for pair in pairs):
            raise ValueError("write NAME=VALUE, with quotes around a value that has spaces")
        return {self.expand(step, name): self.expand(step, value) for name, value in pairs}

    def _env(self, step: Instruction) -> None:
        variables = variables_of(self.config.get("Env")) | (pairs := self._pairs(step))
        self.args = {name: value for name, value in self.args.items() if name not in pairs}
        self.config["Env"] = [check_c_string(f"{k}={v}", MAX_ARGUMENT_BYTES, k[:80]) for k, v in variables.items()]

    def _arg(self, step: Instruction) -> None:
        for name, has_default, default in (each.partition("=") for each in words.split(step.text, step.escape)):
            own = self.expand(step, default) if has_default else self._defaults.get(name)
            if (value := self._given.get(name, own)) is not None:
                self.args[name] = value

    def _expose(self, step: Instruction) -> None:
        for port in " ".join(self.words(step)).lower().split():
            found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?(?:/(tcp|udp|sctp))?", port)
            if not found or not int(found[1]) <= int(found[2] or found[1]) < 65536:
                raise ValueError(f"{port[:40]!r} is no port; write 80, 53/udp or 8000-8010")
            for number in range(int(found[1]), int(found[2] or found[1]) + 1):
                self.config.setdefault("ExposedPorts", {})[f"{number}/{found[3] or 'tcp'}"] = {}

    def _healthcheck(self, step: Instruction) -> None:
        kind, text = (*step.text.split(None, 1), "")[:2]
        if (kind.upper(), bool(text)) not in (("NONE", False), ("CMD", True)):
            raise ValueError("write HEALTHCHECK NONE, or HEALTHCHECK CMD and a command")
        listed = Instruction(step.name, step.line, text, {}, step.escape).listed
        check: dict[str, Any] = {"Test": ["CMD", *listed] if listed else ["CMD-SHELL", text] if text else ["NONE"]}
        for flag, value in step.flags.items():
            check |= {_TIMES[flag]: round(parse_duration(value) * 1e9)} if flag in _TIMES else {"Retries": int(value)}
        self.config["Healthcheck"] = check

    def apply(self, step: Instruction) -> None:
        config = self.config
        match step.name:
            case "ENV":
                self._env(step)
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
                if not step.listed:
                    raise ValueError('write it as a JSON list, as in ["/bin/bash", "-c"]')
                config["Shell"] = step.listed
            case "CMD":
                config["Cmd"], self._has_own_command = self.command(step), True
            case "ENTRYPOINT":
                config["Entrypoint"] = self.command(step)
                if not self._has_own_command:
                    config.pop("Cmd", None)
