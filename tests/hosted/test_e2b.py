"""The driver `e2b`, through the official SDK, against our own E2B API. E2B itself cannot be reached from a test."""

import time
from datetime import UTC, datetime

import pytest

from sandyard.backends.contract import Alive, BackendError, Installation
from sandyard.backends.e2b import driver as module
from sandyard.backends.e2b.api import Remote, address_of
from sandyard.backends.e2b.driver import E2bDriver, E2bOptions
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually
from support.e2b import CREATE, DELETE, JOIN, START, UPLOAD, WRITE, Front, conformance, customer
from support.harness import refusal
from support.hosted import COUNTED, FAULTS, conforms, finding, table

pytestmark = pytest.mark.matrix

# Our own API's `open` is a gateway, so its sandboxes have only a loopback.
NOT_AT_OUR_API = "--known-failure=test_network_open_has_more_than_loopback"
GUESTS = "$(grep -la 'guest.--log[s]' /proc/[0-9]*/cmdline | cut -d/ -f3)"


@pytest.fixture(scope="module")
def own(served, new_home, module_scratch):
    front = Front(served.port)
    with customer(new_home, module_scratch / "e2b-customer", served, front, table("e2b", front.url)) as made:
        made.front = front
        yield made


@pytest.fixture
def front(own, served):
    with own.front.afresh() as made:
        yield made
    eventually(lambda: served.account.list() == [])


@pytest.fixture
def box(own, front):
    with own.client.create(confirm=True) as made:
        yield made


@pytest.fixture
async def drivers(front, scratch):
    """Each is another server's, of one installation."""
    made = []

    def make(**options):
        options = E2bOptions(url=front.url, api_key_env="HOSTED_TEST_KEY", **options)
        made.append(E2bDriver(Installation(scratch.name, scratch, scratch), options))
        return made[-1]

    yield make
    for each in made:
        await each.close()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("marks", "least"), [("not heavy and not slow", 80), pytest.param("heavy or slow", 8, marks=pytest.mark.long)]
)
def test_it_passes_the_conformance_suite(served, scratch, marks, least):
    done = conformance(scratch, table("e2b", served.url), served, "e2b", "--timeout=800", "-m", marks, NOT_AT_OUR_API)
    assert conforms(done) >= least
    assert served.account.list() == []


def test_nothing_is_made_unconfirmed_or_for_longer_than_the_plan_allows(own, front):
    assert refusal(own.client.create).code == "CONFIRMATION_REQUIRED"
    assert "max_lifetime of 1h" in refusal(own.client.create, confirm=True, ttl="2h").message
    assert "has isolation container, not vm" in refusal(own.client.create, confirm=True, isolation="vm").message
    assert front.count(CREATE) == 0


@pytest.mark.parametrize("network", ["none", "open"])
def test_the_provider_is_given_its_network_and_deadline_and_keeps_its_ports_private(own, served, front, network):
    with own.client.create(confirm=True, network=network, ttl="10m") as box:
        [there] = served.account.list()
        assert (there.network, "sandyard.e2b.public" in there.labels) == (network, False)
        assert (there.limits.memory, there.labels["sandyard.sandbox"]) == (box.latest.limits.memory, box.id)
        assert 0 <= (there.expires_at - box.latest.expires_at).total_seconds() < 30
        assert refusal(box.extend, "2h").subtype == "cannot_extend"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_create_makes_one_sandbox(own, served, front, fault):
    for call in (CREATE, UPLOAD, START, JOIN):
        front.spoil(call, **FAULTS[fault])
    with own.client.create(confirm=True) as box:
        assert (len(served.account.list()), front.count(CREATE), front.count(JOIN)) == (1, 2, 2)
        found = box.exec(f"for p in {GUESTS}; do cut -d' ' -f1,4 /proc/$p/stat; done").stdout
        parents = dict(line.split() for line in found.splitlines())
        assert sum(parent not in parents for parent in parents.values()) == 1  # the rest are its subreapers


def test_a_create_that_is_never_answered_fails_and_its_sandbox_is_removed(own, served, front):
    front.spoil(CREATE, 502, delivered=True, times=99)
    box = own.client.connect((error := refusal(own.client.create, confirm=True)).sandbox_id)
    assert ("502" in error.message, served.secret in str(error.info())) == (True, False)
    eventually(lambda: box.info().cleanup == "confirmed")
    assert len(served.account.list(labels={"sandyard.sandbox": box.id}, include_ended=True)) == 1


def test_a_server_that_crashes_during_a_create_sends_it_again(own, served, front):
    front.spoil(CREATE, 502, delivered=False, then=own.server().kill)
    with own.client.create(confirm=True):
        assert (len(served.account.list()), front.count(CREATE)) == (1, 2)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_command_runs_once_and_keeps_its_result(box, front, fault):
    front.spoil(WRITE, **FAULTS[fault])
    result = box.exec(COUNTED)
    assert (result.stdout, result.exit_code, box.files.read("n")) == ("x\n", 3, b"x\n")
    assert front.count(JOIN) == (1 if fault == "429" else 2)  # only a plain refusal is sent again on the same line


