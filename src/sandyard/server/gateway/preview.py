"""Lets one HTTP request, with all that follows it, in to a port of a sandbox."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from sandyard.server.gateway import upstream
from sandyard.server.gateway.heads import Answer, Request, refuse
from sandyard.streams import Stream, pump

PARAMETER = "sandyard_token"

_MAX_TOKENS = 32  # that are tried for one request
_HEADER = b"sandyard-preview-token"
_OURS = b"sandyard_preview"  # a browser sends all of a host's cookies to each of its ports


@dataclass(frozen=True)
class Endpoint:
    """A preview's endpoint. `accepts` says whether a token is valid. Without it, the preview is public."""

    id: str
    secure: bool
    accepts: Callable[[bytes], Awaitable[bool]] | None

    @property
    def cookie(self) -> bytes:
        return b"%s_%s=" % (_OURS, self.id.encode())


def _take_tokens(request: Request, endpoint: Endpoint) -> tuple[list[bytes], list[bytes]]:
    """Remove our tokens from a request. Return those that were given outright, and those from cookies."""
    path, _, query = request.target.partition(b"?")
    prefix, pairs = f"{PARAMETER}=".encode(), query.split(b"&")
    if given := [pair.removeprefix(prefix) for pair in pairs if pair.startswith(prefix)]:
        request.target = b"?".join([path, *filter(None, [b"&".join(p for p in pairs if not p.startswith(prefix))])])
    cookies = [each.strip() for line in request.values(b"cookie") for each in line.split(b";")]
    given += request.values(_HEADER)
    request.set(_HEADER, None)
    request.set(b"Cookie", b"; ".join(each for each in cookies if not each.startswith(_OURS)) or None)
    if any(prefix in value for value in request.values(b"referer")):
        request.set(b"Referer", None)
    return given, [each.removeprefix(endpoint.cookie) for each in cookies if each.startswith(endpoint.cookie)]


def _is_from_elsewhere(request: Request) -> bool:
    """Detect another page's request. To a browser all previews are one site, so it would carry the cookie."""
    others = any(origin.partition(b"://")[2] not in request.values(b"host") for origin in request.values(b"origin"))
    followed_link = request.values(b"sec-fetch-dest") == [b"document"]
    return others or (request.values(b"sec-fetch-site") in ([b"same-site"], [b"cross-site"]) and not followed_link)


async def _first_accepted(tokens: list[bytes], accepts: Callable[[bytes], Awaitable[bool]]) -> bytes | None:
    for token in tokens[:_MAX_TOKENS]:
        if await accepts(token):
            return token
    return None


async def admit(outside: Stream, endpoint: Endpoint, dial: Callable[[], Awaitable[Stream]]) -> None:
    try:
        request = await Request.read(outside)
    except OSError as error:
        await refuse(outside, 400, upstream.in_words(error))
        return
    given, cookies = _take_tokens(request, endpoint)
    lines = []
    if endpoint.accepts:
        if token := await _first_accepted(given, endpoint.accepts):
            secure = b"; Secure" if endpoint.secure else b""
            lines = [b"Set-Cookie: %s%s; Path=/; HttpOnly; SameSite=Lax%s" % (endpoint.cookie, token, secure)]
        elif _is_from_elsewhere(request) or not await _first_accepted(cookies, endpoint.accepts):
            await refuse(outside, 401, f"this preview is private; open its whole URL, with ?{PARAMETER}=")
            return
    with ExitStack() as closers:
        try:
            inside = closers.enter_context(closing(await dial()))
            await request.send(inside)
        except OSError as error:
            await refuse(outside, 502, upstream.in_words(error))
            return
        await pump(request.rest, Answer(inside, *lines))
