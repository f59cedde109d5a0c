"""Works out a run's outcome, cost and caveats from its manifest alone."""

from decimal import Decimal

from sandyard.model.money import Cost
from sandyard.model.sandbox import Cleanup, State
from sandyard.model.units import format_count
from sandyard.tasks.records import Attempt, RunManifest, Step, TaskOutcome


def _what_happened(step: Step) -> str:
    verbs = {"failed": "failed", "skipped": "was skipped", "unknown": "has an unknown outcome"}
    name = f"stage {step.name!r}" if step.kind == "stage" else f"the {step.name} step"
    return f"{name} {verbs.get(step.status, 'did not finish')}: {step.message}".removesuffix(": ")


def is_failure(step: Step) -> bool:
    """Return whether this step fails the whole task."""
    return step.status in ("failed", "timed_out") and not (step.optional or step.out_of_time)


def unsettled(manifest: RunManifest) -> list[Step]:
    return [step for step in manifest.user_stages if step.status == "unknown" and step.effects == "external"]


def ran_out_of_time(manifest: RunManifest) -> bool:
    """Return whether a timeout or the budget ended a step that the task needed."""
    steps = *manifest.stages, *manifest.checks
    return any(not step.optional and (step.status == "timed_out" or step.out_of_time) for step in steps)


def decide(manifest: RunManifest) -> tuple[TaskOutcome, str]:
    if unknown := unsettled(manifest):
        return "unknown", f"{_what_happened(unknown[0])}; it acts on the outside, so find out whether it did"
    work = [step for step in manifest.stages if step.kind == "stage" or step.name in ("start", "inspect", "upload")]
    undone = [step for step in work if not step.done]
    lost, verified = manifest.sandboxes[-1].lost, sum(artifact.verified for artifact in manifest.artifacts)
    rejected = sorted((each for each in manifest.artifacts if not each.verified), key=lambda each: each.optional)
    delivered = f"{format_count(verified, 'file')} verified" if verified else "nothing was verified"

    if failure := next(filter(is_failure, undone), None):
        return "failed", f"{_what_happened(failure)}; {delivered}"
    short = [step for step in (*undone, *manifest.checks) if step.out_of_time]
    reasons = [
        *([lost] if lost else []),
        *(_what_happened(step) for step in undone if step.out_of_time),
        *(f"{each.path}: {each.problems[0]}" for each in rejected if each.problems and not each.optional),
        *map(_what_happened, undone),
        *(f"{each.path}: {each.problems[0]}" for each in rejected if each.problems),
    ]
    if verified and not reasons and not rejected:
        return "succeeded", f"every stage finished; {delivered}"
    # Lack of time excuses a required artifact only if it cut something short that the artifact may have needed.
    excused = lost or any(not step.optional for step in short)
    useful = verified and (excused or all(each.optional for each in rejected))
    return "partial" if useful else "failed", "; ".join([*reasons[:1], delivered])


def _total_cost(used: list[Attempt]) -> Cost | None:
    costs = [attempt.cost for attempt in used if attempt.cost]
    charged = [cost for cost in costs if Decimal(cost.amount)] or costs[:1]
    if len(costs) < len(used) or len({cost.unit for cost in charged}) != 1:
        return None
    amount = sum(Decimal(cost.amount) for cost in charged)
    return Cost(amount=f"{amount:f}", unit=charged[0].unit, settled=all(cost.settled for cost in costs))


def _limits(manifest: RunManifest) -> list[str]:
    found = []
    latest = manifest.sandboxes[-1]
    if len(manifest.sandboxes) > 1:
        found.append(f"the run took {len(manifest.sandboxes)} sandboxes, each with the whole budget")
    if (latest.seconds or 0) > manifest.budget:
        found.append("the run took longer than its budget")
    for step in manifest.user_stages:
        if step.status == "settled":
            found.append(f"stage {step.name!r} counts as done on the user's word")
        if step.done and step.sandbox_id != latest.sandbox_id:
            found.append(f"stage {step.name!r} ran in an earlier sandbox, so the files that it made there are gone")
        if step.effects == "external" and step.process_id and step.status in ("failed", "timed_out"):
            found.append(f"stage {step.name!r} may have had part of its effect on the outside")
    unchecked = [each.declared for each in manifest.artifacts if each.verified and not (each.checks or each.has_schema)]
    found += [f"there is no check and no schema for {path}" for path in dict.fromkeys(unchecked)]
    return found + manifest.remarks


def update_totals(manifest: RunManifest) -> None:
    used = [attempt for attempt in manifest.sandboxes if attempt.sandbox_id]
    known = [attempt.usage_seconds for attempt in used if attempt.usage_seconds is not None]
    manifest.usage_seconds = round(sum(known), 3) if len(known) == len(used) else None
    manifest.billable = any(attempt.billable for attempt in used) or not used
    manifest.cost = _total_cost([attempt for attempt in used if attempt.billable])
    manifest.seconds = manifest.sandboxes[-1].seconds
    manifest.sandbox_id = used[-1].sandbox_id if used else None
    manifest.stack_id = used[-1].stack_id if used else None
    manifest.limits = _limits(manifest)
    if left := [attempt for attempt in manifest.sandboxes if not attempt.settled]:
        manifest.cleanup = Cleanup.PENDING if all(each.cleanup == Cleanup.PENDING for each in left) else Cleanup.UNKNOWN
    else:
        kept = any(attempt.state == State.STOPPED for attempt in manifest.sandboxes)
        manifest.cleanup = Cleanup.NOT_STARTED if kept else Cleanup.CONFIRMED
