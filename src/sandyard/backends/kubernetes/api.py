"""Makes calls, watches and streams to a cluster's API, and translates its failures.

Objects stay JSON: the library's models would cost more to build than the calls take, and it cannot keep a stream
alive. Loading it takes a second, so that happens in a thread, and only once there is a cluster to talk to."""

import asyncio
import importlib
import json
import os
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import aiohttp

from sandyard.backends.attachment import STDERR, Attachment
from sandyard.backends.contract import BackendError, refused
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.model.errors import Effect
from sandyard.model.sandbox import FailureCategory
from sandyard.retrying import Backoff

Json = dict[str, Any]
_T = TypeVar("_T")

UNAUTHORIZED, FORBIDDEN, GONE, CONFLICT, TOO_MANY_REQUESTS = 401, 403, 404, 409, 429
LOOKING = "it could not be looked up"
_WHILE_THROTTLED = Backoff(first=0.1, longest=0.1, within=30)  # the API server's Retry-After sets the real pause
_TIMEOUT = 15
_WATCH_TIMEOUT = 20  # so that one whose connection has died is noticed
_PAGE = 500
_STDIN, _STATUS = b"\0", 3
_METADATA = "application/json;as=PartialObjectMetadata{};g=meta.k8s.io;v=v1,application/json"


def _category(status: int | None, words: str) -> FailureCategory:
    """Classify an error by its text, since the API gives a quota, a policy and a missing right the same code."""
    if status == TOO_MANY_REQUESTS or (status == FORBIDDEN and "exceeded quota" in words):
        return FailureCategory.CAPACITY_UNAVAILABLE
    if status in (400, FORBIDDEN, 422) and any(word in words for word in ("PodSecurity", "denied", "usage per")):
        return FailureCategory.POLICY_DENIED
    return FailureCategory.INFRASTRUCTURE_ERROR


class ApiError(BackendError):
    """A call to the cluster failed. `status` is None if it did not answer."""

    def __init__(self, summary: str, status: int | None, words: str, effect: Effect, reason: str = "") -> None:
        said = "the cluster said" if status else "the cluster did not answer"
        native = {"status": status, "reason": reason, "message": words[:4000]}
        super().__init__(_category(status, words), f"{summary}: {said}: {words[:400]}", {**native}, effect=effect)
        self.status = status
        self.reason = reason
        self.words = words
        self.retry_after: float | None = None


def _refusal(summary: str, status: int, words: str, headers: Mapping[str, str] | None, reason: str = "") -> ApiError:
    error = ApiError(summary, status, words, "none" if status < 500 else "unknown", reason)
    if status == TOO_MANY_REQUESTS:
        stated = (headers or {}).get("Retry-After", "")
        error.retry_after = max(float(stated), 0.1) if stated.isascii() and stated.isdigit() else 1
    return error


@asynccontextmanager
async def _translate_errors(summary: str, timeout: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout):
            yield
    except aiohttp.ClientConnectorError as error:
        raise ApiError(summary, None, str(error), "none") from error
    except aiohttp.ClientResponseError as error:
        refusal = _refusal(summary, error.status, f"{error.status} {error.message}", error.headers)
        refusal.effect = "none"  # it is a stream that was not opened
        raise refusal from error
    except TimeoutError as error:
        raise ApiError(summary, None, f"it took over {timeout:g} seconds", "unknown") from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise ApiError(summary, None, str(error) or type(error).__name__, "unknown") from error


