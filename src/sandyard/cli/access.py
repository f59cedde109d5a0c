"""The `key` and `approval` commands."""

from typing import Annotated

from sandyard.cli.options import Group, RequestId, client
from sandyard.cli.output import facts, out, plain
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.model.access import DEFAULT_TENANT, ROLES, Approval, KeyInfo
from sandyard.model.base import to_json

keys = Group("Keys for a shared server.")
approvals = Group("Requests that the policy holds until an admin has approved them.")

ApprovalArgument = Annotated[str, Argument("APPROVAL", "Its ID.")]
Note = Annotated[str | None, Option("TEXT", "For whoever asked.", "--note", "--reason")]


def _role(key: KeyInfo) -> str:
    narrowed = f" ({', '.join(key.permissions)})" if {*key.permissions} != ROLES[key.role] else ""
    return f"{key.role}{narrowed}{' of all tenants' if key.all_tenants else ''}"


@keys.command(
    "create",
    "sandyard key create --tenant acme --role agent",
    "sandyard key create --role viewer --all-tenants --ttl 90d",
)
def create(
    role: Annotated[str, Option("ROLE", "admin, agent, viewer or bootstrap.")] = "agent",
    owner: Annotated[str | None, Option("NAME", "Who uses it. Default: the key's ID.")] = None,
    permission: Annotated[list[str] | None, Option("NAME", "Keep only these of the role's permissions.")] = None,
    ttl: Annotated[
        str | None,
        Option("DURATION", "When it expires. Default: when your own key does, or never.", "--ttl", "--expires"),
    ] = None,
    all_tenants: Annotated[bool, Flag("Let it act as any tenant.")] = False,
    request_id: RequestId = None,
) -> None:
    """Make a key, and print it. It is never shown again."""
    permissions = [name.strip() for names in permission or [] for name in names.split(",")] or None
    made = client().keys.create(
        role=role,
        owner=owner,
        permissions=permissions,
        ttl=ttl,
        all_tenants=all_tenants,
        request_id=out.request_id(request_id),
    )
    if made.tenant == DEFAULT_TENANT and not made.all_tenants:
        out.note("tenant", "this key is for the tenant default, which is the operator's own; for others, give --tenant")
    if made.key:
        out.status(f"{made.id}: {_role(made)} in tenant {made.tenant}; keep the key, since it is shown only now")
    else:
        out.note("replayed", f"this request made {made.id} before; if its key is lost, revoke it and make another")
    out.done(made, made.key)


@keys.command("list", "sandyard key list", "sandyard key list --tenant acme")
def list_keys() -> None:
    """List keys, oldest first."""
    items = client().keys.list()
    rows = [(key.id, key.tenant, key.owner, _role(key), key.status, key.created_at, key.expires_at) for key in items]
    out.listed(items, ("KEY", "TENANT", "OWNER", "ROLE", "STATUS", "CREATED", "EXPIRES"), rows)


@keys.command("revoke", "sandyard key revoke key_0123456789abcdef")
def revoke(key: Annotated[str, Argument("KEY", "Its ID.")], request_id: RequestId = None) -> None:
    """End a key at once, with its open calls. Its sandboxes live on."""
    ended = client().keys.revoke(key, request_id=out.request_id(request_id))
    out.done(ended, f"{ended.id} {ended.status}")


@approvals.command("list", "sandyard approval list")
def list_approvals(
    include_decided: Annotated[bool, Flag("Also those that no longer wait.", "--all", "-a")] = False,
) -> None:
    """List the requests that wait, oldest first."""
    items = client().approvals.list(include_decided=include_decided)
    rows = [(i.id, i.status, i.tenant, i.owner, i.kind, i.created_at, i.reason) for i in items]
    out.listed(items, ("APPROVAL", "STATUS", "TENANT", "OWNER", "KIND", "ASKED", "WHY"), rows)


def _show(approval: Approval) -> None:
    rows = {
        "approval": approval.id,
        "status": f"{approval.status}, decided by {approval.decided_by}" if approval.decided_by else approval.status,
        "note": approval.note,
        "asked by": f"{approval.owner} in tenant {approval.tenant}, with request ID {approval.request_id}",
        approval.kind: f"{approval.sandbox_id or ''} {to_json(approval.request)}".strip(),
        "rules": ", ".join(approval.rules),
        "why": approval.reason,
        "until": plain(approval.expires_at),
    }
    facts(rows.items())


@approvals.command("describe", "sandyard approval describe apr_0123456789abcdef01234567")
def describe(approval: ApprovalArgument) -> None:
    """Show the exact request, and the decision on it."""
    out.done(client().approvals.get(approval), _show)


@approvals.command("approve", "sandyard approval approve apr_0123456789abcdef01234567")
def approve(approval: ApprovalArgument, note: Note = None, request_id: RequestId = None) -> None:
    """Let that exact request through once, when it is repeated with its request ID."""
    out.done(client().approvals.approve(approval, note=note, request_id=out.request_id(request_id)), _show)


@approvals.command("deny", "sandyard approval deny apr_0123456789abcdef01234567 --note 'use the small class'")
def deny(approval: ApprovalArgument, note: Note = None, request_id: RequestId = None) -> None:
    """Refuse that exact request."""
    out.done(client().approvals.deny(approval, note=note, request_id=out.request_id(request_id)), _show)
