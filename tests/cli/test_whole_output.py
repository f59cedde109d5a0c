"""The command line passes every byte on, or fails."""

import hashlib
import subprocess
import time

import pytest

from support.harness import SANDYARD


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


@pytest.mark.parametrize("user", ["root", "user"])
def test_a_sort_in_a_process_substitution_gives_every_line_under_load(shared, needs_users, user):
    with shared.client.create(cpus=0.5, limits="best_effort") as box:
        box.spawn("while :; do :; done")
        done = shared.cli("exec", box.id, "--user", user, "-c", "exec > >(sort -n); seq 1000000")
    assert (done.returncode, done.stdout == numbers(1000000), done.stderr) == (0, True, "")


def test_a_filter_that_is_cut_short_by_the_timeout_is_no_success(box):
    result = box.exec("exec > >(cat > /dev/null; while :; do :; done); echo lost", timeout=1)
    assert (result.status, result.ok) == ("timed_out", False)


def test_a_busy_job_that_reads_a_here_document_is_no_filter(box):
    result = box.exec("python3 - <<END &\nwhile True: pass\nEND\necho up", timeout=20)
    assert (result.ok, result.stdout, result.output_open) == (True, "up\n", True)


@pytest.mark.parametrize(
    "slow_filter",
    [
        "while read line; do sleep 0.3; echo $line; done",
        "sleep 2.5; sort -n",
        'all=$(cat); exec <&-; sleep 0.5; echo "$all"',
        "sort -n | { sleep 0.5; cat; }",
    ],
)
def test_a_filter_that_pauses_is_waited_for(box, slow_filter):
    result = box.exec(f"exec > >(sleep 0.2; {slow_filter}); seq 5")
    assert (result.stdout, result.output_open) == (numbers(5), False)


TICKING = "while :; do echo tick >&2; sleep 0.02; done"
POPEN = "import subprocess as s; s.Popen({!r}, shell=True, stdin=s.PIPE, start_new_session={})"


@pytest.mark.parametrize(
    "command",
    [
        "seq 2000 | while read line; do echo $line; sleep 0.05; done &",
        "(seq 2000 | while read line; do echo $line; sleep 0.05; done) &",
        f"echo \"setsid -f sh -c '{TICKING}'\" | sh",
        f"exec > >(sleep 0.3; sort); ({TICKING}) > /dev/null & seq 10",
        ["python3", "-c", POPEN.format(TICKING, True)],
        ["python3", "-c", POPEN.format("sleep 600", False)],
    ],
)
def test_what_runs_on_in_the_background_is_not_waited_for_as_a_filter(shared, command):
    with shared.client.create() as box:
        result = box.exec(command, timeout=20)
    assert (result.status, result.exit_code, result.output_open) == ("exited", 0, True)


def test_run_says_that_what_could_still_write_ends_with_its_sandbox(shared):
    done = shared.cli("run", "-c", "sleep 600 & echo up")
    assert (done.returncode, done.stdout, "process logs" in done.stderr) == (0, "up\n", False)
    assert "ends with the sandbox" in done.stderr


def test_open_output_is_named_with_the_command_that_reads_it(shared, box):
    done = shared.cli("exec", box.id, "-c", "(until [ -e go ]; do sleep 0.05; done; echo late) & echo early")
    assert (done.returncode, done.stdout) == (0, "early\n")
    box.files.write("go", "")
    assert shared.cli(*done.stderr.split("`")[1].split()[1:]).stdout == "late\n"


def test_a_long_file_reaches_a_slow_pipe_whole(shared, box):
    digest = box.exec("head -c 60000000 /dev/urandom | tee f | sha256sum").stdout.split()[0]
    command = [*SANDYARD, "exec", box.id, "--", "cat", "f"]
    with subprocess.Popen(command, env=shared.env, stdout=subprocess.PIPE) as process:
        received = hashlib.sha256(process.stdout.read(1))
        time.sleep(6)  # longer than a reader that has left is waited for
        received.update(process.stdout.read())
    assert (process.returncode, received.hexdigest()) == (0, digest)

    again = shared.cli("process", "wait", box.id, box.processes()[-1].id, text=False)
    assert (again.returncode, b"bytes of its output are missing" in again.stderr) == (125, True)


def test_a_reader_that_vanishes_holds_nothing_up(shared, box):
    command = [*SANDYARD, "exec", box.id, "-c", "head -c 60000000 /dev/zero"]
    with subprocess.Popen(command, env=shared.env, stdout=subprocess.PIPE) as reader:
        reader.stdout.read(1)
        reader.kill()
    assert box.process(box.processes()[-1].id).wait().exit_code == 0


def test_waiting_for_a_first_reader_does_not_use_up_a_timeout(box):
    process = box.spawn("head -c 1000000 /dev/zero", max_output=1000, timeout=3)
    while process.info().status == "running":
        time.sleep(0.1)
    assert process.latest.exit_code == 0


def test_a_replayed_run_gives_all_of_its_output_or_fails(shared):
    whole, cut = ("run", "--request-id", "whole", "--", "seq", 100), ("run", "--request-id", "cut", "--", "seq", 400000)
    assert [shared.cli(*whole).stdout for _ in range(2)] == [numbers(100)] * 2
    assert shared.cli(*cut).stdout == numbers(400000)
    code, envelope = shared.json(*cut)
    assert (code, envelope["ok"], envelope["error"]["subtype"]) == (3, False, "output_lost")
    assert (envelope["data"]["exit_code"], shared.cli(*cut).returncode) == (0, 125)


def test_a_run_whose_output_is_lost_still_downloads(shared, scratch):
    script = "echo kept > out; head -c 17000000 /dev/zero | tr '\\0' x"
    _, envelope = shared.json("run", "--download", f"out:{scratch}/out", "-c", script)
    assert (envelope["error"]["subtype"], (scratch / "out").read_text()) == ("output_lost", "kept\n")


def test_a_request_id_with_other_stdin_prints_nothing_of_the_first_answer(shared, box):
    command = "exec", box.id, "--request-id", box.id, "--stdin", "--", "cat"
    assert [shared.cli(*command, input="first").stdout for _ in range(2)] == ["first"] * 2
    other = shared.cli(*command, input="other")
    assert (other.returncode, other.stdout, "other stdin" in other.stderr) == (125, "", True)
