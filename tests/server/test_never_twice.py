import hashlib
import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandyard import Client, SandyardError
from sandyard.client._sync import runtime
from sandyard.testing.target import eventually
from support.harness import is_gone
from support.relay import BAD_GATEWAY, relay_to


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(runtime, "sleep", lambda _: None)


def test_a_create_whose_reply_is_dropped_makes_one_sandbox(relay):
    relay.spoil(b"HTTP/1.1 201")
    with Client(relay.url) as client, client.create(labels={"case": "dropped"}, request_id="dropped") as box:
        assert box.latest.replayed
        assert len(client.list(labels={"case": "dropped"})) == 1
        assert client.receipt("dropped").sandbox_id == box.id
        with pytest.raises(SandyardError, match="a different request") as raised:
            client.create(labels={"case": "other"}, request_id="dropped")
        assert (raised.value.code, raised.value.sandbox_id) == ("CONFLICT", box.id)


def test_a_command_whose_reply_becomes_a_502_runs_once(relay, relayed):
    relay.spoil(b"HTTP/1.1 200", instead=BAD_GATEWAY, times=2)
    result = relayed.exec("echo x >> n; echo done")
    assert (result.stdout, result.replayed, relayed.files.read("n")) == ("done\n", True, b"x\n")


def test_the_same_request_from_many_threads_runs_once(box):
    barrier = threading.Barrier(8)

    def attempt(_):
        barrier.wait()
        return box.exec("echo x >> n; cat n", request_id=box.id)

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(attempt, range(8)))
    assert {(result.id, result.stdout) for result in results} == {(results[0].id, "x\n")}
    assert sum(not result.replayed for result in results) == 1


def test_a_connection_cut_in_the_middle_resumes(relay, relayed):
    relay.spoil(b'"cursor":4,')
    result = relayed.exec("echo a; sleep 0.3; echo b; sleep 0.3; echo c; exit 3")
    assert (result.stdout, result.exit_code, relay.faults) == ("a\nb\nc\n", 3, [])


@pytest.mark.usefixtures("no_pauses")
def test_a_connection_cut_for_good_is_unknown_and_never_zero(relay, relayed, shared):
    relay.spoil(b'"cursor":4,', then_refuse=True)
    with pytest.raises(SandyardError) as raised:
        relayed.exec("echo a; sleep 0.3; echo b; exit 3")
    error = raised.value
    assert (error.code, error.retryable, error.result.stdout, error.result.exit_code) == (
        "OUTCOME_UNKNOWN",
        False,
        "a\n",
        None,
    )
    assert error.hint.command == f"sandyard describe --request-id {error.request_id}"
    assert shared.client.receipt(error.request_id).process.id == error.process_id


def test_a_replayed_file_change_does_not_undo_later_work(box):
    box.files.write("f", "first", request_id=f"{box.id}-write")
    box.files.move("f", "g", request_id=f"{box.id}-move")
    box.files.write("f", "later")
    assert box.files.write("f", "first", request_id=f"{box.id}-write").replayed
    box.files.move("f", "g", request_id=f"{box.id}-move")
    assert (box.files.read("f"), box.files.read("g")) == (b"later", b"first")
    with pytest.raises(SandyardError, match="other contents"):
        box.files.write("f", "different", request_id=f"{box.id}-write")


def test_a_cut_download_starts_again_and_a_cut_read_raises(relay, relayed, box, scratch):
    box.exec("{ head -c 3000000 /dev/zero; yes MARK | head -c 300000; } > f", check=True)
    relay.spoil(b"MARK")
    assert relayed.files.download("f", scratch / "f").size == (scratch / "f").stat().st_size == 3_300_000
    assert (relay.faults, len(list(scratch.iterdir()))) == ([], 1)
    relay.spoil(b"MARK")
    with pytest.raises(SandyardError, match="broke off"):
        relayed.files.read("f")


def test_a_replay_attaches_across_a_server_crash(own):
    box = own.client.create()
    first = box.spawn("echo x >> n; read; cat n", request_id="once")
    own.kill_server()
    again = box.spawn("echo x >> n; read; cat n", request_id="once")
    again.write("\n")
    assert (again.id, again.wait().stdout) == (first.id, "x\n")


@pytest.mark.parametrize("repeated", [True, False])
def test_a_command_that_was_recorded_but_never_sent_runs_only_if_it_is_repeated_soon(own, repeated):
    box = own.client.create()
    box.exec("echo x >> n", request_id="unsent")
    box.files.remove("n")
    own.client.stop_server()
    # As a crash between the record and the send leaves it: running, under an ID that the guest has never seen.
    with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db, db:
        db.execute("UPDATE operations SET process_id = 'proc_unsent' WHERE request_id = 'unsent'")
        db.execute("UPDATE processes SET id = 'proc_unsent', status = 'running', start_confirmed = 0, result = NULL")
        db.execute("UPDATE processes SET created_at = created_at - ?", [0 if repeated else 3600])
    process = box.process("proc_unsent")
    if repeated:
        with pytest.raises(SandyardError, match="repeat it with request ID unsent"):
            process.wait()
        assert box.exec("echo x >> n", request_id="unsent").id == process.id
        assert box.files.read("n") == b"x\n"
    else:
        eventually(lambda: process.info().status == "lost")
        with pytest.raises(SandyardError, match="never ran"):
            box.exec("echo x >> n", request_id="unsent")
        assert box.files.list() == []


