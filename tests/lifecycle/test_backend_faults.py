"""A backend that fails, hangs, loses its reply or answers late."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from sandyard import SandyardError
from sandyard.testing.target import eventually, peak_growth


@pytest.fixture
def backend(own):
    return own.fleet(own.faulty("only", max_sandboxes=1))[0]


def assert_full(own):
    with pytest.raises(SandyardError, match="is full"):
        own.client.create()


@pytest.mark.parametrize("call", ["create", "connect"])
def test_a_start_that_hangs_ends_at_its_timeout(own, backend, call):
    backend.next(call, "hang")
    with pytest.raises(SandyardError, match=r"startup_timeout of 0\.5s") as raised:
        own.client.create(startup_timeout=0.5)
    info = own.client.connect(raised.value.sandbox_id).latest
    assert (info.failure.category, backend.sandboxes()) == ("startup_timeout", [])
    assert info.cleanup == ("unknown" if call == "create" else "confirmed")


@pytest.mark.parametrize("call", ["create", "connect"])
def test_a_cancel_in_the_middle_of_a_call_removes_what_that_then_makes(own, backend, call):
    backend.next(call, "hang")
    box = own.client.create(wait=False)
    eventually(lambda: backend.calls(call))
    assert (box.cancel(wait=False).state, box.latest.cleanup) == ("cancelled", "pending")
    backend.release()
    assert (box.delete().state, box.latest.cleanup, backend.sandboxes()) == ("cancelled", "confirmed", [])
    with pytest.raises(SandyardError, match="has ended"):
        box.wait_ready()


def test_a_create_that_takes_effect_late_holds_its_place_until_it_is_found_and_removed(own, backend):
    backend.next("create", "late")
    with pytest.raises(SandyardError) as raised:
        own.client.create()
    box = own.client.connect(raised.value.sandbox_id)
    assert box.delete().cleanup == "unknown"
    assert_full(own)
    backend.release()
    eventually((backend.folder / "sandboxes" / box.id / "guest.sock").exists)
    assert (box.delete().cleanup, backend.sandboxes()) == ("confirmed", [])
    assert own.client.create().latest.usable


def test_a_delete_that_fails_is_not_confirmed_and_keeps_its_place(own, backend):
    box = own.client.create()
    backend.next("delete", "silent")
    code, envelope = own.json("delete", box.id, "--yes")
    assert (code, envelope["data"]["state"], envelope["data"]["cleanup"]) == (3, "deleted", "unknown")
    assert_full(own)
    own.kill_server()
    eventually(lambda: box.info().cleanup == "confirmed")


def test_a_sandbox_that_its_backend_loses_fails_and_frees_its_place(own, backend):
    box = own.client.create()
    box.stop()
    shutil.rmtree(backend.folder / "sandboxes" / box.id)
    with pytest.raises(SandyardError, match="no longer has it"):
        box.resume()
    assert (box.delete().state, box.latest.cleanup, own.client.create().latest.usable) == ("failed", "confirmed", True)


@pytest.mark.parametrize(("action", "call", "state"), [("stop", "stop", "stopped"), ("pause", "set_paused", "paused")])
@pytest.mark.parametrize("fault", ["lose", "down"])
def test_a_change_with_no_answer_is_unknown_and_is_carried_out_later(own, backend, action, call, state, fault):
    box = own.client.create()
    box.files.write("f", "kept")
    backend.next(call, *[fault] * 50)
    code, envelope = own.json(action, box.id, "--request-id", "mine")
    error = envelope["error"]
    assert (code, error["retryable"], error["sandbox_id"]) == (11, False, box.id)
    assert error["hint"]["command"] == "sandyard describe --request-id mine"
    assert (own.client.receipt("mine").status, box.info().pending) == ("pending", action)
    with pytest.raises(SandyardError, match=f"has a {action} pending"):
        box.resume()
    backend.recover()
    own.kill_server()
    receipt = own.client.receipt("mine")
    assert (receipt.status, receipt.sandbox.state) == ("done", state)
    box.resume()
    assert box.files.read("f") == b"kept"


@pytest.mark.parametrize("fault", ["full", "fail", "lose", "hang"])
def test_a_resume_that_fails_keeps_the_files_and_the_request_id(own, backend, fault):
    box = own.client.create(startup_timeout=3)
    box.files.write("f", "kept")
    box.stop()
    backend.next("resume", fault)
    with pytest.raises(SandyardError, match="stays stopped") as raised:
        box.resume(request_id="again")
    assert (raised.value.effect, raised.value.retryable, box.info().state) == ("none", True, "stopped")
    assert (box.resume(request_id="again").replayed, box.files.read("f")) == (False, b"kept")


def test_a_stopped_sandbox_gives_up_its_place_and_a_paused_one_does_not(own, backend):
    first = own.client.create()
    first.pause()
    assert_full(own)
    queued = own.client.create(queue_timeout=60, wait=False)
    first.stop()
    queued.wait_ready()
    with pytest.raises(SandyardError, match="stays stopped: only is full"):
        first.resume()


def test_a_repeated_stop_does_not_stop_what_was_resumed_since(box):
    box.stop(request_id=box.id)
    box.resume()
    assert (box.stop(request_id=box.id).replayed, box.latest.state) == (True, "ready")


def test_what_was_done_under_a_lost_lease_is_not_recorded(own, backend):
    backend.next("create", "hang")
    box = own.client.create(wait=False)
    eventually(lambda: backend.calls("create"))
    with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db, db:
        db.execute("UPDATE sandboxes SET holder = 'another', epoch = epoch + 1")
    backend.release()
    box.wait_ready()
    assert (backend.calls("create"), backend.sandboxes()) == ([box.id] * 2, [box.id])
    assert [event.state for event in box.events()].count("ready") == 1


def test_another_machine_does_not_judge_a_sandbox_before_its_deadline(own, backend):
    box = own.client.create(ttl=6)
    with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db, db:
        db.execute("UPDATE sandboxes SET instance = json_set(instance, '$.host', 'elsewhere')")
    own.kill_server()
    (backend.folder / "sandboxes").rename(backend.folder / "out-of-sight")
    assert (box.info().state, box.delete().cleanup, backend.calls("delete")) == ("ready", "unknown", [])
    assert_full(own)
    eventually(lambda: box.delete() and backend.calls("delete"))
    assert (box.info().cleanup, own.client.create().latest.usable) == ("unknown", True)


@pytest.mark.parametrize("kind", ["garbage", "flood", "credit"])
def test_a_guest_that_talks_nonsense_or_floods_costs_one_sandbox_and_little_memory(own, kind):
    [backend] = own.fleet(own.faulty("only"))
    neighbour = own.client.create()
    backend.next("connect", f"rogue {kind}")
    with peak_growth(own.server().pid) as growth:
        box = own.client.create()
        with pytest.raises(SandyardError, match="the guest"):
            box.exec("true")
        assert growth() < 16 << 20
    assert (box.delete().state, box.latest.cleanup, backend.sandboxes()) == ("failed", "confirmed", [neighbour.id])
    assert neighbour.exec("true").ok


def forget_bugs(own):
    """The log of every other test must have no traceback."""
    log = own.home / "server.log"
    assert "pidfd_open" in log.read_text()
    own.client.stop_server()
    log.unlink()


@pytest.mark.parametrize("call", ["create", "connect"])
def test_a_bug_in_a_start_fails_the_sandbox_at_once_and_is_not_tried_again(own, backend, call):
    backend.next(call, "bug")
    with pytest.raises(SandyardError, match=r"hit a bug \(AttributeError\)") as raised:
        own.client.create()
    box = own.client.connect(raised.value.sandbox_id)
    assert (raised.value.code, raised.value.retryable, box.info().state) == ("INTERNAL", False, "failed")
    eventually(lambda: backend.calls("delete") and not backend.sandboxes())
    assert backend.calls("create") == [box.id]
    forget_bugs(own)


def test_a_bug_in_a_resume_leaves_the_sandbox_stopped_with_its_files(own, backend):
    box = own.client.create()
    box.files.write("kept", b"1")
    box.stop()
    backend.next("resume", "bug")
    with pytest.raises(SandyardError, match="stays stopped: the server hit a bug") as raised:
        box.resume()
    assert (raised.value.code, box.info().state) == ("INTERNAL", "stopped")
    assert (box.resume().state, box.files.read("kept")) == ("ready", b"1")
    box.delete()
    forget_bugs(own)


def test_doctor_calls_a_bug_a_bug_and_shows_its_traceback(own, backend):
    (backend.folder / "buggy").touch()
    [check] = [check for check in own.client.doctor().checks if not check.ok]
    assert (check.name, "AttributeError" in check.detail) == ("bug", True)
    eventually(lambda: "pidfd_open" in subprocess.check_output(check.remedy, shell=True, text=True))
    forget_bugs(own)
