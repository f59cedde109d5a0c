"""The images of an engine: its own, and those loaded into it from Sandyard's store."""

import json
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import aiodocker

from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.docker.engine import NO_TIMEOUT, EngineError, translated
from sandyard.concurrency import KeyedLock
from sandyard.images.exporting import archive
from sandyard.model.image import Image, Reference, variables_of, workdir_of
from sandyard.model.sandbox import FailureCategory
from sandyard.model.validation import normalize_arch


def repository(mark: str) -> str:
    return f"sandyard.invalid/{mark}"


def _tag_of(mark: str, image: Image) -> str:
    return f"{repository(mark)}:{image.config_digest.removeprefix('sha256:')}"


def _as_image(name: str, inspected: Mapping[str, Any]) -> Image:
    """Its digest is the registry's, where the engine knows that."""
    config, wanted = inspected.get("Config") or {}, Reference.parse(name)
    pulled = [text.partition("@") for text in inspected.get("RepoDigests") or []]
    digests = [digest for repository, _, digest in pulled if repository.endswith(wanted.name)]
    identity = "sha256:" + inspected["Id"].removeprefix("sha256:")
    return Image(
        digest=wanted.digest or (digests[0] if digests else identity),
        config_digest=identity,
        arch=normalize_arch(inspected.get("Architecture") or ""),
        layers=[],
        env=variables_of(config.get("Env")),
        user=config.get("User") or "0",
        workdir=workdir_of(config.get("WorkingDir")),
    )


class EngineImages:
    def __init__(self, client: aiodocker.Docker, installation: Installation) -> None:
        self._client = client
        self._installation = installation
        self._loading = KeyedLock()
        self._passing: set[str] = set()

    async def find(self, name: str) -> Image | None:
        """Among the engine's own. Those that were loaded from the store are their tenants', by any name."""
        found = await self._inspect(name)
        tags = (found or {}).get("RepoTags") or []
        loaded = bool(tags) and all(tag.startswith(repository("")) for tag in tags)
        return _as_image(name, found) if found and not loaded and repository("") not in name else None

    async def _inspect(self, name: str) -> Mapping[str, Any] | None:
        try:
            async with translated("its image could not be looked up"):
                return await self._client.images.inspect(name)
        except EngineError as error:
            if error.status in (400, 404):
                return None
            error.effect = "none"
            raise

    async def load(self, image: Image) -> str:
        """Returns its name in the engine."""
        tag = _tag_of(self._installation.mark, image)
        async with self._loading(tag):
            if await self._inspect(tag):
                return tag
            try:
                async with translated("its image could not be loaded", patience=None):
                    await self._client.images.import_image(archive(image, tag, self._installation.blobs))
            except EngineError as error:
                refused = error.status and error.failure.category != FailureCategory.CAPACITY_UNAVAILABLE
                category = FailureCategory.IMAGE_FAILURE if refused else error.failure.category
                raise BackendError(category, str(error), error.failure.native, effect="none") from error
        return tag

    async def saved(self, name: str) -> AsyncGenerator[bytes]:
        asking = self._client._query(f"images/{name}/get", timeout=NO_TIMEOUT)
        async with translated("an image could not be read", patience=None), asking as answer:
            async for piece in answer.content.iter_any():
                yield piece

    @asynccontextmanager
    async def passing(self) -> AsyncIterator[str]:
        """A name for an image that is needed for a moment. If the server dies, `keep_only` removes it."""
        self._passing.add(tag := f"{repository(self._installation.mark)}:passing-{secrets.token_hex(8)}")
        try:
            yield tag
        finally:
            self._passing.remove(tag)
            with suppress(EngineError):
                async with translated("an image could not be removed"):
                    await self._client.images.delete(tag)

    async def keep_only(self, images: list[Image]) -> None:
        ours = repository(self._installation.mark)
        wanted = {_tag_of(self._installation.mark, image) for image in images}
        async with translated("its images could not be listed"):
            listed = await self._client.images.list(filters=json.dumps({"reference": [ours]}))
        for tag in (
            {tag for entry in listed for tag in entry.get("RepoTags") or [] if tag.startswith(f"{ours}:")}
            - wanted
            - self._passing
        ):
            with suppress(EngineError):  # a container still uses it
                async with translated("an image could not be removed"):
                    await self._client.images.delete(tag)
