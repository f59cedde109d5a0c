"""The config file."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, PlainValidator

from sandyard.admission.policy import Policy
from sandyard.admission.tenants import EVERY_TENANT, Tenants, TenantSettings
from sandyard.backends.registry import DEFAULT_DRIVERS, Backend, Terms, driver_class
from sandyard.catalog.shelves import DatasetSettings
from sandyard.documents.document import Document
from sandyard.documents.syntax import parse_toml
from sandyard.documents.values import typed
from sandyard.gateway.settings import NetworkSettings
from sandyard.home import followed_variables
from sandyard.images.cache import ImageSettings
from sandyard.lifecycle.pools import PoolSettings
from sandyard.lifecycle.router import Fleet
from sandyard.model.base import Input, suggest
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.names import Name, check_name
from sandyard.model.request import Requirements
from sandyard.model.sandbox import RETENTION
from sandyard.model.units import MAX_DURATION, MIB, Duration, Size, long_duration
from sandyard.server.e2b.settings import E2bSettings
from sandyard.store.records import Origin


def _kept_for(value: object) -> float:
    if (seconds := long_duration(value)) < RETENTION:
        raise ValueError("request IDs are kept for 7d after a sandbox's end, so that is the least")
    return seconds


def _port_range(value: object) -> range | None:
    found = re.fullmatch(r"([0-9]{1,5}) *- *([0-9]{1,5})|any", str(value))
    if not found or (found[1] and not 0 < int(found[1]) <= int(found[2]) < 65536):
        raise ValueError('write "any", or the first and the last, as in "20000-20999"')
    return range(int(found[1]), int(found[2]) + 1) if found[1] else None


_TenantName = Annotated[str, AfterValidator(lambda name: name if name == EVERY_TENANT else check_name(name))]


class ServerSettings(Input):
    idle_exit: Duration = 300.0
    heartbeat: Duration = 10.0
    min_free_disk: Size = 100 * MIB
    keep_records: Annotated[float, BeforeValidator(_kept_for)] = MAX_DURATION
    public_health: bool = False
    console_hosts: list[Annotated[str, AfterValidator(str.lower)]] = []
    preview_ports: Annotated[range | None, PlainValidator(_port_range)] = None
    inherited_key_ttl: Duration = 3600.0
    lease: Annotated[Duration, Field(ge=2, le=300)] = 10.0


class _BackendTable(Terms):
    model_config = ConfigDict(extra="allow")  # the rest are the driver's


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
        advice = suggest(key, [*Terms.model_fields, *kind.Options.model_fields])
        raise document.error(("backends", name, key), f"backends.{name}: unknown key {key!r}; {advice}")
    checked = document.validate(kind.Options, typed(table.model_extra or {}), "backends", name)
    options: dict[str, JsonValue] = checked.model_dump(mode="json", exclude_defaults=True)
    return Backend(name, Terms(**{key: getattr(table, key) for key in Terms.model_fields}), options)


def _config(document: Document) -> Config:
    file = document.validate(_File, document.value)
    backends = [_backend(document, name, table) for name, table in file.backends.items()] or [
        Backend(name, Terms(driver=name), {}, implied=index > 0) for index, name in enumerate(DEFAULT_DRIVERS)
    ]
    as_given = {key: value for key, value in file if key not in ("backends", "policy", "tenants")}
    return Config(**as_given, backends=backends, tenants=Tenants(file.policy, file.tenants))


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

    def __init__(self, path: Path, default_path: Path, *, shared: bool = False) -> None:
        self._shared = shared
        self._had_text = False
        self._default_path = default_path
        self._read: dict[Path, tuple[object, Config]] = {}
        self._origin = Origin(config=str(path), environment=followed_variables())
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
        """Raises if the file is bad. With `origin`, switches to that."""
        origin = origin or self._origin
        self.last_good, self._origin = self._load(Path(origin.config)), origin
        return _fleet(self.last_good, origin)

    def recent(self) -> Config:
        """The last good one, at most a second behind its file."""
        if time.monotonic() > self._fresh_until:
            self._fresh_until = time.monotonic() + 1
            with suppress(SandyardError):
                self.last_good = self._load(Path(self._origin.config))
        return self.last_good

    def fleet(self, origin: Origin | None = None) -> Fleet:
        """For work that is under way, which a file that has turned bad must not stop."""
        if origin is None:
            return _fleet(self.last_good, self._origin)
        try:
            return _fleet(self._load(Path(origin.config)), origin)
        except SandyardError:
            if (path := Path(origin.config)) not in self._read:
                raise
            return _fleet(self._read[path][1], origin)


def _fleet(config: Config, origin: Origin) -> Fleet:
    backends = [backend.pinned(origin.environment) for backend in config.backends]
    return Fleet(backends, config.classes, config.tenants, config.network, config.server.min_free_disk, origin)
