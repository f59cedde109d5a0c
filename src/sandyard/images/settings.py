"""The table `[images]` of the config."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, PlainValidator

from sandyard.model.base import Input, wrong_key
from sandyard.model.image import Reference, RegistryName, registry_of
from sandyard.model.units import GIB, Size

_MAX_MIRRORS = 16  # of one registry
_EXAMPLE = '"docker.io" = ["mirror.example.org"]'


@dataclass(frozen=True)
class Mirror:
    """A registry's mirror. `prefix` precedes each repository, as a Harbor project does. `plain` means HTTP."""

    host: str
    prefix: str
    plain: bool

    @classmethod
    def parse(cls, text: object) -> "Mirror":
        # The text is not quoted, since it may hold a password.
        usage = "write a mirror as [http://]HOST[:PORT][/PREFIX]"
        if not isinstance(text, str):
            raise ValueError(f"{usage}, in quotes")
        if "@" in text:
            raise ValueError("leave the login out of a mirror's address, and give it with `sandyard image login`")
        scheme, _, rest = text.strip().rpartition("://")
        host, _, path = rest.partition("/")
        prefix = f"{path.strip('/')}/".removeprefix("v2/").rstrip("/")
        if scheme.lower() not in ("", "http", "https"):
            raise ValueError(usage)
        try:
            name = Reference.parse("/".join(filter(None, [registry_of(host), prefix, "image:1"])))
        except ValueError:
            raise ValueError(f"{usage}, as in mirror.example.org:5000/hub") from None
        return cls(name.registry, prefix, scheme.lower() == "http")


def _mirrors_by_registry(table: object) -> dict[str, list[Mirror]]:
    if not isinstance(table, dict):
        raise ValueError(f"write a table [images.mirrors], with a line for each registry, such as {_EXAMPLE}")
    found: dict[str, list[Mirror]] = {}
    for key, listed in table.items():
        try:
            if isinstance(listed, dict):  # TOML reads a key with dots as nested tables
                raise ValueError(f"put the registry's name in quotes, and list its mirrors, as in {_EXAMPLE}")
            mirrors = found.setdefault(registry_of(key), [])
            entries = listed if isinstance(listed, list) else [listed]
            if len(mirrors) + len(entries) > _MAX_MIRRORS:
                raise ValueError(f"a registry can have at most {_MAX_MIRRORS} mirrors")
            mirrors += map(Mirror.parse, entries)
        except ValueError as error:
            raise wrong_key(key, str(error)) from None
    return found


def _without_scheme(entry: str) -> str:
    return entry.rsplit("://", maxsplit=1)[-1].rstrip("/").lower()


class ImageSettings(Input):
    max_size: Size | None = None
    insecure_registries: list[Annotated[str, AfterValidator(_without_scheme)]] = []
    private_registries: list[RegistryName] = []
    mirrors: Annotated[dict[str, list[Mirror]], PlainValidator(_mirrors_by_registry)] = {}

    def store_limit(self, room: int) -> int:
        """Return how much a tenant's images and snapshots may take. `room` is the free disk plus what they take now.

        An image of 10 GB needs 30 with its unpacked layers, but a cache of that size must not fill a small disk.
        """
        if self.max_size is not None:
            return self.max_size
        return min(max(room * 3 // 4 // GIB, 20), 100) * GIB
