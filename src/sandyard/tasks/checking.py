"""Asks the server what would become of a task, and allocates nothing."""

from typing import Any

from sandyard.client._sync.client import Client
from sandyard.documents.values import Location
from sandyard.model.base import Model
from sandyard.model.capabilities import DryRun
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.tasks.plan import Plan
from sandyard.tasks.spec import Task


class TaskCheck(Model):
    """What a run would do. Times are in seconds."""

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


def _locate(error: SandyardError, plan: Plan, at: Location, preface: str = "") -> None:
    """Gives the server's error the file and the line that caused it."""
    located = plan.document.error(at, preface + error.message)
    error.message, error.details = located.message, error.details | located.details


def _check_networks(plan: Plan, route: DryRun, client: Client) -> None:
    """A stage's own network must pass the policy as the sandbox's would, and with no approval."""
    for index, stage in enumerate(plan.task.stages):
        if not (stage.network and (stage.allow or stage.network != route.network)):
            continue
        at = "stages", index, "allow" if stage.allow else "network"
        try:
            if "gateway" not in route.features:
                raise SandyardError(
                    ErrorCode.UNSUPPORTED, "no_capability", f"backend {route.backend} cannot change a network"
                )
            own = client.dry_run(**(plan.request() | dict[str, Any](network=stage.network, allow=stage.allow or None)))
            if rules := [rule for rule in own.needs_approval if rule.endswith((".networks", ".egress"))]:
                message = f"{rules[0]} demands an approval for that; ask for it under `sandbox`, and not in a stage"
                raise SandyardError(ErrorCode.POLICY_DENIED, "networks", message)
        except SandyardError as error:
            _locate(error, plan, at, f"stage {stage.name!r}: ")
            raise


def _warnings(task: Task) -> list[str]:
    found = [
        f"{artifact.path} has no check and no schema"
        for artifact in task.artifacts
        if not artifact.check and artifact.json_schema is None
    ]
    if sum(stage.timeout or 0 for stage in task.stages) + task.reserved > task.budget + 1e-6:
        found.append("with the optional stages' timeouts the budget is exceeded, so time may run short")
    return found


def _route(plan: Plan, client: Client) -> DryRun:
    try:
        return client.dry_run(**plan.request())
    except SandyardError as error:
        if error.code in (ErrorCode.INVALID_ARGUMENT, ErrorCode.NOT_FOUND, ErrorCode.UNSUPPORTED):
            asked = plan.task.sandbox.model_dump(mode="json", exclude_unset=True)
            named = [key for key, value in asked.items() if isinstance(value, str) and value in error.message]
            _locate(error, plan, ("sandbox", *named[:1]))
        raise


def try_out(plan: Plan, client: Client) -> TaskCheck:
    """Raises what a create would."""
    task, route = plan.task, _route(plan, client)
    _check_networks(plan, route, client)
    return TaskCheck(
        name=task.name,
        deliverable=task.deliverable,
        budget=task.budget,
        reserve=task.reserved,
        stage_timeouts=sum(stage.timeout or 0 for stage in task.stages),
        inputs=[upload.destination for upload in plan.uploads],
        input_size=plan.input_size,
        stages=[stage.name for stage in task.stages],
        artifacts=[artifact.path for artifact in task.artifacts],
        route=route,
        warnings=_warnings(task),
    )
