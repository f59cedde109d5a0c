"""Whether a place comes back. With the backend full, a request must wait, and then get the place that is given up."""

import json
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from sandyard.client._sync.sandbox import Sandbox
from sandyard.compare.bench import LONG_TASK, Bench, FailedError, NotTestedError, Timeline
from sandyard.model.errors import SandyardError
from sandyard.model.sandbox import FailureCategory, Outcome, State
from sandyard.model.units import format_duration


def _fill(bench: Bench) -> list[Sandbox]:
    """Takes every place that is free."""
    if reason := bench.unfillable:
        raise NotTestedError(reason)
    held: list[Sandbox] = []
    while len(held) < (bench.can.max_sandboxes or 0) and bench.client.dry_run(**bench.options()).backend:
        held.append(bench.request())
    if not held:
        raise NotTestedError("it had no place free to begin with")
    return [bench.ready(box) for box in held]


def _waiter(bench: Bench, more: float = 0) -> Sandbox:
    """The control: while nothing is given up, it gets no place."""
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


def after_success(bench: Bench) -> str:
    return _after(bench, "exit 0", "succeeded")


def after_failure(bench: Bench) -> str:
    return _after(bench, "exit 1", "failed")


class KilledClient:
    """`server` holds the arguments of `Client`. They go by stdin, since a key must not be on a command line."""

    def __init__(self, server: Mapping[str, str | None]) -> None:
        self._server = server

    @contextmanager
    def _client(self, bench: Bench, ttl: float) -> Iterator[Sandbox]:
        """A process with a task running in its sandbox. Leaving the block kills it."""
        bench.count_one()
        orders = {"server": self._server, "confirm": bench.backend.billable, "request": bench.options(ttl=ttl)}
        command, pipe = [sys.executable, "-P", "-m", "sandyard.compare.doomed"], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, start_new_session=True
        ) as child:
            assert child.stdin and child.stdout and child.stderr
            try:
                with suppress(BrokenPipeError), child.stdin:
                    json.dump(orders | {"command": LONG_TASK}, child.stdin)
                spoke = select.select([child.stdout], [], [], 30 + 3 * bench.settings.timeout)[0]
                if not (sandbox_id := spoke and child.stdout.readline().strip()):
                    child.kill()
                    raise NotTestedError(f"the client did not get its task going: {child.stderr.read().strip()[-300:]}")
                yield (box := bench.adopt(bench.client.connect(sandbox_id)))
            except KeyboardInterrupt:  # its create may be on its way, and only it can settle that
                child.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    child.wait(10)
                raise
            finally:
                child.kill()
        if child.returncode != -signal.SIGKILL or not box.info().usable:
            raise NotTestedError("its sandbox ended before the client was killed")

    @staticmethod
    def _ttl(bench: Bench) -> float:
        return min(bench.brief_ttl + 1, bench.settings.ttl)

    def _ends(self, bench: Bench, box: Sandbox, ttl: float) -> str:
        bench.gone(box, State.EXPIRED, more=ttl)
        return (
            f"it outlived a SIGKILL of its client, was ended by its ttl of {format_duration(ttl)}, and was cleaned up"
        )

    def sandbox_ends(self, bench: Bench) -> str:
        with self._client(bench, ttl := self._ttl(bench)) as box:
            pass
        return self._ends(bench, box, ttl)

    def capacity_returns(self, bench: Bench) -> str:
        spare, *others = _fill(bench)
        bench.end(spare, "deleted")
        with self._client(bench, ttl := self._ttl(bench)) as box:
            waiter = _waiter(bench, ttl)
        bench.judge("killed_client", lambda: self._ends(bench, box, ttl))
        bench.gone(box, State.EXPIRED)
        return _handed_over(bench, box, waiter, others)
