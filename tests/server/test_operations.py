"""What follows from an operation's declaration, and what a runner owns."""

import asyncio
import gc
import json
import socket
from dataclasses import replace

import httpx2
import pytest

from sandyard import SandyardError
from sandyard.home import Home
from sandyard.model.access import Permission
from sandyard.model.catalog import SnapshotRequest
from sandyard.model.code import Cell
from sandyard.model.errors import ErrorCode
from sandyard.model.request import SandboxRequest
from sandyard.server.api.call import Call
from sandyard.server.api.e2b.app import E2bApi
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.v1 import catalog, cells
from sandyard.server.api.v1 import sandboxes as v1
from sandyard.server.api.v1.table import TABLES
from sandyard.server.daemon.server import Server
from sandyard.server.node.hooks.mounts import MountsHook
from sandyard.server.node.processes import Processes
from sandyard.server.services import Services
from sandyard.server.store import sandboxes
from sandyard.testing.target import eventually
from support.images import layer

# These change nothing that is on record, or are a connection that cannot be repeated.
WITHOUT_REPLAY = {
    "dry_run",
    "dry_run_stack",
    "probe_target",
    "open_tunnel",
    "write_to_tunnel",
    "issue_ticket",
    "stop_server",
}
WITHOUT_REPLAY |= {"dry_run_build", "dry_run_commit"}

BOX = "/v1/sandboxes/box"
CHANGES = [
    ("POST", "/v1/sandboxes", {"name": "box"}),
    ("POST", f"{BOX}/extend", {"ttl": 2000}),
    ("POST", f"{BOX}/lifetime", {"retain": 2000}),
    ("POST", f"{BOX}/processes", {"command": "sleep 600"}),
    ("POST", f"{BOX}/files/mkdir", {"path": "a"}),
    ("PUT", f"{BOX}/files/content?path=a/file", "contents"),
    ("POST", f"{BOX}/files/move", {"path": "a", "destination": "b"}),
    ("POST", f"{BOX}/files/remove", {"path": "b", "recursive": True}),
    ("PUT", f"{BOX}/network", {"mode": "none"}),
    ("POST", f"{BOX}/ports", {"port": 8000}),
    ("DELETE", f"{BOX}/ports/8000", None),
    ("POST", f"{BOX}/snapshots", {"name": "saved"}),
    ("POST", "/v1/templates", {"name": "kept", "snapshot": "saved"}),
    ("DELETE", "/v1/templates/kept", None),
    ("DELETE", "/v1/snapshots/saved", None),
    ("POST", f"{BOX}/commit", {"name": "made:1"}),
    ("DELETE", "/v1/images?name=made:1", None),
    ("POST", f"{BOX}/fork", {"name": "fork"}),
    ("POST", f"{BOX}/pause", None),
    ("POST", f"{BOX}/resume", None),
    ("POST", f"{BOX}/stop", None),
    ("DELETE", BOX, None),
    ("POST", "/v1/volumes", {"name": "room"}),
    ("DELETE", "/v1/volumes/room", None),
    ("POST", "/v1/datasets/data?empty=true", None),
    ("DELETE", "/v1/datasets/data", None),
    ("PUT", "/v1/secrets/WORD", {"value_base64": "eA=="}),
    ("DELETE", "/v1/secrets/WORD", None),
    ("PUT", "/v1/images/logins/registry.invalid", {"username": "ada", "password": "hush"}),
    ("DELETE", "/v1/images/logins/registry.invalid", None),
    ("POST", "/v1/keys", None),
    ("DELETE", "/v1/sandboxes?everything=true", None),
]


def test_every_operation_that_changes_something_declares_its_replay():
    operations = [operation for table in TABLES for operation in table.rows]
    changes = [each for each in operations if not each.routes[0].startswith("GET")]
    assert {each.handler.__name__ for each in changes if not each.replay} == WITHOUT_REPLAY


def test_a_repeat_of_any_change_is_a_replay_and_another_request_cannot_use_its_id(own):
    own.client.list()
    transport = httpx2.HTTPTransport(uds=str(own.home / "server.sock"))
    with httpx2.Client(transport=transport, base_url="http://sandyard", timeout=60) as http:
        for number, (method, path, body) in enumerate(CHANGES):
            headers = {"Idempotency-Key": f"change-{number}"}
            first = http.request(method, path, json=body, headers=headers)
            assert first.is_success, (path, first.text)
            before = own.client.events()
            again = http.request(method, path, json=body, headers=headers)
            answers = [each.json().get("items", [each.json()])[0] for each in (first, again)]
            assert (again.status_code, *(each["replayed"] for each in answers)) == (first.status_code, False, True), (
                path
            )
            other = http.post("/v1/volumes", json={"name": "other"}, headers=headers)
            assert (other.json()["error"]["subtype"], own.client.events()) == ("request_id_reused", before), path


@pytest.fixture
async def server(scratch):
    home = Home.locate(scratch / "home")
    home.create()
    made = Server(Services(home, private=True))
    await made.load()
    yield made.services
    await made.close(end_sandboxes=True)


def call_to(services):
    return Call({"type": "http", "headers": [], "caller": services.local_caller}, None, services)


async def test_nothing_of_a_runner_outlives_its_sandbox(server):
    box = await v1.create_sandbox(call_to(server), SandboxRequest())
    gc.collect()
    assert [runner.id for runner in server.runners] == [box.id]
    await v1.delete_sandbox(call_to(server), box.id)
    await server.database.run(lambda db: None)  # for its last tasks to end
    gc.collect()
    assert [*server.runners] == []


