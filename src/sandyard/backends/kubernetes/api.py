"""Calls, watches and streams to a cluster's API, and its failures in Sandyard's terms.

Objects stay JSON: the library's models would cost more to build than the calls take, and it cannot keep a stream
alive. Loading it takes a second, so that happens in a thread, and only once there is a cluster to talk to."""

import asyncio
import importlib
import json
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from sandyard.backends.attachment import STDERR, Attachment
from sandyard.backends.contract import BackendError
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.model.errors import Effect
from sandyard.model.sandbox import FailureCategory

Json = dict[str, Any]
_T = TypeVar("_T")

UNAUTHORIZED, FORBIDDEN, GONE, CONFLICT = 401, 403, 404, 409
_PATIENCE = 15
_WATCH_LASTS = 20  # so that one whose connection has died is noticed
_PAGE = 500
_STDIN, _STATUS = b"\0", 3
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


def _category(status: int | None, words: str) -> FailureCategory:
    """The API gives a quota, a policy and a missing right one code and one reason."""
    if status == 429 or (status == FORBIDDEN and "exceeded quota" in words):
        return FailureCategory.CAPACITY_UNAVAILABLE
    if status in (400, FORBIDDEN, 422) and any(word in words for word in ("PodSecurity", "denied", "usage per")):
        return FailureCategory.POLICY_DENIED
    return FailureCategory.INFRASTRUCTURE_ERROR


class ApiError(BackendError):
    """`status` is None where the cluster did not answer."""

    def __init__(self, doing: str, status: int | None, words: str, effect: Effect, reason: str = "") -> None:
        said = "the cluster said" if status else "the cluster did not answer"
        native = {"status": status, "reason": reason, "message": words[:4000]}
        super().__init__(_category(status, words), f"{doing}: {said}: {words[:400]}", {**native}, effect=effect)
        self.status = status
        self.reason = reason


