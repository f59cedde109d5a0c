"""The driver `bohrium`, through the official E2B SDK, against our own E2B API behind a stand-in for the rest."""

import os
from decimal import Decimal

import pytest

from sandyard.backends.contract import BackendError
from sandyard.backends.e2b.bohrium.rows import Charge
from sandyard.backends.e2b.bohrium.sizes import Choice, Size, Template, choose
from sandyard.model.request import SandboxRequest
from sandyard.model.units import GIB
from sandyard.server.control.admission.routing import judge
from sandyard.server.store.records import ResolvedSources
from sandyard.testing.target import eventually
from support.bohrium import COMMIT, GPU_SKU, USUAL_IMAGE, Bohrium, StoredTemplate, driving
from support.e2b import CREATE, DELETE, WRITE, conformance, customer
from support.harness import refusal
from support.hosted import COUNTED, FAULTS, conforms, run_suite, table
from support.suite import passed

pytestmark = pytest.mark.matrix

# Our own API's `open` is a gateway, so its sandboxes have only a loopback.
NOT_AT_OUR_API = "--known-failure=test_network_open_has_more_than_loopback"
OPEN, FOUR_CPUS = SandboxRequest(network="open"), SandboxRequest(network="open", cpus=4, disk="31G")


@pytest.fixture(scope="module")
def own(served, new_home, module_scratch):
    config = table("bohrium", (front := Bohrium(served.port)).url, "list_delay = 0.2\nproject_id = 7")
    with customer(new_home, module_scratch / "bohrium-customer", served, front, config) as made:
        made.front = front
        yield made


@pytest.fixture
def front(own, served):
    with own.front.afresh() as made:
        yield made
    for name in [*made.private]:
        del made.templates[name]
    eventually(lambda: served.account.list() == [])


@pytest.fixture
async def driver(front, scratch):
    async with driving(front, scratch) as made:
        yield made


def create(own, **request):
    return own.client.create(network="open", confirm=True, **request)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_passes_the_conformance_suite(served, scratch):
    with Bohrium(served.port) as front:
        config = table("bohrium", front.url, "project_id = 7")
        arguments = "--timeout=800", "-m", "not heavy", NOT_AT_OUR_API
        assert conforms(conformance(scratch, config, served, "bohrium", *arguments)) >= 80
    assert (served.account.list(), front.count(COMMIT) > 0, front.private) == ([], True, {})


@pytest.mark.long
@pytest.mark.timeout(4 * 3600)
@pytest.mark.skipif(os.environ.get("SANDYARD_LIVE_BOHRIUM") != "1", reason="SANDYARD_LIVE_BOHRIUM=1 is not set")
def test_a_live_account_passes_the_conformance_suite(scratch):
    """With a project it also tests snapshots, whose images stay in that project."""
    project = os.environ.get("SANDYARD_LIVE_BOHRIUM_PROJECT")
    config = '[backends.live]\ndriver = "bohrium"\n' + (f"project_id = {int(project)}" if project else "")
    assert passed(run_suite(scratch, config, "", "live", "--yes", "--timeout=3600")) >= 80


@pytest.mark.parametrize("fault", ["dropped", "502-after"])
def test_a_create_with_no_answer_is_found_in_the_list_and_not_sent_again(own, served, front, fault):
    front.spoil(CREATE, **FAULTS[fault])
    with create(own) as box:
        assert (box.exec("echo ok").stdout, len(served.account.list()), front.count(CREATE)) == ("ok\n", 1, 1)
    control = {(each["X-API-KEY"], each["X-PROJECT-ID"]) for _, each in front.requests if "E2b-Sandbox-Id" not in each}
    assert control == {(served.secret, "7")}


def test_a_create_that_is_turned_away_is_not_sent_again(own, front):
    assert "has no network mode none" in refusal(own.client.create, confirm=True).message
    front.spoil(CREATE, **FAULTS["429"])
    info = own.client.connect(refusal(create, own).sandbox_id).info()
    assert (info.failure.category, info.cleanup, front.count(CREATE)) == ("capacity_unavailable", "confirmed", 1)


