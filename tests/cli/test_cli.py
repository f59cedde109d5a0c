import hashlib
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from ipaddress import IPv4Address
from types import SimpleNamespace

import pytest

from sandyard import Sandbox
from sandyard.cli.main import ROOT
from sandyard.cli.task_progress import Progress
from sandyard.model.network import Network
from sandyard.server.gateway.rules import Rules, target_of
from sandyard.testing.target import commands_in, eventually
from support.harness import REPO, SANDYARD
from support.surfaces import commands_below


def test_the_main_job_from_an_empty_home(own, scratch):
    arguments = (
        f"run --upload {REPO}/examples/sales:/workspace --download summary.json -- python3 summarize.py sales.csv"
    )
    code, envelope = own.json(*shlex.split(arguments), cwd=scratch)
    data, summary = envelope["data"], (scratch / "summary.json").read_bytes()
    assert (code, data["state"], data["cleanup"]) == (0, "succeeded", "confirmed")
    assert json.loads(summary)["revenue_by_region"]["North"] == "1164.88"
    assert data["downloads"][0]["items"][0]["sha256"] == hashlib.sha256(summary).hexdigest()
    assert (sorted(os.listdir(scratch)), os.listdir(own.home / "local/sandboxes")) == (["home", "summary.json"], [])


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["-c", "exit 7"], 7),
        (["-c", "kill -TERM $$"], 143),
        (["--timeout", "0.2", "--", "sleep", "60"], 124),
        (["--", "no-such-program"], 127),
        (["--background", "--", "no-such-program"], 127),
        (["--", "/etc/passwd"], 126),
    ],
)
def test_exec_exits_as_the_command_does_and_with_4_under_json(shared, box, arguments, code):
    assert shared.cli("exec", box.id, *arguments).returncode == code
    json_code, envelope = shared.json("exec", box.id, *arguments)
    assert (json_code, envelope["ok"], envelope["data"]["sandbox_id"]) == (4, True, box.id)


def test_bytes_pass_through_unchanged(shared, box):
    data = os.urandom(3_000_000)
    done = shared.cli("exec", box.id, "--stdin", "-c", "cat; echo note >&2", input=data, text=False)
    assert (done.stdout == data, done.stderr) == (True, b"note\n")
    assert shared.json("exec", box.id, "--", "printf", r"\377")[1]["data"]["stdout_base64"] == "/w=="


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --memroy 1G -- true", "did you mean --memory"),
        ("run --memory 12x -- true", "'12x' is not a size"),
        ("run --memory 512 -- true", "give a unit"),
        ("run --timeout never -- true", "not a duration"),
        ("run --upload no-such-folder -- true", "'no-such-folder' on this machine: no such file"),
        ("run --download x:/etc/passwd/x -- true", "a file stands where a folder is needed"),
        ("run --download a/x --download b/x -- true", "would both be downloaded"),
        ("run ls -z", "goes after --"),
        ("run", "give the command"),
        ("create --isolation contaner", "'container'"),
        ("create --label novalue", "KEY=VALUE"),
        ("create --request-id é", "cannot be a request ID"),
        ("mcp --image Python", "is not an image's name"),
        ("craete", "'create'"),
    ],
)
def test_bad_input_gets_one_line_and_starts_nothing(own, arguments, words):
    done = own.cli(*arguments.split())
    assert (done.returncode, done.stdout) == (125 if arguments.startswith("run") else 2, "")
    assert (done.stderr.count("\n"), words in done.stderr) == (1, True), done.stderr
    code, envelope = own.json(*arguments.split())
    assert (code, envelope["ok"], envelope["error"]["code"]) == (2, False, "INVALID_ARGUMENT")
    assert not (own.home / "local").exists()


def test_an_unknown_id_and_a_bad_config_key_are_named(own):
    done = own.cli("describe", "sbx_0000")
    assert (done.returncode, done.stderr) == (1, "sandyard: there is no sandbox 'sbx_0000' (try: sandyard list)\n")
    own.configure('[backends.a]\ndriver = "local"\ndefault_memroy = "1G"')
    done = own.cli("create")
    expected = (
        f"{own.home}/config.toml, line 3: backends.a: unknown key 'default_memroy'; did you mean 'default_memory'?"
    )
    assert (done.returncode, done.stderr) == (2, f"sandyard: {expected}\n")
    assert own.client.list(include_ended=True) == []


def test_a_missing_download_is_partly_done_and_still_cleans_up(shared, scratch):
    code, envelope = shared.json("run", "--download", "a", "--download", "b", "-c", "touch b", cwd=scratch)
    assert (code, envelope["error"]["code"], envelope["data"]["cleanup"]) == (3, "PARTIAL_FAILURE", "confirmed")
    assert os.listdir(scratch) == ["b"]


