"""Sizes, stop and snapshots at E2B, through a front that does what the real service does differently from our API."""

import json
import time
from contextlib import asynccontextmanager

import httpx
import pytest

from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.e2b.driver import E2bDriver, E2bOptions
from sandyard.model.request import SandboxRequest
from sandyard.model.units import MAX_DURATION, MIB
from sandyard.testing.target import commands_in, eventually, sleeper
from support.e2b import (
    CONNECT,
    CREATE,
    JOIN,
    PAUSE,
    RESTORED,
    SNAPSHOT,
    E2b,
    conformance,
    customer,
    restore_memory,
)
from support.harness import refusal
from support.hosted import FAULTS, conforms, table

pytestmark = [pytest.mark.matrix, pytest.mark.long]

KEY = "/var/lib/sandyard-guest/key"


@pytest.fixture(scope="module")
def own(served, new_home, module_scratch):
    front = E2b(served.port)
    config = table("e2b", front.url, 'sizes = ["large"]')
    with customer(new_home, module_scratch / "state-customer", served, front, config) as made:
        made.front = front
        yield made


@pytest.fixture
def front(own, served):
    with own.front.afresh() as made:
        yield made
    eventually(lambda: (served.account.list(), served.account.snapshots.list()) == ([], []), 60)


@pytest.fixture
def box(own, front):
    with own.client.create(confirm=True) as made:
        yield made


@asynccontextmanager
async def driving(front, folder, **options):
    stated = E2bOptions(url=front.url, api_key_env="HOSTED_TEST_KEY", **options)
    try:
        yield (made := E2bDriver(Installation(folder.name, folder, folder), stated))
    finally:
        await made.close()


@pytest.fixture
async def driver(front, scratch):
    async with driving(front, scratch) as made:
        yield made


def there(served, box):
    [info] = served.account.list(labels={"sandyard.sandbox": box.id})
    return served.account.connect(info.id)


def restore_after(front, served, call, times=1):
    """The next sandboxes that such a call answers with have their memory back."""
    left = [times]

    def rewrite(line, body):
        if left[0] and any(line.startswith("POST") and each in line for each in call):
            left[0] -= 1
            restore_memory(served.account.connect(body["sandboxID"]))
        return body

    front.rewrite = rewrite


@pytest.mark.timeout(900)
def test_it_passes_the_conformance_suites_tests_of_these(served, scratch, front):
    chosen = "stop or snapshot or fork or declared or hog"
    assert conforms(conformance(scratch, table("e2b", front.url), served, "e2b", "-k", chosen)) >= 9


@pytest.mark.parametrize(
    ("asked", "template", "cpus", "memory"),
    [({}, "base", 1, 256), ({"cpus": 2, "memory": "384M"}, "base", 2, 384), ({"memory": "1G"}, "large", 2, 1024)],
)
def test_a_stated_size_is_given_and_a_fork_keeps_it(own, served, front, asked, template, cpus, memory):
    with own.client.create(confirm=True, **asked) as box, box.fork(confirm=True) as fork:
        assert box.report().handle["template"] == template
        for limits in (box.latest.limits, there(served, box).latest.limits, there(served, fork).latest.limits):
            assert (limits.cpus, limits.memory) == (cpus, memory * MIB)


def test_a_size_that_no_template_has_makes_nothing(own, front):
    [can] = (info.capabilities for info in own.client.backends() if info.name == "e2b")
    assert (can.max_limits.cpus, can.max_limits.memory, can.default_limits.memory) == (2, 1024 * MIB, 256 * MIB)
    assert "at most 2 of cpus" in refusal(own.client.create, confirm=True, cpus=3).message
    for call in (own.client.dry_run, own.client.create):
        assert "or cpus 2 with memory 1 GiB" in refusal(call, memory="768M").message
    assert front.count(CREATE) == 0


def test_a_resume_has_a_new_key_and_the_plans_whole_lifetime_and_a_stop_lifts_the_retention(box, served):
    key, ends_by = box.files.read(KEY), box.latest.ends_by
    assert there(served, box).latest.retain == 3600
    box.stop()
    assert ((info := there(served, box).latest).state, info.retain) == ("stopped", MAX_DURATION)
    box.resume("59m", confirm=True)
    assert (box.files.read(KEY) != key, box.latest.ends_by > ends_by) == (True, True)
    assert 0 <= (there(served, box).latest.expires_at - box.latest.expires_at).total_seconds() < 30


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_stop_resume_and_snapshot_each_happen_once(own, box, served, front, fault):
    box.files.write("f", "kept")
    for call in (PAUSE, CONNECT, SNAPSHOT):
        front.spoil(call, **FAULTS[fault])
    assert (box.stop().state, box.resume(confirm=True).state, box.files.read("f")) == ("stopped", "ready", b"kept")
    snapshot = box.snapshot(confirm=True)
    assert (len(served.account.snapshots.list()), box.exec("echo ok").stdout) == (1, "ok\n")
    own.client.snapshots.delete(snapshot.id)


