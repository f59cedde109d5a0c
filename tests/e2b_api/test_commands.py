import asyncio
import hashlib
import os

import e2b
import pytest
from e2b import AsyncSandbox, CommandExitException, PtySize, Sandbox

from sandyard.testing.target import eventually


def test_base_has_the_account_home_and_python_that_programs_expect(sbx):
    said = sbx.commands.run("whoami; id -gn; pwd; echo $HOME; umask; python -c 'print(1)'; echo ${PATH%%:*}").stdout
    assert said.split() == ["user", "user", "/home/user", "/home/user", "0022", "1", "/home/user/.local/bin"]
    assert sbx.commands.run("whoami; pwd; echo $A", user="root", envs={"A": "b"}).stdout == "root\n/root\nb\n"
    assert sbx.commands.run("pwd", cwd="/tmp").stdout + sbx.commands.run("pwd", cwd="~").stdout == "/tmp\n/home/user\n"
    with pytest.raises(e2b.AuthenticationException, match="no user"):
        sbx.commands.run("true", user="nobody-else")
    with pytest.raises(e2b.InvalidArgumentException, match="working folder"):
        sbx.commands.run("true", cwd="nowhere")


def test_sudo_is_for_user_alone_and_passes_streams_codes_and_kills(sbx):
    script = "echo in | sudo tee /etc/f; sudo -u nobody whoami; sudo A=b sh -c 'echo $A >&2; exit 7'"
    with pytest.raises(CommandExitException) as raised:
        sbx.commands.run(script)
    assert (raised.value.stdout, raised.value.stderr, raised.value.exit_code) == ("in\nnobody\n", "b\n", 7)
    assert sbx.files.get_info("/etc/f").owner == "root"
    with pytest.raises(CommandExitException, match="only the account user"):
        sbx.commands.run("sudo true", user="nobody", cwd="/")
    doomed = sbx.commands.run("sudo sh -c 'echo $$; exec sleep 600'", background=True)
    pid = int(next(iter(doomed))[0])
    doomed.kill()
    eventually(lambda: not sbx.files.exists(f"/proc/{pid}"))


def test_output_is_streamed_whole_and_a_failure_is_the_sdks_exception(sbx):
    out, err = [], []
    result = sbx.commands.run("seq 200000; printf 'é🙂' >&2", on_stdout=out.append, on_stderr=err.append)
    assert (result.stdout.split(), "".join(out)) == ([str(n) for n in range(1, 200001)], result.stdout)
    assert ("".join(err), result.exit_code, result.error) == ("é🙂", 0, None)
    for script, code in (("exit 3", 3), ("no-such-program", 127), ("kill -TERM $$", -1)):
        with pytest.raises(CommandExitException) as raised:
            sbx.commands.run(script)
        assert raised.value.exit_code == code


def test_a_timeout_kills_the_command(sbx):
    with pytest.raises(e2b.TimeoutException):
        sbx.commands.run("sleep 600", timeout=0.5)
    eventually(lambda: sbx.commands.list() == [])


def test_a_background_command_has_its_real_pid_and_is_listed_and_killed(sbx):
    running = sbx.commands.run("echo $$; sleep 600", background=True, envs={"A": "b"}, cwd="/tmp")
    assert int(next(iter(running))[0]) == running.pid
    [listed] = sbx.commands.list()
    assert (listed.pid, listed.cmd, listed.args[-1], listed.envs, listed.cwd) == (
        running.pid,
        "/bin/bash",
        "echo $$; sleep 600",
        {"A": "b"},
        "/tmp",
    )
    assert (sbx.commands.kill(running.pid), sbx.files.exists(f"/proc/{running.pid}")) == (True, False)
    assert (sbx.commands.kill(running.pid), sbx.commands.kill(999999), sbx.commands.list()) == (False, False, [])
    for call in (sbx.commands.connect, sbx.commands.close_stdin):
        with pytest.raises(e2b.NotFoundException):
            call(999999)


