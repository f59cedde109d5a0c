"""The time that a sandbox has to become ready."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from sandyard.model.image import Image
from sandyard.model.units import GIB

# A pull that has stalled fails by itself within minutes. This bounds one that goes on too slowly.
LONGEST_PULL = 2 * 3600.0
_SECONDS_PER_GIB = 60


def time_to_load(image: Image | str | None) -> float:
    """Return the time that a backend gets to unpack or receive an image of the store, which it may not have yet."""
    size = sum(layer.unpacked_size for layer in image.layers) if isinstance(image, Image) else 0
    return min(size // GIB * _SECONDS_PER_GIB, LONGEST_PULL)


class StartupClock:
    """Moves a start's timeout.

    A `startup_timeout` that the caller states bounds the whole start. The default cannot suit images of every size, so
    it is `elastic`: it leaves out the time for pulling the image and for loading it into the backend.
    """

    def __init__(self, timeout: asyncio.Timeout, *, elastic: bool) -> None:
        self._timeout, self._elastic = timeout, elastic

    def _extend(self, seconds: float) -> None:
        if self._elastic and not self._timeout.expired() and (deadline := self._timeout.when()) is not None:
            self._timeout.reschedule(deadline + seconds)

    @contextmanager
    def pulling(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        began = now()
        self._extend(LONGEST_PULL)
        try:
            yield
        finally:
            self._extend(min(now() - began - LONGEST_PULL, 0))

    def allow_for(self, image: Image | str | None) -> None:
        self._extend(time_to_load(image))

    def end_within(self, seconds: float) -> None:
        """Bring the timeout forward for good."""
        self._elastic = False
        if not self._timeout.expired():
            soon = asyncio.get_running_loop().time() + seconds
            self._timeout.reschedule(min(soon, self._timeout.when() or soon))
