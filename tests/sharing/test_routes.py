"""Every route of the OpenAPI document, for every kind of caller. A new route is covered as soon as it exists."""

import os
import re
import tarfile
from collections import Counter
from contextlib import suppress
from io import BytesIO
from types import SimpleNamespace
from unittest import SkipTest

import httpx2
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from support.folders import folder
from support.harness import Served, installation, refusal

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")

# Written out here, so that it is not the routes' own word that is tested.
FOR_BOOTSTRAP = {
    "/v1/backends",
    "/v1/pools",
    "/v1/readiness",
    "/v1/quota",
    "/v1/pricing",
    "/v1/server",
    "/healthz",
    "/readyz",
}
FOR_OPERATORS = {"/v1/server/stop", "/v1/nodes/{node}", "/v1/attach"}


def may(role, method, path):
    for_admins = path.startswith(("/v1/keys", "/v1/approvals")) and (method, path) != (
        "get",
        "/v1/approvals/{approval}",
    )
    return {
        "bootstrap": method == "get" and path in FOR_BOOTSTRAP,
        # The hash of what a process was fed could give a password away, and listing contexts runs a command.
        "viewer": (method == "get" and not for_admins and not path.endswith(("/stdin", "/contexts")))
        or path == "/v1/console/tickets",
        "agent": not for_admins,
        "admin": True,
    }[role] and path not in FOR_OPERATORS


@pytest.fixture(scope="module")
def server(module_scratch):
    with installation(module_scratch / "routes") as own:
        own.configure("""
            [policy]
            images = ["localhost:1/none"]  # so that no registry is ever asked
            egress = ["victim.invalid"]  # and no other host
            unless_approved = { max_ttl = "1h" }
            [tenants."*"]
            max_sandboxes = 5
            max_requests_per_second = 100000
        """)
        with Served(own) as served:
            yield served


def http_as(server, key):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx2.Client(base_url=server.url, headers=headers, trust_env=False, timeout=60)


@pytest.fixture(scope="module")
def routes(server):
    with http_as(server, server.key(role="bootstrap").key) as http:
        paths = http.get("/openapi.json").json()["paths"]
    found = [(method, path) for path in paths for method in paths[path]]
    assert len(found) > 40
    return found


