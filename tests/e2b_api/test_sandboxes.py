import time
from datetime import UTC, datetime, timedelta

import e2b
import httpx2
import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState

from sandyard.testing.target import eventually


def left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def ids(paginator):
    pages = []
    while paginator.has_next:
        pages.append([info.sandbox_id for info in paginator.next_items()])
    return pages


def test_metadata_gives_the_task_id(account):
    with Sandbox.create(metadata={"task_id": "nightly"}) as sbx:
        assert [info.id for info in account.native.list(task_id="nightly")] == [sbx.sandbox_id]


def test_a_sandbox_is_one_of_ours_from_create_to_confirmed_cleanup(account):
    sbx = Sandbox.create(timeout=100, metadata={"a": "b"}, envs={"V": "x"}, cpu_count=1, memory_mb=256)
    info, ours = sbx.get_info(), account.native.connect(sbx.sandbox_id)
    assert (info.template_id, info.metadata, info.state, info.cpu_count, info.memory_mb) == (
        "base",
        {"a": "b"},
        SandboxState.RUNNING,
        1,
        256,
    )
    assert (info.end_at - info.started_at, info.lifecycle["on_timeout"]) == (timedelta(seconds=100), "kill")
    assert (info.allow_internet_access, ours.latest.network, ours.latest.limits.memory) == (False, "none", 256 << 20)
    assert Sandbox.connect(sbx.sandbox_id).commands.run("echo $V").stdout == "x\n"
    assert (sbx.is_running(), sbx.kill(), ours.info().cleanup) == (True, True, "confirmed")
    assert (sbx.is_running(), sbx.kill(), Sandbox.kill("nonsense")) == (False, False, False)
    for call in (sbx.get_info, sbx.connect, sbx.pause, sbx.get_metrics, sbx.fork, sbx.create_snapshot):
        with pytest.raises(SandboxNotFoundException):
            call()
    with pytest.raises(SandboxNotFoundException):
        sbx.set_timeout(5)
    for call in (sbx.commands.run, sbx.files.read, sbx.files.list):
        with pytest.raises(e2b.SandboxNotRunningException):
            call("x")


def test_an_idempotency_key_makes_one_sandbox(account):
    for key in ("once", "-" * 255):
        assert Sandbox.create(idempotency_key=key).sandbox_id == Sandbox.create(idempotency_key=key).sandbox_id
    with pytest.raises(SandboxException, match=r"409.*different request"):
        Sandbox.create(idempotency_key="once", timeout=9)
    assert len(account.native.list()) == 2


def test_lists_are_filtered_ordered_and_paged(account):
    odd = {"k &%": "v =+%20é"}
    first, second, third = (Sandbox.create(metadata=odd if n else None).sandbox_id for n in range(3))
    Sandbox.pause(second)
    other = Sandbox.create("code-interpreter-v1")
    assert ids(Sandbox.list(limit=3)) == [[other.sandbox_id, third, second], [first]]
    assert ids(Sandbox.list(SandboxQuery(template="base"), limit=1, order="asc")) == [[first], [second], [third]]
    assert ids(Sandbox.list(SandboxQuery(metadata=odd))) == [[third, second]]
    assert ids(Sandbox.list(SandboxQuery(metadata=odd, state=[SandboxState.PAUSED]))) == [[second]]
    assert ids(Sandbox.list(SandboxQuery(started_after=other.get_info().started_at))) == [[other.sandbox_id]]


def test_a_timeout_grows_and_shrinks_and_connect_only_lengthens_it(sbx, account):
    sbx.set_timeout(1000)
    assert 990 < left(sbx.connect(timeout=10)) <= 1000
    sbx.set_timeout(100)
    assert 90 < left(sbx) <= 100 < 190 < left(sbx.connect(timeout=200))
    running = sbx.commands.run("sleep 600", background=True)
    sbx.set_timeout(1)
    with pytest.raises(e2b.SandboxNotRunningException):
        running.wait()
    assert eventually(lambda: account.native.connect(sbx.sandbox_id).info().state == "expired")


def test_a_pause_keeps_processes_and_outlasts_the_timeout(account):
    sbx = Sandbox.create()
    cat = sbx.commands.run("cat", background=True, stdin=True)
    sbx.set_timeout(30)
    assert (sbx.pause(), sbx.pause(), sbx.is_running()) == (True, False, False)
    assert sbx.get_info().state == SandboxState.PAUSED
    assert left(sbx) > 86_000
    with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
        sbx.commands.run("true")
    assert 40 < left(sbx.connect(timeout=50)) <= 50
    assert account.native.connect(sbx.sandbox_id).latest.on_expiry == "delete"
    cat.send_stdin("alive")
    cat.close_stdin()
    assert cat.wait().stdout == "alive"


