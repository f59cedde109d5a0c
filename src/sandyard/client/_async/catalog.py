"""Templates, snapshots, and a sandbox's disk."""

import builtins
from typing import Unpack

from sandyard.client.endpoint import request_id_or_new, segment
from sandyard.model.catalog import Resize, SnapshotInfo, Storage, TemplateInfo, TemplateOptions, TemplateRequest
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.units import SizeLike
from sandyard.model.validation import parse

from .transport import AsyncTransport


class AsyncTemplates:
    """A template is NAME, or NAME:REVISION."""

    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def create(
        self,
        name: str,
        *,
        wait: bool = True,
        confirm: bool = False,
        request_id: str | None = None,
        **settings: Unpack[TemplateOptions],
    ) -> TemplateInfo:
        """Or its next revision. With `wait`, it is ready on return, and a failure raises."""
        given = {key: value for key, value in settings.items() if value is not None}
        body = parse(TemplateRequest, given | {"name": name}).model_dump(exclude_defaults=True)
        query, request_id = (
            {"wait": self._transport.long_poll * wait, "confirm": confirm or None},
            request_id_or_new(request_id),
        )
        info = await self._transport.call(
            TemplateInfo, "POST", "/templates", body=body, query=query, request_id=request_id
        )
        revision = f"{info.name}:{info.revision}"
        while wait and info.status == "preparing":
            info = await self._describe(revision, self._transport.long_poll)
        if wait and info.status == "failed":
            hint = Hint(action="inspect", command=f"sandyard template describe {revision}")
            message = f"template {revision} could not be prepared: {info.error}"
            raise SandyardError(
                ErrorCode.CONFLICT,
                "template_failed",
                message,
                effect="applied",
                hint=hint,
                details={"log": [*info.log]},
            )
        return info

    async def _describe(self, template: str, wait: float) -> TemplateInfo:
        return await self._transport.call(TemplateInfo, "GET", f"/templates/{segment(template)}", query={"wait": wait})

    async def get(self, template: str) -> TemplateInfo:
        """By default its newest revision."""
        return await self._describe(template, 0)

    async def list(self) -> builtins.list[TemplateInfo]:
        """Every revision."""
        return await self._transport.pages(TemplateInfo, "/templates", {})

    async def delete(self, template: str, *, request_id: str | None = None) -> TemplateInfo:
        """One revision, or all. Refused while a sandbox uses it."""
        how = {"request_id": request_id_or_new(request_id), "patient": True}
        return await self._transport.call(TemplateInfo, "DELETE", f"/templates/{segment(template)}", **how)


class AsyncSnapshots:
    """A sandbox's `snapshot` makes one."""

    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def list(self) -> builtins.list[SnapshotInfo]:
        """Oldest first."""
        return await self._transport.pages(SnapshotInfo, "/snapshots", {})

    async def delete(self, snapshot: str, *, request_id: str | None = None) -> SnapshotInfo:
        """By ID or name. Refused while a sandbox or a template uses it."""
        how = {"request_id": request_id_or_new(request_id), "patient": True}
        return await self._transport.call(SnapshotInfo, "DELETE", f"/snapshots/{segment(snapshot)}", **how)


class AsyncStorage:
    def __init__(self, transport: AsyncTransport, sandbox_path: str) -> None:
        self._transport, self._path = transport, f"{sandbox_path}/storage"

    async def inspect(self) -> Storage:
        return await self._transport.call(Storage, "GET", self._path, patient=True)

    async def resize(self, disk: SizeLike, *, request_id: str | None = None) -> Storage:
        """It can only grow. `status` is `ready` once the sandbox sees the room."""
        how = {"body": parse(Resize, {"disk": disk}), "request_id": request_id_or_new(request_id), "patient": True}
        return await self._transport.call(Storage, "POST", self._path, **how)
