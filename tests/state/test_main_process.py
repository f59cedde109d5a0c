"""The main process and `ready_when`: on `base`, and with images' own ENTRYPOINT and HEALTHCHECK."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import Client
from sandyard.binaries import host_arch
from sandyard.testing.images import image_of
from sandyard.testing.target import eventually
from support.engines import busybox_root
from support.harness import refusal

SECOND = 10**9
SERVER = "sleep 0.3; exec python3 -m http.server 8000 --bind 127.0.0.1"


def output_of(process):
    return b"".join(chunk.data for chunk in process.stream(follow=False)).decode()


def test_a_sandbox_has_no_main_process_unless_it_is_given_one(box):
    assert (box.main, box.latest.main_process_id, box.processes()) == (None, None, [])


def test_the_create_is_held_until_the_port_answers(shared):
    with shared.client.create(start=SERVER, ready_when=8000) as box:
        box.exec(["python3", "-c", "import socket; socket.create_connection(('127.0.0.1', 8000))"], check=True)
        assert [process.main for process in box.processes()] == [True, False]
        assert shared.client.connect(box.id).main.id == box.main.id
        box.main.kill()
        assert box.main.wait().status == "cancelled"
        assert box.exec(["true"]).ok


def test_the_main_process_starts_again_at_a_resume_and_in_a_fork(shared):
    request = {"start": "sleep 0.1; echo $WHO >>starts; touch /dev/shm/up", "ready_when": "test -e /dev/shm/up"}
    with shared.client.create(env={"WHO": "first"}, **request) as box:
        first = box.main.id
        box.stop()
        box.resume()
        assert box.main.id != first
        with box.fork(env={"WHO": "fork"}) as fork:
            assert fork.files.read_text("starts") == "first\nfirst\nfork\n"
        with box.fork(start=False, ready_when="true") as fork:
            assert fork.main is None


def test_a_failure_shows_the_main_processes_output_without_secrets(shared, monkeypatch):
    monkeypatch.setenv("MAIN_TOKEN", "hunter2-hunter2")
    shared.client.secrets.set("MAIN_TOKEN")
    start = "echo bad token $(cat /run/secrets/MAIN_TOKEN) >&2; exit 3"
    error = refusal(shared.client.create, start=start, ready_when=8000, secrets="MAIN_TOKEN")
    assert error.subtype == "start_failure"
    assert "port 8000" in error.message and "exit code 3" in error.message and "bad token" in error.message
    assert "hunter2" not in error.message
    assert shared.client.connect(error.sandbox_id).main is None


@pytest.mark.parametrize(("limit", "subtype"), [("startup_timeout", "startup_timeout"), ("ttl", "start_failure")])
def test_a_sandbox_that_never_becomes_ready_says_why_and_its_time_counts(shared, limit, subtype):
    request = {"start": "echo warming up; sleep 60", "ready_when": "echo not yet; false", limit: 2}
    error = refusal(shared.client.create, **request)
    assert error.subtype == subtype
    assert all(words in error.message for words in (limit, "not yet", "is running", "warming up")), error.message
    ended = shared.client.connect(error.sandbox_id)
    assert ended.latest.usage_seconds > 0.5
    assert [process.status for process in ended.processes()] == ["lost"]


def test_a_resume_that_does_not_become_ready_stays_stopped(shared):
    with shared.client.create(start="test ! -e broken", ready_when="test ! -e broken", on_expiry="stop") as box:
        box.files.write("broken", "")
        box.stop()
        assert refusal(box.resume).subtype == "start_failure"
        assert (box.info().state, box.latest.expires_at, box.processes(running=True)) == ("stopped", None, [])


def test_a_delete_ends_a_resume_that_is_waiting(shared):
    box = shared.client.create(start="sleep 600", ready_when="test ! -e blocked || sleep 600")
    box.files.write("blocked", "")
    box.stop()
    with ThreadPoolExecutor() as threads:
        resuming = threads.submit(shared.client.connect(box.id).resume)
        eventually(lambda: box.processes(running=True))
        assert (box.info().state, box.latest.expires_at) == ("stopped", None)
        box.delete(wait=False)
        eventually(lambda: box.info().cleanup == "confirmed", 20)
        assert resuming.exception().subtype == "sandbox_deleted"


def test_a_main_process_does_not_keep_its_sandbox_from_being_idle(shared):
    box = shared.client.create(start=["sleep", "60"], idle_timeout=0.5)
    assert box.latest.state == "ready"
    eventually(lambda: box.info().expired_by == "idle_timeout")


def test_what_any_user_writes_to_process_one_reaches_the_main_log(shared, host):
    with shared.client.create(start=["sleep", "60"]) as box:
        box.exec("echo out >/proc/1/fd/1; echo err >>/proc/1/fd/2", user="user" if host["users"] else None, check=True)
        eventually(lambda: output_of(box.main).count("\n") == 2)
        box.main.kill()
        result = box.main.wait()
        assert (result.stdout, result.stderr) == ("out\n", "err\n")
        assert box.exec("head -c 1000000 /dev/zero >/proc/1/fd/1", timeout=30).ok


def test_a_server_that_dies_during_the_wait_leaves_one_main_process_running(own):
    box = own.client.create(start="echo up; sleep 60", ready_when="test -e /dev/shm/go", wait=False)
    eventually(lambda: box.processes(running=True))
    own.kill_server()
    with Client(home=own.home) as client:
        again = client.connect(box.id)
        eventually(lambda: len(again.processes()) == 2)
        assert [process.status for process in again.processes()] == ["lost", "running"]
        assert again.info().state == "provisioning"


def test_a_template_gives_its_sandboxes_both(shared, box):
    snapshot = box.snapshot()
    shared.client.templates.create("serving", snapshot=snapshot.id, start=SERVER, ready_when=8000)
    with shared.client.create(template="serving") as made:
        assert made.main.latest.status == "running"
    error = refusal(shared.client.templates.create, "serving", snapshot=snapshot.id, start="exit 4", ready_when=8000)
    assert "exit code 4" in error.message
    shared.client.templates.delete("serving")
    shared.client.snapshots.delete(snapshot.id)


@pytest.mark.parametrize("bad", [{"ready_when": 0}, {"ready_when": {}}, {"start": []}, {"default_workdir": "app"}])
def test_bad_settings_are_refused(shared, bad):
    assert next(iter(bad)) in refusal(shared.client.create, **bad).message


def test_the_command_line_takes_both(shared):
    flags = "--start", "sleep 0.2; echo set >/tmp/scene", "--ready-when", '["test", "-s", "/tmp/scene"]'
    assert shared.cli("run", *flags, "--", "cat", "/tmp/scene").stdout == "set\n"


def image(place, name, **config):
    place.client.images.import_(image_of([busybox_root(users=True)], host_arch(), **config), name)
    return name


@pytest.mark.engines
def test_entrypoint_and_cmd_combine_as_on_docker(place):
    both = image(place, "both:1", Entrypoint=["echo", "entry"], Cmd=["cmd"], User="ada")
    bare = image(place, "bare:1", Cmd=["echo", "cmd"])
    for name, start, expected in [
        (both, None, "entry cmd\n"),
        (both, ["other"], "entry other\n"),
        (both, "app.py  --port=1", "entry app.py --port=1\n"),
        (both, "a; script", "entry /bin/sh -c a; script\n"),
        (both, "A=1 app", "entry /bin/sh -c A=1 app\n"),
        (both, False, None),
        (bare, None, None),
        (bare, True, "cmd\n"),
    ]:
        with place.client.create(image=name, start=start) as box:
            assert (box.main and box.main.wait().stdout) == expected
            assert box.exec(["echo", "plain"]).stdout == "plain\n"
            assert not box.main or box.main.latest.user == ("ada" if name == both else "0")


@pytest.mark.engines
def test_a_healthcheck_holds_the_create_and_fails_when_docker_would_give_up(place):
    check = {"Test": ["CMD-SHELL", "cat /tmp/up"], "Interval": SECOND // 2, "Retries": 2}
    name = image(place, "checked:1", Entrypoint=["sh", "-c"], Cmd=["sleep 0.3; touch /tmp/up"], Healthcheck=check)
    with place.client.create(image=name, ready_when="healthcheck") as box:
        assert box.files.read("/tmp/up") == b""
    error = refusal(place.client.create, image=name, start=False, ready_when="healthcheck")
    assert "its HEALTHCHECK exited with code 1" in error.message and "No such file" in error.message
    with place.client.create(image="busybox:1", ready_when="healthcheck") as box:
        assert box.latest.usable


@pytest.mark.engines
def test_default_workdir_serves_only_an_image_that_states_none(place):
    with place.client.create(image="busybox:1", default_workdir="/") as box:
        assert box.exec("pwd; ls -d /workspace").stdout == "/\n"
    with place.client.create(image=image(place, "app:1", WorkingDir="/workspace"), default_workdir="/") as box:
        assert box.latest.workdir == "/workspace"


@pytest.mark.engines
def test_an_engines_own_image_runs_its_entrypoint_too(docker, own, scratch):
    (scratch / "root.tar").write_bytes(busybox_root())
    docker.docker("import", "--change", 'ENTRYPOINT ["echo", "scene"]', scratch / "root.tar", "localhost/entry:1")
    own.configure(docker.table())
    with own.client.create(image="localhost/entry:1", default_workdir="/") as box:
        assert (box.main.wait().stdout, box.latest.workdir) == ("scene\n", "/")
        box.stop()
        box.resume()
        assert box.main.wait().stdout == "scene\n"
    docker.docker("rmi", "localhost/entry:1")
