"""The client's side of git's protocol, version 2, over HTTP or a plain connection: finds a commit and fetches it."""

import re
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from contextlib import aclosing
from urllib.parse import unquote, urlsplit

from sandyard.server.node.builds.web import Headers, Web, failure, is_same_site
from sandyard.streams import Stream

COMMIT_ID = re.compile("[0-9a-f]{40}")

_MAX_LINES = 1_000_000  # in an answer, besides its pack


def _packet(text: str) -> bytes:
    data = text.encode(errors="replace")
    return b"%04x" % (len(data) + 4) + data


async def _pieces(stream: Stream) -> AsyncIterator[bytes]:
    while piece := await stream.read():
        yield piece


class Server:
    def __init__(self, web: Web, url: str, login: Headers) -> None:
        self._web, self._url = web, url
        self._headers = {**login, "git-protocol": b"version=2"}
        self._base: str | None = None  # the URL, after any redirects

    async def _packets(self, pieces: AsyncIterable[bytes]) -> AsyncGenerator[bytes | None]:
        """Yield each packet's contents, and None for the end of a message."""
        data, count = b"", 0
        async for piece in pieces:
            data, at = data + piece, 0
            while len(data) - at >= 4:
                if not re.fullmatch(b"[0-9a-fA-F]{4}", head := data[at : at + 4]):
                    raise failure(self._url, "it is no git repository, or its server speaks only git's dumb protocol")
                if (end := at + max(int(head, 16), 4)) > len(data):
                    break
                packet, at = data[at + 4 : end], end
                if packet.startswith((b"ERR ", b"\3")):
                    raise failure(self._url, f"its server says {packet[:200].decode(errors='replace').strip()!r}")
                if (count := count + (not packet.startswith(b"\1") or len(packet) == 1)) > _MAX_LINES:
                    raise failure(self._url, f"its server's answer has more than {_MAX_LINES:,} lines")
                yield None if head == b"0000" else packet
            data = data[at:]
        raise ConnectionResetError

    async def _read_greeting(self, packets: AsyncIterator[bytes | None]) -> None:
        first = await anext(packets)
        if first and first.startswith(b"# service="):
            await anext(packets)
            first = await anext(packets)
        if (first or b"").strip() != b"version 2":
            raise failure(self._url, "its server does not speak version 2 of git's protocol; clone it in a RUN step")
        while (line := await anext(packets)) is not None:
            if line.strip() == b"object-format=sha256":
                raise failure(self._url, "its objects are named by SHA-256; clone it in a RUN step")

    async def _ask(self, command: str, arguments: Sequence[str]) -> AsyncGenerator[bytes]:
        body = (
            _packet(f"command={command}\n") + b"0001" + b"".join(_packet(f"{each}\n") for each in arguments) + b"0000"
        )
        if (parts := urlsplit(self._url)).scheme == "git":
            async with self._web.connected(self._url) as stream, aclosing(self._packets(_pieces(stream))) as packets:
                await stream.write(
                    _packet(f"git-upload-pack {unquote(parts.path)}\0host={parts.netloc}\0\0version=2\0")
                )
                await self._read_greeting(packets)
                await stream.write(body)
                while (packet := await anext(packets)) is not None:
                    yield packet
            return
        if not self._base:
            start = self._url.rstrip("/") + "/info/refs?service=git-upload-pack"
            async with (
                self._web.request(start, self._headers) as answer,
                aclosing(self._packets(answer.body)) as packets,
            ):
                await self._read_greeting(packets)
            self._base = answer.url.rpartition("/info/refs")[0] or self._url
            if not is_same_site(self._base, self._url):
                self._headers.pop("authorization", None)
        headers = self._headers | {"content-type": b"application/x-git-upload-pack-request"}
        async with (
            self._web.request(f"{self._base}/git-upload-pack", headers, body) as answer,
            aclosing(self._packets(answer.body)) as packets,
        ):
            while (packet := await anext(packets)) is not None:
                yield packet

    async def find(self, ref: str) -> tuple[str, str, str]:
        """Return a ref's full name, the ID of its object, and that of its commit, which differ for an annotated tag."""
        if COMMIT_ID.fullmatch(ref):
            return "HEAD", ref, ref
        names = [ref, f"refs/heads/{ref}", f"refs/tags/{ref}", f"refs/{ref}"] if ref else ["HEAD"]
        found = {}
        async with aclosing(self._ask("ls-refs", ["peel", *(f"ref-prefix {name}" for name in names)])) as lines:
            async for line in lines:
                listed = re.fullmatch(
                    r"([0-9a-f]{40}) (\S+)(?: peeled:([0-9a-f]{40}))?\n?", line.decode(errors="replace")
                )
                if listed and listed[2] in names:
                    found[listed[2]] = listed[2], listed[1], listed[3] or listed[1]
        for name in filter(found.__contains__, names):
            return found[name]
        raise failure(self._url, f"it has no branch or tag {names[0]!r}; a commit needs all 40 digits of its ID")

    async def pack(self, wanted: str) -> AsyncGenerator[bytes]:
        """Yield a pack with one commit and its files."""
        async with aclosing(
            self._ask("fetch", [f"want {wanted}", "deepen 1", "ofs-delta", "no-progress", "done"])
        ) as lines:
            async for line in lines:
                if line.startswith(b"\1"):
                    yield line[1:]
