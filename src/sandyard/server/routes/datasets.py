from typing import Annotated

from fastapi import Query, Response

from sandyard.model import tree
from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.mounts import DatasetInfo, VersionInfo, VolumeInfo, VolumeRequest
from sandyard.model.names import Name
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, ChangeCall, needs, new_router, streams, takes_bytes

router = new_router("datasets and volumes")

Number = Annotated[int | None, Query(ge=1, lt=1 << 31)]


@router.post(
    "/datasets/{dataset}", response_model=DatasetInfo, status_code=201, openapi_extra=takes_bytes("A tree stream")
)
@needs(Permission.DATA)
async def create_dataset(call: ChangeCall, dataset: Name, empty: bool = False, protect: bool = False) -> Response:
    """Or its next version. An `empty` one has no version yet, and takes no body.

    With `protect`, a new one demands the token in the header Sandyard-Dataset-Token from then on.
    """
    contents, datasets = None if empty else call.pieces(), call.services.catalog.datasets
    return json_response(await datasets.create(call.change, dataset, contents, call.fleet(), protect=protect), 201)


@router.get("/datasets", response_model=Page[DatasetInfo])
@needs(Permission.READ)
async def list_datasets(call: Call) -> Response:
    return json_response(Page[DatasetInfo](items=await call.services.catalog.datasets.search(call.caller)))


@router.get("/datasets/{dataset}/versions", response_model=Page[VersionInfo])
@needs(Permission.READ)
async def list_versions(call: Call, dataset: Name) -> Response:
    """Newest first."""
    return json_response(Page[VersionInfo](items=await call.services.catalog.datasets.versions(call.caller, dataset)))


@router.get(
    "/datasets/{dataset}/tree", response_class=Response, responses=streams(tree.MEDIA_TYPE, "A tree stream, in records")
)
@needs(Permission.READ)
async def download_dataset(call: Call, dataset: Name, version: Number = None) -> Response:
    return call.tree(call.services.catalog.datasets.download(call.caller, dataset, version))


@router.delete("/datasets/{dataset}", response_model=DatasetInfo)
@needs(Permission.DATA)
async def delete_dataset(call: ChangeCall, dataset: Name, version: Number = None, force: bool = False) -> Response:
    """Or one version. With `force`, an admin needs no token."""
    return json_response(await call.services.catalog.datasets.delete(call.change, dataset, version, force=force))


@router.post("/volumes", response_model=VolumeInfo, status_code=201)
@needs(Permission.DATA)
async def create_volume(call: ChangeCall, wanted: VolumeRequest) -> Response:
    return json_response(await call.services.catalog.volumes.create(call.change, wanted, call.fleet()), 201)


@router.get("/volumes", response_model=Page[VolumeInfo])
@needs(Permission.READ)
async def list_volumes(call: Call) -> Response:
    return json_response(Page[VolumeInfo](items=await call.services.catalog.volumes.search(call.caller)))


@router.delete("/volumes/{volume}", response_model=VolumeInfo)
@needs(Permission.DATA)
async def delete_volume(call: ChangeCall, volume: Name) -> Response:
    """With its files."""
    return json_response(await call.services.catalog.volumes.delete(call.change, volume))
