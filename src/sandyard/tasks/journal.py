"""Writes each step down before it is taken, and how it ended afterwards."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from sandyard.client.endpoint import derived_id, is_server_down
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.tasks.folder import RunFolder
from sandyard.tasks.records import Attempt, RunManifest, Status, Step, now
from sandyard.tasks.redaction import Redactor
from sandyard.tasks.watcher import Watcher

_T = TypeVar("_T")

_TRIES = 4


def is_out_of_touch(error: SandyardError) -> bool:
    """It says nothing about the task, which can go on later."""
    unknown = error.code == ErrorCode.OUTCOME_UNKNOWN and not is_loss(error)
    return (
        unknown
        or is_server_down(error)
        or error.subtype in ("sandbox_unreachable", "never_sent", "connection_lost", "database", "rate_limited")
    )


def is_loss(error: SandyardError) -> bool:
    """The sandbox has ended or was stopped, or what ran in it cannot be known."""
    return "state" in error.details or error.subtype in ("process_lost", "sandbox_not_found")


def is_fatal(error: SandyardError) -> bool:
    """As opposed to the failure of one step, after which the run goes on to its cleanup."""
    return is_out_of_touch(error) or is_loss(error) or error.code == ErrorCode.UNAUTHENTICATED


def persistently(work: Callable[[], _T]) -> _T:
    """For work that does no harm if it is done again."""
    for _ in range(_TRIES - 1):
        try:
            return work()
        except SandyardError as error:
            if not is_out_of_touch(error) or is_server_down(error) or error.subtype == "no_answer":
                raise
    return work()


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
        """The mark keeps a manifest that was deleted, or a run that was refused, from sharing an ID with this one."""
        manifest = self.manifest
        manifest.requests += 1
        stem = manifest.request_id
        stem = stem if len(stem) <= 64 else hashlib.sha256(stem.encode()).hexdigest()
        return derived_id(stem, f"{manifest.mark[:4]}.{manifest.requests}")

    def begin(self, step: Step, request_id: str | None) -> None:
        """Also for another try at it."""
        step.status, step.request_id, step.sandbox_id = "running", request_id, self.attempt.sandbox_id
        step.started_at = step.started_at or now()
        self.save()

    def end(self, step: Step, status: Status, message: str, seconds: float | None = None) -> None:
        if seconds is None and step.started_at and status not in ("skipped", "unknown"):
            seconds = (now() - step.started_at).total_seconds()
        step.status, step.message = status, self.redact.brief(message)
        step.seconds = None if seconds is None else round(seconds, 3)
        self.save()
        self.watcher.ended(step)

    def remark(self, limit: str) -> None:
        if (limit := self.redact.brief(limit)) not in self.manifest.remarks:
            self.manifest.remarks.append(limit)
