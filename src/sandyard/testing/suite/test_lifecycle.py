import os
import time
from datetime import UTC, datetime, timedelta

import pytest

from sandyard import Sandbox, SandyardError
from sandyard.testing.target import Target, eventually


def test_a_sandbox_is_ready_and_then_gone_with_its_cleanup_confirmed(target: Target) -> None:
    with target.create() as box:
        info = box.latest
        assert (info.backend, info.isolation, info.usable) == (target.request["backend"], target.can.isolation, True)
    assert [(event.state, event.cleanup) for event in box.events()][-3:] == [
        ("ready", "not_started"),
        ("deleted", "pending"),
        ("deleted", "confirmed"),
    ]
    assert box.delete().ended_at == box.info().ended_at
    with pytest.raises(SandyardError, match="has ended"):
        box.files.list()


def test_a_create_waits_until_its_main_process_has_set_the_scene(target: Target) -> None:
    target.need(target.can.interactive, "background processes")
    target.need(target.can.entrypoints or not target.request["image"], "that it knows an image's ENTRYPOINT")
    target.need_shell()
    start, check = map(target.command, ("echo begun; sleep 0.2; echo set >scene; sleep 600", "test -s scene"))
    with target.create(start=start, ready_when=check) as box:
        assert box.files.read_text("scene") == "set\n"
        assert box.main and (box.main.info().status, box.info().state) == ("running", "ready")
        assert next(box.main.stream()).data == b"begun\n"


def test_a_repeated_create_makes_one_sandbox_and_two_have_their_own_files(target: Target) -> None:
    with target.create(request_id="twice") as box, target.create() as other:
        assert target.create(request_id="twice").id == box.id != other.id
        box.files.write("mine", "")
        assert other.files.list() == []


@pytest.mark.parametrize("delay", [0, 0.005, 0.1])
def test_a_sandbox_can_be_cancelled_while_it_starts(target: Target, delay: float) -> None:
    box = target.create(wait=False)
    time.sleep(delay)
    ended = box.cancel()
    assert (ended.state.value, ended.cleanup.value) == ("cancelled", "confirmed")


@pytest.mark.slow
def test_expiry_under_a_command_is_an_error_with_the_output_so_far(target: Target) -> None:
    target.need_shell()
    with target.create(ttl=2) as box:
        with pytest.raises(SandyardError, match="end of its ttl") as raised:
            box.exec("echo so far; sleep 600")
        error, result = raised.value, raised.value.result
        assert result
        so_far = "so far\n" if target.can.interactive else ""
        assert (error.subtype, error.sandbox_id, result.stdout) == ("sandbox_expired", box.id, so_far)
        assert (result.status.value, result.exit_code) == ("lost", None)
    assert (box.latest.state.value, box.latest.cleanup.value) == ("expired", "confirmed")


@pytest.mark.slow
def test_extend_outlasts_the_first_deadline_and_never_shortens(target: Target) -> None:
    with target.create(ttl=2) as box:
        first, extended = box.latest.expires_at, box.extend("10m", confirm=True).expires_at
        assert first and extended and extended > first + timedelta(minutes=9)
        assert box.extend(1).expires_at == extended
        eventually(lambda: datetime.now(UTC) > first + timedelta(seconds=0.5))
        assert box.files.list() == []


@pytest.mark.slow
def test_the_ttl_ends_a_sandbox_with_the_server_dead_and_spares_the_others(target: Target, box: Sandbox) -> None:
    with target.create(ttl=2) as brief:
        deadline = brief.latest.expires_at
        target.kill_server()
        eventually(lambda: deadline and datetime.now(UTC) > deadline + timedelta(seconds=1))
        eventually(lambda: brief.info().cleanup == "confirmed")
        assert (brief.latest.state.value, box.files.list()) == ("expired", [])
        assert "its ttl ran out" in [event.message for event in brief.events()]  # and not the next server's doing


@pytest.mark.needs("interactive")
def test_a_sandbox_and_its_processes_outlive_the_server(target: Target, shell: Sandbox) -> None:
    process = shell.spawn("echo before; read line; echo after; exit 3")
    chunks = process.stream()
    assert next(chunks).data == b"before\n"
    target.kill_server()
    process.write("\n")
    assert ([chunk.data for chunk in chunks], process.latest.exit_code) == ([b"after\n"], 3)
    for data in (b"\x10\x11" * 100_000, os.urandom(3_000_000)):  # the first is what detaches a terminal
        shell.files.write("f", data)
        assert shell.files.read("f") == data
    assert shell.extend("20m", confirm=True).usable


def test_a_result_outlives_the_server_and_then_its_sandbox(target: Target, shell: Sandbox) -> None:
    process = shell.spawn("until [ -e go ]; do sleep 0.05; done; echo out; echo err >&2; exit 3", stdin=b"")
    target.kill_server()
    shell.files.write("go", "")
    first = process.wait()
    shell.delete()
    for result in (first, process.wait()):
        assert (result.stdout, result.stderr, result.exit_code) == ("out\n", "err\n", 3)


@pytest.mark.slow
def test_a_ttl_that_is_renewed_waits_for_a_caller_and_then_runs_out(target: Target) -> None:
    target.need_shell()
    target.need(not target.billable, "that it is free, as a sandbox that is renewed must be")
    with target.create(ttl=3, renew_ttl=True) as box:
        assert box.exec("sleep 5; echo finished").stdout == "finished\n"
        last_call = time.time()
        eventually(lambda: box.info().state == "expired")
        assert box.latest.ended_at and box.latest.ended_at.timestamp() > last_call + 2
