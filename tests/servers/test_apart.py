"""Two servers on one PostgreSQL, while one of the three is down."""

import http.client
import shutil
import signal
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard.testing.target import eventually
from support.faults import FaultyBackend
from support.harness import refusal
from support.postgres import PASSWORD, running_postgres
from support.relay import relay_to
from support.servers import LEASE, Server, two_servers

pytestmark = pytest.mark.engines

COUNT = "echo once >> runs; i=0; while [ ! -e enough ]; do echo $((i += 1)); sleep 0.02; done; exit 3"


@pytest.fixture
def roaming(scratch):
    return FaultyBackend(scratch, "roaming", {"driver": "roaming", "claims": {"ports": True}})


@pytest.fixture
def servers(scratch, postgres, roaming):
    with two_servers(scratch, postgres.new_database(), roaming.table + '[backends.local]\ndriver = "local"') as both:
        yield both


def takeovers(box):
    return [event.message for event in box.events() if event.type == "takeover"]


def answers(url):
    try:
        return urllib.request.urlopen(url, timeout=10).status == 200
    except OSError:
        return False


def serving(box):
    process = box.spawn("python3 -um http.server -b 127.0.0.1 0")
    url = box.ports.expose(int(next(process.stream()).data.split()[5]), public=True).url
    assert answers(url)
    return process, url


def test_a_killed_servers_streams_creates_and_clocks_go_on_in_the_other(servers, roaming):
    first, second = servers
    box, idle = first.client.create(), first.client.create(idle_timeout=LEASE + 2)
    process = box.spawn(COUNT)
    head = next(process.stream())
    passed_on = second.client.connect(box.id).process(process.id).stream()
    whole = next(passed_on).data
    roaming.next("create", "hang")
    starting = first.client.create(wait=False)
    eventually(lambda: starting.id in roaming.calls("create"))
    first.kill()

    box = second.client.connect(box.id)
    box.files.write("enough", "")
    rest = b"".join(chunk.data for chunk in box.process(process.id).stream(cursor=head.cursor))
    whole += b"".join(chunk.data for chunk in passed_on)
    assert head.data + rest == whole == b"".join(b"%d\n" % (line + 1) for line in range(whole.count(b"\n")))
    assert (box.process(process.id).wait().exit_code, box.files.read_text("runs")) == (3, "once\n")
    assert takeovers(box) == [f"served by {second.name} now, since {first.name} is down"]
    # Nobody asks for these two.
    states = {box.id: "ready", starting.id: "ready", idle.id: "expired"}
    eventually(lambda: {info.id: info.state for info in second.client.list(include_ended=True)} == states)
    eventually(lambda: roaming.sandboxes() == sorted([box.id, starting.id]))


def test_a_frozen_server_loses_its_leases_and_undoes_nothing_when_it_wakes(servers, roaming):
    first, second = servers
    box = first.client.create()
    box.exec("true")
    roaming.next("stop", "hang")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(box.stop)
        eventually(lambda: roaming.calls("stop"))
        first.process.send_signal(signal.SIGSTOP)
        try:
            there = second.client.connect(box.id)
            assert there.resume().usable
            process = there.spawn(COUNT)
        finally:
            first.process.send_signal(signal.SIGCONT)
    assert box.exec("echo awake").stdout == "awake\n"
    roaming.release()
    box.files.write("enough", "")
    assert (box.process(process.id).wait().exit_code, box.info().state, len(takeovers(box))) == (3, "ready", 1)
    assert [event.state for event in box.events() if event.type == "state"].count("stopped") == 1


def test_a_server_that_is_stopped_hands_its_previews_over(servers):
    first, second = servers
    box = first.client.create()
    _, url = serving(second.client.connect(box.id))
    first.stop()
    assert eventually(second.client.connect(box.id).ports.list)[0].url == url
    assert answers(url)


