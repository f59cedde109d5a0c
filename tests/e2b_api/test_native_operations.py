"""What the E2B API is built on can be used through /v1 as well."""

import base64
from datetime import UTC, datetime

import httpx2
import pytest
from e2b import Sandbox

from sandyard.testing.target import eventually


def http_as(url, key):
    return httpx2.Client(base_url=f"{url}/v1/sandboxes", headers={"Authorization": f"Bearer {key}"}, timeout=60)


@pytest.fixture
def http(account):
    with http_as(account.url, account.key) as client:
        yield client


def left(answer):
    return (datetime.fromisoformat(answer.json()["expires_at"]) - datetime.now(UTC)).total_seconds()


def refusal(answer):
    return answer.status_code, answer.json()["error"]["subtype"]


def test_an_exact_ttl_shortens_and_is_another_request_than_a_plain_one(account, http):
    route = f"{account.native.create(ttl='1h').id}/extend"
    assert left(http.post(route, json={"ttl": 100}, headers={"Idempotency-Key": "a"})) > 3000
    exact = {"ttl": 100, "exact": True}
    assert refusal(http.post(route, json=exact, headers={"Idempotency-Key": "a"})) == (409, "request_id_reused")
    assert 80 < left(http.post(route, json=exact)) <= 100


def test_a_lifetime_is_only_shortened_and_once_for_a_request_id(account, http):
    box = account.native.create(ttl="1h")
    route = f"{box.id}/lifetime"
    assert left(http.post(route, json={"ttl": 7200})) <= 3600
    change = {"json": {"ttl": 100, "retain": "1h"}, "headers": {"Idempotency-Key": "a"}}
    first = http.post(route, **change)
    assert (80 < left(first) <= 100, first.json()["retain"], first.json()["ttl"]) == (True, 3600, 3600)
    box.extend(500)
    again = http.post(route, **change)
    assert (left(again) > 400, again.json()["replayed"]) == (True, True)
    assert http.post(route, json={"ttl": -1}).status_code == 400
    box.stop()
    assert refusal(http.post(route, json={"ttl": 1})) == (409, "sandbox_stopped")
    assert http.post(route, json={"retain": 0.01}).is_success
    eventually(lambda: box.info().state == "expired")


def test_a_pause_and_a_resume_change_the_lifetime_with_them(account, http):
    box = account.native.create(ttl=100)
    paused = http.post(f"{box.id}/pause", json={"ttl": 1000, "lifetime": {"ttl": 900, "on_expiry": "stop"}})
    info = box.info()
    assert (info.state, info.on_expiry, info.initial_on_expiry) == ("paused", "stop", "delete")
    assert (800 < left(paused) <= 900, "stop" in info.features) == (True, True)
    resumed = http.post(f"{box.id}/resume", json={"lifetime": {"ttl": 50, "on_expiry": "delete"}})
    assert (resumed.json()["state"], resumed.json()["on_expiry"], 30 < left(resumed) <= 50) == ("ready", "delete", True)
    assert http.post(f"{box.id}/resume", json={"lifetime": {"on_expiry": "stop"}}).json()["on_expiry"] == "stop"


def test_sandboxes_are_listed_oldest_first_in_pages(account, http):
    made = [account.native.create().id for _ in range(3)]
    url = f"{account.url}/v1/sandboxes"
    first = http.get(url, params={"oldest_first": True, "limit": 2}).json()
    second = http.get(url, params={"oldest_first": True, "limit": 2, "page": first["next_page"]}).json()
    assert ([each["sandbox_id"] for each in first["items"] + second["items"]], second["next_page"]) == (made, None)


def test_a_viewer_reads_the_load_and_the_boot_which_changes_with_a_stop(api, account):
    box = account.native.create(memory="256M", cpus=1)
    with http_as(api.url, api.key(account.tenant, "viewer").key) as http:
        load = http.get(f"{box.id}/load").json()
        assert (load["cpus"], load["memory_total"], 0 < load["disk_used"] < load["disk_total"]) == (1, 256 << 20, True)
        before = http.get(f"{box.id}/boot").json()
        assert (before["workdir"], before["extended_attributes"]) == (box.info().workdir, True)
        box.stop()
        assert refusal(http.get(f"{box.id}/boot")) == refusal(http.get(f"{box.id}/load")) == (409, "sandbox_stopped")
        box.resume()
        assert http.get(f"{box.id}/boot").json()["boot_id"] != before["boot_id"]


def test_extended_attributes_are_set_and_listed(api, account, http):
    box = account.native.create()
    box.files.write("/tmp/d/f", "x")
    route = f"{box.id}/files/attributes"
    value = base64.b64encode(b"\xff\0").decode()
    body = {"path": "/tmp/d/f", "name": "user.origin", "value_base64": value}
    assert http.post(route, json=body).is_success
    assert http.get(route, params={"path": "/tmp/d"}).json()["items"] == []
    found = http.get(route, params={"path": "/tmp/d", "depth": 1}).json()["items"]
    assert found == [{"path": "/tmp/d/f", "attributes": {"user.origin": value}}]
    for wrong in ({"name": "security.capability"}, {"value_base64": "x"}):
        assert http.post(route, json=body | wrong).status_code == 400
    with http_as(api.url, api.key(account.tenant, "viewer").key) as viewer:
        assert viewer.get(route, params={"path": "/tmp/d/f"}).json()["items"] == found
        account.native.secrets.set("token", from_env="PATH")
        assert refusal(viewer.get(route, params={"path": "/tmp/d/f"})) == (403, "permission")


def test_a_key_without_read_makes_the_e2b_calls_that_it_has_the_permission_for(api, account):
    key = api.key(account.tenant, permissions=["create", "exec"]).key
    sbx = Sandbox.create(api_key=key)
    sbx.files.make_dir("d")
    assert (sbx.pause(), sbx.connect().commands.run("ls").stdout) == (True, "d\n")
    for call in (sbx.get_info, lambda: sbx.files.list("d")):
        with pytest.raises(Exception, match="permission read"):
            call()
    assert sbx.kill()
