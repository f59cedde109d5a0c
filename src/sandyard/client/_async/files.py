"""Files in a sandbox. Relative paths start in its working folder."""

import builtins
import io
import os
import posixpath
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial
from typing import Any, Self

from sandyard.client.endpoint import RETRY_DELAYS, request_id_or_new
from sandyard.client.receiving import DEFAULT_MAX_SIZE, Receiving
from sandyard.client.sending import Data, LocalPath, Progress, Sending, SendingData, SendingTree
from sandyard.client.wire import BrokenStreamError
from sandyard.model import tree
from sandyard.model.base import Page
from sandyard.model.errors import ErrorCode, FileError, SandyardError, invalid
from sandyard.model.files import (
    Changed,
    FileEntry,
    FileEvent,
    MakeFolder,
    Manifest,
    Move,
    PathRequest,
    Remove,
    Stored,
    Written,
)
from sandyard.model.units import GIB, SizeLike, format_size
from sandyard.model.validation import parse, size_of

from . import runtime
from .transport import AsyncTransport, json_lines, tree_pieces

RemotePath = str | os.PathLike[str]


def _target(path: RemotePath, user: str | int | None) -> dict[str, Any]:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    return dict(parse(PathRequest, {"path": text, "user": user}))


def cut_short(what: str, cause: object) -> SandyardError:
    return SandyardError(ErrorCode.UNAVAILABLE, "connection_lost", f"{what} broke off ({cause})", retryable=True)


