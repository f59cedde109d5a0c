"""Finds the image that a sandbox is to start from."""

import asyncio
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from sandyard.backends.contract import BackendError, Driver, ExportableImages, Images
from sandyard.backends.registry import Drivers, capabilities_of
from sandyard.concurrency import KeyedLock, in_thread
from sandyard.images import deriving
from sandyard.images.fetching import read_startup
from sandyard.model.access import DEFAULT_TENANT
from sandyard.model.capabilities import Verdict
from sandyard.model.image import Image, ImageError, Reference
from sandyard.model.request import SandboxRequest
from sandyard.model.startup import Startup
from sandyard.server.control.catalog.image_cache import ImageCache, Pull
from sandyard.server.control.catalog.image_origins import Origins
from sandyard.server.control.catalog.registries import Requester
from sandyard.server.control.config import ConfigFile, Fleet
from sandyard.server.control.emulation import NATIVE_BUILD_FAILED, OTHER_ARCH, can_emulate, native_or_emulated
from sandyard.server.control.startup import StartupClock
from sandyard.server.store.records import Origin, Placement, ResolvedSources

_STARTUP_TTL = 60  # seconds; registries limit how often a manifest may be fetched


async def identify(driver: Driver, image: Image | str | None) -> str | None:
    """Return the digest that an image has now, or its name if the backend cannot say."""
    if isinstance(image, str) and isinstance(driver.images, ExportableImages):
        image = await driver.images.own_image(image)
    return image.digest if isinstance(image, Image) else image


async def _arch_of_copy(holder: Images, name: str, native: str) -> str | None:
    """Return the architecture of the backend's own copy of an image, or None if it has none."""
    if isinstance(holder, ExportableImages):
        own = await holder.own_image(name)
        return (own.arch or native) if own else None
    return native if await holder.holds_image(name) else None


def requester_of(tenant: str, name: Reference, fleet: Fleet) -> Requester:
    """Return who asks for an image. A backend's `base_image` is the operator's choice, so every tenant shares it."""
    stated = (backend.options.get("base_image") for backend in fleet.backends)
    bases = (Reference.parse(str(base)) for base in stated if base)
    return Requester(tenant, fleet.tenants[tenant].shares_image(name) or name in bases, fleet.origin.environment)


@dataclass
class ImageSearch:
    tenant: str
    request: SandboxRequest
    resolved: ResolvedSources
    origin: Origin
    passed_over: dict[str, Verdict] = field(default_factory=dict)  # by the backend's name
    clock: StartupClock = field(init=False)  # set once the start's time runs
    pull: Pull | None = None  # while it waits for one
    startup: Startup | None = None  # of an image that the backend pulls by itself, if the request needs that


