"""Run by ../test_frameworks.py."""

import subprocess
import sys
from contextlib import suppress

import anyio
import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, text_editor
from inspect_ai.util import (
    ComposeConfig,
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandbox,
)
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

from sandyard import SandyardError
from sandyard.integrations.inspect_ai import SandyardConfig, SandyardEnvironment
from sandyard.model.errors import file_error
from sandyard.testing.images import Member
from support.frameworks import EXAMPLES, kill_sandbox, only_loopback  # noqa: F401
from support.task_images import BASE, base_image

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
def evaluate(shared, tmp_path, monkeypatch):
    def run(task, model="mockllm/model", **options):
        [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none", **options)
        return log

    monkeypatch.setattr("inspect_ai._eval.task.sandbox.random", lambda: 0)  # or each sample waits up to a second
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
    for cwd in ("/nowhere", "/etc/passwd"):
        refused = await sandbox_env.exec(["true"], cwd=cwd)
        assert (refused.success, refused.returncode, cwd in refused.stdout) == (False, 126, True)
    with pytest.raises(SandboxTimeoutError) as late:
        await sandbox_env.exec(["sh", "-c", "echo so far; sleep 60"], timeout=1)
    assert (late.value.reason, late.value.truncated_output) == ("command", "so far\n")
    assert (await sandbox_env.connection()).command == f"sandyard shell {sandbox_env.box.id} --user user"
    await sandbox_env.box.stop()
    with pytest.raises(SandboxUnavailableError):
        await sandbox_env.exec(["true"])
    with pytest.raises(ConnectionError):
        await sandbox_env.connection()


async def test_long_output_keeps_the_end_of_each_stream(sandbox_env):
    with override_max_exec_output_size(1001):
        result = await sandbox_env.exec(["sh", "-c", "seq 9999; echo middle >&2; yes é | head -9999; echo end"])
    assert (result.success, result.stdout, result.stderr) == (True, "\n" + "é\n" * 332 + "end\n", "middle\n")
    with override_max_exec_output_size(2):
        assert (await sandbox_env.exec(["echo", "é"])).stdout == "\n"


@pytest.mark.parametrize("stubborn", [False, True])
async def test_a_timeout_signals_the_process_group_and_spares_a_daemon(sandbox_env, monkeypatch, stubborn):
    monkeypatch.setattr("sandyard.integrations.inspect_commands._KILL_AFTER", 1)
    script = f"""
        setsid sleep 60 > /dev/null 2>&1 & echo $! > daemon
        sleep 60 & echo $! > child
        trap 'echo term; {"sleep 60" if stubborn else "exit 0"}' TERM; wait
    """
    with pytest.raises(SandboxTimeoutError) as late:
        await sandbox_env.exec(["sh", "-c", script], input=b"unread" * 500_000, timeout=1)
    alive = await sandbox_env.exec(["sh", "-c", "for p in daemon child; do kill -0 $(cat $p) && echo $p; done"])
    assert (late.value.truncated_output.startswith("term\n"), alive.stdout) == (True, "daemon\n")


async def test_a_file_is_written_in_place(sandbox_env):
    script = "mkdir /ro; cd /ro; echo older > a; chmod 666 a; ln a b; echo root > /workspace/roots"
    assert (await sandbox_env.exec(["sh", "-c", script], user="root")).success
    await sandbox_env.write_file("/ro/a", b"new\n")
    await sandbox_env.write_file("/dev/null", "nothing")
    with pytest.raises(PermissionError):
        await sandbox_env.write_file("roots", "mine")
    seen = await sandbox_env.exec(["sh", "-c", "cat /ro/b roots; stat -c '%U %a %h' /ro/a"])
    assert seen.stdout == "new\nroot\nroot 666 2\n"


def test_as_many_samples_run_at_once_as_on_docker():
    assert SandyardEnvironment.default_concurrency() == DockerSandboxEnvironment.default_concurrency()


# Tasks that were written for Docker


@pytest.fixture(scope="module")
def images(shared):
    shared.client.images.import_(base_image(), BASE)
    shared.client.images.import_(base_image(Member("name", b"python\n")), "python:3.12-bookworm")


@pytest.fixture
def beside(images, tmp_path, monkeypatch):
    """Writes files beside the task. A Dockerfile with no text makes an image whose /name is the file's name."""

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text or f"FROM {BASE}\nRUN echo {name} > /name")

    (folder := tmp_path / "task").mkdir()
    monkeypatch.chdir(folder)
    return write


@pytest.fixture
def outputs(evaluate):
    """Runs a script in each sample of a task that declares `declared`, under `--sandbox sandyard`."""

    def run(script, declared="docker", given=None, samples=(None,), **options):
        @solver
        def act():
            async def solve(state, _):
                state.metadata["output"] = (await sandbox().exec(["sh", "-c", script])).stdout.strip()
                return state

            return solve

        task = Task([Sample("go", sandbox=each) for each in samples], solver=act(), sandbox=declared, name="docker")
        log = evaluate(task, sandbox=SandboxEnvironmentSpec("sandyard", given), **options)
        return log.error.message if log.error else [sample.metadata["output"] for sample in log.samples]

    return run


