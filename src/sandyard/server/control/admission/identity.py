"""What a caller may do, and which keys it may make."""

from dataclasses import replace

from sandyard.model.access import ROLES, Caller, KeyRequest, Permission
from sandyard.model.errors import ErrorCode, SandyardError, Subtype, invalid
from sandyard.model.request import SandboxRequest


def denied(subtype: Subtype, message: str) -> SandyardError:
    return SandyardError(ErrorCode.PERMISSION_DENIED, subtype, message)


def authorize(caller: Caller, permission: Permission) -> None:
    if permission not in caller.permissions:
        has = ", ".join(each for each in Permission if each in caller.permissions)
        message = f"this needs the permission {permission}, and this {caller.role} key has {has}; ask an admin for one"
        raise denied("permission", message)


def check_operator(caller: Caller) -> None:
    """Refuse an attach by a tenant's key. What runs on a backend belongs to no tenant, and could be anybody's."""
    if not caller.all_tenants:
        raise denied("permission", "only an admin of all tenants may attach; it can do so for yours, with --tenant")


def acting_as(caller: Caller, tenant: str) -> Caller:
    if tenant != caller.tenant and not caller.all_tenants:
        raise denied("tenant", f"this key is for tenant {caller.tenant}, and cannot act for {tenant}")
    return replace(caller, tenant=tenant, names_tenant=True)


def delegate(caller: Caller, request: KeyRequest, now: float) -> Caller:
    """Return a new key's rights. It is never stronger than the key that makes it, and never outlasts that."""
    tenant = acting_as(caller, request.tenant or caller.tenant).tenant
    permissions = frozenset(request.permissions or ROLES[request.role])
    if beyond := sorted(permissions - ROLES[request.role]):
        raise invalid(f"the role {request.role} has no permission {beyond[0]}; permissions can only narrow a role")
    if not permissions <= caller.permissions or request.all_tenants > caller.all_tenants:
        raise denied("permission", "a key cannot be stronger than the one that makes it")
    expires_at = now + request.ttl if request.ttl else caller.expires_at
    if caller.expires_at and expires_at and expires_at > caller.expires_at:
        raise denied("permission", "a key cannot outlast the one that makes it; shorten its life, or state none")
    return Caller(tenant, request.owner or "", request.role, permissions, request.all_tenants, expires_at=expires_at)


def check_inheritance(caller: Caller, request: SandboxRequest) -> None:
    """Refuse a create or a resume by which an inherited key would mint another."""
    if request.inherit_auth and caller.sandbox_id:
        raise denied("permission", "an inherited key cannot be passed on, since it could then renew itself")


def check_reach(caller: Caller, sandbox_id: str, request: SandboxRequest) -> None:
    if request.inherit_auth and caller.sandbox_id not in (None, sandbox_id):
        raise denied("permission", f"an inherited key cannot enter {sandbox_id}, which holds a key of its own")
