"""Stops, snapshots and attached machines at Boat, against the stand-in."""

import time
from decimal import Decimal

import httpx2
import pytest

from sandyard.backends.boat.driver import BoatDriver, BoatOptions
from sandyard.backends.contract import BackendError, Installation
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually, sleeper
from support.boat import KEY
from support.harness import refusal
from support.hosted import FAULTS, spoiled_home, table

pytestmark = pytest.mark.matrix
long = pytest.mark.long

STOP, RESUME, SAVE = r"^POST \S+/stop ", r"^POST \S+/resume ", r"^POST \S+/saved-snapshots "
ONE_FAULT_IN_CI = [fault if fault == "dropped" else pytest.param(fault, marks=long) for fault in FAULTS]


@pytest.fixture(scope="module")
def own(boat, new_home, module_scratch):
    def configure(url):
        return table("boat", f"{url}/api/v1", 'org = "team_1"')

    with spoiled_home(new_home, module_scratch / "lifecycle", boat.server_port, KEY, configure) as made:
        yield made


@pytest.fixture(autouse=True)
def spoiler(own):
    with own.spoiler.afresh() as made:
        yield made


def create(own, **request):
    return own.client.create(network="open", confirm=True, **request)


def attach(own, machine, **request):
    return own.client.attach("boat", machine.id, confirm=True, **request)


@pytest.fixture
async def new_driver(own, scratch):
    made = []

    def make(**options):
        options = BoatOptions(url=f"{own.spoiler.url}/api/v1", api_key_env="HOSTED_TEST_KEY", **options)
        made.append(BoatDriver(Installation(scratch.name, scratch, scratch), options))
        return made[-1]

    yield make
    for driver in made:
        await driver.close()


@long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_stop_and_resume_make_one_new_boot_with_no_secrets(own, boat, spoiler, fault):
    with create(own, ttl=600) as box:
        machine = boat.machine_of(box)
        old = box.exec("echo kept > f").id
        for call in (STOP, RESUME):
            spoiler.spoil(call, **FAULTS[fault])
        assert (box.stop().state, bool(machine.stopped_at)) == ("stopped", True)
        deadline = box.resume(300, confirm=True).expires_at.timestamp()
        assert (len(machine.boots), machine.has_secrets, [each.times for each in spoiler.faults]) == (2, False, [0, 0])
        assert deadline <= machine.deadline < deadline + 5
        said = box.exec("cat f; find ~/.sandyard").stdout
        assert (said[:5], old in said) == ("kept\n", False)


async def test_a_stop_that_cannot_save_the_disk_is_not_forced(new_driver, boat, monkeypatch):
    driver = new_driver()
    machine = boat.machines[(await driver.create("sbx_full", SandboxRequest(), None)).handle["machine"]]
    monkeypatch.setattr(boat, "saves_fail", True)
    with pytest.raises(BackendError, match=r"cannot save its disk.*the snapshot failed"):
        await driver.stopping.stop("sbx_full")
    assert machine.stopped_at is None
    boat.saves_fail = False
    with pytest.raises(BackendError):  # Boat's next try comes after this has looked
        await driver.stopping.stop("sbx_full")
    assert (await driver.stopping.stop("sbx_full"), await driver.delete("sbx_full")) == (True, True)


async def test_the_bill_covers_every_boot_and_a_boot_that_nobody_used_is_replaced(new_driver, boat):
    driver, request = new_driver(), SandboxRequest()
    first = await driver.create("sbx_twice", request, None)
    machine = boat.machines[first.handle["machine"]]
    second = await driver.stopping.resume("sbx_twice", request, first)
    assert len({(await driver.connect("sbx_twice", each)).boot_id for each in (first, second)}) == 2
    assert await driver.stopping.stop("sbx_twice")
    assert (len(machine.boots), await driver.billing.bill("sbx_twice")) == (2, None)
    await driver.delete("sbx_twice")
    assert await driver.billing.bill("sbx_twice") == (Decimal(str(machine.dollars)), "USD")


