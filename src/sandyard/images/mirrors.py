"""Asks a registry's mirrors in order, and the registry itself last."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from sandyard.images import manifests
from sandyard.images.blobs import fetch_verified
from sandyard.images.manifests import Descriptor, Manifest
from sandyard.images.registry import Registry
from sandyard.model.image import ImageError, Reference

_log = logging.getLogger(__name__)

_T = TypeVar("_T")
_Ask = Callable[[Registry], Awaitable[_T]]


class Mirrored:
    """A `Source` for one image. A mirror that fails is left out from then on, unless it only lacked some part.

    What a mirror sends is checked at once, while there is still another place to ask.
    Mirrors are not waited for while the registry can serve. If it cannot, they get the retries that it had.
    """

    def __init__(self, name: Reference, mirrors: list[Registry], registry: Registry) -> None:
        self._name, self._mirrors, self._registry = name, mirrors, registry
        self._failures: dict[Registry, ImageError] = {}

    async def aclose(self) -> None:
        for registry in (*self._mirrors, self._registry):
            await registry.aclose()

    @contextmanager
    def _noting_failure(self, mirror: Registry) -> Iterator[None]:
        """Keep a mirror's `ImageError` instead of raising it."""
        try:
            yield
            self._failures.pop(mirror, None)
        except ImageError as error:
            self._failures[mirror] = error
            _log.info("the mirror %s failed for %s: %s", mirror.host, self._name, error.message)

    async def _first(self, ask_mirror: _Ask[_T], ask_registry: _Ask[_T]) -> _T:
        for mirror in self._mirrors:
            if mirror not in self._failures or self._failures[mirror].cause == "not_found":
                with self._noting_failure(mirror):
                    return await ask_mirror(mirror)
        try:
            return await ask_registry(self._registry)
        except ImageError as error:
            for mirror in self._mirrors:
                if error.retryable and mirror in self._failures and self._failures[mirror].retryable:
                    mirror.is_last_resort = True
                    with self._noting_failure(mirror):
                        return await ask_mirror(mirror)
                if failure := self._failures.get(mirror):
                    error.message += f". Its mirror {mirror.host} failed too: {failure.message}"
            raise

    async def manifest(self, digest: str | None) -> bytes:
        async def checked(mirror: Registry) -> bytes:
            data = await mirror.manifest(digest)
            manifests.check_digest(data, digest or self._name.digest)
            manifest = manifests.read(Manifest, data, "manifest")
            if not (manifest.config or manifest.manifests):
                raise ImageError("unsupported", "its manifest is not one of an image")
            return data

        return await self._first(checked, lambda registry: registry.manifest(digest))

    async def fetch(self, blob: Descriptor, path: Path, on_size: Callable[[int], None]) -> None:
        await self._first(
            lambda mirror: fetch_verified(mirror, blob, path, on_size),
            lambda registry: registry.fetch(blob, path, on_size),
        )
