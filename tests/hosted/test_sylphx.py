"""The driver `sylphx`, against a stand-in that holds every call to Sylphx's generated types."""

import asyncio
import os
import subprocess
import time
from decimal import Decimal

import pytest
from pydantic import ValidationError

from sandyard.backends.contract import Alive, BackendError, Ended, Installation
from sandyard.backends.sylphx import leases
from sandyard.backends.sylphx.driver import SylphxDriver, SylphxOptions
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually
from support import sylphx_schema as schema
from support.e2b import JOIN, WRITE, conformance, customer
from support.harness import refusal
from support.hosted import COUNTED, FAULTS, conforms, holding, table
from support.suite import SUITE, passed
from support.sylphx import CREATE, ENVIRONMENT, MINT, RELEASE, Sylphx

pytestmark = pytest.mark.matrix
long = pytest.mark.long

# The stand-in's `open` is a gateway, so its machines have only a loopback.
NOT_AT_THE_STAND_IN = "--known-failure=test_network_open_has_more_than_loopback"
KILL_GUEST = "kill -9 $(grep -la 'guest.--log[s]' /proc/[0-9]*/cmdline | cut -d/ -f3)"
EACH_FAULT = [name if name == "dropped" else pytest.param(name, marks=long) for name in FAULTS]
REQUEST = SandboxRequest()


def config(front):
    return table("sylphx", front.url, f'environment = "{ENVIRONMENT}"\n')


@pytest.fixture(scope="module")
def own(served, new_home, module_scratch):
    front, folder = Sylphx(served), module_scratch / "sylphx-customer"
    with customer(new_home, folder, served, front, config(front)) as made:
        made.front = front
        yield made
    assert holding(folder, "lease-token-") == []


@pytest.fixture
def front(own, served):
    with own.front.afresh() as made:
        yield made
    eventually(lambda: (made.live(), served.account.list()) == ([], []))


@pytest.fixture
def box(own, front):
    with own.client.create(confirm=True) as made:
        yield made


@pytest.fixture
async def drivers(front, scratch):
    """Each is another server's, of one installation."""
    made, mark = [], os.urandom(8).hex()

    def make(**options):
        options = {"url": front.url, "api_key_env": "HOSTED_TEST_KEY", "environment": ENVIRONMENT} | options
        made.append(SylphxDriver(Installation(mark, scratch, scratch), SylphxOptions(**options)))
        return made[-1]

    yield make
    for each in made:
        await each.close()


@pytest.fixture
def name():
    return f"sbx-{os.urandom(8).hex()}"


@pytest.fixture
def theirs(front):
    """A lease that somebody else has made, and its ID."""
    lease_id = front.create(None, {}, {"spec": {"ttl": "600s"}})["name"].rpartition("/")[2]
    yield front.leases[lease_id], lease_id
    front.end(front.leases[lease_id], "released")


@long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("marks", "least"), [("not heavy and not slow", 80), ("heavy or slow", 8)])
def test_it_passes_the_conformance_suite(served, front, scratch, marks, least):
    done = conformance(scratch, config(front), served, "sylphx", "--timeout=800", "-m", marks, NOT_AT_THE_STAND_IN)
    assert conforms(done) >= least


@long
@pytest.mark.timeout(3600)
@pytest.mark.skipif(os.environ.get("SANDYARD_LIVE_SYLPHX") != "1", reason="it spends; set SANDYARD_LIVE_SYLPHX=1")
def test_live_it_passes_the_conformance_suite_at_sylphx(scratch):
    environment = os.environ.get("SYLPHX_ENVIRONMENT")
    assert environment, "set SYLPHX_ENVIRONMENT to orgs/ORG_ID/projects/PROJECT_ID/envs/ENV_ID"
    (path := scratch / "config.toml").write_text(f'[backends.sylphx]\ndriver = "sylphx"\nenvironment = "{environment}"')
    env = os.environ | {"SANDYARD_CONFIG": str(path)}
    done = subprocess.run([*SUITE, "--backend", "sylphx", "--yes"], env=env, capture_output=True, text=True)
    assert passed(done) >= 80


def test_the_stand_in_refuses_what_is_outside_the_contract():
    body = {"meta": {"labels": {"a.b": "c"}}, "spec": {"ttl": 60, "network": {"egress": "DENY"}, "timeout": "1s"}}
    assert len([*schema.mismatches(body, schema.METHODS["create"][3])]) == 4


