"""Takes a run from wherever its manifest stands to its report. A new run and a resumed one go the same way."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from sandyard.client._sync.canaries import FILE_PREFIX, command_canary, file_canary
from sandyard.client._sync.client import Client
from sandyard.client._sync.sandbox import Sandbox
from sandyard.client.sending import local_errors
from sandyard.model.capabilities import Check
from sandyard.model.errors import SandyardError
from sandyard.model.request import Network
from sandyard.model.sandbox import Cleanup, Outcome, SandboxInfo, State
from sandyard.model.units import format_count, format_size
from sandyard.tasks import commands, outcome, stacks
from sandyard.tasks.acceptance import Acceptance
from sandyard.tasks.fetching import remove_tree
from sandyard.tasks.journal import LEAST_FOR_A_STEP, Journal, is_connection_error, is_loss, raise_if_fatal, with_retries
from sandyard.tasks.plan import Plan
from sandyard.tasks.records import NOT_REACHED, Attempt, Step, now
from sandyard.tasks.report import write_report
from sandyard.tasks.spec import StageSpec


def refresh(client: Client, attempt: Attempt) -> SandboxInfo:
    """Record the present state of an attempt's sandbox or stack, and return that of the sandbox."""
    if attempt.stack_id:
        attempt.note_stack(stack := client.stacks.connect(attempt.stack_id).latest)
        return stack.services[str(attempt.service)].sandbox
    attempt.note_sandbox(info := client.connect(str(attempt.sandbox_id)).latest)
    return info


def _is_kept(attempt: Attempt, state: State) -> bool:
    return attempt.keep and (state.up or state == State.STOPPED)


def end_sandbox(client: Client, attempt: Attempt, final: Outcome, request_id: str, *, timed_out: bool = False) -> None:
    """Stop or delete an attempt's sandbox, or its whole stack."""
    if attempt.stack_id:
        stack = client.stacks.connect(attempt.stack_id)
        try:
            if _is_kept(attempt, stack.latest.state):
                stack.stop(request_id=request_id)
            else:
                stack.down(outcome=final, request_id=request_id)
        finally:
            attempt.note_stack(stack.latest)
        return
    box = client.connect(str(attempt.sandbox_id))
    attempt.note_sandbox(box.latest)
    try:
        if _is_kept(attempt, box.latest.state):
            box.stop(request_id=request_id)
        else:
            box.delete(outcome=final, timed_out=timed_out, request_id=request_id)
    finally:
        attempt.note_sandbox(box.latest)


