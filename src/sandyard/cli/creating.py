"""What `create` and `run` share: making the sandbox, or showing where it would go."""

from functools import partial
from typing import Annotated, Any

from sandyard import Sandbox
from sandyard.cli.options import (
    AllowOption,
    DenyOption,
    EnvFiles,
    ReadyWhenOption,
    StartOption,
    client,
    command_of,
    pairs,
    start_of,
    variables,
)
from sandyard.cli.output import out, table
from sandyard.cli.parser import Flag, Include, Option
from sandyard.cli.prompts import ConfirmKey, with_both_confirmations
from sandyard.model.capabilities import DryRun
from sandyard.model.sandbox import PREVIEW_ADVICE, SandboxInfo, State
from sandyard.model.units import format_duration


def request_options(
    name: Annotated[str | None, Option("NAME", "Works in place of the ID while the sandbox lives.")] = None,
    template: Annotated[str | None, Option("NAME", "Default: base.")] = None,
    image: Annotated[str | None, Option("REF", "An OCI image. It is pulled if it is missing.")] = None,
    snapshot: Annotated[str | None, Option("NAME", "Start from this snapshot's files.")] = None,
    start: StartOption = None,
    ready_when: ReadyWhenOption = None,
    default_workdir: Annotated[
        str | None, Option("PATH", "The working folder if the image states none. Default: /workspace.")
    ] = None,
    dataset: Annotated[
        list[str] | None, Option("MOUNT", "Mount a dataset: NAME:PATH:read|write[:current|none|VERSION].")
    ] = None,
    dataset_token_env: Annotated[list[str] | None, Option("VARIABLE", "The one that holds a dataset's token.")] = None,
    volume: Annotated[
        list[str] | None, Option("MOUNT", "Mount a volume: NAME:PATH[:read|write].", "--volume", "-v")
    ] = None,
    mount: Annotated[
        list[str] | None, Option("MOUNT", "Mount a folder of the host: SRC:DEST[:ro|rw]. Default: ro.")
    ] = None,
    environment_class: Annotated[
        str | None, Option("NAME", "A class of environment, from the config.", "--class")
    ] = None,
    fallback_class: Annotated[str | None, Option("NAME", "A weaker class that will do in its place.")] = None,
    ttl: Annotated[
        str | None, Option("DURATION", "How long it lives at most. Default: until 15m after its last call.")
    ] = None,
    renew_ttl: Annotated[bool, Flag("Count --ttl from its last call.")] = False,
    idle_timeout: Annotated[str | None, Option("DURATION", "End it after this long with no process or call.")] = None,
    on_expiry: Annotated[str | None, Option("ACTION", "delete (default), or stop, which keeps its files.")] = None,
    retain: Annotated[str | None, Option("DURATION", "How long it is kept while stopped. Default: 7d.")] = None,
    cpus: Annotated[float | None, Option("N", "CPU limit, such as 0.5.")] = None,
    memory: Annotated[str | None, Option("SIZE", "Memory limit, such as 512M.")] = None,
    max_processes: Annotated[int | None, Option("N", "Limit on processes and threads.")] = None,
    disk: Annotated[str | None, Option("SIZE", "Disk limit, on a backend that enforces one.")] = None,
    shm_size: Annotated[str | None, Option("SIZE", "Size of /dev/shm. Default: half of the memory.")] = None,
    gpus: Annotated[int | None, Option("N", "GPUs, on a backend that has them.")] = None,
    limits: Annotated[str | None, Option("MODE", "best_effort runs even where a limit cannot be enforced.")] = None,
    unstated_limits: Annotated[
        str | None, Option("MODE", "host gives it most of its machine, in place of the default CPUs and memory.")
    ] = None,
    isolation: Annotated[str | None, Option("CLASS", "At least this. Default: container.")] = None,
    no_new_privileges: Annotated[
        bool | None,
        Flag("Whether programs such as sudo are kept from gaining privileges.", "--no-new-privileges/--new-privileges"),
    ] = None,
    network: Annotated[str | None, Option("MODE", "none (default), restricted or open.")] = None,
    allow: AllowOption = None,
    deny: DenyOption = None,
    secret: Annotated[list[str] | None, Option("NAME", "Put this secret in /run/secrets, or broker it.")] = None,
    inherit_auth: Annotated[bool, Flag("Give it a short-lived key for this API.")] = False,
    confirm_inherit_auth: ConfirmKey = False,
    arch: Annotated[str | None, Option("NAME", "x86_64 or aarch64.")] = None,
    region: Annotated[str | None, Option("NAME", "Only a backend in this region.")] = None,
    placement: Annotated[str | None, Option("MODE", "private rules hosted providers out.")] = None,
    need: Annotated[
        list[str] | None, Option("FEATURE", "Only a backend that has this, such as snapshots, terminal or ports.")
    ] = None,
    env: Annotated[list[str] | None, Option("KEY[=VALUE]", "A variable for every command.", "--env", "-e")] = None,
    env_file: EnvFiles = None,
    label: Annotated[list[str] | None, Option("KEY=VALUE", "A label to find it by.", "--label", "-l")] = None,
    task_id: Annotated[str | None, Option("ID", "The task that it belongs to.", "--task-id", "--task")] = None,
    queue_timeout: Annotated[str | None, Option("DURATION", "How long it may wait for room. Default: 0.")] = None,
    startup_timeout: Annotated[
        str | None, Option("DURATION", "How long it may take to start. Default: 5m, plus the pull.")
    ] = None,
    backend: Annotated[str | None, Option("NAME", "Use this configured backend and no other.")] = None,
) -> dict[str, Any]:
    request = dict(locals())
    for flag in ("secret", "dataset", "volume", "mount", "need"):
        request[f"{flag}s"] = request.pop(flag)
    request["labels"] = pairs("--label", request.pop("label"))
    for flag in ("inherit_auth", "renew_ttl"):
        request[flag] = request[flag] or None
    del request["env_file"]
    return request | {
        "env": variables(env, files=env_file),
        "start": start_of(start),
        "ready_when": command_of(ready_when),
    }