def test_a_long_pause_ends_in_a_stop_that_keeps_the_files(account):
    sbx = Sandbox.create(lifecycle={"paused_retention": 2})
    sbx.files.write("f", "kept")
    sbx.pause()
    sbx.set_paused_retention(3600)
    eventually(lambda: account.native.connect(sbx.sandbox_id).latest.state == "stopped")
    assert 3500 < (sbx.get_info().paused_expires_at - datetime.now(UTC)).total_seconds() <= 3600
    assert sbx.connect().files.read("f") == "kept"


@pytest.mark.parametrize(("pause", "resume"), [({"mode": "filesystem"}, {}), ({}, {"on_resume": "reboot"})])
def test_a_reboot_keeps_only_files_and_has_sudo_again(sbx, pause, resume):
    sbx.commands.run("echo kept > f; sleep 600", background=True)
    eventually(lambda: sbx.files.exists("f") and sbx.files.read("f"))
    sbx.pause(**pause)
    sbx.connect(**resume)
    assert (sbx.commands.list(), sbx.commands.run("sudo cat f").stdout) == ([], "kept\n")


def test_a_timeout_can_pause_and_traffic_can_resume(account):
    sbx = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sbx.files.write("f", "kept")
    sbx.set_timeout(0)
    assert eventually(lambda: sbx.get_info().state == SandboxState.PAUSED)
    assert (sbx.files.read("f"), sbx.get_info().lifecycle["on_timeout"]) == ("kept", "pause")


def test_snapshots_and_forks_have_the_files_with_their_owners_and_metadata(account):
    sbx = Sandbox.create(metadata={"a": "b"}, envs={"V": "x"})
    sbx.files.write("f", "one", metadata={"k": "v"})
    unnamed, named = sbx.create_snapshot(), sbx.create_snapshot("mine", mode="filesystem")
    forks = sbx.fork(count=2, timeout=77)
    sbx.files.write("f", "two")
    copies = [*forks, Sandbox.create(unnamed.snapshot_id), Sandbox.create("mine:default")]
    for copy in copies:
        assert copy.commands.run("sudo cat f; echo $V; touch f").stdout == "onex\n"
        assert copy.files.get_info("f").metadata == {"k": "v"}
    assert (forks[1].get_info().metadata, 60 < left(forks[1]) <= 77) == ({"a": "b"}, True)
    pages = sbx.list_snapshots(limit=1)
    assert (pages.next_items(), pages.next_items(), pages.has_next) == ([named], [unnamed], False)
    assert Sandbox.list_snapshots(name="mine").next_items() == [named]
    with pytest.raises(e2b.TemplateException, match="uses snapshot"):
        Sandbox.delete_snapshot("mine")
    copies[-1].kill()
    assert (Sandbox.delete_snapshot("mine"), Sandbox.delete_snapshot(named.snapshot_id)) == (True, False)


def test_metrics_follow_the_load(account):
    sbx = Sandbox.create(memory_mb=256, cpu_count=1)
    [idle] = sbx.get_metrics()
    hog = sbx.commands.run("python -c \"x = b'1' * 80_000_000; print(flush=True)\nwhile 1: pass\"", background=True)
    next(iter(hog))
    busy = eventually(lambda: (last := sbx.get_metrics()[-1]).cpu_used_pct > 5 and last)
    assert idle.mem_used < 20e6 < 80e6 < busy.mem_used < busy.mem_total == 256 << 20
    assert (busy.cpu_count, 0 < busy.disk_used < busy.disk_total, sbx.get_metrics()[0]) == (1, True, idle)
    assert sbx.get_metrics(start=datetime.fromtimestamp(time.time() + 60, UTC)) == []


def test_a_volume_of_ours_is_mounted_by_its_name(account):
    account.native.volumes.create("shelf")
    Sandbox.create(volume_mounts={"/mnt/v": "shelf"}).files.write("/mnt/v/f", "shared", user="root")
    other = Sandbox.create(volume_mounts={"/mnt/w": "shelf"})
    assert (other.files.read("/mnt/w/f"), other.get_info().volume_mounts) == (
        "shared",
        [{"name": "shelf", "path": "/mnt/w"}],
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda _: Sandbox.create("nothing"), "template 'nothing' not found"),
        (lambda _: Sandbox.create("base", mcp={"duckduckgo": {}}), "does not serve the MCP gateway"),
        (lambda _: Sandbox.create(network={"egress_proxy": {"address": "x.invalid:1"}}), "does not serve egress_proxy"),
        (lambda _: Sandbox.create(network={"rules": {"a.invalid": [{}]}}), "does not serve rules"),
        (lambda _: Sandbox.create(network={"deny_out": ["a.invalid"]}), "cannot be denied"),
        (lambda _: Sandbox.create(metadata={"sandyard.e2b.public": "yes"}), "cannot start with"),
        (lambda _: Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "mode": "full"}}), "with its memory"),
        (lambda sbx: sbx.create_snapshot(mode="full"), "does not serve a snapshot with its memory"),
        (lambda sbx: sbx.set_paused_retention(None), "for ever"),
        (lambda _: e2b.Template.build(e2b.Template().from_base_image(), "x"), "sandyard image build"),
        (lambda _: e2b.Volume.create("x"), "sandyard volume create"),
    ],
)
def test_what_is_not_served_is_refused_by_name(sbx, account, call, words):
    with pytest.raises(Exception, match=words) as raised:
        call(sbx)
    assert (raised.type.__module__, len(account.native.list())) == ("e2b.exceptions", 1)


