"""The routes of E2B's control API: sandboxes, and their snapshots and forks, which keep only files."""

import time
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from pydantic import Field
from starlette.responses import Response

from sandyard.model.access import Permission
from sandyard.model.catalog import SnapshotInfo, SnapshotRequest
from sandyard.model.errors import ErrorCode, RefusalError, SandyardError, invalid
from sandyard.model.names import Name
from sandyard.model.network import Network, NetworkSetting
from sandyard.model.request import Extension, SandboxRequest, TimeLimits
from sandyard.model.sandbox import Cleanup, SandboxInfo, Selection, State
from sandyard.model.units import MAX_DURATION
from sandyard.model.validation import Moment, parse
from sandyard.server.api.e2b import errors, labels, pausing, views
from sandyard.server.api.e2b.calls import WAIT, E2bCall, answer
from sandyard.server.api.e2b.errors import not_served
from sandyard.server.api.e2b.pausing import PAUSED_STATES
from sandyard.server.api.e2b.requests import Body, Egress, NewSandbox, Seconds, refuse_memory
from sandyard.server.api.inputs import From, PageSize
from sandyard.server.api.operation import Operations
from sandyard.server.api.v1 import catalog, network, sandboxes
from sandyard.server.control.admission.entitlements import denial
from sandyard.server.control.admission.policy import Violation

operations = Operations()

_BUILT_IN = "base", "code-interpreter-v1"  # each is our `base`, unless the tenant has a template of that name
_STATES = {"running": [State.READY, State.RUNNING], "paused": [*PAUSED_STATES]}


def _untagged(name: str) -> str:
    return name.removesuffix(":default").removesuffix(":latest")


async def _source(call: E2bCall, name: str) -> dict[str, str]:
    """Return the field of our request that an E2B template's name stands for."""
    try:
        await catalog.describe_template(call.for_lookup(), name)
    except SandyardError as error:
        if error.subtype != "template_not_found":
            raise
    else:
        return {"template": name}
    if name in _BUILT_IN:
        return {}
    if any(name in (each.id, each.name) for each in (await catalog.list_snapshots(call.for_lookup())).items):
        return {"snapshot": name}
    message = f"template {name[:80]!r} not found; `sandyard template create` makes one from an image or a snapshot"
    raise SandyardError(ErrorCode.NOT_FOUND, "template_not_found", message)


async def _find_live(call: E2bCall, _: object) -> SandboxInfo:
    """Describe the sandbox in the path. Raise if it is still starting, or has ended."""
    info = await sandboxes.describe_sandbox(call.for_lookup(), call.path_params["sandbox"])
    if info.state.final or info.state.starting:
        raise info.unusable()
    return info


Live = Annotated[SandboxInfo, From(_find_live)]


async def _with_tokens(call: E2bCall, info: SandboxInfo) -> dict[str, object]:
    """Describe a sandbox that the caller has just created or connected to, and issue its tokens."""
    if info.state.starting:
        raise info.unusable().after_acting()
    tokens = await call.services.access_tokens.issue(call.caller, info.id)
    secrets = {"envdAccessToken": tokens["access"], "trafficAccessToken": tokens["traffic"]}
    return views.brief(info, call.settings.domain) | secrets


@operations.add(["POST /sandboxes", "POST /v2/sandboxes"], Permission.CREATE)
async def create(call: E2bCall, body: NewSandbox) -> Response:
    rule = call.fleet().tenants[call.caller.tenant].no_public_previews
    if rule and body.network.allow_public_traffic:
        raise denial(Violation(rule, "a sandbox's ports must be private"))
    fields = body.request(call.services.config.last_good.e2b, may_be_public=not rule)
    request = parse(SandboxRequest, {**fields, **await _source(call, _untagged(body.template_id))})
    info = await sandboxes.create_sandbox(call.idempotent(), request, wait=WAIT, confirm=call.confirmed)
    return answer(await _with_tokens(call, info), 201)


class _Query(Body):
    metadata: str = ""
    state: str = "running,paused"
    template: str | None = None
    started_after: Moment | None = None
    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(default=100, ge=1, le=1000)
    next_token: int | None = Field(default=None, ge=0, lt=1 << 62)

    def filter(self) -> sandboxes.Filter:
        names = self.state.split(",")
        if unknown := set(names) - _STATES.keys():
            raise invalid(f"state: {min(unknown)[:40]!r} is not running or paused")
        pairs = {unquote(key): unquote(value) for key, value in parse_qsl(self.metadata, keep_blank_values=True)}
        wanted = parse(Selection, {"labels": pairs}).labels  # this refuses a key with `=`, which would be split wrongly
        states = {state for name in names for state in _STATES[name]}
        return parse(sandboxes.Filter, {"state": [*states], "label": [*map("=".join, wanted.items())]})

    def matches(self, info: SandboxInfo) -> bool:
        """Check the conditions that our own filter does not have."""
        if self.started_after and (not info.ready_at or info.ready_at.timestamp() < self.started_after.timestamp()):
            return False
        return not self.template or _untagged(self.template) == _untagged(views.template_of(info))