@long
@pytest.mark.parametrize("how", ["never", "on_expiry", "keep_files", "stop"])
async def test_a_disk_with_no_record_is_kept_from_the_sweep_only_if_that_was_asked_for(new_driver, boat, how):
    driver = new_driver()
    request = SandboxRequest(retain=1000, on_expiry="stop" if how == "on_expiry" else "delete")
    instance = await driver.create(name := f"sbx_{how}", request, None)
    machine, deadline = boat.machines[instance.handle["machine"]], instance.expires_at + 100
    if how == "keep_files":
        await driver.stopping.keep_files(name)
    await driver.extend(name, instance, deadline)
    assert machine.deadline == pytest.approx(deadline, abs=5)
    await driver.stopping.stop(name) if how == "stop" else machine.stop()
    assert (await driver.find(name)).keep_until == (0 if how == "never" else pytest.approx(time.time() + 1000, abs=30))
    machine.data_expired = True
    assert ((await driver.find(name)).keep_until, await driver.stopping.stop(name)) == (0, False)


@long
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_machine_that_boat_stops_early_or_loses_can_be_resumed(own, boat, is_broken):
    with create(own) as box:
        box.files.write("f", "kept")
        boat.machine_of(box).is_broken = is_broken
        boat.machine_of(box).stop("plan limit")
        refusal(box.exec, "true")
        assert (box.info().state, "plan limit" in box.latest.failure.message) == ("stopped", True)
        assert (box.resume().state, box.files.read("f")) == ("ready", b"kept")


@long
def test_a_workspace_that_is_no_folder_keeps_neither_a_resume_nor_a_copy_from_the_other_files(own):
    with create(own) as box:
        box.exec("cd; echo kept > f; rmdir workspace; ln -s /tmp/gone workspace", check=True)
        box.stop()
        assert (box.resume().state, box.files.read("/home/user/f")) == ("ready", b"kept\n")
        with box.fork(confirm=True) as copy:
            assert copy.exec("cat f", cwd="/home/user").stdout == "kept\n"


@long
@pytest.mark.parametrize("snapshots", [True, False])
async def test_an_account_with_monitoring_off_is_not_ready(new_driver, boat, monkeypatch, snapshots):
    monkeypatch.setattr(boat, "monitoring_off", True)
    problem = (await new_driver(snapshots=snapshots).capabilities()).problem
    assert problem and "monitoring is off" in problem.detail


@long
def test_a_resume_that_boat_refuses_leaves_it_stopped_and_one_with_no_disk_ends_it(own, boat, spoiler):
    with create(own) as box:
        box.stop()
        spoiler.spoil(RESUME, 402, delivered=False)
        assert ("402" in refusal(box.resume).message, box.info().state) == (True, "stopped")
        boat.machine_of(box).data_expired = True
        refusal(box.resume)
        eventually(lambda: box.info().cleanup == "confirmed")
        assert (box.latest.state, boat.machine_of(box).deleted) == ("failed", True)


def test_a_retain_that_boat_would_cut_short_is_refused(own, spoiler):
    assert "at most 14d" in refusal(create, own, retain="15d").message
    assert spoiler.count(r"^POST \S+/sandboxes ") == 0
    transport = httpx2.HTTPTransport(uds=str(own.home / "server.sock"))
    with create(own) as box, httpx2.Client(transport=transport, base_url="http://sandyard") as http:

        def is_kept_for(retain):
            return http.post(f"/v1/sandboxes/{box.id}/lifetime", json={"retain": retain}).is_success

        assert [*map(is_kept_for, ("15d", "10d"))] == [False, True]
        box.stop()
        assert [*map(is_kept_for, ("14d", "1d"))] == [False, True]


@pytest.mark.parametrize(
    "why", ["zero_retention", *(pytest.param(why, marks=long) for why in ("snapshots_off", "asked"))]
)
async def test_where_no_disk_is_kept_there_is_no_stop_or_snapshot(new_driver, boat, monkeypatch, why):
    if why != "asked":
        monkeypatch.setattr(boat, why, True)
    driver = new_driver(snapshots=why != "asked")
    machine = boat.machines[(await driver.create("sbx_erased", SandboxRequest(), None)).handle["machine"]]
    assert (machine.asked.snapshots, driver.stopping.available, driver.provider_images.available) == (False,) * 3
    await driver.delete("sbx_erased")


