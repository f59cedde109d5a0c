"""Datasets and volumes."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import Annotated

from pydantic import Field

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.mounts import DatasetInfo, VersionInfo, VolumeInfo, VolumeRequest
from sandyard.model.names import Name
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import Upload
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import CREATED, Tree

operations = Operations("datasets and volumes")

Version = Annotated[int | None, Field(ge=1, lt=1 << 31)]


@operations.add("POST /v1/datasets/{dataset}", Permission.DATA, output=CREATED, replay=Replay("dataset create", None))
async def create_dataset(
    call: Call,
    dataset: Name,
    tree: Annotated[AsyncIterable[bytes], Upload("The body is a tree stream.")],
    empty: bool = False,
    protect: bool = False,
) -> DatasetInfo:
    """Create a dataset, or the next version of one.

    An `empty` one has no version yet, and takes no body. With `protect`, a new one demands the token in the header
    Sandyard-Dataset-Token from then on.
    """
    contents = None if empty else tree
    return await call.services.datasets.create(call.context, dataset, contents, call.fleet(), protect=protect)


@operations.add("GET /v1/datasets", Permission.READ)
async def list_datasets(call: Call) -> Page[DatasetInfo]:
    """List the tenant's datasets."""
    return Page[DatasetInfo](items=await call.services.datasets.search(call.caller))


@operations.add("GET /v1/datasets/{dataset}/versions", Permission.READ)
async def list_versions(call: Call, dataset: Name) -> Page[VersionInfo]:
    """List a dataset's versions, newest first."""
    return Page[VersionInfo](items=await call.services.datasets.versions(call.caller, dataset))


@operations.add("GET /v1/datasets/{dataset}/tree", Permission.READ, output=Tree())
async def download_dataset(
    call: Call, dataset: Name, version: Version = None, details: bool = False
) -> AsyncGenerator[bytes]:
    """Download a version of a dataset, by default its newest.

    With `details`, the stream also has owners, exact times, hard links and extended attributes.
    """
    return call.services.datasets.download(call.caller, dataset, version, details=details)


@operations.add(
    "DELETE /v1/datasets/{dataset}",
    Permission.DATA,
    replay=Replay("dataset delete", lambda dataset, version: [dataset, version]),
)
async def delete_dataset(call: Call, dataset: Name, version: Version = None, force: bool = False) -> DatasetInfo:
    """Delete a dataset, or one of its versions. With `force`, an admin needs no token."""
    return await call.services.datasets.delete(call.context, dataset, version, force=force)


@operations.add("POST /v1/volumes", Permission.DATA, output=CREATED, replay=Replay("volume create"))
async def create_volume(call: Call, body: VolumeRequest) -> VolumeInfo:
    """Create a volume, which is a folder on one backend that outlives the sandboxes that mount it."""
    return await call.services.volumes.create(call.context, body, call.fleet())


@operations.add("GET /v1/volumes", Permission.READ)
async def list_volumes(call: Call) -> Page[VolumeInfo]:
    """List the tenant's volumes."""
    return Page[VolumeInfo](items=await call.services.volumes.search(call.caller))


@operations.add("DELETE /v1/volumes/{volume}", Permission.DATA, replay=Replay("volume delete"))
async def delete_volume(call: Call, volume: Name) -> VolumeInfo:
    """Delete a volume and all its files."""
    return await call.services.volumes.delete(call.context, volume)
