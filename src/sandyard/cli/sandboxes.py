"""Commands about whole sandboxes."""

import shlex
import sys
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from sandyard.cli.creating import create_sandbox, dry_run
from sandyard.cli.options import (
    DryRunFlag,
    Group,
    RequestId,
    SandboxArgument,
    client,
    connect,
    pairs,
    request_options,
    with_options,
)
from sandyard.cli.output import out, plain, table
from sandyard.cli.processes import show_process
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.sandbox import Cleanup, Limits, Receipt, SandboxInfo
from sandyard.model.units import format_duration, format_size

group = Group("")


def _time_left(info: SandboxInfo) -> str | None:
    if not info.usable or not info.expires_at:
        return None
    return format_duration(max(round((info.expires_at - datetime.now(UTC)).total_seconds()), 0))


def _labels(info: SandboxInfo) -> str:
    return ",".join(f"{key}={value}" for key, value in info.labels.items())


def _limits(limits: Limits) -> str:
    held = [
        f"{name} {format_size(value) if name in ('memory', 'disk') else f'{value:g}'}"
        for name, value in limits
        if value is not None
    ]
    missing = [f"not enforced: {', '.join(limits.not_enforced)}"] if limits.not_enforced else []
    return "; ".join(filter(None, [", ".join(held), *missing]))


def _show_sandbox(info: SandboxInfo) -> None:
    left = _time_left(info)
    rows = {
        "sandbox": info.id,
        "name": info.name,
        "state": info.state,
        "cleanup": info.cleanup if info.state.final else None,
        "failure": info.failure and f"{info.failure.category}: {info.failure.message}",
        "backend": info.backend and f"{info.backend} (isolation {info.isolation}, network {info.network})",
        "class": info.environment_class and info.environment_class + " (the fallback)" * info.fallback,
        "region": info.region,
        "template": info.template,
        "image": info.image,
        "digest": info.image_digest,
        "limits": info.limits and _limits(info.limits),
        "labels": _labels(info),
        "task": info.task_id,
        "created": info.created_at,
        "expires": left and f"{plain(info.expires_at)} (in {left})",
        "ended": info.ended_at,
        "used": format_duration(info.usage_seconds),
    }
    table(None, [row for row in rows.items() if row[1]])


def _show_receipt(receipt: Receipt) -> None:
    table(None, [("request", f"{receipt.request_id} ({receipt.kind}, {receipt.status})")])
    if receipt.error:
        print(plain(receipt.error.message))
    if receipt.process:
        print()
        show_process(receipt.process)
    if receipt.sandbox:
        print()
        _show_sandbox(receipt.sandbox)


@group.action(
    "create",
    "sandyard create --name dev --ttl 1h --memory 1G",
    "id=$(sandyard create --image python:3.12-slim)",
    "sandyard create --isolation vm --fallback-class container --dry-run",
)
@with_options(request_options, "request")
def create(
    request: dict[str, Any],
    template_name: Annotated[str | None, typer.Argument(metavar="[TEMPLATE]", help="Default: base.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Confirm any cost. Local sandboxes have none.")] = False,
    plan_only: DryRunFlag = False,
    request_id: RequestId = None,
) -> None:
    """Make a sandbox, and print its ID once it is ready."""
    if template_name and request["template"]:
        raise invalid("give the template once, as an argument or with --template")
    request["template"] = template_name or request["template"]
    if plan_only:
        dry_run(request)
        return
    info = create_sandbox(request, out.request_id(request_id)).latest
    if info.replayed:
        out.note("replayed", f"this request made {info.id} before; it is {info.state}")
    out.done(info, lambda: print(info.id))