def test_a_resume_that_the_provider_refuses_leaves_it_stopped_with_its_files(box, front):
    box.files.write("f", "kept")
    box.stop()
    front.spoil(CONNECT, 403, delivered=False)
    assert "stays stopped" in refusal(box.resume, confirm=True).message
    box.resume(confirm=True)
    assert box.files.read("f") == b"kept"


def test_a_resume_that_brings_memory_back_is_rebooted(box, served, front):
    box.stop()
    front.spoil(r'^POST \S*/connect .*"memory"', 400, delivered=False)
    restore_after(front, served, ["/connect"])
    box.resume(confirm=True)
    assert (RESTORED in commands_in(box), front.count(PAUSE)) == (False, 2)


@pytest.mark.parametrize("pause", ["pause", "stop"])
def test_one_that_is_paused_at_the_provider_is_stopped_and_keeps_its_files(box, served, front, pause):
    box.files.write("f", "kept")
    getattr(there(served, box), pause)()
    front.cut_streams()
    eventually(lambda: box.info().state == "stopped")
    assert (box.latest.failure.message, front.count(CONNECT)) == ("it was paused at the provider", 0)
    box.resume(confirm=True)
    assert box.files.read("f") == b"kept"


def test_one_that_is_paused_at_the_provider_after_an_extension_and_a_reconnect_keeps_its_files(own, served, front):
    with own.client.create(confirm=True, ttl=8) as box:  # so short that any pause would pass for its first deadline
        box.files.write("f", "kept")
        box.extend("10m", confirm=True)
        joins = front.count(JOIN)
        front.cut_streams()
        eventually(lambda: front.count(JOIN) > joins)
        box.exec("true", check=True)
        there(served, box).stop()
        eventually(lambda: box.info().state != "ready")
        assert box.latest.state == "stopped"
        assert (box.resume("10m", confirm=True).state, box.files.read("f")) == ("ready", b"kept")


def test_one_that_is_paused_at_the_provider_with_the_server_dead_keeps_its_files(own, box, served):
    box.files.write("f", "kept")
    remote = there(served, box)
    own.kill_server()
    remote.stop()
    eventually(lambda: box.info().state != "ready")
    assert (box.latest.state, box.resume(confirm=True).state, box.files.read("f")) == ("stopped", "ready", b"kept")


def test_one_that_is_rebooted_at_the_provider_with_the_server_dead_keeps_its_files(own, box, served, front):
    box.files.write("f", "kept")
    remote = there(served, box)
    own.kill_server()
    remote.stop()
    headers, url = {"X-API-KEY": served.secret}, f"{front.url}/v2/sandboxes/{remote.id}/connect"
    assert httpx.post(url, json={"timeout": 300}, headers=headers, trust_env=False).status_code == 201
    eventually(lambda: box.info().state != "ready")
    assert (box.latest.state, box.latest.failure.message) == ("stopped", "it was restarted at the provider")
    assert (box.resume(confirm=True).state, box.files.read("f")) == ("ready", b"kept")


async def test_a_resume_does_not_take_a_list_that_lags_for_lost_files(driver, front, scratch):
    instance = await driver.create("sbx_a", SandboxRequest(), None)
    await driver.stopping.stop("sbx_a")
    front.rewrite = lambda line, body: [] if line.startswith("GET /v2/sandboxes?") else body
    async with driving(front, scratch) as after_restart:
        await after_restart.stopping.resume("sbx_a", SandboxRequest(), instance)
        assert await after_restart.delete("sbx_a")


async def test_the_backends_own_size_comes_from_the_template_that_has_it(front, scratch):
    async with driving(front, scratch, cpus=2, memory="1G", sizes=["large"]) as driver:
        instance = await driver.create("sbx_a", SandboxRequest(), None)
        await driver.delete("sbx_a")
    assert (instance.handle["template"], instance.limits.memory) == ("large", 1024 * MIB)


