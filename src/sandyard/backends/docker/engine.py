"""Connects to an engine, and translates its failures. Loading aiodocker takes a quarter of a second, so it is
imported only once there is an engine to talk to."""

import asyncio
import os
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sandyard.backends.contained import INSTALLATION_LABEL, with_effect
from sandyard.backends.contract import BackendError, refused
from sandyard.backends.docker.container import guest_archive
from sandyard.backends.docker.options import DockerOptions
from sandyard.backends.statuses import suppress_status
from sandyard.model.errors import Effect
from sandyard.model.sandbox import FailureCategory
from sandyard.retrying import Backoff

if TYPE_CHECKING:
    from aiodocker import Docker
    from aiodocker.containers import DockerContainer
    from aiodocker.stream import Stream

    from sandyard.backends.attachment import Attachment

_NO_CONNECTION = 900  # aiodocker's status for it
_WHILE_BEING_REMOVED = Backoff(first=0.1, longest=0.1)
TAR = {"Content-Type": "application/x-tar"}

# The Engine API has no error codes, and answers 500 for all of these.
_SHORTAGE = re.compile(
    "no space left|cannot allocate memory|too many open files|resource temporarily unavailable"
    "|could not select device driver|no available .*address|nvidia-container-cli|exceeded num_locks",
    re.IGNORECASE,
)


def _load_tls(context: ssl.SSLContext, options: DockerOptions) -> None:
    """Load the certificates. This is done before each probe, since they are renewed."""
    if not options.tls_folder:
        return
    folder = Path(options.tls_folder).expanduser()
    if (folder / "ca.pem").exists():
        context.load_verify_locations(folder / "ca.pem")
    if (folder / "cert.pem").exists():
        context.load_cert_chain(folder / "cert.pem", folder / "key.pem")


def _new_tls(options: DockerOptions) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    secure = options.tls_folder or (options.host or "").startswith("https://")
    if secure and not (options.tls_folder and Path(options.tls_folder, "ca.pem").expanduser().exists()):
        context.load_default_certs()
    if not options.tls_verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    _load_tls(context, options)
    return context


def _new_client(options: DockerOptions, tls: ssl.SSLContext) -> "Docker":
    """Make a client whose pool has no limit, since every sandbox holds a connection."""
    import aiodocker
    import aiohttp

    host = options.host or ""
    connector: aiohttp.BaseConnector
    if host.startswith("unix://"):
        connector, host = aiohttp.UnixConnector(host.removeprefix("unix://"), limit=0), "unix://localhost"
    elif host.startswith("ssh://"):
        from aiodocker.ssh import SSHConnector

        connector, host = SSHConnector(host), "unix://localhost"
        connector._limit = 0
    elif scheme := re.match("(tcp|https?)://", host):
        connector = aiohttp.TCPConnector(ssl=tls, limit=0)
        secure = options.tls_folder or scheme[1] == "https"
        host = ("https://" if secure else "http://") + host[scheme.end() :].rstrip("/")
    else:
        raise ValueError("write unix://PATH, tcp://HOST:PORT or ssh://USER@HOST")
    return aiodocker.Docker(host, connector=connector)


class EngineError(BackendError):
    """A call to the engine failed. `status` is None if it did not answer."""

    def __init__(self, summary: str, status: int | None, words: str, effect: Effect) -> None:
        short = status and _SHORTAGE.search(words)
        category = FailureCategory.CAPACITY_UNAVAILABLE if short else FailureCategory.INFRASTRUCTURE_ERROR
        said = "the engine said" if status else "the engine did not answer"
        native = {"status": status, "message": words[:4000]}
        super().__init__(category, f"{summary}: {said}: {words[:300]}", {**native}, effect=effect)
        self.status = status
        self.words = words


