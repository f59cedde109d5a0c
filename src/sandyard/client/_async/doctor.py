"""Finds out what really works, by doing it."""

import shlex
from typing import TYPE_CHECKING

from sandyard.model.access import Permission, Readiness
from sandyard.model.capabilities import Check, Diagnosis
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.request import Isolation
from sandyard.model.sandbox import Cleanup

from .canaries import RESTART, both_canaries, command_canary, failed
from .sandbox import AsyncSandbox

if TYPE_CHECKING:
    from .client import AsyncClient


def _not_tried(why: str, remedy: str | None = None) -> list[Check]:
    return [Check(name="sandbox", ok=False, required=False, detail=f"none was tried, since {why}", remedy=remedy)]


async def _canaries(client: "AsyncClient", who: Readiness, isolation: Isolation | None) -> list[Check]:
    """Spends nothing, and asks no admin."""
    if not {Permission.CREATE, Permission.EXEC, Permission.READ} <= {*who.permissions}:
        return _not_tried(f"this {who.role} key may not create and use one")
    try:
        plan = await client.dry_run(isolation=isolation)
        if plan.billable:
            return _not_tried(f"backend {plan.backend} is billable", "sandyard run --yes -- true")
        if plan.needs_approval:
            return _not_tried(f"{plan.needs_approval[0]} demands an approval")
        box = await client.create(isolation=isolation, ttl=min(plan.ttl, 180), labels={"sandyard": "doctor"})
    except SandyardError as error:
        check = failed("sandbox", error)
        if error.code in (ErrorCode.POLICY_DENIED, ErrorCode.QUOTA_EXCEEDED):
            check = check.model_copy(update={"remedy": None, "mended_by": "the server's operator"})
        return [check]
    python = "python3", "-c", "import pip, sys; print(sys.argv[1])"
    try:
        checks = await both_canaries(box)
        try:
            with_pip = await command_canary(box, None, "python", python, f"python3 -m ensurepip; {RESTART}")
        except SandyardError as error:
            with_pip = failed("python", error)
        checks.append(with_pip.model_copy(update={"required": False}))
    finally:
        cleanup = await _clean_up(box)
    return [*checks, cleanup]


async def _clean_up(box: AsyncSandbox) -> Check:
    try:
        ended = await box.delete()
    except SandyardError as error:
        return failed("cleanup", error)
    ok = ended.cleanup == Cleanup.CONFIRMED
    remedy = None if ok else f"sandyard events {box.id}"
    return Check(name="cleanup", ok=ok, detail=f"the trial sandbox's cleanup is {ended.cleanup}", remedy=remedy)


async def diagnose(client: "AsyncClient") -> Diagnosis:
    try:
        status = await client.server_status(start=True)
    except SandyardError as error:
        return unready(error)
    process = f", as process {status.pid}" * bool(status.pid)
    checks = [Check(name="server", ok=True, detail=f"version {status.version} answers{process}")]
    try:
        backends, who, pools = await client.backends(refresh=True), await client.readiness(), await client.pools()
    except SandyardError as error:
        edit = '"${EDITOR:-vi}" ' + shlex.quote(str(error.details.get("file", "config.toml")))
        theirs = {} if status.pid else {"remedy": None, "mended_by": "the server's operator"}
        return Diagnosis(ready=False, checks=[*checks, failed("config", error, edit).model_copy(update=theirs)])
    if who.key_id:
        detail = f"{who.key_id}, of {who.owner} in tenant {who.tenant}: {who.role}, with {', '.join(who.permissions)}"
        checks.append(Check(name="key", ok=True, detail=detail))
    has_free = any(not (backend.billable or backend.capabilities.problem) for backend in backends)
    for check in who.checks:
        needed = check.ok or not (has_free or check.name.startswith("provider"))
        checks.append(check.model_copy(update={"name": f"billing: {check.name}", "required": needed}))

    usable = [backend.capabilities.isolation for backend in backends if not backend.capabilities.problem]
    for backend in backends:
        for check in backend.capabilities.checks:
            # One backend that works is enough.
            changes = {"name": f"{backend.name}: {check.name}", "required": check.required and (check.ok or not usable)}
            checks.append(check.model_copy(update=changes))
    for pool in pools:
        detail = pool.problem or f"{pool.ready} of {pool.size} are ready"
        checks.append(Check(name=f"pool {pool.name}", ok=not pool.problem, required=False, detail=detail))
    if usable:
        isolated = any(isolation.satisfies(Isolation.CONTAINER) for isolation in usable)
        checks += await _canaries(client, who, None if isolated else usable[0])
    return Diagnosis(ready=all(check.ok for check in checks if check.required), checks=checks)


def unready(error: SandyardError) -> Diagnosis:
    """For when there is no server to ask."""
    if error.code in (ErrorCode.UNAUTHENTICATED, ErrorCode.PERMISSION_DENIED):
        check = failed("key", error, "sandyard key create --tenant TENANT --role agent")
        return Diagnosis(ready=False, checks=[check.model_copy(update={"mended_by": "an admin of the server"})])
    remedy = (
        "unset SANDYARD_URL SANDYARD_API_KEY" if "SANDYARD_URL" in error.message or error.subtype == "api_key" else None
    )
    remedy = remedy or (
        "export SANDYARD_HOME=/var/tmp/sandyard-$(id -u)" if error.subtype == "home" else "sandyard serve"
    )
    return Diagnosis(ready=False, checks=[failed("server", error, remedy)])
