"""Templates, snapshots, and a sandbox's disk."""

import builtins
from typing import Unpack

from sandyard.client.arguments import given
from sandyard.client.endpoint import segment
from sandyard.model.catalog import Resize, SnapshotInfo, Storage, TemplateInfo, TemplateOptions, TemplateRequest
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.units import SizeLike
from sandyard.model.validation import parse

from .transport import Resource


class AsyncTemplates(Resource):
    """Templates, each a pinned image with defaults. Name one as NAME or NAME:REVISION."""

    async def create(
        self,
        name: str,
        *,
        wait: bool = True,
        confirm: bool = False,
        request_id: str | None = None,
        **settings: Unpack[TemplateOptions],
    ) -> TemplateInfo:
        """Create a template, or its next revision. With `wait`, it is ready on return, and a failure raises."""
        body = parse(TemplateRequest, given(**settings) | {"name": name}).model_dump(exclude_defaults=True)
        query = {"wait": self._transport.long_poll if wait else 0.0, "confirm": confirm or None}
        info = await self._transport.change(TemplateInfo, "POST", "/templates", request_id, body=body, query=query)
        revision = f"{info.name}:{info.revision}"
        while wait and info.status == "preparing":
            info = await self._describe(revision, self._transport.long_poll)
        if wait and info.status == "failed":
            hint = Hint(action="inspect", command=f"sandyard template describe {revision}")
            message = f"template {revision} could not be prepared: {info.error}"
            error = SandyardError(ErrorCode.CONFLICT, "template_failed", message, effect="applied", hint=hint)
            error.details["log"] = [*info.log]
            raise error
        return info

    async def _describe(self, template: str, wait: float) -> TemplateInfo:
        return await self._transport.call(TemplateInfo, "GET", f"/templates/{segment(template)}", query={"wait": wait})

    async def get(self, template: str) -> TemplateInfo:
        """Fetch a revision of a template, by default the newest."""
        return await self._describe(template, 0)

    async def list(self) -> builtins.list[TemplateInfo]:
        """List every revision of every template."""
        return await self._transport.pages(TemplateInfo, "/templates")

    async def delete(self, template: str, *, request_id: str | None = None) -> TemplateInfo:
        """Delete one revision, or all of them. This is refused while a sandbox uses it."""
        path = f"/templates/{segment(template)}"
        return await self._transport.change(TemplateInfo, "DELETE", path, request_id, no_timeout=True)


class AsyncSnapshots(Resource):
    """Snapshots of sandboxes' files. Create one with a sandbox's `snapshot` method."""

    async def list(self) -> builtins.list[SnapshotInfo]:
        """List the snapshots, oldest first."""
        return await self._transport.pages(SnapshotInfo, "/snapshots")

    async def delete(self, snapshot: str, *, request_id: str | None = None) -> SnapshotInfo:
        """Delete a snapshot by ID or name. This is refused while a sandbox or a template uses it."""
        path = f"/snapshots/{segment(snapshot)}"
        return await self._transport.change(SnapshotInfo, "DELETE", path, request_id, no_timeout=True)


class AsyncStorage(Resource):
    async def inspect(self) -> Storage:
        """Report how full the sandbox's disk is, and whether it can grow."""
        return await self._transport.call(Storage, "GET", self._path, no_timeout=True)

    async def resize(self, disk: SizeLike, *, request_id: str | None = None) -> Storage:
        """Grow the disk; it cannot shrink. `status` is `ready` once the sandbox sees the new space."""
        body = parse(Resize, {"disk": disk})
        return await self._transport.change(Storage, "POST", self._path, request_id, body=body, no_timeout=True)
