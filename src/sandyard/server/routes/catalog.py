from fastapi import Response

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.catalog import Resize, SnapshotInfo, SnapshotRequest, Storage, TemplateInfo, TemplateRequest
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, ChangeCall, Wait, needs, new_router

router = new_router("templates, snapshots and storage")


@router.post("/templates", response_model=TemplateInfo, status_code=201)
@needs(Permission.IMAGES)
async def create_template(
    call: ChangeCall, wanted: TemplateRequest, wait: Wait = 30, confirm: bool = False
) -> Response:
    """Or its next revision. Answers once it is ready or has failed, or after `wait` seconds."""
    call.also_needs(Permission.CREATE)
    templates = call.services.catalog.templates
    return json_response(await templates.create(call.change, wanted, call.fleet(), wait, confirm=confirm), 201)


@router.get("/templates", response_model=Page[TemplateInfo])
@needs(Permission.READ)
async def list_templates(call: Call) -> Response:
    """Every revision."""
    return json_response(Page[TemplateInfo](items=await call.services.catalog.templates.search(call.caller)))


@router.get("/templates/{template}", response_model=TemplateInfo)
@needs(Permission.READ)
async def describe_template(call: Call, template: str, wait: Wait = 0) -> Response:
    """`template` is NAME or NAME:REVISION."""
    return json_response(await call.services.catalog.templates.describe(call.caller, template, wait))


@router.delete("/templates/{template}", response_model=TemplateInfo)
@needs(Permission.IMAGES)
async def delete_template(call: ChangeCall, template: str) -> Response:
    """One revision, or all."""
    return json_response(await call.services.catalog.templates.delete(call.change, template))


@router.post("/sandboxes/{sandbox}/snapshots", response_model=SnapshotInfo, status_code=201)
@needs(Permission.IMAGES)
async def take_snapshot(call: ChangeCall, sandbox: str, wanted: SnapshotRequest | None = None) -> Response:
    """Of its files. Its processes, secrets and mounts are not kept."""
    call.also_needs(Permission.EXEC)
    name = wanted.name if wanted else None
    return json_response(await call.services.catalog.captures.snapshot(call.change, sandbox, name, call.fleet()), 201)


@router.get("/snapshots", response_model=Page[SnapshotInfo])
@needs(Permission.READ)
async def list_snapshots(call: Call) -> Response:
    return json_response(Page[SnapshotInfo](items=await call.services.catalog.captures.search(call.caller)))


@router.delete("/snapshots/{snapshot}", response_model=SnapshotInfo)
@needs(Permission.IMAGES)
async def delete_snapshot(call: ChangeCall, snapshot: str) -> Response:
    return json_response(await call.services.catalog.captures.delete(call.change, snapshot))


@router.get("/sandboxes/{sandbox}/storage", response_model=Storage)
@needs(Permission.READ)
async def inspect_storage(call: Call, sandbox: str) -> Response:
    return json_response(await call.services.catalog.disks.inspect(call.caller, sandbox))


@router.post("/sandboxes/{sandbox}/storage", response_model=Storage)
@needs(Permission.CREATE)
async def resize_storage(call: ChangeCall, sandbox: str, wanted: Resize) -> Response:
    """It can only grow. If `status` is `pending`, send it again."""
    return json_response(await call.services.catalog.disks.resize(call.change, sandbox, wanted.disk, call.fleet()))
