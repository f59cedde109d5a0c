import os
import shutil
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from sandyard import Client, SandyardError
from sandyard.client._sync import transport
from sandyard.testing.target import eventually
from support.harness import cgroups_of, installation, is_gone


def test_twenty_clients_at_once_get_one_server(own):
    script = """
import sys
from sandyard import Client
client = Client()
print("waiting", flush=True)
sys.stdin.read()
with client.create() as box:
    print(client.server_status().pid, box.exec("echo ok").stdout, end="")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    clients = [subprocess.Popen([sys.executable, "-c", script], env=own.env, **pipes) for _ in range(20)]
    assert [client.stdout.readline() for client in clients] == ["waiting\n"] * 20
    assert not own.home.exists()
    for client in clients:
        client.stdin.close()
    answers = []
    for client in clients:
        with client:
            answers.append(client.stdout.read())
    assert answers == [f"{own.server().pid} ok\n"] * 20
    assert (own.home / "server.log").read_text().count(" serves ") == 1


def test_it_owes_nothing_to_the_client_that_started_it(own, scratch):
    def spoil():
        os.umask(0)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    with (scratch / "inherited").open("w") as file:
        done = own.cli("run", "-c", "umask", pass_fds=[file.fileno()], preexec_fn=spoil, cwd=scratch)
    assert done.stdout == "0022\n"
    server = own.server()
    assert (server.cwd(), os.getsid(server.pid) != os.getsid(0)) == ("/", True)
    assert file.name not in [opened.path for opened in server.open_files()]
    assert [stat.S_IMODE(path.stat().st_mode) & 0o077 for path in own.home.iterdir()] == [0] * len(os.listdir(own.home))
    server.terminate()
    eventually(lambda: is_gone(server))


def test_it_exits_when_idle_but_not_while_a_sandbox_lives(own):
    own.configure('[server]\nidle_exit = "1s"')
    box = own.client.create()
    server = own.server()
    with pytest.raises(psutil.TimeoutExpired):
        server.wait(2.5)
    box.delete()
    eventually(lambda: is_gone(server))
    assert box.info().state == "deleted"


def test_it_exits_and_ends_its_sandboxes_if_its_home_vanishes(own):
    box = own.client.create()
    everything = [own.server(), own.launcher_of(box)]
    shutil.rmtree(own.home.rename(own.home.with_name("moved")), ignore_errors=True)
    eventually(lambda: all(map(is_gone, everything)))
    assert (own.home.exists(), cgroups_of(box.id)) == (False, [])


def test_a_home_can_have_a_long_and_awkward_path(scratch):
    with installation(scratch / ("long " * 30) / "é,:=\\x") as odd, odd.client.create() as box:
        assert box.exec("echo ok").stdout == "ok\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("name", [".", "server.sock"])
def test_another_users_home_or_socket_is_refused(own, name):
    own.home.mkdir()
    (own.home / name).touch()
    os.chown(own.home / name, 54321, 54321)
    with pytest.raises(SandyardError, match="belongs to another user"):
        own.client.list()


def test_two_homes_never_see_each_others_sandboxes(own, box):
    assert own.client.list(include_ended=True) == []
    with pytest.raises(SandyardError, match="there is no sandbox"):
        own.client.connect(box.id)


@pytest.mark.usefixtures("needs_limits")
def test_a_changed_config_holds_from_the_next_create_and_a_bad_one_strands_nothing(own, scratch):
    first = own.client.create()
    own.configure('[backends.small]\ndriver = "local"\ndefault_memory = "64M"')
    assert (own.client.create().latest.backend, own.client.list()[0].limits.memory) == ("small", 64 << 20)
    (scratch / "other.toml").write_text('[backends.other]\ndriver = "local"')
    assert own.json("create", env={"SANDYARD_CONFIG": str(scratch / "other.toml")})[1]["data"]["backend"] == "other"
    own.configure("[backend.small]")
    with pytest.raises(SandyardError, match="line 1: unknown key 'backend'; did you mean 'backends'"):
        own.client.create()
    own.client.stop_server()
    assert first.exec("true").ok
    assert first.delete().cleanup == "confirmed"


def test_serve_runs_in_the_foreground_and_only_once(own):
    with subprocess.Popen(
        [sys.executable, "-m", "sandyard", "serve"], env=own.env, stderr=subprocess.DEVNULL
    ) as served:
        assert eventually(lambda: own.client.server_status().pid) == served.pid
        assert "already running" in own.cli("serve").stderr
        assert own.cli("server", "stop").returncode == 0
    assert served.returncode == 0


def test_a_later_version_replaces_it_only_when_it_is_idle(own, monkeypatch):
    box, old = own.client.create(), own.server()
    for version, alive in (("99.0.0", True), ("0.0.1", False)):
        monkeypatch.setattr("sandyard.home.__version__", version)
        assert (len(Client(home=own.home).list()), own.server()) == (alive, old)
        box.delete()
    monkeypatch.setattr("sandyard.home.__version__", "99.0.0")
    monkeypatch.setattr(transport, "RETRY_DELAYS", (0,))  # here the next server would be no newer
    with pytest.raises(SandyardError, match="making way"):
        Client(home=own.home).list()
    eventually(lambda: is_gone(old))
