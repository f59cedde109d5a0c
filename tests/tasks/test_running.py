import json
import os

import pytest
from markdown_it import MarkdownIt

from sandyard import SandyardError
from sandyard.tasks import Watcher, check_task, resume_task, run_task
from sandyard.testing.target import eventually
from support.folders import contents
from support.harness import REPO
from support.tasks import assert_honest, saved, statuses, task


@pytest.fixture
def out(scratch):
    return scratch / "out"


@pytest.fixture
def run(shared, scratch, out):
    def run(*stages, watcher=None, **keys):
        report = run_task(saved(scratch, task(*stages, **keys)), out, client=shared.client, watcher=watcher)
        assert_honest(report, out)
        assert report.cleanup == shared.client.connect(report.sandbox_id).latest.cleanup
        return report

    return run


@pytest.mark.parametrize(
    ("example", "code", "outcome", "path"),
    [
        ("sales/task.yaml", 0, "succeeded", "summary.json"),
        ("build/task.toml", 0, "succeeded", "dist/wordcount.pyz"),
        ("primes/task.yaml", 3, "partial", "counts/05.json"),
    ],
)
def test_the_examples_from_another_folder(shared, scratch, out, example, code, outcome, path):
    exit_code, answer = shared.json("task", "run", REPO / "examples" / example, "--out", "out", cwd=scratch)
    data = answer["data"]
    assert (exit_code, data["outcome"], data["cleanup"]) == (code, outcome, "confirmed"), data["summary"]
    artifact = next(each for each in data["artifacts"] if each["path"] == path)
    assert (artifact["verified"], artifact["checks"][0]["exit_code"]) == (True, 0)
    text = (out / "report.md").read_text()
    assert artifact["sha256"] in text and "\n- Cleanup: confirmed\n" in text
    assert shared.cli("task", "report", out).stdout == text
    assert data["usage_seconds"] == shared.client.connect(data["sandbox_id"]).latest.usage_seconds


@pytest.mark.parametrize(
    ("keys", "code"),
    [
        ({"inputs": ["nowhere"]}, "INVALID_ARGUMENT"),
        ({"sandbox": {"isolation": "vm"}}, "UNSUPPORTED"),
        ({"stages": [{"name": "a", "run": "true", "allow": ["no-such-group"]}]}, "INVALID_ARGUMENT"),
    ],
)
def test_a_task_that_fails_its_check_allocates_nothing(shared, scratch, out, keys, code):
    file = saved(scratch, task("true", name=scratch.name, **keys))
    for call in (check_task, lambda file: run_task(file, out)):
        with pytest.raises(SandyardError) as caught:
            call(file)
        assert caught.value.code == code
    assert (out.exists(), shared.client.list(task_id=scratch.name, include_ended=True)) == (False, [])


@pytest.mark.parametrize(
    ("asked", "line"),
    [
        ("template: nowhere", 5),
        ("snapshot: nowhere", 5),
        ("backend: nowhere", 5),
        ("environment_class: nowhere", 5),
        ("fallback_class: nowhere", 5),
        ("isolation: vm", 5),
        ("gpus: 7", 5),
        ("region: nowhere\n  memory: 64M", 5),
        ("isolation: vm\n  template: nowhere", 6),
        ("isolation: vm\n  region: nowhere", 3),
    ],
)
def test_the_servers_refusal_gets_the_line_of_the_key_that_causes_it(shared, scratch, asked, line):
    rest = "stages: [{name: a, run: b}]\nartifacts: [{path: c, check: d}]"
    (scratch / "t.yaml").write_text(f"name: t\ndeliverable: d\nsandbox:\n  task_id: e\n  {asked}\n{rest}")
    with pytest.raises(SandyardError) as caught:
        check_task(scratch / "t.yaml", client=shared.client)
    assert caught.value.details["line"] == line


