"""Records each step before it is taken, and its result afterwards."""

import hashlib
import secrets
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from tenacity import Retrying

from sandyard.client.endpoint import derived_id, is_server_down
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.network import Denial
from sandyard.retrying import Backoff
from sandyard.tasks.folder import SAVED_TASK, RunFolder
from sandyard.tasks.plan import Plan
from sandyard.tasks.records import Attempt, RunManifest, Status, Step, now
from sandyard.tasks.redaction import Redactor

_P = ParamSpec("_P")
_T = TypeVar("_T")

LEAST_FOR_A_STEP = 0.05  # seconds

_BACKOFF = Backoff(first=0.05, longest=0.2, tries=4)
_FAILS_IF = "it does not exit 0 in its time"
_BEFORE = {
    "start": "no sandbox is ready in time",
    "inspect": "the file canary or the command canary fails",
    "upload": "an input has another hash in the sandbox than here",
}
_AFTER = {
    "validate": "a required artifact is missing, or fails its format, its schema or its check",
    "export": "a file cannot be saved, or has another hash here than in the sandbox",
    "cleanup": "the sandbox's end is not confirmed",
}


def is_connection_error(error: SandyardError) -> bool:
    """Return whether the error is about reaching the sandbox, so that the task can be resumed later."""
    if error.subtype in ("sandbox_unreachable", "never_sent", "connection_lost", "database", "rate_limited"):
        return True
    return is_server_down(error) or (error.code == ErrorCode.OUTCOME_UNKNOWN and not is_loss(error))


def is_loss(error: SandyardError) -> bool:
    """Return whether the sandbox has ended or was stopped, or the result of what ran in it cannot be known."""
    return "state" in error.details or error.subtype in ("process_lost", "sandbox_not_found")


def raise_if_fatal(error: SandyardError) -> None:
    """Raise an error that ends the run. After any other, one step fails and the run goes on to its cleanup."""
    if is_connection_error(error) or is_loss(error) or error.code == ErrorCode.UNAUTHENTICATED:
        raise error


def _is_worth_retrying(error: SandyardError) -> bool:
    return is_connection_error(error) and not is_server_down(error) and error.subtype != "no_answer"


def with_retries(work: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Run idempotent work, and retry it if the connection to the sandbox breaks."""
    policy = _BACKOFF.retrying(SandyardError, only_if=_is_worth_retrying)
    return Retrying(retry=policy.retry, wait=policy.wait, stop=policy.stop, reraise=True)(work, *args, **kwargs)


def new_manifest(plan: Plan, folder: RunFolder, request_id: str, redact: Redactor) -> RunManifest:
    def shown(command: str | list[str]) -> str:
        return redact.brief(command if isinstance(command, str) else shlex.join(map(redact, command)), 4000)

    task = plan.task
    before, after = ([Step(name=name, kind="runner", fails_if=own[name]) for name in own] for own in (_BEFORE, _AFTER))
    stages = [
        Step(
            name=stage.name,
            kind="stage",
            fails_if=_FAILS_IF,
            optional=stage.optional,
            command=shown(stage.run),
            definition=stage.definition,
        )
        for stage in task.stages
    ]
    checks = [
        Step(name=each.path, kind="check", fails_if=_FAILS_IF, optional=each.optional, command=shown(each.check))
        for each in task.artifacts
        if each.check
    ]
    service = task.compose.service if task.compose else None
    return RunManifest(
        name=task.name,
        deliverable=redact(task.deliverable),
        why=redact(task.why) if task.why else None,
        request_id=request_id,
        out=str(folder.path),
        started_at=now(),
        budget=task.budget,
        reserve=task.reserved,
        sandboxes=[Attempt(request_id=request_id, started_at=now(), keep=task.cleanup == "stop", service=service)],
        stages=[*before, *stages, *after],
        checks=checks,
        mark=secrets.token_hex(8),
        task_file=str(plan.file or SAVED_TASK),
        base=str(plan.base),
        task_sha256=plan.digest,
        compose_sha256=plan.compose_digest,
    )


class Watcher:
    """A run's callbacks, which do nothing by default. Override those that you need."""

    def opened(self, folder: Path) -> None:
        """Receive the folder from which the run can be resumed from now on."""

    def began(self, step: Step) -> None:
        pass

    def printed(self, step: Step, data: bytes) -> None:
        """Receive the output of a stage or a check, with no secret redacted."""

    def denied(self, step: Step, denial: Denial) -> None:
        """Receive a connection that the network blocked while the step ran."""

    def ended(self, step: Step) -> None:
        pass


@dataclass(frozen=True)
class Journal:
    folder: RunFolder
    manifest: RunManifest
    redact: Redactor
    watcher: Watcher

    @property
    def attempt(self) -> Attempt:
        return self.manifest.sandboxes[-1]

    @property
    def time_left(self) -> float:
        return self.manifest.budget - (now() - self.attempt.started_at).total_seconds()

    def save(self) -> None:
        self.folder.save(self.manifest)

    def new_request_id(self) -> str:
        """Return a new request ID. The run's random `mark` keeps it apart from a deleted or refused run's IDs."""
        manifest = self.manifest
        manifest.requests += 1
        stem = manifest.request_id
        stem = stem if len(stem) <= 64 else hashlib.sha256(stem.encode()).hexdigest()
        return derived_id(stem, f"{manifest.mark[:4]}.{manifest.requests}")

    def begin(self, step: Step, request_id: str | None) -> None:
        """Record that a step has started, or is being tried again."""
        step.status, step.request_id, step.sandbox_id = "running", request_id, self.attempt.sandbox_id
        step.started_at = step.started_at or now()
        self.save()

    def end(
        self, step: Step, status: Status, message: str, seconds: float | None = None, *, out_of_time: bool = False
    ) -> None:
        if seconds is None and step.started_at and status not in ("skipped", "unknown"):
            seconds = (now() - step.started_at).total_seconds()
        step.status, step.message, step.out_of_time = status, self.redact.brief(message), out_of_time
        step.seconds = None if seconds is None else round(seconds, 3)
        self.save()
        self.watcher.ended(step)

    def remark(self, limit: str) -> None:
        if (limit := self.redact.brief(limit)) not in self.manifest.remarks:
            self.manifest.remarks.append(limit)