async def _checked(summary: str, answer: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if answer.status < 300:
        return answer
    words, reason = (await answer.read()).decode(errors="replace"), ""
    with suppress(ValueError, LookupError, TypeError):
        status = json.loads(words)
        words, reason = str(status["message"]), str(status["reason"])
    raise _refusal(summary, answer.status, words, answer.headers, reason)


@dataclass(frozen=True)
class _Login:
    configuration: Any  # the library's
    session: aiohttp.ClientSession  # has its certificates
    namespace: str

    async def settings(self, path: str, headers: Mapping[str, str]) -> Json:
        """Return the arguments that say where a request goes, and who sends it."""
        token = await self.configuration.get_api_key_with_prefix("BearerToken")
        whole = path if path.startswith("/") else f"/api/v1/namespaces/{self.namespace}/{path}"
        return {
            "url": f"{self.configuration.host}{whole}",
            "headers": {**headers, **({"Authorization": token.strip()} if token else {})},
            "proxy": self.configuration.proxy,
            "server_hostname": self.configuration.tls_server_name,
        }


class Api:
    """This client takes a path with no leading slash to be within the namespace."""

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
            # Python 3.13's strict checks refuse the CAs of older clusters, which lack key identifiers. kubectl makes no
            # such checks. The chain, its dates and the server's name are still verified.
            found.disable_strict_ssl_verification = True
            paths = filter(None, (found.ssl_ca_cert, found.cert_file))
            key = found.verify_ssl, *await asyncio.to_thread(list, map(Path.read_bytes, map(Path, paths)))
            if key not in self._sessions:  # every sandbox holds a connection, so the pool has no limit
                self._sessions[key] = library.client.rest.RESTClientObject(found, maxsize=0).pool_manager
        except Exception as error:  # the library has no one kind for a file that it cannot use
            message = f"{files or 'the service account of this pod'} cannot be used: {str(error)[:400]}"
            raise refused(message) from error
        self.address = found.host
        return _Login(found, self._sessions[key], self._options.namespace)

    def log_out(self) -> None:
        """Make the next call read the credentials again."""
        self._login = None

    async def _as_user(self, summary: str, timeout: float, work: Callable[[_Login], Awaitable[_T]]) -> _T:
        """Run `work` logged in. Credentials are renewed, so refused ones are read again. A throttled call was not
        carried out, so it is retried at a random time after the one named."""

        async def attempt() -> _T:
            if not (login := self._login):
                async with _translate_errors(summary, 60), self._logging_in:
                    login = self._login = self._login or await self._log_in()
            async with _translate_errors(summary, timeout):
                return await work(login)

        async def attempt_with_renewal() -> _T:
            try:
                return await attempt()
            except ApiError as error:
                if error.status != UNAUTHORIZED:
                    raise
            self.log_out()
            return await attempt()

        retrying = _WHILE_THROTTLED.retrying(
            ApiError,
            only_if=lambda error: error.retry_after is not None,
            at_least=lambda error: error.retry_after * random.uniform(1, 1.5),
        )
        return await retrying(attempt_with_renewal)

    async def call(
        self, summary: str, method: str, path: str, body: Json | None = None, *, accept: str = "", **query: str
    ) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"

        async def send(login: _Login) -> Json:
            settings = await login.settings(path, {"Accept": accept or "application/json", "Content-Type": kind})
            async with login.session.request(method, params=query, json=body, **settings) as answer:
                return dict(json.loads(await (await _checked(summary, answer)).read()))

        return await self._as_user(summary, _TIMEOUT, send)

    async def if_found(self, summary: str, method: str, path: str, *, metadata_only: bool = False) -> Json | None:
        """Make a call about one object, or return None if there is no such object."""
        try:
            return await self.call(summary, method, path, accept=_METADATA.format("") if metadata_only else "")
        except ApiError as error:
            if error.status == GONE and error.reason == "NotFound":  # and not some proxy's 404
                return None
            raise

    async def names(self, summary: str, kind: str, selector: str) -> list[Json]:
        """Return the metadata of all objects that match."""
        found: list[Json] = []
        query = {"labelSelector": selector, "limit": str(_PAGE)}
        while True:
            page = await self.call(summary, "GET", kind, None, accept=_METADATA.format("List"), **query)
            found += [item["metadata"] for item in page.get("items") or []]
            if not (more := page["metadata"].get("continue")):
                return found
            query["continue"] = more

    async def follow(self, summary: str, kind: str, fields: str) -> AsyncGenerator[Json | None]:
        """Yield the object with these fields, as it is now and after each change, or None while there is none."""
        query = {"fieldSelector": fields}

        async def watch(login: _Login) -> aiohttp.ClientResponse:
            since = {"watch": "1", "resourceVersion": version, "timeoutSeconds": str(_WATCH_TIMEOUT)}
            settings, limit = await login.settings(kind, {}), aiohttp.ClientTimeout(_WATCH_TIMEOUT + 5)
            return await _checked(summary, await login.session.get(params=query | since, timeout=limit, **settings))

        while True:
            listed = await self.call(summary, "GET", kind, None, **query)
            version = listed["metadata"]["resourceVersion"]
            yield next(iter(listed["items"]), None)
            async with await self._as_user(summary, _TIMEOUT, watch) as answer:
                with suppress(aiohttp.ClientError, OSError, ValueError):
                    async for line in answer.content:
                        if (event := json.loads(line))["type"] == "ERROR":
                            break
                        yield event["object"]
                        if event["type"] == "DELETED":
                            yield None
            await asyncio.sleep(0.1)

    async def until(self, summary: str, kind: str, fields: str, done: Callable[[Json | None], object]) -> Json | None:
        """Follow an object, and return the first of its states that `done` accepts."""
        async with aclosing(self.follow(summary, kind, fields)) as states:
            while not done(state := await anext(states)):
                pass
        return state

    async def execute(
        self, summary: str, pod: str, container: str, command: Sequence[str], timeout: float, namespace: str = ""
    ) -> Attachment:
        """Run a command in a container, and attach to it. The first byte of each message is its stream's number."""
        query = [("container", container), *(("command", word) for word in command)]
        query += [(stream, "true") for stream in ("stdin", "stdout", "stderr")]

        async def connect(login: _Login) -> aiohttp.ClientWebSocketResponse:
            settings = await login.settings(f"/api/v1/namespaces/{namespace or login.namespace}/pods/{pod}/exec", {})
            socket: aiohttp.ClientWebSocketResponse
            socket = await login.session.ws_connect(params=query, protocols=["v4.channel.k8s.io"], **settings)
            return socket

        socket = await self._as_user(summary, timeout, connect)

        async def receive() -> tuple[int, bytes] | None:
            message = await socket.receive()
            if message.type != aiohttp.WSMsgType.BINARY or not message.data:
                return None
            return STDERR if message.data[0] == _STATUS else message.data[0], message.data[1:]

        return Attachment(receive, lambda data: socket.send_bytes(_STDIN + data), socket.close)

    async def close(self) -> None:
        for session in self._sessions.values():
            await session.close()
