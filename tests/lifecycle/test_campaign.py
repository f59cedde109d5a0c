"""Concurrent clients against real sandboxes, through a bad network, while the server is killed again and again, the
machine restarts, the disk fills up and readers dawdle.

    TEST_FAULTS=1000 TEST_SEED=2 pytest -s --engines tests/lifecycle/test_campaign.py

The seed fixes what each client wants to do and how the faults are spaced, but not how they interleave. A restart is a
stand-in: the server and every sandbox's processes are killed at once, and the page cache survives.
"""

import itertools
import os
import random
import shutil
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from sandyard import Client, SandyardError
from sandyard.testing.target import eventually
from support.engines import busybox_root
from support.harness import cgroups_of, is_settled
from support.relay import relay_to
from support.unattended import signal_launchers

FAULTS, SEED = int(os.environ.get("TEST_FAULTS", "80")), int(os.environ.get("TEST_SEED", "1"))
OWNERS = 4  # the first has stacks
KINDS_OF_FAULT = "kills", "restarts", "full disks", "slow readers", "dropped replies", "delayed replies"
CANNOT_WRITE = 9
LONGER_THAN_A_LOG = 2_600_000  # lines of `seq`
SERVICE = {"image": "busybox:1", "stack_volumes": [{"name": "data", "path": "/data"}], "networks": {"own": {}}}
FIRST = {
    "command": ["sh", "-c", "mktemp /data/first.XXXXXX; echo served >/index.html; exec httpd -f -h /"],
    "healthcheck": {"test": ["CMD", "wget", "-qO-", "127.0.0.1"], "interval": 1, "retries": 60},
}
SECOND = {"command": ["sleep", "600"], "depends_on": {"first": {"condition": "service_healthy"}}}
STACK = {"services": {"first": SERVICE | FIRST, "second": SERVICE | SECOND}, "networks": {"own": {}}}


def lines_from(first, last):
    return b"".join(b"%d\n" % number for number in range(first, last + 1))


