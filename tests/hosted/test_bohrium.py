"""The driver `bohrium`, through the official E2B SDK, against our own E2B API behind a stand-in for the rest."""

from decimal import Decimal

import pytest

from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.e2b.bohrium import BohriumDriver, BohriumOptions, Charge
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually
from support.e2b import CREATE, DELETE, WRITE, Bohrium, conformance, customer, provider
from support.harness import refusal
from support.hosted import COUNTED, FAULTS, conforms, table

# Our own API's `open` is a gateway, so its sandboxes have only a loopback.
NOT_AT_OUR_API = "--known-failure=test_network_open_has_more_than_loopback"
OPEN = SandboxRequest(network="open")


@pytest.fixture(scope="module")
def served(new_home, session_scratch, host):
    if not host["users"]:
        pytest.skip("this user has no subordinate IDs")
    with provider(new_home, session_scratch / "bohrium-provider") as made:
        yield made


@pytest.fixture(scope="module")
def own(served, new_home, session_scratch):
    config = table("bohrium", (front := Bohrium(served.port)).url, "list_delay = 0.2\nproject_id = 7")
    with customer(new_home, session_scratch / "bohrium-customer", served, front, config) as made:
        made.front = front
        yield made


@pytest.fixture
def front(own, served):
    with own.front.afresh() as made:
        yield made
    made.foreign, made.hidden = 0, False
    eventually(lambda: served.account.list() == [])


@pytest.fixture
async def driver(front, scratch):
    options = BohriumOptions(url=front.url, api_key_env="HOSTED_TEST_KEY")
    yield (made := BohriumDriver(Installation(scratch.name, scratch, scratch), options))
    await made.close()


def create(own, **request):
    return own.client.create(network="open", confirm=True, **request)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_it_passes_the_conformance_suite(served, scratch):
    with Bohrium(served.port) as front:
        arguments = "--timeout=800", "-m", "not heavy", NOT_AT_OUR_API
        assert conforms(conformance(scratch, table("bohrium", front.url), served, "bohrium", *arguments)) >= 80
    assert served.account.list() == []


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
    assert (await driver.owned(), await driver.bill("sbx_a")) == ([*names], None)
    assert [await driver.delete(name) for name in names] == [True] * 3
    assert [await driver.bill(name) for name in names] == [(12, "photons"), None, (Decimal("0.25"), "CNY")]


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
