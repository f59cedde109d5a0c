"""Concurrent clients against real sandboxes, through a bad network, while the server is killed again and again.

    TEST_FAULTS=1000 TEST_SEED=2 pytest -s --engines tests/lifecycle/test_campaign.py

The seed fixes what each client wants to do and how the faults are spaced, but not how they interleave.
"""

import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from sandyard import Client, SandyardError
from sandyard.testing.target import eventually
from support.harness import cgroups_of, is_settled
from support.relay import relay_to

FAULTS, SEED = int(os.environ.get("TEST_FAULTS", "80")), int(os.environ.get("TEST_SEED", "1"))
OWNERS = 3


class Campaign:
    def __init__(self, own, relay):
        self.own, self.url = own, relay.url
        self.counts, self.over = Counter(), threading.Event()
        self.random, self.numbers = random.Random(SEED), itertools.count()
        self.results, self.created = [], {}
        relay.meddle = self.meddle

    def meddle(self):
        if self.over.is_set() or (draw := self.random.random()) > 0.1:
            return False
        if draw < 0.04:
            self.counts["delayed replies"] += 1
            time.sleep(draw * 10)
            return False
        self.counts["dropped replies"] += 1
        return True

    def kill_servers(self):
        pauses = random.Random(SEED)
        while not self.over.wait(pauses.uniform(0.2, 1.5)):
            self.own.kill_server()
            self.counts["kills"] += 1
            self.own.server()
            if (
                sum(self.counts[name] for name in ("kills", "dropped replies", "delayed replies")) >= FAULTS
                and self.counts["kills"] >= FAULTS / 10
            ):
                self.over.set()

    def persist(self, call, *arguments, **options):
        """As an agent should: the same request again, until there is an answer."""
        for _ in range(200):
            try:
                return call(*arguments, **options)
            except SandyardError as error:
                if is_settled(error):
                    raise
                time.sleep(0.05)
        raise AssertionError(f"{call} never got an answer")

    def change(self, call, *arguments, **options):
        return self.persist(call, *arguments, request_id=f"request{next(self.numbers)}", **options)

    def append(self, box, allowed):
        """`allowed` gets how often its line may be in the file."""
        number = next(self.numbers)
        script = f"echo {number} >> lines; sleep 0.0{number % 7}; echo said {number}; exit {number % 3}"
        try:
            result = self.persist(box.exec, script, request_id=f"line{number}")
        except SandyardError as error:
            assert error.subtype in ("sandbox_stopped", "sandbox_paused", "process_lost"), error
            allowed[number] = {0} if error.effect == "none" else {0, 1}
            self.counts["commands refused" if error.effect == "none" else "commands cut short"] += 1
            time.sleep(0.05)
            return
        assert (result.exit_code, result.stdout) == (number % 3, f"said {number}\n"), "a false result"
        allowed[number] = {1}
        self.results.append(result)

    def one_life(self, client, choices):
        label = str(next(self.numbers))
        box = self.created[label] = self.change(client.create, labels={"life": label})
        allowed, done = {}, threading.Event()

        def keep_appending():
            while not done.is_set():
                self.append(box, allowed)

        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(keep_appending)
            try:
                for action in choices.choices(["append", "append", "stop", "pause"], k=choices.randint(2, 8)):
                    if action == "append":
                        self.append(box, allowed)
                        continue
                    assert self.change(getattr(box, action)).state == {"stop": "stopped", "pause": "paused"}[action]
                    assert self.change(box.resume).usable
                    self.counts[f"{action}s"] += 1
            finally:
                done.set()
            other.result()
        lines = Counter(map(int, self.change(box.exec, "touch lines; cat lines").stdout.split()))
        assert {number: lines[number] for number in {*lines, *allowed} if lines[number] not in allowed[number]} == {}
        assert self.change(box.delete).cleanup == "confirmed"

    def own_sandboxes(self, number):
        choices = random.Random(f"{SEED} {number}")
        try:
            with Client(self.url) as client:
                while not self.over.is_set():
                    self.one_life(client, choices)
        finally:
            self.over.set()


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * process.cwd().startswith(str(folder))
    return found


@pytest.mark.heavy
@pytest.mark.timeout(300 + 2 * FAULTS)
@pytest.mark.parametrize("backend", ["local", pytest.param("docker", marks=pytest.mark.engines)])
def test_nothing_runs_twice_is_lost_is_false_or_leaks(own, request, backend):
    engine = request.getfixturevalue("docker") if backend == "docker" else None
    own.configure(engine.table() if engine else "")
    own.server()
    with relay_to(own.home / "server.sock") as relay, ThreadPoolExecutor(OWNERS + 1) as pool:
        campaign = Campaign(own, relay)
        owners = [pool.submit(campaign.own_sandboxes, number) for number in range(OWNERS)]
        for work in [*owners, pool.submit(campaign.kill_servers)]:
            work.result()

    boxes = own.client.list(include_ended=True)
    assert sorted((box.labels["life"], box.id) for box in boxes) == sorted(
        (k, box.id) for k, box in campaign.created.items()
    )
    assert {(box.state, box.cleanup) for box in boxes} == {("deleted", "confirmed")}
    for result in campaign.results:
        again = own.client.connect(result.sandbox_id).process(result.id).wait()
        assert (again.exit_code, again.stdout) == (result.exit_code, result.stdout), "a result was lost"
    eventually(lambda: not list(own.home.glob("local/sandboxes/trial-*")), timeout=10)  # the last server's first sweep
    assert (list(own.home.glob("local/sandboxes/*")), processes_in(own.home)) == ([], [])
    assert ([path for box in boxes for path in cgroups_of(box.id)], engine.containers() if engine else []) == ([], [])
    print(f"\n{backend}: {len(boxes)} sandboxes, {len(campaign.results)} results, {dict(campaign.counts)}")
    assert len(campaign.results) > FAULTS / 10
