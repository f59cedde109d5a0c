"""Finds out what happened while no runner was active, and prepares the manifest to continue."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta

from sandyard.client._sync.client import Client
from sandyard.model.base import suggest
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.process import ProcessStatus
from sandyard.model.sandbox import RETENTION, Outcome, Receipt, SandboxInfo, State
from sandyard.tasks import commands, inputs, outcome
from sandyard.tasks.journal import Journal, is_loss, new_manifest
from sandyard.tasks.plan import Plan
from sandyard.tasks.records import NOT_REACHED, RunManifest, Step, now
from sandyard.tasks.runner import end_sandbox, refresh


def changes(manifest: RunManifest, plan: Plan) -> list[str]:
    task = ["the task itself"] if plan.digest != manifest.task_sha256 else []
    task += ["its Compose project"] if plan.compose_digest != manifest.compose_sha256 else []
    return task + inputs.changed(manifest.inputs, plan.uploads, complete=manifest.own("upload").done)


def _receipt(client: Client, request_id: str | None) -> Receipt | None:
    try:
        return client.receipt(str(request_id))
    except SandyardError as error:
        if error.subtype != "request_not_found":
            raise
        return None


def _external_stages(manifest: RunManifest) -> list[Step]:
    """Return the stages with external effects that have run, or may have."""
    return [
        step for step in manifest.user_stages if step.effects == "external" and step.over and step.status != "skipped"
    ]


class Resumption:
    def __init__(self, client: Client, plan: Plan, journal: Journal) -> None:
        self._client = client
        self._plan = plan
        self._journal = journal
        self._manifest = journal.manifest

    def _find_sandbox(self) -> SandboxInfo | None:
        attempt = self._journal.attempt
        if not attempt.sandbox_id:
            receipt = _receipt(self._client, attempt.request_id)
            if not (receipt and receipt.sandbox and self._manifest.mark in receipt.sandbox.labels.values()):
                attempt.started_at, self._manifest.own("start").started_at = now(), None
                return None
            attempt.sandbox_id, attempt.stack_id = receipt.sandbox.id, receipt.sandbox.stack_id
        try:
            info = refresh(self._client, attempt)
        except SandyardError as error:
            if error.subtype in ("sandbox_not_found", "stack_not_found"):
                error.message += "; resume with the SANDYARD_HOME or SANDYARD_URL that the run had"
            raise
        if info.state != State.PAUSED:
            return info
        self._client.connect(info.id).resume()
        return refresh(self._client, attempt)

    def _catch_up(self, step: Step, sandbox: SandboxInfo) -> None:
        """Update a step whose command had begun: it never arrived, still runs, has a result, or is lost."""
        receipt = _receipt(self._client, step.request_id)
        forgotten = sandbox.ended_at and now() - sandbox.ended_at > timedelta(seconds=RETENTION - 3600)
        if not (receipt or forgotten):
            step.status, step.started_at, step.out_of_time = "pending", None, False
            return
        if receipt and receipt.process:
            step.process_id = receipt.process.id
            if receipt.process.status == ProcessStatus.RUNNING and sandbox.usable:
                return
            try:
                commands.follow(self._journal, step, self._client.connect(sandbox.id).process(step.process_id))
                return
            except SandyardError as error:
                if not is_loss(error):
                    raise
        self._journal.attempt.lost = self._journal.attempt.lost or f"the result of {step.name!r} was lost"
        self._journal.end(step, "unknown", f"its result was lost; sandbox {sandbox.id} is {sandbox.state}")

    def _abandon_sandbox(self, why: str) -> None:
        attempt = self._journal.attempt
        attempt.lost = attempt.lost or why
        self._journal.save()
        if not attempt.settled:
            end_sandbox(self._client, attempt, "cancelled", f"{attempt.sandbox_id}:given-up")
        attempt.seconds = attempt.seconds or attempt.usage_seconds

    def _counterparts(self) -> dict[str, Step]:
        """Map each current stage to the external stage that has run, matching by name or else by definition."""
        ran = {step.name: step for step in _external_stages(self._manifest)}
        found = {stage.name: ran.pop(stage.name) for stage in self._plan.task.stages if stage.name in ran}
        for stage in self._plan.task.stages:
            same = [name for name, step in ran.items() if step.definition == stage.definition]
            if same and stage.name not in found:
                found[stage.name] = ran.pop(same[0])
        return found

    def _rewritten(self) -> dict[str, Step]:
        ran, stages = self._counterparts(), self._plan.task.stages
        return {each.name: ran[each.name] for each in stages if ran.get(each.name, each).definition != each.definition}

    def _catch_up_all(self) -> None:
        running = [step for step in (*self._manifest.user_stages, *self._manifest.checks) if step.status == "running"]
        for step in running:
            self._catch_up(step, self._client.connect(str(self._journal.attempt.sandbox_id)).latest)

    def _settle(self, settle: Mapping[str, str]) -> None:
        busy = [step for step in self._manifest.user_stages if (step.effects, step.status) == ("external", "running")]
        if settle and busy:
            message = f"stage {busy[0].name!r} still runs, and settling would cut it off; resume first, then settle"
            raise SandyardError(ErrorCode.CONFLICT, "settle", message, hint=self._journal.folder.resume_hint)
        unknown = {step.name: step for step in _external_stages(self._manifest) if not step.done} | self._rewritten()
        if unasked := sorted(self._rewritten().keys() - settle.keys()):
            done, redo = (shlex.quote(f"{unasked[0]}={verdict}") for verdict in ("done", "redo"))
            message = f"stage {unasked[0]!r} acted on the outside, and was changed since"
            raise invalid(f"{message}; add --settle {done} to leave it out, or --settle {redo}", "settle")
        for name, verdict in settle.items():
            if name not in unknown:
                advice = suggest(name, unknown) if unknown else "there is none"
                raise invalid(f"{name!r} is not an external stage that ended without success; {advice}", "settle")
            if verdict not in ("done", "redo"):
                raise invalid(f"settle {name!r} as done if it had its effect, or as redo; not {verdict!r}", "settle")
        for name, verdict in settle.items():
            unknown[name].status = "settled" if verdict == "done" else "pending"
            unknown[name].message = "the user says that it had its effect"

    def _start_over(self) -> None:
        """Reset the run for a new sandbox, keeping each external stage that has run, whatever its result."""
        manifest, journal, task = self._manifest, self._journal, self._plan.task
        ran = self._counterparts()
        dropped = [step.name for step in _external_stages(manifest) if step not in ran.values()]
        for stage in task.stages:
            if stage.name in ran:
                ran[stage.name].name, ran[stage.name].definition = stage.name, stage.definition
        fresh = new_manifest(self._plan, journal.folder, journal.new_request_id(), journal.redact)
        manifest.stages = [ran.get(step.name, step) if step.kind == "stage" else step for step in fresh.stages]
        manifest.task_sha256, manifest.budget, manifest.reserve = fresh.task_sha256, fresh.budget, fresh.reserve
        manifest.name, manifest.deliverable, manifest.checks = fresh.name, fresh.deliverable, fresh.checks
        manifest.why, manifest.compose_sha256 = fresh.why, fresh.compose_sha256
        manifest.inputs, manifest.artifacts, manifest.remarks, manifest.fetched = [], [], [], None
        manifest.confirmed = False
        for name in dropped:
            journal.remark(f"stage {name!r} acted on the outside, and has since been taken out of the task")
        if place := journal.folder.set_aside():
            journal.remark(f"what an earlier sandbox gave is in {place}")
        if not journal.attempt.sandbox_id:
            manifest.sandboxes.pop()
        manifest.sandboxes += fresh.sandboxes

    def _refuse_changes(self) -> None:
        if changed := changes(self._manifest, self._plan):
            hint = Hint(action="resume", command=f"{self._journal.folder.resume_hint.command} --start-over")
            message = (
                f"changed since the run began: {', '.join(changed[:10])}; "
                "put that back, or start over in a new sandbox, which repeats no external stage"
            )
            raise SandyardError(
                ErrorCode.CONFLICT, "inputs_changed", message, hint=hint, details={"changed": [*changed]}
            )

    def prepare(self, settle: Mapping[str, str], *, start_over: bool) -> None:
        manifest, attempt = self._manifest, self._journal.attempt
        if not start_over:
            self._refuse_changes()
        finished = manifest.outcome != "unknown" or manifest.own("cleanup").over
        sandbox = self._find_sandbox()
        gone = bool(sandbox and not (sandbox.usable or sandbox.state.starting))
        if sandbox and start_over and not gone:
            self._abandon_sandbox("the user started over")
            sandbox, gone = self._client.connect(sandbox.id).latest, True
        self._catch_up_all()
        self._settle(settle)

        # Once the artifacts are judged, the rest needs no sandbox.
        needs_sandbox = not manifest.own("validate").over or (finished and attempt.lost) or start_over or settle
        if needs_sandbox and (gone or attempt.lost or start_over or settle):
            if sandbox:
                self._abandon_sandbox(sandbox.unusable().message if gone else "the user settled a stage")
                self._catch_up_all()
            for step in _external_stages(manifest):
                if step.status == "timed_out":  # it was cut off, so its result says nothing of its effect
                    step.status, step.out_of_time = "unknown", False
            if outcome.unsettled(manifest):
                for step in (*manifest.stages, *manifest.checks):
                    if not step.over and step is not manifest.own("cleanup"):
                        step.status, step.message = "skipped", NOT_REACHED
            else:
                self._start_over()
        manifest.outcome, manifest.summary, manifest.resumable = "unknown", "the run has not finished", True
        self._journal.save()


def confirm_cleanup(client: Client, manifest: RunManifest) -> None:
    """Update a finished run's cleanup. The server retries by itself, and a delete that it never got is resent."""
    final: Outcome = "succeeded" if manifest.outcome == "succeeded" else "failed"
    for attempt in (each for each in manifest.sandboxes if each.sandbox_id):
        with suppress(SandyardError):
            if not attempt.settled:
                end_sandbox(client, attempt, final, f"{attempt.sandbox_id}:{manifest.mark}")
            elif attempt.state == State.STOPPED and client.connect(str(attempt.sandbox_id)).latest.state.final:
                refresh(client, attempt)
    if manifest.sandboxes[-1].settled and (step := manifest.own("cleanup")).status == "failed":
        step.status, step.message = "succeeded", "it was confirmed later"