def test_one_that_expires_with_the_server_dead_is_deleted_by_the_next(own, served, front):
    box = own.client.create(confirm=True, ttl=3)
    own.server().kill()
    eventually(lambda: there(served, box).latest.state == "stopped")
    eventually(lambda: box.info().cleanup == "confirmed")
    assert box.latest.state == "expired"


async def test_kept_files_outlast_the_deadline_and_are_spared_by_a_sweep_for_their_retain(driver, served):
    instance = await driver.create("sbx_a", SandboxRequest(ttl=2, retain=5000), None)
    await driver.stopping.keep_files("sbx_a")
    remote = served.account.connect(instance.handle["sandbox"])
    eventually(lambda: remote.info().state == "stopped")
    for words in ("not found running", "it is paused"):  # the first try has the create's token
        with pytest.raises(BackendError, match=words):
            await driver.connect("sbx_a", instance)
    found = await driver.find("sbx_a")
    assert (found.or_deadline, found.at) == (True, pytest.approx(time.time(), abs=60))
    assert (found.keep_until, remote.info().retain) == (found.at + 5000, MAX_DURATION)
    assert (await driver.delete("sbx_a"), await driver.stopping.stop("sbx_a")) == (True, False)


def test_on_expiry_stop_fails_unless_the_provider_confirms_it(own, front):
    front.rewrite = lambda line, body: body | {"lifecycle": None} if line.startswith("GET /sandboxes/") else body
    assert "keeps its files" in refusal(own.client.create, confirm=True, on_expiry="stop").message


async def test_with_stop_off_the_provider_kills_it_at_its_timeout(front, served, scratch):
    async with driving(front, scratch, stop=False) as driver:
        remote = served.account.connect((await driver.create("sbx_a", SandboxRequest(ttl=2), None)).handle["sandbox"])
        eventually(lambda: remote.info().state == "expired")
        assert await driver.find("sbx_a") is None


def test_a_snapshot_is_taken_with_commands_held_still_and_they_go_on_afterwards(own, box, served, front):
    process = box.spawn("echo $$; read line; exit 3")
    pid, states = int(next(process.stream()).data), []

    def look():
        states.append(there(served, box).files.read(f"/proc/{pid}/stat").split()[2])

    front.spoil(SNAPSHOT, 502, delivered=False, then=look)
    own.client.snapshots.delete(box.snapshot(confirm=True).id)
    process.write("\n")
    assert (states, process.wait().exit_code) == ([b"T"], 3)
    assert {json.loads(line.partition("snapshots ")[2])["memory"] for line in front.seen if "snapshots {" in line} == {
        False
    }


@pytest.mark.parametrize("has_memory", [False, True])
def test_a_fork_has_the_files_and_none_of_the_processes_and_a_key_of_its_own(box, served, front, has_memory):
    box.files.write("f", "kept")
    box.spawn(command := sleeper())
    restore_after(front, served, ["/sandboxes {"], int(has_memory))
    with box.fork(confirm=True) as fork:
        assert fork.files.read(KEY) != box.files.read(KEY)
        assert [line for line in commands_in(fork) if command in line or RESTORED in line] == []
        assert (any(command in line for line in commands_in(box)), front.count(PAUSE)) == (True, has_memory)
        box.delete()
        assert (fork.stop().state, fork.resume(confirm=True).state, fork.files.read("f")) == (
            "stopped",
            "ready",
            b"kept",
        )


def test_a_fork_whose_memory_outlasts_a_reboot_fails(box, served, front):
    restore_after(front, served, ["/sandboxes {", "/connect"], 2)
    assert "source's processes" in refusal(box.fork, confirm=True).message


def test_a_snapshot_that_is_never_answered_is_removed_by_its_name(box, served, front):
    front.spoil(SNAPSHOT, 502, delivered=True, times=99)
    assert "502" in refusal(box.snapshot, confirm=True).message
    eventually(lambda: front.count("^DELETE /templates/sandyard-") and served.account.snapshots.list() == [], 60)
    assert box.exec("echo ok").stdout == "ok\n"


def test_a_committed_image_starts_sandboxes_until_it_is_deleted(own, box, front):
    box.files.write("f", "kept")
    image = own.client.images.commit(box.id, "mine:1", confirm=True)
    with own.client.create(image=image.name, confirm=True) as copy:
        assert copy.files.read("f") == b"kept"
    own.client.images.delete(image.name)
