"""The functions that check, run and resume a task, and read its report."""

import os
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from sandyard.client._sync.client import Client
from sandyard.client.endpoint import request_id_or_new
from sandyard.model.base import to_json
from sandyard.model.capabilities import key_not_confirmed
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.tasks import plan as plans
from sandyard.tasks import resuming
from sandyard.tasks.checking import TaskCheck, dry_run_task
from sandyard.tasks.folder import MANIFEST, SAVED_TASK, RunFolder
from sandyard.tasks.inputs import RUNS_FOLDER
from sandyard.tasks.journal import Journal, Watcher, new_manifest
from sandyard.tasks.plan import Guard, Plan, TaskSource
from sandyard.tasks.records import RunManifest, TaskReport
from sandyard.tasks.redaction import Redactor
from sandyard.tasks.report import write_report
from sandyard.tasks.runner import Runner

Folder = str | os.PathLike[str]


def _connected(client: Client | None) -> AbstractContextManager[Client]:
    return nullcontext(client) if client else Client()


def check_task(task: TaskSource, *, client: Client | None = None) -> TaskCheck:
    """Raise for whatever would stop the task before it runs, and allocate nothing.

    `task` is a file, or what one would hold; the paths in that start in the current folder.
    """
    plan = plans.load(task)
    with _connected(client) as ready:
        return dry_run_task(plan, ready)


def _default_folder(name: str, request_id: str | None) -> RunFolder:
    """Name a run's folder, so that a repeated request ID finds the folder of the first run."""
    run = request_id or f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return RunFolder(Path(RUNS_FOLDER, re.sub(r"[^\w-]+", "_", name)[:30] + f"-{run}"))


def _redactor(plan: Plan, client: Client) -> Redactor:
    return Redactor(plan.task, client.api_key, plan.stack.environments if plan.stack else ())


def _drive(client: Client, plan: Plan, journal: Journal, *, confirm: bool, fresh: bool = False) -> TaskReport:
    """Run to a report. A `fresh` run that is refused leaves no manifest, unless it waits for an approval."""
    journal.manifest.confirmed |= confirm
    try:
        Runner(client, plan, journal).run()
    except SandyardError as error:
        error.details["out"] = str(journal.folder.path)
        refused = fresh and error.effect == "none" and error.code != ErrorCode.APPROVAL_REQUIRED
        has_created = any(each.sandbox_id for each in journal.manifest.sandboxes)
        if (refused or error.subtype == "request_id_reused") and not has_created:
            (journal.folder.path / MANIFEST).unlink()
        elif journal.attempt.sandbox_id:
            error.after_acting().hint = journal.folder.resume_hint
        elif error.code == ErrorCode.APPROVAL_REQUIRED and error.hint:
            steps = f"after `{error.hint.command}`, run `{journal.folder.resume_hint.command}`"
            error.message = f"{error.details.get('reason', error.message)}; {steps}"
        else:
            error.hint = error.hint or journal.folder.resume_hint
        raise
    return journal.manifest.report()


def run_task(
    task: TaskSource,
    out: Folder | None = None,
    *,
    confirm: bool = False,
    confirm_inherit_auth: bool = False,
    watcher: Watcher | None = None,
    request_id: str | None = None,
    client: Client | None = None,
    base: Folder | None = None,
    guard: Guard | None = None,
) -> TaskReport:
    """Check the task, run it, and write its artifacts, manifest and report to `out`.

    A task that fails is a report, with its `outcome`. This raises only if the task is refused, or `out` cannot be
    written. Interrupting it leaves the sandbox to its ttl, for `resume_task`. `confirm` accepts what it costs, and
    `confirm_inherit_auth` that its sandbox gets a key.
    `base` is where its paths start, in place of its file's folder or the current one.
    """
    named, request_id = request_id, request_id_or_new(request_id)
    folder = None if out is None else RunFolder(out)
    plan = plans.load(task, None if base is None else Path(base), folder.path if folder else None, guard)
    folder = folder or _default_folder(plan.task.name, named)
    earlier = folder.load() if named and folder.has_run else None
    if earlier and (earlier.request_id, earlier.task_sha256) == (named, plan.digest):
        return resume_task(
            folder.path, confirm=confirm, confirm_inherit_auth=confirm_inherit_auth, watcher=watcher, client=client
        )
    folder.check_free()
    with _connected(client) as ready:
        if (route := dry_run_task(plan, ready).route).needs_confirmation and not confirm:
            raise route.unconfirmed()
        if plan.task.sandbox.inherit_auth and not confirm_inherit_auth:
            raise key_not_confirmed()
        with folder.locked():
            folder.check_free()
            if not plan.file:
                saved = plan.task.model_dump(mode="json", exclude_unset=True, by_alias=True)
                folder.write(SAVED_TASK, to_json(saved, indent=2), 0o600)
            redact = _redactor(plan, ready)
            journal = Journal(folder, new_manifest(plan, folder, request_id, redact), redact, watcher or Watcher())
            journal.manifest.key_confirmed = confirm_inherit_auth
            journal.save()
            journal.watcher.opened(folder.path)
            return _drive(ready, plan, journal, confirm=confirm, fresh=True)


def _plan_of(folder: RunFolder, manifest: RunManifest) -> Plan:
    return plans.load(folder.path / manifest.task_file, Path(manifest.base), folder.path)


def _report_again(client: Client, folder: RunFolder, manifest: RunManifest) -> TaskReport:
    """Return the report of a finished run, with its cleanup brought up to date."""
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
    confirm_inherit_auth: bool = False,
    watcher: Watcher | None = None,
    client: Client | None = None,
) -> TaskReport:
    """Continue the run whose manifest is in `out`. If it has finished, return its report again.

    `settle` says of each external stage with an unknown outcome whether it is "done", or whether to "redo" it.
    `start_over` takes the task and its inputs as they are now, in a new sandbox; it repeats no external stage.
    A new sandbox on a billable backend needs `confirm` again.
    Starting over needs `confirm_inherit_auth` again, since the task may have changed.
    """
    folder = RunFolder(out)
    folder.load()  # before the lock, which would make the folder
    with _connected(client) as ready, folder.locked():
        manifest = folder.load()
        if not (manifest.resumable or start_over or settle):
            return _report_again(ready, folder, manifest)
        plan = _plan_of(folder, manifest)
        manifest.key_confirmed = confirm_inherit_auth or (manifest.key_confirmed and not start_over)
        journal = Journal(folder, manifest, _redactor(plan, ready), watcher or Watcher())
        journal.watcher.opened(folder.path)
        resuming.Resumption(ready, plan, journal).prepare(settle or {}, start_over=start_over)
        return _drive(ready, plan, journal, confirm=confirm)


def read_report(out: Folder) -> TaskReport:
    """Return the report as far as the manifest in `out` has got, without asking a server."""
    return RunFolder(out).load().report()
