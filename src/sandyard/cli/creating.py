"""What `create` and `run` share: making the sandbox, or showing where it would go."""

from typing import TYPE_CHECKING, Any

from sandyard.cli.options import client
from sandyard.cli.output import out, table
from sandyard.model.capabilities import DryRun
from sandyard.model.sandbox import SandboxInfo, State

if TYPE_CHECKING:
    from sandyard import Sandbox


def describe_route(plan: DryRun) -> str:
    if not plan.backend:
        return "would wait in the queue"
    fallback = f", as the fallback class {plan.environment_class}" * plan.fallback
    price = f", {plan.price.per_hour} {plan.price.unit} an hour" if plan.price else ""
    return f"would run on {plan.backend}{fallback} (isolation {plan.isolation}, cost class {plan.cost_class}{price})"


def _show_dry_run(plan: DryRun) -> None:
    print(f"{describe_route(plan)}\n")
    rows = [
        (verdict.backend, verdict.outcome + " (fallback)" * verdict.fallback, " and ".join(verdict.reasons))
        for verdict in plan.verdicts
    ]
    table(("BACKEND", "VERDICT", "WHY"), rows)


def dry_run(request: dict[str, Any]) -> None:
    plan = client().dry_run(**request)
    out.done({"dry_run": True, **plan.model_dump(mode="json")}, lambda: _show_dry_run(plan))


def create_sandbox(request: dict[str, Any], request_id: str, *, wait: bool = True) -> "Sandbox":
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

        box = client().create(wait=wait, request_id=request_id, on_wait=on_wait, **request)
    info = box.latest
    if info.fallback:
        got = f"{info.environment_class}, with isolation {info.isolation}"
        out.note("fallback", f"no backend could take what was asked for, so this is the fallback class {got}")
    if unmet := [name for name in (info.limits.not_enforced if info.limits else []) if request[name]]:
        out.note("limits", f"not enforced here: {', '.join(unmet)}")
    return box
