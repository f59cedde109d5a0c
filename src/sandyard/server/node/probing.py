"""Tries a target from within a sandbox, layer by layer, with nothing from its image but its authorities."""

import asyncio
import shlex
import ssl
import struct
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address
from typing import cast
from urllib.parse import quote, urlsplit

from sandyard.backends.contract import Networked
from sandyard.model.capabilities import Check, Diagnosis
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.network import Target, parse_target
from sandyard.model.units import MIB
from sandyard.server.gateway import upstream
from sandyard.server.gateway.heads import Request, read_head
from sandyard.server.gateway.rules import Rules
from sandyard.server.gateway.session import DeniedError
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.network import NetworkHook
from sandyard.server.node.unrecorded import read_file
from sandyard.streams import Stream, Tls

_TIMEOUT = 45  # for each layer
_SCHEMES = "", "http", "https", "ssh", "git", "git+ssh", "tcp"
_RESOLVER = IPv4Address("127.0.0.53")
_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)


def _read_target(text: str) -> tuple[str, Target, str]:
    """Parse a target into its scheme, which is empty for HOST:PORT, its host and port, and its path."""
    try:
        target = parse_target(text)
        if "://" not in text and not target.port:
            target, text = parse_target(f"https://{target}"), f"https://{text}"
        parts = urlsplit(text if "://" in text else "")
        if target.name.startswith("*") or "/" in str(target) or not target.port or parts.scheme not in _SCHEMES:
            raise ValueError
    except ValueError:
        raise invalid("target: give one URL or HOST:PORT, as in https://example.org/ or example.org:22") from None
    path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return parts.scheme, target, quote(path, safe="/%?&=:@+,;", errors="replace")


class Probe:
    def __init__(self, network: NetworkHook, connection: SandboxConnection, text: str) -> None:
        self._network, self._connection, self._plane = network, connection, connection.plane
        self._scheme, self._target, self._path = _read_target(text)
        self._host = str(Target(self._target.name, self._target.addresses))
        self._address = self._target.addresses.network_address if self._target.addresses else None
        self._outcomes: asyncio.Queue[OSError | None] = asyncio.Queue()
        self._closers = ExitStack()
        self._stream: Stream

    def _hear(self, target: Target, error: OSError | None) -> None:
        if target.covers(self._target):
            self._outcomes.put_nowait(error)

    def _cause(self, otherwise: OSError) -> OSError:
        return (not self._outcomes.empty() and self._outcomes.get_nowait()) or otherwise

    async def _dns(self) -> str:
        if self._host == "localhost":
            self._address = IPv4Address("127.0.0.1")
        if self._address:
            return "there is nothing to look up"
        name = b"".join(bytes([len(label)]) + label for label in self._host.encode().split(b"."))
        with closing(await cast(Networked, self._plane).dial(_RESOLVER, 53, udp=True)) as resolver:
            await resolver.write(struct.pack(">6H", 1, 0x100, 1, 0, 0, 0) + name + b"\0\0\1\0\1")
            answer = await resolver.read()
        if answer[6:8] != b"\0\1":
            raise self._cause(OSError("it could not be looked up"))
        self._address = IPv4Address(answer[-4:])
        return f"{self._host} resolves, to the stand-in address {self._address}"

    async def _tcp(self) -> str:
        assert self._address and self._target.port
        try:
            self._stream = await cast(Networked, self._plane).dial(self._address, self._target.port)
            self._closers.callback(self._stream.close)
        except OSError as error:
            off = self._connection.record.request.network == "none" and not self._address.is_loopback
            raise DeniedError(Rules().not_allowed(self._target)) if off else self._cause(error) from None
        # Within the sandbox every connection seems to succeed. The gateway knows whether it did.
        if not self._address.is_loopback and (failure := await self._outcomes.get()):
            raise failure
        return f"{self._target} accepts a connection"

    async def _authorities(self) -> ssl.SSLContext:
        named = (self._connection.instance.env | self._connection.record.request.env).get("SSL_CERT_FILE")
        for path in [named] if named else _BUNDLES:
            with suppress(SandyardError, ssl.SSLError, ValueError):
                if text := await read_file(self._connection, self._connection.instance.workdir, path, 4 * MIB):
                    return ssl.create_default_context(cadata=text.decode("ascii", "ignore"))
        raise OSError(f"the sandbox has no authorities in {named or _BUNDLES[0]}; install ca-certificates")

    async def _tls(self) -> str:
        self._stream = secure = Tls(self._stream, await self._authorities(), self._host)
        await secure.handshake()
        return f"{secure.session.version()}, with a certificate that the sandbox's authorities trust"

    async def _http(self) -> str:
        host = str(self._target).removesuffix(":443" if self._scheme == "https" else ":80")
        headers = [(b"Host", host.encode()), (b"User-Agent", b"sandyard-doctor")]
        await Request(b"GET", self._path.encode(), headers, self._stream).send(self._stream)
        line = (await read_head(self._stream))[0].partition(b"\r\n")[0][:100].decode(errors="replace")
        if not line.startswith("HTTP/") or line[9:10] not in ("2", "3"):
            raise OSError(f"it answers {line}")
        return f"it answers {line}"

    async def _try(self, layer: str, step: Callable[[], Awaitable[str]]) -> Check:
        try:
            return Check(name=layer, ok=True, detail=await asyncio.wait_for(step(), _TIMEOUT))
        except OSError as error:
            record = self._connection.record
            remedy = None
            if isinstance(error, DeniedError) and error.denial.flag:
                allow = [*(record.request.allow or ()), str(self._target)]
                flags = " ".join(f"--allow {shlex.quote(each)}" for each in allow)
                remedy = f"sandyard network set {record.id} {flags}"
            mended_by = "the server's operator" if isinstance(error, DeniedError) and not remedy else None
            return Check(name=layer, ok=False, detail=upstream.in_words(error), remedy=remedy, mended_by=mended_by)

    async def run(self) -> Diagnosis:
        """Try each layer, and stop at the first that fails."""
        layers = {"dns": self._dns, "tcp": self._tcp}
        if self._scheme == "https":
            layers["tls"] = self._tls
        if self._scheme in ("http", "https"):
            layers["http"] = self._http
        checks: list[Check] = []
        await self._connection.wait_for_network()
        with self._closers, self._network.listening(self._hear):
            for layer, step in layers.items():
                checks.append(await self._try(layer, step))
                if not checks[-1].ok:
                    break
        return Diagnosis(ready=checks[-1].ok, checks=checks)