@pytest.mark.filterwarnings("ignore:the cleanup of")
@pytest.mark.parametrize("crash", [False, True])
def test_a_create_that_the_list_does_not_show_stays_unknown_until_it_does(own, served, front, crash):
    front.hidden, server = True, own.server()
    front.spoil(CREATE, 502, delivered=True, then=server.kill if crash else lambda: None)
    box = own.client.connect(refusal(create, own).sandbox_id)
    eventually(lambda: box.info().cleanup == "unknown")
    assert (len(served.account.list()), front.count(CREATE)) == (1, 1)
    front.hidden = False
    assert box.delete().cleanup == "confirmed"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_command_runs_once_and_a_spoiled_delete_is_confirmed(own, served, front, fault):
    box = create(own)
    front.spoil(WRITE, **FAULTS[fault])
    front.spoil(DELETE, **FAULTS[fault])
    assert ((result := box.exec(COUNTED)).stdout, result.exit_code, box.files.read("n")) == ("x\n", 3, b"x\n")
    assert (box.delete().cleanup, served.account.list(), front.count(DELETE)) == ("confirmed", [], 2)


@pytest.mark.parametrize("raced", [False, True])
async def test_the_quota_is_shown_and_respected(driver, front, raced):
    def fill(line, body):
        front.foreign = front.limit if "/quota/me" in line else front.foreign
        return body

    assert ((can := await driver.capabilities()).max_sandboxes, can.health) == (50, "ok")
    front.foreign, front.rewrite = front.limit * (not raced), fill
    with pytest.raises(BackendError, match="50 of 50") as raised:
        await driver.create("sbx_a", OPEN, None)
    assert (raised.value.failure.category, raised.value.effect) == ("capacity_unavailable", "none")
    assert (front.count(CREATE), (await driver.capabilities()).health) == (raced, "degraded")


async def test_a_create_that_is_made_again_takes_over_the_first_sandbox(driver, front):
    first, second = [await driver.create("sbx_a", OPEN, None) for _ in range(2)]
    assert (second.handle, front.count(CREATE), await driver.delete("sbx_a")) == (first.handle, 1, True)


async def test_a_refusal_under_a_200_is_a_refusal(driver, monkeypatch):
    monkeypatch.setenv("HOSTED_TEST_KEY", "e2b_0123")
    assert "is not accepted" in (await driver.capabilities()).problem.detail


async def test_a_bill_is_final_and_found_on_any_page(driver, front):
    names = {"sbx_a": {"paymentType": 1, "photonCost": 12}, "sbx_b": {}, "sbx_c": {"cost": "0.25"}}
    for name, charge in names.items():
        front.charge = charge
        await driver.create(name, OPEN, None)
    assert (await driver.owned(), await driver.billing.bill("sbx_a")) == ([*names], None)
    assert [await driver.delete(name) for name in names] == [True] * 3
    assert [await driver.billing.bill(name) for name in names] == [(12, "photons"), None, (Decimal("0.25"), "CNY")]


@pytest.mark.parametrize(
    ("row", "amount"),
    [
        ({"paymentType": 1, "photonCost": 0, "cost": 9}, (0, "photons")),
        ({"paymentType": 1, "cost": 9}, (9, "photons")),
        ({"paymentType": 0, "cost": 0, "photonCost": 9}, (0, "CNY")),
        ({"cost": 0.1}, (Decimal("0.1"), "CNY")),
        ({"paymentType": 1, "cost": ""}, None),
        ({"photonCost": 9}, None),
        ({"paymentType": 2, "cost": 9}, None),
    ],
)
def test_a_cost_row_has_its_own_unit_and_no_figure_is_not_zero(row, amount):
    assert Charge.model_validate(row).amount() == amount


async def test_only_the_templates_that_are_ready_and_plain_are_offered(driver, front, scratch):
    front.templates |= {
        "mine": StoredTemplate(),
        "slow": StoredTemplate(delay=1),
        "broken": StoredTemplate(state="FAILED"),
        "odd/../name": StoredTemplate(),
        f"sandyard-{'0' * 20}": StoredTemplate(),
    }
    can = await driver.capabilities()
    assert can.templates == ["base", "mine", "sdbxagent"]
    assert (can.max_limits.cpus, can.max_limits.memory, can.max_limits.disk) == (4, 8 * GIB, 80 * GIB)
    del front.templates["mine"]
    assert (await driver.capabilities(refresh=True)).templates == ["base", "sdbxagent", "slow"]
    front.spoil(r"^GET \S*/templates ", 403, delivered=False)
    can = await driver.capabilities(refresh=True)
    assert (can.health, can.templates) == ("degraded", ["base", "sdbxagent", "slow"])
    async with driving(front, scratch, templates=["scicomp-4090"]) as stated:
        assert (await stated.capabilities()).templates == ["base", "scicomp-4090"]


