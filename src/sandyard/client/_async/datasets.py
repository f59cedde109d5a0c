"""Datasets and volumes."""

import builtins
import os
from functools import partial

from sandyard.client.endpoint import request_id_or_new, segment, token_headers
from sandyard.client.receiving import Receiving
from sandyard.client.sending import LocalPath, Progress, SendingTree
from sandyard.client.wire import BrokenStreamError
from sandyard.model.errors import invalid
from sandyard.model.files import Manifest
from sandyard.model.mounts import DatasetInfo, VersionInfo, VersionRequest, VolumeInfo, VolumeRequest
from sandyard.model.units import GIB, SizeLike
from sandyard.model.validation import parse, size_of

from . import runtime
from .files import cut_short
from .transport import AsyncTransport, tree_pieces


def _located(name: str, version: int | str | None = None) -> tuple[str, int | None]:
    wanted = parse(VersionRequest, {"name": name} | ({} if version is None else {"version": version}))
    if wanted.version in ("none", "pending"):
        raise invalid(f"{wanted.version} is no version here; give a number, or leave it out")
    return f"/datasets/{segment(wanted.name)}", None if isinstance(wanted.version, str) else wanted.version


class AsyncDatasets:
    """`token_env` names the variable that holds a dataset's own token."""

    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def create(
        self,
        name: str,
        source: LocalPath | None = None,
        *,
        exclude: str | builtins.list[str] | None = None,
        token_env: str | None = None,
        on_progress: Progress | None = None,
        request_id: str | None = None,
    ) -> DatasetInfo:
        """From a folder; for a name that is there, as its next version. With no `source`, it has no version yet.

        One that is made with `token_env` demands that token from then on.
        """
        path, query = _located(name)[0], {"empty": source is None, "protect": bool(token_env)}
        how = {
            "query": query,
            "headers": token_headers(token_env),
            "request_id": request_id_or_new(request_id),
            "patient": True,
        }
        if source is None:
            return await self._transport.call(DatasetInfo, "POST", path, **how)
        sending = SendingTree(source, exclude, on_progress)
        await runtime.in_thread(sending.measure)
        if not await runtime.in_thread(lambda: os.path.isdir(os.path.expanduser(source))):
            raise invalid(f"a dataset is made from a folder; put {os.fspath(source)!r} into one")
        return await self._transport.call(
            DatasetInfo, "POST", path, content=lambda: runtime.iterate(sending.stream()), **how
        )

    async def list(self) -> builtins.list[DatasetInfo]:
        return await self._transport.pages(DatasetInfo, "/datasets", {})

    async def versions(self, name: str) -> builtins.list[VersionInfo]:
        """Newest first."""
        return await self._transport.pages(VersionInfo, f"{_located(name)[0]}/versions", {})

    async def download(
        self,
        name: str,
        local: LocalPath,
        *,
        version: int | str | None = None,
        token_env: str | None = None,
        max_size: SizeLike = 100 * GIB,
        on_progress: Progress | None = None,
    ) -> Manifest:
        """To exactly `local`, merging into a folder that is there. Nothing appears until all of it is verified."""
        path, number = _located(name, version)
        how = {"query": {"version": number}, "headers": token_headers(token_env), "patient": True}
        try:
            with Receiving(name, local, size_of(max_size, "max_size"), on_progress) as receiving:
                async with self._transport.open("GET", f"{path}/tree", **how) as answer:
                    async for piece in tree_pieces(answer):
                        await runtime.in_thread(partial(receiving.feed, piece))
                return await runtime.in_thread(receiving.publish)
        except BrokenStreamError as error:
            raise cut_short(f"the download of dataset {name}", error) from None

    async def delete(
        self,
        name: str,
        *,
        version: int | str | None = None,
        token_env: str | None = None,
        force: bool = False,
        request_id: str | None = None,
    ) -> DatasetInfo:
        """All of it, or one version. Refused while that is mounted. With `force`, an admin needs no token."""
        path, number = _located(name, version)
        if version is not None and not number:
            raise invalid("give the number of the version to delete")
        how = {"headers": token_headers(token_env), "request_id": request_id_or_new(request_id), "patient": True}
        return await self._transport.call(DatasetInfo, "DELETE", path, query={"version": number, "force": force}, **how)


class AsyncVolumes:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def create(self, name: str, *, backend: str | None = None, request_id: str | None = None) -> VolumeInfo:
        """An empty folder on one backend. Sandboxes that mount it run there."""
        body = parse(VolumeRequest, {"name": name, "backend": backend})
        return await self._transport.call(
            VolumeInfo, "POST", "/volumes", body=body, request_id=request_id_or_new(request_id)
        )

    async def list(self) -> builtins.list[VolumeInfo]:
        return await self._transport.pages(VolumeInfo, "/volumes", {})

    async def delete(self, name: str, *, request_id: str | None = None) -> VolumeInfo:
        """With its files. Refused while it is mounted."""
        how = {"request_id": request_id_or_new(request_id), "patient": True}
        return await self._transport.call(VolumeInfo, "DELETE", f"/volumes/{segment(name)}", **how)
