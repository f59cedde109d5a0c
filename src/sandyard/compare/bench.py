"""The test bench of one backend, which creates and ends its sandboxes and records the findings."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Unpack

from sandyard.client._sync.client import Client
from sandyard.client._sync.process import Process
from sandyard.client._sync.sandbox import Sandbox
from sandyard.compare.planning import most_sandboxes, request_for
from sandyard.compare.records import Finding, Settings, Status
from sandyard.model.capabilities import Assurances, BackendInfo
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.process import ProcessResult
from sandyard.model.request import RequestOptions
from sandyard.model.sandbox import Cleanup, Event, Outcome, SandboxInfo, State

LABEL = "sandyard.compare"
LONG_TASK = ["sh", "-c", "sleep 86400 & echo started; wait"]

_MAX_FAILURES = 3
# These say nothing about the backend.
_REFUSALS = ErrorCode.QUOTA_EXCEEDED, ErrorCode.POLICY_DENIED, ErrorCode.APPROVAL_REQUIRED, ErrorCode.PERMISSION_DENIED


class FailedError(Exception):
    """The property under test does not hold."""


class NotTestedError(Exception):
    """The property could not be tested."""


def polling(seconds: float) -> Iterator[None]:
    """Pace a polling loop: yield at once, and then less and less often until the time is up."""
    deadline, pause = time.monotonic() + seconds, 0.005
    yield
    while time.monotonic() < deadline:
        time.sleep(pause := min(pause * 1.5, 0.25))
        yield


@dataclass
class Timeline:
    """A sandbox's events, on the server's clock."""

    events: list[Event]

    def reached(self, state: State) -> datetime | None:
        times = [event.time for event in self.events if event.type == "state" and event.state == state]
        return times[-1] if times else None

    @property
    def cleaned(self) -> datetime | None:
        return next((event.time for event in self.events if event.cleanup == Cleanup.CONFIRMED), None)

    @property
    def queued(self) -> float | None:
        """Return the seconds spent in the queue, or None if it never waited or never got a slot."""
        placed = self.reached(State.PROVISIONING)
        waited = any(event.type == "queued" for event in self.events)
        return (placed - self.events[0].time).total_seconds() if placed and waited else None


class Bench:
    def __init__(self, client: Client, backend: BackendInfo, settings: Settings, run_id: str, burst: int) -> None:
        self.client, self.backend, self.settings, self.burst = client, backend, settings, burst
        self.capabilities = backend.capabilities
        self.labels = {LABEL: run_id, f"{LABEL}.backend": backend.name}
        self.round: int | None = None
        self.samples: dict[str, list[float]] = defaultdict(list)
        self.findings: dict[str, list[Finding]] = defaultdict(list)
        self.first_start: float | None = None
        self.assurances: Assurances | None = None
        self.refused_starts = 0
        self.abandoned: str | None = None
        self._allowance = most_sandboxes(backend, settings.rounds, burst)
        self._last_start = 0.0
        self._purpose = ""
        self._made: list[Sandbox] = []
        self._failures: list[str] = []  # of starts, since the last that succeeded
        self._unclean: list[Sandbox] = []

    @property
    def brief_ttl(self) -> float:
        """Return a ttl that is short, but long enough to start a command on this backend."""
        return min(1 + 3 * self._last_start, self.settings.ttl)

    @property
    def unfillable(self) -> str | None:
        """Return why the backend's concurrency limit cannot be reached, if it cannot."""
        if (limit := self.capabilities.max_sandboxes) is None:
            return "it has no concurrency limit; max_sandboxes in its table sets one"
        if self.backend.per_server:
            return "each of the servers has this limit to itself, and a request may reach any of them"
        if limit >= self.burst:
            return f"its limit of {limit} is not below the burst of {self.burst}; raise --burst"
        return None

    def options(self, **changes: Unpack[RequestOptions]) -> RequestOptions:
        labels = self.labels | {f"{LABEL}.purpose": self._purpose}
        labels |= {} if self.round is None else {f"{LABEL}.round": str(self.round)}
        return {**request_for(self.backend, self.settings), "labels": labels, **changes}

    def count_one(self) -> None:
        if self._allowance <= 0:
            raise NotTestedError("it would take more sandboxes than the run had planned")
        self._allowance -= 1

    def adopt(self, box: Sandbox) -> Sandbox:
        self._made.append(box)
        return box

    def request(self, **changes: Unpack[RequestOptions]) -> Sandbox:
        self.count_one()
        try:
            return self.adopt(self.client.create(wait=False, confirm=self.backend.billable, **self.options(**changes)))
        except SandyardError as error:
            if error.code not in _REFUSALS:
                self.refused_starts += error.sandbox_id is None  # the others are on record
                self._failures.append(error.message)
            raise

    def ready(self, box: Sandbox) -> Sandbox:
        try:
            box.wait_ready()
        except SandyardError as error:
            if box.latest.ready_at is None:
                self._failures.append(error.message)
            raise
        self._failures.clear()
        return box

    def start(self, **changes: Unpack[RequestOptions]) -> Sandbox:
        began = time.perf_counter()
        box = self.ready(self.request(**changes))
        self._last_start = time.perf_counter() - began - (Timeline(box.events()).queued or 0)
        if self.round == 0 and self.first_start is None:
            self.first_start, self.assurances = self._last_start, box.report(canaries=False)
        self.measure("ready", self._last_start)
        return box

    def measure(self, metric: str, seconds: float) -> None:
        """Record a sample, except during the warm-up or a check."""
        if self.round:
            self.samples[metric].append(seconds)

    def run(self, box: Sandbox, script: str, *arguments: str) -> ProcessResult:
        return box.exec(["sh", "-c", script, "sh", *arguments], timeout=self.settings.timeout, max_output="64K")

    def keep_busy(self, box: Sandbox) -> Process:
        """Start a long task, and return once it and its child are running."""
        process = box.spawn(LONG_TASK)
        if not any(chunk.stream == "stdout" for chunk in process.stream()):
            raise FailedError(f"its task did not start: {process.latest.message or process.latest.ending}")
        return process

    def settled(self, box: Sandbox, more: float = 0) -> SandboxInfo:
        """Wait until the server first reports the sandbox's cleanup as confirmed or unknown."""
        for _ in polling(self.settings.timeout + more):
            if box.info().cleanup in (Cleanup.CONFIRMED, Cleanup.UNKNOWN):
                break
        return box.latest

    def gone(self, box: Sandbox, state: State, more: float = 0) -> Timeline:
        """Check that the sandbox ends in `state`, and that its cleanup is confirmed."""
        info, timeline = self.settled(box, more), Timeline(box.events())
        if info.state != state:
            why = f": {info.failure.message}" if info.failure else ""
            raise FailedError(f"{box.id} is {info.state}, not {state}{why}")
        if info.cleanup != Cleanup.CONFIRMED:
            raise FailedError(f"the cleanup of {box.id} is {info.cleanup}: {timeline.events[-1].message}")
        return timeline

    def end(self, box: Sandbox, outcome: Outcome) -> float:
        """Delete the sandbox, and return the seconds from its recorded end to its confirmed cleanup."""
        box.delete(wait=False, outcome=outcome)
        timeline = self.gone(box, State(outcome))
        ended, cleaned = timeline.reached(State(outcome)), timeline.cleaned
        assert ended and cleaned
        return (cleaned - ended).total_seconds()

    def judge(self, name: str, trial: Callable[[], str], on_error: Status = "not_tested") -> None:
        """Record the result of a trial, which returns what it saw or raises."""
        status: Status
        try:
            status, detail = "passed", trial()
        except FailedError as error:
            status, detail = "failed", str(error)
        except NotTestedError as error:
            status, detail = "not_tested", str(error)
        except SandyardError as error:
            status, detail = "not_tested" if error.code in _REFUSALS else on_error, error.message
        if self.round != 0:
            self.findings[name].append(Finding(status=status, detail=detail, sandbox_ids=[b.id for b in self._made]))

    def attempt(self, name: str, trial: Callable[["Bench"], str], on_error: Status = "not_tested") -> None:
        """Run a trial, and delete what it left so that the next has the backend to itself."""
        if self.abandoned:
            return
        self._purpose, self._made = name, []
        self.judge(name, lambda: trial(self), on_error)
        left = [box for box in reversed(self._made) if box.latest.cleanup != Cleanup.CONFIRMED]
        for box in left:
            with suppress(SandyardError):
                box.delete(wait=False)
        for box in left:
            with suppress(SandyardError):
                self.settled(box)
        for box in self._unclean:
            with suppress(SandyardError):
                box.info()
        self._unclean = [box for box in (*left, *self._unclean) if box.latest.cleanup != Cleanup.CONFIRMED]
        if len(self._failures) >= _MAX_FAILURES:
            self.abandoned = f"{len(self._failures)} starts in a row failed; the last: {self._failures[-1]}"
        elif len(self._unclean) >= _MAX_FAILURES:
            self.abandoned = f"{len(self._unclean)} of its sandboxes were not cleaned up, so no more were made"