@group.action("list", "sandyard list", "sandyard list --all --label team=evals -o json")
def list_(
    include_ended: Annotated[bool, typer.Option("--all", "-a", help="Also those that have ended.")] = False,
    state: Annotated[list[str] | None, typer.Option("--state", metavar="STATE", help="Only in this state.")] = None,
    label: Annotated[
        list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE", help="Only with this.")
    ] = None,
) -> None:
    """List live sandboxes, newest first."""
    items = client().list(labels=pairs("--label", label), state=state, include_ended=include_ended)
    rows = [(i.id, i.name, i.state, i.backend, i.created_at, _time_left(i), _labels(i)) for i in items]
    out.done(
        {"items": items}, lambda: table(("SANDBOX", "NAME", "STATE", "BACKEND", "CREATED", "LEFT", "LABELS"), rows)
    )


@group.action("describe", "sandyard describe dev", "sandyard describe --request-id deploy-42")
def describe(
    sandbox: Annotated[str | None, typer.Argument(metavar="[SANDBOX]", help="An ID or a name.")] = None,
    request_id: Annotated[str | None, typer.Option(metavar="ID", help="Show what became of this request.")] = None,
) -> None:
    """Show a sandbox, or what became of a request."""
    if sandbox is not None and request_id is None:
        info = connect(sandbox).latest
        out.done(info, lambda: _show_sandbox(info))
    elif request_id is not None and sandbox is None:
        receipt = client().receipt(request_id)
        out.done(receipt, lambda: _show_receipt(receipt))
    else:
        raise invalid("give either a sandbox or --request-id")


@group.action("extend", "sandyard extend dev 1h")
def extend(
    sandbox: SandboxArgument,
    duration: Annotated[str | None, typer.Argument(metavar="[DURATION]", help="Such as 90s or 1h30m.")] = None,
    ttl: Annotated[str | None, typer.Option(metavar="DURATION", help="The same, as an option.")] = None,
    request_id: RequestId = None,
) -> None:
    """Let a sandbox live at least this long from now."""
    if (duration is None) == (ttl is None):
        raise invalid(f"say once for how long, as in `sandyard extend {shlex.quote(sandbox)} 1h`")
    info = connect(sandbox).extend(duration or ttl or "", request_id=out.request_id(request_id))
    out.done(info, lambda: print(f"{info.id} lives until {plain(info.expires_at)}"))


def _confirm_delete(info: SandboxInfo) -> None:
    question = f"{info.id}{f' ({info.name})' if info.name else ''}, with its files and processes"
    if sys.stdin.isatty() and sys.stderr.isatty() and not out.json:
        print(f"Delete {question}? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
        raise SandyardError(ErrorCode.CONFIRMATION_REQUIRED, "declined", "nothing was deleted")
    hint = Hint(action="confirm", command=f"sandyard delete {info.id} --yes")
    raise SandyardError(ErrorCode.CONFIRMATION_REQUIRED, "destructive", f"deleting {question}, needs --yes", hint=hint)


@group.action("delete", "sandyard delete dev", "sandyard delete dev --yes -o json")
def delete(
    sandbox: SandboxArgument,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    wait: Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until nothing of it is left.")] = True,
    request_id: RequestId = None,
) -> None:
    """End a sandbox, and remove its files and processes."""
    box = connect(sandbox)
    if not yes and not box.latest.state.final:
        _confirm_delete(box.latest)
    out.data = info = box.delete(wait=wait, request_id=out.request_id(request_id))
    if wait and info.cleanup != Cleanup.CONFIRMED:
        message = f"{info.id} has ended, but its cleanup is {info.cleanup}; the server keeps trying"
        hint = Hint(action="inspect", command=f"sandyard events {info.id}")
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied", hint=hint)
    out.done(info, lambda: print(f"{info.id} {info.state}, cleanup {info.cleanup}"))


@group.action("events", "sandyard events dev")
def events(
    sandbox: Annotated[str | None, typer.Argument(metavar="[SANDBOX]", help="Default: every sandbox.")] = None,
) -> None:
    """Show what happened to sandboxes, oldest first."""
    items = client().events(sandbox)
    rows = [(event.time, event.sandbox_id, event.type, event.state, event.message) for event in items]
    out.done({"items": items}, lambda: table(("TIME", "SANDBOX", "EVENT", "STATE", "MESSAGE"), rows))
