"""Turns what `doctor` finds into checks, each with its remedy."""

import shlex

from sandyard.model.access import Readiness
from sandyard.model.capabilities import BackendInfo, Check, Diagnosis, PoolInfo, ServerStatus
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.sandbox import Cleanup, SandboxInfo

RESTART = "sandyard server stop && sandyard doctor"


def failed(name: str, error: SandyardError, remedy: str = RESTART) -> Check:
    return Check(name=name, ok=False, detail=error.message, remedy=error.hint.command if error.hint else remedy)


def _for_the_operator(check: Check) -> Check:
    return check.model_copy(update={"remedy": None, "mended_by": "the server's operator"})


def not_tried(why: str, remedy: str | None = None) -> Check:
    return Check(name="sandbox", ok=False, required=False, detail=f"none was tried, since {why}", remedy=remedy)


def cannot_create(why: str, remedy: str | None = None) -> Check:
    return Check(name="sandbox", ok=False, detail=why, remedy=remedy, mended_by="an admin of the tenant")


def not_created(error: SandyardError) -> Check:
    check = failed("sandbox", error)
    return _for_the_operator(check) if error.code in (ErrorCode.POLICY_DENIED, ErrorCode.QUOTA_EXCEEDED) else check


def cleanup_of(ended: SandboxInfo) -> Check:
    ok = ended.cleanup == Cleanup.CONFIRMED
    remedy = None if ok else f"sandyard events {ended.id}"
    return Check(name="cleanup", ok=ok, detail=f"the trial sandbox's cleanup is {ended.cleanup}", remedy=remedy)


def answering(status: ServerStatus) -> Check:
    process = f", as process {status.pid}" if status.pid else ""
    return Check(name="server", ok=True, detail=f"version {status.version} answers{process}")


def backends_unknown(error: SandyardError, status: ServerStatus) -> Check:
    """Return the check for a server that runs, but cannot report on its backends."""
    if file := error.details.get("file") or (error.subtype == "config" and "config.toml"):
        check = failed("config", error, '"${EDITOR:-vi}" ' + shlex.quote(str(file)))
    elif error.code == ErrorCode.INTERNAL:
        log = shlex.quote(f"{status.home}/server.log")
        check = failed("bug", error, f"grep Traceback {log} | tail -1  # and report that to Sandyard's maintainers")
    else:
        check = failed("backends", error)
    return check if status.pid else _for_the_operator(check)


def reported(backends: list[BackendInfo], who: Readiness, pools: list[PoolInfo]) -> list[Check]:
    """Return the checks for what the server says of the caller's key, its billing, the backends and the pools."""
    checks = []
    if who.key_id:
        detail = f"{who.key_id}, of {who.owner} in tenant {who.tenant}: {who.role}, with {', '.join(who.permissions)}"
        checks.append(Check(name="key", ok=True, detail=detail))
    has_free = any(not (backend.billable or backend.capabilities.problem) for backend in backends)
    for check in who.checks:
        needed = check.ok or not (has_free or check.name.startswith("provider"))
        checks.append(check.model_copy(update={"name": f"billing: {check.name}", "required": needed}))
    usable = any(not backend.capabilities.problem for backend in backends)
    for backend in backends:
        for check in backend.capabilities.checks:
            # One backend that works is enough.
            changes = {"name": f"{backend.name}: {check.name}", "required": check.required and (check.ok or not usable)}
            checks.append(check.model_copy(update=changes))
    for pool in pools:
        detail = pool.problem or f"{pool.ready} of {pool.size} are ready"
        checks.append(Check(name=f"pool {pool.name}", ok=not pool.problem, required=False, detail=detail))
    return checks


def unreachable(error: SandyardError) -> Diagnosis:
    """Return the diagnosis for a server that cannot be asked."""
    if error.code in (ErrorCode.UNAUTHENTICATED, ErrorCode.PERMISSION_DENIED):
        check = failed("key", error, "sandyard key create --tenant TENANT --role agent")
        return Diagnosis(ready=False, checks=[check.model_copy(update={"mended_by": "an admin of the server"})])
    remedy = "sandyard serve"
    if error.subtype in ("url", "api_key", "bad_answer") or error.details.get("variable") == "SANDYARD_URL":
        remedy = "unset SANDYARD_URL SANDYARD_API_KEY"
    elif error.subtype == "home":
        remedy = "export SANDYARD_HOME=/var/tmp/sandyard-$(id -u)"
    return Diagnosis(ready=False, checks=[failed("server", error, remedy)])
