"""Lets one HTTP request, with all that follows it, in to a port of a sandbox."""

import hmac
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from sandyard.gateway import upstream
from sandyard.gateway.heads import Answer, Request, refuse
from sandyard.streams import Stream, pump

PARAMETER = "sandyard_token"

_HEADER = b"sandyard-preview-token"
_OURS = b"sandyard_preview"  # a browser sends all of a host's cookies to each of its ports


@dataclass(frozen=True)
class Door:
    """With no `token`, it is public."""

    id: str
    secure: bool
    token: str | None = field(repr=False)

    @property
    def cookie(self) -> bytes:
        return b"%s_%s=" % (_OURS, self.id.encode())


def _take_tokens(request: Request, door: Door) -> tuple[list[bytes], list[bytes]]:
    """Those that it was given, and those from cookies. None of them goes on to the sandbox."""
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
    return given, [each.removeprefix(door.cookie) for each in cookies if each.startswith(door.cookie)]


def _is_from_elsewhere(request: Request) -> bool:
    """Another preview is the same site to a browser, which would send the cookie along with that page's requests."""
    others = any(origin.partition(b"://")[2] not in request.values(b"host") for origin in request.values(b"origin"))
    followed_link = request.values(b"sec-fetch-dest") == [b"document"]
    return others or (request.values(b"sec-fetch-site") in ([b"same-site"], [b"cross-site"]) and not followed_link)


async def admit(outside: Stream, door: Door, dial: Callable[[], Awaitable[Stream]]) -> None:
    try:
        request = await Request.read(outside)
    except OSError as error:
        await refuse(outside, 400, upstream.in_words(error))
        return
    given, cookies = _take_tokens(request, door)
    lines = []
    if token := door.token and door.token.encode():
        if any(hmac.compare_digest(token, each) for each in given):
            lines = [
                b"Set-Cookie: %s%s; Path=/; HttpOnly; SameSite=Lax%s" % (door.cookie, token, b"; Secure" * door.secure)
            ]
        elif _is_from_elsewhere(request) or not any(hmac.compare_digest(token, each) for each in cookies):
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
