"""The workloads of a comparison. Each returns what it saw, or raises."""

import math
import time
from collections.abc import Callable
from functools import partial

from sandyard.client._sync.process import Process
from sandyard.client._sync.sandbox import Sandbox
from sandyard.compare import payloads
from sandyard.compare.bench import Bench, FailedError, NotTestedError, Timeline, polling
from sandyard.compare.planning import CANCEL_TRIES, TTL_FACTORS
from sandyard.model.errors import SandyardError
from sandyard.model.process import ProcessResult, ProcessStatus
from sandyard.model.sandbox import State
from sandyard.model.units import format_duration

_BAD_INIT = "mkdir half && echo set up > half/done; sleep 86400 >/dev/null 2>&1 & echo no such package >&2; exit 3"


def expect(result: ProcessResult, stdout: str, exit_code: int = 0) -> None:
    if (result.exit_code, result.stdout) != (exit_code, stdout):
        said = (result.message or result.stderr or result.stdout).strip()[-300:]
        raise FailedError(f"the command gave a wrong result ({result.ending}): {said or 'it printed nothing'}")


def _work(bench: Bench, metric: str, payload: payloads.Payload) -> None:
    box = bench.start()
    began = time.perf_counter()
    box.files.write("compare/payload.tar", payload.archive)
    result = bench.run(box, "cd compare && tar -xf payload.tar && sh -e run.sh")
    seconds = time.perf_counter() - began
    expect(result, payload.expected)
    bench.measure(metric, seconds)
    bench.end(box, "succeeded")


def tests(bench: Bench) -> str:
    _work(bench, "tests", payloads.test_run())
    return f"{payloads.TESTS} tests passed"


def build(bench: Bench) -> str:
    _work(bench, "build", payloads.build())
    return f"{payloads.PACKAGES} packages were built, to the expected hash"


def cancel_running(bench: Bench) -> str:
    process = bench.keep_busy(box := bench.start())
    seconds = bench.end(box, "cancelled")
    if process.info().status != ProcessStatus.CANCELLED:
        raise FailedError(f"its task is {process.latest.ending}, not cancelled")
    bench.measure("cancel_running", seconds)
    return "the task and its sandbox were cancelled, and cleaned up"


def cancel_provisioning(bench: Bench) -> str:
    for _ in range(CANCEL_TRIES):
        seconds = bench.end(box := bench.request(), "cancelled")
        timeline = Timeline(box.events())
        if timeline.reached(State.PROVISIONING) and not timeline.reached(State.READY):
            bench.measure("cancel_provisioning", seconds)
            return "it was cancelled before it was ready, and cleaned up"
    raise NotTestedError(f"in {CANCEL_TRIES} tries, it was either ready or still queued when the cancel arrived")


def failed_init(bench: Bench) -> str:
    expect(bench.run(box := bench.start(), _BAD_INIT), "", exit_code=3)
    bench.measure("failed_init", bench.end(box, "failed"))
    return "the set-up's exit code came through, and the half-made sandbox was cleaned up"


def _limit_held(bench: Bench, timelines: list[Timeline]) -> str:
    """Check the concurrency limit. Sandboxes that waited are the control: without them it was never reached."""
    if reason := bench.unfillable:
        raise NotTestedError(reason)
    spans = [(placed, each.cleaned) for each in timelines if (placed := each.reached(State.PROVISIONING))]
    peak = max((sum(a <= moment and (not b or moment < b) for a, b in spans) for moment, _ in spans), default=0)
    if peak > (limit := bench.capabilities.max_sandboxes or 0):
        raise FailedError(f"it held {peak} sandboxes at once, and its limit is {limit}")
    if not (waited := sum(each.queued is not None for each in timelines)):
        raise NotTestedError("no sandbox of the burst waited for a place and then got one")
    return f"at most {peak} at once, with a limit of {limit}; {waited} of {len(timelines)} waited their turn"


def _serve(bench: Bench, boxes: list[Sandbox], timeout: float) -> list[str]:
    """Run a command in each sandbox as it becomes ready, and delete it. Return what went wrong."""
    waiting, problems = list(boxes), list[str]()
    while waiting:
        for _ in polling(timeout):
            starting = {info.id for info in bench.client.list(labels=bench.labels) if info.state.starting}
            if due := [box for box in waiting if box.id not in starting]:
                break
        else:
            return [*problems, f"{waiting[0].id} neither started nor failed"]
        for box in due:
            waiting.remove(box)
            try:
                expect(bench.run(bench.ready(box), 'echo "$1"', box.id), f"{box.id}\n")
            except (SandyardError, FailedError) as error:
                problems.append(str(error))
            box.delete(wait=False, outcome="succeeded")
    return problems


def burst(bench: Bench) -> str:
    """Request all sandboxes before ending any, so that a limit is reached however quick the backend is."""
    timeout = bench.settings.timeout * math.ceil(bench.burst / (bench.capabilities.max_sandboxes or bench.burst))
    boxes = [bench.request(queue_timeout=timeout) for _ in range(bench.burst)]
    problems = _serve(bench, boxes, timeout + bench.settings.timeout)
    for box in boxes:
        bench.settled(box)
    bench.judge("limit", partial(_limit_held, bench, [Timeline(box.events()) for box in boxes]))
    if problems:
        raise FailedError(f"{len(problems)} of {len(boxes)} failed; the first: {problems[0]}")
    timelines = [bench.gone(box, State.SUCCEEDED) for box in boxes]
    last = max(each.cleaned for each in timelines if each.cleaned)
    bench.measure("burst", (last - timelines[0].events[0].time).total_seconds())
    for each in timelines:
        if each.queued is not None:
            bench.measure("queue", each.queued)
    return f"all {len(boxes)} ran their command, and were cleaned up"


def _short_lived(bench: Bench) -> tuple[Sandbox, Process, float]:
    for factor in TTL_FACTORS:
        box = bench.request(ttl=(ttl := min(factor * bench.brief_ttl, bench.settings.ttl)))
        try:
            return box, bench.keep_busy(bench.ready(box)), ttl
        except (SandyardError, FailedError):
            if box.info().state != State.EXPIRED:
                raise
    raise NotTestedError(f"its ttl of {format_duration(ttl)} ran out before its task began")


def expiry(bench: Bench) -> str:
    box, process, ttl = _short_lived(bench)
    deadline = box.latest.expires_at
    cleaned = bench.gone(box, State.EXPIRED, more=ttl).cleaned
    assert cleaned and deadline
    if process.info().status in (ProcessStatus.RUNNING, ProcessStatus.EXITED):
        raise FailedError(f"its task is {process.latest.ending}, though the expiry should have ended it")
    if (late := (cleaned - deadline).total_seconds()) < -0.5:  # the backend's clock is not the server's
        raise FailedError(f"it was ended {format_duration(-late)} before its deadline")
    bench.measure("expiry", max(late, 0))
    return "its ttl ended it while its task ran, and it was cleaned up"


WARM_UP = tests, build
ALL: tuple[Callable[[Bench], str], ...] = tests, build, cancel_running, cancel_provisioning, failed_init, burst, expiry