def test_a_repeated_run_gives_its_result_and_does_not_run(shared):
    first, second = (shared.json("run", "--request-id", "run-once", "-c", "exit 3")[1]["data"] for _ in range(2))
    assert (second["process_id"], second["exit_code"], second["replayed"]) == (first["process_id"], 3, True)


def test_a_repeated_run_that_did_not_deliver_is_no_success_and_a_different_one_is_a_conflict(shared, scratch):
    arguments = "run", "--request-id", "undelivered", "--download", "missing"
    assert shared.cli(*arguments, "--", "true", cwd=scratch).returncode == 125
    assert shared.json(*arguments, "--", "true", cwd=scratch)[1]["error"]["code"] == "PARTIAL_FAILURE"
    assert shared.json(*arguments[:3], "--", "true")[1]["error"]["code"] == "CONFLICT"


def test_a_repeat_whose_upload_changed_leaves_the_first_run_alone(shared, scratch):
    (scratch / "f").write_text("first")
    wait = "echo up; until [ -e go ]; do sleep 0.05; done; cat f"
    arguments = ["run", "--request-id", "changed", "--name", "changed", "--upload", str(scratch / "f"), "-c", wait]
    with subprocess.Popen([*SANDYARD, *arguments], env=shared.env, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "up\n"
        (scratch / "f").write_text("second")
        error = shared.json(*arguments)[1]["error"]
        shared.client.connect("changed").files.write("go", "")
        assert (first.stdout.read(), first.wait(), error["code"], error["effect"]) == ("first", 0, "CONFLICT", "none")


@pytest.mark.parametrize("closing", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_a_closed_stream_is_an_empty_one(shared, box, closing):
    line = f"{shlex.join(SANDYARD)} exec {box.id} -i -c 'cat; echo out; exit 7' {closing}"
    done = subprocess.run(line, shell=True, env=shared.env, capture_output=True, stdin=subprocess.DEVNULL)
    assert (done.returncode, done.stderr) == (7, b"")


def test_a_runs_sandbox_outlives_its_timeout(shared):
    sandbox_id = shared.json("run", "--timeout", "2h", "--", "true")[1]["data"]["sandbox_id"]
    info = shared.client.connect(sandbox_id).latest
    assert (info.expires_at - info.ready_at).total_seconds() > 7200
    assert "before the command's timeout" in shared.cli("run", "--ttl", "1m", "--timeout", "2h", "--", "true").stderr


def test_a_session_of_commands(shared, scratch):
    def ok(*arguments, **options):
        done = shared.cli(*arguments, cwd=scratch, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    sandbox_id = ok("create", "--name", "session", "--label", "a=[red]b").strip()
    assert ok("list", "--label", "a=[red]b").splitlines()[1].split()[:3] == [sandbox_id, "session", "ready"]
    ok("files", "write", "session", "d/\x1b[2J.txt", input="text")
    assert "\\x1b[2J.txt" in ok("files", "list", "session", "d")
    assert ok("files", "read", "session", "d/\x1b[2J.txt") == "text"
    ok("files", "download", "session", "d")
    ok("files", "upload", "session", "d", "e")
    ok("files", "move", "session", "e", "f")
    ok("files", "remove", "session", "d", "-r")
    assert [
        item["path"] for item in json.loads(ok("files", "find", "session", "*.txt", "-o", "json"))["data"]["items"]
    ] == ["/workspace/f/\x1b[2J.txt"]

    process = ok("exec", "session", "--background", "--stdin", "-c", "echo one; head -1; sleep 600").strip()
    first = eventually(
        lambda: (data := json.loads(ok("process", "logs", "session", process, "-o", "json"))["data"])["stdout"] and data
    )
    ok("process", "write", "session", process, input="two\n")
    assert eventually(lambda: ok("process", "logs", "session", process, "--cursor", first["cursor"])) == "two\n"
    assert "running" in ok("process", "list", "session")
    assert "cancelled" in ok("process", "kill", "session", process)
    assert shared.cli("process", "wait", "session", process).returncode == 137

    ok("extend", "session", "2h", "--request-id", "longer")
    assert "extend, done" in ok("describe", "--request-id", "longer")
    assert ok("delete", "session", "--yes") == f"{sandbox_id} deleted, cleanup confirmed\n"
    assert "extended" in ok("events", sandbox_id)


def test_delete_needs_yes_away_from_a_terminal(shared, box):
    code, envelope = shared.json("delete", box.id)
    error = envelope["error"]
    assert (code, error["code"], error["effect"], box.info().usable) == (10, "CONFIRMATION_REQUIRED", "none", True)
    assert shared.cli(*shlex.split(error["hint"]["command"])[1:]).returncode == 0
    assert box.info().state == "deleted"


def at_a_terminal(shared, arguments, typed=b""):
    ours, theirs = pty.openpty()
    os.write(ours, typed)
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with (
        subprocess.Popen([*SANDYARD, *arguments], env=shared.env | {"TERM": "xterm"}, **streams),
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := screen.read(4096):
                shown += data
    return shown.decode()


@pytest.mark.parametrize(("answer", "state"), [(b"\n", "ready"), (b"y\n", "deleted")])
def test_delete_asks_at_a_terminal(shared, box, answer, state):
    assert f"Delete {box.id}" in at_a_terminal(shared, ["delete", box.id], answer)
    assert box.info().state == state


def test_a_terminal_gets_a_progress_bar(shared, box):
    shown = at_a_terminal(shared, ["files", "upload", box.id, str(REPO / "examples/sales")])
    assert ("━" in shown, "verified" in shown) == (True, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", ["run", "exec"])
def test_an_interrupt_cleans_up(shared, box, command, number):
    start = ["run", "--name", f"for-{box.id}"] if command == "run" else ["exec", box.id]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    unmask = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        [*SANDYARD, *start, "-c", "echo up; sleep 600"], env=shared.env, preexec_fn=unmask, **pipes
    ) as cli:
        assert cli.stdout.readline() == "up\n"
        cli.send_signal(number)
        said = cli.stderr.read()
    assert (cli.returncode, said.count("\n")) == (128 + number, 1)
    if command == "run":
        info = shared.client.connect(f"for-{box.id}").latest
        assert (info.state, info.cleanup) == ("cancelled", "confirmed")
    else:
        assert ("sleep 600" in commands_in(box), box.info().usable) == (False, True)


def test_a_command_that_had_ended_is_not_said_to_be_killed(box):
    ended, running = box.exec("true"), box.spawn("sleep 600").latest
    assert [box.kill_request(each.request_id) for each in (ended, running)] == [False, True]


def test_events_that_follow_the_cleanup_are_shown(shared):
    shared.client.datasets.create("late")
    box = shared.client.create(datasets="late:/out:write:none")
    box.delete(decide_later=True)
    box.delete(commit=True)
    shared.client.datasets.delete("late")
    for flags in ((), ("--follow",)):
        shown = shared.json("events", box.id, *flags)[1]["data"]["items"]
        assert [event["event_id"] for event in shown] == [event.event_id for event in box.events()]
        assert "committed" in shown[-1]["message"]


def test_a_closed_pipe_ends_the_command_quietly(shared, box):
    done = subprocess.run(
        f"{shlex.join(SANDYARD)} exec {box.id} -- yes | head -1", shell=True, env=shared.env, capture_output=True
    )
    assert (done.stdout, done.stderr, box.processes()[0].status) == (b"y\n", b"", "cancelled")


def test_every_command_has_examples_that_use_only_its_own_options():
    for path, command in commands_below(ROOT):
        if command.subcommands:
            continue
        known = {name for parameter in command.parameters() for name in parameter.names}
        examples = [line.partition(" -- ")[0] for line in command.examples]
        assert examples, path
        for example in examples:
            assert path in example
            assert {word for word in shlex.split(example) if word.startswith("-")} - {"-"} <= known, example


def test_the_shell_can_complete_commands_and_options(shared):
    for typed, offered in (("sandyard pro", "process"), ("sandyard run --mem", "--memory")):
        asking = {"_SANDYARD_COMPLETE": "complete_bash", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
        assert shared.cli(env=asking).stdout.split() == [offered]


def test_a_client_loads_no_server_code():
    script = "import sys, sandyard.cli.main; from sandyard import *; print({'uvicorn', 'sqlalchemy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_hint_to_confirm_puts_yes_where_it_is_an_option(shared):
    code, envelope = shared.json("volume", "delete", "--", "cache")
    assert (code, envelope["error"]["hint"]["command"]) == (10, "sandyard -o json volume delete --yes -- cache")


def test_a_run_that_its_ttl_stops_says_why_and_advises_no_resume(shared):
    _, envelope = shared.json("run", "--ttl", "2s", "--on-expiry", "stop", "--", "sleep", "60")
    error = envelope["error"]
    assert (error["subtype"], error["hint"]) == ("sandbox_stopped", None)
    assert error["message"].endswith(" is stopped since its ttl ran out, and so is its command")


@pytest.mark.parametrize("mode", [Network.NONE, Network.RESTRICTED])
@pytest.mark.parametrize(("host", "port"), [("a.org", 443), ("a.org", None), (IPv4Address("11.0.1.9"), 80)])
def test_a_task_shows_a_denial_with_advice_for_its_file(capsys, mode, host, port):
    denial = Rules(mode).not_allowed(target := target_of(host, port))
    Progress().denied(SimpleNamespace(name="fetch", kind="stage"), denial)
    advice = f"`allow: [{target}]` in the task would allow it"
    assert capsys.readouterr().err == f"fetch: {denial.message.partition(';')[0]}; {advice}\n"


def test_a_sandboxs_contexts_are_found_on_its_class():
    assert isinstance(Sandbox.contexts, property)
