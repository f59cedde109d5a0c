# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""A shared server's keys and approvals. Most of these calls need an admin."""

import builtins
from collections.abc import Sequence

from sandyard.client.endpoint import request_id_or_new, segment
from sandyard.model.access import KEY_PREFIX, Approval, KeyInfo, KeyRequest, Ruling
from sandyard.model.errors import invalid
from sandyard.model.units import DurationLike
from sandyard.model.validation import parse

from .transport import Transport


class Keys:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def create(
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
        return self._transport.call(KeyInfo, "POST", "/keys", body=body, request_id=request_id_or_new(request_id))

    def list(self) -> builtins.list[KeyInfo]:
        """Oldest first, with those that are revoked or expired."""
        return self._transport.pages(KeyInfo, "/keys", {})

    def revoke(self, key_id: str, *, request_id: str | None = None) -> KeyInfo:
        """Its open calls are cut off. Its sandboxes live on."""
        if key_id.startswith(KEY_PREFIX):
            raise invalid("give the key's ID, not the key; with the key set, `sandyard doctor` shows its ID")
        path, request_id = f"/keys/{segment(key_id)}", request_id_or_new(request_id)
        return self._transport.call(KeyInfo, "DELETE", path, request_id=request_id)


class Approvals:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def list(self, *, include_decided: bool = False) -> builtins.list[Approval]:
        """Oldest first."""
        return self._transport.pages(Approval, "/approvals", {"include_decided": include_decided})

    def get(self, approval_id: str) -> Approval:
        """Needs no admin, so whoever asked can wait for the ruling."""
        return self._transport.call(Approval, "GET", f"/approvals/{segment(approval_id)}")

    def _rule(self, approval_id: str, verb: str, note: str | None, request_id: str | None) -> Approval:
        options = {"body": parse(Ruling, {"note": note}), "request_id": request_id_or_new(request_id)}
        return self._transport.call(Approval, "POST", f"/approvals/{segment(approval_id)}/{verb}", **options)

    def approve(self, approval_id: str, *, note: str | None = None, request_id: str | None = None) -> Approval:
        """Its caller can then repeat that exact request, under its request ID, once."""
        return self._rule(approval_id, "approve", note, request_id)

    def deny(self, approval_id: str, *, note: str | None = None, request_id: str | None = None) -> Approval:
        return self._rule(approval_id, "deny", note, request_id)
