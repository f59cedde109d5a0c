"""Fetches from a registry or a mirror, by the OCI distribution API.

It does not use oras, which blocks, sleeps for two minutes in its retries, and does not renew a token.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode

import httpx2

from sandyard.images.manifests import MEDIA_TYPES, Descriptor
from sandyard.images.refusals import TransientError, read_body, unreachable
from sandyard.images.session import Access, Session
from sandyard.images.settings import Mirror
from sandyard.model.image import ImageError, Reference
from sandyard.retrying import Backoff

_T = TypeVar("_T")

_BACKOFF = Backoff(first=0.4, longest=5)
_RETRYABLE = httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError, TransientError


class Registry:
    """A `Source` for one image's repository, at its own registry or at `mirror`."""

    def __init__(self, reference: Reference, access: Access, mirror: Mirror | None = None) -> None:
        self._reference = reference
        self.is_last_resort = not mirror
        self.host = mirror.host if mirror else reference.registry
        repository = f"{mirror.prefix}/{reference.repository}".lstrip("/") if mirror else reference.repository
        self._session = Session(self.host, repository, access, plain=bool(mirror and mirror.plain))
        # As containerd does, for a mirror that serves several registries.
        self._query = f"?{urlencode({'ns': reference.registry})}" if mirror else ""

    async def aclose(self) -> None:
        await self._session.aclose()

    def _retries(self, error: Exception) -> int:
        if not self.is_last_resort:  # then only a download that broke off is worth taking up again
            return int(isinstance(error, httpx2.ReadError | httpx2.RemoteProtocolError))
        # A host that cannot be found or refuses seldom recovers in seconds.
        return 2 if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) else 4

    async def _retry(self, call: Callable[[], Awaitable[_T]], reached: Callable[[], int] = int) -> _T:
        """Repeat `call`, and give up after at most five tries in a row that get no further."""
        furthest = reached()
        attempts = _BACKOFF.retrying(
            _RETRYABLE,
            only_if=lambda error: attempt.retry_state.attempt_number <= self._retries(error),
            at_least=lambda error: getattr(error, "retry_after", None),
        )
        try:
            async for attempt in attempts:
                with attempt:
                    result = await call()
                if reached() > furthest:
                    furthest = reached()
                    attempt.retry_state.attempt_number = 1
        except TransientError as error:
            raise error.final from None
        except _RETRYABLE as error:
            raise unreachable(self.host, str(error) or type(error).__name__) from None
        return result

    async def manifest(self, digest: str | None) -> bytes:
        path = f"manifests/{digest or self._reference.digest or self._reference.tag}{self._query}"

        async def attempt() -> bytes:
            return await read_body(await self._session.get(path, {"Accept": ", ".join(MEDIA_TYPES)}))

        return await self._retry(attempt)

    async def fetch(self, blob: Descriptor, path: Path, on_size: Callable[[int], None]) -> None:
        with path.open("ab", buffering=0) as file:

            async def attempt() -> None:
                start = file.tell()
                if start >= blob.size:
                    return
                headers = {"Range": f"bytes={start}-"} if start else {}
                response = await self._session.get(f"blobs/{blob.digest}{self._query}", headers)
                async with aclosing(response):
                    if response.status_code != 206:
                        file.truncate(file.seek(0))
                    async for piece in response.aiter_raw():
                        if file.tell() + len(piece) > blob.size:
                            raise ImageError("corrupt", f"blob {blob.digest} is larger than its manifest says")
                        while piece:
                            piece = piece[await asyncio.to_thread(file.write, piece) :]  # noqa: PLW2901
                        on_size(file.tell())

            await self._retry(attempt, file.tell)