@pytest.mark.parametrize("fault", ONE_FAULT_IN_CI)
def test_a_fork_has_the_files_and_nothing_else_of_its_source(own, boat, spoiler, fault):
    with create(own, ttl=3000) as box:
        source = boat.machine_of(box)
        box.exec("echo forked > f; echo $TOKEN", env={"TOKEN": "only-the-sources"})
        running = box.spawn("sleep 600", stdin=b"")
        spoiler.spoil(SAVE, **FAULTS[fault])
        with box.fork(ttl=200, confirm=True) as copy:
            machine = boat.machine_of(copy)
            traces = f"cat f; find ~ -name {running.id}; grep -rl only-the-source[s] ~ | wc -l"
            assert (copy.exec(traces).stdout, running.id in box.exec(traces).stdout) == ("forked\n0\n", True)
            assert (box.id in f"{machine.name} {machine.asked.labels}", machine.has_secrets) == (False, False)
            assert (machine.deadline < time.time() + 205, source.deadline > time.time() + 2900) == (True, True)
            wallets = [each.wallet for each in boat.saved.values() if each.source == source.id]
            assert (wallets, running.info().status) == (["team_1"], "running")
    if fault == "429":  # the server looks for what is unused only now and then
        eventually(lambda: not boat.saved)


@long
def test_a_snapshot_and_a_commit_outlive_a_stopped_source_and_go_when_they_are_deleted(own, boat):
    eventually(lambda: not boat.saved)
    with create(own) as box:
        box.files.write("f", "saved")
        box.stop()
        own.cli("snapshot", "create", box.id, "--name", "start", "--yes", check=True)
        own.cli("image", "commit", box.id, "mine:1", "--yes", check=True)
    for source in (("--snapshot", "start"), ("--image", "mine:1")):
        assert own.cli("run", *source, "--network", "open", "--yes", "--", "cat", "f").stdout == "saved"
    assert len(boat.saved) == 2
    own.client.images.delete("mine:1")
    [name] = eventually(lambda: len(boat.saved) == 1 and [*boat.saved])
    lost = boat.saved.pop(name)
    assert "no longer has the saved snapshot" in refusal(create, own, snapshot="start").message
    boat.saved[name] = lost
    own.client.snapshots.delete("start")
    eventually(lambda: not boat.saved)


@long
@pytest.mark.parametrize("how", ["fails", "is never answered"])
def test_a_save_that_goes_wrong_leaves_nothing_at_boat(own, boat, spoiler, monkeypatch, how):
    eventually(lambda: not boat.saved)
    with create(own) as box:
        if how == "fails":
            monkeypatch.setattr(boat, "saves_fail", True)
        else:
            spoiler.spoil(SAVE, 502, delivered=True, times=4)
            spoiler.spoil(r"^GET \S+/saved-snapshots/", 502, delivered=False, times=4)
        assert ("the capture failed" if how == "fails" else "502") in refusal(box.snapshot, confirm=True).message
        eventually(lambda: not boat.saved, 60)
        assert (own.client.snapshots.list(), box.exec("true").ok) == ([], True)


@long
def test_a_copy_waits_for_all_its_files_and_a_resume_does_not(own, boat, monkeypatch):
    monkeypatch.setattr(boat, "restores_stuck", True)
    with create(own) as box:
        assert refusal(box.fork, startup_timeout=2, confirm=True).subtype == "startup_timeout"
        box.stop()
        assert box.resume().state == "ready"
    eventually(lambda: not boat.saved)


def owner_runs(machine, script):
    return machine.box.exec(script, user="1000:1000", cwd="/home/user").stdout


def commands_of(machine):
    return owner_runs(machine, "for p in /proc/[0-9]*; do tr '\\0' ' ' < $p/cmdline; echo; done 2>/dev/null")


