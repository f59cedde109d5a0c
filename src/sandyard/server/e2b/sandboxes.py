"""Creating, finding, pausing and ending sandboxes."""

from typing import Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Response
from pydantic import Field
from sqlalchemy import Connection

from sandyard.admission.applicant import denial
from sandyard.admission.policy import Breach
from sandyard.catalog import lookup
from sandyard.model.access import Permission
from sandyard.model.errors import ErrorCode, RefusalError, SandyardError, invalid
from sandyard.model.network import Network, NetworkSetting
from sandyard.model.request import Amendment, SandboxRequest
from sandyard.model.sandbox import Cleanup, SandboxInfo, Selection, State
from sandyard.model.units import MAX_DURATION
from sandyard.model.validation import Moment, parse
from sandyard.server.e2b import pausing, views
from sandyard.server.e2b.calls import E2bCall, answer
from sandyard.server.e2b.errors import not_served
from sandyard.server.e2b.pausing import WAIT
from sandyard.server.e2b.terms import Body, Egress, NewSandbox, Seconds
from sandyard.server.routes.common import needs, new_router
from sandyard.store import sandboxes
from sandyard.store.records import SandboxRecord

router = new_router("e2b", "")

_BUILT_IN = "base", "code-interpreter-v1"  # each is our `base`, unless the tenant has a template of that name
_STATES = {"running": [State.READY, State.RUNNING], "paused": [*views.AT_REST]}


def untagged(name: str) -> str:
    return name.removesuffix(":default").removesuffix(":latest")


def _source(db: Connection, tenant: str, name: str) -> dict[str, str]:
    if lookup.revisions(db, tenant, name):
        return {"template": name}
    if name in _BUILT_IN:
        return {}
    if lookup.snapshots(db, tenant, name):
        return {"snapshot": name}
    message = f"template {name[:80]!r} not found; `sandyard template create` makes one from an image or a snapshot"
    raise SandyardError(ErrorCode.NOT_FOUND, "template_not_found", message)


async def alive(call: E2bCall, reference: str) -> SandboxRecord:
    record = await call.services.lifecycle.current(call.caller, reference)
    if record.state.final or record.state.starting:
        raise record.info().unusable()
    return record


async def with_tokens(call: E2bCall, info: SandboxInfo) -> dict[str, object]:
    """For one that has just been created or resumed."""
    if info.state.starting or (info.failure and not info.ready_at):
        raise info.unusable().after_acting()
    record = await call.services.lifecycle.resolve(call.caller, info.id)
    tokens = await call.e2b.passes.issue(call.caller, record.id)
    secrets = {"envdAccessToken": tokens["access"], "trafficAccessToken": tokens["traffic"]}
    return views.identity(record, call.settings.domain) | secrets


@router.post("/v2/sandboxes")
@router.post("/sandboxes")
@needs(Permission.CREATE)
async def create(call: E2bCall, wanted: NewSandbox) -> Response:
    rule = call.fleet().tenants[call.caller.tenant].no_public_previews
    if rule and wanted.network.allow_public_traffic:
        raise denial(Breach(rule, "a sandbox's ports must be private"))
    fields = wanted.request(call.services.config.last_good.e2b, may_be_public=not rule)
    source = await call.services.database.run(_source, call.caller.tenant, untagged(wanted.template_id))
    request = parse(SandboxRequest, {**fields, **source})
    info = await call.services.lifecycle.create(call.keyed(), request, call.fleet, WAIT, confirm=call.confirmed)
    return answer(await with_tokens(call, info), 201)


class _Filter(Body):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: Moment | None = None
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(default=100, ge=1, le=1000)
    next_token: int | None = Field(default=None, ge=0, lt=1 << 62)

    def selection(self) -> Selection:
        if unknown := set(names := self.state.split(",")) - _STATES.keys():
            raise invalid(f"state: {min(unknown)[:40]!r} is not running or paused")
        labels = {unquote(key): unquote(value) for key, value in parse_qsl(self.metadata, keep_blank_values=True)}
        return parse(Selection, {"state": [state for name in names for state in _STATES[name]], "labels": labels})

    def keeps(self, record: SandboxRecord) -> bool:
        is_recent = not self.started_after or (record.ready_at or 0) >= self.started_after.timestamp()
        return is_recent and (not self.template or untagged(self.template) == untagged(views.template_of(record)))


@router.get("/v2/sandboxes")
@router.get("/sandboxes")
@needs(Permission.READ)
async def list_sandboxes(call: E2bCall) -> Response:
    query = call.query_params
    wanted = parse(_Filter, {key: ",".join(query.getlist(key)) for key in query})
    await call.services.reconciler.caught_up()
    found: list[tuple[int, SandboxRecord]] = []
    past, how = wanted.next_token, (call.caller.tenant, wanted.selection())
    while len(found) <= wanted.limit and (
        page := await call.services.database.run(
            sandboxes.page_of, *how, past=past, limit=wanted.limit + 1, oldest_first=wanted.order == "asc"
        )
    ):
        found, past = [*found, *(each for each in page if wanted.keeps(each[1]))], page[-1][0]
    more = {"X-Next-Token": str(found[wanted.limit - 1][0])} if len(found) > wanted.limit else {}
    return answer([views.listed(record, call.settings.domain) for _, record in found[: wanted.limit]], 200, more)