def test_a_template_of_the_account_starts_at_a_stated_size_with_its_own_image(own, served, front):
    with served.account.create() as source:
        source.files.write("/tmp/mark", "mine")
        front.images["registry.invalid/mine:1"] = source.snapshot().id
    front.templates["mine"] = StoredTemplate("registry.invalid/mine:1")
    own.client.backends(refresh=True)
    with create(own, template="mine", cpus=2, memory="4G") as box:
        assert (box.files.read("/tmp/mark"), box.latest.limits.cpus) == (b"mine", 2)
        assert box.report(canaries=False).handle["template"] == "d-image-replace-c2-m4"
    error = refusal(create, own, memory="3G")
    assert ("cpus 2 with memory 4 GiB" in error.message, front.count(CREATE)) == (True, 1)


PROFILES = [Template(name=f"p{cpus}", sku_name=f"c{cpus}_m{2 * cpus}_cpu") for cpus in (1, 2, 4)]


@pytest.mark.parametrize(
    ("sku", "stated", "template", "cpus"),
    [
        ("c2_m4_cpu", {}, "own", None),
        ("c2_m4_cpu", {"cpus": 2}, "own", 2),
        ("c2_m4_cpu", {"memory": "2G"}, "p1", 1),
        ("c2_m4_cpu", {"cpus": 1.5, "limits": "best_effort"}, "own", 2),
        ("c1_m2_cpu", {"memory": "5G", "limits": "best_effort"}, "p4", 4),
        ("c1_m2_cpu", {"cpus": 64, "limits": "best_effort"}, "p4", 4),
        (GPU_SKU, {"cpus": 2, "limits": "best_effort"}, "own", None),
    ],
)
def test_a_size_is_the_stated_one_or_for_best_effort_the_nearest(sku, stated, template, cpus):
    chosen = choose(SandboxRequest(**stated), Template(name="own", image=USUAL_IMAGE, sku_name=sku), PROFILES)
    assert chosen == Choice(template, None if template == "own" else USUAL_IMAGE, cpus and Size(cpus, 2 * cpus * GIB))


@pytest.mark.parametrize("stated", [{"cpus": 0.5}, {"cpus": 2, "memory": "2G"}, {"disk": "1G"}, {"disk": "40.5G"}])
async def test_a_size_that_bohrium_lacks_is_refused_before_anything_is_made(driver, front, stated):
    with pytest.raises(BackendError, match=r"exactly that size|whole GiB") as raised:
        await driver.create("sbx_a", request := SandboxRequest(network="open", **stated), None)
    assert (raised.value.effect, front.count(CREATE)) == ("none", 0)
    can = await driver.capabilities()
    outcomes = [judge(each, "b", "bohrium", can, ResolvedSources()).outcome for each in (request, FOUR_CPUS)]
    assert outcomes == ["unsuitable", "eligible"]


@pytest.mark.long
async def test_a_sandbox_that_is_smaller_than_its_sku_fails(driver, front):
    front.rewrite = lambda line, body: body | {"cpuCount": 1} if "cpuCount" in (body or ()) else body
    with pytest.raises(BackendError, match="reports 1 CPUs") as raised:
        await driver.create("sbx_a", SandboxRequest(network="open", cpus=4), None)
    assert (raised.value.effect, await driver.delete("sbx_a")) == ("applied", True)


@pytest.mark.parametrize("on_end", ["keep", pytest.param("delete", marks=pytest.mark.long)])
def test_a_sandbox_that_somebody_else_made_is_attached(own, served, front, on_end):
    with served.account.create(ttl="10m") as theirs:
        theirs.files.write("/tmp/notes", "mine")
        with own.client.attach("bohrium", theirs.id, confirm=True, ttl="5m", on_end=on_end) as box:
            assert (box.exec("cat /tmp/notes").stdout, box.latest.network) == ("mine", "open")
            assert [refusal(box.snapshot).subtype, refusal(box.storage.resize, "40G").subtype] == ["no_capability"] * 2
        assert theirs.info().state == {"keep": "ready", "delete": "deleted"}[on_end]


def test_a_snapshot_has_the_files_and_the_grown_disk_and_its_template_goes_with_it(own, front):
    with create(own, disk="31G") as box:
        box.files.write("notes", "saved")
        snapshot = box.snapshot(confirm=True)
    with create(own, snapshot=snapshot.id) as copy:
        assert (copy.files.read("notes"), copy.latest.limits.disk, len(front.private)) == (b"saved", 31 * GIB, 1)
    own.client.snapshots.delete(snapshot.id)
    eventually(lambda: front.private == {})
