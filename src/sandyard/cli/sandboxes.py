"""Commands that change whole sandboxes."""

import shlex
import sys
from functools import partial
from typing import Annotated, Any, Literal

from sandyard.cli.creating import DryRunFlag, RequestFlags, create_sandbox, dry_run
from sandyard.cli.options import (
    DiscardFlag,
    Filters,
    RequestId,
    SandboxArgument,
    client,
    command,
    connect,
    pairs,
    variables,
)
from sandyard.cli.output import out, plain
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.cli.prompts import ConfirmCost, Yes, confirm_deletion, with_both_confirmations, with_cost_confirmation
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.sandbox import Cleanup, Outcome, SandboxInfo

WaitForCleanup = Annotated[bool, Flag("Wait until nothing of it is left.", "--wait/--no-wait")]


@command(
    "sandyard create --name dev --ttl 1h --memory 1G",
    "id=$(sandyard create --image python:3.12-slim)",
    "sandyard create --isolation vm --fallback-class container --dry-run",
)
def create(
    request: RequestFlags,
    template_name: Annotated[str | None, Argument("[TEMPLATE]", "Default: base.")] = None,
    yes: ConfirmCost = False,
    wait: Annotated[bool, Flag("Wait until it is ready.", "--wait/--no-wait")] = True,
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
    out.done(info, info.id)


@command(
    "sandyard attach --backend docker my-container --name dev",
    "sandyard attach --backend host /srv/project --ttl 1h",
)
def attach(
    native_id: Annotated[str, Argument("NATIVE_ID", "The backend's own ID or name for it, or a folder's whole path.")],
    backend: Annotated[str | None, Option("NAME", "The configured backend that it runs on. Required.")] = None,
    name: Annotated[str | None, Option("NAME", "Works in place of the ID while the sandbox lives.")] = None,
    on_end: Annotated[str | None, Option("ACTION", "keep (default) leaves it running; delete removes it.")] = None,
    ttl: Annotated[str | None, Option("DURATION", "How long it stays attached. Default: as for create.")] = None,
    idle_timeout: Annotated[str | None, Option("DURATION", "End it after this long with no process or call.")] = None,
    env: Annotated[list[str] | None, Option("KEY[=VALUE]", "A variable for every command.", "--env", "-e")] = None,
    label: Annotated[list[str] | None, Option("KEY=VALUE", "A label to find it by.", "--label", "-l")] = None,
    task_id: Annotated[str | None, Option("ID", "The task that it belongs to.", "--task-id", "--task")] = None,
    yes: Annotated[bool, Flag("Accept a billable backend's cost, and --on-end delete.", "--yes", "-y")] = False,
    request_id: RequestId = None,
) -> None:
    """Use a container, a pod, a provider's sandbox or a folder that Sandyard did not make, and print its new ID."""
    if not backend:
        raise invalid("say with --backend where it runs; `sandyard backends` lists the names")
    if on_end == "delete":
        confirm_deletion(f"{native_id} when the sandbox ends or expires, with all its files", yes=yes)
    settings: dict[str, Any] = {"name": name, "on_end": on_end or "keep", "ttl": ttl, "idle_timeout": idle_timeout}
    settings |= {"env": variables(env), "labels": pairs("--label", label), "task_id": task_id}
    attaching = partial(client().attach, backend, native_id, request_id=out.request_id(request_id), **settings)
    info = with_cost_confirmation(attaching, yes=yes).latest
    out.done(info, info.id)


@command("sandyard fork dev --name try-2", "sandyard fork dev --memory 4G --ttl 5m")
def fork(
    changes: RequestFlags, sandbox: SandboxArgument, yes: ConfirmCost = False, request_id: RequestId = None
) -> None:
    """Make a sandbox with another's files and settings, and none of its processes, secrets or mounts."""
    source = connect(sandbox)
    request_id = out.request_id(request_id)
    given = {key: value for key, value in changes.items() if value not in (None, {})}
    forking = partial(source.fork, request_id=request_id, **given)
    info = with_both_confirmations(forking, yes=yes, key=changes["confirm_inherit_auth"]).latest
    out.done(info, info.id)


@command("sandyard extend dev 1h")
def extend(
    sandbox: SandboxArgument,
    duration: Annotated[str | None, Argument("[DURATION]", "Such as 90s or 1h30m.")] = None,
    ttl: Annotated[str | None, Option("DURATION", "The same, as an option.")] = None,
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> None:
    """Let a sandbox live at least this long from now."""
    if (duration is None) == (ttl is None):
        raise invalid(f"say once for how long, as in `sandyard extend {shlex.quote(sandbox)} 1h`")
    extending = partial(connect(sandbox).extend, duration or ttl or "", request_id=out.request_id(request_id))
    info = with_cost_confirmation(extending, yes=yes)
    out.done(info, f"{info.id} lives until {plain(info.expires_at)}")


def _changed(info: SandboxInfo) -> None:
    if info.replayed:
        out.note("replayed", "this request was carried out before, and was not repeated")
    until = info.retained_until or (not info.state.final and info.expires_at)
    clause = f"; it {'is kept' if info.retained_until else 'lives'} until {plain(until)}" if until else ""
    out.done(info, f"{info.id} {info.state}{clause}")


@command("sandyard stop dev")
def stop(sandbox: SandboxArgument, request_id: RequestId = None) -> None:
    """End a sandbox's processes, and keep its files."""
    _changed(connect(sandbox).stop(request_id=out.request_id(request_id)))


@command("sandyard pause dev")
def pause(sandbox: SandboxArgument, request_id: RequestId = None) -> None:
    """Freeze a sandbox's processes. Its ttl keeps running."""
    _changed(connect(sandbox).pause(request_id=out.request_id(request_id)))


@command("sandyard resume dev", "sandyard resume dev --ttl 1h")
def resume(
    sandbox: SandboxArgument,
    ttl: Annotated[str | None, Option("DURATION", "Default: what was left.")] = None,
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> None:
    """Resume a sandbox after a stop or a pause."""
    resuming = partial(connect(sandbox).resume, ttl, request_id=out.request_id(request_id))
    _changed(with_cost_confirmation(resuming, yes=yes))


def _ending(info: SandboxInfo) -> str:
    line = f"{info.id} {info.state}, cleanup {info.cleanup}"
    for mount in info.mounts:
        if mount.work:
            version = f" as version {mount.produced_version}" if mount.produced_version else ""
            line += f"; {mount.name} {mount.work}{version}"
    return f"{line}\n"


def _ended(data: object, items: list[SandboxInfo], *, wait: bool) -> None:
    out.data = data
    if wait and (left := [info for info in items if info.cleanup != Cleanup.CONFIRMED]):
        others = f", as is that of {len(left) - 1} more" if len(left) > 1 else ""
        message = f"{left[0].id} has ended, but its cleanup is {left[0].cleanup}{others}; the server keeps trying"
        hint = Hint(action="inspect", command=f"sandyard events {left[0].id}")
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied", hint=hint)
    for info in items:
        if undecided := info.undecided():
            out.note("undecided", undecided)
    out.done(data, lambda _: sys.stdout.writelines(map(_ending, items)))


def _losses(items: list[SandboxInfo]) -> str:
    words = f"{len(items)} {'sandbox' if len(items) == 1 else 'sandboxes'}, with all files and processes"
    for attached in (info.attached for info in items if info.attached):
        is_kept = attached.on_end == "keep"
        words += f", but not {attached.native_id}" if is_kept else f", and {attached.native_id} itself"
    return words


def _end_one(
    sandbox: str,
    verb: Literal["cancel", "delete"],
    request_id: str | None,
    *,
    yes: bool,
    wait: bool,
    commit: bool = False,
    discard: bool = False,
) -> None:
    box = connect(sandbox)
    outcome: Outcome = "cancelled" if verb == "cancel" else "deleted"
    info = box.latest
    # One with a writable dataset is refused anyway, unless it is told what to do with that.
    has_work = info.ready_at and any(mount.work for mount in info.mounts)
    is_refused = has_work and verb == "delete" and not (commit or discard)
    nothing_to_lose = info.state.final and not (discard and info.undecided())
    if not (is_refused or nothing_to_lose or (info.state.starting and verb == "cancel")):
        name = f"{info.id} ({info.name})" if info.name else info.id
        flags = [flag for flag, given in (("--commit", commit), ("--discard", discard)) if given]
        loses = f"{name}, with its files and processes"
        if attached := info.attached:
            loses = f"{name}, with {attached.native_id} itself"
            if attached.on_end == "keep" or verb == "cancel":
                loses = f"{name}, which ends its commands and leaves {attached.native_id} as it is"
        confirm_deletion(loses, yes=yes, words=[verb, info.id, *flags])
    info = box.delete(wait=wait, outcome=outcome, commit=commit, discard=discard, request_id=out.request_id(request_id))
    _ended(info, [info], wait=wait)


@command("sandyard cancel dev")
def cancel(
    sandbox: SandboxArgument, yes: Yes = False, wait: WaitForCleanup = True, request_id: RequestId = None
) -> None:
    """Cancel a sandbox that is queued or starting. One that is already up is deleted, with --yes."""
    _end_one(sandbox, "cancel", request_id, yes=yes, wait=wait)


@command("sandyard delete dev", "sandyard delete --task nightly --state stopped --yes -o json")
def delete(
    wanted: Filters,
    sandbox: Annotated[str | None, Argument("[SANDBOX]", "An ID or a name.")] = None,
    everything: Annotated[bool, Flag("Every live sandbox.", "--all", "-a")] = False,
    commit: Annotated[bool, Flag("Publish its writable datasets as new versions.")] = False,
    discard: DiscardFlag = False,
    yes: Yes = False,
    wait: WaitForCleanup = True,
    request_id: RequestId = None,
) -> None:
    """End a sandbox, or all that match, and remove their files and processes."""
    if (sandbox is None) != bool(wanted or everything):
        raise invalid("give either a sandbox, or filters such as --task, or --all")
    if sandbox is not None:
        _end_one(sandbox, "delete", request_id, yes=yes, wait=wait, commit=commit, discard=discard)
        return
    if commit or discard:
        raise invalid("--commit and --discard are for one sandbox at a time")
    if not yes:
        confirm_deletion(_losses(client().list(**wanted)), yes=yes)
    items = client().delete_all(**wanted, everything=everything, wait=wait, request_id=out.request_id(request_id))
    if not items:
        out.note("none", "no sandbox matches")
    _ended({"items": items}, items, wait=wait)
