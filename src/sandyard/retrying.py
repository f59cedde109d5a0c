"""The one policy for trying again: pauses that double up to a limit, with jitter."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception

_JITTER = 0.25  # each pause is up to this much longer, so that callers who failed together do not return together


@dataclass(frozen=True)
class Backoff:
    """The seconds between tries, and the limits on their number and on the time that they take in all."""

    first: float
    longest: float
    tries: int | None = None
    within: float | None = None

    def pause(self, failures: int) -> float:
        """Return how long to wait after this many failures in a row."""
        return min(self.first * 2.0 ** min(failures - 1, 30), self.longest) * random.uniform(1, 1 + _JITTER)

    def retrying(
        self,
        on: type[BaseException] | tuple[type[BaseException], ...],
        *,
        only_if: Callable[..., bool] = lambda error: True,
        at_least: Callable[..., float | None] = lambda error: None,
    ) -> AsyncRetrying:
        """Return what runs a call again after the errors `on`, and raises the last error at a limit.

        `only_if` and `at_least` get the error. The second returns the pause that the other side asked for, if any.
        Use it as `await backoff.retrying(OSError)(call, *arguments)`, or as
        `async for attempt in backoff.retrying(OSError):` around `with attempt:`.
        """

        def wait(state: RetryCallState) -> float:
            assert state.outcome
            return max(self.pause(state.attempt_number), at_least(state.outcome.exception()) or 0)

        def stop(state: RetryCallState) -> bool:
            if self.tries is not None and state.attempt_number >= self.tries:
                return True
            return self.within is not None and (state.seconds_since_start or 0) + state.upcoming_sleep > self.within

        retry = retry_if_exception(lambda error: isinstance(error, on) and only_if(error))
        return AsyncRetrying(retry=retry, wait=wait, stop=stop, reraise=True)