def test_nothing_is_made_unconfirmed_too_long_or_to_be_stopped(own, front):
    assert refusal(own.client.create).code == "CONFIRMATION_REQUIRED"
    assert refusal(own.client.create, confirm=True, on_expiry="stop").code == "UNSUPPORTED"
    assert "1d" in refusal(own.client.create, confirm=True, ttl="25h").message
    [backend] = own.client.backends()
    assert (backend.capabilities.max_lifetime, backend.capabilities.isolation) == (86400, "container")
    assert front.count(CREATE) == 0


@pytest.mark.parametrize(("network", "egress"), [(None, "deny"), pytest.param("open", "allow", marks=long)])
def test_its_lease_has_its_network_and_deadline_and_no_key(own, served, front, network, egress):
    with own.client.create(confirm=True, network=network, ttl="10m") as box:
        [lease] = front.live()
        assert (lease.spec["network"], lease.labels["sandyard_sandbox"]) == ({"egress": egress}, box.id)
        assert 0 <= lease.expires - box.latest.expires_at.timestamp() < 5
        deadline = box.extend("2h", confirm=True).expires_at.timestamp()
        assert 0 <= lease.expires - deadline < 5
        seen = box.exec("env; cat /proc/[0-9]*/environ").stdout
        assert (served.secret in seen, "lease-token-" in seen, box.latest.limits.cpus) == (False, False, 2)


@pytest.mark.parametrize("fault", EACH_FAULT)
def test_spoiled_calls_make_one_lease_run_a_command_once_and_confirm_the_delete(own, front, fault):
    for call in (CREATE, MINT, RELEASE):
        front.spoil(call, **FAULTS[fault])
    box = own.client.create(confirm=True)
    assert (len(front.live()), front.count(CREATE)) == (1, 2)
    front.spoil(WRITE, **FAULTS[fault])
    assert ((result := box.exec(COUNTED)).stdout, result.exit_code, box.files.read("n")) == ("x\n", 3, b"x\n")
    assert (box.delete().cleanup, front.live(), front.count(RELEASE)) == ("confirmed", [], 2)


@long
def test_a_create_that_is_never_answered_is_found_by_its_name(own, front):
    front.spoil(CREATE, 502, delivered=True, times=99)
    front.lists = False
    with own.client.create(confirm=True) as box:
        assert (len(front.live()), box.exec("echo up").stdout) == (1, "up\n")


@long
@pytest.mark.parametrize("delivered", [False, True])
def test_a_server_that_crashes_during_a_create_leaves_one_lease(own, front, delivered):
    own.client.backends()
    front.spoil(CREATE, 502, delivered=delivered, then=own.server().kill)
    with own.client.create(confirm=True):
        assert (len(front.live()), front.count(CREATE)) == (1, 1 if delivered else 2)


@pytest.mark.parametrize(
    ("errors", "refusals", "category"),
    [
        (["NO_CAPACITY"], [], "capacity_unavailable"),
        ([], ["no_capacity"], "capacity_unavailable"),
        ([], ["abuse_hold"], "policy_denied"),
        pytest.param(["SPEND_LIMIT_REACHED"] * 4, [], "capacity_unavailable", marks=long),
    ],
)
async def test_a_refused_create_has_no_effect(drivers, front, name, errors, refusals, category):
    front.errors, front.refusals = [*errors], [*refusals]
    with pytest.raises(BackendError) as raised:
        await (driver := drivers()).create(name, REQUEST, None)
    assert (raised.value.failure.category, raised.value.effect) == (category, "none")
    assert (await driver.owned(), await driver.delete(name), front.errors) == ([], False, [])


@long
def test_a_request_waits_in_the_queue_until_sylphx_has_room(own, front):
    front.errors, front.refusals = ["NO_CAPACITY"], ["no_capacity"]
    with own.client.create(confirm=True, queue_timeout=60) as box:
        assert [lease.name for lease in front.live()] == [f"{ENVIRONMENT}/leases/{box.id}-1"]