@pytest.fixture(scope="module")
def theirs(server):
    """One of each thing that a tenant can have. Each name and text of theirs holds `victim`."""
    admin = server.client("victim", "admin", owner="victim")
    box = admin.create(name="victim-box", labels={"of": "victim"}, task_id="victim", request_id="victim-request")
    box.files.write("file", "victim")
    with tarfile.open(fileobj=(archive := BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("victim"))
    admin.images.import_(BytesIO(archive.getvalue()), "victim-image")
    admin.datasets.create("victim-data", folder(server.own.home.parent / "victim-data", {"victim": "victim"}))
    admin.images.import_(BytesIO(archive.getvalue()), "localhost:1/none")
    names = {
        "snapshot": box.snapshot("victim-snapshot").id,
        "template": admin.templates.create("victim-template", snapshot="victim-snapshot").name,
        "dataset": "victim-data",
        "volume": admin.volumes.create("victim-volume").name,
        "stack": admin.stacks.create(
            {"name": "victim-stack", "services": {"victim": {"image": "localhost:1/none"}}}
        ).id,
        "sandbox": box.id,
        "process": box.spawn("echo victim; sleep 600", pty=True).id,
        "request_id": "victim-request",
        "secret": admin.secrets.set("victim_secret", from_env="PATH", host="victim.invalid").name,
        "registry": admin.images.login("victim.invalid", "victim", from_env="PATH").registry,
        "port": str(box.ports.expose(54321).port),
        "tunnel": "tun_victim",
        "context": "victim-context",
        "node": "victim-node",
        "key": admin.keys.list()[0].id,
        "approval": refusal(admin.create, ttl="2h").details["approval_id"],
    }
    return SimpleNamespace(admin=admin, box=box, names=names)


BODIES = {
    "exec": {"command": "true"},
    "processes": {"command": "true"},
    "cells": {"code": "1"},
    "extend": {"ttl": 1000},
    "resize": {},
    "attach": {"backend": "local", "native_id": "/nowhere"},
    "mkdir": {"path": "new"},
    "remove": {"path": "file"},
    "attributes": {"path": "file", "name": "user.own", "value_base64": "eA=="},
    "move": {"path": "file", "destination": "other"},
    "network": {"mode": "none"},
    "probe": {"target": "localhost:1"},
    "ports": {"port": 1},
    "{secret}": {"value_base64": "eA=="},
    "{registry}": {"username": "own", "password": "x"},
    "pull": {"name": "victim-image"},
    "commit": {"name": "own:1"},
    "commit/dry-run": {"name": "own:1"},
    "build/dry-run": {"name": "own:1", "dockerfile": "FROM scratch"},
    "storage": {"disk": "1G"},
}


def send(http, method, path, names, /, **query):
    """A request that would be valid, if those things were the caller's."""
    url = re.sub(r"\{(\w+)\}", lambda found: names[found[1]], path)
    query = {"path": "file", "name": "victim-image", "wait": 0, "follow": False, "by": "owner", "port": 1} | query
    body = next((body for end, body in BODIES.items() if path.endswith(f"/{end}")), None)
    return http.request(method, url, params=query, json=body)


@pytest.mark.parametrize("kind", ["no_key", "unknown_key", "key_revoked", "key_expired"])
def test_no_route_answers_without_a_good_key(server, routes, theirs, kind):
    made = server.key("victim", "admin", ttl=0.001 if kind == "key_expired" else None)
    if kind == "key_revoked":
        server.own.client.keys.revoke(made.id)
    with http_as(server, {"no_key": None, "unknown_key": made.key[:-1]}.get(kind, made.key)) as http:
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/nowhere")]:
            answer = send(http, method, path, theirs.names)
            found = answer.status_code, answer.json()["error"]["subtype"], answer.headers["www-authenticate"]
            assert found == (401, kind, "Bearer"), path


@pytest.mark.parametrize("role", ["admin", "agent", "viewer", "bootstrap"])
def test_each_role_has_its_routes_and_no_others(server, routes, role):
    names = dict.fromkeys(("sandbox", "process", "request_id", "key", "approval", "secret", "tunnel"), "nothing")
    names |= dict.fromkeys(("snapshot", "template", "dataset", "volume", "node", "context"), "nothing")
    names |= {"stack": "nothing", "port": "1", "registry": "nothing.invalid"}
    with http_as(server, server.key(f"of-{role}", role).key) as http:
        for method, path in routes:
            answer = send(http, method, path, names)
            denied = answer.status_code == 403 and answer.json()["error"]["code"] == "PERMISSION_DENIED"
            assert (denied, answer.status_code < 500) == (not may(role, method, path), True), (method, path)


@pytest.mark.parametrize("by", ["id", "name"])
def test_a_tenant_sees_and_changes_nothing_of_anothers(server, routes, theirs, by):
    names = theirs.names | ({"sandbox": "victim-box"} if by == "name" else {})
    secrets = "victim", *theirs.names.values()
    before = theirs.admin.events(), theirs.admin.keys.list(), theirs.admin.approvals.list()
    with http_as(server, server.key(f"other-{by}", "admin").key) as http:
        for method, path in routes:
            answer = send(http, method, path, names, everything=True, include_ended=True, include_decided=True)
            if (method, path) == ("put", "/v1/secrets/{secret}"):  # that makes one of its own
                assert http.delete(answer.request.url).json()["host"] is None
            elif (method, path) == ("put", "/v1/images/logins/{registry}"):
                assert http.delete(answer.request.url).json()["username"] == "own"
            elif (method, path) == ("post", "/v1/datasets/{dataset}"):
                assert http.post(answer.request.url, params={"empty": True}).json()["current"] is None
                assert http.delete(answer.request.url).is_success
            elif "{" in path:
                assert answer.status_code == (403 if path in FOR_OPERATORS else 404), (method, path, answer.text)
            elif answer.is_success:
                said = answer.text.replace("victim-image", "") if path == "/v1/events" else answer.text  # its own pull
                assert [word for word in secrets if word in said] == [], (method, path)
        for query in ({"task_id": "victim"}, {"label": "of=victim"}, {"owner": "victim"}):
            assert http.get("/v1/sandboxes", params=query | {"include_ended": True}).json()["items"] == []
        assert http.get("/v1/events", params={"task_id": "victim"}).json()["items"] == []
        assert http.get("/v1/events", params={"sandbox": theirs.box.id}).status_code == 404
        named = {"snapshot": names["snapshot"], "template": "victim-template", "volumes": "victim-volume:/v"}
        for key, value in (named | {"datasets": "victim-data:/d:read"}).items():
            assert http.post("/v1/sandboxes", json={key: value}).status_code == 404
        assert http.get("/v1/images/export", params={"name": "victim-image"}).status_code == 404
        assert http.get("/v1/images/inspect", params={"name": "victim-image"}).status_code == 404
        assert http.delete("/v1/images", params={"name": "victim-image"}).status_code == 404
        assert http.get("/v1/sandboxes", headers={"Sandyard-Tenant": "victim"}).status_code == 403
        assert http.post("/v1/keys", json={"tenant": "victim"}).status_code == 403
        assert http.post("/v1/keys", json={"all_tenants": True}).status_code == 403
        assert http.get("/v1/server").json()["live_sandboxes"] == 0
        same = http.post("/v1/sandboxes", json={"name": "victim-box"}, headers={"Idempotency-Key": "victim-request"})
        assert (same.status_code, same.json()["replayed"]) == (201, False)
    assert (theirs.admin.events(), theirs.admin.keys.list(), theirs.admin.approvals.list()) == before
    assert ([each.host for each in theirs.admin.secrets.list()], len(theirs.box.ports.list())) == (
        ["victim.invalid"],
        1,
    )
    assert [login.username for login in theirs.admin.images.logins()] == ["victim"]
    assert (theirs.box.files.read("file"), len(theirs.admin.images.list())) == (b"victim", 2)


def test_the_owner_gets_through_with_the_very_same_requests(routes, server, theirs):
    """Or the test above could pass on requests that are merely wrong."""
    with http_as(server, theirs.admin.api_key) as http:
        for method, path in routes:
            if method == "get" and "{" in path and not path.endswith("/watch"):
                query = {"path": "."} if path.endswith(("list", "find")) else {}
                assert send(http, method, path, theirs.names, **query).status_code == 200, path


@pytest.mark.heavy
@pytest.mark.fuzz
@pytest.mark.timeout(3000)
@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
def test_no_input_gets_a_server_error(server, routes, mode):
    """Most go to a live sandbox. Nothing waits, no command lasts, and nothing ends that sandbox."""
    admin = server.client(f"fuzz-{mode.value}", "admin")
    headers, box, answers = {"Authorization": f"Bearer {admin.api_key}"}, admin.create(ttl="1h"), Counter()
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", headers=headers)
    schema.config.generation.update(with_security_parameters=False)  # so that every call has the key
    ours = {"sandbox": box.id, "process": box.spawn("true", pty=True).id}

    def call(case):
        ends_it = case.method.upper() == "DELETE" or case.path.endswith(("/stop", "/pause", "/watch", "/tunnels"))
        ends_it |= case.path.endswith("/lifetime")
        ends_it |= isinstance(case.body, dict) and bool(case.body.get("exact") or case.body.get("lifetime"))
        if "sandbox" in (case.path_parameters or {}) and not ends_it:
            case.path_parameters = {name: ours.get(name, value) for name, value in case.path_parameters.items()}
        if isinstance(case.query, dict):
            case.query |= {"wait": 0} if "wait" in case.query else {}
            case.query |= {"owner": "nobody"} if ends_it else {}
        if isinstance(case.body, dict) and case.body.keys() & {"command", "code"}:
            case.body["timeout"] = 1
        answers[case.call_and_validate(headers=headers, checks=[not_a_server_error]).status_code] += 1

    examples = int(os.environ.get("FUZZ_EXAMPLES", "10"))
    rules = settings(max_examples=examples, suppress_health_check=[*HealthCheck], phases=[Phase.generate])
    for method, path in routes:
        with suppress(Unsatisfiable, SkipTest):  # it takes nothing that could be wrong
            rules(given(schema[path][method].as_strategy(generation_mode=mode))(call))()
    assert (answers.total() > 250, answers[200] > 0, answers[400] > 0, answers[401] < 50) == (True,) * 4, answers
