"""Fetches from a registry, by the OCI distribution API."""

import asyncio
import base64
import ipaddress
import json
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import TypeVar

import httpx2

from sandyard.images.credentials import login_for
from sandyard.images.manifests import MAX_DOCUMENT, MEDIA_TYPES, Descriptor
from sandyard.model.image import DOCKER_HUB, ImageError, Reference
from sandyard.version import __version__

_T = TypeVar("_T")

_DELAYS = (0.2, 0.6, 2.0, 5.0)
_LONGEST_DELAY = 30
_TIMEOUT = httpx2.Timeout(60, connect=10)


class _TransientError(Exception):
    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _caused_by(error: BaseException | None, kind: type[BaseException]) -> bool:
    return error is not None and (isinstance(error, kind) or _caused_by(error.__cause__ or error.__context__, kind))


async def _body(response: httpx2.Response) -> bytes:
    data = b""
    async with aclosing(response):
        async for piece in response.aiter_bytes():
            if len(data := data + piece) > MAX_DOCUMENT:
                raise ImageError("corrupt", "the registry sent a document of more than 8 MiB")
    return data


class Registry:
    """One repository. Plain HTTP is tried only on loopback, and for a registry that is listed as `insecure`."""

    def __init__(self, reference: Reference, environment: Mapping[str, str], *, insecure: bool) -> None:
        self._reference = reference
        self._environment = environment
        self._host = "registry-1.docker.io" if reference.registry == DOCKER_HUB else reference.registry
        loopback = _is_loopback(httpx2.URL(f"https://{self._host}").host)
        self._may_be_plain = insecure or loopback
        self._scheme = "https"
        self._authorization: dict[str, str] = {}
        self._has_login = False
        self._http = httpx2.AsyncClient(
            transport=httpx2.AsyncHTTPTransport() if loopback else None,  # a proxy's loopback is not ours
            follow_redirects=True,
            timeout=_TIMEOUT,
            headers={"User-Agent": f"sandyard/{__version__}", "Accept-Encoding": "identity"},
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _token(self, challenge: dict[str, str]) -> str | None:
        login = await login_for(self._reference.registry, self._environment)
        self._has_login = login is not None
        realm = challenge.get("realm", "")
        if not realm.startswith(("https://", f"{self._scheme}://")):
            raise ImageError("denied", f"the registry asks for a login at {realm[:100]!r}, which is not HTTPS")
        query = {"service": challenge.get("service", ""), "scope": f"repository:{self._reference.repository}:pull"}
        if login and login.user is None:
            grant = {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "sandyard"}
            request = self._http.build_request("POST", realm, data=query | grant)
        else:
            request = self._http.build_request("GET", httpx2.URL(realm).copy_merge_params(query))
        basic = (login.user, login.secret) if login and login.user else None
        answer = await _body(await self._checked(await self._http.send(request, auth=basic, stream=True)))
        with suppress(ValueError, AttributeError):
            token = (fields := json.loads(answer)).get("token") or fields.get("access_token")
            return f"Bearer {token}" if token.isascii() and token.isprintable() else None
        return None

    async def _answer(self, header: str) -> str | None:
        """The Authorization header for a challenge."""
        if header.lower().startswith("bearer"):
            fields = re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', header)
            return await self._token({name.lower(): quoted or bare for name, quoted, bare in fields})
        login = await login_for(self._reference.registry, self._environment)
        self._has_login = login is not None
        return f"Basic {base64.b64encode(f'{login.user}:{login.secret}'.encode()).decode()}" if login else None

    async def _checked(self, response: httpx2.Response) -> httpx2.Response:
        if response.is_success:
            return response
        status, registry = response.status_code, self._reference.registry
        native = f"HTTP {status}: {(await _body(response))[:1000].decode(errors='replace').strip()}"
        if status in (408, 429) or status >= 500:
            wait = response.headers.get("retry-after", "")
            raise _TransientError(native, int(wait) if re.fullmatch("[0-9]{1,6}", wait) else 0)
        if status in (401, 403):
            why = "the stored login was refused" if self._has_login else "no login is stored for it"
            message = f"it is not on {registry}, or is private and {why}; check the name, or `docker login {registry}`"
            raise ImageError("denied", message, native)
        if status == 404:
            raise ImageError("not_found", f"{registry} does not have it, or all of it; check the name and tag", native)
        raise ImageError("unsupported", f"{registry} answered with HTTP {status}; is it a registry?", native)

    async def _send(self, path: str, headers: dict[str, str]) -> httpx2.Response:
        url = f"{self._scheme}://{self._host}/v2/{self._reference.repository}/{path}"
        try:
            request = self._http.build_request("GET", url, headers=headers | self._authorization)
            return await self._http.send(request, stream=True)
        except httpx2.ConnectError as error:
            if _caused_by(error, ssl.SSLCertVerificationError):
                message = f"the certificate of {self._host} is not trusted; name its CA's file in SSL_CERT_FILE"
                raise ImageError("denied", message, str(error)) from None
            if self._scheme == "https" and self._may_be_plain and not self._authorization:
                self._scheme = "http"
                return await self._send(path, headers)
            if _caused_by(error, ssl.SSLError):
                message = f"{self._host} does not speak TLS; to use plain HTTP, list it in [images] insecure_registries"
                raise ImageError("denied", message, str(error)) from None
            raise

    async def _get(self, path: str, headers: dict[str, str]) -> httpx2.Response:
        """A token can run out at any time, so every request may have to log in."""
        response = await self._send(path, headers)
        ours = not response.history or response.url.netloc == response.history[0].url.netloc
        if response.status_code == 401 and ours:
            try:
                authorization = await self._answer(response.headers.get("www-authenticate", ""))
            except BaseException:
                await response.aclose()
                raise
            if authorization:
                await response.aclose()
                self._authorization = {"Authorization": authorization}
                response = await self._send(path, headers)
        return await self._checked(response)

    async def _persist(self, attempt: Callable[[], Awaitable[_T]], reached: Callable[[], int] = int) -> _T:
        """Gives up after five tries in a row that get no further."""
        failures, furthest = 0, reached()
        while True:
            try:
                return await attempt()
            except (httpx2.HTTPError, httpx2.InvalidURL, _TransientError) as error:
                if reached() > furthest:
                    failures, furthest = 0, reached()
                wait = getattr(error, "retry_after", 0)
                # A host that cannot be found or refuses seldom recovers in seconds.
                tries = 2 if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout) else len(_DELAYS)
                if failures >= tries or wait > _LONGEST_DELAY:
                    cause = str(error) or type(error).__name__
                    message = f"{self._reference.registry} cannot be reached ({cause[:120]}); try again later"
                    raise ImageError("unreachable", message, cause) from None
                await asyncio.sleep(max(_DELAYS[failures], wait))
                failures += 1

    async def manifest(self, digest: str | None) -> bytes:
        path = f"manifests/{digest or self._reference.digest or self._reference.tag}"

        async def attempt() -> bytes:
            return await _body(await self._get(path, {"Accept": ", ".join(MEDIA_TYPES)}))

        return await self._persist(attempt)

    async def fetch(self, blob: Descriptor, path: Path, on_size: Callable[[int], None]) -> None:
        with path.open("ab", buffering=0) as file:

            async def attempt() -> None:
                start = file.tell()
                if start >= blob.size:
                    return
                response = await self._get(f"blobs/{blob.digest}", {"Range": f"bytes={start}-"} if start else {})
                async with aclosing(response):
                    if response.status_code != 206:
                        file.truncate(file.seek(0))
                    pieces: AsyncIterator[bytes] = response.aiter_raw()
                    async for piece in pieces:
                        if file.tell() + len(piece) > blob.size:
                            raise ImageError("corrupt", f"blob {blob.digest} is larger than its manifest says")
                        while piece:
                            piece = piece[await asyncio.to_thread(file.write, piece) :]  # noqa: PLW2901
                        on_size(file.tell())

            await self._persist(attempt, file.tell)
