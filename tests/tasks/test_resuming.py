import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from sandyard import Client, SandyardError
from sandyard.client._sync import runtime
from sandyard.tasks import Watcher, read_report, resume_task, run_task
from sandyard.testing.target import eventually
from support.folders import contents
from support.harness import SANDYARD
from support.tasks import assert_honest, saved, statuses, task


def appending(scratch, name):
    (scratch / "in").write_text("input")
    return saved(scratch, task("echo line >> out", name=name, inputs=["in"], artifacts=[{"path": ".", "check": "ls"}]))


def assert_ran_once(client, report, out):
    assert (report.outcome, report.cleanup) == ("succeeded", "confirmed"), report.summary
    assert contents(out / "artifacts") == {"in": b"input", "out": b"line\n"}
    assert_honest(report, out)
    mark = {"sandyard.task": json.loads((out / "manifest.json").read_text())["mark"]}
    [info] = client.list(labels=mark, include_ended=True)
    assert (info.state, info.cleanup) == ("succeeded", "confirmed")
    commands = [process.command for process in client.connect(info.id).processes()]
    assert [command for command in commands if isinstance(command, str)] == ["echo line >> out", "ls"]


@pytest.mark.heavy
@pytest.mark.matrix
def test_the_runner_killed_at_every_point(shared, scratch):
    command = [sys.executable, Path(__file__).with_name("dying_runner.py"), appending(scratch, scratch.name), scratch]
    resumed = 0
    with subprocess.Popen(command, env=shared.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as runner:
        for line in runner.stdout:
            if (out := Path(line.strip())).exists():
                assert_ran_once(shared.client, resume_task(out), out)
                resumed += 1
            print(file=runner.stdin, flush=True)
    assert resumed > 35
    assert len(shared.client.list(task_id=scratch.name, include_ended=True)) == resumed + 1


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.matrix
@pytest.mark.parametrize("side", ["before", "after"])
def test_the_server_killed_at_every_point(own, scratch, monkeypatch, side):
    monkeypatch.setattr(runtime, "sleep", lambda _: None)
    [backend] = own.fleet(own.faulty("only"))
    (points := backend.folder / "failpoints").mkdir()

    def announce(*step):
        (points / "next").write_text(json.dumps(step))
        (points / "next").replace(points / "step")

    class Announcer(Watcher):
        def began(self, step):
            announce(step.kind + step.name, side)

    announce("check", "never")
    (file := appending(scratch, "t")).write_text(file.read_text().replace("1m", "10m"))
    options = {"client": own.client, "watcher": Announcer()}
    report = run_task(file, out := scratch / "out", **options)
    for _ in range(10):
        if report.resumable or report.cleanup != "confirmed":
            report = resume_task(out, **options)
    announce("look", "never")
    assert_ran_once(own.client, report, out)
    deaths = {path.name for path in points.iterdir()}
    assert deaths >= {"runnerstart create", "runnerupload put", "stages0 start", "check. start", "runnercleanup delete"}
    assert backend.sandboxes() == []


WAIT = "echo waiting; until [ -e go ]; do sleep 0.05; done"


@pytest.fixture
def out(scratch):
    return scratch / "out"


@pytest.fixture
def cut_off(shared, scratch, out):
    """Ends the runner once a stage says that it is waiting, and gives its sandbox."""

    @contextmanager
    def running(*stages, **keys):
        command = [*SANDYARD, "task", "run", saved(scratch, task(*stages, **keys)), "--out", out]
        hearing = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
        with subprocess.Popen(command, env=shared.env, stderr=subprocess.PIPE, text=True, preexec_fn=hearing) as runner:
            next(line for line in runner.stderr if "| waiting" in line)
            yield runner

    def cut_off(*stages, how=signal.SIGKILL, meanwhile=lambda: None, **keys):
        with running(*stages, **keys) as runner:
            meanwhile()
            runner.send_signal(how)
            runner.stderr.read()
        return shared.client.connect(read_report(out).sandboxes[0].sandbox_id)

    return cut_off


class Releaser(Watcher):
    def __init__(self, client):
        self.client = client

    def printed(self, step, data):
        if (box := self.client.connect(step.sandbox_id)).latest.usable:
            box.files.write("go", "")


@pytest.fixture
def resume(shared, out):
    def resume(**options):
        report = resume_task(out, watcher=Releaser(shared.client), **options)
        assert_honest(report, out)
        assert report.cleanup == "confirmed"
        return report

    return resume


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_resume_attaches_to_the_running_stage_and_only_one_runner_can(cut_off, resume, out, how):
    def meanwhile():
        with pytest.raises(SandyardError, match="another runner"):
            resume_task(out)

    box = cut_off(f"echo line >> out; {WAIT}", how=how, meanwhile=meanwhile)
    assert (read_report(out).outcome, box.latest.state) == ("unknown", "running")
    report = resume()
    assert (report.outcome, report.sandbox_id, report.stages[3].output) == ("succeeded", box.id, "waiting\n")
    assert (out / "artifacts/out").read_text() == "line\n"


def ran(client, report, word):
    boxes = [client.connect(attempt.sandbox_id) for attempt in report.sandboxes]
    return sum(word in process.command_line for box in boxes for process in box.processes())


def test_a_new_sandbox_redoes_only_what_has_no_effects(shared, cut_off, resume):
    cut_off("echo pure > out", {"run": ": sent", "effects": "external"}, WAIT).delete()
    report = resume()
    assert (report.outcome, len(report.sandboxes)) == ("succeeded", 2)
    assert (ran(shared.client, report, "pure"), ran(shared.client, report, "sent")) == (2, 1)
    assert any("'s1' ran in an earlier sandbox" in limit for limit in report.limits)


@pytest.mark.parametrize(("verdict", "status", "times"), [("done", "settled", 1), ("redo", "succeeded", 2)])
def test_an_external_stage_with_an_unknown_outcome_waits_for_the_user(
    shared, cut_off, resume, out, verdict, status, times
):
    cut_off("echo > out", {"run": WAIT, "effects": "external"}, "true").delete()
    for _ in range(2):
        code, answer = shared.json("task", "resume", out)
        assert (code, answer["data"]["outcome"], len(answer["data"]["sandboxes"])) == (11, "unknown", 1)
        assert "--settle s1=done" in answer["error"]["message"]
    assert shared.cli("task", "resume", out, "--settle", "s0=done").returncode == 2
    report = resume(settle={"s1": verdict})
    assert (report.outcome, statuses(report)) == ("succeeded", ["succeeded", status, "succeeded"])
    assert ran(shared.client, report, "waiting") == times


def test_an_external_stage_that_ended_unseen_is_found_in_the_record(shared, cut_off, resume):
    box = cut_off("echo > out", {"run": WAIT, "effects": "external"})
    box.files.write("go", "")
    eventually(lambda: not box.processes(running=True))
    box.delete()
    report = resume()
    assert (report.outcome, ran(shared.client, report, "waiting")) == ("succeeded", 1)


def test_with_no_runner_a_stage_still_ends_in_time_and_its_effect_is_unknown(cut_off, resume):
    box = cut_off({"run": WAIT, "effects": "external"}, budget=3, reserve=1)
    [*box.history(follow=True)]
    assert (box.info().state, box.processes()[-1].status) == ("expired", "timed_out")
    assert resume().outcome == "unknown"


def test_changed_inputs_are_noticed(shared, cut_off, resume, scratch, out):
    (scratch / "in").write_text("old")
    box = cut_off(f"{WAIT}; cp in out", inputs=["in"])
    (scratch / "in").write_text("new")
    error = shared.json("task", "resume", out)[1]["error"]
    assert (error["subtype"], error["details"]["changed"], box.info().state) == ("inputs_changed", ["in"], "running")
    assert (resume(start_over=True).outcome, (out / "artifacts/out").read_text()) == ("succeeded", "new")
    (scratch / "in").write_text("newer")
    assert "changed" in shared.json("task", "resume", out)[1]["notice"]


def test_a_server_that_is_out_of_reach_makes_the_run_unknown_and_resumable(shared, relay, resume, out, monkeypatch):
    monkeypatch.setattr(runtime, "sleep", lambda _: None)

    class Cutter(Watcher):
        def printed(self, step, data):
            relay.refusing, relay.meddle = True, lambda piece: True
            shared.client.connect(step.sandbox_id).files.write("go", "")

    with Client(relay.url) as client:
        report = run_task(task(f"echo line >> out; {WAIT}"), out, client=client, watcher=Cutter())
    assert (report.outcome, report.cleanup, report.usage_seconds) == ("unknown", "unknown", None)
    assert (resume().outcome, (out / "artifacts/out").read_text()) == ("succeeded", "line\n")


def test_settling_never_cuts_off_another_external_stage(shared, cut_off, resume):
    failing = {"run": "false", "effects": "external", "optional": True}
    cut_off(failing, {"run": f"{WAIT}; echo > out", "effects": "external"})
    with pytest.raises(SandyardError, match="'s1' still runs"):
        resume(settle={"s0": "done"})
    assert ran(shared.client, resume(), "waiting") == 1


def test_a_stage_that_passed_its_timeout_with_no_runner_has_not_succeeded(cut_off, resume):
    box = cut_off({"run": "echo waiting | tee out; sleep 2.2", "timeout": 2})
    eventually(lambda: not box.processes(running=True))
    assert statuses(resume()) == ["timed_out"]


def test_starting_over_keeps_the_earlier_files_and_knows_an_external_stage_by_what_it_runs(
    shared, scratch, resume, out
):
    def write(name, command):
        return saved(scratch, task("echo > out", {"name": name, "run": command, "effects": "external"}))

    run_task(write("send", ": sent"), out)
    (out / "artifacts/notes").write_text("mine")
    write("renamed", ": sent")
    assert ran(shared.client, resume(start_over=True), "sent") == 1
    assert contents(out / "earlier/1/artifacts") == {"out": b"\n", "notes": b"mine"}
    write("renamed", ": sent again")
    with pytest.raises(SandyardError, match="--settle renamed=redo"):
        resume(start_over=True)
    report = resume(start_over=True, settle={"renamed": "redo"})
    assert (report.outcome, ran(shared.client, report, "sent")) == ("succeeded", 2)
