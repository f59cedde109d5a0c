"""The `list`, `describe`, `events` and `history` commands."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated

from sandyard.cli.options import Filters, TaskOption, client, command, connect
from sandyard.cli.output import facts, out, plain, table
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.cli.processes import show_process
from sandyard.model.capabilities import Report
from sandyard.model.errors import invalid
from sandyard.model.money import cost_in_words
from sandyard.model.mounts import MountInfo
from sandyard.model.sandbox import PREVIEW_ADVICE, Event, Limits, Receipt, SandboxInfo
from sandyard.model.units import format_duration, format_size

AnySandbox = Annotated[str | None, Argument("[SANDBOX]", "Default: every sandbox.")]
Follow = Annotated[bool, Flag("Wait for more; for one sandbox, until it is gone.", "--follow", "-f")]


def _time_left(info: SandboxInfo) -> str | None:
    if info.state.final or not (until := info.retained_until or info.expires_at):
        return None
    return format_duration(max(round((until - datetime.now(UTC)).total_seconds()), 0))


def _cost(info: SandboxInfo) -> str | None:
    return cost_in_words(info.cost, billable=info.billable) if info.backend else None


def _labels(info: SandboxInfo) -> str:
    return ",".join(f"{key}={value}" for key, value in info.labels.items())


def _limits(limits: Limits) -> str:
    held = [
        f"{name} {f'{value:g}' if name in ('cpus', 'max_processes') else format_size(value)}"
        for name, value in limits
        if value is not None
    ]
    missing = [f"not enforced: {', '.join(limits.not_enforced)}"] if limits.not_enforced else []
    return "; ".join(filter(None, [", ".join(held), *missing]))


def _mount(mount: MountInfo) -> str:
    name = f"{mount.name} version {mount.version}" if mount.version else mount.name
    parts = [f"{mount.kind} {name}", mount.mode]
    if mount.work:
        parts.append(mount.work.replace("_", " "))
    if mount.produced_version:
        parts.append(f"as version {mount.produced_version}")
    if mount.recover_until:
        parts.append(f"until {plain(mount.recover_until)}")
    return ", ".join(parts) + (f" ({mount.problem})" if mount.problem else "")


def _show_sandbox(info: SandboxInfo) -> None:
    left = _time_left(info)
    then = "detach" if info.attached and info.attached.on_end == "keep" else info.on_expiry
    rows = {
        "sandbox": info.id,
        "name": info.name,
        "state": f"{info.state}" + (f" (a {info.pending} is pending)" if info.pending else ""),
        "cleanup": info.cleanup if info.state.final else None,
        "failure": info.failure and f"{info.failure.category}: {info.failure.message}",
        "backend": info.backend and f"{info.backend} (isolation {info.isolation}, network {info.network})",
        "preview": PREVIEW_ADVICE if info.maturity == "preview" else None,
        "allowed": ", ".join(info.allow),
        "denied": ", ".join(info.deny),
        "secrets": ", ".join([*info.secrets, "an inherited key"] if info.inherit_auth else info.secrets),
        "class": info.environment_class and info.environment_class + (" (the fallback)" if info.fallback else ""),
        "region": info.region,
        "pool": info.pool,
        "template": info.template and info.template + (f":{info.template_revision}" if info.template_revision else ""),
        "snapshot": info.snapshot,
        "attached to": info.attached and f"{info.attached.native_id} (at the end: {info.attached.on_end})",
        **{f"at {mount.path}": _mount(mount) for mount in info.mounts},
        "host folders": ", ".join(info.host_mounts),
        "image": info.image,
        "digest": info.image_digest,
        "main process": info.main_process_id,
        "limits": info.limits and _limits(info.limits),
        "labels": _labels(info),
        "owner": info.owner,
        "task": info.task_id,
        "created": info.created_at,
        "expires": info.expires_at and left and f"{plain(info.expires_at)} (in {left}), then {then}",
        "idle timeout": info.idle_timeout and format_duration(info.idle_timeout),
        "kept until": info.retained_until and f"{plain(info.retained_until)} (for {left})",
        "ended": info.ended_at,
        "used": format_duration(info.usage_seconds),
        "cost": _cost(info),
    }
    facts(rows.items())


def _show_receipt(receipt: Receipt) -> None:
    table(None, [("request", f"{receipt.request_id} ({receipt.kind}, {receipt.status})")])
    if receipt.error:
        print(plain(receipt.error.message))
    if receipt.sandbox_ids:
        print(*receipt.sandbox_ids, sep="\n")
    if receipt.process:
        print()
        show_process(receipt.process)
    if receipt.sandbox:
        print()
        _show_sandbox(receipt.sandbox)


def _show_report(report: Report) -> None:
    info = report.sandbox
    _show_sandbox(info)
    canaries = [(check.name, f"{'passed' if check.ok else 'FAILED'}: {check.detail}") for check in report.canaries]
    rows = [
        ("driver", report.driver),
        ("handle", ", ".join(f"{name} {value}" for name, value in (report.handle or {}).items())),
        ("boundary", report.boundary),
        ("cost class", info.cost_class),
        *(canaries or [("canaries", f"not run, since it is {info.state}")]),
        ("network", report.network_policy),
        ("reaping", report.reaping),
        *(("risk", risk) for risk in report.risks),
    ]
    print()
    table(None, rows)


@command("sandyard list", "sandyard list --all --label team=evals --limit 50 -o json")
def list_(
    wanted: Filters,
    include_ended: Annotated[bool, Flag("Also those that have ended.", "--all", "-a")] = False,
    limit: Annotated[int | None, Option("N", "One page of this many, at most 1000.")] = None,
    page: Annotated[str | None, Option("TOKEN", "Go on from an earlier page.")] = None,
) -> None:
    """List live sandboxes, newest first."""
    if limit is None and page is None:
        items, next_page = client().list(**wanted, include_ended=include_ended), None
    else:
        size = 200 if limit is None else limit
        found = client().list_page(**wanted, include_ended=include_ended, limit=size, page=page)
        items, next_page = found.items, found.next_page
    headers = "SANDBOX", "NAME", "STATE", "BACKEND", "CREATED", "LEFT", "COST", "LABELS"
    rows = [(i.id, i.name, i.state, i.backend, i.created_at, _time_left(i), _cost(i), _labels(i)) for i in items]
    out.done({"items": items, "next_page": next_page}, lambda _: table(headers, rows))
    if next_page:
        out.status(f"there are more; add --page {next_page}")


@command("sandyard describe dev --report", "sandyard describe --request-id deploy-42")
def describe(
    sandbox: Annotated[str | None, Argument("[SANDBOX]", "An ID or a name.")] = None,
    request_id: Annotated[str | None, Option("ID", "Show what became of this request.")] = None,
    report: Annotated[bool, Flag("Add what holds and what does not, with two canaries.")] = False,
    wait: Annotated[bool, Flag("Wait until it is ready, and fail if it ends instead.")] = False,
) -> None:
    """Show a sandbox, or what became of a request."""
    if (sandbox is None) == (request_id is None) or (sandbox is None and (report or wait)):
        raise invalid("give either a sandbox or --request-id; --report and --wait need a sandbox")
    if request_id is not None:
        out.done(client().receipt(request_id), _show_receipt)
        return
    box = connect(sandbox or "")
    if wait:
        box.wait_ready()
    if report:
        out.done(box.report(), _show_report)
    else:
        out.done(box.latest, _show_sandbox)


def _show_events(events: Iterable[Event]) -> None:
    """Print each event as it arrives, which is why the columns have fixed widths."""
    line = "{:19}  {:20}  {:15}  {:12}  {}"
    print(line.format("TIME", "SANDBOX", "EVENT", "STATE", "MESSAGE"))
    for event in events:
        notes = {
            "process": event.process and event.process.id,
            "failure": event.failure_category,
            "policy": event.policy_decision,
            "rule": event.policy_rule not in (None, "default") and event.policy_rule,
            "task": event.policy_decision and event.task_id,
        }
        more = ", ".join(f"{name} {value}" for name, value in notes.items() if value)
        cells = event.time, event.sandbox_id, event.type, event.state, event.message + (more and f" ({more})")
        print(line.format(*map(plain, cells)), flush=True)


def _history(sandbox: str | None, task: str | None, *, follow: bool, commands: bool) -> None:
    if follow and out.json and sandbox is None:
        raise invalid("with -o json, which prints only at the end, --follow needs a sandbox")
    sandbox_id = None if sandbox is None else connect(sandbox).id
    found = client().history(sandbox_id, task_id=task, follow=follow, commands=commands)
    out.done({"items": [*found]} if out.json else None, lambda _: _show_events(found))


@command("sandyard events dev", "sandyard events --task nightly --follow")
def events(sandbox: AnySandbox = None, task: TaskOption = None, follow: Follow = False) -> None:
    """Show what happened to sandboxes, oldest first."""
    _history(sandbox, task, follow=follow, commands=False)


@command("sandyard history dev --follow", "sandyard history --task nightly -o json")
def history(sandbox: AnySandbox = None, task: TaskOption = None, follow: Follow = False) -> None:
    """Show events together with the commands that were run, oldest first."""
    _history(sandbox, task, follow=follow, commands=True)
