import os
import signal
import time

import pytest

from sandyard import Sandbox, SandyardError
from sandyard.testing.target import eventually
from support.harness import cgroups_of, is_gone


@pytest.mark.usefixtures("shared")
def test_with_deletes_what_it_created_and_not_what_it_connected_to():
    with Sandbox.create(name="mine", labels={"suite": "with"}) as box:
        with Sandbox.connect("mine") as same:
            assert same.id == box.id
        assert [info.id for info in Sandbox.list(labels={"suite": "with"}, state="ready")] == [box.id]
    assert Sandbox.list(labels={"suite": "with"}) == []
    assert [(event.state, event.cleanup) for event in box.events()] == [
        ("requested", "not_started"),
        ("provisioning", "not_started"),
        ("ready", "not_started"),
        ("deleted", "pending"),
        ("deleted", "confirmed"),
    ]
    assert box.delete().ended_at == box.info().ended_at
    box.close()


def test_a_name_is_unique_only_among_live_sandboxes(shared):
    with shared.client.create(name="twin") as first, pytest.raises(SandyardError, match=first.id) as raised:
        shared.client.create(name="twin")
    assert raised.value.code == "CONFLICT"
    with shared.client.create(name="twin") as second:
        assert shared.client.connect("twin").id == second.id


def test_the_ttl_ends_a_sandbox_with_the_server_dead(own):
    box = own.client.create(ttl=4)
    process = box.spawn("echo data > file; setsid sleep 900 & sleep 901")
    launcher = own.launcher_of(box)
    everything = [launcher, *launcher.children(recursive=True)]
    own.kill_server()
    assert not is_gone(launcher)
    eventually(lambda: all(map(is_gone, everything)))
    assert time.time() >= box.latest.expires_at.timestamp()
    assert (cgroups_of(box.id), (own.folder_of(box) / "fs").exists()) == ([], False)
    assert not own.client.server_status().running

    assert own.client.list() == []
    assert (box.info().state, box.latest.cleanup, process.info().status) == ("expired", "confirmed", "lost")
    assert not own.folder_of(box).exists()


@pytest.mark.parametrize(("victim", "state"), [("guest", "failed"), ("launcher", "stopped")])
def test_a_killed_sandbox_says_why_and_its_command_is_lost(shared, box, victim, state):
    process = box.spawn("mkdir -p d/e; chown -R 5 d 2>/dev/null; echo partial; sleep 600")
    chunks = process.stream()
    next(chunks)
    launcher = shared.launcher_of(box)
    inside = launcher.children(recursive=True)
    (launcher if victim == "launcher" else inside[0]).send_signal(signal.SIGKILL)
    with pytest.raises(SandyardError) as raised:
        next(chunks)
    assert (raised.value.code, raised.value.effect, raised.value.process_id) == (
        "OUTCOME_UNKNOWN",
        "unknown",
        process.id,
    )
    assert (process.info().status, process.latest.exit_code, process.latest.result_known) == ("lost", None, False)
    with pytest.raises(SandyardError, match="is lost"):
        process.wait()
    info = box.info()
    assert (info.state, info.failure.category, box.delete().cleanup) == (state, "infrastructure_error", "confirmed")
    assert all(map(is_gone, inside))
    assert (cgroups_of(box.id), shared.folder_of(box).exists()) == ([], False)


def test_the_sweep_removes_what_has_no_record_only_after_its_deadline(own):
    ended, alive, stopped = own.client.create(), own.client.create(), own.client.create()
    stopped.stop()
    launcher = own.launcher_of(alive)
    own.client.stop_server()
    own.launcher_of(ended).kill()
    for file in (own.home / "store").iterdir():
        file.unlink()
    own.server()
    eventually(lambda: not own.folder_of(ended).exists())
    assert (cgroups_of(ended.id), is_gone(launcher)) == ([], False)
    assert (own.folder_of(stopped) / "fs").exists()
    launcher.terminate()
    eventually(lambda: is_gone(launcher))
    assert cgroups_of(alive.id) == []
    own.client.stop_server()
    os.utime(own.folder_of(stopped) / "keep", (0, 0))
    (own.folder_of(stopped) / "ended").write_text("stopped 1 9")
    own.server()
    eventually(lambda: not own.folder_of(stopped).exists())


def test_a_trial_sandbox_that_a_killed_server_left_is_removed_by_the_next(own):
    box = own.client.create()
    launcher = own.launcher_of(box)
    own.kill_server()
    trial = own.folder_of(box).rename(own.home / "local/sandboxes/trial-0")
    own.server()
    eventually(lambda: not trial.exists())
    assert (is_gone(launcher), cgroups_of(box.id)) == (True, [])