class Runner:
    def __init__(self, client: Client, plan: Plan, journal: Journal) -> None:
        self._client = client
        self._plan = plan
        self._journal = journal
        self._manifest = journal.manifest

    def _create(self, request: dict[str, Any]) -> Sandbox:
        attempt, manifest = self._journal.attempt, self._manifest
        request["confirm_inherit_auth"] = manifest.key_confirmed
        try:
            box = self._client.create(wait=False, confirm=manifest.confirmed, request_id=attempt.request_id, **request)
            attempt.note_sandbox(box.latest)
            attempt.note_sandbox(box.wait_ready())
        except SandyardError as error:
            attempt.sandbox_id = attempt.sandbox_id or error.sandbox_id
            raise
        attempt.network, attempt.allow = box.latest.network, box.latest.allow
        return box

    def _start(self) -> Sandbox | None:
        """Create the sandbox or reconnect to it. A refusal is raised, and leaves the run as it was."""
        journal, attempt, step = self._journal, self._journal.attempt, self._manifest.own("start")
        if step.over:
            return self._client.connect(str(attempt.sandbox_id)) if step.done else None
        request = self._plan.request()
        request["labels"] = request.get("labels", {}) | {"sandyard.task": self._manifest.mark}
        if any(earlier.state == State.STOPPED for earlier in self._manifest.sandboxes):
            request.pop("name", None)  # the one that is kept has it
        journal.begin(step, attempt.request_id)
        journal.watcher.began(step)
        try:
            if stack := self._plan.stack:
                confirm = self._manifest.confirmed
                box = stacks.start(self._client, stack, attempt, request, confirm=confirm, warn=journal.remark)
            else:
                box = self._create(request)
        except SandyardError as error:
            if "state" not in error.details:
                raise
            attempt.lost = journal.redact(error.message)
            journal.end(step, "failed", error.message)
            return None
        step.sandbox_id = box.id
        name = f"{box.id}, the service {attempt.service} of {attempt.stack_id}," if attempt.stack_id else box.id
        journal.end(step, "succeeded", f"{name} on {attempt.backend}, with isolation {attempt.isolation}")
        return box

    def _run_own_step(self, name: str, work: Callable[[Step], tuple[bool, str]]) -> bool:
        step = self._manifest.own(name)
        if not step.over:
            self._journal.watcher.began(step)
            try:
                passed, message = work(step)
            except SandyardError as error:
                raise_if_fatal(error)
                passed, message = False, error.message
            self._journal.end(step, "succeeded" if passed else "failed", message)
        return step.done

    def _inspect(self, box: Sandbox, step: Step) -> tuple[bool, str]:
        def try_canaries() -> list[Check]:
            for entry in box.files.list() if step.request_id else ():  # what an earlier try left
                if entry.name.startswith(FILE_PREFIX):
                    box.files.remove(entry.name)
            self._journal.begin(step, self._journal.new_request_id())
            return [canary(box, step.request_id) for canary in (file_canary, command_canary)]

        checks, report = with_retries(try_canaries), box.report(canaries=False)
        failed = [check for check in checks if not check.ok]
        for risk in report.risks:
            self._journal.remark(f"the sandbox: {risk}")
        step.output = self._journal.redact("\n".join(f"{check.name}: {check.detail}" for check in checks))
        return not failed, f"{failed[0].name}: {failed[0].detail}" if failed else "both canaries passed"

    def _upload(self, box: Sandbox, step: Step) -> tuple[bool, str]:
        def send() -> None:
            self._journal.begin(step, self._journal.new_request_id())
            self._manifest.inputs = []
            for index, each in enumerate(self._plan.uploads):
                request_id = f"{step.request_id}:{index}"
                sent = box.files.upload(each.source, each.destination, exclude=each.exclude, request_id=request_id)
                self._manifest.inputs.append(each.record(sent.items))

        with_retries(send)
        count, size = len(self._manifest.inputs), format_size(sum(each.size for each in self._manifest.inputs))
        return True, f"{format_count(count, 'input')} ({size}), verified by SHA-256" if count else "no inputs"

    def _set_network(self, box: Sandbox, spec: StageSpec | None) -> None:
        """Set the stage's network, or else the sandbox's. That is idempotent, so it needs no record."""
        attempt = self._journal.attempt
        mode, allow = (spec.network, spec.allow) if spec and spec.network else (attempt.network, attempt.allow)
        if any(stage.network for stage in self._plan.task.stages):
            info = with_retries(box.info)
            if (info.network, info.allow) != (mode, allow):
                with_retries(box.network.set, mode, allow)

    def _begin_stage(self, box: Sandbox, spec: StageSpec, step: Step) -> None:
        journal = self._journal
        earlier = self._manifest.user_stages[: self._manifest.user_stages.index(step)]
        if blocker := next(filter(outcome.is_failure, earlier), None):
            journal.end(step, "skipped", f"stage {blocker.name!r} did not succeed")
            return
        left = journal.time_left - self._manifest.reserve
        if spec.optional:  # it must leave the required ones their time
            later = [each for each in self._plan.task.stages[len(earlier) + 1 :] if not each.optional]
            left -= sum(each.timeout or 0 for each in later)
            left /= 1 if all(each.timeout for each in later) else 2
        cut_short = any(each.out_of_time and (spec.optional or not each.optional) for each in earlier)
        if left < LEAST_FOR_A_STEP or cut_short:
            journal.end(step, "skipped", "no time was left for it", out_of_time=True)
            return
        began = time.monotonic()
        try:
            self._set_network(box, spec)
        except SandyardError as error:
            raise_if_fatal(error)
            journal.end(step, "failed", f"it could not be given its network: {error.message}")
            return
        commands.allow(step, max(left - (time.monotonic() - began), LEAST_FOR_A_STEP), spec.timeout)
        is_closed = (spec.network or journal.attempt.network) == Network.NONE and not box.latest.inherit_auth
        step.effects = spec.effects or ("none" if is_closed and not box.latest.secrets else "external")
        journal.begin(step, step.request_id or journal.new_request_id())

    def _work(self, box: Sandbox, acceptance: Acceptance) -> None:
        for name, work in (("inspect", self._inspect), ("upload", self._upload)):
            if not self._run_own_step(name, partial(work, box)):
                return
        for spec, step in zip(self._plan.task.stages, self._manifest.user_stages, strict=True):
            if step.status == "pending":
                self._begin_stage(box, spec, step)
            if step.status == "running":
                commands.run(
                    self._journal, box, step, spec.run, cwd=spec.cwd, env=spec.env, user=spec.user, secrets=spec.secrets
                )
        try:
            self._set_network(box, None)
        except SandyardError as error:
            raise_if_fatal(error)
            self._journal.remark(f"the checks ran with the last stage's network: {error.message}")
        step = self._manifest.own("validate")
        self._journal.begin(step, None)
        self._journal.watcher.began(step)
        acceptance.examine(box)

    def _validate(self, acceptance: Acceptance) -> None:
        """Take every step that needs the sandbox to its end."""
        journal, manifest, step = self._journal, self._manifest, self._manifest.own("validate")
        try:
            if box := self._start():
                self._work(box, acceptance)
        except SandyardError as error:
            if not is_loss(error):
                raise
            journal.attempt.lost = journal.redact.brief(error.message)
            for each in (*manifest.stages, *manifest.checks):
                if each.status == "running" and each is not step:
                    unknown = each.kind != "runner" and error.effect != "none"
                    journal.end(each, "unknown" if unknown else "skipped", error.message)
        for each in (*manifest.stages[: manifest.stages.index(step)], *manifest.checks):
            if not each.over:
                journal.end(each, "skipped", NOT_REACHED)
        acceptance.judge()
        if step.status == "pending":
            journal.end(step, "skipped", NOT_REACHED)
            return
        good = sum(not artifact.problems for artifact in manifest.artifacts)
        passed = all(not artifact.problems or artifact.optional for artifact in manifest.artifacts)
        journal.end(step, "succeeded" if passed else "failed", f"{good:,} of {len(manifest.artifacts):,} accepted")

    def _export(self, acceptance: Acceptance, step: Step) -> tuple[bool, str]:
        self._journal.begin(step, None)
        accepted = sum(not artifact.problems for artifact in self._manifest.artifacts)
        with local_errors(self._journal.folder.path):
            acceptance.export()
        verified = sum(artifact.verified for artifact in self._manifest.artifacts)
        others = sum(bool(artifact.saved_as) for artifact in self._manifest.artifacts) - verified
        apart = f", {others:,} kept apart as unverified" if others else ""
        return verified == accepted, f"{verified:,} verified{apart}"

    def _clean_up(self) -> None:
        journal, attempt, step = self._journal, self._journal.attempt, self._manifest.own("cleanup")
        journal.begin(step, step.request_id or journal.new_request_id())
        journal.watcher.began(step)
        final: Outcome = "succeeded" if outcome.decide(self._manifest)[0] == "succeeded" else "failed"
        timed_out = final == "failed" and outcome.ran_out_of_time(self._manifest)
        try:
            if not attempt.settled:
                end_sandbox(self._client, attempt, final, str(step.request_id), timed_out=timed_out)
            what = "stack" if attempt.stack_id else "sandbox"
            message = f"the {what}'s state is {attempt.state}, and its cleanup {attempt.cleanup}"
        except SandyardError as error:
            attempt.cleanup, message = Cleanup.UNKNOWN, error.message
        attempt.seconds = attempt.seconds or round((now() - attempt.started_at).total_seconds(), 3)
        journal.end(step, "succeeded" if attempt.settled else "failed", message)

    def run(self) -> None:
        manifest, acceptance = self._manifest, Acceptance(self._journal, self._plan.task.artifacts)
        try:
            if not manifest.own("validate").over:
                self._validate(acceptance)
        except SandyardError as error:
            if not is_connection_error(error):
                raise
            manifest.outcome, manifest.resumable = "unknown", True
            manifest.summary = self._journal.redact.brief(f"the run was cut off, and can be resumed: {error.message}")
            self._journal.attempt.cleanup, self._journal.attempt.usage_seconds = Cleanup.UNKNOWN, None
            self._journal.attempt.cost = None
        else:
            self._run_own_step("export", partial(self._export, acceptance))
            self._clean_up()
            if (attempt := self._journal.attempt).expired and not attempt.lost:
                attempt.lost = f"sandbox {attempt.sandbox_id} expired before the runner could end it"
            with suppress(OSError):
                remove_tree(self._journal.folder.staging)
            manifest.outcome, manifest.summary = outcome.decide(manifest)
            manifest.resumable, manifest.fetched = bool(self._journal.attempt.lost), None
        write_report(self._journal.folder, manifest)
