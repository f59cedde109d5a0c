"""The server's own lifecycle and store, in this process, under random requests, faults, crashes and jumps in time."""

import asyncio
import itertools
import logging
import os
import shutil
import tempfile
import time
from collections import Counter
from contextlib import suppress
from logging.handlers import BufferingHandler
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from memory_driver import MemoryDriver, World

from sandyard import SandyardError
from sandyard.home import Home
from sandyard.model.process import Command
from sandyard.model.request import Extension, Pause, Resumption, SandboxRequest
from sandyard.model.sandbox import Selection
from sandyard.server.api.call import Call
from sandyard.server.api.v1 import sandboxes as v1
from sandyard.server.api.v1.processes import start_process
from sandyard.server.daemon.server import Server
from sandyard.server.services import Services
from sandyard.server.store import events, queue, sandboxes

PLACES = 2
ENDS = {"failed", "cancelled", "deleted"}
LEGAL = {
    "requested": {"provisioning", *ENDS},
    "provisioning": {"requested", "ready", *ENDS},
    "ready": {"paused", "stopped", "expired", *ENDS},
    "paused": {"ready", "stopped", "expired", *ENDS},
    "stopped": {"ready", "expired", *ENDS},
}

which = st.integers(0, 3)
faults = st.lists(st.sampled_from([None, "down", "silent", "lose", "crash before", "crash after"]), max_size=4)
some_faults = st.just([]) | faults | st.sampled_from([["lose"] * 9, ["down"] * 9])