@asynccontextmanager
async def _translated(doing: str, patience: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(patience):
            yield
    except aiohttp.ClientConnectorError as error:
        raise ApiError(doing, None, str(error), "none") from error
    except aiohttp.ClientResponseError as error:
        raise ApiError(doing, error.status, f"{error.status} {error.message}", "none") from error
    except TimeoutError as error:
        raise ApiError(doing, None, f"it took over {patience:g} seconds", "unknown") from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise ApiError(doing, None, str(error) or type(error).__name__, "unknown") from error


async def _checked(doing: str, answer: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if answer.status < 300:
        return answer
    words, reason = (await answer.read()).decode(errors="replace"), ""
    with suppress(ValueError, LookupError, TypeError):
        status = json.loads(words)
        words, reason = str(status["message"]), str(status["reason"])
    raise ApiError(doing, answer.status, words, "none" if answer.status < 500 else "unknown", reason)


@dataclass(frozen=True)
class _Login:
    configuration: Any
    session: aiohttp.ClientSession

    async def settings(self, headers: Mapping[str, str]) -> Json:
        token = await self.configuration.get_api_key_with_prefix("BearerToken")
        return {
            "headers": {**headers, **({"Authorization": token.strip()} if token else {})},
            "proxy": self.configuration.proxy,
            "server_hostname": self.configuration.tls_server_name,
        }


class Api:
    """A path with no leading slash is in the namespace."""

    def __init__(self, options: KubernetesOptions) -> None:
        self._options = options
        self._login: _Login | None = None
        self._logging_in = asyncio.Lock()
        self._sessions: dict[object, aiohttp.ClientSession] = {}  # streams outlive a change of certificate
        self.address = "its cluster"

    async def _log_in(self) -> _Login:
        library = await asyncio.to_thread(importlib.import_module, "kubernetes_asyncio")
        found, files = library.client.Configuration(), self._options.kubeconfig
        try:
            if not files:
                library.config.load_incluster_config(found)
            elif any(await asyncio.to_thread(list, map(os.path.isfile, files.split(os.pathsep)))):
                await library.config.load_kube_config(files, self._options.context, found, persist_config=False)
            else:
                raise ValueError("there is no such file")
            paths = filter(None, (found.ssl_ca_cert, found.cert_file))
            key = found.verify_ssl, *await asyncio.to_thread(list, map(Path.read_bytes, map(Path, paths)))
            if key not in self._sessions:  # every sandbox holds a connection, so the pool has no limit
                self._sessions[key] = library.client.rest.RESTClientObject(found, maxsize=0).pool_manager
        except Exception as error:  # the library has no one kind for a file that it cannot use
            message = f"{files or 'the service account of this pod'} cannot be used: {str(error)[:400]}"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none") from error
        self.address = found.host
        return _Login(found, self._sessions[key])

    def log_out(self) -> None:
        """The next call reads the credentials again."""
        self._login = None

    async def _as_user(self, doing: str, patience: float, work: Callable[[_Login], Awaitable[_T]]) -> _T:
        """Tokens and certificates are renewed, so a refused one is read again."""

        async def attempt() -> _T:
            if not (login := self._login):
                async with _translated(doing, 60), self._logging_in:
                    login = self._login = self._login or await self._log_in()
            async with _translated(doing, patience):
                return await work(login)

        try:
            return await attempt()
        except ApiError as error:
            if error.status != UNAUTHORIZED:
                raise
        self.log_out()
        return await attempt()

    def _url(self, login: _Login, path: str) -> str:
        whole = path if path.startswith("/") else f"/api/v1/namespaces/{self._options.namespace}/{path}"
        return f"{login.configuration.host}{whole}"

    async def call(
        self, doing: str, method: str, path: str, body: Json | None = None, *, accept: str = "", **query: str
    ) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Accept": accept or "application/json", "Content-Type": kind}

        async def work(login: _Login) -> Json:
            url, settings = self._url(login, path), await login.settings(headers)
            async with login.session.request(method, url, params=query, json=body, **settings) as answer:
                return dict(json.loads(await (await _checked(doing, answer)).read()))

        return await self._as_user(doing, _PATIENCE, work)

    async def get(self, doing: str, path: str, *, metadata_only: bool = False) -> Json | None:
        try:
            return await self.call(doing, "GET", path, accept=_METADATA.format("") * metadata_only)
        except ApiError as error:
            if error.status == GONE and error.reason == "NotFound":  # and not some proxy's 404
                return None
            raise

    async def names(self, doing: str, kind: str, selector: str) -> list[Json]:
        """The metadata of all that match."""
        found: list[Json] = []
        query = {"labelSelector": selector, "limit": str(_PAGE)}
        while True:
            page = await self.call(doing, "GET", kind, None, accept=_METADATA.format("List"), **query)
            found += [item["metadata"] for item in page.get("items") or []]
            if not (more := page["metadata"].get("continue")):
                return found
            query["continue"] = more

    async def follow(self, doing: str, kind: str, fields: str) -> AsyncGenerator[Json | None]:
        """The object with these fields, as it is now and after each change, or None while there is none."""
        query = {"fieldSelector": fields}

        async def watch(login: _Login) -> aiohttp.ClientResponse:
            since = {"watch": "1", "resourceVersion": version, "timeoutSeconds": str(_WATCH_LASTS)}
            url, limit = self._url(login, kind), aiohttp.ClientTimeout(_WATCH_LASTS + 5)
            settings = await login.settings({})
            return await _checked(doing, await login.session.get(url, params=query | since, timeout=limit, **settings))

        while True:
            listed = await self.call(doing, "GET", kind, None, **query)
            version = listed["metadata"]["resourceVersion"]
            yield next(iter(listed["items"]), None)
            async with await self._as_user(doing, _PATIENCE, watch) as answer:
                with suppress(aiohttp.ClientError, OSError, ValueError):
                    async for line in answer.content:
                        if (event := json.loads(line))["type"] == "ERROR":
                            break
                        yield event["object"]
                        if event["type"] == "DELETED":
                            yield None
            await asyncio.sleep(0.1)

    async def execute(
        self, doing: str, pod: str, container: str, command: Sequence[str], patience: float
    ) -> Attachment:
        """The first byte of each message is its stream's number."""
        query = [("container", container), *(("command", word) for word in command)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]

        async def work(login: _Login) -> aiohttp.ClientWebSocketResponse:
            url, settings = self._url(login, f"pods/{pod}/exec"), await login.settings({})
            socket: aiohttp.ClientWebSocketResponse
            socket = await login.session.ws_connect(url, params=query, protocols=["v4.channel.k8s.io"], **settings)
            return socket

        socket = await self._as_user(doing, patience, work)

        async def receive() -> tuple[int, bytes] | None:
            message = await socket.receive()
            if message.type != aiohttp.WSMsgType.BINARY or not message.data:
                return None
            return STDERR if message.data[0] == _STATUS else message.data[0], message.data[1:]

        return Attachment(receive, lambda data: socket.send_bytes(_STDIN + data), socket.close)

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()
