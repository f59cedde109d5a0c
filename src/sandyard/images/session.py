"""Sends a pull's requests: follows redirects, and answers each host's challenge with that host's own login."""

import base64
import json
import logging
import re
import ssl
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

import httpx2

from sandyard.images.credentials import Login
from sandyard.images.refusals import LoginAttempt, read_body, refusal, tls_refusal
from sandyard.model.image import DOCKER_HUB, ImageError, registry_of
from sandyard.outbound import is_loopback, proxy_for, socks_errors
from sandyard.version import __version__

_log = logging.getLogger(__name__)

_TIMEOUT = httpx2.Timeout(60, connect=10)
_MAX_REDIRECTS = 20


@dataclass(frozen=True)
class Access:
    """One tenant's credentials and connection settings for one registry or mirror.

    `login` takes a registry and a repository, and is called only when that registry asks for a login. `tls` takes the
    host to connect to. With no `transport`, any address may be connected to. `insecure` hosts may speak plain HTTP.
    """

    tenant: str
    login: Callable[[str, str], Awaitable[Login | None]]
    tls: Callable[[str], ssl.SSLContext]
    transport: Callable[[ssl.SSLContext], httpx2.AsyncBaseTransport] | None
    insecure: Collection[str]


def _basic(login: Login) -> str:
    return f"Basic {base64.b64encode(f'{login.user}:{login.secret}'.encode(errors='replace')).decode()}"


def _origin(url: httpx2.URL) -> tuple[str, bytes]:
    return url.scheme, url.netloc


