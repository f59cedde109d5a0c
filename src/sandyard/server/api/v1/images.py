"""Pulling, importing, building and deleting images, and logins for registries."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import Annotated

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.catalog import BuildRequest, CommitRequest, ImageDryRun
from sandyard.model.image import (
    ImageInfo,
    ImageName,
    ImageRequest,
    LoginInfo,
    LoginRequest,
    Progress,
    Reference,
    RegistryName,
)
from sandyard.model.image_details import ImageDetails
from sandyard.model.lines import ImageEndLine, LogLine, ProgressLine
from sandyard.model.validation import Arch
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import Confirm, Upload
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import CREATED, Bytes, Lines, mapped
from sandyard.server.control.idempotency import result_of
from sandyard.server.node.builds import service as builds
from sandyard.server.store.idempotency import IdempotencyRecord

operations = Operations("images")


def _replayed_end(image: ImageInfo) -> ImageEndLine:
    return ImageEndLine(image=image.model_copy(update={"replayed": True}))


async def _pulled_before(earlier: IdempotencyRecord) -> ImageEndLine:
    return _replayed_end(ImageInfo.model_validate(result_of(earlier)))


@operations.add(
    "POST /v1/images/pull",
    Permission.IMAGES,
    output=Lines("`progress` lines come first, and last an `end` or an `error`.", kinds=(ProgressLine, ImageEndLine)),
    replay=Replay("image pull", lambda body: [str(Reference.parse(body.name)), body.arch], _pulled_before),
)
async def pull_image(call: Call, body: ImageRequest) -> AsyncGenerator[ProgressLine | ImageEndLine]:
    """Pull an image from its registry, even if it is here. The pull stops when nobody waits for it."""
    steps = call.services.images.pull(call.context, Reference.parse(body.name), body.arch, call.fleet())
    return mapped(
        lambda step: ProgressLine(progress=step) if isinstance(step, Progress) else ImageEndLine(image=step), steps
    )


@operations.add("POST /v1/images/import", Permission.IMAGES, output=CREATED, replay=Replay("image import", None))
async def import_image(
    call: Call,
    archive: Annotated[AsyncIterable[bytes], Upload("The body is a tar archive, which may be compressed.")],
    name: ImageName | None = None,
    arch: Arch | None = None,
) -> ImageInfo:
    """Add an image from a `docker save` archive, an OCI layout or a root file system."""
    reference = Reference.parse(name) if name else None
    return await call.services.images.add_archive(call.context, archive, reference, arch, call.fleet())


async def _built_before(call: Call, earlier: IdempotencyRecord) -> ImageEndLine:
    return _replayed_end(builds.result_of_build(earlier, call.services.database.node))


@operations.add(
    "POST /v1/images/build",
    Permission.IMAGES,
    Permission.CREATE,
    Permission.EXEC,
    output=Lines("`log` lines come first, and last an `end` or an `error`.", kinds=(LogLine, ImageEndLine)),
    replay=Replay(builds.KIND, None, _built_before),
)
async def build_image(
    call: Call,
    contents: Annotated[
        AsyncIterable[bytes],
        Upload("The body is a line of JSON with `name` and `dockerfile`, and then the context as a tree stream."),
    ],
    confirm: Confirm = False,
) -> AsyncGenerator[LogLine | ImageEndLine]:
    """Build an image from a Dockerfile.

    Its steps run in sandboxes of the caller's. The build stops when nobody waits for it.
    """
    steps = call.services.builds.build(call.context, contents, call.fleet(), confirm=confirm)
    return mapped(lambda step: LogLine(text=step) if isinstance(step, str) else ImageEndLine(image=step), steps)


@operations.add(
    "POST /v1/sandboxes/{sandbox}/commit",
    Permission.IMAGES,
    Permission.EXEC,
    output=CREATED,
    replay=Replay("image commit", lambda sandbox, body: [sandbox, str(Reference.parse(body.name))]),
)
async def commit_sandbox(call: Call, sandbox: str, body: CommitRequest, confirm: Confirm = False) -> ImageInfo:
    """Save a sandbox's files as an image, without its secrets and mounts."""
    name = Reference.parse(body.name)
    return await call.services.snapshots.commit(call.context, sandbox, name, call.fleet(), confirm=confirm)


@operations.add("POST /v1/sandboxes/{sandbox}/commit/dry-run", Permission.IMAGES, Permission.EXEC)
async def dry_run_commit(call: Call, sandbox: str, body: CommitRequest) -> ImageDryRun:
    """Say what a commit would need, or give the error that it would get. This changes nothing."""
    return await call.services.snapshots.dry_run_commit(call.caller, sandbox, Reference.parse(body.name), call.fleet())


@operations.add("POST /v1/images/build/dry-run", Permission.IMAGES, Permission.CREATE, Permission.EXEC)
async def dry_run_build(call: Call, body: BuildRequest) -> ImageDryRun:
    """Say where a build's steps would run, and the most that they could cost. This changes nothing.

    The Dockerfile is read, but neither its context nor its base images are looked at.
    """
    return await call.services.builds.dry_run(call.caller, body, call.fleet())


@operations.add(
    "GET /v1/images/export",
    Permission.READ,
    output=Bytes("The answer is an archive as `docker save` writes it.", "application/x-tar"),
)
async def export_image(call: Call, name: ImageName, arch: Arch | None = None) -> AsyncGenerator[bytes]:
    """Download an image. If that fails midway, the connection is cut."""
    return call.services.images.export(call.caller, Reference.parse(name), arch)


@operations.add("GET /v1/images/inspect", Permission.READ)
async def inspect_image(call: Call, name: ImageName, arch: Arch | None = None) -> ImageDetails:
    """Return a stored image's whole config, and its layers. This pulls nothing."""
    return await call.services.images.inspect(call.caller, Reference.parse(name), arch)


def _same_login(call: Call, registry: str, body: LoginRequest) -> list[object]:
    return [registry, body.username, call.services.vault.fingerprint(body.password)]


@operations.add("PUT /v1/images/logins/{registry}", Permission.SECRETS, replay=Replay("image login", _same_login))
async def set_login(call: Call, registry: RegistryName, body: LoginRequest) -> LoginInfo:
    """Store the login that the tenant's pulls from a registry use. No operation gives a password back."""
    return await call.services.logins.set(call.context, registry, body)


@operations.add("GET /v1/images/logins", Permission.READ)
async def list_logins(call: Call) -> Page[LoginInfo]:
    """List the tenant's logins for registries, without their passwords."""
    return Page[LoginInfo](items=await call.services.logins.search(call.caller.tenant))


@operations.add("DELETE /v1/images/logins/{registry}", Permission.SECRETS, replay=Replay("image logout"))
async def delete_login(call: Call, registry: RegistryName) -> LoginInfo:
    """Delete a login. The images that were pulled with it stay."""
    return await call.services.logins.delete(call.context, registry)


@operations.add("GET /v1/images", Permission.READ)
async def list_images(call: Call) -> Page[ImageInfo]:
    """List the tenant's images."""
    return await call.services.images.search(call.caller)


async def _deleted_before(earlier: IdempotencyRecord) -> Page[ImageInfo]:
    return Page[ImageInfo].model_validate({"items": earlier.result})


@operations.add(
    "DELETE /v1/images",
    Permission.IMAGES,
    replay=Replay("image delete", lambda name: [str(Reference.parse(name))], _deleted_before),
)
async def delete_image(call: Call, name: ImageName) -> Page[ImageInfo]:
    """Delete an image in every architecture, and list what was deleted."""
    return await call.services.images.delete(call.context, Reference.parse(name))