def test_stdin_is_closed_unless_asked_for_and_arrives_whole(sbx):
    assert sbx.commands.run("cat").stdout == ""
    data, running = os.urandom(5 << 20), sbx.commands.run("sha256sum", background=True, stdin=True)
    running.send_stdin(data)
    sbx.commands.stream_input(running.pid, [b"\xff\xfe", "é"])
    running.close_stdin()
    assert running.wait().stdout.split()[0] == hashlib.sha256(data + b"\xff\xfe\xc3\xa9").hexdigest()


def test_another_client_reconnects_and_gets_what_comes_after(sbx):
    running = sbx.commands.run("echo one; read line; echo $line", background=True, stdin=True)
    assert next(iter(running))[0] == "one\n"
    running.disconnect()
    other = Sandbox.connect(sbx.sandbox_id).commands.connect(running.pid)
    other.send_stdin("two\n")
    assert other.wait().stdout == "two\n"


def test_a_terminal_is_sized_resized_reattached_and_killed(sbx):
    terminal, seen = sbx.pty.create(PtySize(rows=30, cols=100), envs={"A": "b"}), []
    sbx.pty.send_stdin(terminal.pid, b"stty size; echo $A$TERM; touch sized\n")
    eventually(lambda: sbx.files.exists("sized"))
    sbx.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    again = sbx.pty.connect(terminal.pid)
    sbx.pty.stream_input(terminal.pid, [b"stty size; exit\n"])
    assert terminal.wait(on_pty=seen.append).exit_code == again.wait().exit_code == 0
    assert all(words in b"".join(seen) for words in (b"30 100", b"bxterm-256color", b"50 132"))
    assert sbx.pty.kill(sbx.pty.create(PtySize(rows=24, cols=80)).pid)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_git_helpers_work(sbx):
    git = sbx.git
    git.configure_user("A", "a@example.invalid")
    git.init("/tmp/origin", bare=True, initial_branch="main")
    git.clone("/tmp/origin", "/home/user/work")
    sbx.files.write("work/a.txt", "x")
    assert [each.name for each in git.status("work").file_status] == ["a.txt"]
    git.add("work")
    git.commit("work", "first")
    git.create_branch("work", "side")
    git.push("work", remote="origin", branch="side")
    assert (git.branches("work").current_branch, git.status("work").is_clean) == ("side", True)
    git.clone("/tmp/origin", "/tmp/copy", branch="side")
    git.pull("/tmp/copy")
    assert (sbx.files.read("/tmp/copy/a.txt"), git.remote_get("/tmp/copy", "origin")) == ("x", "/tmp/origin")


async def test_the_async_sdk_does_the_same(account):
    async with await AsyncSandbox.create() as sbx:
        results = await asyncio.gather(*(sbx.commands.run(f"echo {number}") for number in range(10)))
        assert [result.stdout for result in results] == [f"{number}\n" for number in range(10)]
        cat = await sbx.commands.run("cat", background=True, stdin=True)
        async with sbx.commands.stream_input(cat.pid) as stdin:
            await stdin.send("streamed")
        await cat.close_stdin()
        assert (await cat.wait()).stdout == "streamed"

        seen, events = [], asyncio.Queue()
        terminal = await sbx.pty.create(PtySize(rows=24, cols=80), on_data=seen.append)
        await sbx.pty.send_stdin(terminal.pid, b"echo $((6*7)); exit\n")
        assert ((await terminal.wait()).exit_code, b"42" in b"".join(seen)) == (0, True)

        watch = await sbx.files.watch_dir("~", on_event=events.put_nowait, include_entry=True)
        await sbx.files.write("f", "hello")
        event = await events.get()
        assert (event.name, event.type.value, event.entry.size) == ("f", "create", 5)
        await watch.stop()
        assert b"".join([piece async for piece in await sbx.files.read("f", format="stream")]) == b"hello"
        assert (await sbx.pause(), await (await sbx.connect()).is_running()) == (True, True)
        [fork] = await sbx.fork()
        assert (await fork.files.read("f"), len(await AsyncSandbox.list().next_items())) == ("hello", 2)
    assert not await sbx.is_running()