RequestFlags = Annotated[dict[str, Any], Include(request_options)]
DryRunFlag = Annotated[bool, Flag("Show which backend would get it and why, and change nothing.", "--dry-run")]


def describe_route(plan: DryRun) -> str:
    fallback = f", as the fallback class {plan.environment_class}" if plan.fallback else ""
    where = f"would run on {plan.backend}{fallback} (isolation {plan.isolation}, cost class {plan.cost_class})"
    parts = [where if plan.backend else "would wait in the queue"]
    if plan.billable:
        most = plan.max_cost and f"{plan.price}, so at most {plan.max_cost.amount} {plan.max_cost.unit}"
        parts.append(f"{most or 'its price is not known,'} for a ttl of {format_duration(plan.ttl)}")
    if plan.backend and plan.maturity == "preview":
        parts.append(f"it is a preview: {PREVIEW_ADVICE}")
    if plan.needs_confirmation:
        parts.append("it needs --yes")
    if plan.needs_key_confirmation:
        parts.append("it needs --confirm-inherit-auth")
    return "; ".join(parts + [f"it needs an approval, by {rule}" for rule in plan.needs_approval])


def _show_dry_run(plan: DryRun) -> None:
    print(f"{describe_route(plan)}\n")
    rows = []
    for verdict in plan.verdicts:
        outcome = f"{verdict.outcome} (fallback)" if verdict.fallback else verdict.outcome
        reasons = " and ".join(verdict.reasons)
        rows.append((verdict.backend, outcome, f"{reasons} ({verdict.rule})" if verdict.rule else reasons))
    table(("BACKEND", "VERDICT", "WHY"), rows)


def dry_run(request: dict[str, Any]) -> None:
    plan = client().dry_run(**request)
    out.done({"dry_run": True, **plan.model_dump(mode="json")}, lambda _: _show_dry_run(plan))


def create_sandbox(request: dict[str, Any], request_id: str, *, yes: bool, wait: bool = True) -> Sandbox:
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

        create = partial(client().create, wait=wait, request_id=request_id, on_wait=on_wait, **request)
        box = with_both_confirmations(create, yes=yes, key=request["confirm_inherit_auth"])
    info = box.latest
    if info.fallback:
        got = f"{info.environment_class}, with isolation {info.isolation}"
        out.note("fallback", f"no backend could take what was asked for, so this is the fallback class {got}")
    if unmet := [name for name in (info.limits.not_enforced if info.limits else []) if request[name]]:
        out.note("limits", f"not enforced here: {', '.join(unmet)}")
    return box
