import hashlib
import os

import pytest

from sandyard import CommandError, SandyardError
from support.harness import commands_in, eventually


def test_a_child_that_holds_the_pipe_does_not_hold_the_command(box):
    result = box.exec("sleep 300 & echo up", timeout=60)
    assert (result.stdout, result.exit_code) == ("up\n", 0)
    eventually(lambda: "sleep 300" in commands_in(box))


def test_a_child_that_writes_after_the_command_has_ended_lives_on(box):
    box.exec("mkfifo go; (read < go; seq 100000; touch survived) &", check=True)
    assert box.exec("echo > go; until [ -e survived ]; do sleep 0.01; done", timeout=30).ok


def test_output_that_goes_through_a_child_is_not_lost(box):
    box.exec("tee < /dev/null", check=True)  # so that it starts at once
    assert box.exec("exec > >(tee log); echo hi").stdout == "hi\n"


def test_stdin_is_at_its_end_unless_given(box):
    result = box.exec(["cat"], timeout=60)
    assert (result.stdout, result.exit_code) == ("", 0)


@pytest.mark.parametrize("size", [0, 5, 70_000, 64 << 20])
def test_stdin_arrives_whole(box, size):
    data = os.urandom(size)
    assert box.exec(["sha256sum"], stdin=data).stdout.split()[0] == hashlib.sha256(data).hexdigest()


def test_a_command_may_leave_its_stdin_unread(box):
    assert box.exec("head -c 3", stdin=b"x" * (8 << 20)).stdout == "xxx"


def test_a_command_whose_stdin_fails_is_killed_and_never_sees_an_end(box):
    def broken():
        yield b"half"
        raise RuntimeError("the source failed")

    with pytest.raises(RuntimeError):
        box.spawn("cat > /dev/null; touch finished", stdin=broken())
    assert ([info.status for info in box.processes()], box.files.list()) == (["cancelled"], [])


def test_no_shell_state_carries_over(box):
    assert box.exec("cd /tmp; export A=1; set -euo pipefail; false").exit_code == 1
    assert box.exec("exit 7").exit_code == 7
    assert box.exec('echo ok "$A" $PWD').stdout == "ok  /workspace\n"


def test_a_timeout_leaves_no_survivor(box):
    bystander = box.spawn(["sleep", "900"])
    result = box.exec("setsid sleep 901 & (setsid env -i sleep 903 &); sleep 902", timeout=1)
    assert (result.status, result.exit_code) == ("timed_out", None)
    assert [command for command in commands_in(box) if command.startswith("sleep")] == ["sleep 900"]
    assert bystander.info().status == "running"


def test_a_timeout_keeps_the_output_and_the_sandbox(box):
    result = box.exec("echo a; sleep 600", timeout="2s")
    assert (result.status, result.stdout, result.message) == (
        "timed_out",
        "a\n",
        "the command was killed at its timeout of 2s",
    )
    assert box.exec("echo ok").stdout == "ok\n"


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("kill -KILL $$", ("signalled", None, 9)),
        ("kill -TERM $$", ("signalled", None, 15)),
        ("exit 137", ("exited", 137, None)),
        ("exit 124", ("exited", 124, None)),
        ("kill -KILL $PPID; exit 5", ("exited", 5, None)),
        ("kill -STOP $PPID; exit 6", ("exited", 6, None)),
        ("kill -KILL -1; kill -KILL 1; exit 8", ("exited", 8, None)),
    ],
)
def test_a_signal_is_told_from_an_exit(box, script, ending):
    assert box.files.read("/proc/1/comm") == b"sandyard-guest\n"  # only then is `kill -1` safe to try
    result = box.exec(script, timeout=60)
    assert (result.status, result.exit_code, result.signal) == ending


def test_arguments_and_variables_arrive_byte_for_byte(box):
    awkward = "a! 'b' \"c\" $HOME `d` \\ *\nline 🙂 \udcff"
    expected = os.fsencode(awkward)
    assert box.exec(["printf", "%s|", awkward, ""]).stdout_bytes == expected + b"||"
    assert box.exec('printf %s "$V"', env={"V": awkward}).stdout_bytes == expected


def test_a_command_starts_in_a_clean_state(box):
    status = dict(
        line.split(":\t") for line in box.exec(["cat", "/proc/self/status"]).stdout.splitlines() if ":\t" in line
    )
    assert (int(status["SigBlk"], 16), int(status["SigIgn"], 16), status["Umask"]) == (0, 0, "0022")
    assert box.exec(["ls", "/proc/self/fd"]).stdout.split() == ["0", "1", "2", "3"]  # 3 is the folder that ls reads
    assert box.exec("yes | head -1; echo ${PIPESTATUS[0]}").stdout == "y\n141\n"
    assert {line.split("=")[0] for line in box.exec(["env"]).stdout.split()} == {
        "PATH",
        "LANG",
        "HOME",
        "USER",
        "LOGNAME",
    }


def test_ordinary_programs_find_what_they_expect(box):
    script = """
import getpass, multiprocessing, os, pty, socket, sqlite3, ssl, subprocess, tempfile, threading
with multiprocessing.Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
with socket.create_server(("localhost", 80)), socket.create_connection((socket.gethostname(), 80)):
    pass
os.close(pty.openpty()[0])
tempfile.TemporaryFile().close()
print(getpass.getuser(), subprocess.getoutput("awk 'BEGIN { print 1 + 1 }'"))
"""
    assert box.exec(["python3", "-c", script], check=True).stdout == "root 2\n"


