# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Files in a sandbox. Relative paths start in its working folder."""

import builtins
import io
import os
import posixpath
from collections.abc import Generator, Sequence
from typing import Any, Self

from sandyard.client.arguments import RemotePath, file_target
from sandyard.client.endpoint import RETRY_DELAYS, connection_lost, request_id_or_new
from sandyard.client.framing import TreeRecords
from sandyard.client.http import BrokenStreamError
from sandyard.client.receiving import DEFAULT_MAX_SIZE, Download
from sandyard.client.sending import Data, DataUpload, LocalPath, Progress, TreeUpload, Upload
from sandyard.model import tree
from sandyard.model.base import Input, Page
from sandyard.model.errors import FileError, invalid
from sandyard.model.files import Changed, FileEntry, FileEvent, MakeFolder, Manifest, Move, Remove, Stored, Written
from sandyard.model.units import GIB, SizeLike, format_size
from sandyard.model.validation import parse, size_of

from . import runtime
from .transport import Resource, Transport, decoded


def receive_tree(transport: Transport, path: str, download: Download, **options: Any) -> Manifest:
    with download:
        with transport.open("GET", f"{path}/tree", **options) as response:
            for piece in decoded(response, TreeRecords().feed):
                runtime.in_thread(download.feed, piece)
        return runtime.in_thread(download.publish)