@router.get("/sandboxes/{sandbox}")
@needs(Permission.READ)
async def describe(call: E2bCall, sandbox: str) -> Response:
    """Older SDKs connect by this call, so whoever may connect gets the token."""
    shown = views.detailed(record := await alive(call, sandbox), call.settings.domain)
    if Permission.CREATE in call.caller.permissions:
        shown["envdAccessToken"] = (await call.e2b.passes.issue(call.caller, record.id))["access"]
    return answer(shown)


@router.delete("/sandboxes/{sandbox}")
@needs(Permission.CREATE)
async def kill(call: E2bCall, sandbox: str) -> Response:
    lifecycle = call.services.lifecycle
    if (record := await lifecycle.current(call.caller, sandbox)).state.final and record.cleanup == Cleanup.CONFIRMED:
        raise record.info().unusable()
    if (info := await lifecycle.delete(call.step(), record.id, "deleted", 50)).cleanup != Cleanup.CONFIRMED:
        message = f"sandbox {info.id} has ended, but its cleanup is {info.cleanup}; the server keeps trying"
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied")
    return Response(status_code=204)


class _Timeout(Body):
    timeout: int = Field(ge=0, le=MAX_DURATION)


@router.post("/sandboxes/{sandbox}/timeout")
@needs(Permission.CREATE)
async def set_timeout(call: E2bCall, sandbox: str, wanted: _Timeout) -> Response:
    if (record := await alive(call, sandbox)).state in views.AT_REST:
        raise record.info().unusable()
    if wanted.timeout:
        await call.services.lifecycle.extend(call.keyed(), record.id, wanted.timeout, call.fleet, WAIT)
    await call.services.lifecycle.amend(call.step(), record.id, Amendment(ttl=wanted.timeout))
    return Response(status_code=204)


class _Retention(Body):
    paused_retention_seconds: Seconds | None = None


@router.put("/sandboxes/{sandbox}/paused-retention")
@needs(Permission.CREATE)
async def set_retention(call: E2bCall, sandbox: str, wanted: _Retention) -> Response:
    if not wanted.paused_retention_seconds:
        raise not_served("keeping a sandbox for ever", "give a number of seconds")
    await call.services.lifecycle.amend(call.step(), sandbox, Amendment(retain=wanted.paused_retention_seconds))
    return Response(status_code=204)


class _Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False  # a pause always needs its answer


@router.post("/sandboxes/{sandbox}/pause")
@needs(Permission.CREATE)
async def pause(call: E2bCall, sandbox: str, wanted: _Pause | None = None) -> Response:
    if (record := await alive(call, sandbox)).state in views.AT_REST:
        raise SandyardError(ErrorCode.CONFLICT, "already_paused", f"sandbox {record.id} is already paused")
    if wanted and not wanted.memory:
        await pausing.switch(call.services, call.caller, record.id, "stop")
    else:
        await pausing.pause(call.services, call.caller, record)
    return Response(status_code=204)


class _Connection(Body):
    timeout: Seconds | None = None
    memory: bool = True
    memory_mb: int | None = Field(default=None, alias="memoryMB")
    cpu_count: int | None = None
    auto_pause: bool | None = None  # older SDKs send it again


@router.post("/v2/sandboxes/{sandbox}/connect")
@router.post("/sandboxes/{sandbox}/connect")
@router.post("/sandboxes/{sandbox}/resume")
@needs(Permission.CREATE)
async def connect(call: E2bCall, sandbox: str, given: _Connection | None = None) -> Response:
    wanted, record = given or _Connection(), await alive(call, sandbox)
    has, ttl = views.identity(record, None), wanted.timeout or 300
    if wanted.memory_mb not in (None, has["memoryMB"]) or wanted.cpu_count not in (None, has["cpuCount"]):
        raise not_served("a new size at a resume", "create a sandbox of that size from a snapshot")
    if resumes := record.state in views.AT_REST:
        if not wanted.memory:
            await pausing.switch(call.services, call.caller, record.id, "stop")
        await pausing.resume(call.services, call.caller, record, ttl)
    else:
        try:
            await call.services.lifecycle.extend(call.step(), record.id, ttl, call.fleet, WAIT)
        except SandyardError as error:  # time that nobody asked for is no reason to keep its owner out
            if wanted.timeout or not (isinstance(error, RefusalError) or error.subtype == "cannot_extend"):
                raise
    return answer(await with_tokens(call, record.info()), 201 if resumes else 200)


@router.put("/sandboxes/{sandbox}/network")
@needs(Permission.CREATE)
async def update_network(call: E2bCall, sandbox: str, wanted: Egress) -> Response:
    setting = wanted.setting(call.settings) or NetworkSetting(mode=Network.NONE)
    fleet = call.fleet_for(setting)
    await call.services.networks.set(call.keyed(), sandbox, setting, fleet)
    return Response(status_code=204)
