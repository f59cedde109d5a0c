import time
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from sandyard import Sandbox, SandyardError
from sandyard.testing.target import Target, commands_in, eventually, sleeper


def _wait_until(moment: datetime | None) -> None:
    assert moment
    eventually(lambda: datetime.now(UTC) > moment + timedelta(seconds=1))


def test_a_stop_keeps_files_and_ends_processes(target: Target, shell: Sandbox) -> None:
    target.need(target.can.stop, "stop")
    done = shell.exec("mkdir d; echo kept > d/f; ln -s d link; echo said", request_id=shell.id)
    process = shell.spawn(f"echo before; {(command := sleeper())}", stdin=b"")
    if target.can.interactive:  # or else there is output only once a command has ended
        next(process.stream())
    said = "before\n" if target.can.interactive else ""
    for _ in range(2):
        assert (shell.stop().state.value, shell.latest.usable, shell.latest.expires_at) == ("stopped", False, None)
    for call in (partial(shell.files.read, "d/f"), partial(shell.exec, "true"), partial(shell.extend, 60), shell.pause):
        with pytest.raises(SandyardError, match="must be resumed") as raised:
            call()
        assert raised.value.hint and raised.value.hint.command == f"sandyard resume {shell.id}"
    for _ in range(2):
        assert shell.resume().state == "ready"
    assert (shell.files.read("link/f"), any(command in line for line in commands_in(shell))) == (b"kept\n", False)
    with pytest.raises(SandyardError, match="stopped") as raised:
        process.wait()
    assert raised.value.result and (raised.value.result.stdout, raised.value.result.status) == (said, "cancelled")
    again = shell.exec("mkdir d; echo kept > d/f; ln -s d link; echo said", request_id=shell.id)
    assert (again.id, again.replayed, again.stdout) == (done.id, True, "said\n")
    assert (shell.stop().state.value, shell.delete().cleanup.value) == ("stopped", "confirmed")


@pytest.mark.slow
def test_the_ttl_and_usage_stand_still_while_stopped(target: Target) -> None:
    target.need(target.can.stop, "stop")
    with target.create(ttl=100) as box:
        used = box.stop().usage_seconds
        time.sleep(1)
        assert box.info().usage_seconds == used
        asked, deadline = time.time(), box.resume().expires_at
        assert deadline and asked - 0.01 < deadline.timestamp() - (100 - used) < time.time() + 0.01


@pytest.mark.slow
def test_expiry_can_stop_with_the_server_dead_and_a_resume_has_its_own_ttl(target: Target) -> None:
    target.need(target.can.stop, "stop")
    with target.create(ttl=2, on_expiry="stop") as box:
        box.files.write("f", "kept")
        target.kill_server()
        _wait_until(box.latest.expires_at)
        assert (box.info().state.value, box.latest.expired_by) == ("stopped", "ttl")
        assert box.resume(2, confirm=True).usable
        eventually(lambda: box.info().state == "stopped")
        box.resume(60, confirm=True)
        assert box.files.read("f") == b"kept"


def test_a_pause_holds_every_process_still_even_across_a_restart(target: Target, shell: Sandbox) -> None:
    target.need(target.can.pause, "pause")
    process = shell.spawn("(setsid sh -c 'while :; do echo; sleep 0.01; done' &); read line; exit 3")

    def printed() -> int:
        return sum(len(chunk.data) for chunk in process.stream(follow=False))

    eventually(printed)
    for _ in range(2):
        assert (shell.pause().state.value, shell.latest.usable) == ("paused", False)
    before = printed()
    target.kill_server()
    for call in (shell.files.list, partial(shell.exec, "true")):
        with pytest.raises(SandyardError, match="must be resumed") as raised:
            call()
        assert (raised.value.subtype, raised.value.effect) == ("sandbox_paused", "none")
    assert printed() == before
    assert shell.resume().state == "running"
    eventually(lambda: printed() > before)
    process.write("\n")
    assert process.wait().exit_code == 3


@pytest.mark.slow
def test_a_paused_sandbox_ends_at_its_ttl_with_the_server_dead(target: Target) -> None:
    target.need(target.can.pause, "pause")
    with target.create(ttl=2) as box:
        deadline = box.pause().expires_at
        target.kill_server()
        _wait_until(deadline)
        assert box.info().state.value == "expired"
        assert "its ttl ran out" in [event.message for event in box.events()]
