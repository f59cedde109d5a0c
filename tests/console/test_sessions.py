"""Tickets, sessions and what guards them, over plain HTTP."""

import re
import sqlite3
import time
from contextlib import closing
from urllib.parse import urlsplit

import httpx2
import pytest
import trustme

from sandyard import Client
from sandyard.testing.target import eventually
from support.dev_server import serving
from support.harness import REPO, Served, is_gone, refusal
from support.servers import two_servers

STATIC = REPO / "src/sandyard/server/api/console/static"


class Tab(httpx2.Client):
    """Does what the console's page does."""

    def __init__(self, url, **options):
        super().__init__(base_url=url.partition("/console")[0], trust_env=False, timeout=60, **options)

    def sign_in(self, link=None, **credentials):
        answer = self.post("/console/session", json=credentials or {"ticket": link.partition("#ticket=")[2]})
        if answer.is_success:
            self.headers["Sandyard-Console"] = answer.json()["secret"]
        return answer

    @property
    def both_halves(self):
        cookie = "; ".join(f"{name}={value}" for name, value in self.cookies.items())
        return {"Cookie": cookie, "Sandyard-Console": self.headers["Sandyard-Console"]}


def why(answer):
    return answer.status_code, answer.json()["error"]["subtype"]


@pytest.fixture
def stranger(server):
    with Tab(server.url) as made:
        yield made


@pytest.fixture
def tab(server, admin):
    with Tab(server.url) as made:
        assert made.sign_in(key=admin.api_key).is_success
        yield made


def test_a_ticket_signs_in_once_as_its_key_and_is_kept_nowhere(server, admin, tenant, stranger):
    link = server.own.json("console", env=server.env(admin))[1]["data"]["url"]
    assert link.startswith(f"{server.url}/console#ticket=")
    assert why(stranger.sign_in(link[:-1] + "x")) == (401, "bad_ticket")
    answer = stranger.sign_in(link)
    assert [answer.json()[name] for name in ("tenant", "owner", "all_tenants")] == [tenant, "analyst", False]
    assert {"httponly", "samesite=strict"} <= (flags := {*answer.headers["set-cookie"].lower().split("; ")})
    assert "secure" not in flags
    assert stranger.get("/v1/readiness").json()["owner"] == "analyst"
    assert why(stranger.sign_in(link)) == (401, "bad_ticket")
    home = server.own.home
    kept = b"".join(path.read_bytes() for path in (*home.glob("store/*"), *home.glob("*.log")))
    tokens = link, *stranger.both_halves.values()
    assert [token for token in tokens if token.rpartition(".")[2].encode() in kept] == []


def test_each_token_serves_only_its_own_purpose(admin, tab, stranger):
    cookie, secret = tab.both_halves.values()
    ticket = admin.console_ticket().url.partition("=")[2]
    assert stranger.sign_in(key=admin.api_key).is_success
    other_cookie = stranger.both_halves["Cookie"].partition("=")[2]
    stranger.cookies.clear()
    del stranger.headers["Sandyard-Console"]
    name, _, value = cookie.partition("=")
    for headers in (
        {"Cookie": cookie},
        {"Sandyard-Console": secret},
        {"Cookie": cookie, "Sandyard-Console": value},
        {"Cookie": f"{name}={secret}", "Sandyard-Console": secret},
        {"Cookie": f"{name}={other_cookie}", "Sandyard-Console": secret},
        {"Cookie": f"sandyard_console_{ticket.partition('.')[0]}={ticket}", "Sandyard-Console": ticket},
        {"Authorization": f"Bearer {secret}"},
        {"Cookie": cookie, "Sandyard-Console": b"\xff.\xfe"},
    ):
        assert stranger.get("/v1/sandboxes", headers=headers).status_code == 401, headers
    assert [stranger.sign_in(ticket=each).status_code for each in (value, secret)] == [401, 401]
    planted = {"Cookie": f"{name}=planted; {cookie}; {name}=planted", "Sandyard-Console": secret}
    assert stranger.get("/v1/sandboxes", headers=planted).is_success


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}, {"Sec-Fetch-Site": "none"}],
    ids=str,
)
def test_a_call_from_another_origin_is_refused_even_with_both_halves(server, admin, tab, headers):
    assert why(tab.post("/v1/sandboxes", headers=headers)) == (403, "origin")
    assert why(tab.delete("/console/session", headers=headers)) == (403, "origin")
    assert why(tab.post("/console/session", json={"key": admin.api_key}, headers=headers)) == (403, "origin")
    assert "access-control-allow-origin" not in tab.options("/v1/sandboxes", headers=headers).headers
    assert tab.get("/v1/sandboxes", headers={"Origin": server.url}).json()["items"] == []


