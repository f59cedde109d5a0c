from fastapi import Response

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.secrets import SecretInfo, SecretName, SecretValue
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, ChangeCall, needs, new_router

router = new_router("secrets")


@router.put("/secrets/{secret}", response_model=SecretInfo)
@needs(Permission.SECRETS)
async def set_secret(call: ChangeCall, secret: SecretName, given: SecretValue) -> Response:
    """No route gives a value back."""
    return json_response(await call.services.vault.set(call.change, secret, given, call.fleet()))


@router.get("/secrets", response_model=Page[SecretInfo])
@needs(Permission.READ)
async def list_secrets(call: Call) -> Response:
    records = call.services.vault.of(call.caller.tenant)
    return json_response(Page[SecretInfo](items=[records[name].info() for name in sorted(records)]))


@router.delete("/secrets/{secret}", response_model=SecretInfo)
@needs(Permission.SECRETS)
async def delete_secret(call: ChangeCall, secret: SecretName) -> Response:
    """A brokered one stops working at once. A file that a sandbox has already stays until that is stopped."""
    return json_response(await call.services.vault.delete(call.change, secret))
