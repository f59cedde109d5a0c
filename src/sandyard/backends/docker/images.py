"""Manages the images of an engine: its own, and those loaded into it from Sandyard's store."""

import json
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from sandyard.backends.contained import with_effect
from sandyard.backends.contract import BackendError, ExportableImages
from sandyard.backends.docker import attributes
from sandyard.backends.docker.engine import TAR, Engine, EngineError
from sandyard.backends.statuses import suppress_status
from sandyard.concurrency import KeyedLock
from sandyard.images.exporting import archive
from sandyard.model.image import Image, Reference, variables_of, workdir_of
from sandyard.model.sandbox import FailureCategory
from sandyard.model.startup import Startup
from sandyard.model.validation import normalize_arch

Origin = Literal["built", "pulled", "unknown"]

_FIRST_API_WITH_IDENTITY = 1, 53
_OUR_REGISTRY = "sandyard.invalid/"


def _is_repository_of(wanted: Reference, text: str) -> bool:
    with suppress(ValueError):
        return Reference.parse(text).name == wanted.name
    return False


def _repo_digests(wanted: Reference, inspected: Mapping[str, Any]) -> list[str]:
    """List the digests from the wanted repository. Podman gives one even to what it builds, under `localhost`."""
    listed = (text.partition("@") for text in inspected.get("RepoDigests") or [] if not text.startswith("localhost/"))
    return [digest for repository, _, digest in listed if _is_repository_of(wanted, repository)]


def origin_of(name: str, inspected: Mapping[str, Any], api: tuple[int, ...]) -> Origin:
    """Say whether the registry that `name` points to has had this image. One that was loaded or renamed is `built`.

    The classic image store gives a repo digest only to such an image. containerd's gives one to every image, the same
    as its ID, and says where it came from only in newer versions of the API.
    """
    wanted = Reference.parse(name)
    if not (digests := _repo_digests(wanted, inspected)):
        return "built"
    if inspected["Id"] not in digests:
        return "pulled"
    if api >= _FIRST_API_WITH_IDENTITY:
        pulls = (inspected.get("Identity") or {}).get("Pull") or []
        portless = re.sub(r":[0-9]+$", "", wanted.registry)  # containerd records a registry without its port
        names = {f"{registry}/{wanted.repository}" for registry in (wanted.registry, portless)}
        return "pulled" if any(pull.get("Repository") in names for pull in pulls) else "built"
    return "unknown"


def _as_image(name: str, inspected: Mapping[str, Any]) -> Image:
    """Describe an inspected image, with the registry's digest if the engine knows that."""
    config, wanted = inspected.get("Config") or {}, Reference.parse(name)
    digests = _repo_digests(wanted, inspected)
    identity = "sha256:" + inspected["Id"].removeprefix("sha256:")
    return Image(
        digest=wanted.digest or (digests[0] if digests else identity),
        config_digest=identity,
        arch=normalize_arch(inspected.get("Architecture") or ""),
        layers=[],
        env=variables_of(config.get("Env")),
        user=config.get("User") or "0",
        workdir=workdir_of(config.get("WorkingDir")),
        startup=Startup.of_config(config),
    )


class EngineImages(ExportableImages):
    def __init__(self, engine: Engine, blobs: Path) -> None:
        self._engine = engine
        self._blobs = blobs
        self._repository = _OUR_REGISTRY + engine.mark
        self._loading = KeyedLock()
        self._temporary_tags: set[str] = set()

    def tag_of(self, image: Image) -> str:
        """Return the name under which `prepare_image` loads an image."""
        return f"{self._repository}:{image.config_digest.removeprefix('sha256:')}"

    async def _inspect(self, name: str) -> Mapping[str, Any] | None:
        with with_effect("none"), suppress_status(400, 404):
            async with self._engine.calling("its image could not be looked up") as client:
                return await client.images.inspect(name)
        return None

    async def _own(self, name: str) -> Mapping[str, Any] | None:
        """Inspect one of the engine's own images. Those loaded from the store are their tenants', by any name."""
        found = await self._inspect(name)
        tags = (found or {}).get("RepoTags") or []
        loaded = bool(tags) and all(tag.startswith(_OUR_REGISTRY) for tag in tags)
        return found if not loaded and _OUR_REGISTRY not in name else None

    def _origin(self, name: str, inspected: Mapping[str, Any]) -> Origin:
        api = self._engine.client.api_version.removeprefix("v").split(".")
        return origin_of(name, inspected, tuple(map(int, api)))

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        if not (found := await self._own(name)):
            return False
        return not built_there or self._origin(name, found) == "built"

    async def own_image(self, name: str) -> Image | None:
        found = await self._own(name)
        return _as_image(name, found) if found else None

    async def digest_of_unknown_origin(self, name: str) -> str | None:
        found = await self._own(name)
        return _as_image(name, found).digest if found and self._origin(name, found) == "unknown" else None

    async def prepare_image(self, image: Image) -> None:
        tag = self.tag_of(image)
        async with self._loading(tag):
            if await self._inspect(tag):
                return
            await attributes.check_image(image, self._blobs)
            try:
                async with self._engine.calling("its image could not be loaded", timeout=None) as client:
                    await client.images.import_image(archive(image, tag, self._blobs))
            except EngineError as error:
                refused = error.status and error.failure.category != FailureCategory.CAPACITY_UNAVAILABLE
                category = FailureCategory.IMAGE_FAILURE if refused else error.failure.category
                raise BackendError(category, str(error), error.failure.native, effect="none") from error

    async def export_image(self, name: str) -> AsyncGenerator[bytes]:
        pieces = self._engine.download(f"images/{name}/get")
        async with self._engine.calling("an image could not be read", timeout=None), aclosing(pieces):
            async for piece in pieces:
                yield piece

    async def _discard(self, tag: str) -> None:
        with suppress(EngineError):  # a container may still use it
            async with self._engine.calling("an image could not be removed") as client:
                await client.images.delete(tag)

    @asynccontextmanager
    async def temporary_tag(self) -> AsyncIterator[str]:
        """Yield a tag for a short-lived image. If the server dies, `keep_only_images` removes it."""
        self._temporary_tags.add(tag := f"{self._repository}:passing-{secrets.token_hex(8)}")
        try:
            yield tag
        finally:
            self._temporary_tags.remove(tag)
            await self._discard(tag)

    @asynccontextmanager
    async def of_files(self, root: bytes) -> AsyncIterator[str]:
        """Make an image of a tar archive for as long as the block lasts, and give its name."""
        async with self.temporary_tag() as tag:
            client, wanted = self._engine.client, {"fromSrc": "-", "repo": tag}
            async with client._query("images/create", "POST", params=wanted, data=root, headers=TAR) as made:
                await made.read()
            yield tag

    async def keep_only_images(self, images: list[Image]) -> None:
        ours, wanted = self._repository, {self.tag_of(image) for image in images}
        async with self._engine.calling("its images could not be listed") as client:
            listed = await client.images.list(filters=json.dumps({"reference": [ours]}))
        tags = {tag for entry in listed for tag in entry.get("RepoTags") or [] if tag.startswith(f"{ours}:")}
        for tag in tags - wanted - self._temporary_tags:
            await self._discard(tag)
