"""Checks that capacity is released: with the backend full, a request must wait, and then get the freed slot."""

import json
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from sandyard.client._sync.sandbox import Sandbox
from sandyard.compare.bench import LONG_TASK, Bench, FailedError, NotTestedError, Timeline
from sandyard.model.errors import SandyardError
from sandyard.model.sandbox import FailureCategory, Outcome, State
from sandyard.model.units import format_duration

Server = Mapping[str, str | None]  # `Client`'s arguments; a child gets them by stdin, to keep the key off argv


def _fill(bench: Bench) -> list[Sandbox]:
    """Take every free slot."""
    if reason := bench.unfillable:
        raise NotTestedError(reason)
    held: list[Sandbox] = []
    while len(held) < (bench.capabilities.max_sandboxes or 0) and bench.client.dry_run(**bench.options()).backend:
        held.append(bench.request())
    if not held:
        raise NotTestedError("it had no place free to begin with")
    return [bench.ready(box) for box in held]


def _waiter(bench: Bench, more: float = 0) -> Sandbox:
    """Queue a request. As a control, it must get no slot while none is freed."""
    waiter = bench.request(queue_timeout=bench.settings.timeout + more)
    if waiter.latest.state != State.REQUESTED:
        raise NotTestedError("no positive control: a request did not have to wait, though the backend was filled")
    return waiter


def _handed_over(bench: Bench, leaver: Sandbox, waiter: Sandbox, others: list[Sandbox]) -> str:
    try:
        waiter.wait_ready()
    except SandyardError:
        if (failure := waiter.latest.failure) and failure.category == FailureCategory.CAPACITY_UNAVAILABLE:
            raise FailedError(f"the place of {leaver.id} did not come back: {failure.message}") from None
        raise
    placed, cleaned = Timeline(waiter.events()).reached(State.PROVISIONING), Timeline(leaver.events()).cleaned
    if not (placed and cleaned and placed >= cleaned and all(box.info().usable for box in others)):
        raise NotTestedError("another sandbox ended meanwhile, so the place may have been that one's")
    if not bench.run(waiter, "true").ok:
        raise FailedError("the sandbox that got the place cannot run a command")
    return "a request waited while it was full, and then ran in the place that was given up"


def _after(bench: Bench, script: str, outcome: Outcome) -> str:
    leaver, *others = _fill(bench)
    bench.run(leaver, script)
    waiter = _waiter(bench)
    bench.end(leaver, outcome)
    return _handed_over(bench, leaver, waiter, others)


after_success = partial(_after, script="exit 0", outcome="succeeded")
after_failure = partial(_after, script="exit 1", outcome="failed")


def _ends_at_ttl(bench: Bench, box: Sandbox, ttl: float) -> str:
    bench.gone(box, State.EXPIRED, more=ttl)
    return f"it outlived a SIGKILL of its client, was ended by its ttl of {format_duration(ttl)}, and was cleaned up"


@contextmanager
def _doomed_client(bench: Bench, server: Server) -> Iterator[tuple[Sandbox, float]]:
    """Start a client process with a running task, yield its sandbox and ttl, and kill it on leaving the block."""
    bench.count_one()
    ttl = min(bench.brief_ttl + 1, bench.settings.ttl)
    job = {"server": server, "confirm": bench.backend.billable, "request": bench.options(ttl=ttl)}
    command, pipe = [sys.executable, "-P", "-m", "sandyard.compare.doomed"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as child:
        assert child.stdin and child.stdout and child.stderr
        try:
            with suppress(BrokenPipeError), child.stdin:
                json.dump(job | {"command": LONG_TASK}, child.stdin)
            readable = select.select([child.stdout], [], [], 30 + 3 * bench.settings.timeout)[0]
            if not (sandbox_id := readable and child.stdout.readline().strip()):
                child.kill()
                raise NotTestedError(f"the client did not get its task going: {child.stderr.read().strip()[-300:]}")
            yield (box := bench.adopt(bench.client.connect(sandbox_id))), ttl
        except KeyboardInterrupt:  # its create may be on its way, and only it can settle that
            child.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                child.wait(10)
            raise
        finally:
            child.kill()
    if child.returncode != -signal.SIGKILL or not box.info().usable:
        raise NotTestedError("its sandbox ended before the client was killed")


def killed_client(bench: Bench, server: Server) -> str:
    with _doomed_client(bench, server) as (box, ttl):
        pass
    return _ends_at_ttl(bench, box, ttl)


def after_kill(bench: Bench, server: Server) -> str:
    spare, *others = _fill(bench)
    bench.end(spare, "deleted")
    with _doomed_client(bench, server) as (box, ttl):
        waiter = _waiter(bench, ttl)
    bench.judge("killed_client", lambda: _ends_at_ttl(bench, box, ttl))
    bench.gone(box, State.EXPIRED)
    return _handed_over(bench, box, waiter, others)
