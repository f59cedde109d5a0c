"""The driver `boat` against a stand-in, since Boat itself cannot be reached from a test."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import pytest

from sandyard import SandyardError
from sandyard.backends.boat.driver import BoatDriver, BoatOptions
from sandyard.backends.contract import Ended, Installation
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually
from support.boat import KEY, PAGE
from support.harness import refusal
from support.hosted import COUNTED, FAULTS, conformance, conforms, finding, holding, run_suite, spoiled_home, table
from support.suite import passed

pytestmark = pytest.mark.matrix

CREATE, COMMAND, DELETE = r"^POST \S+/sandboxes ", r'"detached": true', r"^DELETE \S+/bx_\w+ "
# The stand-in's machines are containers with no network, on this kernel.
NOT_A_REAL_MACHINE = "test_a_kernel_of_its_own_is_not_this_machines", "test_network_open_has_more_than_loopback"
LONG = "heavy or (slow and test_stop_and_pause) or fork_of_a_fork"


@pytest.fixture(scope="module")
def own(boat, new_home, module_scratch):
    def configure(url):
        return table("boat", f"{url}/api/v1", "history_delay = 0.3")

    with spoiled_home(new_home, module_scratch / "boat", boat.server_port, KEY, configure) as made:
        yield made


@pytest.fixture
def spoiler(own):
    with own.spoiler.afresh() as made:
        yield made


def create(own, **request):
    return own.client.create(network="open", confirm=True, **request)


@pytest.fixture
def box(own, spoiler):
    with create(own) as made:
        yield made


@pytest.fixture
async def driver(boat, own, scratch):
    options = BoatOptions(url=f"{own.spoiler.url}/api/v1", api_key_env="HOSTED_TEST_KEY")
    yield (made := BoatDriver(Installation(scratch.name, scratch, scratch), options))
    await made.close()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("chosen", "least"), [(f"not ({LONG})", 78), pytest.param(LONG, 6, marks=pytest.mark.long)], ids=["most", "rest"]
)
def test_it_passes_the_conformance_suite(boat, scratch, chosen, least):
    known = [f"--known-failure={name}" for name in NOT_A_REAL_MACHINE]
    done = conformance(scratch, "boat", f"{boat.url}/api/v1", KEY, "--yes", "--timeout=800", "-k", chosen, *known)
    assert conforms(done) >= least
    assert boat.saved == {}


@pytest.mark.long
@pytest.mark.timeout(4 * 3600)
@pytest.mark.skipif(os.environ.get("SANDYARD_LIVE_BOAT") != "1", reason="SANDYARD_LIVE_BOAT=1 is not set")
def test_boat_itself_passes_the_conformance_suite(scratch):
    assert passed(run_suite(scratch, '[backends.live]\ndriver = "boat"\n', "", "live", "--yes", "--timeout=1800")) >= 80


def test_nothing_is_made_unconfirmed_or_with_a_network_that_boat_cannot_enforce(own, spoiler):
    assert refusal(own.client.create, network="open").code == "CONFIRMATION_REQUIRED"
    assert "has no network mode none" in refusal(own.client.create, confirm=True).message
    assert spoiler.count(CREATE) == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_create_makes_one_machine(own, boat, spoiler, fault):
    spoiler.spoil(CREATE, **FAULTS[fault], times=2)
    with create(own) as box:
        asked = boat.machine_of(box).asked
        assert (spoiler.count(CREATE), asked.no_env, asked.snapshots) == (3, True, True)


def test_a_create_that_is_never_answered_fails_and_its_machine_is_removed(own, boat, spoiler):
    spoiler.spoil(CREATE, 502, delivered=True, times=99)
    box = own.client.connect((error := refusal(create, own)).sandbox_id)
    assert ("502" in error.message, KEY in str(error.info())) == (True, False)
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, boat.machine_of(box).deleted) == ("failed", True)


def test_a_create_that_stays_rate_limited_is_a_lack_of_capacity(own, spoiler):
    spoiler.spoil(CREATE, 429, delivered=False, times=99)
    info = own.client.connect(refusal(create, own).sandbox_id).latest
    assert (info.failure.category, info.cleanup, spoiler.count(CREATE)) == ("capacity_unavailable", "confirmed", 4)


def test_a_ttl_that_boat_shortens_is_a_failure(own, boat, monkeypatch):
    monkeypatch.setattr(boat, "gift_limit", 60)
    assert "shortened its ttl" in refusal(create, own, ttl=600).message


@pytest.mark.parametrize(("fault", "sent"), [("dropped", 1), ("502-after", 1), ("429", 2)])
def test_a_command_whose_answer_is_spoiled_runs_once_and_has_its_result(box, spoiler, fault, sent):
    spoiler.spoil(COMMAND, **FAULTS[fault])
    result = box.exec(COUNTED)
    assert (result.stdout, result.exit_code, spoiler.count(COMMAND)) == ("x\n", 3, sent)


@pytest.mark.parametrize("delivered", [False, True])
def test_a_command_that_the_history_lacks_is_lost_and_never_sent_again(box, boat, spoiler, monkeypatch, delivered):
    monkeypatch.setattr(boat, "history_empty", True)
    spoiler.spoil(COMMAND, 502, delivered=delivered)
    for _ in range(2):
        error = refusal(box.exec, COUNTED, request_id=box.id)
        assert (error.code, error.effect, error.subtype) == ("OUTCOME_UNKNOWN", "unknown", "process_lost")
    [info] = box.processes()
    assert (info.status, info.exit_code, info.result_known, spoiler.count(COMMAND)) == ("lost", None, False, 1)
    assert box.exec("cat n").stdout == "x\n" * delivered


def test_a_command_that_stays_rate_limited_has_no_effect_so_the_sdk_repeats_it(box, spoiler):
    spoiler.spoil(COMMAND, 429, delivered=False, times=4)
    assert (box.exec(COUNTED).stdout, spoiler.count(COMMAND), len(box.processes())) == ("x\n", 5, 1)


@pytest.mark.parametrize("delivered", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_server_that_dies_while_sending_a_command_never_sends_it_again(own, box, spoiler, delivered):
    spoiler.spoil(COMMAND, delivered=delivered, then=own.server().kill)
    with suppress(SandyardError):
        box.exec(COUNTED, request_id=box.id)
    with suppress(SandyardError):
        box.exec(COUNTED, request_id=box.id)
    [info] = box.processes()
    assert (info.status, info.exit_code) == (("exited", 3) if delivered else ("lost", None))
    assert (spoiler.count(COMMAND), box.exec("cat n").stdout) == (1, "x\n" * delivered)


def test_a_result_that_boat_only_guesses_is_lost(box, boat, monkeypatch):
    process = box.spawn("sleep 600", stdin=b"")
    monkeypatch.setattr(boat, "agent_restarted", True)
    assert (refusal(process.wait).subtype, process.info().exit_code) == ("process_lost", None)


def test_a_result_is_had_after_a_long_outage(box, spoiler):
    spoiler.spoil(r"^GET \S+/commands/\d", 502, delivered=False, times=5)
    assert (box.exec(COUNTED).stdout, spoiler.count(COMMAND)) == ("x\n", 1)


def test_a_change_to_a_file_whose_answer_is_lost_is_unknown_and_not_repeated(box, spoiler):
    box.files.write("a", "1")
    spoiler.spoil("step move", delivered=True)
    assert (refusal(box.files.move, "a", "b").effect, spoiler.count("step move")) == ("unknown", 1)
    assert box.files.read("b") == b"1"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_delete_is_confirmed(box, boat, spoiler, fault):
    spoiler.spoil(DELETE, **FAULTS[fault])
    assert (box.delete().cleanup, boat.machine_of(box).deleted, spoiler.count(DELETE)) == ("confirmed", True, 2)


def test_an_accepted_delete_is_not_a_confirmed_one(box, boat, monkeypatch):
    monkeypatch.setattr(boat, "deletions_blocked", True)
    with suppress(SandyardError):
        box.delete()
    assert (box.info().cleanup, "still blocked" in box.events()[-1].message) == ("unknown", True)
    boat.deletions_blocked = False
    assert box.delete().cleanup == "confirmed"


def test_a_delete_is_confirmed_once_boat_only_waits_for_its_own_addresses_to_expire(box, boat, monkeypatch):
    monkeypatch.setattr(boat, "deletions_blocked", True)
    monkeypatch.setattr(boat, "deletion_stage", "waiting_for_uploads")
    assert box.delete().cleanup == "confirmed"


def test_a_machine_that_boat_stops_early_with_no_disk_has_failed_and_not_expired(box, boat):
    boat.machine_of(box).data_expired = True
    boat.machine_of(box).stop("plan limit")
    assert "plan limit" in refusal(box.exec, "true").message
    assert box.info().state == "failed"


async def test_all_pages_of_its_own_are_listed_and_the_bill_is_in_dollars(driver, boat, box):
    names = [f"sbx_{number}" for number in range(PAGE + 1)]
    machines = [(await driver.create(name, SandboxRequest(), None)).handle["machine"] for name in names]
    assert (await driver.owned(), await driver.find(box.id), await driver.delete(box.id)) == (names, None, False)
    assert await driver.billing.bill(names[0]) is None
    assert [await driver.delete(name) for name in names] == [True] * len(names)
    assert await driver.billing.bill(names[0]) == (Decimal(str(boat.machines[machines[0]].dollars)), "USD")


async def test_boat_ends_it_at_its_ttl(driver, boat):
    instance = await driver.create("sbx_brief", SandboxRequest(ttl=0.5), None)
    eventually(lambda: boat.machines[instance.handle["machine"]].stopped_at)
    assert await driver.find("sbx_brief") == Ended(pytest.approx(instance.expires_at, abs=0.01), None)


def test_the_sandbox_has_no_key_and_boats_history_no_arguments_variables_or_contents(box, spoiler):
    box.files.write("f", "in-a-file")
    box.exec(["ln", "-s", "/bin/echo", "./a=b"], check=True)
    result = box.exec(["./a=b", "in-argv"], env={"odd name": "in-a-variable"}, stdin="in-stdin")
    assert (result.stdout, KEY in box.exec("env; grep -r '' ~").stdout) == ("in-argv\n", False)
    assert spoiler.count("(?s)/commands .*in-(a-|argv|stdin)") == 0


def test_the_command_line_runs_a_command_there(own):
    done = own.cli("run", "--backend", "boat", "--network", "open", "--yes", "--", "sh", "-c", "echo hi; exit 5")
    assert (done.stdout, done.returncode) == ("hi\n", 5)
    assert "never run against its provider; tested against a local stand-in" in own.cli("backends").stdout


def test_output_to_dev_stderr_adds_to_what_is_there(box):
    assert box.exec("echo a >&2; echo b > /dev/stderr").stderr == "a\nb\n"


@pytest.mark.long
def test_many_files_and_many_commands_at_once(box, scratch):
    for number in range(130):
        (scratch / "in" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        (scratch / "in" / str(number % 3) / f"{number:0200}").write_bytes(os.urandom(number))
    sent, received = box.files.upload(scratch / "in", "in"), box.files.download("in", scratch / "out")
    assert {item.path: item.sha256 for item in sent.items} == {item.path: item.sha256 for item in received.items}
    together = threading.Barrier(4)

    def repeat(_):
        together.wait()
        return box.exec(COUNTED, request_id=box.id).stdout

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(repeat, range(4))) == {"x\n"}


@pytest.mark.parametrize(
    ("key", "name", "words"),
    [("", "key", "is not set"), pytest.param("wrong-key", "provider", "401", marks=pytest.mark.long)],
)
def test_doctor_names_a_bad_key_and_its_remedy(own, key, name, words):
    ready, check = finding(own, f"boat: {name}", HOSTED_TEST_KEY=key)
    assert (ready, check["ok"], words in check["detail"]) == (False, False, True)
    assert check["remedy"] == "export HOSTED_TEST_KEY=YOUR_KEY && sandyard server stop"
    assert holding(own.home, "wrong-key") == []


@pytest.mark.parametrize("url", ["http://boat.invalid", "https://me:secret@boat.invalid", "boat.invalid"])
def test_an_address_that_would_expose_a_key_is_refused(url):
    with pytest.raises(ValueError, match="key"):
        BoatOptions(url=url)


def test_a_long_read_whose_answer_is_lost_is_made_again(box, spoiler, scratch):
    box.exec("mkdir many; for n in {1..120}; do echo $n > many/$(printf %0200d $n); done", check=True)
    spoiler.spoil(r"/commands .*\. \S+/scratch-", delivered=True)
    box.files.download("many", scratch / "out")
    assert (len([*(scratch / "out").iterdir()]), spoiler.faults[0].times) == (120, 0)
    assert "scratch" not in box.exec("find ~/.sandyard", check=True).stdout


def test_storage_is_measured_by_df(box):
    found = box.storage.inspect()
    size = int(box.exec("df -Pk / | awk 'NR == 2 { print $3 + $4 }'").stdout) * 1024
    assert (found.complete, found.capacity_bytes) == (True, pytest.approx(size, rel=0.01))
    assert len(box.processes()) == 1