def test_signing_in_takes_only_json_and_a_key_that_can_read(server, admin, stranger):
    as_form = {"content": f'{{"key": "{admin.api_key}"}}', "headers": {"Content-Type": "text/plain"}}
    assert stranger.post("/console/session", **as_form).status_code == 400
    for body in ([], {"key": 1}, {"key": "x" * 5000}, {}):
        assert stranger.post("/console/session", json=body).status_code == 400
    assert why(stranger.sign_in(key="sy_wrong")) == (401, "unknown_key")
    assert why(stranger.sign_in(key=server.key(role="bootstrap").key)) == (403, "permission")
    assert not stranger.cookies


def test_on_loopback_it_answers_only_to_names_that_it_knows(tab):
    for path in ("/console", "/console/session", "/v1/sandboxes"):
        for host in ("rebound.invalid", "127.0.0.1.rebound.invalid:80", "["):
            assert why(tab.get(path, headers=tab.both_halves | {"Host": host})) == (403, "host")
        for host in ("localhost:9", "[::1]:9", "sandyard.example"):
            assert tab.get(path, headers=tab.both_halves | {"Host": host}).is_success


def test_its_files_have_a_strict_policy_and_nothing_else_is_served(stranger):
    for path in ("/console", "/console/main.js", "/console/icon.svg", "/console/styles/base.css"):
        headers = stranger.get(path).headers
        policy = dict(each.split(" ", 1) for each in headers["content-security-policy"].split("; "))
        assert {policy[name] for name in ("default-src", "frame-ancestors", "base-uri", "form-action")} == {"'none'"}
        assert set(policy.values()) == {"'none'", "'self'", "'script'"}
        assert (headers["x-frame-options"], headers["x-content-type-options"]) == ("DENY", "nosniff")
        assert stranger.get(path, headers={"If-None-Match": headers["etag"]}).status_code == 304
    for path in ("/console/%2e%2e/app.py", "/console/app.py", "/console/styles"):
        assert stranger.get(path).status_code == 404


def test_its_code_parses_no_html_and_names_no_other_host():
    text = "".join(path.read_text() for path in STATIC.rglob("*.*"))
    assert re.findall(r"innerHTML|outerHTML|insertAdjacentHTML|DOMParser|document\.write|eval\(", text) == []
    assert set(re.findall(r"https?://[^\"]*", text)) == {"http://www.w3.org/2000/svg"}


def test_a_file_from_a_sandbox_cannot_render(admin, tab):
    (box := admin.create()).files.write("page.html", "<script>1</script>")
    headers = tab.get(f"/v1/sandboxes/{box.id}/files/content?path=page.html").headers
    assert (headers["content-type"], headers["x-content-type-options"]) == ("application/octet-stream", "nosniff")
    assert (headers["content-security-policy"].split(";")[0], headers["cache-control"]) == ("sandbox", "no-store")