def test_a_task_file_for_docker_runs_in_its_dockerfiles_image_and_scores(evaluate, beside, tmp_path, monkeypatch):
    source = (EXAMPLES / "inspect_task.py").read_text().replace('sandbox="sandyard"', 'sandbox="docker"')
    beside({"add.py": source, "Dockerfile": f"FROM {BASE}\nWORKDIR /app\nCOPY add /bin/", "add": "echo $(($1 + $2))"})
    monkeypatch.chdir(tmp_path)
    log = evaluate("task/add.py", calling(("bash", {"command": "sh /bin/add $(cat /app/n.txt)"})), sandbox="sandyard")
    assert (log.status, log.results.scores[0].metrics["accuracy"].value) == ("success", 1)


OWN = {"sandyard.yaml": "env: {A: set}"}
IDLE = "services: {default: {build: ., command: sleep infinity, environment: {A: composed}}}"
BOTH = {"Dockerfile": "", "sub/Dockerfile": ""}


@pytest.mark.parametrize(
    ("files", "options", "expected"),
    [
        ({}, {}, ["python"]),
        (BOTH | {"compose.yaml": "services: {}"}, {"declared": ("docker", "sub/Dockerfile")}, ["sub/Dockerfile"]),
        (BOTH | OWN, {"declared": ("docker", "sub/Dockerfile")}, ["sub/Dockerfile set"]),
        (BOTH | OWN, {"declared": "sandyard"}, ["Dockerfile set"]),
        (BOTH, {"given": "sub/Dockerfile"}, ["sub/Dockerfile"]),
        (BOTH, {"given": "Dockerfile", "declared": ("docker", "sub/Dockerfile")}, ["Dockerfile"]),
        (
            BOTH | {"big.yaml": "env: {A: big}"},
            {"given": "big.yaml", "samples": [None, ("docker", "sub/Dockerfile")]},
            ["Dockerfile big", "sub/Dockerfile big"],
        ),
        ({"compose.yaml": "services: {}", "sandyard.yaml": "image: python:3.12-bookworm"}, {}, ["python"]),
        (BOTH | {"sandyard.yaml": "{template: base, env: {A: base}}"}, {"declared": "sandyard"}, ["base"]),
        (BOTH | {"compose.yaml": IDLE}, {}, ["Dockerfile composed"]),
    ],
    ids=[
        "default",
        "named",
        "settings",
        "native",
        "given",
        "given beside",
        "samples",
        "replaced",
        "upgrade",
        "compose",
    ],
)
def test_a_sample_runs_in_the_environment_that_is_declared(beside, outputs, files, options, expected):
    beside(files)
    assert outputs("echo $(cat /name) $A", **options) == expected


def test_each_service_is_an_environment_and_the_default_one_comes_first(beside, evaluate):
    serve = "sh -c 'echo ${SAMPLE_METADATA_WORD} >/tmp/index.html; exec httpd -f -h /tmp'"
    services = {
        "web": {"image": BASE, "command": serve},
        "agent": {"image": BASE, "command": "sleep infinity", "x-default": True},
    }
    seen = []

    async def look(default):
        seen.append((await default.exec(["wget", "-qO-", "web"])).stdout)
        seen.append(await sandbox("web").read_file("/tmp/index.html"))
        seen.append(default.as_type(SandyardEnvironment).box.latest.service)

    beside({})
    task = doing(look, ComposeConfig(services=services))
    task.dataset[0].metadata = {"word": "hello"}
    assert (evaluate(task).status, seen) == ("success", ["hello\n", "hello\n", "agent"])


@pytest.mark.parametrize(
    ("files", "options", "problem"),
    [
        ({"compose.yaml": f"services: {{a: {{image: {BASE}}}}}"}, {}, "no service is the default"),
        ({"docker-compose.yml": IDLE} | OWN, {}, "`env` does not apply to a stack"),
        ({"odd.yaml": "services: {a: {image: a, privileged: true}}"}, {"declared": ("docker", "odd.yaml")}, "line 1"),
        ({"compose.yaml": "services: {default: {image: localhost/none, x-local: true}}"}, {}, "localhost/none"),
        ({}, {"samples": [("docker", "one-compose.yaml")]}, "one-compose.yaml"),
        ({}, {"declared": ("k8s", "values.yaml")}, "a config for k8s"),
        ({}, {"declared": ("docker", "Gone.Dockerfile")}, "Gone.Dockerfile"),
        ({"Dockerfile": f"FROM {BASE}\nRUN echo no such pack''age; false"}, {}, "no such package"),
        ({"Dockerfile": f'FROM {BASE}\nENTRYPOINT ["false"]'}, {}, "exited 1 as it started"),
    ],
    ids=["found", "settings", "odd name", "local", "sample", "provider", "missing", "failed", "entrypoint"],
)
def test_an_environment_that_cannot_be_given_is_an_error_and_nothing_takes_its_place(
    beside, outputs, files, options, problem
):
    beside({"Dockerfile": ""} | files)
    assert problem in outputs("true", **options)


