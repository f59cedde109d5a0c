"""Finds the image that a sandbox is to start from."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from sandyard.backends.contract import BackendError, Driver, LendsImages, RunsImages
from sandyard.backends.registry import Drivers
from sandyard.images.cache import ImageCache, Prepare, Pull
from sandyard.lifecycle.router import Fleet
from sandyard.model.capabilities import Verdict
from sandyard.model.image import Image, ImageError, Reference
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.store.records import Origin, Placement, Supplies


def preparer(driver: Driver) -> Prepare:
    """A backend that is down says nothing about the image, and `create` will report it."""

    async def prepare(image: Image) -> None:
        try:
            if isinstance(driver, RunsImages):
                await driver.prepare_image(image)
        except BackendError as error:
            if error.failure.category == FailureCategory.IMAGE_FAILURE:
                raise ImageError("corrupt", str(error), str(error.failure.native)) from error

    return prepare


async def identify(driver: Driver, image: Image | str | None) -> str | None:
    """What it stands for now, as far as its backend can say."""
    if isinstance(image, str) and isinstance(driver, LendsImages):
        image = await driver.own_image(image)
    return image.digest if isinstance(image, Image) else image


@dataclass
class ImageSearch:
    tenant: str
    request: SandboxRequest
    supplies: Supplies
    origin: Origin
    passed_over: dict[str, Verdict] = field(default_factory=dict)  # by the backend's name
    pull: Pull | None = None  # while it waits for one


class Sourcer:
    def __init__(self, drivers: Drivers, images: ImageCache, fleet: Callable[[Origin], Fleet]) -> None:
        self._drivers, self._images, self._fleet = drivers, images, fleet

    async def image(self, search: ImageSearch, placement: Placement, holds: ExitStack) -> Image | str | None:
        image = await self._find(search, placement, holds)
        if isinstance(image, Image) and image.over not in (None, placement.driver):
            raise ImageError("unsupported", f"its image lies on the template base of the driver {image.over}")
        return image

    async def _find(self, search: ImageSearch, placement: Placement, holds: ExitStack) -> Image | str | None:
        """One that was built in the backend comes first, then Sandyard's, the backend's copy, and the registry's."""
        if digest := search.supplies.image_digest:
            if image := await self._images.take_first(holds, tenant=search.tenant, digest=digest):
                return image
            raise ImageError("not_found", f"its image {digest} is no longer in the store")
        if not (given := placement.image):
            return None
        name, arch, driver = (
            Reference.parse(given),
            placement.arch,
            self._drivers.get(placement.driver, placement.options),
        )
        if isinstance(driver, RunsImages) and await driver.holds_image(given, built_there=True):
            return given
        while not (image := await self._images.take(search.tenant, name, arch, holds)):
            if isinstance(driver, RunsImages) and await driver.holds_image(given):
                return given
            if holders := await self.holders(search, placement, built_there=True):  # a registry's would be another
                message = f"image {given} was built in backend {holders[0]}; to run it elsewhere, import it"
                raise ImageError("not_found", message)
            with self._images.pulling(
                search.tenant, name, arch, preparer(driver), search.origin.environment
            ) as search.pull:
                await asyncio.shield(search.pull.task)
            search.pull = None
        return image

    async def holders(self, search: ImageSearch, placement: Placement, *, built_there: bool) -> list[str]:
        """The other backends that have its image."""
        found, request = [], search.request
        for backend in self._fleet(search.origin).backends if not request.backend else []:
            driver = self._drivers.of(backend)
            untried = backend.name != placement.backend and backend.name not in search.passed_over
            if untried and request.image and isinstance(driver, RunsImages):
                with suppress(BackendError, TimeoutError):
                    if await asyncio.wait_for(driver.holds_image(request.image, built_there=built_there), 3):
                        found.append(backend.name)
        return found
