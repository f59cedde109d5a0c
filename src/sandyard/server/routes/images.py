from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.catalog import CommitRequest
from sandyard.model.image import ImageInfo, ImageName, ImageRequest, Progress, Reference
from sandyard.model.validation import Arch
from sandyard.server.responses import JSON_LINES, Stream, json_line, json_response
from sandyard.server.routes.common import Call, ChangeCall, needs, new_router, streams, takes_bytes

router = new_router("images")

_TAR = "application/x-tar"


@router.post(
    "/images/pull",
    response_class=Response,
    responses=streams(JSON_LINES, "Lines of type `progress` and `heartbeat`, and last `end` or `error`"),
)
@needs(Permission.IMAGES)
async def pull_image(call: ChangeCall, wanted: ImageRequest) -> Response:
    """Asks the registry even if the image is here. The pull stops when nobody waits for it."""
    steps = call.services.catalog.images.pull(call.change, Reference.parse(wanted.name), wanted.arch, call.fleet())

    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(steps):
            async for step in steps:
                yield (
                    json_line("progress", progress=step) if isinstance(step, Progress) else json_line("end", image=step)
                )

    return call.json_lines(lines())


@router.post("/images/import", response_model=ImageInfo, status_code=201, openapi_extra=takes_bytes("A tar archive"))
@needs(Permission.IMAGES)
async def import_image(call: ChangeCall, name: ImageName | None = None, arch: Arch | None = None) -> Response:
    """The body is a `docker save` archive, an OCI layout or a root file system, as a tar archive."""
    reference = Reference.parse(name) if name else None
    added = await call.services.catalog.images.add_archive(call.change, call.pieces(), reference, arch, call.fleet())
    return json_response(added, 201)


@router.post(
    "/images/build",
    response_class=Response,
    responses=streams(JSON_LINES, "Lines of type `log` and `heartbeat`, and last `end` or `error`"),
    openapi_extra=takes_bytes("A line of JSON, with `name` and `dockerfile`; then the context, as a tree stream"),
)
@needs(Permission.IMAGES)
async def build_image(call: ChangeCall, confirm: bool = False) -> Response:
    """Its steps run in sandboxes of the caller's. The build stops when nobody waits for it."""
    call.also_needs(Permission.CREATE, Permission.EXEC)
    steps = call.services.catalog.builds.build(call.change, call.pieces(), call.fleet(), confirm=confirm)

    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(steps):
            async for step in steps:
                yield json_line("log", text=step) if isinstance(step, str) else json_line("end", image=step)

    return call.json_lines(lines())


@router.post("/sandboxes/{sandbox}/commit", response_model=ImageInfo, status_code=201)
@needs(Permission.IMAGES)
async def commit_sandbox(call: ChangeCall, sandbox: str, wanted: CommitRequest) -> Response:
    """Saves its files as an image, without its secrets and mounts."""
    call.also_needs(Permission.EXEC)
    captures = call.services.catalog.captures
    return json_response(await captures.commit(call.change, sandbox, Reference.parse(wanted.name), call.fleet()), 201)


@router.get("/images/export", response_class=Response, responses=streams(_TAR, "An archive as from `docker save`"))
@needs(Permission.READ)
async def export_image(call: Call, name: ImageName, arch: Arch | None = None) -> Response:
    """If it fails midway, the connection is cut."""
    return Stream(call.services.catalog.images.export(call.caller, Reference.parse(name), arch), _TAR)


@router.get("/images", response_model=Page[ImageInfo])
@needs(Permission.READ)
async def list_images(call: Call) -> Response:
    return json_response(await call.services.catalog.images.search(call.caller))


@router.delete("/images", response_model=Page[ImageInfo])
@needs(Permission.IMAGES)
async def delete_image(call: ChangeCall, name: ImageName) -> Response:
    """In every architecture. Answers with what was deleted."""
    return json_response(await call.services.catalog.images.delete(call.change, Reference.parse(name)))
