"""Secrets."""

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.secrets import SecretInfo, SecretName, SecretValue
from sandyard.server.api.call import Call
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.control.vault import secret_bytes

operations = Operations("secrets")


def _same_secret(call: Call, secret: str, body: SecretValue) -> list[object]:
    return [secret, body.host, body.header, call.services.vault.fingerprint(secret_bytes(body).hex())]


@operations.add("PUT /v1/secrets/{secret}", Permission.SECRETS, replay=Replay("secret set", _same_secret))
async def set_secret(call: Call, secret: SecretName, body: SecretValue) -> SecretInfo:
    """Store a secret, or replace its value. No operation gives a value back."""
    return await call.services.vault.set(call.context, secret, body, call.fleet())


@operations.add("GET /v1/secrets", Permission.READ)
async def list_secrets(call: Call) -> Page[SecretInfo]:
    """List the tenant's secrets, without their values."""
    records = call.services.vault.of(call.caller.tenant)
    return Page[SecretInfo](items=[records[name].info() for name in sorted(records)])


@operations.add("DELETE /v1/secrets/{secret}", Permission.SECRETS, replay=Replay("secret delete"))
async def delete_secret(call: Call, secret: SecretName) -> SecretInfo:
    """Delete a secret.

    A brokered one stops working at once. A file that a sandbox has already stays until that sandbox is stopped.
    """
    return await call.services.vault.delete(call.context, secret)
