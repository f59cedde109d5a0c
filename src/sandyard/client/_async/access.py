"""A shared server's keys and approvals. Most of these calls need an admin."""

import builtins
from collections.abc import Sequence

from sandyard.client.endpoint import request_id_or_new, segment
from sandyard.model.access import KEY_PREFIX, Approval, KeyInfo, KeyRequest, Ruling
from sandyard.model.errors import invalid
from sandyard.model.units import DurationLike
from sandyard.model.validation import parse

from .transport import AsyncTransport


class AsyncKeys:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def create(
        self,
        *,
        tenant: str | None = None,
        role: str = "agent",
        owner: str | None = None,
        permissions: Sequence[str] | None = None,
        ttl: DurationLike | None = None,
        all_tenants: bool = False,
        request_id: str | None = None,
    ) -> KeyInfo:
        """Its `key` is shown this once. In a replay, as after a lost answer, it is None: revoke that one."""
        given = {"tenant": tenant, "role": role, "owner": owner, "permissions": permissions, "ttl": ttl}
        body = parse(KeyRequest, given | {"all_tenants": all_tenants})
        return await self._transport.call(KeyInfo, "POST", "/keys", body=body, request_id=request_id_or_new(request_id))

    async def list(self) -> builtins.list[KeyInfo]:
        """Oldest first, with those that are revoked or expired."""
        return await self._transport.pages(KeyInfo, "/keys", {})

    async def revoke(self, key_id: str, *, request_id: str | None = None) -> KeyInfo:
        """Its open calls are cut off. Its sandboxes live on."""
        if key_id.startswith(KEY_PREFIX):
            raise invalid("give the key's ID, not the key; with the key set, `sandyard doctor` shows its ID")
        path, request_id = f"/keys/{segment(key_id)}", request_id_or_new(request_id)
        return await self._transport.call(KeyInfo, "DELETE", path, request_id=request_id)


class AsyncApprovals:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def list(self, *, include_decided: bool = False) -> builtins.list[Approval]:
        """Oldest first."""
        return await self._transport.pages(Approval, "/approvals", {"include_decided": include_decided})

    async def get(self, approval_id: str) -> Approval:
        """Needs no admin, so whoever asked can wait for the ruling."""
        return await self._transport.call(Approval, "GET", f"/approvals/{segment(approval_id)}")

    async def _rule(self, approval_id: str, verb: str, note: str | None, request_id: str | None) -> Approval:
        options = {"body": parse(Ruling, {"note": note}), "request_id": request_id_or_new(request_id)}
        return await self._transport.call(Approval, "POST", f"/approvals/{segment(approval_id)}/{verb}", **options)

    async def approve(self, approval_id: str, *, note: str | None = None, request_id: str | None = None) -> Approval:
        """Its caller can then repeat that exact request, under its request ID, once."""
        return await self._rule(approval_id, "approve", note, request_id)

    async def deny(self, approval_id: str, *, note: str | None = None, request_id: str | None = None) -> Approval:
        return await self._rule(approval_id, "deny", note, request_id)
