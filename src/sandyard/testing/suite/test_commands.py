import hashlib
import os
from collections.abc import Iterator
from typing import Any

import pytest

from sandyard import Sandbox, SandyardError
from sandyard.testing.target import Target, commands_in, eventually, sleeper


@pytest.mark.needs("linux")
def test_a_child_that_holds_the_pipe_does_not_hold_the_command(shell: Sandbox) -> None:
    result = shell.exec(f"{(child := sleeper())} & echo up", timeout=60)
    assert (result.stdout, result.exit_code) == ("up\n", 0)
    eventually(lambda: child in commands_in(shell))


@pytest.mark.needs("linux")
def test_a_child_that_writes_after_the_command_has_ended_lives_on(shell: Sandbox) -> None:
    shell.exec("(until [ -e go ]; do sleep 0.01; done; seq 100000; touch survived) &", check=True)
    assert shell.exec("touch go; until [ -e survived ]; do sleep 0.01; done", timeout=30).ok


def test_stdin_is_at_its_end_unless_given(shell: Sandbox) -> None:
    result = shell.exec(["cat"], timeout=60)
    assert (result.stdout, result.exit_code) == ("", 0)


_FED = pytest.mark.needs("interactive")  # more than 64 KiB is written after the start


@pytest.mark.parametrize(
    "size", [0, 5, pytest.param(70_000, marks=_FED), pytest.param(64 << 20, marks=[_FED, pytest.mark.heavy])]
)
def test_stdin_arrives_whole(shell: Sandbox, size: int) -> None:
    data = os.urandom(size)
    assert shell.exec(["sha256sum"], stdin=data).stdout.split()[0] == hashlib.sha256(data).hexdigest()


@pytest.mark.needs("interactive")
def test_a_command_may_leave_its_stdin_unread(shell: Sandbox) -> None:
    assert shell.exec("head -c 3", stdin=b"x" * (8 << 20)).stdout == "xxx"


@pytest.mark.needs("interactive")
def test_a_command_whose_stdin_fails_is_killed_and_never_sees_an_end(shell: Sandbox) -> None:
    def broken() -> Iterator[bytes]:
        yield b"half"
        raise RuntimeError("the source failed")

    with pytest.raises(RuntimeError):
        shell.spawn("cat > /dev/null; touch finished", stdin=broken())
    assert ([info.status.value for info in shell.processes()], shell.files.list()) == (["cancelled"], [])


def test_no_shell_state_carries_over(shell: Sandbox) -> None:
    assert shell.exec("cd /; export A=1; set -eu; false").exit_code == 1
    assert shell.exec("exit 7").exit_code == 7
    assert shell.exec('echo ok "$A" $PWD').stdout == f"ok  {shell.latest.workdir}\n"


@pytest.mark.needs("linux")
def test_a_timeout_leaves_no_survivor(shell: Sandbox) -> None:
    bystander, doomed = sleeper(), sleeper()
    process = shell.spawn(bystander.split(), stdin=b"")
    result = shell.exec(f"setsid {doomed} & {doomed}", timeout=1)
    assert (result.status.value, result.exit_code) == ("timed_out", None)
    assert (doomed in commands_in(shell), process.info().status.value) == (False, "running")


@pytest.mark.needs("linux")
def test_a_timeout_reaches_a_process_that_has_left_its_parent_and_its_session(shell: Sandbox) -> None:
    doomed = sleeper()
    assert shell.exec(f"(setsid env -i {doomed} &); sleep 600", timeout=1).status == "timed_out"
    assert not any(doomed in command for command in commands_in(shell))


@pytest.mark.needs("linux")
def test_a_timeout_keeps_the_output_and_the_sandbox(shell: Sandbox) -> None:
    result = shell.exec("echo a; sleep 600", timeout="2s")
    assert (result.status.value, result.stdout) == ("timed_out", "a\n")
    assert result.message == "the command was killed at its timeout of 2s"
    assert shell.exec("echo ok").stdout == "ok\n"


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("kill -KILL $$", ("signalled", None, 9)),
        ("kill -TERM $$", ("signalled", None, 15)),
        ("exit 137", ("exited", 137, None)),
        ("exit 124", ("exited", 124, None)),
    ],
)
@pytest.mark.needs("linux")
def test_a_signal_is_told_from_an_exit(shell: Sandbox, script: str, ending: object) -> None:
    result = shell.exec(script, timeout=60)
    assert (result.status, result.exit_code, result.signal) == ending