class AsyncWatch:
    """Yields each change, from the moment that `watch` returned until it is closed."""

    def __init__(self, lines: AsyncGenerator[dict[str, Any]]) -> None:
        self._lines = lines

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        async for line in self._lines:
            if line["type"] == "change":
                return FileEvent.model_validate(line["event"])
        raise StopAsyncIteration

    async def aclose(self) -> None:
        await self._lines.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class AsyncFiles:
    """Every call takes `user=`, to act as that user. A failure is also the matching built-in `OSError`."""

    def __init__(self, transport: AsyncTransport, sandbox_path: str) -> None:
        self._transport = transport
        self._path = f"{sandbox_path}/files"

    async def _tree(self, path: RemotePath, user: str | int | None, *, file_only: bool) -> AsyncGenerator[bytes]:
        query = _target(path, user) | {"file_only": file_only}
        async with self._transport.open("GET", f"{self._path}/tree", query=query) as response:
            async for piece in tree_pieces(response):
                yield piece

    async def _items(self, path: RemotePath, user: str | int | None, *, file_only: bool) -> AsyncGenerator[tree.Item]:
        decoder = tree.TreeDecoder()
        try:
            async with runtime.closing(self._tree(path, user, file_only=file_only)) as pieces:
                async for piece in pieces:
                    for item in decoder.feed(piece):
                        yield item
        except BrokenStreamError as error:
            raise cut_short(f"reading {os.fspath(path)!r}", error) from None
        decoder.close()

    async def stream(self, path: RemotePath, *, user: str | int | None = None) -> AsyncGenerator[bytes]:
        """Yields a file's bytes piece by piece. Raises at the end if they were not all there, or not right."""
        async with runtime.closing(self._items(path, user, file_only=True)) as items:
            async for item in items:
                if isinstance(item, bytes):
                    yield item

    async def read(self, path: RemotePath, *, user: str | int | None = None, max_size: SizeLike = 2 * GIB) -> bytes:
        """The whole file, in memory. For a large one use `download` or `stream`."""
        contents, limit = io.BytesIO(), size_of(max_size, "max_size")
        async with runtime.closing(self.stream(path, user=user)) as pieces:
            async for piece in pieces:
                if contents.tell() + len(piece) > limit:
                    message = f"{os.fspath(path)!r} is larger than {format_size(limit)}; download it, or raise max_size"
                    raise invalid(message, "too_large")
                contents.write(piece)
        return contents.getvalue()

    async def read_text(
        self, path: RemotePath, encoding: str = "utf-8", errors: str = "strict", *, user: str | int | None = None
    ) -> str:
        return (await self.read(path, user=user)).decode(encoding, errors)

    async def _put(
        self, sending: Sending, path: RemotePath, user: str | int | None, request_id: str, *, repeatable: bool = True
    ) -> Manifest:
        def content() -> AsyncIterator[bytes]:
            return runtime.iterate(sending.stream())

        query = _target(path, user)
        options = {"query": query, "content": content, "request_id": request_id, "repeatable": repeatable}
        stored = await self._transport.call(Stored, "PUT", f"{self._path}/tree", **options)
        return sending.manifest(query["path"], stored.digest, replayed=stored.replayed)

    async def write(
        self,
        path: RemotePath,
        data: Data,
        *,
        mode: int | None = None,
        user: str | int | None = None,
        request_id: str | None = None,
    ) -> Written:
        """Writes bytes, text or an open file, making missing folders. The file appears only when whole.

        A file that is replaced keeps its mode and owner unless `mode` is given.
        """
        request_id = request_id_or_new(request_id)
        sending = SendingData(data, posixpath.basename(_target(path, user)["path"]), mode)
        manifest = await self._put(sending, path, user, request_id, repeatable=sending.repeatable)
        sums = {"size": manifest.size, "sha256": manifest.items[0].sha256}
        return Written.model_validate(
            {"path": manifest.destination, "request_id": request_id, "replayed": manifest.replayed} | sums
        )

    async def upload(
        self,
        local: LocalPath,
        remote: RemotePath,
        *,
        exclude: str | Sequence[str] | None = None,
        user: str | int | None = None,
        on_progress: Progress | None = None,
        request_id: str | None = None,
    ) -> Manifest:
        """Copies a file or a folder to exactly `remote`, merging into a folder that is there.

        `exclude` takes patterns as in .gitignore. `on_progress` gets the bytes sent so far.
        """
        sending = SendingTree(local, exclude, on_progress)
        await runtime.in_thread(sending.measure)
        try:
            return await self._put(sending, remote, user, request_id_or_new(request_id))
        except FileError as error:
            if error.sandbox_id is None:  # a local file failed midway, and those before it may have arrived
                error.effect = "unknown"
            raise

    async def download(
        self,
        remote: RemotePath,
        local: LocalPath,
        *,
        user: str | int | None = None,
        max_size: SizeLike = DEFAULT_MAX_SIZE,
        on_progress: Progress | None = None,
    ) -> Manifest:
        """Copies a file or a folder to exactly `local`, merging into a folder that is there.

        Nothing appears until all of it has arrived and been verified.
        """
        source, cause = _target(remote, user)["path"], None
        for delay in RETRY_DELAYS[:3]:
            await runtime.sleep(delay)
            try:
                with Receiving(source, local, size_of(max_size, "max_size"), on_progress) as receiving:
                    async with runtime.closing(self._tree(source, user, file_only=False)) as pieces:
                        async for piece in pieces:
                            await runtime.in_thread(partial(receiving.feed, piece))
                    return await runtime.in_thread(receiving.publish)
            except BrokenStreamError as error:
                cause = error
        raise cut_short(f"the download of {source!r}", cause)

    async def checksums(self, path: RemotePath, *, user: str | int | None = None) -> dict[str, str]:
        """The SHA-256 of each file in a folder, by its path there; of a single file, under "". It reads them all."""
        found, names = {}, list[str]()
        async with runtime.closing(self._items(path, user, file_only=False)) as items:
            async for item in items:
                if isinstance(item, tree.Entry) and item.depth:
                    names[item.depth - 1 :] = [os.fsdecode(item.name)]
                elif isinstance(item, tree.FileEnd):
                    found["/".join(names)] = item.sha256
        return found

    async def stat(self, path: RemotePath, *, user: str | int | None = None) -> FileEntry:
        """Of a link itself, not of what it points at."""
        return await self._transport.call(FileEntry, "GET", f"{self._path}/stat", query=_target(path, user))

    async def list(
        self, path: RemotePath = ".", *, limit: int | None = None, user: str | int | None = None
    ) -> builtins.list[FileEntry]:
        """A folder's entries, by name."""
        query = _target(path, user) | {"limit": limit}
        return (await self._transport.call(Page[FileEntry], "GET", f"{self._path}/list", query=query)).items

    async def find(
        self, name: str, path: RemotePath = ".", *, limit: int | None = None, user: str | int | None = None
    ) -> builtins.list[FileEntry]:
        """Entries at any depth below `path` whose name matches a glob, such as `*.py`."""
        query = _target(path, user) | {"name": name, "limit": limit}
        return (await self._transport.call(Page[FileEntry], "GET", f"{self._path}/find", query=query)).items

    async def _change(self, route: str, body: PathRequest, request_id: str | None) -> None:
        request_id = request_id_or_new(request_id)
        await self._transport.call(
            Changed, "POST", f"{self._path}/{route}", body=body, request_id=request_id, patient=True
        )

    async def mkdir(
        self, path: RemotePath, *, mode: int = 0o755, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Makes missing parents too. A folder that is there is no error."""
        await self._change("mkdir", parse(MakeFolder, _target(path, user) | {"mode": mode}), request_id)

    async def move(
        self,
        source: RemotePath,
        destination: RemotePath,
        *,
        user: str | int | None = None,
        request_id: str | None = None,
    ) -> None:
        """Moves to exactly `destination`, replacing a file there and making missing folders."""
        body = parse(Move, _target(source, user) | {"destination": _target(destination, user)["path"]})
        await self._change("move", body, request_id)

    async def remove(
        self, path: RemotePath, *, recursive: bool = False, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Removes a file, a link or an empty folder; with `recursive`, any folder."""
        await self._change("remove", parse(Remove, _target(path, user) | {"recursive": recursive}), request_id)

    async def _watch_lines(self, query: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        cause: object = "the server closed it"
        try:
            async with self._transport.open("GET", f"{self._path}/watch", query=query) as response:
                async for line in json_lines(response):
                    yield line
        except BrokenStreamError as error:
            cause = error
        raise cut_short("the watch", cause)

    @runtime.opener
    async def watch(
        self, path: RemotePath = ".", *, recursive: bool = False, user: str | int | None = None
    ) -> AsyncWatch:
        """Returns once the folder is being watched, so no later change is missed."""
        lines = self._watch_lines(_target(path, user) | {"recursive": recursive})
        await anext(lines)
        return AsyncWatch(lines)