def test_a_command_is_unknown_when_its_server_dies_and_cannot_start_again(own):
    box = own.client.create()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.exec, "sleep 600")
        eventually(box.processes)
        (own.home / "start.lock").unlink(missing_ok=True)
        (own.home / "start.lock").mkdir()
        own.kill_server()
        error = running.exception()
    (own.home / "start.lock").rmdir()
    assert (error.code, error.effect) == ("OUTCOME_UNKNOWN", "unknown")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_stdin_arrives_exactly_once_across_a_server_that_ends_in_its_middle(own, number):
    box, data = own.client.create(), os.urandom(6_000_000)
    script = "{ dd bs=1 count=1 status=none; touch began; until [ -e go ]; do sleep 0.05; done; cat; } | sha256sum"
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(box.exec, script, stdin=data)
        eventually(box.files.list)
        server = own.server()
        server.send_signal(number)
        eventually(lambda: is_gone(server))
        box.files.write("go", "")
        assert running.result().stdout.split()[0] == hashlib.sha256(data).hexdigest()


def test_a_repeat_may_split_stdin_otherwise_but_not_change_it(box):
    data = os.urandom(300_000)
    first = box.spawn(["sha256sum"], request_id=f"{box.id}-split")
    first.write(data[:1234])
    again = box.exec(["sha256sum"], stdin=iter([data[:7], data[7:99_999], data[99_999:]]), request_id=f"{box.id}-split")
    assert (again.id, again.stdout.split()[0]) == (first.id, hashlib.sha256(data).hexdigest())

    running = box.spawn("cat > /dev/null; sleep 600", stdin=data, request_id=f"{box.id}-whole")
    with pytest.raises(SandyardError, match="a different request"):
        box.exec("cat > /dev/null; sleep 600", stdin=data[::-1], request_id=f"{box.id}-whole")
    assert running.info().status == "running"


def test_an_error_in_the_source_of_stdin_is_raised_and_kills_the_command(shared, box):
    with shared.client.create() as other:
        pass
    with pytest.raises(SandyardError, match=f"{other.id} has ended"):
        box.exec(["cat"], stdin=other.files.stream("f"))
    assert box.processes()[0].status == "cancelled"


def test_an_upload_that_is_refused_stops_at_once(box):
    box.files.write("file", "")
    pieces = (bytes(1 << 20) for _ in range(1000))
    with pytest.raises(NotADirectoryError):
        box.files.write("file/below", pieces)
    assert len(list(pieces)) > 900
    assert box.exec(["true"]).ok


@pytest.mark.parametrize("heartbeat", ["0.1s", "1h"])
def test_a_silent_command_outlasts_every_other_timeout(own, heartbeat):
    own.configure(f'[server]\nidle_exit = "1s"\nheartbeat = "{heartbeat}"\n')
    box = own.client.create()
    server = own.server()
    with relay_to(own.home / "server.sock") as relay, Client(relay.url, timeout=0.4) as impatient:
        assert impatient.connect(box.id).exec("sleep 5; echo done").stdout == "done\n"
    assert own.server() == server


def test_output_that_a_caller_has_seen_is_kept_even_if_the_first_copy_failed(own):
    with own.client.create() as box:
        process = box.process(box.exec("sleep 0.2; echo seen").id)
        own.kill_server()  # or its follower might still remember that the copy was made
        with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db, db:
            assert db.execute("DELETE FROM output").rowcount == 1  # as after a connection that broke in that instant
        assert [process.wait().stdout for _ in range(2)] == ["seen\n"] * 2
    assert (process.wait().stdout, process.latest.truncated) == ("seen\n", False)


@pytest.mark.parametrize(("script", "status"), [("sleep 0.2; echo seen", "exited"), ("echo seen; sleep 60", "lost")])
def test_output_that_a_caller_has_seen_outlives_a_sandbox_that_dies_in_that_instant(own, script, status):
    backend = own.faulty("dying")
    own.configure(backend.table)
    backend.next("connect", "dying")
    box = own.client.create()

    def outcome(call, *arguments):
        try:
            return call(*arguments)
        except SandyardError as error:
            return error.result

    first = outcome(box.exec, script)
    eventually(lambda: box.info().state == "failed")
    again = outcome(box.process(first.id).wait)
    assert (first.stdout, again.stdout, again.status) == ("seen\n", "seen\n", status)


def test_output_that_the_store_refused_at_first_is_stored_after_the_result(own):
    refuse = """CREATE TRIGGER refuse BEFORE INSERT ON output
        WHEN (SELECT status FROM processes WHERE id = NEW.process_id) = 'running'
        BEGIN SELECT abs(-9223372036854775807 - 1); END"""  # an overflow is an error of a full disk's class
    with own.client.create() as box:
        with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db:
            db.execute(refuse)
        first = box.exec("sleep 0.2; echo seen")
    assert (first.stdout, box.process(first.id).wait().stdout) == ("seen\n", "seen\n")


def test_late_readers_do_not_store_again_what_is_stored(own):
    with own.client.create() as box:
        process = box.process(box.exec("seq 20000").id)
        with ThreadPoolExecutor(4) as pool:
            [whole] = set(pool.map(lambda _: process.wait().stdout, range(8)))
    with closing(sqlite3.connect(own.home / "store/sandyard.db")) as db:
        assert db.execute('SELECT sum("end" - start) FROM output').fetchone() == (len(whole),)