@long
async def test_a_create_that_is_in_progress_or_throttled_is_never_taken_for_refused(drivers, front, name):
    front.errors = ["IDEMPOTENCY_IN_PROGRESS"] * 4
    with pytest.raises(BackendError) as raised:
        await drivers().create(name, REQUEST, None)
    assert raised.value.effect == "unknown"
    front.spoil(CREATE, 429, delivered=False, times=99)
    with pytest.raises(BackendError) as raised:
        await drivers().create(name, REQUEST, None)
    assert (raised.value.failure.category, raised.value.effect) == ("capacity_unavailable", "none")


async def test_a_template_names_an_image_and_one_that_sylphx_lacks_is_an_image_failure(drivers, front, name):
    driver = drivers(templates={"mine": "template:absent"}, lease_region="gra")
    with pytest.raises(BackendError, match="image_not_found") as raised:
        await driver.create(name, SandboxRequest(template="mine"), None)
    spec = front.leases[f"{name}-0"].spec
    assert (raised.value.failure.category, spec["image"], spec["region"]) == ("image_failure", "template:absent", "gra")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"network": {}}, "does not confirm that its network is none"),
        ({"state": "ended", "end_reason": "boot_failed"}, r"ended \(boot_failed\), and was never ready"),
        ({"endpoints": {"guest_uri": "ftp://127.0.0.1", "e2b_sandbox_id": "A"}}, "gives no https:// address"),
    ],
)
async def test_a_lease_that_is_not_as_asked_fails_before_anything_runs(drivers, front, name, change, words):
    front.rewrite = lambda line, body: (
        body | {"status": body["status"] | change} if line.startswith("GET") and "spec" in body else body
    )
    with pytest.raises(BackendError, match=words) as raised:
        await (driver := drivers()).create(name, REQUEST, None)
    front.rewrite = lambda line, body: body
    assert (raised.value.effect, front.count(MINT), await driver.delete(name)) == ("applied", 0, True)


def test_a_token_that_has_expired_is_replaced_on_the_same_connection(box, front):
    front.tokens.clear()
    assert ((result := box.exec(COUNTED)).stdout, result.exit_code) == ("x\n", 3)
    assert (front.count(MINT), front.count(JOIN)) == (2, 1)


@long
async def test_a_delete_is_confirmed_only_once_the_machine_is_gone_and_then_billed(drivers, front, name, monkeypatch):
    monkeypatch.setattr(leases, "_RELEASE_TIMEOUT", 0.1)
    await (driver := drivers()).create(name, REQUEST, None)
    front.spoil("^GET", 404, delivered=False)  # a gateway's, which says nothing of the lease
    with pytest.raises(BackendError, match="404"):
        await driver.delete(name)
    front.finishes_ending = False
    with pytest.raises(BackendError, match="still ending"):
        await driver.delete(name)
    assert (await driver.bill(name), await driver.owned()) == (None, [name])
    front.finishes_ending = True
    await driver.delete(name)
    lease = front.leases[f"{name}-0"]
    lease.granted = lease.ended - 99.5
    assert await drivers().bill(name) == (Decimal("0.0025"), "USD")
    front.shapes["linux-s"] |= {"price_micros_per_second": "0"}
    assert await drivers().bill(name) is None


@long
async def test_another_server_finds_joins_and_extends_it_and_never_shortens_it(drivers, front, name, box):
    first, second = drivers(), drivers()
    names = sorted([name, f"{name}a", f"{name}b"])
    instance, *_ = [await first.create(each, SandboxRequest(ttl=1200), None) for each in names]
    boot = (await first.connect(name, instance)).boot_id
    assert (await second.create(name, SandboxRequest(ttl=1200), None)).handle == instance.handle
    for front.joins_filters in (True, False):
        assert (await drivers().owned(), await drivers().find(name)) == (names, Alive())
    assert (await second.find(box.id), await second.delete(box.id)) == (None, False)
    await second.extend(name, instance, deadline := time.time() + 1800)
    await second.extend(name, instance, time.time() + 5)
    plane = await drivers().connect(name, instance)
    assert (plane.boot_id, front.leases[f"{name}-0"].expires >= deadline) == (boot, True)
    with pytest.raises(BackendError, match="keeps its lease for only"):
        await second.extend(name, instance, time.time() + 90_000)
    await plane.shut_down()
    assert [await second.delete(each) for each in names] == [False, True, True]
    assert (await second.create(name, REQUEST, None)).handle["lease"].endswith(f"{name}-1")
    assert await first.delete(name)