def test_policy_and_quota_hold(api, account):
    strict = {"api_key": api.key("strict").key}
    for asked in ({"timeout": 7200}, {"allow_internet_access": True}, {"network": {"allow_public_traffic": True}}):
        with pytest.raises(SandboxException, match=r"403.*tenants.strict.policy"):
            Sandbox.create(**asked, **strict)
    with Sandbox.create(timeout=3600, **strict) as sbx, Sandbox.create(**strict):
        with pytest.raises(e2b.RateLimitException, match="quota of sandboxes"):
            Sandbox.create(retries=0, **strict)
        for call in (lambda: sbx.set_timeout(7200), lambda: sbx.update_network({"allow_internet_access": True})):
            with pytest.raises(SandboxException, match="403"):
                call()
        assert (sbx.get_info().network["allow_public_traffic"], sbx.pause(), left(sbx) < 1800) == (False, True, True)
        assert sbx.connect().is_running()


def test_keys_tenants_and_tokens_hold(api, sbx, account):
    sbx.files.write("f", "private")
    with pytest.raises(e2b.AuthenticationException, match="E2B_API_KEY"):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    stranger, viewer = api.key("others").key, api.key(account.tenant, "viewer").key
    assert (Sandbox.kill(sbx.sandbox_id, api_key=stranger), ids(Sandbox.list(api_key=stranger))) == (False, [[]])
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(sbx.sandbox_id, api_key=stranger)
    assert Sandbox.get_info(sbx.sandbox_id, api_key=viewer.replace("sy_", "e2b_")).sandbox_id == sbx.sandbox_id
    with pytest.raises(SandboxException, match="403"):
        Sandbox.connect(sbx.sandbox_id, api_key=viewer)

    ours, theirs = sbx.connection_config.sandbox_headers, Sandbox.create().connection_config.sandbox_headers
    for token in (ours["X-Access-Token"], theirs["X-Access-Token"], sbx.traffic_access_token, account.key, ""):
        answer = httpx2.get(f"{api.url}/files?path=f", headers=ours | {"X-Access-Token": token})
        assert answer.status_code == (200 if token == ours["X-Access-Token"] else 401)

    key = api.key(account.tenant)
    guest = Sandbox.connect(sbx.sandbox_id, api_key=key.key)
    running, url = guest.commands.run("sleep 600", background=True), guest.download_url("f")
    assert httpx2.get(url).text == "private"
    api.own.client.keys.revoke(key.id)
    with pytest.raises(Exception, match=r"(?i)error|reach|connection"):
        running.wait()
    with pytest.raises(e2b.AuthenticationException, match="revoked"):
        guest.commands.run("true")
    assert (httpx2.get(url).status_code, sbx.files.read("f")) == (401, "private")


def test_what_comes_from_an_unused_base_has_its_account_and_a_templates_network_keeps_deny_out(account):
    account.native.templates.create("wide", snapshot=Sandbox.create().create_snapshot().snapshot_id, network="open")
    sbx = Sandbox.create("wide", network={"deny_out": ["11.22.33.44"]})
    assert sbx.get_info().network["deny_out"] == ["11.22.33.44"]
    assert sbx.commands.run("whoami; sudo whoami").stdout == "user\nroot\n"


def test_a_new_retention_counts_from_now(sbx):
    sbx.pause(mode="filesystem")
    asked_at = datetime.now(UTC) - timedelta(milliseconds=1)  # to which times are cut
    sbx.set_paused_retention(3600)
    assert sbx.get_info().paused_expires_at >= asked_at + timedelta(hours=1)


def test_the_ways_of_older_sdks_are_served(sbx, account):
    """Some connect with the headers of a call to the sandbox, others take its token from its description."""
    url = f"{account.url}/sandboxes/{sbx.sandbox_id}"
    headers = {"X-API-Key": account.key, "E2b-Sandbox-Id": sbx.sandbox_id, "E2b-Sandbox-Port": "49983"}
    token = httpx2.post(f"{url}/connect", headers=headers, json={}).json()["envdAccessToken"]
    assert httpx2.get(url, headers=headers).json()["envdAccessToken"] == token
    assert [*httpx2.post(sbx.upload_url("f"), content=b"").json()[0]] == ["name", "type", "path"]  # and no more
