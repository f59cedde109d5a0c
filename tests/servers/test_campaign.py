"""Two servers, one PostgreSQL and a cluster of two nodes, each failing in turn while clients work.

    TEST_ROUNDS=20 pytest -s --engines tests/servers/test_campaign.py

A round has each fault once, in a random order, and each begins while the last one's effects are still being cleared up.
"""

import itertools
import os
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import SandyardError
from sandyard.testing.target import eventually
from support.cluster import running_cluster
from support.harness import is_settled
from support.postgres import running_postgres
from support.servers import LEASE, two_servers

ROUNDS, SEED = int(os.environ.get("TEST_ROUNDS", "1")), int(os.environ.get("TEST_SEED", "1"))
OWNERS = 3
REQUEST = {"cpus": 0.2, "memory": "128M", "ttl": "30m", "startup_timeout": 30}


class Campaign:
    def __init__(self, servers, postgres, cluster):
        self.servers, self.postgres, self.cluster = servers, postgres, cluster
        self.counts, self.over = Counter(), threading.Event()
        self.random, self.numbers = random.Random(SEED), itertools.count()
        self.lives, self.live, self.doomed, self.results, self.witnesses = [], set(), set(), [], []

    def persist(self, call):
        """As behind a load balancer: the same request, to either server, until there is an answer."""
        deadline = time.monotonic() + 240
        while True:
            try:
                return call(self.random.choice([each for each in self.servers if each.is_up]).client)
            except SandyardError as error:
                if (is_settled(error) and error.subtype != "database") or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def create(self):
        self.lives.append(life := f"life{next(self.numbers)}")
        try:
            box = self.persist(lambda client: client.create(labels={"life": life}, request_id=life, **REQUEST))
        except SandyardError as error:
            assert error.sandbox_id, error
            self.counts["failed starts"] += 1
            return None
        witness = self.persist(lambda client: client.connect(box.id).spawn("sleep 3600", request_id=f"{life}-witness"))
        self.witnesses.append((box.id, witness.id))
        return box.id

    def delete(self, sandbox_id, wait=True):
        return self.persist(lambda client: client.connect(sandbox_id).delete(wait=wait, request_id=f"end-{sandbox_id}"))

    def append(self, sandbox_id, lines):
        """Each command shows all that has run there, so the evidence does not go with the pod."""
        lines.append(str(number := next(self.numbers)))
        script = f"echo {number} >> lines; sleep 0.{number % 4}; cat lines; exit {number % 3}"
        try:
            result = self.persist(lambda client: client.connect(sandbox_id).exec(script, request_id=f"line{number}"))
        except SandyardError as error:
            assert sandbox_id in self.doomed, error
            self.counts["commands refused" if error.effect == "none" else "commands of unknown outcome"] += 1
            return False
        if result.status == "signalled" and sandbox_id in self.doomed:
            return False
        assert (result.exit_code, result.stdout.split()) == (number % 3, lines), "run twice, or a false result"
        self.results.append(result)
        return True

    def own_sandboxes(self):
        try:
            while not self.over.is_set():
                if sandbox_id := self.create():
                    self.live.add(sandbox_id)
                    lines = []
                    all(self.append(sandbox_id, lines) for _ in range(self.random.randint(3, 25)))
                    self.live.remove(sandbox_id)
                    self.delete(sandbox_id)
        finally:
            self.over.set()

    def kill_a_server(self):
        (server := self.random.choice(self.servers)).kill()
        time.sleep(LEASE + 1)
        server.start()

    def crash_the_database(self):
        self.postgres.crash()
        time.sleep(self.random.uniform(0, LEASE + 1))
        self.postgres.start()

    def delete_a_pod(self):
        self.doomed.add(victim := self.random.choice(eventually(lambda: sorted(self.live), 120)))
        self.cluster.delete_pod(victim, force=self.random.random() < 0.5)

    def cut_off_a_node(self):
        victim = eventually(self.create, 240)
        self.cluster.cut_off(node := self.cluster.node_of(victim))
        try:
            self.delete(victim, wait=False)
            time.sleep(self.random.uniform(0, 15))
            cleanup = self.persist(lambda client: client.connect(victim).latest.cleanup)
            assert (cleanup != "confirmed", bool(self.cluster.running_on(node))) == (True, True), "a guess"
        finally:
            self.cluster.heal(node)

    def inject(self):
        faults = [self.kill_a_server, self.crash_the_database, self.delete_a_pod, self.cut_off_a_node]
        try:
            for fault in (fault for _ in range(ROUNDS) for fault in self.random.sample(faults, len(faults))):
                done = len(self.results)
                eventually(lambda done=done: len(self.results) > done + 3 or self.over.is_set(), 240)
                if self.over.is_set():
                    return
                fault()
                self.counts[fault.__name__.replace("_", " ")] += 1
        finally:
            self.over.set()


@pytest.mark.engines
@pytest.mark.timeout(600 + 120 * ROUNDS)
def test_nothing_runs_twice_or_leaks_and_unknown_is_unknown(scratch):
    with (
        running_cluster(scratch, nodes=2) as cluster,
        running_postgres() as postgres,
        two_servers(scratch, postgres.new_database(), cluster.table()) as servers,
    ):
        campaign = Campaign(servers, postgres, cluster)
        with ThreadPoolExecutor(OWNERS + 1) as pool:
            for work in [pool.submit(job) for job in (*[campaign.own_sandboxes] * OWNERS, campaign.inject)]:
                work.result()

        client = servers[0].client
        eventually(lambda: {box.cleanup for box in client.list(include_ended=True)} == {"confirmed"}, 400)
        boxes = client.list(include_ended=True)
        assert sorted(box.labels["life"] for box in boxes) == sorted(campaign.lives)
        assert {box.id for box in boxes if box.ready_at and box.state != "deleted"} <= campaign.doomed
        eventually(lambda: (cluster.pods(), *map(cluster.running_on, cluster.nodes)) == ({}, set(), set()), 120)
        for result, server in zip(campaign.results, itertools.cycle(servers), strict=False):
            again = server.client.connect(result.sandbox_id).process(result.id).wait()
            assert (again.exit_code, again.stdout) == (result.exit_code, result.stdout), "a result was lost"
        endings = Counter(client.connect(box).process(process).info().status for box, process in campaign.witnesses)
        assert set(endings) <= {"cancelled", "lost", "signalled"}, "a process that never exited is said to have"
        takeovers = sum(event.type == "takeover" for box in boxes for event in client.events(box.id))
        print(
            f"\n{len(boxes)} sandboxes, {len(campaign.results)} results, {takeovers} takeovers, {dict(campaign.counts)}"
        )
        print({status.value: count for status, count in endings.items()})
        assert campaign.counts["cut off a node"] == ROUNDS
