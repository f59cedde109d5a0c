import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import Client, Sandbox
from sandyard.testing.target import Target, peak_growth


@pytest.mark.heavy
def test_a_thousand_fast_commands_lose_nothing(shell: Sandbox) -> None:
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda number: shell.exec(["echo", str(number)]).stdout, range(1000)))
    assert outputs == [f"{number}\n" for number in range(1000)]


@pytest.mark.needs("linux")
def test_fast_output_arrives_whole_and_in_order(shell: Sandbox) -> None:
    result = shell.exec("seq 200000; seq 100000 >&2")
    assert result.stdout.split() == [str(number) for number in range(1, 200001)]
    assert result.stderr.split() == [str(number) for number in range(1, 100001)]
    assert not result.truncated


def test_the_two_streams_never_mix(shell: Sandbox) -> None:
    result = shell.exec("for i in $(seq 3000); do printf o$i; printf E >&2; done")
    assert (result.stdout, result.stderr) == ("".join(f"o{number}" for number in range(1, 3001)), "E" * 3000)


@pytest.mark.needs("linux")
def test_binary_output_is_kept_and_its_text_view_does_not_raise(shell: Sandbox) -> None:
    result = shell.exec(r"printf 'a\000\377b'")
    assert (result.stdout_bytes, result.stdout) == (b"a\0\xffb", "a\0\ufffdb")


@pytest.mark.needs("linux")
def test_long_output_keeps_its_head_and_tail_around_a_marked_gap(shell: Sandbox) -> None:
    whole = "".join(f"{number}\n" for number in range(1, 300001)).encode()
    first = shell.exec("echo early >&2; seq 300000", max_output=100_006)
    for result in (first, shell.process(first.id).wait()):
        head, tail = result.stdout_bytes[: result.gap_at["stdout"]], result.stdout_bytes[result.gap_at["stdout"] :]
        assert whole.startswith(head)
        assert whole.endswith(tail)
        assert len(tail) == 50_003
        assert len(result.stdout_bytes + result.stderr_bytes) == 100_006
        assert (result.truncated, result.stdout_size, result.stderr_size) == (True, len(whole), 6)
        assert f"[sandyard: {len(whole) - len(head + tail):,} bytes left out]" in result.stdout


@pytest.mark.heavy
@pytest.mark.needs("linux")
def test_five_gigabytes_of_output_take_flat_memory(target: Target, shell: Sandbox) -> None:
    with peak_growth(os.getpid(), target.server_pid()) as growth:
        result = shell.exec("dd if=/dev/zero bs=1000000 count=5000 2>/dev/null; echo end")
        assert growth() < 100 << 20
    assert (result.exit_code, result.truncated, result.stdout_size, result.ok) == (0, True, 5_000_000_004, False)
    assert result.stdout_kept.endswith(b"\0end\n")


@pytest.mark.needs("interactive")
def test_readers_that_vanish_or_stall_hold_no_other_reader_up(shell: Sandbox) -> None:
    process = shell.spawn("until [ -e stop ]; do seq 20000; sleep 0.01; done; echo done")
    stalled = process.stream()
    cursor = next(stalled).cursor
    for _ in range(15):
        reader = process.stream(cursor)
        chunk = next(reader)
        assert chunk.cursor > cursor
        cursor = chunk.cursor
        reader.close()
    late = process.stream(8 << 20)  # far more than every buffer holds
    assert next(late).cursor > 8 << 20
    late.close()
    shell.files.write("stop", "")
    assert process.wait().stdout.endswith("done\n")
    stalled.close()


@pytest.mark.needs("interactive")
def test_another_client_finds_a_process_and_goes_on_from_the_cursor(target: Target, shell: Sandbox) -> None:
    process = shell.spawn("echo one; read line; echo two; exit 4")
    first = next(process.stream())
    with Client(home=target.home) as other:
        found = other.connect(shell.id).process(process.id)
        assert list(found.stream(first.cursor, follow=False)) == []
        found.write("\n")
        rest = [(chunk.stream, chunk.data) for chunk in found.stream(first.cursor)]
    assert (first.data, rest, found.latest.exit_code) == (b"one\n", [("stdout", b"two\n")], 4)


@pytest.mark.needs("interactive")
def test_results_and_output_outlive_their_sandbox(shell: Sandbox) -> None:
    short, long = shell.spawn("echo out; echo err >&2; exit 2"), shell.spawn("seq 400000")
    running = shell.spawn("echo one; read line; echo two; sleep 600")
    chunks = running.stream()
    next(chunks)
    running.write("\n")
    next(chunks)
    whole, _ = long.wait().stdout_bytes, short.wait()
    shell.delete()
    result = short.wait()
    assert (result.exit_code, result.truncated, result.stdout, result.stderr) == (2, False, "out\n", "err\n")
    result = long.wait()
    assert (result.exit_code, result.truncated, result.gap_at) == (0, True, {"stdout": 512 << 10})
    assert (result.ok, result.stdout_kept) == (False, whole[: 512 << 10] + whole[-512 << 10 :])
    assert b"".join(chunk.data for chunk in running.stream(follow=False)) == b"one\ntwo\n"
    assert (running.latest.status.value, running.latest.result_known) == ("cancelled", False)