def test_a_session_can_do_what_its_key_can_and_no_more(server, admin, tenant, stranger):
    ours, theirs = admin.create(), server.client("other").create()
    assert stranger.sign_in(server.client(tenant, "viewer").console_ticket().url).is_success
    assert [each["sandbox_id"] for each in stranger.get("/v1/sandboxes").json()["items"]] == [ours.id]
    assert stranger.get(f"/v1/sandboxes/{theirs.id}").status_code == 404
    assert why(stranger.get("/v1/sandboxes", headers={"Sandyard-Tenant": "other"})) == (403, "tenant")
    assert why(stranger.delete(f"/v1/sandboxes/{ours.id}")) == (403, "permission")
    assert "renew itself" in stranger.post("/v1/console/tickets").json()["error"]["message"]


@pytest.mark.parametrize("end", ["sign out", "sign in again", "revoke"])
def test_its_end_cuts_what_is_open_and_lets_nothing_more_in(server, admin, tab, stranger, end):
    box, halves = admin.create(), tab.both_halves
    route = f"/v1/sandboxes/{box.id}/processes/{box.spawn('sleep 600').id}/output"
    key = server.key(box.info().tenant)
    assert stranger.sign_in(key=key.key).is_success
    with stranger.stream("GET", route) as stream, Tab(server.url, headers=stranger.both_halves) as same:
        lines = stream.iter_lines()
        assert "running" in next(lines)
        if end == "revoke":
            admin.keys.revoke(key.id)
        else:
            answer = same.delete("/console/session") if end == "sign out" else same.sign_in(key=key.key)
            assert "Max-Age=0" in answer.headers.get_list("set-cookie")[-1]
        with pytest.raises(httpx2.TransportError):
            list(lines)
    assert why(stranger.get("/v1/sandboxes")) == (401, "key_revoked" if end == "revoke" else "no_session")
    assert tab.get("/v1/sandboxes", headers=halves).is_success


def test_a_session_ends_when_its_key_expires(server, tenant, stranger):
    assert stranger.sign_in(key=server.key(tenant, ttl=2).key).is_success
    eventually(lambda: stranger.get("/console/session").status_code == 401)
    assert why(stranger.get("/v1/sandboxes")) == (401, "key_expired")


def test_tickets_and_sessions_lapse_and_their_number_is_bounded(server, admin, tab):
    first, *_, last = (admin.console_ticket() for _ in range(101))
    assert 0 < last.expires_at.timestamp() - time.time() <= 120
    assert why(tab.sign_in(first.url)) == (401, "bad_ticket")
    assert tab.get("/v1/sandboxes").is_success
    if not (files := [*server.own.home.glob("store/*.db")]):
        pytest.skip("the store is not SQLite")
    with closing(sqlite3.connect(files[0], timeout=30)) as db, db:
        db.execute("UPDATE sessions SET expires_at = ? WHERE key_id = ?", (time.time(), admin.readiness().key_id))
    assert (why(tab.sign_in(last.url)), why(tab.get("/v1/sandboxes"))) == ((401, "bad_ticket"), (401, "no_session"))


def test_the_cookie_reaches_no_sandbox(server, admin, tab, stranger):
    made = stranger.post("/sandboxes", json={"templateID": "base"}, headers={"X-API-Key": admin.api_key}).json()
    box = serving(admin.connect(made["sandboxID"]), "127.0.0.1")
    cookies = {"Cookie": f"a=1; {tab.both_halves['Cookie']}; b=2"}
    by_preview = stranger.get(box.ports.expose(3000).url, headers=cookies)
    by_host = stranger.get("/", headers=cookies | {"Host": f"3000-{box.id}.e2b.invalid"})
    assert [answer.json()["cookie"] for answer in (by_preview, by_host)] == ["a=1; b=2"] * 2


