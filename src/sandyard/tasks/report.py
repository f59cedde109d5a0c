"""Renders a run's report as Markdown, with everything that a task or a sandbox wrote escaped."""

import re
from collections.abc import Iterable, Iterator

from sandyard.model.base import printable, to_json
from sandyard.model.money import cost_in_words
from sandyard.model.sandbox import Cleanup, State
from sandyard.model.units import format_duration, format_size
from sandyard.tasks.folder import RunFolder
from sandyard.tasks.outcome import update_totals
from sandyard.tasks.records import Artifact, RunManifest, Step, TaskReport

_MOST_ROWS = 200
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])|(?<=:)/|(?<=www)\.")


def _prose(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(" ".join(text.split())))


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(text: str) -> str:
    """Format text as inline code for a table's cell."""
    text = printable(text).replace("|", "\\|")
    pad = " " if "`" in text else ""
    return f"{_fence(text, 1)}{pad}{text}{pad}{_fence(text, 1)}"


def _block(text: str) -> str:
    lines = "\n".join(printable(line.expandtabs()) for line in re.split("\r?\n", text.rstrip()))
    return f"{_fence(lines, 3)}text\n{lines}\n{_fence(lines, 3)}"


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))


def duration(seconds: float | None) -> str:
    return "unknown" if seconds is None else format_duration(seconds)


def cleanup_in_words(report: TaskReport) -> str:
    if report.cleanup == Cleanup.CONFIRMED:
        return "confirmed"
    if report.cleanup == Cleanup.NOT_STARTED:
        kept = [each for each in report.sandboxes if each.state == State.STOPPED]
        return "; ".join(
            f"{each.stack_id or each.sandbox_id} is stopped, "
            f"and its files are kept until {each.retained_until:%Y-%m-%d %H:%M} UTC"
            for each in kept
        )
    left = ", ".join(each.stack_id or each.sandbox_id or "a sandbox" for each in report.sandboxes if not each.settled)
    return f"{report.cleanup}: {left} may still be there, until its ttl"


def _evidence(artifact: Artifact) -> str:
    ran = [
        f"{_code(check.command)} {check.status if check.exit_code is None else f'exited {check.exit_code}'}"
        for check in artifact.checks
        if check.process_id
    ]
    local = [] if artifact.format == "bytes" else [f"format {artifact.format}"]
    if artifact.has_schema:
        local.append("schema")
    return "; ".join([*local, *ran, "hash"]) if artifact.sha256 else "none"


def _artifact_row(artifact: Artifact) -> tuple[str, ...]:
    verdict = "verified" if artifact.verified else f"**not verified**: {_prose('; '.join(artifact.problems))}"
    size = "" if artifact.size is None else format_size(artifact.size)
    name = _code(artifact.saved_as or artifact.path) + (" (optional)" if artifact.optional else "")
    return name, verdict, size, f"`{artifact.sha256}`" if artifact.sha256 else "", _evidence(artifact)


def _step_row(step: Step) -> tuple[str, ...]:
    name = _code(step.name) + (" (optional)" if step.optional else "") if step.kind == "stage" else step.name
    time = "" if step.seconds is None else format_duration(step.seconds)
    return name, step.status.replace("_", " "), time, _prose(step.message), step.fails_if


def _parts(report: TaskReport) -> Iterator[str]:
    yield f"# {_prose(report.name)}: {report.outcome}"
    yield "\n".join(
        [
            f"- Deliverable: {_prose(report.deliverable)}",
            *([f"- Why it needs a sandbox: {_prose(report.why)}"] if report.why else []),
            *(
                f"- Stack: {each.stack_id}, with the services {_prose(', '.join(each.services))}"
                for each in report.sandboxes
                if each.stack_id
            ),
            f"- Outcome: **{report.outcome}**; {_prose(report.summary)}",
            f"- Time: {duration(report.seconds)} of a budget of {duration(report.budget)}"
            f", with a reserve of {duration(report.reserve)}",
            f"- Usage: {'unknown' if report.usage_seconds is None else f'{report.usage_seconds} seconds'}",
            f"- Cost: {_prose(cost_in_words(report.cost, billable=report.billable))}",
            f"- Cleanup: {cleanup_in_words(report)}",
        ]
    )
    yield "## Artifacts"
    artifacts = sorted(report.artifacts, key=lambda artifact: artifact.verified)
    header = "File", "Result", "Size", "SHA-256", "What was checked"
    yield _table(header, map(_artifact_row, artifacts[:_MOST_ROWS])) if artifacts else "None was fetched."
    if len(artifacts) > _MOST_ROWS:
        yield f"The other {len(artifacts) - _MOST_ROWS:,} are in report.json."
    yield "## Stages"
    yield _table(("Stage", "Status", "Time", "Result", "Fails if"), map(_step_row, report.stages))
    yield "## Limits that remain"
    yield "\n".join(f"- {_prose(limit)}" for limit in report.limits) or "None is known."
    if ran := [step for step in (*report.stages, *report.checks) if step.process_id]:
        yield "## Commands, and the end of their output"
    for step in ran:
        yield f"### {'Check of' if step.kind == 'check' else 'Stage'} {_prose(step.name)}"
        yield _block(f"$ {step.command}\n{step.output}")


def markdown(report: TaskReport) -> str:
    return "\n\n".join(_parts(report)) + "\n"


def write_report(folder: RunFolder, manifest: RunManifest) -> None:
    """Write the reports and then the manifest, so that a run that it calls finished always has its report."""
    update_totals(manifest)
    folder.write("report.md", markdown(manifest))
    folder.write("report.json", to_json(manifest.report(), indent=2) + "\n")
    folder.save(manifest)
