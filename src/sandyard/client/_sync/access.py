# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Keys, approvals and secrets. Most calls about the first two need an admin."""

import base64
import builtins
from collections.abc import Sequence

from sandyard.client.arguments import read_secret, secret_route
from sandyard.client.endpoint import segment
from sandyard.client.sending import LocalPath
from sandyard.model.access import KEY_PREFIX, Approval, ApprovalDecision, KeyInfo, KeyRequest
from sandyard.model.errors import invalid
from sandyard.model.secrets import SecretInfo, SecretValue
from sandyard.model.units import DurationLike
from sandyard.model.validation import parse

from . import runtime
from .transport import Resource


class Keys(Resource):
    """The API keys of a shared server."""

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
        """Create a key. Its `key` is shown only this once: in a replay it is None, so revoke that one."""
        given = {"tenant": tenant, "role": role, "owner": owner, "permissions": permissions, "ttl": ttl}
        body = parse(KeyRequest, given | {"all_tenants": all_tenants})
        return self._transport.change(KeyInfo, "POST", "/keys", request_id, body=body)

    def list(self) -> builtins.list[KeyInfo]:
        """List the keys, oldest first, including revoked and expired ones."""
        return self._transport.pages(KeyInfo, "/keys")

    def revoke(self, key_id: str, *, request_id: str | None = None) -> KeyInfo:
        """Revoke a key and cut off its open calls. Its sandboxes keep running."""
        if key_id.startswith(KEY_PREFIX):
            raise invalid("give the key's ID, not the key; with the key set, `sandyard doctor` shows its ID")
        return self._transport.change(KeyInfo, "DELETE", f"/keys/{segment(key_id)}", request_id)


class Approvals(Resource):
    """The requests that the policy holds until an admin has approved them."""

    def list(self, *, include_decided: bool = False) -> builtins.list[Approval]:
        """List the requests that wait for approval, oldest first."""
        return self._transport.pages(Approval, "/approvals", include_decided=include_decided)

    def get(self, approval_id: str) -> Approval:
        """Fetch one approval. This needs no admin, so the requester can poll for the decision."""
        return self._transport.call(Approval, "GET", f"/approvals/{segment(approval_id)}")

    def _decide(self, approval_id: str, verb: str, note: str | None, request_id: str | None) -> Approval:
        path = f"/approvals/{segment(approval_id)}/{verb}"
        body = parse(ApprovalDecision, {"note": note})
        return self._transport.change(Approval, "POST", path, request_id, body=body)

    def approve(self, approval_id: str, *, note: str | None = None, request_id: str | None = None) -> Approval:
        """Approve a request. Its caller can then repeat that exact request once, under the same request ID."""
        return self._decide(approval_id, "approve", note, request_id)

    def deny(self, approval_id: str, *, note: str | None = None, request_id: str | None = None) -> Approval:
        """Refuse a request."""
        return self._decide(approval_id, "deny", note, request_id)


class Secrets(Resource):
    """A tenant's secrets. No call returns a secret's value."""

    def set(
        self,
        name: str,
        *,
        from_env: str | None = None,
        from_file: LocalPath | None = None,
        host: str | None = None,
        header: str | None = None,
        request_id: str | None = None,
    ) -> SecretInfo:
        """Store a secret from a file or a variable, by default the variable of the same name.

        With a `host`, the secret is brokered: it never enters a sandbox, and the gateway adds it to requests for that
        host as `header`.
        """
        if from_env is not None and from_file is not None:
            raise invalid("give a variable or a file, not both")
        path = secret_route(name)
        value = runtime.in_thread(read_secret, from_env or name, from_file)
        body = parse(SecretValue, {"value_base64": base64.b64encode(value).decode(), "host": host, "header": header})
        return self._transport.change(SecretInfo, "PUT", path, request_id, body=body)

    def list(self) -> builtins.list[SecretInfo]:
        return self._transport.pages(SecretInfo, "/secrets")

    def delete(self, name: str, *, request_id: str | None = None) -> SecretInfo:
        return self._transport.change(SecretInfo, "DELETE", secret_route(name), request_id)
