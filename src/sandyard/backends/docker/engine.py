"""The connection to an engine, and its failures in Sandyard's terms. Loading aiodocker takes a quarter of a second,
so this module is imported only once there is an engine to talk to."""

import asyncio
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiodocker
import aiohttp
from aiodocker.stream import Stream

from sandyard.backends.attachment import Attachment
from sandyard.backends.contract import BackendError
from sandyard.backends.docker.options import DockerOptions
from sandyard.model.errors import Effect
from sandyard.model.sandbox import FailureCategory

_NO_CONNECTION = 900  # aiodocker's status for it

NO_TIMEOUT = aiohttp.ClientTimeout()

# The Engine API has no error codes, and answers 500 for all of these.
_SHORTAGE = re.compile(
    "no space left|cannot allocate memory|too many open files|resource temporarily unavailable"
    "|could not select device driver|no available .*address|nvidia-container-cli|exceeded num_locks",
    re.IGNORECASE,
)


def load_tls(context: ssl.SSLContext, options: DockerOptions) -> None:
    """Again before each probe, since certificates are renewed."""
    if not options.tls_folder:
        return
    authority, certificate, key = (
        Path(options.tls_folder, f"{name}.pem").expanduser() for name in ("ca", "cert", "key")
    )
    if authority.exists():
        context.load_verify_locations(authority)
    if certificate.exists():
        context.load_cert_chain(certificate, key)


def new_tls(options: DockerOptions) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    secure = options.tls_folder or (options.host or "").startswith("https://")
    if secure and not (options.tls_folder and Path(options.tls_folder, "ca.pem").expanduser().exists()):
        context.load_default_certs()
    if not options.tls_verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    load_tls(context, options)
    return context


def open_client(options: DockerOptions, tls: ssl.SSLContext) -> aiodocker.Docker:
    """Every sandbox holds a connection, so the pool has no limit."""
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
        host = ("https://" if options.tls_folder or scheme[1] == "https" else "http://") + host[scheme.end() :].rstrip(
            "/"
        )
    else:
        raise ValueError("write unix://PATH, tcp://HOST:PORT or ssh://USER@HOST")
    return aiodocker.Docker(host, connector=connector)


class EngineError(BackendError):
    """`status` is None where the engine did not answer."""

    def __init__(self, doing: str, status: int | None, words: str, effect: Effect) -> None:
        short = status and _SHORTAGE.search(words)
        category = FailureCategory.CAPACITY_UNAVAILABLE if short else FailureCategory.INFRASTRUCTURE_ERROR
        said = "the engine said" if status else "the engine did not answer"
        native = {"status": status, "message": words[:4000]}
        super().__init__(category, f"{doing}: {said}: {words[:300]}", {**native}, effect=effect)
        self.status = status
        self.words = words


@asynccontextmanager
async def translated(doing: str, patience: float | None = 60) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(patience):
            yield
    except aiodocker.DockerError as error:
        if error.status != _NO_CONNECTION:
            raise EngineError(doing, error.status or 500, error.message.strip(), "applied") from error
        cause = error.__context__
        if isinstance(cause, aiohttp.ClientConnectorError):
            raise EngineError(doing, None, str(cause.os_error.strerror or cause.os_error), "none") from error
        raise EngineError(doing, None, str(cause), "unknown") from error
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise EngineError(doing, None, str(error) or type(error).__name__, "unknown") from error


async def attach(stream: Stream) -> Attachment:
    await stream.__aenter__()

    async def receive() -> tuple[int, bytes] | None:
        message = await stream.read_out()
        return message and (message.stream, message.data)

    return Attachment(receive, stream.write_in, stream.close)