class Session:
    """An HTTP session for one repository. It tries plain HTTP only on loopback, and for an `insecure` host."""

    def __init__(self, registry: str, repository: str, access: Access, *, plain: bool = False) -> None:
        self._registry, self._repository, self._access = registry, repository, access
        self._host = "registry-1.docker.io" if registry == DOCKER_HUB else registry
        self._scheme = "http" if plain else "https"
        self._clients: dict[tuple[str, bytes], httpx2.AsyncClient] = {}  # by origin, for its certificates and proxy
        self._authorizations: dict[tuple[str, bytes], str] = {}  # by origin
        self._attempts: dict[str, LoginAttempt] = {}  # by the registry that asked for a login

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    def _url(self, path: str) -> httpx2.URL:
        return httpx2.URL(f"{self._scheme}://{self._host}/v2/{self._repository}/{path}")

    def _registry_at(self, url: httpx2.URL) -> str:
        """Return the name under which a login for this URL would be stored."""
        if _origin(url) == _origin(self._url("")):
            return self._registry
        with suppress(ValueError):
            return registry_of(url.netloc.decode())
        return url.netloc.decode()

    def _may_be_plain(self, url: httpx2.URL) -> bool:
        return is_loopback(url.host) or self._registry_at(url) in self._access.insecure

    def _may_send_plain(self, realm: httpx2.URL, login: Login | None) -> bool:
        """Return whether a token service may be plain HTTP, as one on a plain registry's own host may."""
        return not login or self._may_be_plain(realm) or realm.host == self._url("").host

    def _new_client(self, url: httpx2.URL, host: str) -> httpx2.AsyncClient:
        # Plain HTTP needs no authorities, so a wrong SSL_CERT_FILE does not stop it.
        tls = self._access.tls(host) if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        guarded = self._access.transport
        transport = guarded(tls) if guarded else httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy_for(str(url)))
        headers = {"User-Agent": f"sandyard/{__version__}", "Accept-Encoding": "identity"}
        return httpx2.AsyncClient(transport=transport, timeout=_TIMEOUT, headers=headers)

    async def _send(
        self, url: httpx2.URL, headers: Mapping[str, str], form: Mapping[str, str] | None = None
    ) -> httpx2.Response:
        host = self._registry_at(url)
        if not (client := self._clients.get(_origin(url))):
            client = self._clients[_origin(url)] = self._new_client(url, host)
        request = client.build_request("POST" if form else "GET", url, headers=headers, data=form)
        try:
            with socks_errors():
                return await client.send(request, stream=True)
        except (httpx2.TransportError, ssl.SSLError) as error:
            if found := tls_refusal(error, host, self._access.tenant, may_be_plain=self._may_be_plain(url)):
                raise found from None
            raise

    async def _token(self, challenger: httpx2.URL, challenge: Mapping[str, str], login: Login | None) -> str | None:
        realm = httpx2.URL(challenge.get("realm", ""))
        if realm.scheme != "https" and not (realm.scheme == challenger.scheme and self._may_send_plain(realm, login)):
            raise ImageError("denied", f"the registry asks for a login at {str(realm)[:100]!r}, which is not HTTPS")
        query = {"service": challenge.get("service", ""), "scope": challenge["scope"]}
        if login and login.user is None:
            form = query | {"grant_type": "refresh_token", "refresh_token": login.secret, "client_id": "sandyard"}
            url = realm
        else:
            form, url = None, realm.copy_merge_params(query)
        for _ in range(_MAX_REDIRECTS):
            is_realm = _origin(url) == _origin(realm)  # only the service that the registry named gets the login
            headers = {"Authorization": _basic(login)} if login and login.user and is_realm else {}
            response = await self._send(url, headers, form if is_realm else None)
            if not response.next_request:
                break
            await response.aclose()
            url, form = response.next_request.url, form if response.next_request.method == "POST" else None
        if not response.is_success:
            raise await refusal(response, self._registry, self._attempts[self._registry_at(challenger)])
        answer = await read_body(response)
        with suppress(ValueError, AttributeError):
            token = (fields := json.loads(answer)).get("token") or fields.get("access_token")
            return f"Bearer {token}" if token.isascii() and token.isprintable() else None
        return None

    async def _login(self, url: httpx2.URL, repository: str) -> Login | None:
        """Look up the login. One that cannot be read must not prevent the pull of a public image."""
        registry, login, problem = self._registry_at(url), None, None
        try:
            if url.scheme == "https" or self._may_be_plain(url):
                login = await self._access.login(registry, repository)
            else:
                problem = f"{registry} asks for a login over plain HTTP, and is not in [images] insecure_registries"
        except ImageError as error:
            problem = error.message
            _log.warning("a pull from %s goes on with no login: %s", registry, problem)
        self._attempts[registry] = LoginAttempt(registry, self._access.tenant, found=bool(login), problem=problem)
        return login

    async def _authorization(self, url: httpx2.URL, header: str, *, redirected: bool) -> str | None:
        """Return the Authorization header that answers a challenge. A redirect can lead to another repository."""
        in_path = re.match(r"/v2/(.+)/(?:manifests|blobs)/", url.path)
        repository = in_path[1] if redirected and in_path else self._repository
        login = await self._login(url, repository)
        if not header.lower().startswith("bearer"):
            return _basic(login) if login else None
        fields = re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', header)
        challenge = {name.lower(): quoted or bare for name, quoted, bare in fields}
        if not (redirected and re.fullmatch(r"repository:\S+:pull", challenge.get("scope", ""))):
            challenge["scope"] = f"repository:{repository}:pull"
        return await self._token(url, challenge, login)

    async def _send_authorized(
        self, url: httpx2.URL, headers: Mapping[str, str], *, redirected: bool
    ) -> httpx2.Response:
        """Send a request, and log in if it is challenged. A token can expire at any time."""
        known = self._authorizations.get(_origin(url))
        response = await self._send(url, {**headers, "Authorization": known} if known else headers)
        challenge = response.headers.get("www-authenticate", "")
        if response.status_code != 401 or (redirected and not challenge):
            return response
        try:
            authorization = await self._authorization(url, challenge, redirected=redirected)
        except BaseException:
            await response.aclose()
            raise
        if not authorization:
            return response
        await response.aclose()
        self._authorizations[_origin(url)] = authorization
        return await self._send(url, {**headers, "Authorization": authorization})

    async def _first_response(self, path: str, headers: Mapping[str, str]) -> httpx2.Response:
        url = self._url(path)
        try:
            return await self._send_authorized(url, headers, redirected=False)
        except httpx2.ConnectError:
            if url.scheme == "http" or self._attempts or not self._may_be_plain(url):
                raise
        self._scheme = "http"
        return await self._first_response(path, headers)

    async def get(self, path: str, headers: Mapping[str, str]) -> httpx2.Response:
        """Return the successful response for a path below the repository, with its body still to be read.

        Raises `ImageError`, `TransientError` or an error of the connection.
        """
        response = await self._first_response(path, headers)
        attempt = self._attempts.get(self._registry) or LoginAttempt(self._registry, self._access.tenant)
        for _ in range(_MAX_REDIRECTS):
            if not response.next_request:
                break
            await response.aclose()  # its body is not read, since it could be of any length
            url = response.next_request.url
            response = await self._send_authorized(url, headers, redirected=True)
            attempt = self._attempts.get(self._registry_at(url), attempt)
        if not response.is_success:
            raise await refusal(response, self._registry, attempt)
        return response
