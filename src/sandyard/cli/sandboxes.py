"""Commands that change whole sandboxes."""

import shlex
import sys
from typing import Annotated, Any

import typer

from sandyard.cli.asking import again, confirm_deletion, confirming
from sandyard.cli.creating import create_sandbox, dry_run
from sandyard.cli.options import (
    CommitFlag,
    ConfirmCost,
    DiscardFlag,
    DryRunFlag,
    Group,
    RequestId,
    SandboxArgument,
    Yes,
    client,
    connect,
    filter_options,
    request_options,
    with_options,
)
from sandyard.cli.output import out, plain
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.sandbox import Cleanup, Outcome, SandboxInfo

group = Group("")

WaitForCleanup = Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until nothing of it is left.")]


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
    yes: ConfirmCost = False,
    wait: Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until it is ready.")] = True,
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
    info = create_sandbox(request, out.request_id(request_id), yes=yes, wait=wait).latest
    if info.replayed:
        out.note("replayed", f"this request made {info.id} before; it is {info.state}")
    out.done(info, lambda: print(info.id))


@group.action("fork", "sandyard fork dev --name try-2", "sandyard fork dev --memory 4G --ttl 5m")
@with_options(request_options, "changes")
def fork(
    changes: dict[str, Any], sandbox: SandboxArgument, yes: ConfirmCost = False, request_id: RequestId = None
) -> None:
    """Make a sandbox with another's files and settings, and none of its processes, secrets or mounts."""
    source, request_id = connect(sandbox), out.request_id(request_id)
    given = {key: value for key, value in changes.items() if value not in (None, {})}
    info = confirming(lambda ok: source.fork(confirm=ok, request_id=request_id, **given), yes=yes).latest
    out.done(info, lambda: print(info.id))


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


def _changed(info: SandboxInfo) -> None:
    if info.replayed:
        out.note("replayed", "this request was carried out before, and was not repeated")
    until = info.retained_until or (not info.state.final and info.expires_at)
    clause = f"; it {'is kept' if info.retained_until else 'lives'} until {plain(until)}" if until else ""
    out.done(info, lambda: print(f"{info.id} {info.state}{clause}"))


@group.action("stop", "sandyard stop dev")
def stop(sandbox: SandboxArgument, request_id: RequestId = None) -> None:
    """End a sandbox's processes, and keep its files."""
    _changed(connect(sandbox).stop(request_id=out.request_id(request_id)))


@group.action("pause", "sandyard pause dev")
def pause(sandbox: SandboxArgument, request_id: RequestId = None) -> None:
    """Hold a sandbox's processes still. Its ttl runs on."""
    _changed(connect(sandbox).pause(request_id=out.request_id(request_id)))


@group.action("resume", "sandyard resume dev", "sandyard resume dev --ttl 1h")
def resume(
    sandbox: SandboxArgument,
    ttl: Annotated[str | None, typer.Option(metavar="DURATION", help="Default: what was left.")] = None,
    request_id: RequestId = None,
) -> None:
    """Go on after a stop or a pause."""
    _changed(connect(sandbox).resume(ttl, request_id=out.request_id(request_id)))


def _ending(info: SandboxInfo) -> str:
    work = (
        f"; {mount.name} {mount.work}" + f" as version {mount.produced_version}" * bool(mount.produced_version)
        for mount in info.mounts
        if mount.work
    )
    return f"{info.id} {info.state}, cleanup {info.cleanup}{''.join(work)}\n"


def _ended(data: object, items: list[SandboxInfo], *, wait: bool) -> None:
    out.data = data
    if wait and (left := [info for info in items if info.cleanup != Cleanup.CONFIRMED]):
        others = f", as is that of {len(left) - 1} more" * (len(left) > 1)
        message = f"{left[0].id} has ended, but its cleanup is {left[0].cleanup}{others}; the server keeps trying"
        hint = Hint(action="inspect", command=f"sandyard events {left[0].id}")
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied", hint=hint)
    for info in items:
        if undecided := info.undecided():
            out.note("undecided", undecided)
    out.done(data, lambda: sys.stdout.writelines(map(_ending, items)))


def _end_one(
    sandbox: str,
    outcome: Outcome,
    request_id: str | None,
    *,
    yes: bool,
    wait: bool,
    commit: bool = False,
    discard: bool = False,
) -> None:
    box, verb = connect(sandbox), "cancel" if outcome == "cancelled" else "delete"
    info = box.latest
    # One with a writable dataset is refused anyway, unless it is told what to do with that.
    is_refused = (
        verb == "delete" and not (commit or discard) and info.ready_at and any(mount.work for mount in info.mounts)
    )
    if not (
        yes
        or is_refused
        or (info.state.final and not (discard and info.undecided()))
        or (info.state.starting and verb == "cancel")
    ):
        confirm_deletion(
            f"{info.id}{f' ({info.name})' if info.name else ''}, with its files and processes",
            f"sandyard {verb} {info.id}{' --commit' * commit}{' --discard' * discard}",
        )
    info = box.delete(wait=wait, outcome=outcome, commit=commit, discard=discard, request_id=out.request_id(request_id))
    _ended(info, [info], wait=wait)


@group.action("cancel", "sandyard cancel dev")
def cancel(
    sandbox: SandboxArgument, yes: Yes = False, wait: WaitForCleanup = True, request_id: RequestId = None
) -> None:
    """Give up a sandbox that is queued or starting. One that is already up is deleted, with --yes."""
    _end_one(sandbox, "cancelled", request_id, yes=yes, wait=wait)


@group.action("delete", "sandyard delete dev", "sandyard delete --task nightly --state stopped --yes -o json")
@with_options(filter_options, "wanted")
def delete(
    wanted: dict[str, Any],
    sandbox: Annotated[str | None, typer.Argument(metavar="[SANDBOX]", help="An ID or a name.")] = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Every live sandbox.")] = False,
    commit: CommitFlag = False,
    discard: DiscardFlag = False,
    yes: Yes = False,
    wait: WaitForCleanup = True,
    request_id: RequestId = None,
) -> None:
    """End a sandbox, or all that match, and remove their files and processes."""
    if (sandbox is None) != bool(wanted or everything):
        raise invalid("give either a sandbox, or filters such as --task, or --all")
    if sandbox is not None:
        _end_one(sandbox, "deleted", request_id, yes=yes, wait=wait, commit=commit, discard=discard)
        return
    if commit or discard:
        raise invalid("--commit and --discard are for one sandbox at a time")
    if not yes:
        count = len(client().list(**wanted))
        confirm_deletion(
            f"{count} sandbox{'es' * (count != 1)}, with all files and processes",
            again(),
        )
    items = client().delete_all(**wanted, everything=everything, wait=wait, request_id=out.request_id(request_id))
    if not items:
        out.note("none", "no sandbox matches")
    _ended({"items": items}, items, wait=wait)
