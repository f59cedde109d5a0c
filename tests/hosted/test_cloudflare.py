"""The driver `cloudflare` and its Worker, on real workerd."""

import asyncio
import json
import os
import secrets
import time
import urllib.error
import urllib.request
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

from sandyard import SandyardError
from sandyard.backends.cloudflare.driver import CloudflareDriver, CloudflareOptions
from sandyard.backends.contract import Alive, Ended, Installation
from sandyard.model.request import SandboxRequest
from sandyard.testing.target import eventually
from support.harness import refusal
from support.hosted import COUNTED, FAULTS, conformance, conforms, finding, holding, run_suite, spoiled_home, table
from support.suite import passed
from support.workerd import KEY, Workerd

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]  # the first installs workerd

CREATE, COMMAND, DELETE = r"^POST \S+/create ", r'^POST \S+/start .*"command"', r"^POST \S+/delete "


@pytest.fixture(scope="module")
def workerd(module_scratch):
    with Workerd(module_scratch / "workerd") as made:
        yield made


@pytest.fixture(scope="module")
def own(workerd, new_home, module_scratch):
    home = module_scratch / "cloudflare"
    with spoiled_home(new_home, home, workerd.port, KEY, lambda url: table("cloudflare", url)) as made:
        yield made


@pytest.fixture
def spoiler(own):
    with own.spoiler.afresh() as made:
        yield made


def create(own, **request):
    return own.client.create(isolation="js-isolate", confirm=True, **request)


@pytest.fixture
def box(own, spoiler):
    with create(own) as made:
        yield made


@pytest.fixture
async def driver(own, scratch):
    options = CloudflareOptions(url=own.spoiler.url, api_key_env="HOSTED_TEST_KEY")
    yield (made := CloudflareDriver(Installation(scratch.name, scratch, scratch), options))
    await made.close()


def post(workerd, path, key=KEY, body=b"{}"):
    request = urllib.request.Request(workerd.url + path, body, {"Authorization": f"Bearer {key}"})
    try:
        answer = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, json.load(answer)


def mark_of(spoiler):
    return spoiler.seen[-1].split("/")[2]


@pytest.mark.parametrize(("marks", "least"), [("not heavy", 58), pytest.param("heavy", 2, marks=pytest.mark.long)])
def test_it_passes_the_conformance_suite(workerd, scratch, marks, least):
    done = conformance(scratch, "cloudflare", workerd.url, KEY, "--yes", "--timeout=800", "-m", marks)
    assert conforms(done) >= least


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.skipif(os.environ.get("SANDYARD_LIVE_CLOUDFLARE") != "1", reason="SANDYARD_LIVE_CLOUDFLARE=1 is not set")
def test_a_live_worker_passes_the_conformance_suite(scratch):
    url = os.environ.get("CLOUDFLARE_BRIDGE_URL")
    assert url, "set CLOUDFLARE_BRIDGE_URL to the address of your bridge Worker"
    config = f'[backends.live]\ndriver = "cloudflare"\nurl = {json.dumps(url)}\n'
    assert passed(run_suite(scratch, config, "", "live", "--yes", "--timeout=800")) >= 60


def test_the_suite_makes_nothing_until_its_cost_is_confirmed(spoiler, scratch):
    done = conformance(scratch, "cloudflare", spoiler.url, KEY)
    assert (done.returncode, "confirm that with --yes" in done.stdout, spoiler.count(CREATE)) == (10, True, 0)


def test_only_a_request_that_names_an_isolate_gets_one(own, box):
    error = refusal(own.client.create, confirm=True)
    assert (error.code, "has isolation js-isolate" in error.message) == ("UNSUPPORTED", True)
    assert box.exec(["python3", "-V"]).exit_code == 127


def test_a_command_has_neither_the_key_nor_a_network(box, spoiler):
    said = box.exec(f"env; curl {spoiler.url}/from-inside; git clone {spoiler.url}/from-inside")
    assert (said.ok, KEY in said.stdout + said.stderr, spoiler.count(r"^\w+ /from-inside")) == (False, False, 0)


def test_a_timeout_stops_a_command_and_is_told_from_its_exit_code(box):
    result = box.exec("while :; do echo x >> n; sleep 0.01; done", timeout=0.5)
    assert (result.status, result.exit_code, box.exec("exit 124", timeout=60).exit_code) == ("timed_out", None, 124)
    first, second = box.exec("wc -l n; sleep 0.1; wc -l n").stdout.splitlines()
    assert first == second


def test_long_output_keeps_its_head_and_its_tail(box):
    whole = "".join(f"{number}\n" for number in range(1, 100_001)).encode()
    assert box.exec("seq 100000").stdout_bytes == whole
    result = box.exec("seq 100000", max_output=100_000)
    assert (result.stdout_bytes, result.stdout_size) == (whole[:50_000] + whole[-50_000:], len(whole))


@pytest.mark.parametrize(
    ("glob", "names"), [("?.py", "a.py"), ("[!a-b]*", "c+d *"), ("*b*.p[xy]", "ab.py"), ("\\*", "*"), ("c+?", "c+d")]
)
def test_find_matches_as_a_shell_does(box, glob, names):
    box.exec("touch a.py ab.py c+d '*'", check=True)
    assert {entry.name for entry in box.files.find(glob)} == set(names.split())


