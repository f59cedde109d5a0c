"""Templates, snapshots, and a sandbox's own disk."""

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.catalog import Resize, SnapshotInfo, SnapshotRequest, Storage, TemplateInfo, TemplateRequest
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import Confirm, Wait
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import CREATED
from sandyard.server.node import disks
from sandyard.server.node.inspecting import measure_storage

operations = Operations("templates, snapshots and storage")


@operations.add(
    "POST /v1/templates",
    Permission.IMAGES,
    Permission.CREATE,
    output=CREATED,
    replay=Replay("template create", records_first=True, reruns=True),
)
async def create_template(call: Call, body: TemplateRequest, wait: Wait = 30, confirm: Confirm = False) -> TemplateInfo:
    """Create a template, or the next revision of one.

    The answer comes once it is ready or has failed, or after `wait` seconds.
    """
    if call.earlier:
        added = TemplateInfo.model_validate(call.earlier.result)
    else:
        added = await call.services.templates.create(call.context, body, call.fleet(), confirm=confirm)
    return await call.services.templates.describe(call.caller, f"{added.name}:{added.revision}", wait)


@operations.add("GET /v1/templates", Permission.READ)
async def list_templates(call: Call) -> Page[TemplateInfo]:
    """List every revision of every template."""
    return Page[TemplateInfo](items=await call.services.templates.search(call.caller))


@operations.add("GET /v1/templates/{template}", Permission.READ)
async def describe_template(call: Call, template: str, wait: Wait = 0) -> TemplateInfo:
    """Describe a template, by default its newest revision. With `wait`, the answer waits for it to be prepared."""
    return await call.services.templates.describe(call.caller, template, wait)


@operations.add("DELETE /v1/templates/{template}", Permission.IMAGES, replay=Replay("template delete"))
async def delete_template(call: Call, template: str) -> TemplateInfo:
    """Delete one revision of a template, or all of them."""
    return await call.services.templates.delete(call.context, template)


@operations.add(
    "POST /v1/sandboxes/{sandbox}/snapshots",
    Permission.IMAGES,
    Permission.EXEC,
    output=CREATED,
    replay=Replay("snapshot", lambda sandbox, body: [sandbox, body.name]),
)
async def take_snapshot(call: Call, sandbox: str, body: SnapshotRequest, confirm: Confirm = False) -> SnapshotInfo:
    """Save a sandbox's files as a snapshot. Its processes, secrets and mounts are not kept."""
    return await call.services.snapshots.snapshot(call.context, sandbox, body.name, call.fleet(), confirm=confirm)


@operations.add("GET /v1/snapshots", Permission.READ)
async def list_snapshots(call: Call) -> Page[SnapshotInfo]:
    """List the tenant's snapshots."""
    return Page[SnapshotInfo](items=await call.services.snapshots.search(call.caller))


@operations.add("DELETE /v1/snapshots/{snapshot}", Permission.IMAGES, replay=Replay("snapshot delete"))
async def delete_snapshot(call: Call, snapshot: str) -> SnapshotInfo:
    """Delete a snapshot that no sandbox or template uses."""
    return await call.services.snapshots.delete(call.context, snapshot)


@operations.add("GET /v1/sandboxes/{sandbox}/storage", Permission.READ)
async def inspect_storage(call: Call, sandbox: str) -> Storage:
    """Say how full a sandbox's disk is."""
    return await measure_storage(call.services.runners, call.caller, sandbox)


@operations.add(
    "POST /v1/sandboxes/{sandbox}/storage",
    Permission.CREATE,
    replay=Replay("storage resize", lambda sandbox, body: [sandbox, body.disk], reruns=True),
)
async def resize_storage(call: Call, sandbox: str, body: Resize) -> Storage:
    """Make a sandbox's disk larger. If the answer's `status` is `pending`, send the request again."""
    if call.earlier:
        if call.earlier.status == "done":
            return await measure_storage(call.services.runners, call.caller, sandbox)
        call.context.take_over(call.earlier)
    return await disks.resize(call.services.runners, call.context, sandbox, body.disk, call.fleet())
