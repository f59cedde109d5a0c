"""The server's store of images."""

import builtins
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, Unpack

from sandyard.client import archiving, sending
from sandyard.client.arguments import login_route, read_secret
from sandyard.client.context import open_build
from sandyard.client.endpoint import RETRY_DELAYS, connection_lost, request_id_or_new, segment
from sandyard.client.http import BrokenStreamError
from sandyard.model.base import Page
from sandyard.model.catalog import BuildOptions, CommitRequest, ImageDryRun, build_head
from sandyard.model.errors import invalid
from sandyard.model.image import ImageInfo, ImageRequest, LoginInfo, LoginRequest, Progress
from sandyard.model.image_details import ImageDetails
from sandyard.model.secrets import as_line
from sandyard.model.validation import parse

from . import runtime
from .transport import Resource


class AsyncImages(Resource):
    """The server's OCI images. `arch` defaults to that of the first backend that runs images."""

    async def _make(
        self, path: str, request_id: str | None, on_line: Callable[[dict[str, Any]], None], **options: Any
    ) -> ImageInfo:
        """Follow the progress of a pull or a build. If the stream breaks, attach again under the same request ID."""
        request_id = request_id_or_new(request_id)
        cause = "the server closed the connection"
        for delay in RETRY_DELAYS:
            await runtime.sleep(delay)
            try:
                async with self._transport.lines("POST", path, request_id=request_id, **options) as lines:
                    async for line in lines:
                        if line["type"] == "end":
                            return ImageInfo.model_validate(line["image"])
                        on_line(line)
            except BrokenStreamError as error:
                cause = str(error)
        raise self._transport.endpoint.unreachable(cause, request_id, sent=True)

    async def pull(
        self,
        name: str,
        *,
        arch: str | None = None,
        on_progress: Callable[[Progress], object] | None = None,
        request_id: str | None = None,
    ) -> ImageInfo:
        """Fetch the image that `name` refers to now. `create(image=)` also pulls, but only an image that is missing."""

        def on_line(line: dict[str, Any]) -> None:
            if line["type"] == "progress" and on_progress:
                on_progress(Progress.model_validate(line["progress"]))

        body = parse(ImageRequest, {"name": name, "arch": arch})
        return await self._make("/images/pull", request_id, on_line, body=body)

    async def import_(
        self,
        source: sending.LocalPath | BinaryIO,
        name: str | None = None,
        *,
        arch: str | None = None,
        on_progress: sending.Progress | None = None,
        request_id: str | None = None,
    ) -> ImageInfo:
        """Add a `docker save` archive, an OCI layout (an archive or a folder) or a tar archive of a root file system.

        `name` defaults to the one in the archive. `on_progress` is called with the number of bytes sent so far.
        """
        if name is not None:
            parse(ImageRequest, {"name": name})
        repeatable = archiving.is_repeatable(source)
        content = partial(archiving.read, source, on_progress)
        options = {"query": {"name": name, "arch": arch}, "content": content, "repeatable": repeatable}
        return await self._transport.change(ImageInfo, "POST", "/images/import", request_id, no_timeout=True, **options)

    async def build(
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
        """Build the Dockerfile in `context`, or `file`. Its steps have no network without `allow` or `network`.

        `secrets` maps the ID of each `RUN --mount=type=secret` to its value, or to the `Path` of a file with it.
        """
        request, files = await runtime.in_thread(open_build, context, file, name, options)
        head = build_head(request)

        def on_line(line: dict[str, Any]) -> None:
            if line["type"] == "log" and line["text"] and on_log:
                on_log(line["text"])

        upload = {"content": lambda: chain([head], files.stream()), "no_timeout": True}
        return await self._make("/images/build", request_id, on_line, query={"confirm": confirm or None}, **upload)

    async def commit(
        self, sandbox: str, name: str, *, confirm: bool = False, request_id: str | None = None
    ) -> ImageInfo:
        """Save a sandbox's files as an image, without its secrets and mounts. A billable one needs `confirm`."""
        path = f"/sandboxes/{segment(sandbox)}/commit"
        options = {"body": parse(CommitRequest, {"name": name}), "query": {"confirm": confirm or None}}
        return await self._transport.change(ImageInfo, "POST", path, request_id, no_timeout=True, **options)

    async def dry_run_commit(self, sandbox: str, name: str) -> ImageDryRun:
        """Report what `commit` would need. Raise what it would, and change nothing."""
        path = f"/sandboxes/{segment(sandbox)}/commit/dry-run"
        return await self._transport.call(ImageDryRun, "POST", path, body=parse(CommitRequest, {"name": name}))

    async def dry_run_build(
        self,
        context: sending.LocalPath,
        name: str,
        *,
        file: sending.LocalPath | None = None,
        **options: Unpack[BuildOptions],
    ) -> ImageDryRun:
        """Report where `build` would run its steps, and the most that they could cost. The context is not sent."""
        request, _ = await runtime.in_thread(open_build, context, file, name, options)
        body = request.without_secret_values().model_dump(mode="json", exclude_defaults=True)
        return await self._transport.call(ImageDryRun, "POST", "/images/build/dry-run", body=body)

    async def inspect(self, name: str, *, arch: str | None = None) -> ImageDetails:
        """Return a stored image's whole config, and its layers. This pulls nothing."""
        query = {"name": parse(ImageRequest, {"name": name}).name, "arch": arch}
        return await self._transport.call(ImageDetails, "GET", "/images/inspect", query=query)

    async def export(self, name: str, destination: sending.LocalPath | BinaryIO, *, arch: str | None = None) -> int:
        """Write an archive for `docker load`, and return its size. A file appears only when it is complete."""
        query = {"name": parse(ImageRequest, {"name": name}).name, "arch": arch}
        size = 0
        try:
            async with self._transport.open("GET", "/images/export", query=query) as response:
                with archiving.whole_file(destination) as write:
                    async for piece in response.pieces():
                        size += await runtime.in_thread(write, piece)
        except BrokenStreamError as error:
            raise connection_lost(f"the export of {name}", error) from None
        return size

    async def login(
        self,
        registry: str,
        username: str,
        *,
        from_env: str | None = None,
        from_file: sending.LocalPath | None = None,
        request_id: str | None = None,
    ) -> LoginInfo:
        """Store this tenant's login for a registry, reading the password or token from a variable or a file."""
        if (from_env is None) == (from_file is None):
            raise invalid("give the password as either a variable or a file")
        path = login_route(registry)
        value = await runtime.in_thread(read_secret, from_env or "", from_file)
        body = parse(LoginRequest, {"username": username, "password": as_line(value).decode(errors="surrogateescape")})
        return await self._transport.change(LoginInfo, "PUT", path, request_id, body=body)

    async def logins(self) -> builtins.list[LoginInfo]:
        """List this tenant's registry logins, without their passwords."""
        return await self._transport.pages(LoginInfo, "/images/logins")

    async def logout(self, registry: str, *, request_id: str | None = None) -> LoginInfo:
        return await self._transport.change(LoginInfo, "DELETE", login_route(registry), request_id)

    async def list(self) -> builtins.list[ImageInfo]:
        """List the stored images, sorted by name. A backend's own images are not among them."""
        return await self._transport.pages(ImageInfo, "/images")

    async def delete(self, name: str, *, request_id: str | None = None) -> builtins.list[ImageInfo]:
        """Delete an image in every architecture. This is refused while a sandbox uses it."""
        query = {"name": parse(ImageRequest, {"name": name}).name}
        return (await self._transport.change(Page[ImageInfo], "DELETE", "/images", request_id, query=query)).items
