"""Fetches the file that an ADD names by its URL."""

import asyncio
import hashlib
import tarfile
import time
from collections.abc import AsyncIterable, Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from sandyard.images.archives import entry
from sandyard.model.units import format_size
from sandyard.server.node.builds.remotes import Download
from sandyard.server.node.builds.views import Node
from sandyard.server.node.builds.web import Response, Web, authorization, failure


@dataclass(frozen=True)
class Fetching:
    """What the fetches of one ADD share. `reserve` takes room in the store for more bytes, or raises."""

    web: Web
    secrets: Mapping[str, bytes]
    scratch: Callable[[], Path]
    reserve: Callable[[int], None]
    room: int  # in the store, when the ADD began
    holds: AsyncExitStack

    async def save(self, pieces: AsyncIterable[bytes], file: IO[bytes]) -> None:
        async for piece in pieces:
            self.reserve(len(piece))
            await asyncio.to_thread(file.write, piece)


def _modified(response: Response) -> int:
    with suppress(ValueError, OverflowError):
        return int(parsedate_to_datetime(response.headers.get("last-modified", "")).timestamp())
    return int(time.time())


class FileFetch:
    def __init__(self, source: Download, fetching: Fetching) -> None:
        self._source, self._fetching = source, fetching
        self._response: Response | None = None
        self._node: Node | None = None

    async def _answer(self) -> Response:
        if not self._response:
            url, fetching = self._source.url, self._fetching
            headers = authorization(fetching.secrets, "HTTP", f"_{urlsplit(url).hostname}")
            self._response = await fetching.holds.enter_async_context(fetching.web.request(url, headers))
        return self._response

    async def _file(self) -> Node:
        if self._node:
            return self._node
        response, path, wanted = await self._answer(), self._fetching.scratch(), self._source.checksum
        if int(response.headers.get("content-length", 0)) > (room := self._fetching.room):
            raise failure(self._source.url, f"it is larger than the {format_size(room)} that the store has room for")
        with path.open("w+b") as file:
            file.write(bytes(tarfile.BLOCKSIZE))  # or it could look compressed
            await self._fetching.save(response.body, file)
            member = entry("", mode=0o600, size=file.tell() - tarfile.BLOCKSIZE, mtime=_modified(response))
            member.offset_data = file.seek(tarfile.BLOCKSIZE)
            algorithm = (wanted or "sha256").partition(":")[0]
            found = f"{algorithm}:{(await asyncio.to_thread(hashlib.file_digest, file, algorithm)).hexdigest()}"
        if wanted not in (None, found):
            raise failure(self._source.url, f"its checksum is {found}, and --checksum says {wanted}")
        self._node = Node(member, path, found)
        return self._node

    async def version(self) -> str:
        """Return what tells this file's contents from others, with as little fetching as will do."""
        if self._source.checksum:
            return self._source.checksum
        response = await self._answer()
        if etag := response.headers.get("etag"):  # it tells apart the versions of one URL, and a redirect may move
            return f"{response.url.partition('?')[0]} {etag}"  # a signed URL's query is new each time
        return (await self._file()).sha256

    async def files(self) -> tuple[str, Node]:
        return self._source.name, await self._file()