class Lifecycle(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.now, self.patch, real_sleep = 2e9, pytest.MonkeyPatch(), asyncio.sleep
        self.patch.setattr(time, "time", lambda: self.now)
        self.patch.setattr(asyncio, "sleep", lambda delay: real_sleep(0 if delay < 30 else delay))
        self.folder = Path(tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None))
        (self.folder / "config.toml").write_text(
            f'server.min_free_disk = 0\n[backends.only]\ndriver = "memory"\nmax_sandboxes = {PLACES}'
        )
        self.complaints = BufferingHandler(1000)
        self.complaints.setLevel(logging.ERROR)
        logging.getLogger().addHandler(self.complaints)
        self.world = MemoryDriver.world = World()
        self.runner, self.server = asyncio.Runner(), None
        self.requests, self.answered, self.usage, self.lost = [], set(), Counter(), set()
        self.restart()

    async def _restart(self):
        if self.server:
            await self.server.close(end_sandboxes=False)
        self.world.crashed.clear()
        self.server = Server(Services(Home.locate(self.folder), private=True))
        self.services = self.server.services
        self.services.config.current()

    async def _quiet(self):
        """Until no pass of any runner is under way or due."""
        for _ in range(2):
            for _ in range(10):
                await asyncio.sleep(0)
            while any(runner._next_pass or runner.lock.locked() for runner in self.services.runners):
                await self.services.database.run(lambda _: None)

    async def _run(self, *calls):
        """Their results or errors, or None for each that a crash cut short."""
        tasks = [asyncio.create_task(call()) for call in calls]

        async def finish():
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._quiet()

        racers = [asyncio.create_task(work) for work in (finish(), self.world.crashed.wait())]
        assert (await asyncio.wait(racers, timeout=60, return_when="FIRST_COMPLETED"))[0]
        for task in (*racers, *tasks):
            task.cancel()
        await asyncio.wait([*racers, *tasks])
        if self.world.crashed.is_set():
            await self._restart()
        for error in (task.exception() for task in tasks if not task.cancelled()):
            if error and not isinstance(error, SandyardError):
                raise error
        return [None if task.cancelled() else task.exception() or task.result() for task in tasks]

    def read(self, query, *arguments, **options):
        return self.runner.run(self.services.database.run(query, *arguments, **options))

    def boxes(self):
        return self.read(sandboxes.search, "default", Selection(include_ended=True), before=None, limit=1000).items

    def pick(self, number):
        boxes = sorted(self.boxes(), key=lambda box: box.state.final)
        return boxes[number % len(boxes)].id

    def call(self, request_id):
        scope = {"type": "http", "headers": [], "caller": self.services.local_caller}
        return Call(scope, None, self.services).with_request_id(request_id)

    def request(self, operation):
        name = f"request{len(self.requests)}"
        self.requests.append(lambda: operation(self.call(name)))
        return len(self.requests) - 1

    def send(self, faults, *numbers):
        self.world.faults[:] = faults
        outcomes = self.runner.run(self._run(*(self.requests[number] for number in numbers)))
        self.world.faults.clear()
        for number, outcome in zip(numbers, outcomes, strict=True):
            if outcome is not None and not isinstance(outcome, SandyardError):
                self.answered.add(number)
        return outcomes

    def settle(self):
        self.runner.run(self._run(lambda: self.services.reconciler.reconcile()))  # noqa: PLW0108

    def action(self, kind, box):
        async def operation(call):
            if kind == "exec":
                process = await start_process(call, box, Command(command=call.request_id))
                assert not process.start_confirmed or self.world.runs[call.request_id] == 1
                return process
            if kind == "extend":
                return await v1.extend_sandbox(call, box, Extension(ttl=150))
            if kind in ("deleted", "cancelled"):
                return await v1.delete_sandbox(call, box, kind)
            verb, _, ttl = kind.partition(" ")
            if verb == "resume":
                return await v1.resume_sandbox(call, box, Resumption(ttl=float(ttl) if ttl else None))
            return await (v1.pause_sandbox(call, box, Pause()) if verb == "pause" else v1.stop_sandbox(call, box))

        return self.request(operation)

    @initialize()
    def first(self):
        self.create("delete", None, [])

    @rule(on_expiry=st.sampled_from(["delete", "stop"]), idle=st.sampled_from([None, None, 50]), faults=some_faults)
    def create(self, on_expiry, idle, faults):
        asked = SandboxRequest(ttl=100, retain=500, on_expiry=on_expiry, idle_timeout=idle)
        self.send(
            faults,
            self.request(lambda call: v1.create_sandbox(call, asked)),
        )

    @rule(
        kinds=st.lists(
            st.sampled_from(["exec", "stop", "pause", "resume", "resume 200", "extend"] * 3 + ["deleted", "cancelled"]),
            min_size=1,
            max_size=3,
        ),
        number=which,
        faults=some_faults,
    )
    def act_at_once(self, kinds, number, faults):
        box = self.pick(number)
        outcomes = self.send(faults, *(self.action(kind, box) for kind in kinds))
        if len(kinds) == 1 and hasattr(outcomes[0], "state"):
            wanted = {"stop": {"stopped"}, "pause": {"paused"}, "resume": {"ready", "running"}}.get(kinds[0].split()[0])
            assert not wanted or outcomes[0].state in wanted

    @precondition(lambda self: self.requests)
    @rule(number=st.integers(0, 100), faults=some_faults)
    def repeat(self, number, faults):
        if (number := -1 - number % len(self.requests)) + len(self.requests) not in self.answered:
            self.send(faults, number + len(self.requests))
            return
        self.settle()
        before = self.world.changes if all(box.cleanup != "unknown" for box in self.boxes()) else None
        self.send([], number + len(self.requests))
        assert before in (None, self.world.changes)

    @rule()
    def restart(self):
        self.runner.run(self._restart())

    @rule(number=which)
    def backend_loses_one(self, number):
        self.lost.add(box := self.pick(number))
        if machine := self.world.machines.pop(box, None):
            machine.hang_up()
        self.settle()

    @rule(seconds=st.sampled_from([10, 60, 110, 600]), unattended=st.booleans())
    def time_passes(self, seconds, unattended):
        self.settle()
        for box in self.boxes():
            if box.state.up:
                self.usage[box.id] += min(seconds, box.expires_at.timestamp() - self.now)
        if unattended:
            self.restart()
        self.now += seconds
        for machine in self.world.machines.values():
            if not machine.alive:
                machine.hang_up()
        self.settle()
        for box in self.boxes():
            machine = self.world.machines.get(box.id)
            assert box.pending is None
            if box.state.up:
                assert (machine.alive, machine.paused) == (True, box.state == "paused")
                assert machine.deadline == box.expires_at.timestamp()
            assert not box.retained_until or box.retained_until.timestamp() > self.now

    @invariant()
    def all_adds_up(self):
        boxes, history = (
            self.boxes(),
            self.read(events.search, "default", None, None, commands=False, after=0, limit=9999),
        )
        for box in boxes:
            states = [event.state for event in history.items if event.sandbox_id == box.id and event.type == "state"]
            assert all(later in LEGAL[earlier] for earlier, later in itertools.pairwise(states)), states
            assert box.cleanup != "confirmed" or box.id not in self.world.machines
            assert box.state != "failed" or box.id in self.lost or not box.ready_at
            assert box.state != "stopped" or box.id in self.world.machines or box.id in self.lost
            assert box.usage_seconds <= self.usage[box.id]
            assert box.usage_seconds == self.usage[box.id] or box.idle_timeout
        assert len({box.request_id for box in boxes}) == len(boxes)
        assert max(self.world.runs.values(), default=0) <= 1
        needing = sum(box.state.up or box.pending == "resume" for box in boxes)
        unclear = sum(box.state.starting or box.cleanup in ("pending", "unknown") for box in boxes)
        assert needing <= self.read(queue.count_held, "only", True) <= min(needing + unclear, PLACES)
        assert [record.exc_info or record.getMessage() for record in self.complaints.buffer] == []

    def teardown(self):
        try:
            self.settle()
            self.send([], self.request(lambda call: v1.delete_sandboxes(call, v1.Filter(), everything=True)))
            self.now += 1000
            self.settle()
            assert (self.world.machines, self.read(queue.count_held, "only", True)) == ({}, 0)
        finally:
            with suppress(RuntimeError), self.runner:
                self.runner.run(self.server.close(end_sandboxes=False))
            logging.getLogger().removeHandler(self.complaints)
            self.patch.undo()
            shutil.rmtree(self.folder)


TestLifecycle = Lifecycle.TestCase
TestLifecycle.settings = settings(
    max_examples=int(os.environ.get("TEST_EXAMPLES", "40")),
    stateful_step_count=30,
    phases=[Phase.generate],
    report_multiple_bugs=False,
)
