"""Run by ../test_frameworks.py."""

import subprocess
import sys

import anyio
import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandbox,
)
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from sandyard import SandyardError
from sandyard.integrations.inspect_ai import SandyardConfig, SandyardEnvironment
from support.frameworks import EXAMPLES, only_loopback  # noqa: F401

TestSelfCheck = type(
    "TestSelfCheck", (), {name: staticmethod(getattr(self_check, name)) for name in self_check.__all__}
)


@pytest.fixture
async def sandbox_env(shared):
    """Not as root, since three of Inspect's checks expect a file's mode to stop them."""
    config = SandyardConfig(user="user")
    environments = await SandyardEnvironment.sample_init("checks", config, {})
    yield environments["default"]
    await SandyardEnvironment.sample_cleanup("checks", config, environments, False)


@pytest.fixture
def evaluate(shared, tmp_path):
    def run(task, model="mockllm/model", **options):
        [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none", **options)
        return log

    yield run
    assert shared.client.list() == []


def calling(*calls):
    """Inspect's mock model. It makes these calls, and then answers with what the last one gave."""

    def reply(messages, *_):
        made = sum(message.role == "tool" for message in messages)
        if made < len(calls):
            output = ModelOutput.for_tool_call("mockllm", *calls[made])
        else:
            output = ModelOutput.from_content("mockllm", messages[-1].text)
        output.usage = ModelUsage()  # or else it fetches a tokenizer
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


def doing(action, config=None, samples=1):
    @solver
    def act():
        async def solve(state, _):
            await action(sandbox())
            return state

        return solve

    spec = SandboxEnvironmentSpec("sandyard", config)
    return Task([Sample("go") for _ in range(samples)], solver=act(), sandbox=spec, name="doing")


def test_the_example_scores_what_its_sandbox_computed(evaluate, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    log = evaluate("inspect_task.py", calling(("bash", {"command": "awk '{ n += $1 } END { print n }' n.txt"})))
    assert (log.status, log.results.scores[0].metrics["accuracy"].value) == ("success", 1)


@pytest.mark.long
def test_inspect_finds_it_by_its_entry_point_and_cleans_up_what_was_kept(evaluate, shared, capsys):
    with shared.client.create() as other:
        evaluate(doing(lambda env: env.exec(["true"]), samples=2), sandbox_cleanup=False)
        kept = [info.id for info in shared.client.list(labels={"inspect.task": "doing"})]
        printed = capsys.readouterr().out
        assert [each in printed for each in kept] == [True, True]
        evaluate(doing(lambda env: env.exec(["true"])))
        assert len(shared.client.list()) == 3
        command = [sys.executable, "-m", "inspect_ai._cli.main", "sandbox", "cleanup", "sandyard"]
        subprocess.run(command, env=shared.env, check=True)
        assert [info.id for info in shared.client.list()] == [other.id]


@pytest.mark.long
def test_inspects_own_tools_are_injected_and_work(evaluate):
    create = ("text_editor", {"command": "create", "path": "/workspace/a", "file_text": "edited"})
    task = Task([Sample("go")], solver=[use_tools(bash(), text_editor()), generate()], sandbox="sandyard")
    log = evaluate(task, calling(create, ("bash", {"command": "cat a"})))
    assert (log.status, log.samples[0].output.completion) == ("success", "edited")


@pytest.mark.parametrize("source", ["model", "file", "found"])
def test_a_config_reaches_each_samples_own_sandbox_and_survives_the_log(evaluate, tmp_path, monkeypatch, source):
    seen = {}

    async def look(env):
        box = env.as_type(SandyardEnvironment).box
        seen[box.id] = ((await env.exec(["sh", "-c", "echo $A $(whoami)"])).stdout, box.latest.labels["team"])

    monkeypatch.chdir(tmp_path)
    (tmp_path / "sandyard.yaml").write_text("env: {A: b}\nuser: user\nlabels: {team: x}\n")
    model = SandyardConfig(env={"A": "b"}, user="user", labels={"team": "x"})
    config = {"model": model, "file": str(tmp_path / "sandyard.yaml"), "found": None}[source]
    log = evaluate(doing(look, config, samples=3))
    assert list(seen.values()) == [("b user\n", "x")] * 3
    if source == "model":
        again = read_eval_log(log.location).eval.sandbox.config
        assert (again, again.model_fields_set) == (model, {"env", "user", "labels"})


async def test_a_bad_config_names_its_line(tmp_path):
    (tmp_path / "sandyard.yaml").write_text("ttl: 5m\nmemroy: 1G\n")
    with pytest.raises(SandyardError, match=r"line 2: .*did you mean 'memory'"):
        await SandyardEnvironment.task_init("t", str(tmp_path / "sandyard.yaml"))
    with pytest.raises(SandyardError, match="cannot be read"):
        await SandyardEnvironment.task_init("t", str(tmp_path / "none.yaml"))


def test_a_sandbox_that_expires_under_a_command_fails_the_sample(evaluate):
    spec = SandboxEnvironmentSpec("sandyard", SandyardConfig(ttl=2))
    task = Task([Sample("go")], solver=[use_tools(bash()), generate()], sandbox=spec)
    log = evaluate(task, calling(("bash", {"command": "sleep 60"})))
    assert log.status == "error"
    assert "end of its ttl" in log.error.message


async def test_a_cancelled_eval_leaves_nothing(shared, tmp_path):
    async def interrupt(env):
        with anyio.move_on_after(0.2):
            await env.exec(["sleep", "60"])
        assert await env.as_type(SandyardEnvironment).box.processes(running=True) == []
        reached.append(len(shared.client.list()))
        scope.cancel()
        await env.exec(["sleep", "60"])

    reached = []
    with anyio.CancelScope() as scope:
        await inspect_ai.eval_async(doing(interrupt), model="mockllm/model", log_dir=str(tmp_path))
    assert (reached, shared.client.list()) == ([1], [])


async def test_the_end_of_a_run_deletes_what_no_sample_did(shared):
    box = (await SandyardEnvironment.sample_init("t", None, {}))["default"].box
    await SandyardEnvironment.task_cleanup("shutdown", None, True)
    assert (await box.info()).cleanup == "confirmed"


async def test_endings_come_in_inspects_terms(sandbox_env):
    assert (await sandbox_env.exec(["sh", "-c", "exit 126"])).returncode == 126
    assert (await sandbox_env.exec(["no-such-program"])).returncode == 127
    for word, problem in (("\0", "NUL"), ("\ud83d", "Unicode"), ("a" * 200_000, "the limit is")):
        refused = await sandbox_env.exec(["echo", word])
        assert (refused.returncode, problem in refused.stderr) == (126, True)
    with override_max_exec_output_size(1000), pytest.raises(OutputLimitExceededError) as too_long:
        await sandbox_env.exec(["seq", "1000"])
    assert too_long.value.truncated_output.endswith("999\n1000\n")
    with pytest.raises(SandboxTimeoutError) as late:
        await sandbox_env.exec(["sh", "-c", "echo so far; sleep 60"], timeout=1)
    assert (late.value.reason, late.value.truncated_output) == ("command", "so far\n")
    assert (await sandbox_env.connection()).command == f"sandyard shell {sandbox_env.box.id} --user user"
    await sandbox_env.box.stop()
    with pytest.raises(SandboxUnavailableError):
        await sandbox_env.exec(["true"])
    with pytest.raises(ConnectionError):
        await sandbox_env.connection()