@pytest.mark.parametrize("fault", FAULTS)
def test_a_spoiled_create_command_and_delete_each_take_effect_once(own, workerd, spoiler, fault):
    for call in (CREATE, COMMAND, DELETE):
        spoiler.spoil(call, **FAULTS[fault], times=2)
    with create(own) as box:
        result, listing = box.exec(COUNTED), f"/v1/{mark_of(spoiler)}/list"
        assert (result.stdout, result.exit_code, box.files.read("n")) == ("x\n", 3, b"x\n")
        assert post(workerd, listing) == (200, {"ids": [box.id]})
    assert [spoiler.count(call) for call in (CREATE, COMMAND, DELETE)] == [3, 3, 3]
    assert (box.latest.cleanup, post(workerd, listing)) == ("confirmed", (200, {"ids": []}))


def test_a_create_that_is_never_answered_fails_and_is_removed(own, workerd, spoiler):
    spoiler.spoil(CREATE, delivered=True, times=99)
    box = own.client.connect(refusal(create, own).sandbox_id)
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, post(workerd, f"/v1/{mark_of(spoiler)}/list")) == ("failed", (200, {"ids": []}))


@pytest.mark.parametrize("delivered", [True, pytest.param(False, marks=pytest.mark.long)])
def test_a_command_runs_once_though_the_server_dies_while_sending_it(own, box, spoiler, delivered):
    spoiler.spoil(COMMAND, delivered=delivered, then=own.server().kill)
    with suppress(SandyardError):
        box.exec(COUNTED, request_id=box.id)
    assert (box.exec(COUNTED, request_id=box.id).exit_code, box.files.read("n")) == (3, b"x\n")


def test_a_restart_of_the_worker_keeps_files_and_loses_what_was_running(box, workerd):
    script = "echo x >> n; sleep 600"
    process = box.spawn(script, stdin=b"", request_id=box.id)
    eventually(lambda: box.exec("cat n").stdout)
    workerd.kill()
    workerd.start()
    for call in (process.wait, lambda: box.exec(script, request_id=box.id)):
        assert refusal(call).subtype == "process_lost"
    assert (process.info().exit_code, box.files.read("n")) == (None, b"x\n")


def test_the_alarm_erases_a_sandbox_with_no_server_alive(own, workerd):
    with create(own, ttl=3) as box:
        box.files.write("f", token := secrets.token_hex())
        box.spawn("while :; do cat f > g; sleep 0.1; done", stdin=b"")
        assert holding(workerd.folder / "disk", token)
        own.kill_server()

        def erased():
            with suppress(FileNotFoundError):
                return not holding(workerd.folder / "disk", token)

        eventually(erased)
        assert box.info().state == "expired"


async def test_it_lists_its_own_and_keeps_an_expired_one_for_the_sweep(driver, box):
    await driver.create("sbx_kept", SandboxRequest(), None)
    instance = await driver.create("sbx_brief", SandboxRequest(ttl=1), None)
    while isinstance(found := await driver.find("sbx_brief"), Alive):
        await asyncio.sleep(0.1)
    assert (isinstance(found, Ended), found.failure, found.at >= instance.expires_at - 0.01) == (True, None, True)
    assert (await driver.owned(), await driver.find(box.id)) == (["sbx_brief", "sbx_kept"], None)
    assert [await driver.delete(name) for name in ("sbx_brief", "sbx_kept", box.id)] == [True, True, False]
    assert (await driver.owned(), box.exec("true").ok) == ([], True)


def test_the_worker_refuses_a_wrong_key_and_bad_calls(workerd):
    assert [post(workerd, "/v1/mark/list", key)[0] for key in ("", "wrong", KEY + "k", KEY)] == [401, 401, 401, 200]
    calls = [("/", b"{}"), ("/v1/mark/list", b"["), ("/v1/mark/sbx/create", b"{}"), ("/v1/mark/sbx/walk", b"{}")]
    assert [post(workerd, path, body=body)[0] for path, body in calls] == [400, 400, 400, 410]


@pytest.mark.parametrize("key", ["", "short"])
def test_a_worker_with_no_good_key_serves_nobody(workerd, key):
    workerd.kill()
    try:
        workerd.start(key)
        status, said = post(workerd, "/v1/mark/list", key)
        assert (status, "wrangler secret put BRIDGE_KEY" in said["message"]) == (403, True)
    finally:
        workerd.kill()
        workerd.start()


@pytest.mark.long
def test_doctor_names_a_missing_key_and_its_remedy(own):
    ready, check = finding(own, "cloudflare: key", HOSTED_TEST_KEY="")
    assert (ready, check["remedy"]) == (False, "export HOSTED_TEST_KEY=YOUR_KEY && sandyard server stop")