def test_exit_0_with_no_artifact_is_failed(shared, scratch, out):
    code, answer = shared.json("task", "run", saved(scratch, task("true")), "--out", out)
    assert (code, answer["ok"], answer["data"]["outcome"]) == (1, False, "failed")
    assert [(each["path"], each["sha256"], each["verified"]) for each in answer["data"]["artifacts"]] == [
        ("out", None, False)
    ]


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"check": "exit 7"}, "did not pass: it exited with code 7"),
        ({"check": "true", "format": "csv"}, "not valid CSV"),
        ({"schema": {"type": "object"}}, "does not match its schema"),
        ({"check": "echo 1 > out"}, "changed in the sandbox"),
        ({"check": "rm out"}, "changed in the sandbox"),
    ],
)
def test_what_fails_acceptance_is_kept_apart(run, out, keys, problem):
    report = run(r"printf '[1,\n2]' > out", artifacts=[{"path": "out", **keys}])
    assert (report.outcome, problem in report.artifacts[0].problems[0]) == ("failed", True)
    assert (out / "unverified/out").read_text() == "[1,\n2]"
    assert (out / "unverified/UNVERIFIED.txt").exists()


def test_globs_and_folders_are_judged_file_by_file(run, out):
    script = """
        mkdir -p a/b/c d/empty; cd a; echo 1 | tee 1.json b/c/2.json .hidden.json; echo { > b/3.json; cd ..
        echo x | tee d/f d/bad 'p[1]' /tmp/far; ln -s f d/near; ln -s /etc/passwd d/away; chmod 0 d/f; chmod 500 d
    """
    artifacts = [
        {"path": "a/**/*.json", "format": "json", "optional": True},
        {"path": "/workspace/d/", "check": "true"},
        {"path": "d/bad", "check": "false", "optional": True},
        "p[1]",
        "/tmp/far",
    ]
    report = run(script, artifacts=artifacts)
    assert set(contents(out / "artifacts")) == {"a/1.json", "a/b/c/2.json", "d/f", "p[1]", "tmp/far"}
    assert {each.path for each in report.artifacts if not each.verified} == {"a/b/3.json", "d/bad"}
    assert (report.outcome, [*out.rglob("away")]) == ("failed", [])


def test_a_folder_keeps_its_empty_folders_and_inward_links(run, out):
    report = run(
        "mkdir -p d/e; echo x > d/f; chmod +x d/f; ln -s f d/l; ln -s ../.. d/up",
        artifacts=[{"path": "d", "check": "true"}],
    )
    assert sorted(os.listdir(out / "artifacts/d")) == ["e", "f", "l"]
    assert any(remark.endswith("left out of the artifacts: d/up") for remark in report.limits)
    assert (os.readlink(out / "artifacts/d/l"), os.access(out / "artifacts/d/f", os.X_OK)) == ("f", True)


def test_inputs_keep_their_paths_and_leave_the_runs_own_folder_out(run, scratch, out):
    (scratch / "my data").mkdir()
    for name in ("my data/é.csv", "my data/skip.tmp", "a.py"):
        (scratch / name).write_text(name)
    inputs = ["my data/é.csv", "*.py", {"from": ".", "to": "all", "exclude": "*.tmp"}, {"from": "a.py", "to": "/opt/"}]
    run("find . /opt/a.py -type f ! -name out | LC_ALL=C sort > out", inputs=inputs)
    names = ["./a.py", "./all/a.py", "./all/my data/é.csv", "./all/task.json", "./my data/é.csv", "/opt/a.py"]
    assert (out / "artifacts/out").read_text().splitlines() == names


def test_a_failed_stage_ends_the_task_unless_it_is_optional(run):
    report = run("echo > out", {"run": "exit 2", "optional": True}, {"run": "true", "cwd": "nowhere"}, "true")
    assert (report.outcome, statuses(report)) == ("failed", ["succeeded", "failed", "failed", "skipped"])
    assert report.artifacts[0].verified


