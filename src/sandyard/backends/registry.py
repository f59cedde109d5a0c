"""Finds drivers by name, and keeps one instance for each distinct backend."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeVar

from pydantic import Field, JsonValue

from sandyard.backends import contract
from sandyard.backends.contract import DataPlane, Driver, Installation, Networked, Terminals, failed, refused
from sandyard.model.base import Input, suggest
from sandyard.model.capabilities import Capabilities, Check, CostClass
from sandyard.model.errors import invalid
from sandyard.model.money import Price
from sandyard.model.request import Network
from sandyard.model.validation import Label, parse

_F = TypeVar("_F", bound=contract.Feature)

GROUP = "sandyard.drivers"

# The backends of a config that names none. All but the first count only where they work.
DEFAULT_DRIVERS = ("local", "docker")

# Each attribute of a driver that holds a feature, with the feature's class and the flag that follows from it.
_FEATURES: dict[str, tuple[type[contract.Feature], str | None]] = {
    "stopping": (contract.Stopping, "stop"),
    "pausing": (contract.Pausing, "pause"),
    "images": (contract.Images, "images"),
    "snapshots": (contract.Snapshots, "snapshots"),
    "provider_images": (contract.ProviderImages, "snapshots"),
    "attaching": (contract.Attaching, "attach"),
    "resizing": (contract.Resizing, "resize"),
    "volumes": (contract.Volumes, "mounts"),
    "stacks": (contract.Stacks, "stacks"),
    "gateway": (contract.Gateway, "gateway"),
    "emulation": (contract.Emulation, None),
    "billing": (contract.Billing, None),
}


class Terms(Input):
    """Holds the keys that every `[backends.NAME]` table may have."""

    driver: str
    owner: Label | None = None
    priority: int = 0
    price: Price | None = None
    billable: bool | None = None
    cost_class: CostClass | None = None
    region: Label | None = None
    max_sandboxes: int | None = Field(default=None, ge=0)


@dataclass(frozen=True)
class Backend:
    """A backend is a configured driver. A sandbox's record keeps its options, so a later config cannot orphan it."""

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


async def capabilities_of(driver: Driver, *, refresh: bool = False) -> Capabilities:
    """Probe a driver, and compute the flags that follow from its features. The server sees no other capabilities."""
    probed = await driver.capabilities(refresh=refresh)
    computed: dict[str, object] = {}
    checks = list(probed.checks)
    for attribute, (kind, flag) in _FEATURES.items():
        feature = getattr(driver, attribute)
        has_it = isinstance(feature, kind) and feature.available
        step = f"`{attribute}` to an instance of {kind.__module__}.{kind.__name__}"
        if feature is not None and not isinstance(feature, kind):  # required, since the server would call it
            detail = f"the driver's attribute `{attribute}` is no feature; its author must rename it, or set {step}"
            checks.append(Check(name="driver", ok=False, detail=detail))
        elif flag and getattr(probed, flag):
            has_it = False
            detail = (
                f"`{flag}` is off, since the driver sets that flag itself; "
                f"upgrade the driver to one that leaves the flag out, and sets {step}"
            )
            checks.append(Check(name="driver", ok=False, required=False, detail=detail))
        if flag:
            computed[flag] = has_it or computed.get(flag, False)
    if probed.gateway:  # its sandboxes have only a loopback, and now nothing relays their traffic
        computed["networks"] = [Network.NONE]
    return probed.model_copy(update=computed | {"checks": checks})


def required(feature: _F | None) -> _F:
    """Return a feature that a record relies on. Raise `BackendError` if its driver has lost it since."""
    if feature is None:
        raise refused("its driver no longer has the feature that this needs; see `sandyard doctor`")
    return feature


def check_plane(plane: DataPlane, features: Collection[str]) -> None:
    """Raise `BackendError` if a data plane lacks the methods that its sandbox's features need."""
    if not isinstance(plane, Networked) and ("ports" in features or "gateway" in features):
        raise failed("its driver offers ports or a gateway, but its data plane lacks `relay` or `dial`")
    if not isinstance(plane, Terminals) and "terminals" in features:
        raise failed("its driver offers terminals, but its data plane lacks `resize`")


@dataclass(eq=False)
class Drivers:
    """Builds drivers. A host-bound one marks its resources with the ID of its `node`, which no other server seeks."""

    installation_id: str
    node: str
    home: Path
    blobs: Path
    min_free_disk: Callable[[], int]
    shares_blobs: bool
    _instances: dict[tuple[str, str], Driver] = field(default_factory=dict, init=False)

    def get(self, driver: str, options: dict[str, JsonValue]) -> Driver:
        key = driver, json.dumps(options, sort_keys=True)
        if key not in self._instances:
            kind = driver_class(driver)
            installation_id = self.node if kind.host_bound else self.installation_id
            folder = self.home / driver
            installation = Installation(installation_id, folder, self.blobs, self.min_free_disk, self.shares_blobs)
            self._instances[key] = kind(installation, parse(kind.Options, options))
        return self._instances[key]

    def of(self, backend: Backend) -> Driver:
        return self.get(backend.terms.driver, backend.options)

    async def capabilities(self, backend: Backend, *, refresh: bool = False) -> Capabilities:
        """Return the driver's capabilities, with what the config says of this backend."""
        driver, terms = self.of(backend), backend.terms
        probed = await capabilities_of(driver, refresh=refresh)
        counts = [count for count in (terms.max_sandboxes, probed.max_sandboxes) if count is not None]
        maximum = min(counts, default=None)
        cost_class = terms.cost_class or ("L4" if backend.billable and not driver.billable else probed.cost_class)
        stated = {"region": terms.region or probed.region, "max_sandboxes": maximum, "cost_class": cost_class}
        return probed.model_copy(update=stated | {"default_limits": driver.default_limits})

    async def close(self) -> None:
        for driver in self._instances.values():
            await driver.close()