async def test_a_snapshot_needs_the_sandboxs_lease(server):
    def give_to(db, node, holder):
        record = sandboxes.get(db, box.id)
        sandboxes.hand_over(db, replace(record, node=node, holder=holder, epoch=record.epoch + 1))

    box = await v1.create_sandbox(call_to(server), SandboxRequest())
    await server.database.run(give_to, "another node", "another server")
    with pytest.raises(SandyardError, match="another server may have taken it over"):
        await catalog.take_snapshot(call_to(server), box.id, SnapshotRequest())
    await server.database.run(give_to, server.database.node, "an earlier server")
    assert (await catalog.take_snapshot(call_to(server), box.id, SnapshotRequest())).sandbox_id == box.id
    assert (await v1.delete_sandbox(call_to(server), box.id)).cleanup == "confirmed"


async def test_only_a_decision_on_work_needs_the_permission_data(server):
    box = await v1.create_sandbox(call_to(server), SandboxRequest())
    call = call_to(server)
    call.caller = replace(call.caller, permissions=frozenset({Permission.CREATE}))
    for work in ("commit", "discard"):
        with pytest.raises(SandyardError, match="needs the permission data"):
            await v1.delete_sandbox(call, box.id, work=work)
    assert (await v1.delete_sandbox(call, box.id, work="later")).cleanup == "confirmed"


async def test_a_change_that_does_not_record_its_request_is_a_bug(server):
    @Operations("toys").add("POST /v1/toys", Permission.CREATE, replay=Replay("toy", lambda call: ["same"]))
    async def forgetful(call):
        return None

    with pytest.raises(RuntimeError, match="did not record its request"):
        await forgetful(call_to(server))


async def test_no_call_uses_a_connection_whose_hooks_did_not_all_run(server, monkeypatch):
    box = await v1.create_sandbox(call_to(server), SandboxRequest())
    runner = server.runners.of(box.id)
    runner.link.drop()
    with monkeypatch.context() as patch:
        patch.setattr(MountsHook, "on_connect", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            await runner.connect()
        assert runner.link.connection is None
    assert (await runner.connect()).record.id == box.id
    await v1.delete_sandbox(call_to(server), box.id)


async def test_a_call_that_is_denied_does_not_keep_a_sandbox_alive(server):
    box = await v1.create_sandbox(call_to(server), SandboxRequest(inherit_auth=True), confirm_inherit_auth=True)
    before = server.runners.connection(box.id).called_at
    with pytest.raises(SandyardError, match="an inherited key cannot enter"):
        await server.runners.connect(replace(server.local_caller, sandbox_id="sbx-another"), box.id)
    assert server.runners.connection(box.id).called_at == before
    await v1.delete_sandbox(call_to(server), box.id)


async def test_a_body_that_is_too_large_is_refused_while_its_server_is_looked_for(server):
    async def receive():
        return {"type": "http.request", "body": bytes(9 << 20), "more_body": True}

    call = Call({"type": "http", "headers": [], "caller": server.local_caller}, receive, server)
    with pytest.raises(SandyardError, match="larger than the limit"):
        await v1.create_sandbox.subject(call)


def test_an_upload_that_has_stalled_does_not_hold_up_its_retry(own):
    own.client.list()
    archive, path = layer("file"), "/v1/images/import?name=made:1"
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nIdempotency-Key: same\r\nContent-Length: {len(archive)}\r\n\r\n"
    transport = httpx2.HTTPTransport(uds=str(own.home / "server.sock"))
    with socket.socket(socket.AF_UNIX) as stalled, httpx2.Client(transport=transport, timeout=30) as http:
        stalled.connect(str(own.home / "server.sock"))
        stalled.sendall(head.encode() + archive[:20])
        eventually(lambda: [*(own.home / "images/incoming").glob("*")])
        retry = http.post(f"http://sandyard{path}", content=archive, headers={"Idempotency-Key": "same"})
    assert (retry.status_code, retry.json()["replayed"]) == (201, False)


async def e2b_execute(server, box, **body):
    """Return the status of a call to E2B's interpreter, once the tasks that it left have ended."""
    api, sent = E2bApi(server), []

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": f"/49999/{box.id}/execute", "query_string": b"", "headers": []}
    await api.dispatcher(scope | {"caller": server.local_caller}, receive, send)
    await asyncio.gather(*api._tasks._running)
    return sent[0]["status"]


async def test_an_error_while_a_long_cell_is_sent_keeps_its_status_for_e2b(server, monkeypatch):
    async def unreachable(*_, **__):
        raise SandyardError(ErrorCode.UNAVAILABLE, "sandbox_unreachable", "try again", retryable=True)

    box, code = await v1.create_sandbox(call_to(server), SandboxRequest()), "#" * 300_000
    monkeypatch.setattr(Processes, "write", unreachable)
    assert await e2b_execute(server, box, code=code) == 503
    with pytest.raises(SandyardError) as ours:
        await cells.run_cell(call_to(server), box.id, Cell(code=code))
    assert ours.value.effect == "applied"
    await v1.delete_sandbox(call_to(server), box.id)


async def test_an_e2b_cell_that_was_refused_is_not_interrupted(server, monkeypatch):
    box = await v1.create_sandbox(call_to(server), SandboxRequest())
    monkeypatch.setattr(Processes, "kill", lambda *_: 1 / 0)
    assert await e2b_execute(server, box, code="1", context_id="missing") == 404
    await v1.delete_sandbox(call_to(server), box.id)


def test_a_replay_that_takes_what_its_handler_lacks_is_refused_as_it_is_declared():
    async def make(call: Call, name: str) -> None: ...

    with pytest.raises(TypeError, match="make has no parameter result"):
        Operations().add("POST /v1/toys/{name}", replay=Replay("toy", answer=lambda earlier, name, result: None))(make)