def test_a_command_that_ends_while_no_stream_is_open_keeps_its_output_and_lines_do_not_pile_up(box, served, front):
    process = box.spawn("until [ -e go ]; do sleep 0.02; done; echo out; touch done; exit 3", stdin=b"")
    [there] = (served.account.connect(info.id) for info in served.account.list())

    def meanwhile():
        there.exec("touch /workspace/go; until [ -e /workspace/done ]; do sleep 0.02; done", timeout=30)

    front.spoil(JOIN, 502, delivered=False, then=meanwhile)
    front.cut_streams()
    assert ((result := process.wait()).stdout, result.exit_code) == ("out\n", 3)
    eventually(lambda: len(there.processes(running=True)) == 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_delete_is_confirmed(box, served, front, fault):
    front.spoil(DELETE, **FAULTS[fault])
    assert (box.delete().cleanup, served.account.list(), front.count(DELETE)) == ("confirmed", [], 2)


def test_a_delete_that_the_provider_refuses_is_not_confirmed(box, served, front):
    front.spoil(DELETE, 403, delivered=False, times=99)
    assert (box.delete().cleanup, len(served.account.list())) == ("unknown", 1)
    front.faults.clear()
    assert box.delete().cleanup == "confirmed"


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda there: there.delete(), "no longer has it"),
        (lambda there: there.exec(f"kill -9 {GUESTS}"), "its guest"),
    ],
)
def test_one_that_is_ended_behind_our_back_fails_and_leaves_nothing(box, served, end, words):
    end(served.account.connect(served.account.list()[0].id))
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, words in box.latest.failure.message) == ("failed", True)


def test_the_key_goes_only_to_the_control_plane(own, box, served, front):
    assert served.secret not in box.exec("env; cat /proc/[0-9]*/environ").stdout
    keys = {("E2b-Sandbox-Id" in headers, headers["X-API-KEY"]) for _, headers in front.requests}
    assert keys == {(False, served.secret), (True, None)}
    assert "its root can forge results" in str(own.json("describe", box.id, "--report")[1]["data"]["risks"])


@pytest.mark.parametrize(
    ("options", "change", "words"),
    [
        ({}, {"allowInternetAccess": None}, "does not confirm that it has no network"),
        ({}, {"endAt": "2020-01-01T00:00:00Z"}, "set this backend's max_lifetime"),
        ({}, {"sandboxID": "../other"}, "has no usable sandboxID"),
        ({}, {"network": {"allowOut": ["192.0.2.1"]}}, "does not confirm that it has no network"),
        ({"cpus": 1}, {"cpuCount": 3}, "gave it 3 CPUs"),
    ],
)
async def test_terms_that_are_not_read_back_fail_it(drivers, front, options, change, words):
    front.rewrite = lambda line, body: body | change if line.startswith("GET /sandboxes/") else body
    with pytest.raises(BackendError, match=words) as raised:
        await (driver := drivers(**options)).create("sbx_a", SandboxRequest(), None)
    front.rewrite = lambda line, body: body
    assert (raised.value.effect, await driver.delete("sbx_a")) == ("applied", True)


async def test_a_template_that_the_provider_lacks_is_an_image_failure(drivers):
    with pytest.raises(BackendError, match="'absent' not found") as raised:
        await drivers(templates=["absent"]).create("sbx_a", SandboxRequest(template="absent"), None)
    assert (raised.value.failure.category, raised.value.effect) == ("image_failure", "none")


async def test_another_server_finds_joins_and_extends_it_and_never_shortens_it(drivers, served, box, monkeypatch):
    monkeypatch.setattr(module, "_PAGE", 1)
    first, second = drivers(), drivers()
    instance = await first.create("sbx_a", SandboxRequest(ttl=1200), None)
    await first.create("sbx_b", SandboxRequest(), None)
    boot = (await first.connect("sbx_a", instance)).boot_id
    assert (await second.create("sbx_a", SandboxRequest(ttl=1200), None)).handle == instance.handle
    assert (await drivers().owned(), await drivers().find("sbx_a")) == (["sbx_a", "sbx_b"], Alive())
    assert (await second.find(box.id), await second.delete(box.id)) == (None, False)
    await second.extend("sbx_a", instance, deadline := time.time() + 1800)
    await second.extend("sbx_a", instance, time.time() + 5)
    (there := served.account.connect(instance.handle["sandbox"])).pause()
    plane = await drivers().connect("sbx_a", instance)
    assert (plane.boot_id, there.info().expires_at >= datetime.fromtimestamp(deadline - 0.01, UTC)) == (boot, True)
    await plane.shut_down()
    assert (await second.find("sbx_a"), await second.delete("sbx_b")) == (None, True)


async def test_only_e2b_itself_is_taken_for_a_vm_and_a_missing_key_makes_no_call(scratch, front):
    options = E2bOptions(api_key_env="NO_SUCH_KEY")
    can = await E2bDriver(Installation("m", scratch, scratch), options).capabilities()
    assert (can.isolation, can.problem.name, can.maturity) == ("vm", "key", "preview")


@pytest.mark.parametrize(
    ("api", "domain", "address"),
    [
        ("https://api.e2b.app", None, "https://sandbox.e2b.app"),
        ("https://api.e2b.app", "eu.example", "https://49983-i1.eu.example"),
        ("https://api.own.example", None, "https://49983-i1.own.example"),
        ("https://own.example/e2b", None, "https://own.example/e2b"),
    ],
)
def test_a_sandboxs_address_is_its_own_providers(api, domain, address):
    assert address_of(Remote(sandboxID="i1", domain=domain), api) == address


@pytest.mark.long
def test_it_runs_from_the_command_line(own, front):
    assert own.cli("run", "--backend", "e2b", "--yes", "--", "uname", "-s").stdout == "Linux\n"


@pytest.mark.long
def test_a_missing_or_wrong_key_is_a_finding(own, front):
    ready, check = finding(own, "e2b: key", HOSTED_TEST_KEY="")
    assert (ready, "HOSTED_TEST_KEY is not set" in check["detail"]) == (False, True)
    ready, check = finding(own, "e2b: provider", HOSTED_TEST_KEY="e2b_0123")
    assert (ready, "is not accepted" in check["detail"], "e2b_0123" in str(check)) == (False, True, False)