def test_a_host_bound_sandbox_is_judged_by_no_other(servers, monkeypatch):
    monkeypatch.setattr("sandyard.client._sync.transport.RETRY_DELAYS", (0,))
    first, second = servers
    kept = first.client.create(backend="local", request_id="kept")
    brief = first.client.create(backend="local", ttl=LEASE, labels={"is": "brief"})
    there = second.client.connect(kept.id)
    snapshot = kept.snapshot()
    assert refusal(second.admin.forget_node, first.name).subtype == "node_alive"
    first.kill()
    eventually(lambda: f"{first.name}  down" in second.own.cli("server", "status").stdout)
    errors = refusal(there.exec, "true"), refusal(there.info), refusal(there.delete)
    assert {(error.subtype, error.effect, first.name in error.message) for error in errors} == {
        ("node_unreachable", "none", True)
    }
    assert f"start the server {first.name}" in refusal(second.client.create, snapshot=snapshot.id).message
    assert [info.state for info in second.client.list()] == ["ready", "ready"]
    assert refusal(second.client.create, backend="local", request_id="kept").sandbox_id == kept.id
    assert [info.cleanup for info in second.client.delete_all(labels={"is": "brief"})] == ["pending"]
    assert "one of several" in first.own.cli("list", env={"PGPASSWORD": PASSWORD}).stderr
    first.start()
    assert there.exec("echo back").stdout == "back\n"
    eventually(lambda: second.client.connect(brief.id).latest.cleanup == "confirmed")

    kept.stop()
    first.stop()
    assert second.own.cli("server", "forget", first.name).returncode == 10
    assert second.own.cli("server", "forget", first.name, "--yes").returncode == 0
    assert (there.info().state, there.latest.cleanup) == ("failed", "confirmed")
    assert "not seen" in there.events()[-1].message
    assert [node.name for node in second.admin.server_status().nodes] == [second.name]
    assert "was given up" in first.own.cli("serve", "--database", first.database).stderr
    first.forgotten = True


def test_a_restart_of_the_database_moves_and_loses_nothing(scratch, roaming):
    with running_postgres() as postgres, two_servers(scratch, postgres.new_database(), roaming.table) as servers:
        boxes = [server.client.create() for server in servers]
        processes = [box.spawn("sleep 1; echo done") for box in boxes]
        postgres.crash()
        with ThreadPoolExecutor(1) as pool:
            during = pool.submit(servers[1].client.create)
            time.sleep(LEASE + 1)
            postgres.start()
            assert during.result().latest.usable
        assert [process.wait().stdout for process in processes] == ["done\n"] * 2
        assert ([takeovers(box) for box in boxes], len(roaming.calls("create"))) == ([[], []], 3)


def test_a_server_that_is_cut_off_from_the_database_fails_closed(servers, postgres):
    first, second = servers
    with relay_to(("127.0.0.1", postgres.port)) as relay:
        first.stop()
        through = postgres.url(first.database.rpartition("/")[2], relay.server_address[1])
        first.command[first.command.index(first.database)] = through
        first.start()
        box = first.client.create()
        process, url = serving(box)
        output = f"{first.url}/v1/sandboxes/{box.id}/processes/{process.id}/output?follow=true"
        key = {"Authorization": f"Bearer {first.client.api_key}"}
        stream = urllib.request.urlopen(urllib.request.Request(output, headers=key))
        relay.spoil(b"COMMIT", then_refuse=True)
        with pytest.raises(http.client.IncompleteRead):
            stream.read()
        there = second.client.connect(box.id)
        assert len(takeovers(there)) == 1
        for preview in there.ports.list():
            there.ports.close(preview.port)
        assert not answers(url)
        relay.refusing = False
        assert (box.exec("echo back").stdout, answers(url)) == ("back\n", False)
        first.stop()
        first.command[first.command.index(through)] = first.database


def test_a_copy_of_a_home_displaces_its_server(servers, scratch):
    first = servers[0]
    copy = Server(scratch / "copy", first.database, "", (first.own.home / "secrets.key").read_bytes())
    shutil.copytree(first.own.home / "store", copy.own.home / "store")
    copy.start()
    try:
        first.process.wait(30)
    finally:
        copy.stop()
    assert "a copy of this home" in first.errors()[0]
    (first.own.home / "served.log").write_text("")