@pytest.mark.parametrize("keys", [{"stages": [{"name": "a", "run": "echo > out; false", "optional": True}]}, {}])
def test_a_task_without_its_optional_parts_is_partial(run, keys):
    extra = [] if keys else [{"path": "more", "optional": True}]
    assert run("echo > out", artifacts=[{"path": "out", "check": "true"}, *extra], **keys).outcome == "partial"


@pytest.mark.parametrize(
    ("trap", "kept"), [("trap 'echo saved >> out; exit 0' TERM", "a\nsaved\n"), ("trap '' TERM", "a\n")]
)
def test_when_time_runs_short_the_stage_is_ended_and_what_exists_is_delivered(shared, run, out, trap, kept):
    report = run(f"{trap}; echo a > out; sleep 600 & wait", "echo b >> out", budget=7, reserve=4)
    assert (report.outcome, statuses(report)) == ("partial", ["timed_out", "skipped"])
    assert (out / "artifacts/out").read_text() == kept
    info = shared.client.connect(report.sandbox_id).latest
    assert ((info.expires_at - info.ready_at).total_seconds(), info.state) == (pytest.approx(7), "failed")
    assert report.stages[3].kill_after <= 3


def test_a_stage_past_its_own_timeout_fails_the_task(run):
    report = run({"run": "echo a > out; sleep 600", "timeout": 0.3})
    assert (report.outcome, report.stages[3].message) == ("failed", "it was ended at its timeout of 0.3s")


def test_a_check_that_hangs_leaves_time_for_the_others(run):
    artifacts = [{"path": "a", "check": "sleep 600"}, {"path": "b", "check": "true"}]
    report = run("touch a b", artifacts=artifacts, budget=6)
    assert (report.outcome, [each.verified for each in report.artifacts]) == ("partial", [False, True])


@pytest.mark.parametrize("on_expiry", ["delete", "stop"])
def test_expiry_is_never_success(shared, run, on_expiry):
    class Dawdler(Watcher):
        def began(self, step):
            if step.name == "export":
                box = shared.client.connect(shared.client.list(task_id="dawdle")[0].id)
                eventually(lambda: box.info().state in ("stopped", "expired"))

    report = run("echo > out", name="dawdle", budget=3, sandbox={"on_expiry": on_expiry}, watcher=Dawdler())
    assert (report.outcome, "expired" in report.summary, report.cleanup) == ("partial", True, "confirmed")


@pytest.mark.parametrize("sent", ["t/check.sh", "t", "."])
def test_a_rewritten_check_is_named(run, scratch, sent):
    (scratch / "t").mkdir()
    (scratch / "t/check.sh").write_text("exit 1")
    report = run("echo true | tee t/check.sh out", inputs=[sent], artifacts=[{"path": "out", "check": "sh t/check.sh"}])
    assert "the input t/check.sh, which a check uses, was changed by a stage" in report.limits


def test_an_input_that_passes_for_the_deliverable_is_named(run, scratch):
    (scratch / "in").write_text("x")
    report = run("true", inputs=["in"], artifacts=[{"path": "in", "check": "true"}])
    assert "in is an input, and no stage changed it" in report.limits


def test_each_line_of_a_check_counts(run):
    assert run("echo > out", artifacts=[{"path": "out", "check": "test -s other\ntest -s out"}]).outcome == "failed"


def test_a_dangling_link_costs_a_glob_only_itself(run):
    report = run("ln -s gone a.txt; echo > b.txt", artifacts=[{"path": "*.txt", "check": "true"}])
    assert [(each.path, each.verified) for each in report.artifacts] == [("a.txt", False), ("b.txt", True)]


@pytest.mark.parametrize("timeout", [None, 3])
def test_an_optional_stage_leaves_time_for_a_required_one(run, timeout):
    report = run({"run": "sleep 600", "optional": True}, {"run": "echo > out", "timeout": timeout}, budget=7, reserve=2)
    assert (report.outcome, statuses(report)) == ("partial", ["timed_out", "succeeded"])


