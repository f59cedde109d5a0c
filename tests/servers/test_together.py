"""Two servers on one PostgreSQL, both up: a client can call either."""

import os
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest
import trustme

from sandyard import Client, SandyardError
from sandyard.testing.images import Member, tar_of
from sandyard.testing.target import eventually
from support.faults import FaultyBackend
from support.harness import refusal
from support.servers import two_servers

pytestmark = pytest.mark.engines

CONFIG = """
[tenants.small]
max_sandboxes = 10
[backends.local]
driver = "local"
[backends.single]
driver = "local"
max_sandboxes = 1
"""


@pytest.fixture(scope="module")
def roaming(module_scratch):
    return FaultyBackend(module_scratch, "roaming", {"driver": "roaming", "max_sandboxes": 1})


@pytest.fixture(scope="module")
def servers(module_scratch, postgres, roaming):
    with two_servers(module_scratch / "together", postgres.new_database(), CONFIG + roaming.table) as both:
        yield both


def test_a_host_bound_sandbox_is_used_through_either_and_served_by_its_own(servers):
    first, second = servers
    box = second.client.connect(first.client.create(name="bound").id)
    box.files.write(name := "a b/%2e?\udcff#", data := os.urandom(3 << 20))
    assert (box.files.read(name), second.client.connect("bound").exec("exit 3").exit_code) == (data, 3)
    process = box.spawn("read word; echo $word")
    process.write(b"heard\n")
    assert process.wait().stdout == "heard\n"
    assert [box.stop().state, box.resume().state] == ["stopped", "ready"]
    assert refusal(box.files.read, "missing").code == "NOT_FOUND"
    assert [server.own.folder_of(box).exists() for server in servers] == [True, False]
    assert second.own.cli("exec", "--tenant", "acme", "bound", "--", "echo", "hi").stdout == "hi\n"
    with Client(second.url, second.admin.keys.create(tenant="other", role="agent").key) as stranger:
        assert refusal(stranger.connect, box.id).code == "NOT_FOUND"
    assert (box.delete().cleanup, first.own.folder_of(box).exists()) == ("confirmed", False)


def test_one_request_id_on_both_at_once_has_one_effect(servers):
    with ThreadPoolExecutor(8) as pool:
        boxes = list(pool.map(lambda server: server.client.create(request_id="one-box"), servers * 4))
        assert (len({box.id for box in boxes}), {box.latest.state for box in boxes}) == (1, {"ready"})
        list(pool.map(lambda box: box.exec("echo x >> lines", request_id="one-line"), boxes))
    assert boxes[0].files.read_text("lines") == "x\n"
    boxes[1].delete()


def test_one_import_on_both_at_once_is_answered_twice(servers):
    archive = tar_of(Member("file", os.urandom(1 << 20)))
    with ThreadPoolExecutor(2) as pool:
        made = pool.map(lambda each: each.client.images.import_(BytesIO(archive), "twin", request_id="twin"), servers)
        assert sorted(info.replayed for info in made) == [False, True]


def test_a_quota_is_exact_across_them_and_either_deletes_all(servers):
    key = servers[0].admin.keys.create(tenant="small", role="agent").key

    def create(client):
        try:
            return client.create().latest.state
        except SandyardError as error:
            return error.code

    with Client(servers[0].url, key) as first, Client(servers[1].url, key) as second, ThreadPoolExecutor(40) as pool:
        assert sorted(pool.map(create, [first, second] * 20)) == ["QUOTA_EXCEEDED"] * 30 + ["ready"] * 10
        first.delete_all(everything=True)
        boxes = [client.create() for client in (first, second)]
        assert [info.cleanup for info in second.delete_all(everything=True)] == ["confirmed"] * 2
    assert [server.own.folder_of(box).exists() for server, box in zip(servers, boxes, strict=True)] == [False] * 2


def test_places_are_shared_unless_each_host_has_its_own(servers):
    first, second = (server.client for server in servers)
    assert [each.per_server for each in first.backends()] == [True, True, False]
    with first.create(backend="single"), second.create(backend="single"):
        assert refusal(second.create, backend="single").subtype == "capacity_unavailable"
    with first.create(backend="roaming"):
        waiting = second.create(backend="roaming", queue_timeout=60, wait=False)
        assert first.connect(waiting.id).latest.state == "requested"
    waiting.wait_ready()
    waiting.delete()


