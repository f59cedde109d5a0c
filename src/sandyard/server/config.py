"""The config file."""

import codecs
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, JsonValue, ValidationError

from sandyard.backends.registry import DEFAULT_DRIVERS, Backend, Terms, driver_class
from sandyard.home import followed_variables
from sandyard.images.cache import ImageSettings
from sandyard.lifecycle.router import Fleet
from sandyard.model.base import Input, suggest
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.request import Name, Requirements
from sandyard.model.units import MIB, Duration, Size
from sandyard.model.validation import describe_problem
from sandyard.store.sandboxes import Origin

_M = TypeVar("_M", bound=BaseModel)


class ServerSettings(Input):
    idle_exit: Duration = 300.0
    heartbeat: Duration = 10.0
    min_free_disk: Size = 100 * MIB


class _BackendTable(Terms):
    model_config = ConfigDict(extra="allow")  # the rest are the driver's


class _File(Input):
    server: ServerSettings = ServerSettings()
    images: ImageSettings = ImageSettings()
    backends: dict[Name, _BackendTable] = {}
    classes: dict[Name, Requirements] = {}


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    images: ImageSettings
    backends: list[Backend]
    classes: dict[str, Requirements]


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_of(text: str, location: list[str]) -> int | None:
    """TOML's parser keeps no positions, so this looks for each key in turn, from where the last one stands."""
    lines, found = text.split("\n"), None
    for key in location:
        pattern = re.compile(rf"""^[^#=]*(?<![\w-])["']?{re.escape(key)}["']?\s*[=.\]]""")
        found = next((index for index in range(found or 0, len(lines)) if pattern.match(lines[index])), found)
    return None if found is None else found + 1


class _Parser:
    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._text = text

    def _error(self, location: list[str], message: str) -> SandyardError:
        line = _line_of(self._text, location)
        return invalid(f"{self._path}{f', line {line}' if line else ''}: {message}", "config")

    def _validate(self, model: type[_M], data: object, *table: str) -> _M:
        try:
            return model.model_validate(data)
        except ValidationError as error:
            problem = error.errors()[0]
            location = [*table, *map(str, problem["loc"])]
            unknown = [problem["ctx"]["key"].strip("'")] if problem["type"] == "unknown_key" else []
            raise self._error(location + unknown, describe_problem(problem, location)) from None

    def _backend(self, name: str, table: _BackendTable) -> Backend:
        try:
            kind = driver_class(table.driver)
        except SandyardError as error:
            raise self._error(["backends", name, "driver"], error.message) from None
        for key in (table.model_extra or {}).keys() - kind.Options.model_fields.keys():
            advice = suggest(key, [*Terms.model_fields, *kind.Options.model_fields])
            raise self._error(["backends", name, key], f"backends.{name}: unknown key {key!r}; {advice}")
        checked = self._validate(kind.Options, table.model_extra or {}, "backends", name)
        options: dict[str, JsonValue] = checked.model_dump(mode="json", exclude_defaults=True)
        return Backend(name, Terms(**{key: getattr(table, key) for key in Terms.model_fields}), options)

    def _tables(self) -> object:
        try:
            return tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            if not (at := re.search(r" \(at line (\d+).*", str(error))):
                raise
            line = self._text.split("\n")[int(at[1]) - 1]
            problem = f"{str(error).removesuffix(at[0]).lower()} in {line[:80]!r}"
            advice = 'write [table] or key = "value", each key once'
            raise invalid(f"{self._path}, line {at[1]}: {problem}; {advice}", "config") from None

    def parse(self) -> Config:
        file = self._validate(_File, self._tables())
        backends = [self._backend(name, table) for name, table in file.backends.items()] or [
            Backend(name, Terms(driver=name), {}, implied=index > 0) for index, name in enumerate(DEFAULT_DRIVERS)
        ]
        return Config(file.server, file.images, backends, file.classes)


def load(path: Path, *, required: bool) -> Config:
    try:
        with path.open("rb") as file:
            data = file.read(MIB + 1)
    except OSError as error:
        if required or not isinstance(error, FileNotFoundError):
            raise invalid(
                f"cannot read the config file {path} ({error.strerror}); check SANDYARD_CONFIG", "config"
            ) from None
        data = b""
    if len(data) > MIB:
        raise invalid(f"{path} is larger than the limit of 1 MiB", "config")
    try:
        return _Parser(path, _decode(data)).parse()
    except ValueError as error:
        raise invalid(f"{path}: {error}", "config") from None
    except RecursionError:
        raise invalid(f"{path}: its values are nested too deeply", "config") from None


class ConfigFile:
    """The latest caller's config, and those of earlier ones. Each is read again whenever its file has changed."""

    def __init__(self, path: Path, default_path: Path) -> None:
        self._default_path = default_path
        self._read: dict[Path, tuple[object, Config]] = {}
        self._origin = Origin(config=str(path), environment=followed_variables())
        self.last_good = _Parser(path, "").parse()

    def _load(self, path: Path) -> Config:
        try:
            status = path.stat()
            stamp: object = status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size
        except OSError:
            stamp = None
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
    return Fleet(backends, config.classes, config.server.min_free_disk, origin)
