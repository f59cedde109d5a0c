"""Asks the server what would become of a task, and allocates nothing."""

from typing import Any

from sandyard.client._sync.client import Client
from sandyard.documents.values import Location
from sandyard.model.base import Model
from sandyard.model.capabilities import DryRun
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.network import Network
from sandyard.tasks.plan import Plan
from sandyard.tasks.stacks import TaskStack, options_of

_ABOUT_THE_REQUEST = ErrorCode.INVALID_ARGUMENT, ErrorCode.NOT_FOUND, ErrorCode.UNSUPPORTED


class TaskCheck(Model):
    """A summary of what a run would do. Times are in seconds."""

    name: str
    deliverable: str
    budget: float
    reserve: float
    stage_timeouts: float
    inputs: list[str]
    input_size: int
    stages: list[str]
    artifacts: list[str]
    route: DryRun
    warnings: list[str]
    services: list[str] = []  # with `compose`; `route` is then that of the whole stack


def _locate(error: SandyardError, plan: Plan, at: Location, preface: str = "") -> None:
    """Add the task's file and line to an error from the server."""
    located = plan.document.error(at, preface + error.message)
    error.message, error.details = located.message, error.details | located.details


def _key_at_fault(refusal: SandyardError, plan: Plan, client: Client) -> Location:
    """Find the first key under `sandbox` without which the server no longer gives this refusal."""
    request = plan.request()
    for key in plan.task.sandbox.model_dump(exclude_unset=True):
        try:
            client.dry_run(**{name: value for name, value in request.items() if name != key})
        except SandyardError as error:
            if error.subtype == refusal.subtype or error.code not in _ABOUT_THE_REQUEST:
                continue
        return "sandbox", key
    return ("sandbox",)


def _check_networks(plan: Plan, route: DryRun, client: Client) -> None:
    """Check that each stage's own network passes the policy, and needs no approval."""
    for index, stage in enumerate(plan.task.stages):
        if not (stage.network and (stage.allow or stage.network != route.network)):
            continue
        at = "stages", index, "allow" if stage.allow else "network"
        try:
            if "gateway" not in route.features:
                message = f"backend {route.backend} cannot change a network"
                raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message)
            own = client.dry_run(**(plan.request() | dict[str, Any](network=stage.network, allow=stage.allow or None)))
            if rules := [rule for rule in own.needs_approval if rule.endswith((".networks", ".egress"))]:
                message = f"{rules[0]} demands an approval for that; ask for it under `sandbox`, and not in a stage"
                raise SandyardError(ErrorCode.POLICY_DENIED, "networks", message)
        except SandyardError as error:
            _locate(error, plan, at, f"stage {stage.name!r}: ")
            raise


def _stack_route(plan: Plan, stack: TaskStack, client: Client) -> DryRun:
    try:
        found = client.stacks.dry_run(stack.project, **options_of(plan.request()))
    except SandyardError as error:
        if error.code in _ABOUT_THE_REQUEST:
            _locate(error, plan, ("compose",))
        raise
    backend = next(each for each in client.backends() if each.name == found.backend)
    return DryRun(
        **dict(found),
        isolation=backend.capabilities.isolation,
        cost_class=backend.capabilities.cost_class,
        network=plan.task.sandbox.network or Network.NONE,
        environment_class=None,
        fallback=False,
        verdicts=[],
    )


def _sandbox_route(plan: Plan, client: Client) -> DryRun:
    try:
        route = client.dry_run(**plan.request())
    except SandyardError as error:
        if error.code in _ABOUT_THE_REQUEST:
            _locate(error, plan, _key_at_fault(error, plan, client))
        raise
    _check_networks(plan, route, client)
    return route


def dry_run_task(plan: Plan, client: Client) -> TaskCheck:
    """Dry-run the task's request, and raise what a create would."""
    task, stack = plan.task, plan.stack
    route = _stack_route(plan, stack, client) if stack else _sandbox_route(plan, client)
    unchecked = [artifact.path for artifact in task.artifacts if not artifact.check and artifact.json_schema is None]
    warnings = [f"{path} has no check and no schema" for path in unchecked]
    timeouts = sum(stage.timeout or 0 for stage in task.stages)
    if timeouts + task.reserved > task.budget + 1e-6:
        warnings.append("with the optional stages' timeouts the budget is exceeded, so time may run short")
    return TaskCheck(
        name=task.name,
        deliverable=task.deliverable,
        budget=task.budget,
        reserve=task.reserved,
        stage_timeouts=timeouts,
        inputs=[upload.destination for upload in plan.uploads],
        input_size=plan.input_size,
        stages=[stage.name for stage in task.stages],
        artifacts=[artifact.path for artifact in task.artifacts],
        route=route,
        warnings=warnings + (stack.plan.warnings if stack else []),
        services=[*stack.plan.services] if stack else [],
    )
