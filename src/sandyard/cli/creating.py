"""What `create` and `run` share: making the sandbox, or showing where it would go."""

from typing import TYPE_CHECKING, Any

from sandyard.cli.asking import confirming
from sandyard.cli.options import client
from sandyard.cli.output import out, table
from sandyard.model.capabilities import DryRun
from sandyard.model.sandbox import SandboxInfo, State
from sandyard.model.units import format_duration

if TYPE_CHECKING:
    from sandyard import Sandbox


def describe_route(plan: DryRun) -> str:
    fallback = f", as the fallback class {plan.environment_class}" * plan.fallback
    where = f"would run on {plan.backend}{fallback} (isolation {plan.isolation}, cost class {plan.cost_class})"
    parts = [where if plan.backend else "would wait in the queue"]
    if plan.billable:
        most = plan.max_cost and f"{plan.price}, so at most {plan.max_cost.amount} {plan.max_cost.unit}"
        parts.append(f"{most or 'its price is not known,'} for a ttl of {format_duration(plan.ttl)}")
    parts += ["it needs --yes"] * plan.needs_confirmation
    return "; ".join(parts + [f"it needs an approval, by {rule}" for rule in plan.needs_approval])


def _show_dry_run(plan: DryRun) -> None:
    print(f"{describe_route(plan)}\n")
    rows = [
        (
            verdict.backend,
            verdict.outcome + " (fallback)" * verdict.fallback,
            " and ".join(verdict.reasons) + f" ({verdict.rule})" * bool(verdict.rule),
        )
        for verdict in plan.verdicts
    ]
    table(("BACKEND", "VERDICT", "WHY"), rows)


def dry_run(request: dict[str, Any]) -> None:
    plan = client().dry_run(**request)
    out.done({"dry_run": True, **plan.model_dump(mode="json")}, lambda: _show_dry_run(plan))


def create_sandbox(request: dict[str, Any], request_id: str, *, yes: bool, wait: bool = True) -> "Sandbox":
    said: set[str] = set()
    with out.bar() as show:

        def on_wait(info: SandboxInfo) -> None:
            if show and info.progress:
                show(f"{info.progress.phase} {info.image}", info.progress.done, info.progress.total or None)
            elif info.progress or info.state == State.REQUESTED:
                doing = f"pulling {info.image}" if info.progress else "waiting in the queue"
                if doing not in said:
                    said.add(doing)
                    out.status(doing)

        box = confirming(
            lambda ok: client().create(wait=wait, confirm=ok, request_id=request_id, on_wait=on_wait, **request),
            yes=yes,
        )
    info = box.latest
    if info.fallback:
        got = f"{info.environment_class}, with isolation {info.isolation}"
        out.note("fallback", f"no backend could take what was asked for, so this is the fallback class {got}")
    if unmet := [name for name in (info.limits.not_enforced if info.limits else []) if request[name]]:
        out.note("limits", f"not enforced here: {', '.join(unmet)}")
    return box