class ImageFinder:
    def __init__(self, drivers: Drivers, images: ImageCache, config: ConfigFile) -> None:
        self._drivers, self._images, self._config = drivers, images, config
        self._origins = Origins(images.registries)
        self._no_native_build: set[tuple[str | None, str]] = set()  # by digest and architecture
        self._startups: dict[tuple[Requester, Reference, str], tuple[str, Startup]] = {}  # each with its image's digest
        self._reading = KeyedLock()

    async def image(self, search: ImageSearch, placement: Placement, holds: ExitStack) -> Image | str | None:
        image = await self._find(search, placement, holds)
        if isinstance(image, Image) and image.over not in (None, placement.driver):
            raise ImageError("unsupported", f"its image lies on the template base of the driver {image.over}")
        search.clock.allow_for(image)
        if isinstance(image, str) and search.request.needs_image_config:
            return await self._with_startup(search, placement, image)
        if isinstance(image, Image) and not (image.at_provider or search.resolved.serves == "build"):
            startup = await in_thread(partial(deriving.startup_of, image, self._images.blobs))
            return image.model_copy(update={"startup": startup}).with_default_workdir(search.request.default_workdir)
        return image

    async def _with_startup(self, search: ImageSearch, placement: Placement, given: str) -> str:
        """Read the config for a backend that cannot, and return a name that leads to the very image that has it."""
        if (await capabilities_of(self._drivers.get(placement.driver, placement.options))).entrypoints:
            return given
        name = Reference.parse(given)
        who = self._requester(search, name)
        key = who, name, placement.arch
        async with self._reading(str(key)):  # a hundred trials of one image ask once
            if key not in self._startups:
                try:
                    async with self._images.registries.open(who, name) as source:
                        self._startups[key] = await read_startup(source, name.digest, key[2], self._images.blobs)
                except ImageError as error:
                    error.message = f"the ENTRYPOINT of {given} could not be read from its registry: {error.message}"
                    raise
                asyncio.get_running_loop().call_later(_STARTUP_TTL, self._startups.pop, key)
            digest, search.startup = self._startups[key]
        return f"{name.name}@{digest}"

    def _requester(self, search: ImageSearch, name: Reference) -> Requester:
        if search.tenant == DEFAULT_TENANT or not search.request.image:  # then it is the backend's `base`
            return Requester(search.tenant, as_server=True, environment=search.origin.environment)
        return requester_of(search.tenant, name, self._config.fleet_of(search.origin))

    async def _find(self, search: ImageSearch, placement: Placement, holds: ExitStack) -> Image | str | None:
        """Prefer an image that was built in the backend, then Sandyard's, the backend's copy, and the registry's.

        A backend's images are the owner's. One that pulls by itself does so with the owner's logins, so another tenant
        must first show that it could pull the image too.
        """
        if digest := search.resolved.image_digest:
            if image := await self._images.take_first(holds, tenant=search.tenant, digest=digest):
                return image
            raise ImageError("not_found", f"its image {digest} is no longer in the store")
        if not (given := placement.image):
            return None
        name = Reference.parse(given)
        driver = self._drivers.get(placement.driver, placement.options)
        who = self._requester(search, name)
        if not who.as_server and not (await capabilities_of(driver)).stored_images:
            await self._images.registries.check_access(who, name)
            return await self._images.take(search.tenant, name, placement.arch, holds) or given
        holder = driver.images if who.as_server else None
        if holder and await self._origins.was_built_in(holder, who, given):
            return given
        may_emulate = driver.emulation is not None and not search.request.arch

        async def get(arch: str) -> Image | str:
            while not (image := await self._images.take(search.tenant, name, arch, holds)):
                copy = await _arch_of_copy(holder, given, placement.arch) if holder else None
                if copy == arch:
                    return given
                if holders := await self.holders(search, placement, built_there=True):  # a registry's would be another
                    message = f"image {given} was built in backend {holders[0]}; to run it elsewhere, import it"
                    raise ImageError("not_found", message)
                other = OTHER_ARCH.get(arch) if may_emulate and arch == placement.arch else None
                foreign = await self._images.take(search.tenant, name, other, holds) if other else None
                at_hand = foreign or (given if other and copy == other else None)
                if not (at_hand and await can_emulate(driver, other)):
                    await self._pull(search, who, name, arch, driver)
                elif not await self._pull_native(search, who, name, arch, driver, await identify(driver, at_hand)):
                    return at_hand
            return image

        return await native_or_emulated(driver if may_emulate else None, placement.arch, get)

    async def _pull(self, search: ImageSearch, who: Requester, name: Reference, arch: str, driver: Driver) -> None:
        with self._images.pulling(who, name, arch, driver) as search.pull, search.clock.pulling():
            await asyncio.shield(search.pull.task)
        search.pull = None

    async def _pull_native(
        self, search: ImageSearch, who: Requester, name: Reference, arch: str, driver: Driver, foreign: str | None
    ) -> bool:
        """Try for a native build of an image that is at hand for another architecture, with the digest `foreign`."""
        if (foreign, arch) in self._no_native_build:
            return False
        try:
            await self._pull(search, who, name, arch, driver)
        except ImageError as error:
            search.pull = None
            if error.cause in NATIVE_BUILD_FAILED:
                raise
            if error.cause == "wrong_architecture":
                self._no_native_build.add((foreign, arch))
            return False
        return True

    async def holders(self, search: ImageSearch, placement: Placement, *, built_there: bool) -> list[str]:
        """Return the other backends that have the image, and may give it to this tenant."""
        found, request = list[str](), search.request
        if not request.image or not (who := self._requester(search, Reference.parse(request.image))).as_server:
            return found
        for backend in self._config.fleet_of(search.origin).backends if not request.backend else []:
            driver = self._drivers.of(backend)
            untried = backend.name != placement.backend and backend.name not in search.passed_over
            if untried and driver.images:
                with suppress(BackendError, TimeoutError):
                    if await asyncio.wait_for(driver.images.holds_image(request.image), 3) and (
                        not built_there or await self._origins.was_built_in(driver.images, who, request.image)
                    ):
                        found.append(backend.name)
        return found