async def _matching(
    call: E2bCall, query: _Query, start: int | None, limit: int
) -> tuple[list[SandboxInfo], int | None]:
    """Return up to `limit` sandboxes that match, and the page token of those that have not been looked at."""
    wanted = query.filter()
    found: list[SandboxInfo] = []
    while len(found) < limit:
        page = await sandboxes.list_sandboxes(
            call, wanted, oldest_first=query.order == "asc", limit=limit - len(found), page=start
        )
        found += [info for info in page.items if query.matches(info)]
        if not page.next_page:
            return found, None
        start = int(page.next_page)
    return found, start


@operations.add(["GET /sandboxes", "GET /v2/sandboxes"], Permission.READ)
async def list_sandboxes(call: E2bCall) -> Response:
    query = parse(_Query, {key: ",".join(call.query_params.getlist(key)) for key in call.query_params})
    found, rest = await _matching(call, query, query.next_token, query.limit)
    has_more = rest is not None and (await _matching(call, query, rest, 1))[0]
    items = [views.listed(info, call.settings.domain) for info in found]
    return answer(items, next_token=str(rest) if has_more else None)


@operations.add("GET /sandboxes/{sandbox}", Permission.READ)
async def describe(call: E2bCall, info: Live) -> Response:
    """Describe a sandbox. Older SDKs connect by this call, so a caller who may connect also gets the access token."""
    view = views.detailed(info, call.settings.domain)
    if Permission.CREATE in call.caller.permissions:
        view["envdAccessToken"] = (await call.services.access_tokens.issue(call.caller, info.id))["access"]
    return answer(view)


@operations.add("DELETE /sandboxes/{sandbox}", Permission.CREATE)
async def kill(call: E2bCall, sandbox: str) -> None:
    info = await sandboxes.describe_sandbox(call.for_lookup(), sandbox)
    if info.state.final and info.cleanup == Cleanup.CONFIRMED:
        raise info.unusable()
    info = await sandboxes.delete_sandbox(call, info.id, wait=50)
    if info.cleanup != Cleanup.CONFIRMED:
        message = f"sandbox {info.id} has ended, but its cleanup is {info.cleanup}; the server keeps trying"
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied")


class _Timeout(Body):
    timeout: int = Field(ge=0, le=MAX_DURATION)


@operations.add("POST /sandboxes/{sandbox}/timeout", Permission.CREATE)
async def set_timeout(call: E2bCall, info: Live, body: _Timeout) -> None:
    if info.state in PAUSED_STATES:
        raise info.unusable()
    if body.timeout:
        await sandboxes.extend_sandbox(
            call.idempotent(), info.id, Extension(ttl=body.timeout, exact=True), wait=WAIT, confirm=call.confirmed
        )
    else:
        await sandboxes.update_lifetime(call, info.id, TimeLimits(ttl=0))


class _Retention(Body):
    paused_retention_seconds: Seconds | None = None


@operations.add("PUT /sandboxes/{sandbox}/paused-retention", Permission.CREATE)
async def set_retention(call: E2bCall, sandbox: str, body: _Retention) -> None:
    if not body.paused_retention_seconds:
        raise not_served("keeping a sandbox for ever", "give a number of seconds")
    await sandboxes.update_lifetime(call, sandbox, TimeLimits(retain=body.paused_retention_seconds))


class _Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False  # our pause always needs the guest's answer


@operations.add("POST /sandboxes/{sandbox}/pause", Permission.CREATE)
async def pause(call: E2bCall, info: Live, body: _Pause) -> None:
    if info.state in PAUSED_STATES:
        raise SandyardError(ErrorCode.CONFLICT, "already_paused", f"sandbox {info.id} is already paused")
    if body.memory:
        await pausing.pause(call, info)
    else:
        await sandboxes.stop_sandbox(call, info.id, wait=WAIT)


class _Connect(Body):
    timeout: Seconds | None = None
    memory: bool = True
    memory_mb: int | None = Field(default=None, alias="memoryMB")
    cpu_count: int | None = None
    auto_pause: bool | None = None  # older SDKs send it again