class Campaign:
    def __init__(self, own, relay, restart, *, can_fill_disk):
        self.own, self.url, self.restart = own, relay.url, restart
        self.counts, self.over = Counter(), threading.Event()
        self.random, self.numbers = random.Random(SEED), itertools.count()
        self.results, self.created = [], {}
        self.long_output = lines_from(1, LONGER_THAN_A_LOG)
        self.upsets = ["kills"] * 5 + ["restarts"] + ["full disks"] * can_fill_disk
        self.disk_was_full_at = 0
        relay.meddle = self.meddle

    def meddle(self, piece):
        """A long output comes in hundreds of pieces, and would take nearly all of the faults."""
        if self.over.is_set() or (draw := self.random.random() * (20 if len(piece) > 30_000 else 1)) > 0.2:
            return False
        if draw < 0.08:
            self.counts["delayed replies"] += 1
            time.sleep(draw * 5)
            return False
        self.counts["dropped replies"] += 1
        return True

    def fill_disk(self, seconds):
        self.disk_was_full_at = float("inf")
        with (filler := self.own.home.parent / "filler").open("wb", buffering=0) as file, suppress(OSError):
            os.posix_fallocate(file.fileno(), 0, max(shutil.disk_usage(filler).free - (1 << 20), 1))
            file.seek(0, os.SEEK_END)
            while file.write(bytes(4096)):
                pass
        time.sleep(seconds)
        filler.unlink()
        self.disk_was_full_at = time.time()

    def is_enough(self):
        faults = sum(self.counts[name] for name in KINDS_OF_FAULT)
        has_each = all(
            self.counts[name] for name in (*self.upsets, "slow reads that were whole", "stacks that were whole")
        )
        return has_each and faults >= FAULTS and self.counts["kills"] >= min(FAULTS / 10, 300)

    def upset(self):
        choices = random.Random(SEED)
        for kind in itertools.cycle(self.upsets):
            if self.over.wait(choices.uniform(0.2, 1.5)):
                return
            if kind == "full disks":
                self.fill_disk(choices.uniform(0.2, 1.5))
            else:
                self.own.kill_server()
                if kind == "restarts":
                    self.restart()
                self.own.server()
            self.counts[kind] += 1
            if kind == "restarts" and self.counts[kind] % 10 == 0:
                print(dict(self.counts), flush=True)
            if self.is_enough():
                self.over.set()

    def persist(self, call, *arguments, **options):
        """As an agent should: the same request again, until there is an answer."""
        for _ in range(200):
            try:
                return call(*arguments, **options)
            except SandyardError as error:
                if is_settled(error) and error.subtype not in ("database", "disk_full"):
                    raise
                time.sleep(0.05)
        raise AssertionError(f"{call} never got an answer")

    def change(self, call, *arguments, **options):
        return self.persist(call, *arguments, request_id=f"request{next(self.numbers)}", **options)

    def had_a_full_disk(self, box):
        return self.disk_was_full_at > box.latest.created_at.timestamp() - 5

    def despite_restarts(self, box, call, *arguments):
        """Resumes a sandbox that a restart has stopped. Only its owner does, so any other stop is known."""
        while True:
            try:
                return self.change(call, *arguments)
            except SandyardError as error:
                assert error.subtype in ("sandbox_stopped", "process_lost", "infrastructure_error"), error
            with suppress(SandyardError):
                self.change(box.resume)

    def append(self, box, allowed):
        """`allowed` gets how often it may have run."""
        number = next(self.numbers)
        last = number + number % 5 * 300
        script = (
            f"mktemp ran.{number}.XXXXXX > /dev/null || exit {CANNOT_WRITE}; sleep 0.0{number % 7}; "
            f"seq {number} {last}; printf 'said\\377' >&2; exit {number % 3}"
        )
        allowed[number] = {0, 1}
        try:
            result = self.persist(box.exec, script, request_id=f"line{number}")
        except SandyardError as error:
            assert error.subtype in ("sandbox_stopped", "sandbox_paused", "process_lost"), error
            allowed[number] = {0} if error.effect == "none" else {0, 1}
            self.counts["commands refused" if error.effect == "none" else "commands cut short"] += 1
            time.sleep(0.05)
            return None
        if result.exit_code == CANNOT_WRITE or result.status == "out_of_disk" or result.output_lost:
            assert self.had_a_full_disk(box) or (result.output_lost and self.counts["restarts"]), result
            self.counts["commands that failed and said why"] += 1
            return None
        expected = number % 3, lines_from(number, last), b"said\xff"
        assert (result.exit_code, result.stdout_bytes, result.stderr_bytes) == expected, "a false result"
        allowed[number] = {1}
        return result

    def read_slowly(self, box, choices):
        """Every byte must be the right one, and a read that ends with no error must have had them all."""
        self.counts["slow readers"] += 1
        process, received = self.despite_restarts(box, box.spawn, ["seq", str(LONGER_THAN_A_LOG)]), [0, 0]

        def read_on():
            received[0] = received[1] = 0 if received[0] != received[1] else received[0]  # so that a gap is met again
            for chunk in process.stream(received[0]):
                assert chunk.data == self.long_output[chunk.cursor - len(chunk.data) : chunk.cursor], "false output"
                received[:] = chunk.cursor, received[1] + len(chunk.data)
                time.sleep(choices.choice([0] * 50 + [0.01] * 10 + [0.3]))

        try:
            self.persist(read_on)
        except SandyardError as error:
            assert error.subtype in ("sandbox_stopped", "process_lost", "output_lost"), error
            self.counts[f"slow reads that failed as {error.subtype}"] += 1
            return
        assert received[1] == len(self.long_output) or not process.latest.ok, "a false success"
        self.counts["slow reads that were whole"] += process.latest.ok

    def create(self, client):
        while True:
            label = str(next(self.numbers))
            box = self.created[label] = self.change(client.create, labels={"life": label}, wait=False)
            with suppress(SandyardError):
                self.persist(box.wait_ready)
            if not box.latest.state.final:
                return box
            assert self.had_a_full_disk(box) or self.counts["restarts"], box.latest
            self.counts["creates that failed and said why"] += 1
            self.change(box.delete)

    def one_life(self, client, choices):
        box, allowed, results, done = self.create(client), {}, [], threading.Event()

        def keep_appending():
            while not done.is_set():
                results.append(self.append(box, allowed))

        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(keep_appending)
            try:
                for action in choices.choices(
                    ["append", "stop", "pause", "read"], [8, 4, 4, 1], k=choices.randint(2, 8)
                ):
                    if action == "append":
                        results.append(self.append(box, allowed))
                    elif action == "read":
                        self.read_slowly(box, choices)
                    else:
                        state = self.despite_restarts(box, getattr(box, action)).state
                        assert state == {"stop": "stopped", "pause": "paused"}[action] or box.latest.failure
                        assert self.despite_restarts(box, box.resume).usable or box.latest.failure
                        self.counts[f"{action}s"] += 1
            finally:
                done.set()
            other.result()
        entries = self.despite_restarts(box, lambda request_id: box.files.list())
        runs = Counter(int(entry.name.split(".")[1]) for entry in entries)
        assert {number: runs[number] for number in {*runs, *allowed} if runs[number] not in allowed[number]} == {}
        assert self.change(box.delete).state == "deleted"
        for result in filter(None, results):
            self.check_kept(box, result)

    def check_kept(self, box, result):
        again = self.persist(lambda: box.process(result.id).wait())
        self.results.append(result)
        if again.output_lost and self.had_a_full_disk(box):
            self.counts["outputs that a full disk kept from being stored, and that said so"] += 1
        else:
            assert (again.stdout_bytes, again.stderr_bytes) == (result.stdout_bytes, result.stderr_bytes), "lost output"

    def one_life_of_a_stack(self, client, _):
        """It starts whole or fails whole, and no main process runs twice in a boot."""
        try:
            stack = self.change(client.stacks.create, STACK)
        except SandyardError as error:
            assert error.details.get("stack_id") or self.disk_was_full_at, error
            self.counts["stacks that failed and said why"] += 1
            return
        try:
            result = self.change(stack["second"].exec, "wget -qO- first; ls /data | grep -c first")
            if result.ok:  # a restart can end the first service just before the second
                assert result.stdout in ("served\n1\n", "1\n"), "a main process ran twice"
                self.counts["stacks that were whole"] += result.stdout == "served\n1\n"
        except SandyardError as error:
            assert error.subtype in ("sandbox_stopped", "process_lost"), error
        assert self.change(stack.down).state.final

    def own_sandboxes(self, number):
        choices, one_life = random.Random(f"{SEED} {number}"), self.one_life if number else self.one_life_of_a_stack
        try:
            with Client(self.url) as client:
                while not self.over.is_set():
                    one_life(client, choices)
        finally:
            self.over.set()


