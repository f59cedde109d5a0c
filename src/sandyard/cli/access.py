"""`key` and `approval`."""

from typing import Annotated

import typer

from sandyard.cli.options import Group, RequestId, client
from sandyard.cli.output import out, plain, table
from sandyard.model.access import DEFAULT_TENANT, ROLES, Approval, KeyInfo
from sandyard.model.base import to_json

keys = Group("Keys for a shared server.")
approvals = Group("Requests that the policy holds until an admin has approved them.")

ApprovalArgument = Annotated[str, typer.Argument(metavar="APPROVAL", help="Its ID.")]
Note = Annotated[str | None, typer.Option("--note", "--reason", metavar="TEXT", help="For whoever asked.")]


def _role(key: KeyInfo) -> str:
    narrowed = f" ({', '.join(key.permissions)})" * ({*key.permissions} != ROLES[key.role])
    return f"{key.role}{narrowed}{' of all tenants' * key.all_tenants}"


@keys.action(
    "create",
    "sandyard key create --tenant acme --role agent",
    "sandyard key create --role viewer --all-tenants --ttl 90d",
)
def create(
    role: Annotated[str, typer.Option(metavar="ROLE", help="admin, agent, viewer or bootstrap.")] = "agent",
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="Who uses it. Default: the key's ID.")] = None,
    permission: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Keep only these of the role's permissions.")
    ] = None,
    ttl: Annotated[
        str | None,
        typer.Option(
            "--ttl", "--expires", metavar="DURATION", help="When it expires. Default: when your own key does, or never."
        ),
    ] = None,
    all_tenants: Annotated[bool, typer.Option("--all-tenants", help="Let it act as any tenant.")] = False,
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
    out.done(made, lambda: made.key and print(made.key))


@keys.action("list", "sandyard key list", "sandyard key list --tenant acme")
def list_keys() -> None:
    """List keys, oldest first."""
    items = client().keys.list()
    rows = [(key.id, key.tenant, key.owner, _role(key), key.status, key.created_at, key.expires_at) for key in items]
    out.done({"items": items}, lambda: table(("KEY", "TENANT", "OWNER", "ROLE", "STATUS", "CREATED", "EXPIRES"), rows))


@keys.action("revoke", "sandyard key revoke key_0123456789abcdef")
def revoke(key: Annotated[str, typer.Argument(metavar="KEY", help="Its ID.")], request_id: RequestId = None) -> None:
    """End a key at once, with its open calls. Its sandboxes live on."""
    ended = client().keys.revoke(key, request_id=out.request_id(request_id))
    out.done(ended, lambda: print(f"{ended.id} {ended.status}"))


@approvals.action("list", "sandyard approval list")
def list_approvals(
    include_decided: Annotated[bool, typer.Option("--all", "-a", help="Also those that no longer wait.")] = False,
) -> None:
    """List the requests that wait, oldest first."""
    items = client().approvals.list(include_decided=include_decided)
    rows = [(i.id, i.status, i.tenant, i.owner, i.kind, i.created_at, i.reason) for i in items]
    out.done({"items": items}, lambda: table(("APPROVAL", "STATUS", "TENANT", "OWNER", "KIND", "ASKED", "WHY"), rows))


def _show(approval: Approval) -> None:
    rows = {
        "approval": approval.id,
        "status": approval.status + f", decided by {approval.decided_by}" * bool(approval.decided_by),
        "note": approval.note,
        "asked by": f"{approval.owner} in tenant {approval.tenant}, with request ID {approval.request_id}",
        approval.kind: f"{approval.sandbox_id or ''} {to_json(approval.request)}".strip(),
        "rules": ", ".join(approval.rules),
        "why": approval.reason,
        "until": plain(approval.expires_at),
    }
    table(None, [row for row in rows.items() if row[1]])


@approvals.action("describe", "sandyard approval describe apr_0123456789abcdef01234567")
def describe(approval: ApprovalArgument) -> None:
    """Show the exact request, and its ruling."""
    found = client().approvals.get(approval)
    out.done(found, lambda: _show(found))


@approvals.action("approve", "sandyard approval approve apr_0123456789abcdef01234567")
def approve(approval: ApprovalArgument, note: Note = None, request_id: RequestId = None) -> None:
    """Let that exact request through once, when it is repeated with its request ID."""
    found = client().approvals.approve(approval, note=note, request_id=out.request_id(request_id))
    out.done(found, lambda: _show(found))


@approvals.action("deny", "sandyard approval deny apr_0123456789abcdef01234567 --note 'use the small class'")
def deny(approval: ApprovalArgument, note: Note = None, request_id: RequestId = None) -> None:
    """Refuse that exact request."""
    found = client().approvals.deny(approval, note=note, request_id=out.request_id(request_id))
    out.done(found, lambda: _show(found))
