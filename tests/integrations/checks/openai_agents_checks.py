"""Run by ../test_frameworks.py."""

import io
import json
import tarfile
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.entries import File
from agents.sandbox.manifest import Environment
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import User
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from sandyard import AsyncClient, SandyardError
from sandyard.integrations.openai_agents import SandyardClient, SandyardOptions
from support.frameworks import example, only_loopback  # noqa: F401


@pytest.fixture(autouse=True)
def _nothing_is_left(shared):
    yield
    assert shared.client.list() == []


@pytest.fixture
async def session():
    manifest = Manifest(root="/srv/work", environment=Environment(value={"A": "b"}), users=[User(name="guest")])
    async with await SandyardClient().create(manifest=manifest, options=SandyardOptions(exposed_ports=[8000])) as made:
        yield made


def calling(*calls):
    """Makes these calls, and then answers with what the last one gave."""
    answer = {"responder": lambda call: [assistant_message(call.input[-1]["output"])]}
    return ScriptedModel([*([call] for call in calls), answer])


def shell(command):
    return function_call("exec_command", {"cmd": command}, call_id="shell")


def test_the_example_answers_with_what_its_sandbox_computed():
    patch = "*** Begin Patch\n*** Add File: add.py\n+print(sum(map(int, open('n.txt'))))\n*** End Patch"
    write = ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="patch", input=patch)
    answer = example("openai_agent.py")(calling(write, shell("python3 add.py")))
    assert "exited with code 0" in answer
    assert answer.endswith("42\n")


async def test_a_sandbox_that_expires_under_a_command_fails_the_run():
    options = SandyardOptions(request={"ttl": 2})
    config = RunConfig(sandbox=SandboxRunConfig(client=SandyardClient(), options=options), tracing_disabled=True)
    model = calling(shell("sleep 60"))
    with pytest.raises(Exception, match="end of its ttl"):
        await Runner.run(SandboxAgent(name="a", model=model), "go", run_config=config)
    assert len(model.calls) == 1


async def test_commands_get_the_manifests_root_variables_and_users(session):
    result = await session.exec("echo $PWD $A $(whoami); echo e >&2; exit 3", user="guest")
    assert (result.stdout, result.stderr, result.exit_code) == (b"/srv/work b guest\n", b"e\n", 3)
    assert (await session.exec("kill -TERM $$")).exit_code == 143
    for run in (session.exec, session.pty_exec_start):
        assert [(await run(f"echo {word}")).exit_code for word in ("\0", "a" * 200_000)] == [126, 126]
    with pytest.raises(errors.ExecTimeoutError):
        await session.exec("sleep 60", timeout=0.1)


async def test_files_stay_within_the_workspace_and_obey_their_modes(session):
    await session.write(Path("d/a"), io.BytesIO(b"\xff" * 10))
    assert (await session.read(Path("d/a"))).read() == b"\xff" * 10
    assert await session.read_bounded(Path("d/a"), max_bytes=3) == b"\xff" * 3
    assert [entry.path for entry in await session.ls("d")] == ["/srv/work/d/a"]
    await session.exec("ln -s /etc/passwd link; chmod 600 d/a")
    with pytest.raises(errors.WorkspaceReadNotFoundError):
        await session.read(Path("missing"))
    with pytest.raises(errors.InvalidManifestPathError):
        await session.read(Path("link"))
    with pytest.raises(errors.WorkspaceArchiveReadError):
        await session.read(Path("d/a"), user="guest")
    with pytest.raises(errors.WorkspaceArchiveWriteError):
        await session.write(Path("d/a"), io.BytesIO(), user="guest")


async def test_a_command_outlives_its_call_and_is_typed_to(session):
    update = await session.pty_exec_start("stty -echo; read n; echo got $n; exit 5", tty=True, yield_time_s=0.25)
    assert (update.exit_code, update.output) == (None, b"")
    last = await session.pty_write_stdin(session_id=update.process_id, chars="7\n", yield_time_s=30)
    assert (last.process_id, last.exit_code, last.output.endswith(b"got 7\r\n")) == (None, 5, True)
    with pytest.raises(errors.PtySessionNotFoundError):
        await session.pty_write_stdin(session_id=update.process_id, chars="")