@pytest.fixture
def agent(workerd):
    """An object of the user's own class, with a file, a key and an alarm."""
    call = partial(workerd.agent, name := f"user 7/{secrets.token_hex(4)}?é")
    call("fs", "mkdir", "/workspace")
    call("fs", "writeFile", "/workspace/notes", "mine")
    call("remember", "kept")
    return SimpleNamespace(
        address=f"AGENTS/{name}", call=call, read=lambda path: call("fs", "readFile", f"/workspace/{path}", "utf8")
    )


def attach(own, address, **request):
    return own.client.attach("cloudflare", address, confirm=True, **request)


def test_an_attached_object_shares_its_files_and_keeps_all_that_it_had(own, workerd, spoiler, agent):
    before = agent.call("about")
    with attach(own, agent.address) as box:
        report, listing = box.report(), f"/v1/{mark_of(spoiler)}/list"
        assert (report.sandbox.attached.native_id, report.sandbox.isolation) == (agent.address, "js-isolate")
        assert [check.ok for check in report.canaries] == [True, True]
        assert box.exec("cat notes; echo made > made; echo more >> made; ls").stdout == "minemade\nnotes\n"
        agent.call("restart")
        agent.call("fs", "writeFile", "/workspace/later", "theirs")
        assert (box.files.read("later"), agent.read("made")) == (b"theirs", "made\nmore\n")
        with pytest.raises(FileNotFoundError):
            box.files.read("none")
        process = box.spawn("while :; do echo x >> n; sleep 0.01; done", stdin=b"")
        eventually(lambda: isinstance(agent.read("n"), str))
    assert (box.latest.cleanup, post(workerd, listing)) == ("confirmed", (200, {"ids": []}))
    written = agent.read("n")
    time.sleep(0.2)
    assert (agent.read("n"), process.info().status, agent.read("notes")) == (written, "cancelled", "mine")
    assert sorted(each["name"] for each in agent.call("fs", "readdir", "/workspace")) == ["later", "made", "n", "notes"]
    assert agent.call("about") == before | {"keys": {"own": "kept"}, "alarm": 4e12}


@pytest.mark.long
def test_an_object_is_attached_by_its_id_and_takes_a_tree_with_a_large_file(own, agent, scratch):
    (scratch / "in/sub").mkdir(parents=True)
    (scratch / "in/sub/large").write_bytes(data := os.urandom(5 << 20))
    (scratch / "in/sub/large").chmod(0o750)
    (scratch / "in/empty").touch()
    (scratch / "in/link").symlink_to("sub/large")
    with attach(own, f"AGENTS:{agent.call('about')['id'].upper()}") as box:
        assert box.latest.attached.native_id == f"AGENTS:{agent.call('about')['id']}"
        box.files.upload(scratch / "in", "tree")
        box.files.move("tree", "moved")
        assert (box.files.read("moved/link") == data, box.files.stat("moved/sub/large").mode) == (True, 0o750)
        assert {entry.name for entry in box.files.find("*")} == {"notes", "moved", "sub", "large", "empty", "link"}
    assert agent.call("fs", "stat", "/workspace/moved/sub/large")["size"] == len(data)


def test_a_command_gets_nothing_of_an_attached_object_but_its_files(own, agent):
    with attach(own, agent.address) as box:
        for command in ("git init", "assets publish notes", "artifacts repo list"):
            said = box.exec(command)
            assert (said.exit_code, "gives only its files" in said.stderr) == (1, True), said.stderr


@pytest.mark.long
def test_the_alarm_ends_the_commands_of_an_attached_object_and_leaves_its_files(own, workerd, agent):
    box = attach(own, agent.address, ttl=2)
    token = secrets.token_hex(8)
    box.exec(f"echo {token}{token}")
    box.spawn("while :; do echo x >> n; sleep 0.01; done", stdin=b"")
    own.kill_server()

    def holders():
        with suppress(FileNotFoundError):
            return holding(workerd.folder / "disk", token * 2)
        return True

    assert holders()
    eventually(lambda: not holders())
    written = agent.read("n")
    assert (box.info().state, agent.read("notes"), agent.read("n"), written[:2]) == ("expired", "mine", written, "x\n")


def test_what_cannot_be_attached_is_refused_with_the_reason(own, spoiler, box, agent):
    ours = f"{mark_of(spoiler)}/{box.id}"
    for address, on_end, words in [
        ("AGENTS", "keep", "give BINDING/NAME"),
        ("AGENTS/misspelt", "keep", "Workspace is empty"),
        (f"AGENTS:{'0' * 64}", "keep", "not the ID of an object"),
        ("AGENT/a", "keep", "only AGENTS, PLAIN, OLD, OTHER_BRIDGE; add it"),
        ("BRIDGE_KEY/a", "keep", "no Durable Object binding"),
        ("PLAIN/a", "keep", "needs withWorkspace"),
        ("OLD/a", "keep", "the bridge's compatibility_date"),
        (f"SANDBOXES/{ours}", "keep", "Sandyard's own"),
        (f"OTHER_BRIDGE/{ours}", "keep", "that Sandyard made"),
        (agent.address, "delete", "cannot be deleted"),
    ]:
        error = refusal(attach, own, address, on_end=on_end)
        assert (error.subtype, error.effect, words in error.message) == ("not_attachable", "none", True), error.message
