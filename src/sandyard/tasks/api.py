"""What callers do with tasks."""

import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from sandyard.client._sync.client import Client
from sandyard.client.endpoint import request_id_or_new
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.tasks import plan as plans
from sandyard.tasks import resuming
from sandyard.tasks.checking import TaskCheck, try_out
from sandyard.tasks.folder import MANIFEST, RunFolder
from sandyard.tasks.inputs import RUNS_FOLDER
from sandyard.tasks.journal import Journal
from sandyard.tasks.plan import Guard, Plan, TaskSource
from sandyard.tasks.records import Attempt, RunManifest, TaskReport, now
from sandyard.tasks.redaction import Redactor
from sandyard.tasks.report import write_report
from sandyard.tasks.runner import Runner
from sandyard.tasks.steps import fresh_checks, fresh_steps
from sandyard.tasks.watcher import Watcher

Folder = str | os.PathLike[str]

_SAVED_TASK = ".sandyard-task.json"


@contextmanager
def _connected(client: Client | None) -> Iterator[Client]:
    with nullcontext(client) if client else Client() as ready:
        yield ready


def check_task(task: TaskSource, *, client: Client | None = None) -> TaskCheck:
    """Raises for whatever would stop the task before it runs, and allocates nothing.

    `task` is a file, or what one would hold; the paths in that start in the current folder.
    """
    plan = plans.load(task)
    with _connected(client) as ready:
        return try_out(plan, ready)


def _default_folder(name: str, request_id: str | None) -> RunFolder:
    """A repeated request finds the folder of the first."""
    run = request_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return RunFolder(Path(RUNS_FOLDER, re.sub(r"[^\w-]+", "_", name)[:30] + f"-{run}"))


def _new_manifest(plan: Plan, folder: RunFolder, request_id: str, redact: Redactor) -> RunManifest:
    task = plan.task
    if not plan.file:
        saved = task.model_dump(mode="json", exclude_unset=True, by_alias=True)
        folder.write(_SAVED_TASK, to_json(saved, indent=2), 0o600)
    return RunManifest(
        name=task.name,
        deliverable=redact(task.deliverable),
        request_id=request_id,
        out=str(folder.path),
        started_at=now(),
        budget=task.budget,
        reserve=task.reserved,
        sandboxes=[Attempt(request_id=request_id, started_at=now(), keep=task.cleanup == "stop")],
        stages=fresh_steps(task, redact),
        checks=fresh_checks(task, redact),
        mark=secrets.token_hex(8),
        task_file=str(plan.file or _SAVED_TASK),
        base=str(plan.base),
        task_sha256=plan.digest,
    )


def _drive(client: Client, plan: Plan, journal: Journal, *, confirm: bool, fresh: bool = False) -> TaskReport:
    """A `fresh` run that is refused leaves no manifest, unless it waits for an approval."""
    journal.manifest.confirmed |= confirm
    try:
        Runner(client, plan, journal).run()
    except SandyardError as error:
        error.details["out"] = str(journal.folder.path)
        refused = fresh and error.effect == "none" and error.code != ErrorCode.APPROVAL_REQUIRED
        if (refused or error.subtype == "request_id_reused") and not any(
            each.sandbox_id for each in journal.manifest.sandboxes
        ):
            (journal.folder.path / MANIFEST).unlink()
        elif journal.attempt.sandbox_id:
            error.after_acting().hint = journal.folder.resume_hint
        elif error.code == ErrorCode.APPROVAL_REQUIRED:
            error.message = f"{error.message.partition(', repeat it')[0]}, run `{journal.folder.resume_hint.command}`"
        else:
            error.hint = error.hint or journal.folder.resume_hint
        raise
    return journal.manifest.report()


def run_task(
    task: TaskSource,
    out: Folder | None = None,
    *,
    confirm: bool = False,
    watcher: Watcher | None = None,
    request_id: str | None = None,
    client: Client | None = None,
    base: Folder | None = None,
    guard: Guard | None = None,
) -> TaskReport:
    """Checks the task, runs it, and writes its artifacts, manifest and report to `out`.

    A task that fails is a report, with its `outcome`. This raises only if the task is refused, or `out` cannot be
    written. Interrupting it leaves the sandbox to its ttl, for `resume_task`. `confirm` accepts what it costs.
    `base` is where its paths start, in place of its file's folder or the current one.
    """
    named, request_id = request_id, request_id_or_new(request_id)
    folder = None if out is None else RunFolder(out)
    plan = plans.load(task, None if base is None else Path(base), folder.path if folder else None, guard)
    folder = folder or _default_folder(plan.task.name, named)
    earlier = folder.load() if named and folder.has_run else None
    if earlier and (earlier.request_id, earlier.task_sha256) == (named, plan.digest):
        return resume_task(folder.path, confirm=confirm, watcher=watcher, client=client)
    folder.check_free()
    with _connected(client) as ready:
        if (route := try_out(plan, ready).route).needs_confirmation and not confirm:
            raise route.unconfirmed()
        with folder.locked():
            folder.check_free()
            redact = Redactor(plan.task, ready.api_key)
            journal = Journal(folder, _new_manifest(plan, folder, request_id, redact), redact, watcher or Watcher())
            journal.save()
            journal.watcher.opened(folder.path)
            return _drive(ready, plan, journal, confirm=confirm, fresh=True)


def _plan_of(folder: RunFolder, manifest: RunManifest) -> Plan:
    return plans.load(folder.path / manifest.task_file, Path(manifest.base), folder.path)


def _look_back(client: Client, folder: RunFolder, manifest: RunManifest) -> TaskReport:
    """For a run that is over."""
    resuming.confirm_cleanup(client, manifest)
    write_report(folder, manifest)
    with suppress(SandyardError):
        if changed := resuming.changes(manifest, _plan_of(folder, manifest)):
            manifest.limits.insert(0, f"changed since this run, which is over: {', '.join(changed[:10])}")
    return manifest.report()


def resume_task(
    out: Folder,
    *,
    settle: Mapping[str, str] | None = None,
    start_over: bool = False,
    confirm: bool = False,
    watcher: Watcher | None = None,
    client: Client | None = None,
) -> TaskReport:
    """Goes on from the manifest in `out`. Of a run that is over, it gives the report again.

    `settle` says of each external stage with an unknown outcome whether it is "done", or whether to "redo" it.
    `start_over` takes the task and its inputs as they are now, in a new sandbox; it repeats no external stage.
    A new sandbox on a billable backend needs `confirm` again.
    """
    folder = RunFolder(out)
    folder.load()  # before the lock, which would make the folder
    with _connected(client) as ready, folder.locked():
        manifest = folder.load()
        if not (manifest.resumable or start_over or settle):
            return _look_back(ready, folder, manifest)
        plan = _plan_of(folder, manifest)
        journal = Journal(folder, manifest, Redactor(plan.task, ready.api_key), watcher or Watcher())
        journal.watcher.opened(folder.path)
        resuming.Resumption(ready, plan, journal).prepare(settle or {}, start_over=start_over)
        return _drive(ready, plan, journal, confirm=confirm)


def read_report(out: Folder) -> TaskReport:
    """As far as the manifest in `out` has got. Asks no server."""
    return RunFolder(out).load().report()
