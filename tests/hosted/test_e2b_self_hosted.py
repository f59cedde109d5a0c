"""The driver `e2b` at a self-hosted E2B, which lacks the newer routes and cannot deduplicate a create."""

import pytest

from sandyard.backends.contract import BackendError, Ended, Installation
from sandyard.backends.e2b.driver import E2bDriver, E2bOptions
from sandyard.backends.registry import capabilities_of
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually
from support.e2b import CREATE, SelfHosted, customer
from support.harness import refusal
from support.hosted import FAULTS, table

pytestmark = pytest.mark.matrix


@pytest.fixture
def front(served):
    with SelfHosted(served.port) as made:
        yield made
    eventually(lambda: served.account.list() == [])


@pytest.fixture
async def drivers(front, served, scratch, monkeypatch):
    """Each is another server's, of one installation."""
    monkeypatch.setenv("HOSTED_TEST_KEY", served.secret)
    made = []

    def make(**options):
        options = E2bOptions(url=front.url, api_key_env="HOSTED_TEST_KEY", **options)
        made.append(E2bDriver(Installation(scratch.name, scratch, scratch), options))
        return made[-1]

    yield make
    for each in made:
        await each.close()


async def test_a_sandbox_is_made_listed_resumed_and_deleted(drivers, served):
    instance = await drivers().create("sbx_a", SandboxRequest(), None)
    [there] = served.account.list()
    assert (there.network, "sandyard.e2b.public" in there.labels) == ("none", False)
    assert ((await drivers().capabilities()).problem, await drivers().owned()) == (None, ["sbx_a"])
    served.account.connect(there.id).pause()
    assert isinstance(await drivers().find("sbx_a"), Ended)
    instance = await drivers().stopping.resume("sbx_a", SandboxRequest(), instance)
    assert (await drivers().connect("sbx_a", instance)).boot_id
    assert (await drivers().create("sbx_a", SandboxRequest(), None)).handle == instance.handle
    assert await drivers().delete("sbx_a")


@pytest.mark.parametrize(("fault", "sent"), [("dropped", 1), ("502-after", 1), ("429", 2)])
async def test_a_create_is_sent_again_only_if_it_was_plainly_refused(drivers, served, front, fault, sent):
    front.spoil(CREATE, **FAULTS[fault])
    await (driver := drivers()).create("sbx_a", SandboxRequest(), None)
    assert (len(served.account.list()), front.count(CREATE), await driver.delete("sbx_a")) == (1, sent, True)


async def test_a_create_that_never_shows_in_the_list_has_an_unknown_effect(drivers, front):
    front.spoil(CREATE, **FAULTS["502-before"])
    with pytest.raises(BackendError, match="502") as raised:
        await drivers(list_delay=0.1).create("sbx_a", SandboxRequest(), None)
    assert (raised.value.effect, front.count(CREATE)) == ("unknown", 1)


@pytest.mark.parametrize(("status", "words"), [(404, "no route that creates"), (403, "is not accepted")])
async def test_the_probe_fails_where_the_list_works_and_no_create_would(drivers, front, status, words):
    front.spoil("^POST /sandboxes ", status, delivered=False)
    assert words in (await drivers().capabilities()).problem.detail


async def test_the_probe_says_what_the_service_lacks_and_makes_nothing(drivers, served):
    before = served.account.list(include_ended=True)
    can = await drivers().capabilities()
    assert (can.health, "older routes" in can.checks[-1].detail) == ("ok", True)
    can = await drivers(cpus=1).capabilities()
    assert (can.health, "its template's size" in can.checks[-1].detail) == ("degraded", True)
    assert served.account.list(include_ended=True) == before


async def test_stop_and_snapshots_are_offered_only_with_their_routes(drivers, front):
    async def offered(**options):
        can = await capabilities_of(drivers(**options))
        return can.problem, can.stop, can.snapshots

    assert (await offered(), await offered(stop=False)) == ((None, True, True), (None, False, True))
    front.spoil("^GET /snapshots", 404, delivered=False)
    assert await offered() == (None, True, False)
    front.spoil(r"^POST \S*/pause", 404, delivered=False)
    assert await offered() == (None, False, False)


@pytest.mark.long
async def test_a_size_comes_from_the_teams_list_or_the_config_and_is_read_back(drivers):
    driver = drivers(sizes=["large", "absent", {"template": "base", "cpus": 1, "memory": "384M"}])
    can = await driver.capabilities()
    assert (can.max_limits.cpus, can.max_limits.memory, "size absent has" in can.checks[-1].detail) == (
        2,
        1 << 30,
        True,
    )
    assert (await driver.create("sbx_a", SandboxRequest(cpus=2), None)).limits.memory == 1 << 30
    with pytest.raises(BackendError, match="gave it 1 CPUs and 256 MiB"):
        await driver.create("sbx_b", SandboxRequest(memory="384M"), None)
    assert (await driver.delete("sbx_a"), await driver.delete("sbx_b")) == (True, True)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:the cleanup of")
def test_a_server_that_crashes_during_a_create_does_not_send_it_again(served, new_home, scratch):
    front = SelfHosted(served.port)
    with customer(new_home, scratch / "customer", served, front, table("e2b", front.url)) as own:
        front.hidden = True
        front.spoil(CREATE, 502, delivered=True, then=own.server().kill)
        box = own.client.connect(refusal(own.client.create, confirm=True).sandbox_id)
        eventually(lambda: box.info().cleanup == "unknown")
        assert (len(served.account.list()), front.count(CREATE)) == (1, 1)
        front.hidden = False
        assert (box.delete().cleanup, served.account.list()) == ("confirmed", [])
