"""Keys, tickets for the console, and approvals."""

from contextlib import suppress

from sandyard.model.access import Approval, ApprovalDecision, ConsoleTicket, KeyInfo, KeyRequest, Permission
from sandyard.model.base import Page
from sandyard.model.errors import SandyardError
from sandyard.model.sandbox import moment
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import PageSize, PageToken
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import CREATED_SECRET
from sandyard.server.api.scope import OWN_SOCKET, SESSION
from sandyard.server.control.admission.identity import denied
from sandyard.server.control.approvals import decide, find
from sandyard.server.store import approvals

operations = Operations("access")


@operations.add(
    "POST /v1/keys",
    Permission.ADMIN,
    output=CREATED_SECRET,
    replay=Replay(
        "key create", answer=lambda call, earlier: call.services.keyring.describe(call.caller, earlier.result)
    ),
)
async def create_key(call: Call, body: KeyRequest) -> KeyInfo:
    """Create a key. The key itself is in this answer alone, and not in the answer to a repeat."""
    return await call.services.keyring.create(call.context, body)


@operations.add("GET /v1/keys", Permission.ADMIN)
async def list_keys(call: Call) -> Page[KeyInfo]:
    """List the tenant's keys, or every tenant's for an admin of all."""
    return Page[KeyInfo](items=await call.services.keyring.search(call.caller))


@operations.add(
    "DELETE /v1/keys/{key}",
    Permission.ADMIN,
    replay=Replay("key revoke", answer=lambda call, key: call.services.keyring.describe(call.caller, key)),
)
async def revoke_key(call: Call, key: str) -> KeyInfo:
    """Revoke a key. Its open calls are cut off, and its sandboxes live on."""
    return await call.services.keyring.revoke(call.context, key)


@operations.add("POST /v1/console/tickets", Permission.READ, output=CREATED_SECRET)
async def issue_ticket(call: Call) -> ConsoleTicket:
    """Make a link that signs a browser in to the console. It works once, within two minutes.

    Over the home's socket, this also opens a port on loopback for the console.
    """
    if SESSION in call.scope:
        raise denied("permission", "a session cannot get a ticket, since it could then renew itself")
    with suppress(SandyardError):
        call.fleet()  # so that a private server shows this caller's config
    sessions = call.services.sessions
    base = call.services.sockets.console_url() if call.scope[OWN_SOCKET] else ""
    ticket = await sessions.add(call.caller, ticket=True)
    link = f"{base}/console#ticket={sessions.token('ticket', ticket)}"  # a browser sends no fragment
    return ConsoleTicket(url=link, expires_at=moment(ticket.expires_at))


@operations.add("GET /v1/approvals", Permission.ADMIN)
async def list_approvals(
    call: Call, include_decided: bool = False, limit: PageSize = 200, page: PageToken = None
) -> Page[Approval]:
    """List the requests that wait for approval, oldest first."""
    return await call.services.database.run(
        approvals.search, call.caller.scope, decided=include_decided, after=page or 0, limit=limit
    )


@operations.add("GET /v1/approvals/{approval}", Permission.READ)
async def describe_approval(call: Call, approval: str) -> Approval:
    """Describe a request that needs approval, and say whether it has got that."""
    return (await call.services.database.run(find, call.caller, approval)).info()


def _decision(kind: str) -> Replay:
    return Replay(kind, lambda approval, body: [approval, body.note], describe_approval.handler)


@operations.add("POST /v1/approvals/{approval}/approve", Permission.ADMIN, replay=_decision("approval approved"))
async def approve_request(call: Call, approval: str, body: ApprovalDecision) -> Approval:
    """Approve a request. This starts nothing: its caller can now repeat it once, under the same request ID."""
    return await call.services.database.run(decide, call.context, approval, "approved", body.note)


@operations.add("POST /v1/approvals/{approval}/deny", Permission.ADMIN, replay=_decision("approval denied"))
async def deny_request(call: Call, approval: str, body: ApprovalDecision) -> Approval:
    """Deny a request that waits for approval."""
    return await call.services.database.run(decide, call.context, approval, "denied", body.note)
