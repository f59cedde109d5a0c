from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Response

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.image import ImageInfo, ImageName, ImageRequest, Progress, Reference
from sandyard.model.validation import Arch
from sandyard.server.responses import JSON_LINES, json_line, json_response
from sandyard.server.routes.common import Call, ChangeCall, needs, new_router, streams, takes_bytes

router = new_router("images")


@router.post(
    "/images/pull",
    response_class=Response,
    responses=streams(JSON_LINES, "Lines of type `progress` and `heartbeat`, and last `end` or `error`"),
)
@needs(Permission.IMAGES)
async def pull_image(call: ChangeCall, wanted: ImageRequest) -> Response:
    """Asks the registry even if the image is here. The pull stops when nobody waits for it."""
    steps = call.services.images.pull(call.change, Reference.parse(wanted.name), wanted.arch, call.fleet())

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
    added = await call.services.images.add_archive(call.change, call.pieces(), reference, arch, call.fleet())
    return json_response(added, 201)


@router.get("/images", response_model=Page[ImageInfo])
@needs(Permission.READ)
async def list_images(call: Call) -> Response:
    return json_response(await call.services.images.search(call.caller))


@router.delete("/images", response_model=Page[ImageInfo])
@needs(Permission.IMAGES)
async def delete_image(call: ChangeCall, name: ImageName) -> Response:
    """In every architecture. Answers with what was deleted."""
    return json_response(await call.services.images.delete(call.change, Reference.parse(name)))
