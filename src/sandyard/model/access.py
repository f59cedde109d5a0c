"""Who is calling, what they may do, and the keys and approvals that say so."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import Field, JsonValue

from sandyard.model.base import Input, Model
from sandyard.model.capabilities import Check
from sandyard.model.names import Name
from sandyard.model.units import Duration
from sandyard.model.validation import Label

DEFAULT_TENANT = "default"
KEY_PREFIX = "sy_"


class Permission(StrEnum):
    READINESS = "readiness"  # backends, prices, quota, health
    READ = "read"  # sandboxes, output, files, images, events, usage
    CREATE = "create"  # and extend, stop, pause, resume, delete
    EXEC = "exec"  # commands, and changes to files
    IMAGES = "images"  # and templates, builds and snapshots
    DATA = "data"  # changes to datasets and volumes
    SECRETS = "secrets"
    ADMIN = "admin"  # keys and approvals


class Role(StrEnum):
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
    """With no `key_id`, it is the server's own user. With `all_tenants`, it may name any tenant to act as."""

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
        """For what it does in a tenant of its own accord."""
        return cls(tenant, "the server", Role.ADMIN, ROLES[Role.ADMIN])

    @property
    def scope(self) -> str | None:
        """The tenant whose keys, approvals, usage and metrics it sees; None for every one."""
        return None if self.all_tenants and not self.names_tenant else self.tenant


class KeyRequest(Input):
    tenant: Name | None = Field(default=None, description="By default the caller's")
    role: Role = Role.AGENT
    owner: Label | None = Field(default=None, description="Of the sandboxes that it makes. By default the key's ID")
    permissions: list[Permission] | None = Field(default=None, min_length=1, max_length=16, description="Of its role's")
    ttl: Duration | None = Field(default=None, description="By default as long as the caller's key lasts")
    all_tenants: bool = False


class KeyInfo(Model):
    key_id: str
    key: str | None = Field(default=None, repr=False, description="Only in the first answer to its creation")
    tenant: str
    owner: str
    role: Role
    permissions: list[Permission]
    all_tenants: bool
    status: Literal["active", "expired", "revoked"]
    sandbox_id: str | None = Field(default=None, description="The one that inherited it")
    created_by: str
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None
    replayed: bool = False

    @property
    def id(self) -> str:
        return self.key_id


ApprovalStatus = Literal["pending", "approved", "denied", "used", "expired"]


class Approval(Model):
    approval_id: str
    status: ApprovalStatus
    tenant: str
    owner: str
    request_id: str
    kind: str
    sandbox_id: str | None = Field(description="For an extend or a resume")
    request: dict[str, JsonValue] = Field(description="With the values of its variables hidden")
    rules: list[str]
    reason: str
    created_at: datetime
    expires_at: datetime
    decided_by: str | None
    note: str | None
    replayed: bool = False

    @property
    def id(self) -> str:
        return self.approval_id


class Ruling(Input):
    note: Label | None = None


class Readiness(Model):
    """Who the caller is, and what billable backends need before they serve its tenant."""

    tenant: str
    owner: str
    role: Role
    permissions: list[Permission]
    key_id: str | None
    checks: list[Check]


class ConsoleTicket(Model):
    """A link that signs one browser in to the console, as the caller."""

    url: str = Field(repr=False, description="Over TCP only a path, which goes after the server's URL")
    expires_at: datetime
