"""`exec` reports what the SDK reports, without the imports that would make it slow."""

import json
import signal
import subprocess
import sys
import time

import pytest

from sandyard.testing.target import eventually
from support.harness import SANDYARD

SLOW_IMPORTS = {"pydantic", "asyncio", "dataclasses", "inspect", "subprocess", "shutil", "logging", "platformdirs"}
SLOW_IMPORTS |= {"socket", "threading"}  # a millisecond or two each


@pytest.mark.parametrize("script", ["echo a; echo b >&2; exit 3", "sleep 0.4; echo late", "seq 100000", "kill -9 $$"])
def test_its_json_is_the_sdks_result_and_the_command_runs_once(shared, box, script):
    done = shared.cli("exec", box.id, "-o", "json", "-c", f"echo >>runs; {script}")
    data = json.loads(done.stdout)["data"]
    result = box.process(data["process_id"]).wait()
    expected = result.model_dump(mode="json", exclude={"stdout_kept", "stderr_kept"})
    assert data == expected | {"stdout": result.stdout, "stderr": result.stderr}
    assert (done.stderr, box.files.read_text("runs")) == (f"sandyard: request ID {result.request_id}\n", "\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", ""], "command: it names no program"),
        (["--timeout", "never", "--", "true"], "timeout: 'never' is not a duration"),
        (["--max-output", "2G", "--", "true"], "max_output: the limit is 1 GiB"),
        (["--user", "a b", "--", "true"], "is not a user"),
        (["--tenant", "é", "--", "true"], "cannot be a name"),
        (["--request-id", "a\nb", "--", "true"], "cannot be a request ID"),
    ],
)
def test_a_bad_value_is_explained_and_runs_nothing(shared, box, arguments, words):
    code, envelope = shared.json("exec", box.id, *arguments)
    assert (code, envelope["error"]["effect"], box.processes()) == (2, "none", [])
    assert words in envelope["error"]["message"]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--background",
        "-o json -e A=b --timeout 1m30s --cwd / --user root -i --max-output 1M --tenant default --request-id a:light",
    ],
)
def test_no_flag_makes_it_import_a_slow_module(shared, flags):
    with shared.client.create(ttl="1h") as box:
        command = [sys.executable, "-X", "importtime", *SANDYARD[1:], "exec", box.id, *flags.split(), "--", "cat"]
        done = subprocess.run(command, env=shared.env, input="hi", capture_output=True, text=True, check=True)
    assert not SLOW_IMPORTS & {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_a_stdin_that_is_complete_at_the_start_goes_in_one_request(shared, box, scratch):
    script = """
import sys
from sandyard.__main__ import main
from sandyard.client._sync.handle import ProcessHandle
write = ProcessHandle.write
def announced(self, data, *arguments, **options):
    print(data, options["close"], file=sys.stderr)
    write(self, data, *arguments, **options)
ProcessHandle.write = announced
main()
"""
    (scratch / "input").write_text("hi")
    with (scratch / "input").open() as stdin:
        command = [sys.executable, "-c", script, "exec", box.id, "--stdin", "--", "cat"]
        done = subprocess.run(command, env=shared.env, stdin=stdin, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("hi", "b'hi' True\n")


def test_a_timeout_beyond_the_ttl_gets_a_warning(shared):
    with shared.client.create(ttl="10m") as box:
        for timeout, warned in (("1 hour", True), ("9m90s", True), ("900ms", False), ("5m", False)):
            assert ("ttl" in shared.json("exec", box.id, "--timeout", timeout, "--", "true")[1]["notice"]) == warned


def test_a_signal_at_once_kills_the_command(shared, box):
    with subprocess.Popen(
        [*SANDYARD, "exec", box.id, "--", "sleep", "100"], env=shared.env, stderr=subprocess.PIPE
    ) as cli:
        eventually(box.processes)
        cli.send_signal(signal.SIGTERM)
        assert b"the command was killed" in cli.stderr.read()
    assert (cli.returncode, [info.status for info in box.processes()]) == (143, ["cancelled"])


def test_ctrl_c_while_a_command_is_imported_is_answered_as_any_other(shared):
    script = """
import signal, sys
from sandyard.__main__ import main
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda name, args: name == "import" and args[0] == "pydantic" and signal.raise_signal(signal.SIGINT))
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "-o", "json", "list"], env=shared.env, capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")
    assert json.loads(done.stdout)["error"].items() >= {"subtype": "interrupted", "effect": "none"}.items()


def test_it_exits_as_the_command_does_while_its_stdin_thread_is_in_native_code(shared, box):
    """That thread loads pydantic if the command closes its stdin early. Here it stays inside it for good."""
    script = """
import os, time
from pydantic_core import SchemaValidator, core_schema
from sandyard.__main__ import main
def stay(_):
    while True:
        time.sleep(0.0001)
validator = SchemaValidator(core_schema.no_info_plain_validator_function(stay))
os.read = lambda *_: validator.validate_python(0)
main()
"""
    command = [sys.executable, "-c", script, "exec", box.id, "--stdin", "-c", "sleep 0.5; echo done; exit 3"]
    done = subprocess.run(command, env=shared.env, input=b"unread", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"done\n", b"")


@pytest.mark.parametrize("command", ["exec", "run"])
@pytest.mark.parametrize("form", ["text", "json"])
def test_with_a_stdin_that_stays_open_a_slow_reader_gets_everything(shared, box, command, form):
    """Both then leave without Python's teardown."""
    where = [box.id] if command == "exec" else ["--label", f"slow={form}"]
    arguments = [*SANDYARD, command, *where, "-o", form, "--stdin", "-c", "head -c 300000 /dev/zero; printf end >&2"]
    pipe = subprocess.PIPE
    with subprocess.Popen(arguments, env=shared.env, stdin=pipe, stdout=pipe, stderr=pipe) as cli:
        output = cli.stdout.read(1)
        time.sleep(0.5)  # the command ends meanwhile, and the pipe is full
        output += cli.stdout.read()
        said = cli.stderr.read()
    if form == "json":
        data = json.loads(output)["data"]
        output, said = data["stdout"].encode(), data["stderr"].encode()
    assert (cli.returncode, output == bytes(300000), said) == (0, True, b"end")
    if command == "run":
        [ended] = shared.client.list(labels={"slow": form}, include_ended=True)
        assert (ended.state, ended.cleanup) == ("succeeded", "confirmed")
