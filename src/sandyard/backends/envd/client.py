"""Talks to envd, the provider's agent in a sandbox, to upload a file, run a script or stream a command."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import Literal

import httpx
from connectrpc.code import Code
from connectrpc.errors import ConnectError
from e2b.connection_config import KEEPALIVE_PING_HEADER, ConnectionConfig
from e2b.envd.client_async import PlainHTTPErrorTransport, as_stream
from e2b.envd.client_shared import ENVD_JSON_CODEC, ENVD_RPC_COMPRESSION
from e2b.envd.interceptors import build_interceptors
from e2b.envd.process import process_connect
from e2b.envd.process import process_pb as pb
from e2b.envd.utils import authentication_header
from packaging.version import Version
from protobuf import Oneof
from pyqwest import Client
from pyqwest.httpx import AsyncPyqwestTransport

from sandyard.backends.envd.transport import CALL_TIMEOUT, settings, transport_through
from sandyard.backends.hosted.calls import CallError, proxy_for_call, scrubbed, with_retries

_USER = "root"
_HEARTBEAT, _LONGEST_SILENCE = 15, 50
_MAX_OUTPUT = 256 << 10
_REFUSALS = {Code.RESOURCE_EXHAUSTED: 429, Code.UNAUTHENTICATED: 401, Code.PERMISSION_DENIED: 403, Code.NOT_FOUND: 404}

Event = pb.ProcessEvent.StartEvent | pb.ProcessEvent.DataEvent | pb.ProcessEvent.EndEvent


def output_in(event: Event) -> tuple[bytes, bytes]:
    """Return an event's stdout and stderr."""
    if not isinstance(event, pb.ProcessEvent.DataEvent) or not event.output:
        return b"", b""
    return (event.output.value, b"") if event.output.field == "stdout" else (b"", event.output.value)


def _process(pid: int) -> pb.ProcessSelector:
    return pb.ProcessSelector(selector=Oneof[Literal["pid"], int]("pid", pid))


class Envd:
    """This client sends the sandbox's own token, and never the provider's key."""

    def __init__(self, url: str, provider_id: str, token: str | None, version: str | None, key: str) -> None:
        self._key, self._token = key, token
        self._version = Version(version or "0.1")
        headers = {"E2b-Sandbox-Id": provider_id, "E2b-Sandbox-Port": str(ConnectionConfig.envd_port)}
        headers |= {"X-Access-Token": self._token} if self._token else {}
        config, transport = settings(url, "unused", headers, for_sandbox=True), transport_through(proxy_for_call(url))
        self._http = httpx.AsyncClient(
            base_url=url,
            headers=config.sandbox_headers,
            timeout=CALL_TIMEOUT,
            transport=AsyncPyqwestTransport(transport),
        )
        self._rpc = process_connect.ProcessClient(
            url,
            codec=ENVD_JSON_CODEC,
            interceptors=build_interceptors(config, url),
            http_client=Client(PlainHTTPErrorTransport(transport)),
            **ENVD_RPC_COMPRESSION,
        )

    def words(self, text: object) -> str:
        return scrubbed(str(text).replace(self._token or self._key, "[a token]"), self._key)

    def without_secrets(self, env: dict[str, str]) -> dict[str, str]:
        """Leave out the variables that hold the provider's key, which a provider may put there."""
        return {name: value for name, value in env.items() if self._key not in value}

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ConnectError as error:
            if (task := asyncio.current_task()) and task.cancelling():  # its library turns a cancel into this
                raise asyncio.CancelledError from None
            status = None if error.__cause__ else _REFUSALS.get(error.code)
            raise CallError(self.words(error), status, error.code.value, in_doubt=not status) from None
        except (httpx.HTTPError, OSError, ValueError) as error:
            raise CallError(self.words(str(error) or type(error).__name__), in_doubt=True) from None

    async def upload(self, path: str, data: bytes) -> None:
        with self._translate_errors():
            where = {"path": path, "username": _USER}
            answer = await self._http.post("/files", params=where, files={"file": (path, data)})
        if not answer.is_success:
            is_busy, message = answer.status_code == 429, f"the upload got {answer.status_code}: {answer.text}"
            raise CallError(self.words(message), 429 if is_busy else None, in_doubt=not is_busy)

    async def start(self, argv: list[str], *, stdin: bool) -> AsyncGenerator[Event]:
        """Run a command with no timeout, and yield its events. The SDK's own handle would decode its output as text."""
        asked = pb.StartRequest(process=pb.ProcessConfig(cmd=argv[0], args=argv[1:], cwd="/"), stdin=stdin)
        headers = authentication_header(self._version, _USER) | {KEEPALIVE_PING_HEADER: str(_HEARTBEAT)}
        async with aclosing(as_stream(self._rpc.start(asked, headers=headers))) as answers:
            while True:
                try:
                    async with asyncio.timeout(_LONGEST_SILENCE):
                        with self._translate_errors():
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
        """Return whether it succeeded, and the first 256 KiB of its stdout and of its stderr."""
        succeeded, stdout, stderr = False, b"", b""
        async with aclosing(self.start(argv, stdin=False)) as events:
            async for event in events:
                out, err = output_in(event)
                stdout, stderr = (stdout + out)[:_MAX_OUTPUT], (stderr + err)[:_MAX_OUTPUT]
                succeeded = isinstance(event, pb.ProcessEvent.EndEvent) and event.exit_code == 0
        return succeeded, stdout, stderr

    async def run_with_retries(self, argv: list[str]) -> tuple[bool, bytes, bytes]:
        """Do what `run` does, for a command that is safe to repeat."""
        return await with_retries(lambda: self.run(argv), repeatable=True)

    async def _tell(self, send: Callable[[], Awaitable[object]]) -> None:
        """Send a call, and retry it only if it was plainly refused."""

        async def attempt() -> None:
            with self._translate_errors():
                await send()

        await with_retries(attempt, repeatable=False)

    async def write(self, pid: int, data: bytes) -> None:
        given = pb.ProcessInput(input=Oneof[Literal["stdin"], bytes]("stdin", data))
        asked = pb.SendInputRequest(process=_process(pid), input=given)
        await self._tell(lambda: self._rpc.send_input(asked, timeout_ms=CALL_TIMEOUT * 1000))

    async def close_stdin(self, pid: int) -> None:
        asked = pb.CloseStdinRequest(process=_process(pid))
        await self._tell(lambda: self._rpc.close_stdin(asked, timeout_ms=CALL_TIMEOUT * 1000))

    async def running(self, argv: list[str]) -> list[int]:
        """Return the PIDs of the commands that were started with these arguments."""
        with self._translate_errors():
            answer = await self._rpc.list(pb.ListRequest(), timeout_ms=CALL_TIMEOUT * 1000)
        return [each.pid for each in answer.processes if each.config and list(each.config.args) == argv[1:]]
