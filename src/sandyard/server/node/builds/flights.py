"""Lets builds that need the same step at the same time run it once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field

from sandyard.model.errors import ErrorInfo, SandyardError, error_from
from sandyard.model.image import Image


@dataclass
class _Flight:
    conditions: object
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    image: Image | None = None
    failure: ErrorInfo | None = None


class Flights:
    """The steps that are under way. Each belongs to one build, and runs with its caller's rights and its context."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight] = {}

    async def share(
        self,
        key: Hashable,
        conditions: object,
        make: Callable[[], Awaitable[Image]],
        take: Callable[[Image], Awaitable[Image | None]],
        on_wait: Callable[[], None],
    ) -> Image:
        """Make an image, or wait for the build that is making it and `take` the result.

        If that build's command fails, so does this one, unless its `conditions`, such as its limits, are others. If
        that build ends for any other reason, as when its caller leaves, one of those that waited takes its place.
        """
        while other := self._flights.get(key):
            on_wait()
            await other.ended.wait()
            if other.failure and other.conditions == conditions:
                raise error_from(other.failure.model_copy(deep=True))  # each build adds its own line to it
            if other.image and (image := await take(other.image)):
                return image
        own = self._flights[key] = _Flight(conditions)
        try:
            own.image = await make()
        except SandyardError as error:
            if error.subtype in ("step_failed", "sandbox_expired"):
                own.failure = error.info().model_copy(deep=True)
            raise
        finally:
            del self._flights[key]
            own.ended.set()
        return own.image
