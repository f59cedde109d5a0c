# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Files in a sandbox. Relative paths start in its working folder."""

import builtins
import io
import os
import posixpath
from collections.abc import Generator, Iterator, Sequence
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
from .transport import Transport, json_lines, tree_pieces

RemotePath = str | os.PathLike[str]


def _target(path: RemotePath, user: str | int | None) -> dict[str, Any]:
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    return dict(parse(PathRequest, {"path": text, "user": user}))


def cut_short(what: str, cause: object) -> SandyardError:
    return SandyardError(ErrorCode.UNAVAILABLE, "connection_lost", f"{what} broke off ({cause})", retryable=True)


class Watch:
    """Yields each change, from the moment that `watch` returned until it is closed."""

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


class Files:
    """Every call takes `user=`, to act as that user. A failure is also the matching built-in `OSError`."""

    def __init__(self, transport: Transport, sandbox_path: str) -> None:
        self._transport = transport
        self._path = f"{sandbox_path}/files"

    def _tree(self, path: RemotePath, user: str | int | None, *, file_only: bool) -> Generator[bytes]:
        query = _target(path, user) | {"file_only": file_only}
        with self._transport.open("GET", f"{self._path}/tree", query=query) as response:
            yield from tree_pieces(response)

    def _items(self, path: RemotePath, user: str | int | None, *, file_only: bool) -> Generator[tree.Item]:
        decoder = tree.TreeDecoder()
        try:
            with runtime.closing(self._tree(path, user, file_only=file_only)) as pieces:
                for piece in pieces:
                    yield from decoder.feed(piece)
        except BrokenStreamError as error:
            raise cut_short(f"reading {os.fspath(path)!r}", error) from None
        decoder.close()

    def stream(self, path: RemotePath, *, user: str | int | None = None) -> Generator[bytes]:
        """Yields a file's bytes piece by piece. Raises at the end if they were not all there, or not right."""
        with runtime.closing(self._items(path, user, file_only=True)) as items:
            for item in items:
                if isinstance(item, bytes):
                    yield item

    def read(self, path: RemotePath, *, user: str | int | None = None, max_size: SizeLike = 2 * GIB) -> bytes:
        """The whole file, in memory. For a large one use `download` or `stream`."""
        contents, limit = io.BytesIO(), size_of(max_size, "max_size")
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

    def _put(
        self, sending: Sending, path: RemotePath, user: str | int | None, request_id: str, *, repeatable: bool = True
    ) -> Manifest:
        def content() -> Iterator[bytes]:
            return runtime.iterate(sending.stream())

        query = _target(path, user)
        options = {"query": query, "content": content, "request_id": request_id, "repeatable": repeatable}
        stored = self._transport.call(Stored, "PUT", f"{self._path}/tree", **options)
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
        """Writes bytes, text or an open file, making missing folders. The file appears only when whole.

        A file that is replaced keeps its mode and owner unless `mode` is given.
        """
        request_id = request_id_or_new(request_id)
        sending = SendingData(data, posixpath.basename(_target(path, user)["path"]), mode)
        manifest = self._put(sending, path, user, request_id, repeatable=sending.repeatable)
        sums = {"size": manifest.size, "sha256": manifest.items[0].sha256}
        return Written.model_validate(
            {"path": manifest.destination, "request_id": request_id, "replayed": manifest.replayed} | sums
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
        """Copies a file or a folder to exactly `remote`, merging into a folder that is there.

        `exclude` takes patterns as in .gitignore. `on_progress` gets the bytes sent so far.
        """
        sending = SendingTree(local, exclude, on_progress)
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
    ) -> Manifest:
        """Copies a file or a folder to exactly `local`, merging into a folder that is there.

        Nothing appears until all of it has arrived and been verified.
        """
        source, cause = _target(remote, user)["path"], None
        for delay in RETRY_DELAYS[:3]:
            runtime.sleep(delay)
            try:
                with Receiving(source, local, size_of(max_size, "max_size"), on_progress) as receiving:
                    with runtime.closing(self._tree(source, user, file_only=False)) as pieces:
                        for piece in pieces:
                            runtime.in_thread(partial(receiving.feed, piece))
                    return runtime.in_thread(receiving.publish)
            except BrokenStreamError as error:
                cause = error
        raise cut_short(f"the download of {source!r}", cause)

    def checksums(self, path: RemotePath, *, user: str | int | None = None) -> dict[str, str]:
        """The SHA-256 of each file in a folder, by its path there; of a single file, under "". It reads them all."""
        found, names = {}, list[str]()
        with runtime.closing(self._items(path, user, file_only=False)) as items:
            for item in items:
                if isinstance(item, tree.Entry) and item.depth:
                    names[item.depth - 1 :] = [os.fsdecode(item.name)]
                elif isinstance(item, tree.FileEnd):
                    found["/".join(names)] = item.sha256
        return found

    def stat(self, path: RemotePath, *, user: str | int | None = None) -> FileEntry:
        """Of a link itself, not of what it points at."""
        return self._transport.call(FileEntry, "GET", f"{self._path}/stat", query=_target(path, user))

    def list(
        self, path: RemotePath = ".", *, limit: int | None = None, user: str | int | None = None
    ) -> builtins.list[FileEntry]:
        """A folder's entries, by name."""
        query = _target(path, user) | {"limit": limit}
        return (self._transport.call(Page[FileEntry], "GET", f"{self._path}/list", query=query)).items

    def find(
        self, name: str, path: RemotePath = ".", *, limit: int | None = None, user: str | int | None = None
    ) -> builtins.list[FileEntry]:
        """Entries at any depth below `path` whose name matches a glob, such as `*.py`."""
        query = _target(path, user) | {"name": name, "limit": limit}
        return (self._transport.call(Page[FileEntry], "GET", f"{self._path}/find", query=query)).items

    def _change(self, route: str, body: PathRequest, request_id: str | None) -> None:
        request_id = request_id_or_new(request_id)
        self._transport.call(Changed, "POST", f"{self._path}/{route}", body=body, request_id=request_id, patient=True)

    def mkdir(
        self, path: RemotePath, *, mode: int = 0o755, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Makes missing parents too. A folder that is there is no error."""
        self._change("mkdir", parse(MakeFolder, _target(path, user) | {"mode": mode}), request_id)

    def move(
        self,
        source: RemotePath,
        destination: RemotePath,
        *,
        user: str | int | None = None,
        request_id: str | None = None,
    ) -> None:
        """Moves to exactly `destination`, replacing a file there and making missing folders."""
        body = parse(Move, _target(source, user) | {"destination": _target(destination, user)["path"]})
        self._change("move", body, request_id)

    def remove(
        self, path: RemotePath, *, recursive: bool = False, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Removes a file, a link or an empty folder; with `recursive`, any folder."""
        self._change("remove", parse(Remove, _target(path, user) | {"recursive": recursive}), request_id)

    def _watch_lines(self, query: dict[str, Any]) -> Generator[dict[str, Any]]:
        cause: object = "the server closed it"
        try:
            with self._transport.open("GET", f"{self._path}/watch", query=query) as response:
                yield from json_lines(response)
        except BrokenStreamError as error:
            cause = error
        raise cut_short("the watch", cause)

    @runtime.opener
    def watch(self, path: RemotePath = ".", *, recursive: bool = False, user: str | int | None = None) -> Watch:
        """Returns once the folder is being watched, so no later change is missed."""
        lines = self._watch_lines(_target(path, user) | {"recursive": recursive})
        next(lines)
        return Watch(lines)
