"""Attaching a sandbox that somebody else made at a provider with E2B's protocol."""

import time
from datetime import datetime, timedelta

import pytest

from sandyard.testing.target import commands_in, eventually, sleeper
from support.e2b import CONNECT, DELETE, JOIN, START, UPLOAD, Front, customer
from support.harness import refusal
from support.hosted import FAULTS, table

pytestmark = pytest.mark.matrix

TIMEOUT = r"^POST \S*/timeout"


@pytest.fixture(scope="module")
def own(served, new_home, module_scratch):
    front = Front(served.port)
    with customer(new_home, module_scratch / "attach-customer", served, front, table("e2b", front.url)) as made:
        made.front = front
        yield made


@pytest.fixture
def front(own):
    with own.front.afresh() as made:
        yield made


@pytest.fixture
def theirs(served, front):
    with served.account.create(ttl="10m") as made:
        yield made


def attach(own, there, **options):
    return own.client.attach("e2b", there.id, **{"confirm": True, "ttl": "5m"} | options)


def described(front, change):
    front.rewrite = lambda line, body: change(body) if line.startswith("GET /sandboxes/") else body


def traces(there):
    """What is left of a guest, once envd's own command for it has gone."""
    files = there.exec("ls -d /var/lib/sandyard-guest*", user="root").stdout.split()
    return files + [line for line in commands_in(there) if "./guest" in line]


def test_it_is_used_and_then_left_with_its_files_processes_and_deadline(own, theirs, front):
    theirs.files.write("/tmp/notes", "mine")
    theirs.spawn(kept := sleeper())
    deadline = theirs.latest.expires_at
    box = attach(own, theirs)
    assert (box.latest.network, box.latest.limits.memory) == ("none", theirs.latest.limits.memory)
    assert box.exec(f"cat /tmp/notes; setsid {(ours := sleeper())} >/dev/null 2>&1 &").stdout == "mine"
    assert [refusal(call).subtype for call in (box.stop, box.pause, box.snapshot)] == ["no_capability"] * 3
    assert box.delete().cleanup == "confirmed"
    eventually(lambda: traces(theirs) == [])
    running = "\n".join(commands_in(theirs))
    assert (kept in running, ours in running, theirs.info().expires_at) == (True, False, deadline)
    assert [front.count(call) for call in (TIMEOUT, CONNECT, DELETE)] == [0, 0, 0]


def test_the_providers_deadline_only_moves_later_and_extensions_open_no_connections(own, theirs, front):
    with attach(own, theirs, ttl="20m") as box:
        assert theirs.info().expires_at >= box.latest.expires_at
        joins = front.count(JOIN)
        deadline = box.extend("30m", confirm=True).expires_at
        assert (theirs.info().expires_at >= deadline, front.count(JOIN)) == (True, joins)
        assert refusal(box.extend, "2h", confirm=True).subtype == "cannot_extend"
    assert theirs.info().expires_at >= deadline


def test_what_cannot_be_attached_is_refused_and_a_paused_one_is_not_woken(own, served, theirs, front):
    theirs.pause()
    with served.account.create(labels={"sandyard.sandbox": "sbx_of_another"}) as made:
        for native_id, subtype, words in [
            (theirs.id, "not_attachable", "it is paused"),
            (made.id, "not_attachable", "Sandyard made it"),
            ("absent", "resource_not_found", "nothing named"),
            (f"x/../{theirs.id}", "resource_not_found", "nothing named"),
        ]:
            error = refusal(own.client.attach, "e2b", native_id, confirm=True)
            assert (error.subtype, words in error.message) == (subtype, True), error.message
    assert (theirs.info().state, front.count(CONNECT), front.count(r"\.\.")) == ("paused", 0, 0)


@pytest.mark.long
def test_one_that_its_owner_pauses_is_given_up_and_neither_woken_nor_deleted(own, theirs, front):
    box = attach(own, theirs)
    theirs.pause()
    front.cut_streams()
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, "was paused or ended" in box.latest.failure.message) == ("failed", True)
    assert (theirs.info().state, front.count(CONNECT)) == ("paused", 0)


@pytest.mark.long
@pytest.mark.parametrize(("on_end", "state"), [("keep", "ready"), ("delete", "deleted")])
def test_its_ttl_ends_its_commands_with_the_server_dead_and_deletes_it_only_if_asked(own, theirs, on_end, state):
    box = attach(own, theirs, ttl=4, on_end=on_end)
    box.spawn(command := sleeper())
    own.server().kill()
    eventually(lambda: command not in "\n".join(commands_in(theirs)))
    eventually(lambda: box.info().cleanup == "confirmed")
    assert box.latest.state == "expired"
    eventually(lambda: theirs.info().state == state)


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_attach_leaves_one_guest_and_then_none(own, theirs, front, fault):
    for call in (UPLOAD, START, JOIN, TIMEOUT):
        front.spoil(call, **FAULTS[fault])
    with attach(own, theirs, ttl="20m") as box:
        assert box.exec("echo ok").stdout == "ok\n"
    eventually(lambda: traces(theirs) == [])


@pytest.mark.long
def test_one_with_no_timeout_is_given_none(own, theirs, front):
    described(front, lambda body: body | {"endAt": None})
    attach(own, theirs, ttl="20m").delete()
    described(front, lambda body: body | {"endAt": None, "envdAccessToken": None})
    error = refusal(attach, own, theirs)
    assert ("only with a new timeout" in error.message, error.subtype) == (True, "not_attachable")
    assert all(each.cleanup == "confirmed" for each in own.client.list(include_ended=True))
    assert (front.count(TIMEOUT), front.count(CONNECT)) == (0, 0)


@pytest.mark.long
def test_a_token_that_only_connect_gives_is_asked_for_with_the_time_that_is_left(own, theirs, front):
    deadline = theirs.latest.expires_at
    described(front, lambda body: body | {"envdAccessToken": None})
    attach(own, theirs).delete()
    assert (front.count(CONNECT) > 0, theirs.info().expires_at >= deadline) == (True, True)


@pytest.mark.long
def test_a_clock_that_is_ahead_of_the_providers_does_not_shorten_it(own, theirs, front):
    def earlier(body):
        return body | {"endAt": (datetime.fromisoformat(body["endAt"]) - timedelta(minutes=8)).isoformat()}

    described(front, earlier)
    deadline = theirs.latest.expires_at
    with attach(own, theirs, ttl="5m"):
        assert theirs.info().expires_at >= deadline > datetime.fromtimestamp(time.time() + 400, deadline.tzinfo)


@pytest.mark.long
def test_one_that_may_reach_some_hosts_counts_as_open(own, served, front):
    with served.account.create(network="restricted", allow=["example.invalid"]) as there, attach(own, there) as box:
        assert box.latest.network == "open"
