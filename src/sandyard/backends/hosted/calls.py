"""Calls to a provider: which may be made again, and what a failed one means."""

import asyncio
import ipaddress
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator

from sandyard.backends.contract import BackendError
from sandyard.backends.credentials import key_in
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import FailureCategory

_T = TypeVar("_T")
_PAUSES = (0.1, 0.5, 2.0)  # before each further try
_PATIENCE = 60  # for a provider that says to come back


def _check_url(url: str) -> str:
    parts, local = urlsplit(url), False
    with suppress(ValueError):
        local = parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("it cannot hold a login or a query; the key comes from the variable named in api_key_env")
    if not parts.hostname or parts.port == 0 or parts.scheme not in ("https", "http" if local else "https"):
        raise ValueError("give an https:// address, since the key is sent there; http:// will do only for loopback")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_check_url)]


class CallError(Exception):
    """`status` is None if no answer came. A call is `in_doubt` if it, or an earlier try, may have had an effect."""

    def __init__(
        self, message: str, status: int | None = None, code: str = "", *, in_doubt: bool, wait: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.in_doubt = in_doubt
        self.wait = wait  # after how many seconds the provider says to come back

    def for_plane(self) -> Exception:
        if self.in_doubt:
            return PlaneLostError(str(self))
        subtype, retryable = ("rate_limited", True) if self.status == 429 else ("provider_refused", bool(self.wait))
        details = {"status": self.status, "code": self.code}
        return SandyardError(
            ErrorCode.UNAVAILABLE, subtype, str(self), retryable=retryable, details={"native": {**details}}
        )


def key_for_call(variable: str) -> str:
    try:
        return key_in(variable)
    except BackendError as error:
        raise CallError(str(error), in_doubt=False) from None


def retry_after(header: str | None) -> float | None:
    return float(header) if header and header.isascii() and header.isdigit() else None


def scrubbed(text: object, key: str) -> str:
    """A provider's words, which may repeat what it was sent."""
    return str(text).replace(key, "[the key]")[:500]


async def persist(attempt: Callable[[], Awaitable[_T]], *, repeatable: bool) -> _T:
    """Tries again after a refusal that says to. After anything that leaves doubt, does so only if `repeatable`."""
    pauses, until, in_doubt = iter(_PAUSES), time.monotonic() + _PATIENCE, False
    while True:
        try:
            return await attempt()
        except CallError as error:
            pause = None
            if error.status == 429 or (error.in_doubt and repeatable):
                pause = (usual := next(pauses, None)) and max(usual, error.wait or 0)
            elif not error.in_doubt:
                pause = error.wait
            in_doubt = error.in_doubt = in_doubt or error.in_doubt
            if not pause or time.monotonic() + pause > until:
                raise
        await asyncio.sleep(pause)


@contextmanager
def as_backend_error(*, made: bool = True) -> Iterator[None]:
    """`made` says whether something was there before the calls in this block."""
    try:
        yield
    except CallError as error:
        full = error.status in (402, 429) and not made and not error.in_doubt
        raise BackendError(
            FailureCategory.CAPACITY_UNAVAILABLE if full else FailureCategory.INFRASTRUCTURE_ERROR,
            str(error),
            {"status": error.status, "code": error.code},
            effect="applied" if made else "unknown" if error.in_doubt else "none",
        ) from None