class Engine:
    """Makes its client at the first call. `mark` is the installation's ID, and `labels` carry it."""

    def __init__(self, options: DockerOptions, mark: str) -> None:
        self.options = options
        self.mark = mark
        self.labels = {INSTALLATION_LABEL: mark}
        self._client: Docker | None = None

    @property
    def client(self) -> "Docker":
        if self._client:
            return self._client
        host = self.options.host
        if not host or (host.startswith("unix://") and not os.path.exists(host.removeprefix("unix://"))):
            raise refused("there is no such socket")
        try:
            self._tls = _new_tls(self.options)
            self._client = _new_client(self.options, self._tls)
        except ImportError as error:
            message = "an ssh:// address needs the extra `docker`: pip install 'sandyard[docker]'"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, str(error), effect="none") from error
        except (ValueError, OSError) as error:
            raise refused(str(error)) from error
        return self._client

    @asynccontextmanager
    async def calling(self, summary: str, timeout: float | None = 60) -> AsyncIterator["Docker"]:
        """Yield the client. If the block fails, raise an `EngineError` that starts with `summary`."""
        client = self.client
        import aiodocker
        import aiohttp

        try:
            async with asyncio.timeout(timeout):
                yield client
        except aiodocker.DockerError as error:
            if error.status != _NO_CONNECTION:
                raise EngineError(summary, error.status or 500, error.message.strip(), "applied") from error
            cause = error.__context__
            if isinstance(cause, aiohttp.ClientConnectorError):
                raise EngineError(summary, None, str(cause.os_error.strerror or cause.os_error), "none") from error
            raise EngineError(summary, None, str(cause), "unknown") from error
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise EngineError(summary, None, str(error) or type(error).__name__, "unknown") from error

    async def info(self) -> Mapping[str, Any]:
        with with_effect("none"):
            async with self.calling("asked what it is", timeout=10) as client:
                _load_tls(self._tls, self.options)
                return await client.system.info()

    def container(self, name: str) -> "DockerContainer":
        return self.client.containers.container(name)

    async def add_guest(self, name: str, arch: str) -> None:
        await self.container(name).put_archive("/", guest_archive(arch))  # type: ignore[no-untyped-call]

    async def remove(self, name: str, *, volumes: bool = True) -> bool:
        """Remove a container, by default with its anonymous volumes, and return whether it was there."""
        import aiodocker

        retrying = _WHILE_BEING_REMOVED.retrying(aiodocker.DockerError, only_if=lambda error: error.status == 409)
        async with self.calling("it could not be removed", timeout=120):
            async for attempt in retrying:
                with attempt, suppress_status(404):
                    await self.container(name).delete(force=True, v=volumes)
                    return True
        return attempt.retry_state.attempt_number > 1  # then an earlier try saw it being removed

    async def discard(self, name: str) -> None:
        """Remove a helper container, if it is there and the engine agrees."""
        import aiodocker

        with suppress(aiodocker.DockerError):
            await self.container(name).delete(force=True)

    async def has_path(self, container: str, path: str) -> bool:
        """Ask past aiodocker, which cannot read an error that has no body."""
        summary = "its files could not be looked up"
        async with self.calling(summary) as client:
            await client._check_version()
            url = client._canonicalize_url(f"containers/{container}/archive")
            async with client.session.head(url, params={"path": path}) as answer:
                if answer.status not in (200, 404):
                    raise EngineError(summary, answer.status, str(answer.reason), "none")
                return answer.status == 200

    async def download(self, route: str, **query: str) -> AsyncGenerator[bytes]:
        """Yield an answer's body. It is closed if it is left unread, since Docker locks its container until then."""
        async with self.client._query(route, params=query or None) as answer, answer:
            async for piece in answer.content.iter_any():
                yield piece

    def archive_of(self, container: str, path: str) -> AsyncGenerator[bytes]:
        """Yield an archive of a folder's contents. Engines differ on whether they would name the folder itself."""
        return self.download(f"containers/{container}/archive", path=f"{path}/.")

    async def close(self) -> None:
        if self._client:
            await self._client.close()
            await self._client.connector.close()


async def attach(stream: "Stream") -> "Attachment":
    from sandyard.backends.attachment import Attachment

    await stream.__aenter__()

    async def receive() -> tuple[int, bytes] | None:
        message = await stream.read_out()
        return message and (message.stream, message.data)

    return Attachment(receive, stream.write_in, stream.close)
