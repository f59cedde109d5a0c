"""A stage or a check fails when any part of a pipeline does, a closed pipe aside."""

import json
import shutil
import subprocess
import sys

import pytest

from sandyard.tasks import Watcher, commands, pipelines, resume_task, run_task
from support.tasks import saved, statuses, task

SHELLS = {"bash": ["bash"], "dash": ["dash"], "busybox": ["busybox", "sh"]}
ENDLESS = f"{sys.executable} -Sc 'while True: print(1)'"


@pytest.fixture(params=SHELLS)
def shell(request):
    if not shutil.which(SHELLS[request.param][0]):
        pytest.skip(f"{request.param} is not installed")
    return SHELLS[request.param]


def outcome(shell, script, folder):
    done = subprocess.run([*shell, "-c", script], cwd=folder, capture_output=True, text=True, timeout=60, input="in\n")
    return done.returncode, done.stdout, done.stderr


VERDICTS = [
    ("sh -c 'echo 5 failed; exit 3' | tail -3", 3, "5 failed\n"),
    ("true | (exit 4) | cat", 4, ""),
    ("(exit 4) | (exit 5)", 5, ""),
    ("true | (exit 141)", 141, ""),
    ("false | cat\necho later", 1, ""),
    ("false | cat; echo later", 1, ""),
    ("false |\n  cat # why\necho later", 1, ""),
    ("false | cat && echo later", 1, ""),
    ("false | cat || echo handled", 0, "handled\n"),
    ("{ false; echo later; } | cat", 1, ""),
    ("exec false | cat", 1, ""),
    ("{ trap : EXIT; exit 6; } | cat", 6, ""),
    ("sh -c 'kill -9 $$' | cat", 137, ""),
    ("f() { false | cat; }\nf\necho later", 1, ""),
    ("for n in 1 2; do echo $n; false | cat; done | cat", 1, "1\n"),
    ("case a in b|a) false | cat;; esac", 1, ""),
    ('x="$(false | cat)"', 1, ""),
    ("x=`false | cat`", 1, ""),
    ("sh <<END | cat\nexit 7\nEND", 7, ""),
    ("if false | cat; then echo yes; else echo no; fi", 0, "no\n"),
    ("! { echo FAILED; false; } | grep FAILED", 1, "FAILED\n"),
    ("yes | head -1", 0, "y\n"),
    ("set -e\nyes | cat | head -1\necho later", 0, "y\nlater\n"),
    ("while :; do echo y; done | head -1", 0, "y\n"),
    ("(exit 3) | yes | head -1", 3, "y\n"),
    (f"{ENDLESS} | head -1; echo later", 0, "1\nlater\n"),
    (f"{ENDLESS} | cat | grep -q 1", 0, ""),
    ("trap '' PIPE; env yes | head -1", 0, "y\n"),
    (f"{sys.executable} -Sc 'print(1); 1/0' | head -1", 1, "1\n"),
    ("{ echo Broken pipe >&2; false; } | tail -1", 1, ""),
]


def test_the_verdict_is_the_same_in_every_shell(shell, tmp_path):
    found = [(each, *outcome(shell, pipelines.stopping_at_failures(each), tmp_path)[:2]) for each, *_ in VERDICTS]
    assert found == VERDICTS


HARMLESS = [
    "cat | tr a-z A-Z",
    "echo 'a|b' \"c|d\" e\\|f $((1|2)) ${x:-g|h} \"${x:-'|'}\" $$x | cut -c1-14 # i | j'",
    'cat <<-\'END\' | sort\n\tb | )\'\n\ta\n\tEND\necho "$(echo ")" | cat)"',
    'false || echo "code $?" | cat',
    "exec 9>nine 8>eight; echo a | cat >&9; echo b >&8 | cat; cat nine eight",
    "echo a >| file; cat < file 2>&1 | { read -r x; echo $x; } > other; cat other",
    'set -u -- a b; IFS=:; for x do echo "$x$#" | cat; done',
    "case x in\n (a|b) echo 1 | cat ;;\n *) echo 2 | cat\nesac | cat",
    "if true; then echo done fi; fi | while read -r a b; do echo $b; done",
    "{ printf 'one\\n a\\\\n%%s' >&2; echo out; } | head -1",
    "mkfifo p; { (read -r x < p; :) >/dev/null 2>&1 & } | cat; echo > p; rm p",
    "echo a | cat & wait $!",
]
BASH_ONLY = [
    "[[ a =~ ^(a|b)$ && 1 < 2 ]] | cat; ((1|2)); x=(a 'b|c'); echo ${x[1]} $'\\'|' |& cat",
    "cat <(echo a | cat) <<< 'b|c' | cat; for ((n = 0; n < 2; n++)); do echo $n; done | cat",
    "function f { echo a | cat; }; export -f f; bash -c f",
    "false | true\necho ${PIPESTATUS[@]}",
    "set -o pipefail; shopt -s lastpipe; echo a | read x; echo $x",
]


def test_a_script_in_which_nothing_fails_does_what_it_did(shell, tmp_path):
    for script in HARMLESS + BASH_ONLY * (shell == ["bash"]):
        rewritten = pipelines.stopping_at_failures(script)
        assert "-e -o pipefail" not in rewritten or "lastpipe" in script
        assert outcome(shell, rewritten, tmp_path) == (0, *outcome(shell, script, tmp_path)[1:]), script


@pytest.mark.parametrize("script", ["false | cat; echo '", "false | cat )", "$(" * 5000 + "|", "false | | cat"])
def test_a_script_that_cannot_be_read_never_succeeds(shell, script, tmp_path):
    assert outcome(shell, pipelines.stopping_at_failures(script), tmp_path)[0] != 0


def test_a_stage_and_a_check_fail_with_their_pipelines(shared, scratch):
    stages = "yes | head -3 > out", {"run": "sh -c 'exit 5' | tail -3", "optional": True}
    artifacts = [{"path": "out", "check": "grep n out | cat"}]
    report = run_task(task(*stages, artifacts=artifacts), scratch / "out", client=shared.client)
    assert (report.outcome, statuses(report), report.checks[0].status) == ("failed", ["succeeded", "failed"], "failed")
    assert [(step.command, step.exit_code) for step in report.stages if step.optional] == [(stages[1]["run"], 5)]


def test_a_stage_that_an_earlier_release_began_is_attached_to_and_not_run_again(shared, scratch, monkeypatch):
    class Interrupter(Watcher):
        def printed(self, step, data):
            raise KeyboardInterrupt

    class Releaser(Watcher):
        def printed(self, step, data):
            shared.client.connect(step.sandbox_id).files.write("go", "")

    file = saved(scratch, task("echo once | tee -a out\nuntil [ -e go ]; do sleep 0.02; done", "false | cat"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commands, "stopping_at_failures", lambda script, **_: f"set -e; {script}")
        run_task(file, out := scratch / "out", client=shared.client, watcher=Interrupter())
    manifest = json.loads((out / "manifest.json").read_text())
    for step in manifest["stages"]:
        del step["checks_pipelines"]
    (out / "manifest.json").write_text(json.dumps(manifest))
    report = resume_task(out, client=shared.client, watcher=Releaser())
    assert (statuses(report), (out / "artifacts/out").read_text()) == (["succeeded", "failed"], "once\n")
    assert any("only the last part" in limit for limit in report.limits)
