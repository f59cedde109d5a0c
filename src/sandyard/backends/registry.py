"""Finds drivers by name, and keeps one instance for each distinct backend."""

import json
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import JsonValue

from sandyard.backends.contract import Driver, Installation
from sandyard.model.base import suggest
from sandyard.model.errors import invalid
from sandyard.model.validation import parse

GROUP = "sandyard.drivers"

# The backends of a config that names none.
DEFAULT_DRIVERS = ("local",)


@dataclass(frozen=True)
class Backend:
    """A configured driver. A sandbox's record keeps this, so a later config cannot orphan the sandbox."""

    name: str
    driver: str
    options: dict[str, JsonValue]


@cache
def driver_class(name: str) -> type[Driver]:
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise invalid(f"there is no driver {name!r}; {suggest(name, installed.names)}", "unknown_driver")
    loaded: type[Driver] = installed[name].load()
    return loaded


class Drivers:
    def __init__(self, mark: str, home: Path) -> None:
        self._mark = mark
        self._home = home
        self._instances: dict[tuple[str, str], Driver] = {}

    def of(self, backend: Backend) -> Driver:
        key = backend.driver, json.dumps(backend.options, sort_keys=True)
        if key not in self._instances:
            kind = driver_class(backend.driver)
            installation = Installation(self._mark, self._home / backend.driver)
            self._instances[key] = kind(installation, parse(kind.Options, backend.options))
        return self._instances[key]

    async def close(self) -> None:
        for driver in self._instances.values():
            await driver.close()
