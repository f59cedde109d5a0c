"""Saves a sandbox as a snapshot at E2B, where that is a template with a name."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from urllib.parse import quote

from e2b.api.client.api.templates import delete_templates_template_id
from e2b.api.client.models import SandboxSnapshotRequest
from pydantic import Field, JsonValue

from sandyard.backends.contract import ProviderImages
from sandyard.backends.e2b.api import Api, post, read
from sandyard.backends.e2b.sizes import Size
from sandyard.backends.hosted.calls import as_backend_error
from sandyard.backends.statuses import suppress_status
from sandyard.model.base import Model
from sandyard.model.plane import Instance

_SAVE_TIMEOUT = 300


class _Saved(Model):
    id: str = Field(alias="snapshotID", pattern=r"^[A-Za-z0-9][A-Za-z0-9_./:-]{0,299}$")


class Handle(Model):
    version: int = 1
    snapshot: str
    cpus: int | None = None
    memory: int | None = None

    @property
    def size(self) -> Size | None:
        return Size(self.snapshot, self.cpus, self.memory) if self.cpus and self.memory else None


@dataclass
class E2bSnapshots(ProviderImages):
    _api: Api
    _standing_still: Callable[[str, Instance], AbstractAsyncContextManager[None]]

    async def save(self, key: str, sandbox_id: str, instance: Instance) -> dict[str, JsonValue]:
        """A service that does not know the idempotency key gives a second try's build to the same name."""
        asked = SandboxSnapshotRequest(name=key, memory=False).to_dict()
        send = post(
            f"/sandboxes/{instance.handle['sandbox']}/snapshots", asked, {"Idempotency-Key": key}, _SAVE_TIMEOUT
        )
        with as_backend_error():
            async with self._standing_still(sandbox_id, instance):
                saved = read(_Saved, await self._api.call(send))
        limits = instance.limits
        return Handle(snapshot=saved.id, cpus=int(limits.cpus or 0) or None, memory=limits.memory).model_dump()

    async def remove(self, key: str, handle: dict[str, JsonValue] | None) -> None:
        name = quote(Handle.model_validate(handle).snapshot if handle else key, safe="")
        with as_backend_error(), suppress_status(404):
            await self._api.call(lambda client: delete_templates_template_id.asyncio_detailed(name, client=client))
