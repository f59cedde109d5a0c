"""The provider's agent in one sandbox: it takes a file, runs a script, and carries a command's streams."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Literal
from urllib.parse import urlsplit

import httpx
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from e2b import exceptions
from e2b.api.client_async import get_envd_api
from e2b.connection_config import KEEPALIVE_PING_HEADER, ConnectionConfig
from e2b.envd.client_async import as_stream, create_rpc_client
from e2b.envd.process import process_connect
from e2b.envd.process import process_pb as pb
from e2b.envd.utils import authentication_header
from e2b.sandbox_async.filesystem.filesystem import Filesystem
from e2b.sandbox_domains import is_supported_sandbox_domain
from packaging.version import Version
from protobuf import Oneof

from sandyard.backends.e2b.api import PATIENCE, Remote, settings
from sandyard.backends.hosted.calls import CallError, persist, scrubbed

_USER = "root"
_BEAT, _LONGEST_SILENCE = 15, 50
_MOST_OUTPUT = 256 << 10
_REFUSALS = {Code.RESOURCE_EXHAUSTED: 429, Code.UNAUTHENTICATED: 401, Code.PERMISSION_DENIED: 403, Code.NOT_FOUND: 404}

Event = pb.ProcessEvent.StartEvent | pb.ProcessEvent.DataEvent | pb.ProcessEvent.EndEvent


def address_of(remote: Remote, api_url: str) -> str:
    """By the SDK's rule, but never at E2B's domain for a service that is somebody else's."""
    host = urlsplit(api_url).netloc
    if not (domain := remote.domain or (host.startswith("api.") and host.removeprefix("api."))):
        return api_url
    name = "sandbox" if is_supported_sandbox_domain(domain) else f"{ConnectionConfig.envd_port}-{remote.id}"
    return f"https://{name}.{domain}"


def output_in(event: Event) -> tuple[bytes, bytes]:
    """Its stdout and its stderr."""
    if not isinstance(event, pb.ProcessEvent.DataEvent) or not event.output:
        return b"", b""
    return (event.output.value, b"") if event.output.field == "stdout" else (b"", event.output.value)


def _process(pid: int) -> pb.ProcessSelector:
    return pb.ProcessSelector(selector=Oneof[Literal["pid"], int]("pid", pid))


class Envd:
    """It gets the sandbox's own token, and never the provider's key."""

    def __init__(self, remote: Remote, url: str, key: str) -> None:
        self._key, self._token = key, remote.envd_access_token
        self._version = Version(remote.envd_version or "0.1")
        headers = {"E2b-Sandbox-Id": remote.id, "E2b-Sandbox-Port": str(ConnectionConfig.envd_port)}
        headers |= {"X-Access-Token": self._token} if self._token else {}
        self._url, self._config = url, settings(url, "unused", headers, for_sandbox=True)
        self._rpc = create_rpc_client(process_connect.ProcessClient, url, self._config)

    def words(self, text: object) -> str:
        return scrubbed(str(text).replace(self._token or self._key, "[a token]"), self._key)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except ConnectError as error:
            if (task := asyncio.current_task()) and task.cancelling():  # its library turns a cancel into this
                raise asyncio.CancelledError from None
            status = None if error.__cause__ else _REFUSALS.get(error.code)
            raise CallError(self.words(error), status, error.code.value, in_doubt=not status) from None
        except exceptions.RateLimitException as error:
            raise CallError(self.words(error), 429, in_doubt=False) from None
        except (
            exceptions.SandboxException,
            exceptions.AuthenticationException,
            exceptions.ServiceBusyException,
            httpx.HTTPError,
            OSError,
            ValueError,
        ) as error:
            raise CallError(self.words(str(error) or type(error).__name__), in_doubt=True) from None

    async def upload(self, path: str, data: bytes) -> None:
        files = Filesystem(self._url, self._version, self._config, get_envd_api(self._config, self._url))
        with self._translated():
            await files.write(path, data, user=_USER)

    async def start(self, argv: list[str], *, stdin: bool) -> AsyncGenerator[Event]:
        """It has no timeout, at which envd would kill it. The SDK's own handle would decode its output as text."""
        asked = pb.StartRequest(process=pb.ProcessConfig(cmd=argv[0], args=argv[1:], cwd="/"), stdin=stdin)
        headers = authentication_header(self._version, _USER) | {KEEPALIVE_PING_HEADER: str(_BEAT)}
        async with aclosing(as_stream(self._rpc.start(asked, headers=headers))) as answers:
            while True:
                try:
                    async with asyncio.timeout(_LONGEST_SILENCE):
                        with self._translated():
                            answer = await anext(answers, None)
                except TimeoutError:
                    raise CallError(f"nothing came for {_LONGEST_SILENCE} seconds", in_doubt=True) from None
                if answer is None:
                    raise CallError("the provider closed the stream", in_doubt=True)
                if answer.event and answer.event.event and isinstance(event := answer.event.event.value, Event):
                    yield event
                    if isinstance(event, pb.ProcessEvent.EndEvent):
                        return

    async def run(self, argv: list[str]) -> tuple[bool, bytes, bytes]:
        """Whether it succeeded, and the first 256 KiB of its stdout and of its stderr."""
        succeeded, stdout, stderr = False, b"", b""
        async with aclosing(self.start(argv, stdin=False)) as events:
            async for event in events:
                out, err = output_in(event)
                stdout, stderr = (stdout + out)[:_MOST_OUTPUT], (stderr + err)[:_MOST_OUTPUT]
                succeeded = isinstance(event, pb.ProcessEvent.EndEvent) and event.exit_code == 0
        return succeeded, stdout, stderr

    async def _tell(self, send: Callable[[], Awaitable[object]]) -> None:
        """Sends again only what was plainly refused."""

        async def attempt() -> None:
            with self._translated():
                await send()

        await persist(attempt, repeatable=False)

    async def write(self, pid: int, data: bytes) -> None:
        given = pb.ProcessInput(input=Oneof[Literal["stdin"], bytes]("stdin", data))
        asked = pb.SendInputRequest(process=_process(pid), input=given)
        await self._tell(lambda: self._rpc.send_input(asked, timeout_ms=PATIENCE * 1000))

    async def close_stdin(self, pid: int) -> None:
        asked = pb.CloseStdinRequest(process=_process(pid))
        await self._tell(lambda: self._rpc.close_stdin(asked, timeout_ms=PATIENCE * 1000))

    async def running(self, argv: list[str]) -> list[int]:
        """The PIDs of the commands that were started with these arguments."""
        with self._translated():
            answer = await self._rpc.list(pb.ListRequest(), timeout_ms=PATIENCE * 1000)
        return [each.pid for each in answer.processes if each.config and list(each.config.args) == argv[1:]]
