"""The shared server: its listener, keys, limits, figures and log."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families

from sandyard import Client
from sandyard.testing.target import eventually
from support.harness import Served, refusal


def get(served, path, key=None, method="GET", **options):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx2.request(
        method, served.url + path, headers=headers | options.pop("headers", {}), trust_env=False, **options
    )


def test_from_the_first_key_to_a_command_over_tls(own, scratch):
    key = own.cli("key", "create", "--tenant", "acme", "--role", "agent", "--owner", "bot").stdout.strip()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(scratch / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(scratch / "cert.pem")
    issued.private_key_pem.write_to_path(scratch / "key.pem")
    with Served(own, "--tls-cert", scratch / "cert.pem", "--tls-key", scratch / "key.pem") as served:
        env = {"SANDYARD_URL": served.url, "SANDYARD_API_KEY": key}
        assert "SSL_CERT_FILE" in own.cli("list", env=env).stderr
        env["SSL_CERT_FILE"] = str(scratch / "ca.pem")
        assert own.cli("run", "--", "echo", "hi", env=env).stdout == "hi\n"
        [made] = own.json("list", "--all", env=env)[1]["data"]["items"]
        assert (made["tenant"], made["owner"], own.client.list(include_ended=True)) == ("acme", "bot", [])
        assert own.json("list", "--all", "--tenant", "acme")[1]["data"]["items"] == [made]
        assert own.json("doctor", env=env)[1]["data"]["ready"]
    stored = b"".join(path.read_bytes() for path in (*own.home.glob("store/*"), *own.home.glob("*.log")))
    assert (key.encode() in stored, key in own.cli("key", "list", "-o", "json").stdout) == (False, False)


def test_a_mistake_in_serve_is_named_and_stops_no_server(own, scratch):
    (scratch / "junk").write_text("junk")
    before = own.server().pid
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in [
            (["--listen", "http://127.0.0.1:1"], "write HOST:PORT"),
            (["--listen", f"127.0.0.1:{taken.getsockname()[1]}"], "already in use"),
            (["--listen", ":0", "--tls-cert", scratch / "junk"], "give a PEM certificate"),
            (["--tls-cert", scratch / "junk"], "need --listen"),
        ]:
            assert words in own.cli("serve", *flags).stderr
    assert own.server().pid == before


def test_a_key_is_never_stronger_or_longer_than_its_maker_and_is_shown_once(served):
    admin = served.client("acme", "admin", ttl="1h", permissions=["admin", "read", "readiness"])
    assert refusal(admin.keys.create, role="agent").code == "PERMISSION_DENIED"
    assert "outlast" in refusal(admin.keys.create, role="viewer", ttl="2h").message
    assert "only narrow" in refusal(admin.keys.create, role="viewer", permissions=["admin"]).message
    first, second = (admin.keys.create(role="viewer", request_id="once") for _ in range(2))
    assert (first.expires_at, first.key in repr(first)) == (admin.keys.list()[0].expires_at, False)
    assert (second.id, second.key, second.replayed, len(admin.keys.list())) == (first.id, None, True, 2)
    assert refusal(admin.keys.revoke, served.key("acme", all_tenants=True).id).code == "PERMISSION_DENIED"
    assert admin.keys.revoke(admin.readiness().key_id).status == "revoked"
    assert refusal(admin.list).subtype == "key_revoked"


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_an_open_stream_ends_with_its_key(served, how):
    box = served.client().create()
    process, doomed = box.spawn("echo first; sleep 600"), served.client(ttl=2 if how == "expired" else None)
    stream = doomed.connect(box.id).process(process.id).stream()
    assert next(stream).data == b"first\n"
    if how == "revoked":
        served.own.client.keys.revoke(doomed.readiness().key_id)
    assert (refusal(next, stream).subtype, process.info().status) == (f"key_{how}", "running")


def test_each_limit_is_refused_without_reading_or_doing_more(served):
    key, address = served.key().key, urlsplit(served.url)
    for body, words in [
        ({"labels": {str(n): "" for n in range(65)}}, "65 labels; the limit is 64"),
        ({"env": {f"A{n}": "" for n in range(4097)}}, "the limit is 4,096"),
        ({"env": dict.fromkeys("ABC", "x" * 100000)}, "the limit is 262,144"),
    ]:
        assert words in get(served, "/v1/sandboxes", key, "POST", json=body).json()["error"]["message"]
    start = f"POST /v1/sandboxes HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {key}\r\n"
    for unfinished, words in [
        (f"{start}Content-Length: {9 << 20}\r\n\r\n", b"limit of 8 MiB"),
        (f"{start}X: {'x' * 66_000}", b"limit of 64 KiB"),
        (start, b""),  # it is hung up on
    ]:
        with socket.create_connection((address.hostname, address.port), timeout=30) as raw:
            raw.sendall(unfinished.encode())
            said = b""
            while not (words and words in said) and (piece := _receive(raw)):
                said += piece
        assert words in said


def _receive(connection):
    try:
        return connection.recv(4096)
    except ConnectionResetError:
        return b""


def test_a_tenants_rate_holds_for_all_its_keys_and_the_sdk_waits_it_out(own):
    own.configure("[tenants.slow]\nmax_requests_per_second = 0.01\n[tenants.brisk]\nmax_requests_per_second = 2")
    with Served(own) as served:
        first, second = (get(served, "/v1/sandboxes", served.key("slow").key) for _ in range(2))
        assert (first.status_code, second.status_code, second.json()["error"]["retryable"]) == (200, 429, True)
        assert 50 < int(second.headers["retry-after"]) <= 100
        client = served.client("brisk")
        assert [client.list() for _ in range(6)] == [[]] * 6


def figures(served, key):
    families = text_string_to_metric_families(get(served, "/metrics", key).text)
    return {
        (each.name.removeprefix("sandyard_"), *(each.labels[name] for name in sorted(each.labels))): each.value
        for family in families
        for each in family.samples
    }


def test_metrics_and_the_log_tell_what_happened_and_no_secret(own):
    [backend] = own.fleet(own.faulty("b", price={"per_hour": "3600", "unit": "USD"}), more=READY)
    with Served(own) as served:
        client, watcher = served.client(), served.key("ops", "viewer", all_tenants=True).key
        with client.create(
            confirm=True, env={"A": "hush"}, labels={"b": "hush"}, task_id="job", request_id="r1"
        ) as box:
            box.exec("true hush", request_id="r2")
            box.exec("false")
            box.stop()
            box.resume()
        backend.next("create", "fail")
        refusal(client.create, confirm=True)
        refusal(client.connect, client.api_key)
        expiring = client.create(confirm=True, ttl=0.3)
        eventually(lambda: expiring.info().cleanup == "confirmed")
        backend.next("delete", *["down"] * 9)
        assert client.create(confirm=True).delete().cleanup == "unknown"

        found = figures(served, watcher)
        expected = {
            ("starts_total", "b", "ready", "acme"): 3,
            ("starts_total", "b", "infrastructure_error", "acme"): 1,
            ("provisioning_seconds_count", "b", "acme"): 3,
            ("queue_seconds_count", "b", "acme"): 4,
            ("cancellation_seconds_count", "b", "acme"): 1,
            ("commands_total", "b", "succeeded", "acme"): 1,
            ("commands_total", "b", "failed", "acme"): 1,
            ("cleanups_total", "b", "confirmed", "acme"): 3,
            ("cleanups_total", "b", "unknown", "acme"): 1,
            ("expired_total", "b", "ttl", "acme"): 1,
            ("leftover_sandboxes", "acme"): 1,
        }
        assert {name: found.get(name) for name in expected} == expected
        used = sum(info.usage_seconds for info in client.list(include_ended=True))
        assert [found["usage_seconds_total", "acme"], found["cost", "acme", "USD"]] == [
            pytest.approx(used, abs=0.01)
        ] * 2
        assert [name for name in figures(served, served.key("other").key) if "acme" in name] == []
        backend.recover()
    log = served.log()
    assert ("hush" in json.dumps(log), client.api_key in json.dumps(log)) == (False, False)
    named = {
        (line["request_id"], line["task_id"])
        for line in log
        if line.get("sandbox_id") == box.id and "request_id" in line
    }
    assert {("r1", "job"), ("r2", "job")} <= named


READY = '[tenants."*"]\nverified = true\nbilling_enrolled = true\n'


def test_health_needs_a_key_unless_the_config_says_so_and_hides_the_configs_error(served):
    client = served.client()
    assert get(served, "/healthz").status_code == 401
    served.own.configure("[server]\npublic_health = true")
    eventually(lambda: get(served, "/readyz").status_code == 200)
    assert get(served, "/metrics").status_code == 401
    served.own.configure("[server]\nhush = 1")
    assert (get(served, "/healthz").status_code, (answer := get(served, "/readyz")).status_code) == (200, 503)
    assert "hush" not in answer.text + refusal(client.create).message
    assert "hush" in refusal(served.own.client.create).message


def test_a_shutdown_lets_calls_finish_and_leaves_sandboxes_and_keys_to_the_next_server(own):
    with Served(own) as first, ThreadPoolExecutor(1) as pool:
        box = (client := first.client()).create()
        running = pool.submit(box.exec, "sleep 1; echo done")
        eventually(lambda: box.processes(running=True))
        first.process.terminate()
        assert (running.result().stdout, first.process.wait(30), first.log()[-1]["message"]) == ("done\n", 0, "stopped")
        with Served(own) as second, Client(second.url, client.api_key) as again:
            assert again.connect(box.id).exec("true").exit_code == 0
