"""Sends a sandbox's plain HTTP request on over TLS, with a header that the sandbox never sees."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from sandyard.model.network import Target
from sandyard.model.secrets import Mask
from sandyard.server.gateway import upstream
from sandyard.server.gateway.heads import Answer, Request, refuse
from sandyard.streams import Stream, Tls, Wrapped, pump

_TIMEOUT = 1  # for the rest of what may be the secret

# They could lead the request, and so the secret, to another site at the same address.
_ROUTING = b"Forwarded", b"X-Forwarded-Host", b"X-Host", b"X-HTTP-Method-Override", b"Proxy-Authorization"


@dataclass(frozen=True)
class Credential:
    target: Target
    header: str  # with {} for the value
    value: bytes = field(repr=False)


class _Masked(Wrapped):
    def __init__(self, inner: Stream, mask: Mask) -> None:
        super().__init__(inner)
        self._mask = mask

    async def read(self) -> bytes:
        while True:
            try:
                async with asyncio.timeout(_TIMEOUT if self._mask.held else None):
                    data = await self.inner.read()
            except TimeoutError:
                if not self._mask.held:
                    raise
                return self._mask.release(ended=False)
            if not data:
                return self._mask.release(ended=True)
            if clear := self._mask.feed(data):
                return clear


async def broker(inside: Stream, credential: Credential | None, connect: Callable[[Target], Awaitable[Stream]]) -> None:
    """Send one request on with its secret. `credential` is None once the secret has been deleted."""
    try:
        request = await Request.read(inside)
    except OSError as error:
        await refuse(inside, 400, f"{upstream.in_words(error)}; call this name with http://, not https://")
        return
    if not credential:
        await refuse(inside, 403, "this secret is no longer brokered")
        return
    if request.method.upper() in (b"TRACE", b"TRACK", b"CONNECT"):
        await refuse(inside, 405, "that method would send the secret back")
        return
    target = replace(credential.target, port=credential.target.port or 443)
    name, _, template = credential.header.encode().partition(b": ")
    for header in _ROUTING:
        request.set(header, None)
    request.set(b"Host", str(target).removesuffix(":443").encode())
    request.set(b"Accept-Encoding", b"identity")  # so that an echo of the secret can be seen
    request.set(name, template.replace(b"{}", credential.value))
    with ExitStack() as closers:
        try:
            plain = closers.enter_context(closing(await connect(target)))
            outside = Tls(plain, upstream.authorities(), target.name)
            await asyncio.wait_for(outside.handshake(), 30)
            await request.send(outside)
        except OSError as error:
            await refuse(inside, 502, f"{target} cannot be reached: {upstream.in_words(error)}")
            return
        await pump(request.rest, _Masked(Answer(outside), Mask([credential.value])))