def test_a_refused_request_names_its_line(shared, scratch):
    (scratch / "t.json").write_text(json.dumps(task("true", sandbox={"cpus": 1, "template": "nope"}), indent=1))
    line = 1 + next(n for n, text in enumerate((scratch / "t.json").read_text().split("\n")) if "nope" in text)
    with pytest.raises(SandyardError, match=f"t.json, line {line}: "):
        check_task(scratch / "t.json", client=shared.client)


def test_a_secret_is_hidden_in_names_and_in_a_schemas_words(shared, out):
    env = {"TOKEN": "s3cr\\et'x", "KEY": "hunter22", "OUT": "result.json"}
    script = """python3 -c 'import json, os; print(json.dumps(os.environ["TOKEN"]))' > $OUT; echo > "$KEY.txt" """
    artifacts = [{"path": "result.json", "schema": {"type": "object"}}, {"path": "*.txt", "check": "ls result.json"}]
    report = run_task(task(script, sandbox={"env": env}, artifacts=artifacts), out, client=shared.client)
    assert ([each.path for each in report.artifacts], report.checks[0].command) == (
        ["result.json", "[hidden].txt"],
        "ls result.json",
    )
    texts = "".join((out / name).read_text() for name in ("report.md", "report.json", "manifest.json"))
    assert ("s3cr" in texts, "hunter22" in texts) == (False, False)


def test_cleanup_stop_keeps_the_files_and_says_so(shared, run, out):
    report = run("echo kept > out", cleanup="stop")
    box = shared.client.connect(report.sandbox_id)
    assert (report.outcome, box.latest.state) == ("succeeded", "stopped")
    assert f"- Cleanup: {box.id} is stopped" in (out / "report.md").read_text()
    assert box.delete().cleanup == resume_task(out).cleanup == "confirmed"


def test_the_report_holds_no_secret_and_no_markup(run, out):
    markup = "``` <script>x</script> [a](b) ![i](j) | \x1b[2J **b**"
    script = """
        echo "$API_TOKEN http://me:hunter2@h/p?token=abc123"; cat name; echo; echo '```'; echo '# h'
        echo { > "$(tr -d / < name)"
    """
    stages = [
        {"name": "<b>|x", "run": ["printf", "%s"]},
        {"run": ["sh", "-c", 'printf %s "$0" > name', markup]},
        script,
    ]
    artifacts = [{"path": "*script*", "format": "json", "check": "echo s3cr3t-value"}]
    run(*stages, deliverable=markup, sandbox={"env": {"API_TOKEN": "s3cr3t-value"}}, artifacts=artifacts)
    for name in ("report.md", "report.json", "manifest.json"):
        text = (out / name).read_text()
        assert [word for word in ("s3cr3t", "hunter2", "abc123", "\x1b") if word in text] == []
    html = MarkdownIt("commonmark").enable("table").render((out / "report.md").read_text())
    assert [tag for tag in ("<script", "<a ", "<img", "<b>", "<strong>b") if tag in html] == []
    assert (html.count("<h1>"), html.count("<table>"), "&lt;script&gt;" in html) == (1, 2, True)


def test_a_folder_is_never_overwritten_and_a_request_id_never_runs_twice(shared, scratch, out):
    file, again = saved(scratch, task("echo > out")), ("--request-id", scratch.name)
    first = shared.json("task", "run", file, "--out", out, *again)[1]["data"]
    assert shared.json("task", "run", file, "--out", out, *again)[1]["data"] == first
    assert shared.json("task", "run", file, "--out", out)[1]["error"]["subtype"] == "run_exists"
    assert (
        shared.json("task", "run", file, "--out", scratch / "b", *again)[1]["error"]["subtype"] == "request_id_reused"
    )
    assert json.loads((out / "report.json").read_text()) == first
    assert shared.client.receipt(scratch.name).sandbox_id == first["sandbox_id"]
