"""Finds drivers by name, and keeps one instance for each distinct backend."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import Field, JsonValue

from sandyard.backends.contract import Bills, Driver, Installation
from sandyard.model.base import Input, suggest
from sandyard.model.capabilities import Capabilities, CostClass
from sandyard.model.errors import invalid
from sandyard.model.money import Price
from sandyard.model.validation import Label, parse

GROUP = "sandyard.drivers"

# The backends of a config that names none. All but the first count only where they work.
DEFAULT_DRIVERS = ("local", "docker")


class Terms(Input):
    """The keys that every `[backends.NAME]` table may have."""

    driver: str
    priority: int = 0
    price: Price | None = None
    billable: bool | None = None
    cost_class: CostClass | None = None
    region: Label | None = None
    max_sandboxes: int | None = Field(default=None, ge=0)


@dataclass(frozen=True)
class Backend:
    """A configured driver. A sandbox's record keeps its options, so a later config cannot orphan the sandbox."""

    name: str
    terms: Terms
    options: dict[str, JsonValue]
    implied: bool = False

    @property
    def billable(self) -> bool:
        if self.terms.billable is not None:
            return self.terms.billable
        return self.terms.price is not None or driver_class(self.terms.driver).billable

    def pinned(self, environment: Mapping[str, str]) -> "Backend":
        return replace(self, options=driver_class(self.terms.driver).pin(self.options, environment))


@cache
def driver_class(name: str) -> type[Driver]:
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        raise invalid(f"there is no driver {name!r}; {suggest(name, installed.names)}", "unknown_driver")
    try:
        loaded: type[Driver] = installed[name].load()
    except ModuleNotFoundError as error:
        if not installed[name].module.startswith("sandyard."):
            raise
        message = f"the driver {name!r} needs {error.name}; install it with: pip install 'sandyard[{name}]'"
        raise invalid(message, "missing_extra") from None
    return loaded


@cache
def has_bills(driver: str) -> bool:
    return issubclass(driver_class(driver), Bills)


class Drivers:
    """What a host-bound driver makes carries the mark of its `node`, which no other server looks for."""

    def __init__(self, mark: str, node: str, home: Path, blobs: Path) -> None:
        self._node = node
        self._blobs = blobs
        self._mark = mark
        self._home = home
        self._instances: dict[tuple[str, str], Driver] = {}

    def get(self, driver: str, options: dict[str, JsonValue]) -> Driver:
        key = driver, json.dumps(options, sort_keys=True)
        if key not in self._instances:
            kind = driver_class(driver)
            installation = Installation(self._node if kind.host_bound else self._mark, self._home / driver, self._blobs)
            self._instances[key] = kind(installation, parse(kind.Options, options))
        return self._instances[key]

    def of(self, backend: Backend) -> Driver:
        return self.get(backend.terms.driver, backend.options)

    async def capabilities(self, backend: Backend, *, refresh: bool = False) -> Capabilities:
        """The driver's, with what the config says of this backend."""
        driver, terms = self.of(backend), backend.terms
        probed = await driver.capabilities(refresh=refresh)
        most = min((count for count in (terms.max_sandboxes, probed.max_sandboxes) if count is not None), default=None)
        cost_class = terms.cost_class or ("L4" if backend.billable and not driver.billable else probed.cost_class)
        stated = {"region": terms.region or probed.region, "max_sandboxes": most, "cost_class": cost_class}
        return probed.model_copy(update=stated | {"default_limits": driver.default_limits})

    async def close(self) -> None:
        for driver in self._instances.values():
            await driver.close()
