"""Output is whole, or the call does not look like a success."""

import hashlib
import io
import time

import pytest

from sandyard import CommandError, Sandbox, SandyardError
from sandyard.testing.target import Target, commands_in, eventually, sleeper

pytestmark = pytest.mark.needs("linux")


def _numbers(count: int) -> bytes:
    return b"".join(b"%d\n" % number for number in range(1, count + 1))


@pytest.mark.needs("interactive")
def test_a_filter_that_outlasts_the_command_passes_on_all_of_its_output(target: Target, shell: Sandbox) -> None:
    script = "exec > >(cat > all; i=0; while [ $i -lt 40000 ]; do i=$((i+1)); done; cat all); seq 1000"
    target.need(shell.exec("cat <(true)").ok, "a shell with process substitution")
    result = shell.exec(script)
    assert (result.stdout_bytes, result.output_open) == (_numbers(1000), False)


@pytest.mark.needs("interactive")
def test_what_a_command_left_running_can_be_read_later(shell: Sandbox) -> None:
    result = shell.exec("(until [ -e go ]; do sleep 0.05; done; echo late) & echo early")
    assert (result.ok, result.stdout, result.output_open) == (True, "early\n", True)
    shell.files.write("go", "")
    process = shell.process(result.id)
    assert [chunk.data for chunk in process.stream(result.output_size, until_closed=True)] == [b"late\n"]
    assert not process.latest.output_open
    shell.delete()
    kept = process.wait()
    assert (kept.ok, kept.stdout, kept.stdout_size, kept.output_open) == (True, "early\nlate\n", 11, False)


@pytest.mark.needs("interactive")
def test_a_job_in_the_background_does_not_hold_the_result_up(shell: Sandbox) -> None:
    for job in (sleeper(), "while :; do :; done", f"echo input | {sleeper()}"):
        result = shell.exec(f"{job} & echo up", timeout=20)
        assert (result.ok, result.stdout, result.output_open) == (True, "up\n", True)
        shell.process(result.id).kill()
    assert not shell.exec(f"{sleeper()} >/dev/null 2>&1 & echo up").output_open


@pytest.mark.needs("interactive")
def test_a_slow_reader_slows_the_command_and_gets_every_byte(shell: Sandbox) -> None:
    process = shell.spawn("seq 700000; touch done", max_output=100_000)
    chunks, received = process.stream(), hashlib.sha256()
    received.update(next(chunks).data)
    time.sleep(0.5)
    assert "done" not in [entry.name for entry in shell.files.list()]
    for chunk in chunks:
        received.update(chunk.data)
    assert (received.digest(), process.latest.truncated) == (hashlib.sha256(_numbers(700000)).digest(), False)


@pytest.mark.needs("interactive")
def test_a_command_that_waits_for_its_reader_can_be_killed(shell: Sandbox) -> None:
    process = shell.spawn("yes", max_output=100_000)
    stalled = process.stream()
    next(stalled)
    assert shell.process(process.id).kill().status == "cancelled"
    assert sum(chunk.skipped for chunk in stalled) == 0


@pytest.mark.slow
def test_output_past_the_default_limit_is_not_handed_out_as_if_whole(shell: Sandbox) -> None:
    with pytest.raises(CommandError, match="bytes of its output are missing") as raised:
        shell.exec("head -c 17000000 /dev/zero; echo said >&2", check=True)
    result = raised.value.result
    assert result and (raised.value.subtype, result.exit_code, result.ok) == ("output_lost", 0, False)
    with pytest.raises(CommandError):
        _ = result.stdout_bytes
    assert ("bytes left out" in result.stdout, result.stderr_bytes) == (True, b"said\n")


def test_output_that_a_stop_or_delete_has_cut_is_no_success(shell: Sandbox) -> None:
    first = shell.exec("seq 250000", max_output="4M", check=True)
    process = shell.process(first.id)
    shell.delete()
    assert (first.stdout_bytes, process.wait().ok) == (_numbers(250000), False)
    with pytest.raises(CommandError, match="no longer kept"):
        list(process.stream())
    assert sum(chunk.skipped for chunk in process.stream(allow_gaps=True)) > 0


@pytest.mark.needs("interactive")
@pytest.mark.parametrize("other", [b"abd", b"ab", b"abcd"])
def test_a_request_id_with_other_stdin_is_a_conflict(shell: Sandbox, other: bytes) -> None:
    first = shell.exec("cat", stdin=io.BytesIO(b"abc"), request_id=shell.id)
    assert shell.exec("cat", stdin=io.BytesIO(b"abc"), request_id=shell.id).stdout == first.stdout == "abc"
    with pytest.raises(SandyardError, match="other stdin") as raised:
        shell.exec("cat", stdin=io.BytesIO(other), request_id=shell.id)
    assert raised.value.code == "CONFLICT"


@pytest.mark.needs("interactive")
def test_other_stdin_neither_reaches_nor_kills_the_first_callers_process(shell: Sandbox) -> None:
    process = shell.spawn("cat", request_id=shell.id)
    process.write("ab")
    with pytest.raises(SandyardError, match="other stdin"):
        shell.exec("cat", stdin=io.BytesIO(b"xyz"), request_id=shell.id)
    assert shell.exec("cat", stdin=io.BytesIO(b"abc"), request_id=shell.id).stdout == "abc"


def _kill_a_command_that_killed_its_parent(shell: Sandbox, detached: str) -> None:
    process = shell.spawn(f"kill -9 $PPID; (setsid {detached} &); sleep 600")
    eventually(lambda: detached in commands_in(shell))
    assert process.kill().status == "cancelled"


@pytest.mark.needs("interactive")
def test_a_kill_reaches_what_a_command_detached_after_killing_its_parent(shell: Sandbox) -> None:
    doomed = sleeper()
    _kill_a_command_that_killed_its_parent(shell, doomed)
    assert doomed not in commands_in(shell)


@pytest.mark.needs("interactive")
def test_a_kill_spares_what_another_command_detached(shell: Sandbox) -> None:
    spared = sleeper()
    shell.exec(f"setsid {spared} >/dev/null 2>&1 &")
    eventually(lambda: spared in commands_in(shell))
    _kill_a_command_that_killed_its_parent(shell, sleeper())
    assert spared in commands_in(shell)


@pytest.mark.slow
def test_a_pause_does_not_use_up_a_timeout(target: Target, shell: Sandbox) -> None:
    target.need(target.can.pause, "pause")
    process = shell.spawn("read line; echo finished", timeout=4)
    shell.pause()
    time.sleep(4.5)
    shell.resume()
    process.write("\n")
    assert process.wait().stdout == "finished\n"