@long
async def test_a_ttl_shorter_than_any_lease_ends_its_commands_with_no_server(drivers, front, name):
    instance = await (first := drivers()).create(name, SandboxRequest(ttl=1), None)
    await asyncio.wait_for((await first.connect(name, instance)).wait_closed(), 10)
    with pytest.raises(BackendError):
        await (second := drivers()).connect(name, instance)
    assert (await second.find(name), front.live()[0].spec["ttl"]) == (Ended(None, None), "120s")
    front.live()[0].expires = time.time()
    assert await drivers().find(name) == Ended(None, None)


@long
@pytest.mark.parametrize("words", ["ended (preempted)", "is paused", "its guest was killed"])
def test_one_that_is_ended_behind_our_back_fails_with_the_reason_and_leaves_nothing(box, served, front, words):
    [lease] = front.live()
    if "preempted" in words:
        with front.changing:
            front.end(lease, "preempted")
    elif "paused" in words:
        lease.state = "paused"
        front.cut_streams()
    else:
        served.account.connect(lease.machine).exec(KILL_GUEST)
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, words in box.latest.failure.message) == ("failed", True), box.latest.failure


async def test_the_probe_spends_nothing_and_says_what_is_wrong(drivers, front, monkeypatch):
    can = await drivers(shape="linux-m").capabilities()
    assert (can.isolation, can.problem, "0.09 USD an hour" in can.checks[-1].detail) == ("vm", None, True)
    assert "offers no shape huge" in (await drivers(shape="huge").capabilities()).problem.detail
    for permission in ("read", "write", "exec"):
        front.permissions = {"read", "write", "exec"} - {permission}
        assert f"sandboxes:{permission}" in (await drivers().capabilities()).problem.detail
    assert (await drivers(api_key_env="NO_SUCH_KEY").capabilities()).problem.name == "key"
    monkeypatch.setenv("WRONG_KEY", "sylphx_sk_0123")
    detail = (await drivers(api_key_env="WRONG_KEY").capabilities()).problem.detail
    assert ("is not accepted" in detail, "sylphx_sk_0123" in detail, front.count(CREATE)) == (True, False, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"environment": "production"}, "give its whole name"),
        ({"environment": f"{ENVIRONMENT}/.."}, "give its whole name"),
        ({"image": "python:3.12"}, "with its digest"),
        ({"shape": "../x"}, "shape"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(ValidationError, match=words):
        SylphxOptions(**{"environment": ENVIRONMENT} | options)


@long
def test_an_attached_lease_is_used_and_left_as_it_was(own, served, front, theirs):
    lease, lease_id = theirs
    expires = lease.expires
    with own.client.attach("sylphx", lease_id, ttl=60, confirm=True) as box:
        assert (box.latest.attached.native_id, box.latest.network) == (lease.name, "open")
        assert box.id in box.exec("echo kept > /tmp/mine; sleep 600 >/dev/null 2>&1 & ls /var/lib").stdout
    left = served.account.connect(lease.machine).exec("cat /tmp/mine /proc/[0-9]*/comm; ls /var/lib").stdout
    assert ("kept" in left, "sleep" in left, box.id in left) == (True, False, False), left
    assert (lease.state, lease.expires, box.latest.cleanup) == ("ready", expires, "confirmed")


@long
def test_an_attached_lease_is_renewed_for_its_ttl_and_released_if_that_was_asked_for(own, theirs):
    lease, _ = theirs
    with own.client.attach("sylphx", lease.name, ttl="1h", on_end="delete", confirm=True) as box:
        assert lease.expires >= box.latest.expires_at.timestamp() - 1
    assert (lease.state, lease.reason) == ("ended", "released")


@long
def test_what_cannot_be_attached_is_refused_with_the_reason(own, box, theirs):
    lease, lease_id = theirs
    lease.state = "paused"
    for native_id, words in [
        ("absent", "nothing named"),
        (f"{box.id}-0", "Sandyard made"),
        (lease_id, "it is paused"),
        (f"{lease_id}:release", "give the ID"),
        (lease.name.replace("env_a", "env_b"), "give the ID"),
    ]:
        assert words in refusal(own.client.attach, "sylphx", native_id, confirm=True).message