def test_a_session_with_no_key_works_only_on_the_port_that_was_opened_for_it(server, admin, stranger):
    link = server.own.client.console_ticket().url
    assert urlsplit(link).hostname == "127.0.0.1" and not link.startswith(f"{server.url}/")
    assert why(stranger.sign_in(link)) == (401, "bad_ticket")
    with Tab(link) as local:
        for path in ("/v1/sandboxes", "/sandboxes", "/healthz"):
            assert local.get(path, headers={"Authorization": f"Bearer {admin.api_key}"}).status_code == 401
        assert local.get("/").headers["location"] == "/console"
        assert local.sign_in(link).json()["all_tenants"]
        assert local.get("/v1/keys").is_success
        assert why(stranger.get("/v1/keys", headers=local.both_halves)) == (401, "no_session")


def test_with_no_set_up_it_opens_a_browser_and_the_server_stays_until_sign_out(own, scratch):
    own.configure("server.idle_exit = 1")
    (browser := scratch / "browser").write_text(f'#!/bin/sh\necho noise; echo "$1" > {scratch}/link\n')
    browser.chmod(0o755)
    printed = own.cli("console", env={"BROWSER": str(browser)}).stdout
    link, process = (scratch / "link").read_text().strip(), own.server()
    assert printed == f"opened {link.partition('#')[0]}\n"
    with Tab(link) as tab:
        assert tab.sign_in(link).is_success
        time.sleep(2.5)  # for it to exit, if it would
        assert tab.get("/v1/server").json()["pid"] == process.pid
        assert tab.delete("/console/session").is_success
    eventually(lambda: is_gone(process))


@pytest.mark.parametrize(
    "flags", [["--no-open"], pytest.param([], marks=pytest.mark.long)], ids=["asked to", "with no browser"]
)
def test_it_prints_the_link(server, admin, stranger, flags):
    browsers = {"BROWSER": "/bin/true"} if flags else {"BROWSER": "", "DISPLAY": "", "WAYLAND_DISPLAY": ""}
    link = server.own.cli("console", *flags, env=server.env(admin) | browsers).stdout.strip()
    assert stranger.sign_in(link).is_success


def test_behind_a_proxy_with_tls_the_cookie_is_secure(admin, stranger):
    proxied = {"Host": "sandyard.example", "Origin": "https://sandyard.example"}
    answer = stranger.post("/console/session", json={"key": admin.api_key}, headers=proxied)
    assert "; Secure" in answer.headers["set-cookie"]


@pytest.mark.long
def test_under_tls_the_cookie_is_secure(own, scratch):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(scratch / "both.pem")
    with Served(own, "--tls-cert", scratch / "both.pem") as served, Tab(served.url, verify=False) as tab:
        assert "; Secure" in tab.sign_in(key=served.key().key).headers["set-cookie"]


@pytest.mark.engines
@pytest.mark.long
def test_any_of_several_servers_takes_a_ticket_or_a_session_and_passes_calls_on(scratch, postgres):
    with two_servers(scratch, postgres.new_database()) as (first, second), Tab(second.url) as tab:
        (box := first.client.create(name="Far_Away")).files.write("a", "far")
        assert tab.sign_in(link := first.client.console_ticket().url).is_success
        route = f"/v1/sandboxes/{box.id}/files/content?path=a"
        assert tab.get(route).text == "far"
        assert len(tab.get("/v1/sandboxes?search=r_a").json()["items"]) == 1
        assert tab.get("/v1/usage/series").json()["total"]["starts"]["count"] == 1
        with (
            Client(home=second.own.home, tenant="acme") as operator,
            Tab(own := operator.console_ticket().url) as local,
        ):
            assert local.sign_in(own).json()["tenant"] == "acme"
            assert local.get(route, headers={"Sandyard-Tenant": "acme"}).text == "far"
        with Tab(first.url, headers=tab.both_halves) as other:
            assert why(other.sign_in(link)) == (401, "bad_ticket")
            assert other.delete("/console/session").is_success
        assert why(tab.get(route)) == (401, "no_session")


def test_a_key_that_cannot_read_gets_no_ticket(server):
    assert refusal(server.client(role="bootstrap").console_ticket).code == "PERMISSION_DENIED"
