"""Warm pools, on real sandboxes and on a backend that misbehaves."""

import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from sandyard import Client
from sandyard.testing.target import eventually
from support.harness import cgroups_of, refusal


def waiting(own):
    """All that the local backend has, less what any caller has."""
    folder, claimed = own.home / "local/sandboxes", {info.id for info in own.client.list(include_ended=True)}
    return {path.name for path in folder.glob("sbx-*")} - claimed


def await_ready(own, *counts):
    eventually(lambda: [pool.ready for pool in own.client.pools()] == [*counts])


def test_a_pool_serves_the_requests_that_it_fits_once_each_and_bills_from_the_claim(own):
    table = 'backends.local = { driver = "local", price = { per_hour = "3600", unit = "USD" } }\n'
    table += "tenants.other = { verified = true, billing_enrolled = true }\n"
    own.configure(table + "pools.plain.size = 3\n")
    assert "accept_cost = true" in eventually(lambda: own.client.pools()[0].problem)
    assert not next(check for check in own.client.doctor().checks if check.name == "pool plain").ok
    own.configure(table + "pools.plain = { size = 3, accept_cost = true }\n")
    await_ready(own, 3)
    spares = waiting(own)
    assert len(spares) == 3 and not own.client.list(include_ended=True) and not own.client.usage().items
    assert own.cli("pools").stdout.splitlines()[1].split() == ["plain", "local", "3", "of", "3", "-"]

    assert refusal(own.client.create).code == "CONFIRMATION_REQUIRED"
    for unlike in ({"ttl": 30}, {"shm_size": "8M"}, {"on_expiry": "stop"}):
        with own.client.create(confirm=True, **unlike) as box:
            assert box.latest.pool is None
    assert waiting(own) == spares

    asked = {"name": "mine", "env": {"WHO": "me"}, "labels": {"a": "b"}, "ttl": "2h", "allow": "example.invalid"}
    began = time.time()
    with own.client.create(confirm=True, request_id="once", **asked) as box:
        assert (box.latest.pool, box.id in spares) == ("plain", True)
        assert ["pool", "plain"] in map(str.split, own.cli("describe", box.id).stdout.splitlines())
        assert own.client.create(confirm=True, request_id="once", **asked).id == box.id
        assert box.exec("echo $WHO; touch /workspace/mark").stdout == "me\n"
        info = box.info()
        assert info.ready_at.timestamp() >= began - 0.001 and info.usage_seconds <= time.time() - began + 0.001
        assert float(info.cost.amount) <= time.time() - began + 0.001
        assert info.expires_at.timestamp() - info.ready_at.timestamp() == pytest.approx(7200, abs=0.01)
        assert "denied.invalid" in box.exec("exec 3<>/dev/tcp/denied.invalid/80").denials[0].message

    await_ready(own, 3)
    with Client(home=own.home, tenant="other") as other, ThreadPoolExecutor(8) as threads:
        boxes = list(threads.map(lambda _: other.create(confirm=True), range(8)))
        assert len({each.id for each in [*boxes, box]}) == 9 and sum(bool(each.latest.pool) for each in boxes) >= 3
        assert all(each.exec("ls -A /workspace; echo $WHO").stdout == "\n" for each in boxes)
        assert other.pools() == []
        other.delete_all(everything=True)

    await_ready(own, 3)
    last = {path.name for path in own.home.glob("local/sandboxes/*")}
    own.client.stop_server()
    assert len(last) == 3 and not [*own.home.glob("local/sandboxes/*")] and not any(map(cgroups_of, last))
    own.configure("")


def test_a_pool_follows_its_template_its_config_and_its_sandboxes_ends(own, monkeypatch):
    own.configure('pools.tools = { size = 1, template = "tools", holds_secrets = true }\n')
    assert "tools" in eventually(lambda: own.client.pools()[0].problem)
    monkeypatch.setenv("TOKEN", "hush")
    own.client.secrets.set("TOKEN")
    for text in ("one", "two"):
        with own.client.create() as box:
            box.files.write("/note", text)
            own.client.templates.create("tools", snapshot=box.snapshot().id)

        def from_pool(text=text):
            with own.client.create(template="tools", secrets="TOKEN") as box:
                assert box.exec("cat /note; wc -c </run/secrets/TOKEN").stdout == f"{text}4\n"
                return box.latest.pool

        eventually(from_pool)

    await_ready(own, 1)
    [first] = waiting(own)
    own.launcher_of(SimpleNamespace(id=first)).kill()
    eventually(lambda: first not in waiting(own) and own.client.pools()[0].ready)
    [second] = waiting(own)
    own.kill_server()
    eventually(lambda: own.client.pools()[0].ready and second not in waiting(own))
    own.configure("")
    eventually(lambda: not own.client.pools() and not waiting(own))


def test_a_pool_takes_only_free_places_and_gives_them_up(own):
    [backend] = own.fleet(own.faulty("a", max_sandboxes=2), more="[pools.plain]\nsize = 5\n")
    eventually(lambda: "no place to spare" in (own.client.pools()[0].problem or ""))
    await_ready(own, 2)
    first = own.client.create(ttl=59)
    assert len(backend.sandboxes()) == 2
    first.stop()
    await_ready(own, 2)
    first.resume(ttl=59)
    second = own.client.create(ttl=59)
    assert backend.sandboxes() == sorted([first.id, second.id])
    assert refusal(own.client.create).subtype == "capacity_unavailable"


def test_a_spare_that_fails_its_claim_is_replaced_and_none_is_left_behind(own):
    backend = own.faulty("a", driver="billing", price={"per_hour": "1", "unit": "USD"})
    backend.next("create", "lose", "late")
    own.fleet(backend, more="[pools.plain]\nsize = 1\naccept_cost = true\n")
    (backend.folder / "bill").write_text("99 USD")
    await_ready(own, 1)
    lost, late, ready = backend.calls("create")
    assert backend.sandboxes() == [ready] and lost in backend.calls("delete")
    backend.release()
    eventually(lambda: late in backend.sandboxes())

    backend.next("extend", "silent")
    with own.client.create(confirm=True) as box:
        assert (box.id, box.latest.pool, box.exec("echo hi").stdout) == (ready, None, "hi\n")
        assert backend.calls("create").count(ready) == 2

    await_ready(own, 1)
    backend.next("extend", "crash")
    with own.client.create(confirm=True) as box:
        assert box.latest.pool is None and box.exec("echo hi").stdout == "hi\n"
    eventually(lambda: late not in backend.sandboxes())

    await_ready(own, 1)
    with own.client.create(confirm=True) as box:
        assert box.latest.pool == "plain"
    assert box.info().cost.settled and float(box.info().cost.amount) < 1  # not the provider's, which has the wait in it