@operations.add(
    ["POST /sandboxes/{sandbox}/connect", "POST /v2/sandboxes/{sandbox}/connect", "POST /sandboxes/{sandbox}/resume"],
    Permission.CREATE,
)
async def connect(call: E2bCall, info: Live, body: _Connect) -> Response:
    view = views.brief(info, None)
    if body.memory_mb not in (None, view["memoryMB"]) or body.cpu_count not in (None, view["cpuCount"]):
        raise not_served("a new size at a resume", "create a sandbox of that size from a snapshot")
    ttl = body.timeout or 300
    if info.state in PAUSED_STATES:
        if not body.memory:
            await sandboxes.stop_sandbox(call, info.id, wait=WAIT)
        return answer(await _with_tokens(call, await pausing.resume(call, info, ttl, confirm=call.confirmed)), 201)
    try:
        await sandboxes.extend_sandbox(call, info.id, Extension(ttl=ttl), wait=WAIT, confirm=call.confirmed)
    except SandyardError as error:  # a refusal of time that the caller did not ask for must not keep it out
        if body.timeout or not (isinstance(error, RefusalError) or error.subtype == "cannot_extend"):
            raise
    return answer(await _with_tokens(call, info))


@operations.add("PUT /sandboxes/{sandbox}/network", Permission.CREATE)
async def update_network(call: E2bCall, sandbox: str, body: Egress) -> None:
    setting = body.setting(call.settings) or NetworkSetting(mode=Network.NONE)
    await network.set_network(call.idempotent(), sandbox, setting)


@operations.add("GET /sandboxes/{sandbox}/metrics", Permission.READ)
async def metrics(call: E2bCall, info: Live, start: int = 0, end: int = 1 << 62) -> Response:
    """A sample is taken only on request, so that an idle sandbox costs nothing."""
    if info.state == State.STOPPED:
        return answer([])
    samples = (await call.boot_of(info.id)).samples
    is_fresh = samples and views.second_of(samples[-1]) == int(time.time())
    if info.usable and not is_fresh:
        try:
            samples.append(await sandboxes.measure_load(call, info.id))
        except SandyardError as error:
            if error.subtype == "no_capability":
                raise not_served("metrics on this sandbox's backend") from None
            raise
    return answer([views.metrics(load) for load in samples if start <= views.second_of(load) <= end])


def _snapshot_view(info: SnapshotInfo) -> dict[str, object]:
    return {"snapshotID": info.id, "names": [info.name] if info.name else []}


class _NewSnapshot(Body):
    name: Name | None = None
    memory: bool | None = None


@operations.add("POST /sandboxes/{sandbox}/snapshots", Permission.IMAGES, Permission.EXEC)
async def take_snapshot(call: E2bCall, sandbox: str, body: _NewSnapshot) -> Response:
    if body.memory:
        raise refuse_memory("a snapshot")
    info = await catalog.take_snapshot(
        call.idempotent(), sandbox, SnapshotRequest(name=body.name), confirm=call.confirmed
    )
    return answer(_snapshot_view(info), 201)


@operations.add("GET /snapshots", Permission.READ)
async def list_snapshots(
    call: E2bCall,
    sandbox_id: Annotated[str | None, Field(alias="sandboxID")] = None,
    name: str | None = None,
    limit: PageSize = 100,
    next_token: Annotated[str | None, Field(alias="nextToken")] = None,
) -> Response:
    """List snapshots, newest first. A page token is the sort key of the last one that was given."""
    by_key = {
        f"{info.created_at.timestamp():020.6f}-{info.id}": info
        for info in (await catalog.list_snapshots(call)).items
        if sandbox_id in (None, info.sandbox_id) and (not name or _untagged(name) in (info.name, info.id))
    }
    keys = sorted((key for key in by_key if not next_token or key < next_token), reverse=True)
    items = [_snapshot_view(by_key[key]) for key in keys[:limit]]
    return answer(items, next_token=keys[limit - 1] if len(keys) > limit else None)


@operations.add("DELETE /templates/{name}", Permission.IMAGES)
async def delete_snapshot(call: E2bCall, name: str) -> None:
    await catalog.delete_snapshot(call, _untagged(name))


class _Forks(Body):
    timeout: Seconds = 300
    count: int = Field(default=1, ge=1, le=20)


@operations.add("POST /sandboxes/{sandbox}/fork", Permission.CREATE, Permission.EXEC)
async def fork(call: E2bCall, source: Live, body: _Forks) -> Response:
    """Fork a sandbox. The later forks are made from the first, which is still unused, so all have the same files."""
    changes = SandboxRequest(
        ttl=body.timeout, on_expiry=source.initial_on_expiry, labels={labels.TEMPLATE: views.template_of(source)}
    )

    async def fork_of(parent: str, suffix: str) -> dict[str, object]:
        info = await sandboxes.fork_sandbox(call.idempotent(suffix), parent, changes, wait=WAIT, confirm=call.confirmed)
        return await _with_tokens(call, info)

    first = await fork_of(source.id, "")
    results: list[object] = [{"sandbox": first}]
    for number in range(1, body.count):
        try:
            results.append({"sandbox": await fork_of(str(first["sandboxID"]), f"-{number}")})
        except SandyardError as error:
            status, _ = errors.for_sandbox_call(error)
            results.append({"error": {"code": status, "message": error.message}})
    return answer(results, 201)
