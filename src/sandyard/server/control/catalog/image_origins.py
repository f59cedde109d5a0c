"""Tells an image that was built in a backend from a copy that the backend has pulled."""

import math
import time

from sandyard.backends.contract import ExportableImages, Images
from sandyard.concurrency import KeyedLock
from sandyard.model.image import Reference
from sandyard.server.control.catalog.registries import Registries, Requester

_REGISTRY_TIMEOUT = 10
_MAX_ANSWERS = 1000
_NEGATIVE_TTL = 60  # seconds; a push, a login or a mended network changes any answer but "the registry has it"


class Origins:
    def __init__(self, registries: Registries) -> None:
        self._registries = registries
        self._asking = KeyedLock()
        self._answers: dict[tuple[str, str], tuple[float, bool]] = {}  # until when each holds, and whether it was built

    async def was_built_in(self, driver: Images, who: Requester, image: str) -> bool:
        """Return whether a backend built the image. If it cannot say, ask whether the registry has that digest."""
        if await driver.holds_image(image, built_there=True):
            return True
        if not (isinstance(driver, ExportableImages) and (digest := await driver.digest_of_unknown_origin(image))):
            return False
        name = Reference.parse(image)
        key = name.name, digest
        async with self._asking(key):
            if key not in self._answers or time.monotonic() >= self._answers[key][0]:
                # One that no registry vouches for counts as built, since `docker run` would use it too.
                is_pulled = await self._registries.has_digest(who, name, digest, timeout=_REGISTRY_TIMEOUT)
                self._answers[key] = (math.inf, False) if is_pulled else (time.monotonic() + _NEGATIVE_TTL, True)
            _, built = self._answers[key]
            if len(self._answers) > _MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
        return built
