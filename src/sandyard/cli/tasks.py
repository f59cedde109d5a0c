"""`task`: from a declared deliverable to verified artifacts and a report."""

import shlex
import sys
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, cast

from sandyard.cli.creating import describe_route
from sandyard.cli.options import Group, RequestId, client, pairs
from sandyard.cli.output import Exit, out, table
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.cli.prompts import ConfirmCost, ConfirmKey, with_both_confirmations
from sandyard.model.base import to_json
from sandyard.model.errors import Effect, ErrorCode, Hint, SandyardError, Subtype
from sandyard.model.money import cost_in_words
from sandyard.model.sandbox import Cleanup
from sandyard.model.units import format_duration, format_size

if TYPE_CHECKING:
    from sandyard.tasks import TaskCheck, TaskReport

group = Group("Run a task file: stages within a budget, artifacts that are checked, and a report.")

File = Annotated[str, Argument("FILE", "The task, in YAML, JSON or TOML.")]
Folder = Annotated[str, Argument("DIR", "The folder that `task run` wrote to.")]

_MAX_SHOWN = 20


def _show_check(found: "TaskCheck") -> None:
    times = (format_duration(seconds) for seconds in (found.budget, found.reserve, found.stage_timeouts))
    rows = {
        "task": found.name,
        "deliverable": found.deliverable,
        "inputs": f"{', '.join(found.inputs[:_MAX_SHOWN]) or 'none'} ({format_size(found.input_size)})",
        "stages": ", ".join(found.stages),
        "artifacts": ", ".join(found.artifacts),
        "budget": "{}, with a reserve of {} and stage timeouts of {}".format(*times),
        **({"services": ", ".join(found.services)} if found.services else {}),
        "stack" if found.services else "sandbox": describe_route(found.route),
    }
    table(None, [*rows.items(), *(("warning", warning) for warning in found.warnings)])


@group.command("check", "sandyard task check examples/sales/task.yaml")
def check(file: File) -> None:
    """Check all that needs no sandbox: the file, its inputs, its budget, and where it would run."""
    from sandyard.tasks import check_task

    out.done(check_task(file, client=client()), _show_check)


def _show_result(report: "TaskReport") -> None:
    from sandyard.tasks.report import cleanup_in_words, duration

    rows = [("outcome", f"{report.outcome}: {report.summary}")]
    for artifact in sorted(report.artifacts, key=lambda artifact: artifact.verified)[:_MAX_SHOWN]:
        detail = f"sha256 {artifact.sha256}" if artifact.verified else "; ".join(artifact.problems)
        rows.append(("verified" if artifact.verified else "NOT VERIFIED", f"{artifact.path} ({detail})"))
    if len(report.artifacts) > _MAX_SHOWN:
        rows.append(("and", f"{len(report.artifacts) - _MAX_SHOWN:,} more"))
    rows += [
        ("time", f"{duration(report.seconds)} of {duration(report.budget)}"),
        ("cost", cost_in_words(report.cost, billable=report.billable)),
        ("cleanup", cleanup_in_words(report)),
        ("report", f"{report.out}/report.md"),
    ]
    table(None, rows)


def _outcome_error(report: "TaskReport") -> SandyardError | None:
    command = f"sandyard task resume {shlex.quote(report.out)}"
    subtype = cast(Subtype, f"task_{report.outcome}")
    code, message = ErrorCode.PARTIAL_FAILURE, f"{report.outcome}: {report.summary}"
    resumable = report.resumable
    if report.outcome == "unknown":
        code = ErrorCode.OUTCOME_UNKNOWN
        for step in report.stages:
            if step.status == "unknown" and step.effects == "external":
                done, redo = (shlex.quote(f"{step.name}={verdict}") for verdict in ("done", "redo"))
                message += f", and resume with --settle {done} or --settle {redo}"
    elif report.outcome == "succeeded":
        if report.cleanup in (Cleanup.CONFIRMED, Cleanup.NOT_STARTED):
            return None
        subtype, message, resumable = "cleanup", "the task succeeded, but its cleanup is not confirmed", True
    hint = Hint(action="resume", command=command) if resumable else None
    effect: Effect = "unknown" if code == ErrorCode.OUTCOME_UNKNOWN else "applied"
    return SandyardError(code, subtype, message, effect=effect, sandbox_id=report.sandbox_id, hint=hint)


def _finish(report: "TaskReport") -> int:
    for limit in report.limits:
        if limit.startswith("changed since"):
            out.note("changed", limit)
    if not (error := _outcome_error(report)):
        out.done(report, _show_result)
        return Exit.DONE
    out.data = report
    if not out.json:
        _show_result(report)
        sys.stdout.flush()
    code = out.failed(error)
    return Exit.FAILED if report.outcome == "failed" else code


@group.command("run", "sandyard task run examples/sales/task.yaml --out result")
def run(
    file: File,
    folder: Annotated[str | None, Option("DIR", "Default: a new folder in sandyard-runs.", "--out")] = None,
    yes: ConfirmCost = False,
    confirm_inherit_auth: ConfirmKey = False,
    request_id: RequestId = None,
) -> int:
    """Check a task and run it. Exits 0 if it succeeded, 3 if partial, 1 if failed and 11 if unknown."""
    from sandyard.cli.task_progress import Progress
    from sandyard.tasks import run_task

    go = partial(run_task, file, folder, watcher=Progress(), request_id=request_id, client=client())
    return _finish(with_both_confirmations(go, yes=yes, key=confirm_inherit_auth))


@group.command("resume", "sandyard task resume result", "sandyard task resume result --settle publish=done")
def resume(
    folder: Folder,
    settle: Annotated[
        list[str] | None, Option("STAGE=done|redo", "For an external stage with an unknown outcome.")
    ] = None,
    start_over: Annotated[bool, Flag("Take the task and inputs as they are now, in a new sandbox.")] = False,
    yes: ConfirmCost = False,
    confirm_inherit_auth: ConfirmKey = False,
) -> int:
    """Continue a run that was cut off, repeating nothing."""
    from sandyard.cli.task_progress import Progress
    from sandyard.tasks import resume_task

    options: dict[str, Any] = {"settle": pairs("--settle", settle), "start_over": start_over}

    def go(**confirmations: bool) -> "TaskReport":
        given: dict[str, Any] = options | confirmations
        options.clear()  # they are on record once the new sandbox is asked for
        return resume_task(folder, watcher=Progress(), client=client(), **given)

    return _finish(with_both_confirmations(go, yes=yes, key=confirm_inherit_auth, words=["task", "resume", folder]))


@group.command("report", "sandyard task report result", "sandyard task report result -o json")
def report(folder: Folder) -> None:
    """Print a run's report, as far as it has got."""
    from sandyard.tasks import read_report
    from sandyard.tasks.report import markdown

    found = read_report(folder)
    out.done(found, lambda _: print(markdown(found), end=""))


@group.command("schema", "sandyard task schema > task.schema.json")
def schema() -> None:
    """Print the JSON Schema of a task file, for editors."""
    from sandyard.tasks import task_schema

    found = task_schema()
    out.done(found, to_json(found, indent=2))