def test_keys_secrets_and_events_reach_the_other(servers, scratch):
    first, second = servers
    for value in ("one", "three"):
        (scratch / "word").write_text(value)
        first.client.secrets.set("WORD", from_file=scratch / "word")
        with second.client.create(secrets=["WORD"]) as box:
            assert box.exec("wc -c < /run/secrets/WORD").stdout == f"{len(value)}\n"
    made = first.admin.keys.create(tenant="acme", role="agent")
    with Client(second.url, made.key) as client, ThreadPoolExecutor(1) as pool:
        box = client.create(task_id="watched")
        history = first.client.history(task_id="watched", follow=True)
        ended = pool.submit(next, (event for event in history if event.state == "deleted"))
        stream = box.spawn("echo first; sleep 600").stream()
        assert next(stream).data == b"first\n"
        first.admin.keys.revoke(made.id)
        assert (refusal(client.list).subtype, refusal(next, stream).code) == ("key_revoked", "UNAUTHENTICATED")
        second.client.connect(box.id).delete()
        assert ended.result(30).sandbox_id == box.id


def test_snapshots_datasets_and_volumes_work_through_the_other(servers, scratch):
    first, second = (server.client for server in servers)
    with first.create() as box:
        box.files.write("kept", "yes")
        snapshot = box.snapshot()
    with second.create(snapshot=snapshot.id) as box:
        assert (box.files.read_text("kept"), servers[1].own.folder_of(box).exists()) == ("yes", True)
    (scratch / "data").mkdir()
    (scratch / "data/a").write_text("1")
    first.datasets.create("figures", scratch / "data")
    first.volumes.create("near")
    second.volumes.create("far")
    box = second.create(datasets=["figures:/data:write"], volumes=["near:/near:write"])
    box.exec("cat /data/a /data/a > /data/b", check=True)
    assert box.delete(commit=True).produced_version == 2
    second.datasets.download("figures", scratch / "back")
    assert (scratch / "back/b").read_text() == "11"
    assert refusal(second.create, volumes=["near:/a:read", "far:/b:read"]).subtype == "other_node"


def test_a_stranger_cannot_pass_for_a_server(servers):
    def status(path, **headers):
        with pytest.raises(urllib.error.HTTPError) as raised:
            urllib.request.urlopen(urllib.request.Request(servers[0].url + path, headers=headers))
        return raised.value.code

    with servers[0].client.create() as box:
        box.snapshot()
    blob, key = next(servers[0].own.home.glob("images/blobs/*")).name, f"Bearer {servers[0].client.api_key}"
    assert [status("/v1/keys", **{"Sandyard-Peer": claim}) for claim in ("", "1 root 00", "\xff")] == [401] * 3
    assert status(f"/peer/blobs/sha256:{blob}", Authorization=key) == 404


def test_each_mistake_in_joining_is_named(servers, own, postgres):
    def complaint(database):
        done = own.cli("serve", env={"SANDYARD_DATABASE": database})
        assert (done.returncode != 0, "w0rd" in done.stderr) == (True, False)
        return done.stderr

    assert "postgresql://USER@HOST/NAME" in complaint("mysql://db/x")
    assert '"absent" does not exist' in complaint(postgres.url("absent"))
    assert "the same secrets.key" in complaint(servers[0].database)
    assert "belongs to another database" in complaint(postgres.new_database())
    assert "w0rd" not in (own.home / "store/node.json").read_text()
    (own.home / "store/node.json").unlink()
    own.client.keys.create(role="viewer")
    assert "has keys in a database of its own" in complaint(servers[0].database)


def test_they_trust_each_others_own_certificates(scratch, postgres):
    trustme.CA().issue_cert("sandyard.example").private_key_and_cert_chain_pem.write_to_path(scratch / "both.pem")
    with two_servers(scratch, postgres.new_database(), flags=("--tls-cert", scratch / "both.pem")) as (first, second):
        assert second.admin.connect(first.admin.create().id).exec("echo hi").stdout == "hi\n"


def test_a_pool_holds_its_place_until_a_request_on_the_other_server_waits_for_it(servers, roaming):
    first, second = servers
    before = (config := first.own.home / "config.toml").read_text()
    config.write_text(before + '[pools.one]\nsize = 1\nbackend = "roaming"\n')
    try:
        eventually(lambda: first.admin.pools()[0].ready)
        assert refusal(second.client.create, backend="roaming").subtype == "capacity_unavailable"
        with second.client.create(backend="roaming", queue_timeout=60) as box:
            assert roaming.sandboxes() == [box.id]
        eventually(lambda: first.admin.pools()[0].ready)
        with first.client.create(backend="roaming") as box:
            assert (box.latest.pool, second.client.connect(box.id).exec("echo hi").stdout) == ("one", "hi\n")
    finally:
        config.write_text(before)
        eventually(lambda: not first.admin.pools() and not roaming.sandboxes())
