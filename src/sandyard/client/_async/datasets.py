"""Datasets and volumes."""

import builtins

from sandyard.client.arguments import dataset_route, token_headers
from sandyard.client.endpoint import connection_lost, segment
from sandyard.client.http import BrokenStreamError
from sandyard.client.receiving import Download
from sandyard.client.sending import DatasetUpload, LocalPath, Progress
from sandyard.model.errors import invalid
from sandyard.model.files import Manifest
from sandyard.model.mounts import DatasetInfo, VersionInfo, VolumeInfo, VolumeRequest
from sandyard.model.units import GIB, SizeLike
from sandyard.model.validation import parse, size_of

from . import runtime
from .files import receive_tree
from .transport import Resource


class AsyncDatasets(Resource):
    """Folders with immutable versions. `token_env` names the variable that holds a dataset's own token."""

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
        """Create a dataset, or its next version, from a folder. With no `source`, it has no version yet.

        A dataset that is created with `token_env` requires that token from then on.
        """
        path, _ = dataset_route(name)
        query = {"empty": source is None, "protect": bool(token_env)}
        options = {"query": query, "headers": token_headers(token_env), "no_timeout": True}
        if source is not None:
            sending = DatasetUpload(source, exclude, on_progress)
            await runtime.in_thread(sending.measure)
            options["content"] = sending.stream
        return await self._transport.change(DatasetInfo, "POST", path, request_id, **options)

    async def list(self) -> builtins.list[DatasetInfo]:
        return await self._transport.pages(DatasetInfo, "/datasets")

    async def versions(self, name: str) -> builtins.list[VersionInfo]:
        """List a dataset's versions, newest first."""
        return await self._transport.pages(VersionInfo, f"{dataset_route(name)[0]}/versions")

    async def download(
        self,
        name: str,
        local: LocalPath,
        *,
        version: int | str | None = None,
        token_env: str | None = None,
        max_size: SizeLike = 100 * GIB,
        on_progress: Progress | None = None,
        unsafe_links: bool = False,
    ) -> Manifest:
        """Copy a version to exactly `local`, merging into an existing folder. Nothing appears until it is verified.

        Links that can lead outside `local` are left out, and named in `left_out`, unless `unsafe_links` is set.
        """
        limit = size_of(max_size, "max_size")
        path, number = dataset_route(name, version)
        options = {"query": {"version": number, "details": True}, "headers": token_headers(token_env)}
        download = Download(name, local, limit, on_progress, unsafe_links=unsafe_links, details=True)
        try:
            return await receive_tree(self._transport, path, download, no_timeout=True, **options)
        except BrokenStreamError as error:
            raise connection_lost(f"the download of dataset {name}", error) from None

    async def delete(
        self,
        name: str,
        *,
        version: int | str | None = None,
        token_env: str | None = None,
        force: bool = False,
        request_id: str | None = None,
    ) -> DatasetInfo:
        """Delete a dataset or one version, unless it is mounted. With `force`, an admin needs no token."""
        path, number = dataset_route(name, version)
        if version is not None and not number:
            raise invalid("give the number of the version to delete")
        options = {"query": {"version": number, "force": force}, "headers": token_headers(token_env)}
        return await self._transport.change(DatasetInfo, "DELETE", path, request_id, no_timeout=True, **options)


class AsyncVolumes(Resource):
    async def create(self, name: str, *, backend: str | None = None, request_id: str | None = None) -> VolumeInfo:
        """Create an empty volume on one backend. Sandboxes that mount it run on that backend."""
        body = parse(VolumeRequest, {"name": name, "backend": backend})
        return await self._transport.change(VolumeInfo, "POST", "/volumes", request_id, body=body)

    async def list(self) -> builtins.list[VolumeInfo]:
        return await self._transport.pages(VolumeInfo, "/volumes")

    async def delete(self, name: str, *, request_id: str | None = None) -> VolumeInfo:
        """Delete a volume and all its files. This is refused while it is mounted."""
        path = f"/volumes/{segment(name)}"
        return await self._transport.change(VolumeInfo, "DELETE", path, request_id, no_timeout=True)