def test_an_eval_builds_once_and_the_next_one_sees_a_change(beside, outputs):
    for word in ("old", "new"):
        beside({"Dockerfile": f"FROM {BASE}\nCOPY word /\nRUN cat /proc/sys/kernel/random/uuid > /id", "word": word})
        [only] = set(outputs("cat /word /id", samples=[None] * 4))
        assert only.startswith(word)


def test_the_sandbox_starts_as_inspects_container_does(beside, outputs):
    entry = 'echo "$@" > /given; (sleep 0.3; touch /up) &\nexec "$@"'
    lines = 'COPY entry /\nENTRYPOINT ["sh", "/entry"]\nHEALTHCHECK --interval=0.1s CMD test -e /up'
    beside({"Dockerfile": f"FROM {BASE}\n{lines}", "entry": entry})
    assert outputs("echo $PWD $(cat /given) $(ls /up)") == ["/ tail -f /dev/null /up"]
    assert outputs("pwd", "sandyard", SandyardConfig(image=BASE)) == ["/"]


def test_a_build_has_the_network_within_the_policy_and_its_samples_have_none(beside, evaluate, outputs, shared):
    async def look(env):
        networks.append(env.as_type(SandyardEnvironment).box.latest.network)

    networks = []
    beside({"Dockerfile": f"FROM {BASE}\nRUN echo policy > /name"})
    shared.configure('[policy]\nnetworks = ["none", "restricted"]\n')
    try:
        assert "set build_allow or build_network" in outputs("true")
        assert evaluate(doing(look, SandyardConfig(build_allow="a.test"))).status == "success"
    finally:
        shared.configure("[policy]\n")
    assert networks == ["none"]


@pytest.mark.parametrize("when", ["before a tool", "under a tool", "caught by a scorer"])
@pytest.mark.parametrize("how", ["killed", "deleted"])
def test_a_sandbox_that_is_lost_is_an_error_of_the_sample_and_no_score(evaluate, shared, when, how):
    @solver
    def sabotage():
        async def solve(state, generate):
            box = sandbox().as_type(SandyardEnvironment).box

            async def lose():
                while when == "under a tool" and not await box.processes(running=True):
                    await anyio.sleep(0.01)
                if how == "deleted":
                    await box.delete()
                else:
                    await anyio.to_thread.run_sync(kill_sandbox, shared, box)

            if when != "under a tool":
                await lose()
                return state if when == "caught by a scorer" else await generate(state)
            async with anyio.create_task_group() as group:
                group.start_soon(lose)
                return await generate(state)

        return solve

    @scorer(metrics=[accuracy()])
    def forgiving():
        async def score(state, target):
            with suppress(Exception):
                await sandbox().read_file("answer")
            return Score(value=0)

        return score

    task = Task([Sample("go")], solver=[use_tools(bash()), sabotage()], scorer=forgiving(), sandbox="sandyard")
    log = evaluate(task, calling(("bash", {"command": "sleep 60"})))
    assert (log.status, log.results, "SandyardError" in log.samples[0].error.traceback) == ("error", None, True)


@pytest.mark.parametrize(
    ("failure", "catcher", "cleanup"),
    [("lost", "solver", False), ("lost", "scorer", False), ("ENOSPC", "solver", True), ("EIO", "scorer", True)],
)
def test_a_failure_that_is_caught_leaves_an_error_and_no_score(evaluate, monkeypatch, failure, catcher, cleanup):
    async def refuse(*_, **__):
        raise file_error(failure, "answer", "in the sandbox")

    async def fail_quietly():
        box = sandbox().as_type(SandyardEnvironment).box
        if failure == "lost":
            await box.delete()
        else:
            monkeypatch.setattr(type(box.files), "write", refuse)
        with suppress(Exception):
            await sandbox().write_file("answer", "42")

    @scorer(metrics=[accuracy()])
    def zero():
        async def score(state, target):
            if catcher == "scorer":
                await fail_quietly()
            return Score(value=0)

        return score

    task = doing(lambda _: fail_quietly() if catcher == "solver" else anyio.sleep(0))
    [sample] = evaluate(inspect_ai.task_with(task, scorer=zero()), sandbox_cleanup=cleanup, fail_on_error=False).samples
    assert ("sandyard" in sample.error.traceback, sample.scores) == (True, {})