def test_an_attached_machine_is_left_as_it_was(own, boat, spoiler):
    machine, theirs, ours = boat.foreign(ttlSeconds=7200), sleeper(), sleeper()
    deadline = machine.deadline
    owner_runs(machine, f"echo mine > notes; setsid {theirs} >/dev/null 2>&1 &")
    with attach(own, machine, ttl=600) as box:
        report = box.report()
        assert ([check.ok for check in report.canaries], report.sandbox.limits.cpus) == ([True, True], 4)
        assert box.exec(f"cat notes; touch made; setsid {ours}1 >/dev/null 2>&1 &").stdout == "mine\n"
        box.spawn(f"{ours}2", stdin=b"", timeout=500)
        box.extend(1200, confirm=True)
        eventually(lambda: commands_of(machine).count(ours) >= 2)
    left = commands_of(machine)
    assert (box.latest.cleanup, theirs in left, ours in left, box.id in left) == ("confirmed", True, False, False), left
    assert (owner_runs(machine, "ls -A"), machine.deadline, machine.stopped_at) == ("made\nnotes\n", deadline, None)
    assert spoiler.count(rf"^(PATCH|DELETE) \S+/{machine.id} ") == 0


@long
@pytest.mark.parametrize("seconds", [100, None])
def test_an_attached_machines_auto_stop_is_moved_only_to_cover_the_ttl(own, boat, seconds):
    machine = boat.foreign(ttlSeconds=seconds)
    with attach(own, machine, ttl=600) as box:
        deadline = box.latest.expires_at.timestamp()
    assert (machine.name, machine.deadline) == ("mine", seconds and pytest.approx(deadline + 60, abs=5))


@long
def test_the_ttl_ends_only_its_commands_with_no_server_alive(own, boat):
    machine, ours = boat.foreign(), sleeper()
    box = attach(own, machine, ttl=2)
    box.spawn(ours, stdin=b"")
    deadline = box.extend(4, confirm=True).expires_at.timestamp()
    own.kill_server()
    assert ours in commands_of(machine)
    eventually(lambda: not owner_runs(machine, "ls -A"), 15)
    assert (time.time() > deadline, ours in commands_of(machine), machine.stopped_at) == (True, False, None)
    assert box.info().state == "expired"


@long
def test_an_attached_machine_outlasts_a_server_and_is_deleted_if_that_was_asked_for(own, boat):
    machine = boat.foreign()
    with attach(own, machine, on_end="delete") as box:
        process = box.spawn("until [ -e go ]; do sleep 0.05; done; echo done", stdin=b"")
        own.kill_server()
        box.files.write("go", "")
        assert process.wait().stdout == "done\n"
    assert (box.latest.cleanup, machine.deleted) == ("confirmed", True)


@long
@pytest.mark.parametrize("resumed", [False, True])
def test_a_sandbox_fails_when_the_owner_stops_its_machine_which_is_neither_resumed_nor_deleted(own, boat, resumed):
    box = attach(own, machine := boat.foreign())
    machine.stop()
    if resumed:
        machine.resume(600)
    own.kill_server()
    eventually(lambda: box.info().cleanup == "confirmed")
    assert ("was restarted" if resumed else "no longer runs") in box.latest.failure.message
    assert (len(machine.boots), machine.deleted) == (1 + resumed, False)
    assert not resumed or owner_runs(machine, "ls -A") == ""


def test_what_cannot_be_attached_is_refused_with_the_reason(own, boat, spoiler, monkeypatch):
    machine = boat.foreign()
    for target, name, value, on_end, words in [
        (machine.asked, "labels", {"sandyard.installation": "another"}, "keep", "that Sandyard made"),
        (machine.asked, "monitoring", False, "keep", "monitoring is off"),
        (machine, "stopped_at", 1, "keep", "is archived"),
        (machine, "access", "view", "keep", "private to another member"),
        (machine, "access", "use", "delete", "belongs to another member"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            error = refusal(attach, own, machine, on_end=on_end)
        assert (error.subtype, error.effect, words in error.message) == ("not_attachable", "none", True), error.message
    assert refusal(own.client.attach, "boat", "bx_22222222").subtype == "resource_not_found"
    assert "machine's ID" in refusal(own.client.attach, "boat", "../secrets").message
    assert spoiler.count("^(POST|PUT|PATCH|DELETE)|secrets") == 0
