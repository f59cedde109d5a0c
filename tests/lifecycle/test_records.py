"""Lists, deletes by filter, history and reports."""

import getpass
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import SandyardError
from sandyard.testing.target import eventually
from support.harness import SANDYARD


def ids(items):
    return [item.id if hasattr(item, "id") else item["sandbox_id"] for item in items]


def test_list_and_delete_take_the_same_filters(own):
    requests = [("a", "x"), ("a", "y"), ("b", "x"), ("a", "x")]
    boxes = [own.client.create(task_id=task, labels={"team": team}) for task, team in requests]
    boxes[3].stop()
    for flags, numbers in [
        (["--task", "a"], [3, 1, 0]),
        (["--task", "a", "--label", "team=x"], [3, 0]),
        (["--state", "stopped", "--owner", getpass.getuser()], [3]),
        (["--owner", "nobody"], []),
    ]:
        assert ids(own.json("list", *flags)[1]["data"]["items"]) == [boxes[number].id for number in numbers]
    first = own.json("list", "--limit", 3)[1]["data"]
    second = own.json("list", "--limit", 3, "--page", first["next_page"])[1]["data"]
    assert (ids(first["items"] + second["items"]), second["next_page"]) == (ids(boxes[::-1]), None)

    command = "delete", "--task", "a", "--label", "team=x", "--request-id", "sweep"
    code, envelope = own.json(*command)
    assert (code, "2 sandboxes" in envelope["error"]["message"], len(own.client.list())) == (10, True, 4)
    deleted = own.json(*command, "--yes")[1]["data"]["items"]
    assert [(item["sandbox_id"], item["cleanup"]) for item in deleted] == [(boxes[n].id, "confirmed") for n in (3, 0)]
    later = own.client.create(task_id="a", labels={"team": "x"})
    assert (
        ids(own.json(*command, "--yes")[1]["data"]["items"]) == own.client.receipt("sweep").sandbox_ids == ids(deleted)
    )
    assert later.info().usable
    with pytest.raises(SandyardError, match="give a filter"):
        own.client.delete_all(labels={})
    assert own.json("delete", "--task", "", "--yes")[1]["data"]["items"] == []
    assert (len(own.client.delete_all(everything=True)), own.client.list()) == (3, [])


def test_history_has_a_tasks_events_and_commands_in_order(shared, box):
    with shared.client.create(task_id=box.id) as first:
        first.exec(["sh", "-c", "exit 3"])
        box.exec("true")
        first.spawn("sleep 600")
        first.pause()
    events = list(shared.client.history(task_id=box.id))
    assert [(event.type, event.state) for event in events[3:]] == [
        ("command_started", "running"),
        ("command_ended", "running"),
        ("command_started", "running"),
        ("pending", "ready"),
        ("state", "paused"),
        ("command_ended", "running"),
        ("state", "deleted"),
        ("cleanup", "deleted"),
    ]
    assert (events[4].message, events[4].process.exit_code) == ("exited 3: sh -c 'exit 3'", 3)
    assert {(event.owner, event.task_id) for event in events} == {(getpass.getuser(), box.id)}
    assert (events[0].policy_decision, len(shared.client.events(task_id=box.id))) == ("allowed", len(events) - 4)


def test_following_misses_nothing_across_a_restart_and_ends_with_the_sandbox(own):
    box = own.client.create(name="watched")
    command = [*SANDYARD, "history", "watched", "--follow"]
    with (
        ThreadPoolExecutor(1) as pool,
        subprocess.Popen(command, env=own.env, stdout=subprocess.PIPE, text=True) as cli,
    ):
        followed = pool.submit(list, box.history(follow=True))
        box.exec("echo \x1b[2J")
        assert "exited 0: echo \\x1b[2J" in next(line for line in cli.stdout if "command_ended" in line)
        own.kill_server()
        box.stop()
        box.delete()
        assert "nothing is left" in cli.stdout.read()
    assert (cli.returncode, [event.event_id for event in followed.result()]) == (0, [e.event_id for e in box.history()])


def test_a_report_says_what_holds_and_what_does_not(shared, box):
    report = shared.json("describe", box.id, "--report")[1]["data"]
    assert [(check["name"], check["ok"]) for check in report["canaries"]] == [
        ("file canary", True),
        ("command canary", True),
    ]
    assert (report["handle"]["folder"], box.files.list()) == (str(shared.folder_of(box)), [])
    shown = shared.cli("describe", box.id, "--report").stdout
    for words in ("seccomp", "L0", "only its own loopback", "even with no server", "kernel", "not enforced", "disk"):
        assert words in shown
    box.stop()
    assert "not run, since it is stopped" in shared.cli("describe", box.id, "--report").stdout


def test_a_report_shows_a_canary_that_fails(box):
    box.files.write("/usr/local/sbin/echo", "#!/bin/sh\nexit 1", mode=0o755)
    assert [check.ok for check in box.report().canaries] == [True, False]


def test_the_command_line_goes_through_the_whole_lifecycle(shared):
    def state(*arguments):
        code, envelope = shared.json(*arguments)
        return envelope["data"]["state"] if code == 0 else code

    assert state("create", "--name", "whole", "--no-wait", "--on-expiry", "stop", "--retain", "1h") in (
        "provisioning",
        "ready",
    )
    assert state("describe", "whole", "--wait") == "ready"
    assert [state(verb, "whole") for verb in ("pause", "resume", "stop", "cancel")] == [
        "paused",
        "ready",
        "stopped",
        10,
    ]
    assert "must be resumed first (try: sandyard resume" in shared.cli("files", "read", "whole", "f").stderr
    assert [state("resume", "whole", "--ttl", "1h"), state("cancel", "whole", "--yes")] == ["ready", "cancelled"]


@pytest.mark.heavy
def test_a_sandboxs_kept_output_is_capped_and_the_oldest_gives_way(box):
    results = [box.exec("head -c 1048576 /dev/zero") for _ in range(85)]
    box.delete()
    first, last = (box.process(result.id).wait() for result in (results[0], results[-1]))
    assert (first.ok, first.stdout_kept, first.exit_code) == (False, b"", 0)
    assert (last.truncated, len(last.stdout_bytes)) == (False, 1 << 20)


@pytest.mark.parametrize("how", ["delete", "delete_all", "stop"])
def test_what_ended_with_no_server_keeps_its_result_when_the_next_one_ends_the_sandbox(own, how):
    box = own.client.create()
    processes = [box.spawn("sleep 2; seq 100000; exit 3") for _ in range(8)]
    launcher = own.launcher_of(box)
    own.kill_server()
    eventually(lambda: len(launcher.children(recursive=True)) == 1)
    own.client.delete_all(everything=True) if how == "delete_all" else getattr(box, how)()
    assert {(result.exit_code, result.truncated) for result in (process.wait() for process in processes)} == {
        (3, False)
    }
