"""`task`: from a declared deliverable to verified artifacts and a report."""

import shlex
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.asking import confirming
from sandyard.cli.creating import describe_route
from sandyard.cli.options import ConfirmCost, Group, RequestId, client, pairs
from sandyard.cli.output import Exit, out, table
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.money import cost_in_words
from sandyard.model.sandbox import Cleanup
from sandyard.model.units import format_duration, format_size

if TYPE_CHECKING:
    from sandyard.tasks import TaskCheck, TaskReport

group = Group("Run a task file: stages within a budget, artifacts that are checked, and a report.")

File = Annotated[str, typer.Argument(metavar="FILE", help="The task, in YAML, JSON or TOML.")]
Folder = Annotated[str, typer.Argument(metavar="DIR", help="The folder that `task run` wrote to.")]

_MOST_SHOWN = 20


def _show_check(found: "TaskCheck") -> None:
    times = (format_duration(seconds) for seconds in (found.budget, found.reserve, found.stage_timeouts))
    rows = {
        "task": found.name,
        "deliverable": found.deliverable,
        "inputs": f"{', '.join(found.inputs[:_MOST_SHOWN]) or 'none'} ({format_size(found.input_size)})",
        "stages": ", ".join(found.stages),
        "artifacts": ", ".join(found.artifacts),
        "budget": "{}, with a reserve of {} and stage timeouts of {}".format(*times),
        "sandbox": describe_route(found.route),
    }
    table(None, [*rows.items(), *(("warning", warning) for warning in found.warnings)])


@group.action("check", "sandyard task check examples/sales/task.yaml")
def check(file: File) -> None:
    """Check all that needs no sandbox: the file, its inputs, its budget, and where it would run."""
    from sandyard.tasks import check_task

    found = check_task(file, client=client())
    out.done(found, lambda: _show_check(found))


def _show_result(report: "TaskReport") -> None:
    from sandyard.tasks.report import cleanup_in_words, duration

    rows = [("outcome", f"{report.outcome}: {report.summary}")]
    for artifact in sorted(report.artifacts, key=lambda artifact: artifact.verified)[:_MOST_SHOWN]:
        detail = f"sha256 {artifact.sha256}" if artifact.verified else "; ".join(artifact.problems)
        rows.append(("verified" if artifact.verified else "NOT VERIFIED", f"{artifact.path} ({detail})"))
    if len(report.artifacts) > _MOST_SHOWN:
        rows.append(("and", f"{len(report.artifacts) - _MOST_SHOWN:,} more"))
    rows += [
        ("time", f"{duration(report.seconds)} of {duration(report.budget)}"),
        ("cost", cost_in_words(report.cost, billable=report.billable)),
        ("cleanup", cleanup_in_words(report)),
        ("report", f"{report.out}/report.md"),
    ]
    table(None, rows)


def _shortfall(report: "TaskReport") -> SandyardError | None:
    command = f"sandyard task resume {shlex.quote(report.out)}"
    code, subtype, message = ErrorCode.PARTIAL_FAILURE, f"task_{report.outcome}", f"{report.outcome}: {report.summary}"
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
    effect = "unknown" if code == ErrorCode.OUTCOME_UNKNOWN else "applied"
    return SandyardError(code, subtype, message, effect=effect, sandbox_id=report.sandbox_id, hint=hint)  # type: ignore[arg-type]


def _finish(report: "TaskReport") -> int:
    for limit in report.limits:
        if limit.startswith("changed since"):
            out.note("changed", limit)
    if not (error := _shortfall(report)):
        out.done(report, lambda: _show_result(report))
        return Exit.DONE
    out.data = report
    if not out.json:
        _show_result(report)
        sys.stdout.flush()
    code = out.failed(error)
    return Exit.FAILED if report.outcome == "failed" else code


@group.action("run", "sandyard task run examples/sales/task.yaml --out result")
def run(
    file: File,
    folder: Annotated[
        str | None, typer.Option("--out", metavar="DIR", help="Default: a new folder in sandyard-runs.")
    ] = None,
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> int:
    """Check a task and run it. Exits 0 if it succeeded, 3 if partial, 1 if failed and 11 if unknown."""
    from sandyard.cli.task_progress import Progress
    from sandyard.tasks import run_task

    def go(confirm: bool) -> "TaskReport":
        return run_task(file, folder, confirm=confirm, watcher=Progress(), request_id=request_id, client=client())

    return _finish(confirming(go, yes=yes))


@group.action("resume", "sandyard task resume result", "sandyard task resume result --settle publish=done")
def resume(
    folder: Folder,
    settle: Annotated[
        list[str] | None,
        typer.Option(metavar="STAGE=done|redo", help="For an external stage with an unknown outcome."),
    ] = None,
    start_over: Annotated[
        bool, typer.Option("--start-over", help="Take the task and inputs as they are now, in a new sandbox.")
    ] = False,
    yes: ConfirmCost = False,
) -> int:
    """Go on with a run that was cut off, repeating nothing."""
    from sandyard.cli.task_progress import Progress
    from sandyard.tasks import resume_task

    options: dict[str, Any] = {"settle": pairs("--settle", settle), "start_over": start_over}

    def go(confirm: bool) -> "TaskReport":
        given = options.copy()
        options.clear()  # they are on record once the new sandbox is asked for
        return resume_task(folder, confirm=confirm, watcher=Progress(), client=client(), **given)

    return _finish(confirming(go, yes=yes, command=f"sandyard task resume {shlex.quote(folder)} --yes"))


@group.action("report", "sandyard task report result", "sandyard task report result -o json")
def report(folder: Folder) -> None:
    """Print a run's report, as far as it has got."""
    from sandyard.tasks import read_report
    from sandyard.tasks.report import markdown

    found = read_report(folder)
    out.done(found, lambda: print(markdown(found), end=""))


@group.action("schema", "sandyard task schema > task.schema.json")
def schema() -> None:
    """Print the JSON Schema of a task file, for editors."""
    from sandyard.tasks import task_schema

    found = task_schema()
    out.done(found, lambda: print(to_json(found, indent=2)))
