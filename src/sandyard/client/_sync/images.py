# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""The server's store of images."""

import builtins
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, Unpack

from sandyard.client import archiving, sending
from sandyard.client.context import open_context
from sandyard.client.endpoint import RETRY_DELAYS, request_id_or_new, segment
from sandyard.client.wire import BrokenStreamError
from sandyard.model.base import Page
from sandyard.model.catalog import BuildOptions, BuildRequest, CommitRequest, build_head
from sandyard.model.image import ImageInfo, ImageRequest, Progress
from sandyard.model.validation import parse

from . import runtime
from .files import cut_short
from .transport import Transport, json_lines


class Images:
    """`arch` is by default that of the first backend that runs images."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def _make(
        self, path: str, request_id: str | None, on_line: Callable[[dict[str, Any]], None], **options: Any
    ) -> ImageInfo:
        """Follows the lines of a pull or a build. If they break off, the same request attaches to it again."""
        request_id, cause = request_id_or_new(request_id), "the server closed the connection"
        for delay in RETRY_DELAYS:
            runtime.sleep(delay)
            try:
                with self._transport.open("POST", path, request_id=request_id, **options) as answer:
                    for line in json_lines(answer):
                        if line["type"] == "end":
                            return ImageInfo.model_validate(line["image"])
                        on_line(line)
            except BrokenStreamError as error:
                cause = str(error)
        raise self._transport.endpoint.unreachable(cause, request_id, sent=True)

    def pull(
        self,
        name: str,
        *,
        arch: str | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        request_id: str | None = None,
    ) -> ImageInfo:
        """Fetches what the name stands for now. `create(image=)` pulls by itself, but only what is missing."""

        def on_line(line: dict[str, Any]) -> None:
            if line["type"] == "progress" and on_progress:
                on_progress(Progress.model_validate(line["progress"]))

        body = parse(ImageRequest, {"name": name, "arch": arch})
        return self._make("/images/pull", request_id, on_line, body=body)

    def import_(
        self,
        source: sending.LocalPath | BinaryIO,
        name: str | None = None,
        *,
        arch: str | None = None,
        on_progress: sending.Progress | None = None,
        request_id: str | None = None,
    ) -> ImageInfo:
        """Adds a `docker save` archive, an OCI layout (an archive or a folder) or a tar archive of a root file system.

        `name` is by default the one in the archive. `on_progress` gets the bytes sent so far.
        """

        def content() -> Iterator[bytes]:
            pieces = (
                archiving.archive_of(source) if isinstance(source, str | os.PathLike) else sending.pieces_of(source)
            )
            return runtime.iterate(archiving.counted(pieces, on_progress))

        if name is not None:
            parse(ImageRequest, {"name": name})
        return self._transport.call(
            ImageInfo,
            "POST",
            "/images/import",
            query={"name": name, "arch": arch},
            content=content,
            request_id=request_id_or_new(request_id),
            repeatable=isinstance(source, str | os.PathLike) and archiving.is_repeatable(source),
            patient=True,
        )

    def build(
        self,
        context: sending.LocalPath,
        name: str,
        *,
        file: sending.LocalPath | None = None,
        on_log: Callable[[str], object] | None = None,
        confirm: bool = False,
        request_id: str | None = None,
        **options: Unpack[BuildOptions],
    ) -> ImageInfo:
        """From the Dockerfile in `context`, or `file`. A RUN has no network without `allow` or `network`."""
        text, files = runtime.in_thread(lambda: open_context(context, file))
        given = {key: value for key, value in options.items() if value is not None}
        head = build_head(parse(BuildRequest, given | {"name": name, "dockerfile": text}))

        def on_line(line: dict[str, Any]) -> None:
            if line["type"] == "log" and line["text"] and on_log:
                on_log(line["text"])

        how = {"content": lambda: runtime.iterate(chain([head], files.stream())), "query": {"confirm": confirm or None}}
        return self._make("/images/build", request_id, on_line, patient=True, **how)

    def commit(self, sandbox: str, name: str, *, request_id: str | None = None) -> ImageInfo:
        """Saves a sandbox's files as an image, without its secrets and mounts."""
        how = {
            "body": parse(CommitRequest, {"name": name}),
            "request_id": request_id_or_new(request_id),
            "patient": True,
        }
        return self._transport.call(ImageInfo, "POST", f"/sandboxes/{segment(sandbox)}/commit", **how)

    def export(self, name: str, destination: sending.LocalPath | BinaryIO, *, arch: str | None = None) -> int:
        """Writes an archive that `docker load` reads, and returns its size. A file appears only when whole."""
        query, size = {"name": parse(ImageRequest, {"name": name}).name, "arch": arch}, 0
        try:
            with self._transport.open("GET", "/images/export", query=query) as answer:
                with archiving.whole_file(destination) as write:
                    for piece in answer.pieces():
                        size += runtime.in_thread(partial(write, piece))
        except BrokenStreamError as error:
            raise cut_short(f"the export of {name}", error) from None
        return size

    def list(self) -> builtins.list[ImageInfo]:
        """By name. A backend's own images are not among them."""
        return self._transport.pages(ImageInfo, "/images", {})

    def delete(self, name: str, *, request_id: str | None = None) -> builtins.list[ImageInfo]:
        """In every architecture. Refused while a sandbox uses it."""
        query, request_id = {"name": parse(ImageRequest, {"name": name}).name}, request_id_or_new(request_id)
        return (self._transport.call(Page[ImageInfo], "DELETE", "/images", query=query, request_id=request_id)).items