def test_arguments_and_variables_arrive_byte_for_byte(target: Target, shell: Sandbox) -> None:
    awkward = "a! 'b' \"c\" $HOME `d` \\ *\nline 🙂 " + "\udcff" * target.can.linux
    expected = os.fsencode(awkward)
    assert shell.exec(["printf", "%s|", awkward, ""]).stdout_bytes == expected + b"||"
    assert shell.exec('printf %s "$V"', env={"V": awkward}).stdout_bytes == expected


def test_cwd_and_variables_stack_on_the_sandboxs_own(target: Target) -> None:
    target.need_shell()
    with target.create(env={"A": "box", "B": "box"}) as box:
        box.files.mkdir("sub")
        said = box.exec("echo $A $B $PWD", env={"B": "command"}, cwd="sub").stdout
        assert said == f"box command {box.latest.workdir}/sub\n"


def test_a_missing_program_is_named(box: Sandbox) -> None:
    result = box.exec(["no-such-program"])
    assert (result.exit_code, "no-such-program" in result.stderr) == (127, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"cwd": "/nowhere"}, "'/nowhere' cannot be the working folder"), ({"user": "nobody-else"}, "'nobody-else'")],
)
def test_a_refused_command_has_no_effect_and_keeps_its_request_id(
    shell: Sandbox, options: dict[str, Any], words: str
) -> None:
    with pytest.raises(SandyardError, match=words) as raised:
        shell.exec("touch ran", request_id=shell.id, **options)
    assert (raised.value.effect, shell.processes(), shell.files.list()) == ("none", [], [])
    assert shell.exec("true", request_id=shell.id).ok


def test_a_repeated_command_runs_once(shell: Sandbox) -> None:
    first, second = (shell.exec("echo x >> n; cat n", request_id=shell.id) for _ in range(2))
    assert (second.id, second.replayed, second.stdout, shell.files.read("n")) == (first.id, True, "x\n", b"x\n")


@pytest.mark.needs("interactive")
def test_a_background_process_is_fed_listed_and_waited_for(shell: Sandbox) -> None:
    process = shell.spawn(["tr", "a-z", "A-Z"])
    assert (process.latest.start_confirmed, process.latest.result_known) == (True, False)
    assert [info.id for info in shell.processes(running=True)] == [process.id]
    assert shell.info().state == "running"
    for _ in range(2):
        process.write("once ", request_id=process.id)
    process.write(b"more")
    process.close_stdin()
    assert process.wait().stdout == "ONCE MORE"
    assert (shell.processes(running=True), shell.info().state.value) == ([], "ready")
    with pytest.raises(BrokenPipeError):
        process.write("late")


@pytest.mark.needs("interactive")
def test_kill_ends_every_descendant(shell: Sandbox) -> None:
    doomed = sleeper()
    process = shell.spawn(f"({doomed} &); setsid {doomed} & trap '' TERM; echo started; {doomed}")
    next(process.stream())
    assert process.kill().status == "cancelled"
    assert doomed not in commands_in(shell)
    assert process.wait().stdout == "started\n"


@pytest.mark.needs("linux")
def test_kill_ends_what_a_finished_command_left_and_keeps_its_result(shell: Sandbox) -> None:
    result = shell.exec(f"{(doomed := sleeper())} &")
    assert shell.process(result.id).kill().exit_code == 0
    assert not any(doomed in command for command in commands_in(shell))


@pytest.mark.needs("interactive")
def test_another_signal_can_be_handled(shell: Sandbox) -> None:
    process = shell.spawn("trap 'echo bye; exit 3' TERM; echo ready; while :; do sleep 1 & wait; done")
    next(process.stream())
    process.kill("TERM")
    result = process.wait()
    assert (result.stdout, result.exit_code) == ("ready\nbye\n", 3)