def processes_in(folder):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            found += [process] * process.cwd().startswith(str(folder))
    return found


@pytest.mark.matrix
@pytest.mark.heavy
@pytest.mark.timeout(300 + 2 * FAULTS)
@pytest.mark.parametrize("backend", ["local", pytest.param("docker", marks=[pytest.mark.engines, pytest.mark.long])])
def test_nothing_runs_twice_is_lost_is_false_or_leaks(request, backend):
    engine, is_root = request.getfixturevalue("docker") if backend == "docker" else None, os.geteuid() == 0
    own = request.getfixturevalue("small_disk_home")("1g") if is_root else request.getfixturevalue("own")
    own.configure(engine.table() if engine else "")
    own.client.images.import_([busybox_root()], "busybox:1")

    def restart():
        signal_launchers(own.home)
        if engine and (names := engine.containers()):  # some have ended already
            subprocess.run([shutil.which("docker"), "-H", engine.host, "kill", *names], capture_output=True)

    with relay_to(own.home / "server.sock") as relay, ThreadPoolExecutor(OWNERS + 1) as pool:
        campaign = Campaign(own, relay, restart, can_fill_disk=is_root)
        owners = [pool.submit(campaign.own_sandboxes, number) for number in range(OWNERS)]
        for work in [*owners, pool.submit(campaign.upset)]:
            work.result()

    eventually(lambda: {box.cleanup for box in own.client.list(include_ended=True)} == {"confirmed"})
    boxes = [box for box in own.client.list(include_ended=True) if not box.stack_id]
    assert sorted((box.labels["life"], box.id) for box in boxes) == sorted(
        (k, box.id) for k, box in campaign.created.items()
    )
    assert sum(box.state != "deleted" for box in boxes) == campaign.counts["creates that failed and said why"]
    for result in campaign.results:
        again = own.client.connect(result.sandbox_id).process(result.id).latest
        assert again.exit_code == result.exit_code, "a result was lost"
    eventually(lambda: not list(own.home.glob("local/sandboxes/trial-*")), timeout=10)  # the last server's first sweep
    assert (list(own.home.glob("local/sandboxes/*")), processes_in(own.home)) == ([], [])
    assert list(own.home.glob("local/stacks/*/*")) == []
    cgroups = [path for box in own.client.list(include_ended=True) for path in cgroups_of(box.id)]
    assert (cgroups, engine.containers() if engine else []) == ([], [])
    print(f"\n{backend}: {len(boxes)} sandboxes, {len(campaign.results)} results, {dict(campaign.counts)}")
    assert len(campaign.results) > FAULTS / 10
