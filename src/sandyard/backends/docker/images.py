"""The images of an engine: its own, and those loaded into it from Sandyard's store."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiodocker

from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.docker import loading
from sandyard.backends.docker.engine import EngineError, translated
from sandyard.concurrency import KeyedLock
from sandyard.model.image import Image, Reference, variables_of, workdir_of
from sandyard.model.sandbox import FailureCategory
from sandyard.model.validation import normalize_arch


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

    async def find(self, name: str) -> Image | None:
        """Among the engine's own. Those that were loaded from the store are their tenants', by any name."""
        found = await self._inspect(name)
        tags = (found or {}).get("RepoTags") or []
        loaded = bool(tags) and all(tag.startswith(loading.repository("")) for tag in tags)
        return _as_image(name, found) if found and not loaded and loading.repository("") not in name else None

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
        tag = loading.tag_of(self._installation.mark, image)
        async with self._loading(tag):
            if await self._inspect(tag):
                return tag
            try:
                async with translated("its image could not be loaded", patience=None):
                    await self._client.images.import_image(loading.archive(image, tag, self._installation.blobs))
            except EngineError as error:
                refused = error.status and error.failure.category != FailureCategory.CAPACITY_UNAVAILABLE
                category = FailureCategory.IMAGE_FAILURE if refused else error.failure.category
                raise BackendError(category, str(error), error.failure.native, effect="none") from error
        return tag

    async def keep_only(self, images: list[Image]) -> None:
        ours = loading.repository(self._installation.mark)
        wanted = {loading.tag_of(self._installation.mark, image) for image in images}
        async with translated("its images could not be listed"):
            listed = await self._client.images.list(filters=json.dumps({"reference": [ours]}))
        for tag in {
            tag for entry in listed for tag in entry.get("RepoTags") or [] if tag.startswith(f"{ours}:")
        } - wanted:
            with suppress(EngineError):  # a container still uses it
                async with translated("an image could not be removed"):
                    await self._client.images.delete(tag)
