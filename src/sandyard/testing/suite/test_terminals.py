import re

import pytest

from sandyard import Client, Process, Sandbox
from sandyard.testing.target import Target, commands_in, eventually, sleeper


@pytest.fixture(autouse=True)
def _needs_terminals(target: Target) -> None:
    target.need(target.can.terminals, "terminals")


def expect(terminal: Process, pattern: str) -> str:
    """Wait until the terminal's output matches, and return all of it."""
    shown = ""
    for chunk in terminal.stream():
        if re.search(pattern, shown := shown + chunk.data.decode(errors="replace")):
            return shown
    raise AssertionError(f"{pattern!r} is not in {shown!r}")


def test_a_terminal_is_real_and_has_a_size_that_can_change(shell: Sandbox) -> None:
    script = "test -t 0 -a -t 2 && echo $TERM > /dev/tty; stty size; read line; stty size >&2; cat; exit 3"
    terminal = shell.spawn(script, pty=True, rows=30, cols=100)
    expect(terminal, "30 100")
    terminal.resize(50, 132)
    terminal.write("é\r")
    terminal.close_stdin()
    result = terminal.wait()
    assert (result.stdout.split(), result.stderr) == (["xterm-256color", "30", "100", "é", "50", "132"], "")
    assert (result.exit_code, result.terminal) == (3, True)


def test_ctrl_c_ends_the_job_and_not_the_shell_and_another_client_gets_a_replay(target: Target, shell: Sandbox) -> None:
    terminal = shell.spawn(["sh", "-i"], pty=True)
    terminal.write(f"mark=$((6 * 7)); {(job := sleeper())}\r")
    eventually(lambda: job in commands_in(shell))
    terminal.write("\x03")
    eventually(lambda: job not in commands_in(shell))
    target.kill_server()
    with Client(home=target.home) as other:
        again = other.connect(shell.id).process(terminal.id)
        again.write("echo is $mark\r")
        assert job in expect(again, "is 42")
        again.write("exit 5\r")
        assert again.wait().exit_code == 5


def test_a_shell_never_notices_that_its_job_was_paused(target: Target, shell: Sandbox) -> None:
    target.need(target.can.pause, "pause")
    terminal = shell.spawn(["sh", "-i"], pty=True)
    terminal.write("sh -c 'echo job $((1 + 1)); read line; exit 7'; exit $?\r")
    expect(terminal, "job 2")
    for _ in range(5):
        shell.pause()
        shell.resume()
    terminal.write("\r")
    assert terminal.wait().exit_code == 7


def test_a_terminal_belongs_to_its_user(target: Target, shell: Sandbox) -> None:
    target.need(target.can.users, "other users")
    result = shell.spawn("id -u > $(tty)", pty=True, user="1234:1234", cwd="/").wait()
    assert (result.stdout, result.user) == ("1234\r\n", "1234:1234")