class Watch:
    """An iterator over a folder's changes, from the moment that `watch` returned until it is closed."""

    def __init__(self, lines: Generator[dict[str, Any]]) -> None:
        self._lines = lines

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        for line in self._lines:
            if line["type"] == "change":
                return FileEvent.model_validate(line["event"])
        raise StopIteration

    def close(self) -> None:
        self._lines.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Files(Resource):
    """A sandbox's files. Every call can act as a `user`. A failure is also the matching built-in `OSError`."""

    def _items(self, path: RemotePath, user: str | int | None, *, file_only: bool) -> Generator[tree.Item]:
        query = file_target(path, user) | {"file_only": file_only}
        decoder = tree.TreeDecoder()
        try:
            with self._transport.open("GET", f"{self._path}/tree", query=query) as response:
                for piece in decoded(response, TreeRecords().feed):
                    yield from decoder.feed(piece)
        except BrokenStreamError as error:
            raise connection_lost(f"reading {os.fspath(path)!r}", error) from None
        decoder.close()

    def stream(self, path: RemotePath, *, user: str | int | None = None) -> Generator[bytes]:
        """Yield a file's bytes piece by piece. Raise at the end if they were incomplete or corrupt."""
        with runtime.closing(self._items(path, user, file_only=True)) as items:
            for item in items:
                if isinstance(item, bytes):
                    yield item

    def read(self, path: RemotePath, *, user: str | int | None = None, max_size: SizeLike = 2 * GIB) -> bytes:
        """Read a whole file into memory. For a large one, use `download` or `stream`."""
        contents = io.BytesIO()
        limit = size_of(max_size, "max_size")
        with runtime.closing(self.stream(path, user=user)) as pieces:
            for piece in pieces:
                if contents.tell() + len(piece) > limit:
                    message = f"{os.fspath(path)!r} is larger than {format_size(limit)}; download it, or raise max_size"
                    raise invalid(message, "too_large")
                contents.write(piece)
        return contents.getvalue()

    def read_text(
        self, path: RemotePath, encoding: str = "utf-8", errors: str = "strict", *, user: str | int | None = None
    ) -> str:
        return (self.read(path, user=user)).decode(encoding, errors)

    def _put(self, sending: Upload, path: RemotePath, user: str | int | None, request_id: str) -> Manifest:
        query = file_target(path, user)
        options = {"query": query, "content": sending.stream, "repeatable": sending.repeatable}
        stored = self._transport.change(Stored, "PUT", f"{self._path}/tree", request_id, **options)
        return sending.manifest(query["path"], stored.digest, replayed=stored.replayed)

    def write(
        self,
        path: RemotePath,
        data: Data,
        *,
        mode: int | None = None,
        user: str | int | None = None,
        request_id: str | None = None,
    ) -> Written:
        """Write bytes, text or an open file, creating missing folders. The file appears only when it is complete.

        A file that is replaced keeps its mode and owner unless `mode` is given.
        """
        request_id = request_id_or_new(request_id)
        sending = DataUpload(data, posixpath.basename(file_target(path, user)["path"]), mode)
        sent = self._put(sending, path, user, request_id)
        digest = sent.items[0].sha256
        assert digest
        return Written(
            path=sent.destination, size=sent.size, sha256=digest, request_id=request_id, replayed=sent.replayed
        )

    def upload(
        self,
        local: LocalPath,
        remote: RemotePath,
        *,
        exclude: str | Sequence[str] | None = None,
        user: str | int | None = None,
        on_progress: Progress | None = None,
        request_id: str | None = None,
    ) -> Manifest:
        """Copy a file or a folder to exactly `remote`, merging into an existing folder.

        `exclude` takes patterns as in .gitignore. `on_progress` is called with the number of bytes sent so far.
        """
        sending = TreeUpload(local, exclude, on_progress)
        runtime.in_thread(sending.measure)
        try:
            return self._put(sending, remote, user, request_id_or_new(request_id))
        except FileError as error:
            if error.sandbox_id is None:  # a local file failed midway, and those before it may have arrived
                error.effect = "unknown"
            raise

    def download(
        self,
        remote: RemotePath,
        local: LocalPath,
        *,
        user: str | int | None = None,
        max_size: SizeLike = DEFAULT_MAX_SIZE,
        on_progress: Progress | None = None,
        unsafe_links: bool = False,
    ) -> Manifest:
        """Copy a file or a folder to exactly `local`, merging into an existing folder.

        Nothing appears until all of it has arrived and been verified. Links that can lead outside `local` are left out,
        and named in the manifest's `left_out`, unless `unsafe_links` is set.
        """
        query: dict[str, Any] = file_target(remote, user) | {"file_only": False}
        limit = size_of(max_size, "max_size")
        cause = None
        for delay in RETRY_DELAYS[:3]:
            runtime.sleep(delay)
            try:
                download = Download(query["path"], local, limit, on_progress, unsafe_links=unsafe_links)
                return receive_tree(self._transport, self._path, download, query=query)
            except BrokenStreamError as error:
                cause = error
        raise connection_lost(f"the download of {query['path']!r}", cause)

    def checksums(self, path: RemotePath, *, user: str | int | None = None) -> dict[str, str]:
        """Read every file in a folder, and return its SHA-256 by relative path. A single file's key is empty."""
        found = {}
        names: list[str] = []
        with runtime.closing(self._items(path, user, file_only=False)) as items:
            for item in items:
                if isinstance(item, tree.Entry) and item.depth:
                    names[item.depth - 1 :] = [os.fsdecode(item.name)]
                elif isinstance(item, tree.FileEnd):
                    found["/".join(names)] = item.sha256
        return found

    def stat(self, path: RemotePath, *, user: str | int | None = None) -> FileEntry:
        """Describe a file or a folder. For a link, describe the link itself."""
        return self._transport.call(FileEntry, "GET", f"{self._path}/stat", query=file_target(path, user))

    def list(
        self, path: RemotePath = ".", *, limit: int | None = None, user: str | int | None = None
    ) -> builtins.list[FileEntry]:
        """List a folder's entries, sorted by name."""
        query = file_target(path, user) | {"limit": limit}
        return (self._transport.call(Page[FileEntry], "GET", f"{self._path}/list", query=query)).items

    def find(
        self, name: str, path: RemotePath = ".", *, limit: int | None = None, user: str | int | None = None
    ) -> builtins.list[FileEntry]:
        """Find the entries at any depth below `path` whose name matches a glob, such as `*.py`."""
        query = file_target(path, user) | {"name": name, "limit": limit}
        return (self._transport.call(Page[FileEntry], "GET", f"{self._path}/find", query=query)).items

    def _change(self, route: str, body: Input, request_id: str | None) -> None:
        self._transport.change(Changed, "POST", f"{self._path}/{route}", request_id, body=body, no_timeout=True)

    def mkdir(
        self, path: RemotePath, *, mode: int = 0o755, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Create a folder and any missing parents. A folder that exists is not an error."""
        self._change("mkdir", parse(MakeFolder, file_target(path, user) | {"mode": mode}), request_id)

    def move(
        self,
        source: RemotePath,
        destination: RemotePath,
        *,
        user: str | int | None = None,
        request_id: str | None = None,
    ) -> None:
        """Move to exactly `destination`, replacing a file there and creating missing folders."""
        body = parse(Move, file_target(source, user) | {"destination": file_target(destination, user)["path"]})
        self._change("move", body, request_id)

    def remove(
        self, path: RemotePath, *, recursive: bool = False, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Remove a file, a link or an empty folder. With `recursive`, remove any folder."""
        self._change("remove", parse(Remove, file_target(path, user) | {"recursive": recursive}), request_id)

    def _watch_lines(self, query: dict[str, Any]) -> Generator[dict[str, Any]]:
        cause: object = "the server closed it"
        try:
            with self._transport.lines("GET", f"{self._path}/watch", query=query) as lines:
                yield from lines
        except BrokenStreamError as error:
            cause = error
        raise connection_lost("the watch", cause)

    @runtime.opener
    def watch(self, path: RemotePath = ".", *, recursive: bool = False, user: str | int | None = None) -> Watch:
        """Watch a folder for changes. This returns once the watch is active, so no later change is missed."""
        lines = self._watch_lines(file_target(path, user) | {"recursive": recursive})
        next(lines)
        return Watch(lines)