def test_pip_installs_a_package_and_its_command(box):
    script = """
import zipfile
with zipfile.ZipFile("greet-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("greet.py", "def main(): print('hello')")
    wheel.writestr("greet-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: greet\\nVersion: 1\\n")
    wheel.writestr("greet-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
    wheel.writestr("greet-1.dist-info/entry_points.txt", "[console_scripts]\\ngreet = greet:main\\n")
    wheel.writestr("greet-1.dist-info/RECORD", "")
"""
    box.exec(["python3", "-c", script], check=True)
    assert box.exec("pip install -q --no-index ./greet-*.whl && greet", check=True).stdout == "hello\n"


def test_cwd_and_variables_stack_on_the_sandboxs_own(shared):
    with shared.client.create(env={"A": "box", "B": "box"}) as box:
        box.files.mkdir("sub")
        assert box.exec("echo $A $B $PWD", env={"B": "command"}, cwd="sub").stdout == "box command /workspace/sub\n"


@pytest.mark.usefixtures("needs_users")
def test_a_command_runs_as_another_user(box):
    result = box.exec("id -un > /dev/stdout; touch ~/mine here && echo $HOME; touch /etc/theirs", user="user")
    assert (result.stdout, result.exit_code) == ("user\n/home/user\n", 1)
    assert (
        box.exec("id -u; id -g; grep CapEff /proc/self/status", user="7:8").stdout
        == "7\n8\nCapEff:\t0000000000000000\n"
    )


def test_a_second_user_is_refused_where_there_is_none(box, host):
    if host["users"]:
        pytest.skip("this host has IDs to give")
    with pytest.raises(SandyardError, match="cannot act as 'user'") as raised:
        box.exec("id", user="user")
    assert raised.value.code == "UNSUPPORTED"


@pytest.mark.parametrize(
    ("contents", "mode", "code", "words"),
    [
        (None, None, 127, "no such program"),
        ("echo hi", 0o644, 126, "chmod +x"),
        ("#!/bin/sh\r\necho hi\r\n", 0o755, 126, "Windows line endings"),
    ],
)
def test_a_program_that_cannot_run_is_named_with_the_cause(box, contents, mode, code, words):
    if contents:
        box.files.write("tool", contents, mode=mode)
    result = box.exec(["./tool"])
    assert result.exit_code == code
    assert result.stderr.startswith("sandyard: ./tool: ")
    assert words in result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cwd": "/nowhere"}, "'/nowhere' cannot be the working folder"),
        ({"user": "nobody-else"}, "no user or group 'nobody-else'"),
        ({"stdin": True}, "stdin cannot be True"),
        ({"timeout": "soon"}, "not a duration"),
        ({"env": {"A=B": ""}}, "cannot be the name of a variable"),
        ({"env": {"A": "\0"}}, "NUL"),
    ],
)
def test_a_refused_command_has_no_effect_and_keeps_its_request_id(box, options, words):
    with pytest.raises(SandyardError, match=words) as raised:
        box.exec("touch ran", request_id=box.id, **options)
    assert (raised.value.effect, box.processes(), box.files.list()) == ("none", [], [])
    assert box.exec("true", request_id=box.id).ok


def test_check_raises_with_the_result(box):
    with pytest.raises(CommandError, match="exited with code 3: oops") as raised:
        box.exec("echo oops >&2; exit 3", check=True)
    assert raised.value.result.exit_code == 3


def test_a_background_process_is_fed_listed_and_waited_for(box):
    process = box.spawn(["tr", "a-z", "A-Z"])
    assert (process.latest.start_confirmed, process.latest.result_known) == (True, False)
    assert [info.id for info in box.processes(running=True)] == [process.id]
    assert box.info().state == "running"
    for _ in range(2):
        process.write("once ", request_id=process.id)
    process.write(b"more")
    process.close_stdin()
    assert process.wait().stdout == "ONCE MORE"
    assert (box.processes(running=True), box.info().state) == ([], "ready")
    with pytest.raises(BrokenPipeError):
        process.write("late")


def test_kill_ends_every_descendant(box):
    process = box.spawn("(setsid sleep 901 &); trap '' TERM; echo started; sleep 902")
    next(process.stream())
    assert process.kill().status == "cancelled"
    assert not [command for command in commands_in(box) if command.startswith("sleep")]
    assert process.wait().stdout == "started\n"


def test_kill_ends_what_a_finished_command_left_and_keeps_its_result(box):
    result = box.exec("setsid sleep 901 &")
    assert box.process(result.id).kill().exit_code == 0
    assert not [command for command in commands_in(box) if "sleep 901" in command]


def test_another_signal_can_be_handled(box):
    process = box.spawn("trap 'echo bye; exit 3' TERM; echo ready; while :; do sleep 1 & wait; done")
    next(process.stream())
    process.kill("TERM")
    result = process.wait()
    assert (result.stdout, result.exit_code) == ("ready\nbye\n", 3)
