"""Decides which calls to a provider may be retried, and what a failed one means."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, JsonValue

from sandyard.backends.contract import BackendError
from sandyard.backends.credentials import key_in
from sandyard.model.errors import Effect, ErrorCode, SandyardError, Subtype
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import FailureCategory
from sandyard.outbound import authorities, is_loopback, proxy_for, without_login
from sandyard.retrying import Backoff

_T = TypeVar("_T")
_BACKOFF = Backoff(first=0.3, longest=2, within=60)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 3
_MAX_RETRIES = 3  # but a refusal that names a time to come back is retried for as long as `_BACKOFF` allows


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    local = is_loopback(parts.hostname or "")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("it cannot hold a login or a query; the key comes from the variable named in api_key_env")
    if not parts.hostname or parts.port == 0 or parts.scheme not in ("https", "http" if local else "https"):
        raise ValueError("give an https:// address, since the key is sent there; http:// will do only for loopback")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_check_url)]


class CallError(Exception):
    """A call failed. `status` is None if no answer came. It is `in_doubt` if any try may have had an effect."""

    def __init__(
        self, message: str, status: int | None = None, code: str = "", *, in_doubt: bool, wait: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.native: JsonValue = {"status": status, "code": code}
        self.in_doubt = in_doubt
        self.wait = wait  # after how many seconds the provider says to come back

    def for_plane(self) -> Exception:
        if self.in_doubt:
            return PlaneLostError(str(self))
        subtype: Subtype = "rate_limited" if self.status == 429 else "provider_refused"
        retryable = self.status == 429 or bool(self.wait)
        details = {"native": self.native}
        return SandyardError(ErrorCode.UNAVAILABLE, subtype, str(self), retryable=retryable, details=details)


def proxy_for_call(url: str) -> str | None:
    try:
        if url.startswith("https"):
            authorities()  # the providers' SDKs would fail on a wrong SSL_CERT_FILE without naming it
        return proxy_for(url)
    except SandyardError as error:
        raise CallError(error.message, in_doubt=False) from None


def retry_after(header: str | None) -> float | None:
    return float(header) if header and header.isascii() and header.isdigit() else None


def scrubbed(text: object, key: str) -> str:
    """Remove the key from a provider's message, which may repeat what it was sent."""
    return str(text).replace(key, "[the key]")[:500]


@dataclass
class ProviderClient:
    name: str  # of the other end, for messages
    url: str
    variable: str  # holds the key

    @property
    def key(self) -> str:
        try:
            return key_in(self.variable)
        except BackendError as error:
            raise CallError(str(error), in_doubt=False) from None

    @property
    def proxy(self) -> str | None:
        return proxy_for_call(self.url)

    def _no_answer(self, error: Exception, proxy: str | None, *, unsent: bool) -> CallError:
        route = f" through the proxy {without_login(proxy)}" if proxy else ""
        why = scrubbed(error, self.key) or type(error).__name__
        return CallError(f"{self.name} did not answer{route}: {why}", in_doubt=not unsent)


async def with_retries(call: Callable[[], Awaitable[_T]], *, repeatable: bool) -> _T:
    """Retry a call that was refused for now. Retry one that may have had an effect only if it is `repeatable`."""
    retries = 0
    in_doubt = False

    def may_retry(error: CallError) -> bool:
        nonlocal retries, in_doubt
        if error.status == 429 or (error.in_doubt and repeatable):
            retries += 1
            allowed = retries <= _MAX_RETRIES
        else:
            allowed = bool(error.wait) and not error.in_doubt
        in_doubt |= error.in_doubt
        error.in_doubt = in_doubt
        return allowed

    async def attempt() -> _T:  # tenacity awaits only a coroutine function, which `call` need not be
        return await call()

    return await _BACKOFF.retrying(CallError, only_if=may_retry, at_least=lambda error: error.wait)(attempt)


async def polls(seconds: float = math.inf) -> AsyncIterator[None]:
    """Yield at once, and then after pauses that grow, until the time is over."""
    until, pause = time.monotonic() + seconds, _FIRST_PAUSE
    yield
    while (left := until - time.monotonic()) > 0:
        await asyncio.sleep(min(pause, left))
        pause = min(pause * 2, _LONGEST_PAUSE)
        yield


@contextmanager
def only_reading() -> Iterator[None]:
    """Mark the block's calls as changing nothing, so that their failure leaves no doubt."""
    try:
        yield
    except CallError as error:
        error.in_doubt = False
        raise


@contextmanager
def as_backend_error(*, made: bool = True) -> Iterator[None]:
    """Translate a failed call. `made` says whether the sandbox existed before this block."""
    try:
        yield
    except CallError as error:
        effect: Effect = "unknown" if error.in_doubt else "none"
        full = error.status in (402, 429) and not made and not error.in_doubt
        category = FailureCategory.CAPACITY_UNAVAILABLE if full else FailureCategory.INFRASTRUCTURE_ERROR
        raise BackendError(category, str(error), error.native, effect="applied" if made else effect) from None
