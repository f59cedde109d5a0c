"""The short way for `exec` must not be told from the long one."""

import json
import signal
import subprocess
import sys

import pytest

from sandyard.testing.target import eventually
from support.harness import SANDYARD

LONG_WAY = {"SANDYARD_TENANT": "default"}
EACH_TIME = "process_id", "request_id", "pid", "started_at", "ended_at"


def outcome(shared, *arguments, env=None):
    done = shared.cli(*arguments, env=env, text=False)
    if "json" not in arguments:
        return done.returncode, done.stdout, done.stderr
    envelope = json.loads(done.stdout)
    for part in filter(None, (envelope["data"], envelope["error"])):
        assert done.stderr.decode() == f"sandyard: request ID {part['request_id']}\n"
        part.update(dict.fromkeys(part.keys() & EACH_TIME))
    return done.returncode, envelope


@pytest.mark.parametrize("form", [(), ("-o", "json")])
@pytest.mark.parametrize(
    "script", [r"printf 'a\377'; echo b >&2; exit 3", "sleep 0.4; echo late", "seq 100000", "kill -9 $$"]
)
def test_it_gives_what_the_long_way_gives_and_runs_once(shared, box, script, form):
    arguments = "exec", box.id, *form, "-c", f"echo >>runs; {script}"
    assert outcome(shared, *arguments) == outcome(shared, *arguments, env=LONG_WAY)
    assert box.files.read_text("runs") == "\n\n"


def test_a_refusal_is_the_long_ways(shared, box):
    for arguments in (("exec", "nobody", "--", "true"), ("exec", box.id, "--", "no-such"), ("exec", box.id, "--", "")):
        assert (quick := outcome(shared, *arguments)) == outcome(shared, *arguments, env=LONG_WAY)
        assert quick[0] >= 125


def test_it_loads_no_slow_library(shared, box):
    def loaded():
        command = [sys.executable, "-X", "importtime", *SANDYARD[1:], "exec", box.id, "--", "echo", "hi"]
        done = subprocess.run(command, env=shared.env, capture_output=True, text=True)
        assert done.stdout == "hi\n"
        return {line.split("|")[-1].strip() for line in done.stderr.splitlines()}

    # On a busy machine the answer may come too late for it.
    eventually(lambda: not {"typer", "pydantic", "asyncio"} & loaded())


def test_a_signal_at_once_kills_the_command(shared, box):
    with subprocess.Popen(
        [*SANDYARD, "exec", box.id, "--", "sleep", "100"], env=shared.env, stderr=subprocess.PIPE
    ) as cli:
        eventually(box.processes)
        cli.send_signal(signal.SIGTERM)
        assert b"the command was killed" in cli.stderr.read()
    assert (cli.returncode, [info.status for info in box.processes()]) == (143, ["cancelled"])


def test_ctrl_c_while_the_long_way_loads_is_answered_as_any_other(shared):
    script = """
import signal, sys
from sandyard.__main__ import main
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, about: event == "import" and about[0] == "typer" and signal.raise_signal(signal.SIGINT))
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "-o", "json", "list"], env=shared.env, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
    assert json.loads(done.stdout)["error"].items() >= {"subtype": "interrupted", "effect": "none"}.items()
