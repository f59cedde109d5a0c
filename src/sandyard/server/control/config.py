"""The config file."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, JsonValue

from sandyard.backends.registry import DEFAULT_DRIVERS, Backend, Terms, driver_class
from sandyard.documents.document import Document
from sandyard.documents.syntax import parse_toml
from sandyard.documents.values import typed
from sandyard.home import followed_variables
from sandyard.images.credentials import conceal
from sandyard.images.settings import ImageSettings
from sandyard.model.base import Input, suggest
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.names import Name, check_name
from sandyard.model.request import Requirements
from sandyard.server.control.admission.policy import BackendPolicy, Policy
from sandyard.server.control.admission.tenants import EVERY_TENANT, Tenants, TenantSettings
from sandyard.server.control.settings import DatasetSettings, E2bSettings, PoolSettings, ServerSettings
from sandyard.server.gateway.settings import NetworkSettings
from sandyard.server.store.records import Origin

_TenantName = Annotated[str, AfterValidator(lambda name: name if name == EVERY_TENANT else check_name(name))]


class _BackendTable(Terms):
    model_config = ConfigDict(extra="allow")  # the rest are the driver's

    policy: BackendPolicy | None = None


class _File(Input):
    server: ServerSettings = ServerSettings()
    images: ImageSettings = ImageSettings()
    datasets: DatasetSettings = DatasetSettings()
    e2b: E2bSettings = E2bSettings()
    backends: dict[Name, _BackendTable] = {}
    classes: dict[Name, Requirements] = {}
    pools: dict[Name, PoolSettings] = {}
    network: NetworkSettings = NetworkSettings()
    policy: Policy = Policy()
    tenants: dict[_TenantName, TenantSettings] = {}


@dataclass(frozen=True)
class Fleet:
    """What the config offers to one request: backends, classes, tenants and network rules."""

    backends: list[Backend]
    classes: Mapping[str, Requirements]
    tenants: Tenants
    network: NetworkSettings
    min_free_disk: int
    origin: Origin


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    images: ImageSettings
    datasets: DatasetSettings
    backends: list[Backend]
    classes: dict[str, Requirements]
    tenants: Tenants
    network: NetworkSettings
    e2b: E2bSettings
    pools: dict[str, PoolSettings]


def _backend(document: Document, name: str, table: _BackendTable) -> Backend:
    try:
        kind = driver_class(table.driver)
    except SandyardError as error:
        raise document.error(("backends", name, "driver"), error.message) from None
    for key in (table.model_extra or {}).keys() - kind.Options.model_fields.keys():
        advice = suggest(key, [*_BackendTable.model_fields, *kind.Options.model_fields])
        raise document.error(("backends", name, key), f"backends.{name}: unknown key {key!r}; {advice}")
    checked = document.validate(kind.Options, typed(table.model_extra or {}), "backends", name)
    options: dict[str, JsonValue] = checked.model_dump(mode="json", exclude_defaults=True)
    return Backend(name, Terms(**{key: getattr(table, key) for key in Terms.model_fields}), options)


def _config(document: Document) -> Config:
    file = document.validate(_File, document.value)
    backends = [_backend(document, name, table) for name, table in file.backends.items()]
    defaults = [Backend(name, Terms(driver=name), {}, implied=index > 0) for index, name in enumerate(DEFAULT_DRIVERS)]
    as_given = {key: value for key, value in file if key not in ("backends", "policy", "tenants")}
    policies = {name: table.policy for name, table in file.backends.items() if table.policy}
    return Config(**as_given, backends=backends or defaults, tenants=Tenants(file.policy, file.tenants, policies))


_NO_FILE = Document("", "config", {})


def load(path: Path, *, required: bool) -> Config:
    try:
        return _config(Document.read(path, "config", parse_toml))
    except OSError as error:
        if required or not isinstance(error, FileNotFoundError):
            message = f"cannot read the config file {path} ({error.strerror}); check SANDYARD_CONFIG"
            raise invalid(message, "config") from None
        return _config(_NO_FILE)


class ConfigFile:
    """The latest caller's config, and those of earlier ones. Each is read again whenever its file has changed."""

    def __init__(self, path: Path, default_path: Path, *, shared: bool = False, clustered: bool = False) -> None:
        self._clustered = clustered
        self._shared = shared
        self._had_text = False
        self._default_path = default_path
        self._read: dict[Path, tuple[object, Config]] = {}
        self._origin = Origin(config=str(path), environment=conceal(followed_variables()))
        self._fresh_until = 0.0
        self.last_good = _config(_NO_FILE)

    def _load(self, path: Path) -> Config:
        try:
            status = path.stat()
            stamp: object = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
        except OSError:
            stamp = None
        if self._shared and not (has_text := bool(stamp and status.st_size)) and self._had_text:
            message = f"the config file {path} is gone or empty, which would lift every limit; put it back, or restart"
            raise invalid(message, "config")
        self._had_text = self._shared and has_text
        if path not in self._read or self._read[path][0] != stamp:
            try:
                self._read[path] = stamp, load(path, required=path != self._default_path)
            except SandyardError as error:
                error.details["file"] = str(path)
                raise
        return self._read[path][1]

    def current(self, origin: Origin | None = None) -> Fleet:
        """Return the config as it is now, or raise if its file is bad. With `origin`, switch to that file."""
        origin = origin or self._origin
        self.last_good, self._origin = self._load(Path(origin.config)), origin
        return _fleet(self.last_good, origin)

    def recent(self) -> Config:
        """Return the last good config, which is at most a second behind its file."""
        if time.monotonic() > self._fresh_until:
            self._fresh_until = time.monotonic() + 1
            with suppress(SandyardError):
                self.last_good = self._load(Path(self._origin.config))
        return self.last_good

    def fleet(self, origin: Origin | None = None) -> Fleet:
        """Return the config for work that is under way, which a file that has turned bad must not stop."""
        if origin is None:
            return _fleet(self.last_good, self._origin)
        try:
            return _fleet(self._load(Path(origin.config)), origin)
        except SandyardError:
            if (path := Path(origin.config)) not in self._read:
                raise
            return _fleet(self._read[path][1], origin)

    def fleet_of(self, origin: Origin) -> Fleet:
        """Return the config for a sandbox. One that another node admitted names a file on that node's machine."""
        if self._clustered:
            self.recent()
            return self.fleet()
        return self.fleet(origin)


def _fleet(config: Config, origin: Origin) -> Fleet:
    backends = [backend.pinned(origin.environment) for backend in config.backends]
    return Fleet(backends, config.classes, config.tenants, config.network, config.server.min_free_disk, origin)
