"""The idle timeout, retention, and extensions that race the deadline."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandyard import SandyardError
from sandyard.backends.linux import launcher
from sandyard.testing.target import eventually
from support.harness import cgroups_of, is_gone


@pytest.mark.parametrize(("on_expiry", "state"), [("delete", "expired"), ("stop", "stopped")])
def test_a_sandbox_is_idle_only_with_no_process_and_no_call(shared, on_expiry, state):
    with shared.client.create(idle_timeout=2, on_expiry=on_expiry) as box:
        box.spawn("sleep 2.2")
        time.sleep(2.4)
        with box.files.watch():
            time.sleep(2.4)
        assert box.info().state == "ready"
        eventually(lambda: box.info().state == state)
        with pytest.raises(SandyardError, match="idle_timeout"):
            box.exec("true")


def test_a_stopped_sandbox_needs_no_server_and_goes_when_retain_runs_out(own):
    own.configure('[server]\nidle_exit = "0.5s"')
    kept, brief = own.client.create(), own.client.create(retain=2)
    parent, server = own.launcher_of(kept), own.server()
    kept.stop()
    until = brief.stop().retained_until.timestamp()
    assert (is_gone(parent), cgroups_of(kept.id)) == (True, [])
    eventually(lambda: is_gone(server) and time.time() > until)
    with pytest.raises(SandyardError, match="end of its retain"):
        brief.resume()
    eventually(lambda: brief.info().cleanup == "confirmed")
    assert (own.folder_of(brief).exists(), kept.resume().usable) == (False, True)


def test_request_ids_and_output_are_kept_for_seven_days_after_the_end(own):
    boxes = [own.client.create(request_id=f"create{number}") for number in range(3)]
    for number, box in enumerate(boxes):
        box.exec("echo hi", request_id=f"exec{number}")
    for box in boxes[:2]:
        box.delete()
    own.client.stop_server()
    with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db:
        with db:
            db.execute("UPDATE operations SET created_at = 0")
            for box, days in zip(boxes, (7.01, 6.99, 100), strict=True):
                db.execute("UPDATE sandboxes SET forget_at = forget_at - ? WHERE id = ?", [days * 86400, box.id])
        eventually(lambda: not boxes[0].processes())
        assert db.execute("SELECT count(*) FROM output").fetchone() == (2,)
    assert [box.exec("echo hi", request_id=f"exec{number}").replayed for number, box in enumerate(boxes) if number] == [
        True
    ] * 2
    assert own.client.create(request_id="create0").id != boxes[0].id
    assert len(list(boxes[0].history())) == len(boxes[0].events()) == 5


@pytest.mark.matrix
def test_an_extension_that_races_the_deadline_and_a_restart_either_holds_or_says_that_it_does_not(own):
    def race(lead):
        box = own.client.create(ttl=3)
        first = box.latest.expires_at.timestamp()
        time.sleep(max(first - lead - time.time(), 0))
        try:
            box.extend(60, request_id=box.id)
        except SandyardError as error:
            assert (error.subtype, error.effect) == ("sandbox_expired", "none")
            with pytest.raises(SandyardError, match="on its way; it is safe to send it again only under the same ID"):
                own.client.receipt(box.id)
            return box.info().state == "expired", "expired"
        time.sleep(max(first + 2.5 - time.time(), 0))
        return box.exec("true").ok, "extended"

    own.client.create().delete()
    with ThreadPoolExecutor(24) as pool:
        calm = list(pool.map(race, [1.5, -0.5, *(step / 500 for step in range(-4, 14))]))
        racing = pool.map(race, [step / 20 for step in range(24)])
        time.sleep(2.4)
        own.kill_server()
        assert all(right for right, _ in [*calm, *racing])
    assert {outcome for _, outcome in calm} == {"expired", "extended"}


@pytest.mark.parametrize("fault", ["crash", "lose", "down"])
def test_an_extension_holds_whatever_becomes_of_its_answer(own, fault):
    [backend] = own.fleet(own.faulty("only"))
    box = own.client.create(ttl=4)
    first = box.latest.expires_at
    backend.next("extend", fault)
    for _ in range(2):
        try:
            box.extend(60, request_id="longer")
        except SandyardError as error:
            assert (error.code, error.retryable) == ("OUTCOME_UNKNOWN", False)
    assert (box.latest.expires_at - first).total_seconds() > 55
    assert (
        asyncio.run(launcher.tell(backend.folder / "sandboxes" / box.id, "extend 0"))
        >= box.latest.expires_at.timestamp() - 0.01
    )