async def test_output_is_given_once_in_whole_characters_and_within_a_limit(session):
    script = r"printf 'a\303'; until [ -e go ]; do sleep 0.05; done; printf '\251'"
    first = await session.pty_exec_start(script, yield_time_s=0.25)
    with pytest.raises(RuntimeError, match="stdin is not available"):
        await session.pty_write_stdin(session_id=first.process_id, chars="x")
    await session.exec("touch go")
    rest = await session.pty_write_stdin(session_id=first.process_id, chars="", yield_time_s=30)
    assert (first.output + rest.output).decode() == "aé"
    long = await session.pty_exec_start("head -c 3145728 /dev/zero", yield_time_s=30)
    assert long.output == b"[sandyard: 2,097,152 bytes left out]\n" + bytes(1 << 20)


async def test_a_port_is_reached_at_an_address_that_stays(session, shared):
    await session.exec("echo hi > index.html")
    await session.pty_exec_start("python3 -m http.server --bind 127.0.0.1 8000", yield_time_s=0.25)
    wait = "until bash -c ': </dev/tcp/127.0.0.1/8000'; do sleep 0.05; done"
    await session.exec(wait, timeout=60)
    endpoint = await session.resolve_exposed_port(8000)
    assert await session.resolve_exposed_port(8000) == endpoint
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(endpoint.url_for("http")) as answer:
        assert answer.read() == b"hi\n"
    await session.pty_terminate_all()
    assert shared.client.connect(session.state.sandbox_id).processes(running=True) == []


async def test_a_session_resumes_in_its_own_sandbox_or_else_from_its_snapshot(shared, tmp_path):
    def stored(state):
        return client.deserialize_session_state(json.loads(json.dumps(client.serialize_session_state(state))))

    client = SandyardClient()
    manifest = Manifest(entries={"brief": File(content=b"1"), "token": File(content=b"2", ephemeral=True)})
    options = SandyardOptions(request={"labels": {"team": "x"}})
    first = await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path), manifest=manifest, options=options)
    await first.start()
    await first.exec("echo work > made; echo changed > token; ln -s /usr/bin/env env")
    shared.client.connect(first.state.sandbox_id).stop()
    async with await client.resume(stored(first.state)) as second:
        assert second.state.sandbox_id == first.state.sandbox_id
        with tarfile.open(fileobj=await second.persist_workspace()) as archive:
            assert sorted(archive.getnames()) == [".", "./brief", "./env", "./made"]
    async with await client.resume(stored(second.state)) as third:
        assert (await third.exec("cat made brief token; readlink env")).stdout == b"work\n12/usr/bin/env\n"
        assert [info.id for info in shared.client.list(labels={"team": "x"})] == [third.state.sandbox_id]
        assert third.state.sandbox_id != first.state.sandbox_id


async def test_a_snapshot_is_restored_despite_hard_links_a_pipe_and_a_log_that_grows(session):
    await session.exec(f"echo kept > a; ln a {'b' * 200}; mkfifo pipe; head -c 4000000 /dev/zero > log")
    await session.exec("(while :; do echo >> log; done) >/dev/null 2>&1 & echo $! > /tmp/pid")
    snapshot = await session.persist_workspace()
    await session.exec("kill $(cat /tmp/pid); rm *")
    await session.hydrate_workspace(snapshot)
    assert (await session.exec("cat a b*; ls log pipe")).stdout == b"kept\nkept\nlog\n"


async def test_a_cleanup_that_is_not_confirmed_is_reported(monkeypatch):
    async def unconfirmed(**how):
        return (await delete(**how)).model_copy(update={"cleanup": "unknown"})

    made = await SandyardClient().create()
    delete = made._inner.box.delete
    monkeypatch.setattr(made._inner.box, "delete", unconfirmed)
    with pytest.warns(RuntimeWarning, match="is not confirmed"):
        await made.shutdown()


async def test_a_resume_that_is_refused_makes_no_second_sandbox(session, served):
    async with AsyncClient(served.url, "sy_wrong") as stranger:
        with pytest.raises(SandyardError) as refused:
            await SandyardClient(stranger).resume(session.state)
    assert (refused.value.code, refused.value.request_id) == ("UNAUTHENTICATED", None)


async def test_an_archive_cannot_name_a_path_outside_the_workspace(session):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("../outside"))
    with pytest.raises(errors.WorkspaceArchiveWriteError) as refused:
        await session.hydrate_workspace(io.BytesIO(data.getvalue()))
    assert refused.value.context["member"] == "../outside"


async def test_a_start_that_fails_deletes_its_sandbox():
    made = await SandyardClient().create(manifest=Manifest(root="/etc/passwd/work"))
    with pytest.raises(errors.WorkspaceArchiveWriteError, match="a folder is needed"):
        await made.start()
