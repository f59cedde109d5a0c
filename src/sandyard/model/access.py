"""Who is calling, what they may do, and the keys and approvals that say so."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field, JsonValue

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.capabilities import Check
from sandyard.model.names import Name
from sandyard.model.units import Duration
from sandyard.model.validation import Label

DEFAULT_TENANT = "default"
KEY_PREFIX = "sy_"


class Permission(StrEnum):
    """A group of operations that an API key may call."""

    READINESS = "readiness"  # backends, prices, quota, health
    READ = "read"  # sandboxes, output, files, images, events, usage
    CREATE = "create"  # and extend, stop, pause, resume, delete
    EXEC = "exec"  # commands, and changes to files
    IMAGES = "images"  # and templates, builds and snapshots
    DATA = "data"  # changes to datasets and volumes
    SECRETS = "secrets"
    ADMIN = "admin"  # keys and approvals


class Role(StrEnum):
    """A named set of permissions.

    `admin` has all, `agent` all but `admin`, `viewer` has `read` and `readiness`, and `bootstrap` only `readiness`.
    """

    ADMIN = "admin"
    AGENT = "agent"
    VIEWER = "viewer"
    BOOTSTRAP = "bootstrap"


ROLES: dict[Role, frozenset[Permission]] = {
    Role.ADMIN: frozenset(Permission),
    Role.AGENT: frozenset(Permission) - {Permission.ADMIN},
    Role.VIEWER: frozenset({Permission.READINESS, Permission.READ}),
    Role.BOOTSTRAP: frozenset({Permission.READINESS}),
}


@dataclass(frozen=True)
class Caller:
    """The identity behind a request.

    With no `key_id`, it is the server's own user. With `all_tenants`, it may act as any tenant.
    """

    tenant: str
    owner: str
    role: Role
    permissions: frozenset[Permission]
    all_tenants: bool = False
    names_tenant: bool = False
    key_id: str | None = None
    expires_at: float | None = None
    sandbox_id: str | None = None  # the one that inherited this key
    dataset_tokens: tuple[str, ...] = field(default=(), repr=False)

    @property
    def is_operator(self) -> bool:
        return self.all_tenants and Permission.ADMIN in self.permissions

    @classmethod
    def the_server(cls, tenant: str) -> "Caller":
        """Return the identity for what the server does in a tenant on its own initiative."""
        return cls(tenant, "the server", Role.ADMIN, ROLES[Role.ADMIN])

    @property
    def scope(self) -> str | None:
        """Return the tenant whose keys, approvals, usage and metrics the caller sees, or None for all tenants."""
        return None if self.all_tenants and not self.names_tenant else self.tenant


class KeyRequest(Input):
    """A request to create an API key."""

    tenant: Name | None = Field(default=None, description="The key's tenant; by default the caller's")
    role: Role = Role.AGENT
    owner: Label | None = Field(default=None, description="Recorded as its sandboxes' owner; by default its ID")
    permissions: list[Permission] | None = Field(
        default=None, min_length=1, max_length=16, description="A subset of the role's permissions; by default all"
    )
    ttl: Duration | None = Field(default=None, description="The key's lifetime; by default that of the caller's key")
    all_tenants: bool = Field(default=False, description="Whether the key may act for any tenant")


class KeyInfo(Model):
    """An API key, with what it may do."""

    key_id: str
    key: str | None = Field(default=None, repr=False, description="The secret; sent only once, at creation")
    tenant: str
    owner: str = Field(description="The name that is recorded as the owner of its sandboxes")
    role: Role
    permissions: list[Permission]
    all_tenants: bool = Field(description="Whether the key may act for any tenant")
    status: Literal["active", "expired", "revoked"]
    sandbox_id: str | None = Field(default=None, description="The sandbox that inherited this key, if any")
    created_by: str
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    replayed: Replayed = False

    @property
    def id(self) -> str:
        return self.key_id


ApprovalStatus = Literal["pending", "approved", "denied", "used", "expired"]


class Approval(Model):
    """A request that the policy holds back until an admin approves it."""

    approval_id: str
    status: ApprovalStatus
    tenant: str
    owner: str = Field(description="Who made the request")
    request_id: str
    kind: str = Field(description="The operation that was requested")
    sandbox_id: str | None = Field(description="The sandbox, if the request is to extend or resume one")
    request: dict[str, JsonValue] = Field(description="The request, with its variables' values hidden")
    rules: list[str] = Field(description="The config keys of the rules that require the approval")
    reason: str = Field(description="How the request goes beyond those rules")
    created_at: datetime
    expires_at: datetime
    decided_by: str | None
    note: str | None = Field(description="The admin's comment on the decision")
    replayed: Replayed = False

    @property
    def id(self) -> str:
        return self.approval_id


class ApprovalDecision(Input):
    """An admin's decision to approve or deny a request."""

    note: Label | None = Field(default=None, description="A comment for whoever made the request")


class Readiness(Model):
    """The caller's identity, and the checks that its tenant must pass to use billable backends."""

    tenant: str
    owner: str
    role: Role
    permissions: list[Permission]
    key_id: str | None
    checks: list[Check]
    require_task_id: bool = Field(default=False, description="Whether a policy refuses a request with no `task_id`")
    required_labels: list[str] = Field(default=[], description="The labels without which a policy refuses a request")


class ConsoleTicket(Model):
    """A link that signs one browser in to the console, as the caller."""

    url: str = Field(repr=False, description="The link; over TCP, a path to append to the server's URL")
    expires_at: datetime
