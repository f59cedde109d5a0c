"""Run by ../test_frameworks.py, on a Python that has Harbor. The tasks are our own."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from datetime import timedelta
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from harbor.trial.hooks import TrialEvent

from sandyard.binaries import host_arch
from sandyard.integrations.harbor import SandyardEnvironment
from sandyard.model.validation import go_arch
from sandyard.testing.target import eventually
from support import harbor_tasks
from support.frameworks import kill_sandbox, only_loopback  # noqa: F401
from support.harbor_tasks import (
    BASE,
    ENVIRONMENT,
    error_of,
    grading,
    new_trial,
    reward,
    run_trial,
    script,
    started,
    write_task,
)

home = harbor_tasks.home

SEPARATE = 'artifacts = ["/work/answer"]\n[verifier]\nenvironment_mode = "separate"\n'


@pytest.fixture
def task(tmp_path):
    return lambda name="task", **parts: write_task(tmp_path / name, **parts)


@pytest.fixture
def sites(home):
    """Gives a command that prints which of a.test and b.test can be reached. Both are on this host's loopback."""

    class Answer(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        home.configure('[network]\nhosts = { "a.test" = "127.0.0.1", "b.test" = "127.0.0.1" }\n')
        fetch = f"wget -qO- http://$each.test:{server.server_port}/ 2>/dev/null"
        yield f"echo $(for each in a b; do {fetch} && echo $each; done)"
        server.shutdown()


def output(result, name):
    return (Path(result.trial_uri.removeprefix("file://")) / name).read_text()


def test_the_command_line_runs_a_task_set_and_a_task_that_cannot_run_stops_no_other(task, tmp_path):
    task(
        "set/right", dockerfile="WORKDIR /app\nRUN echo built > a", solution="cp a b", passes_if="grep -q built /app/b"
    )
    task("set/wrong", passes_if="false")
    task("set/stack", files={"environment/docker-compose.yaml": "services: {main: {privileged: true}}"})
    task("set/gpu", toml="[environment]\ngpus = 1")
    harbor = [Path(sys.executable).with_name("harbor"), "run", "-p", tmp_path / "set", "-a", "oracle", "-y"]
    options = ["-e", ENVIRONMENT, "--ek", "network=none", "-o", tmp_path / "jobs"]
    subprocess.run([*harbor, *options], check=True, capture_output=True)
    trials = [json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json")]
    results = {each["task_name"]: each for each in trials}
    rewards = {name: each["verifier_result"] and each["verifier_result"]["rewards"] for name, each in results.items()}
    assert rewards == {"right": {"reward": 1}, "wrong": {"reward": 0}, "stack": None, "gpu": None}
    assert "`privileged` of the service main" in results["stack"]["exception_info"]["exception_message"]
    assert "GPU" in results["gpu"]["exception_info"]["exception_message"]


async def test_commands_have_dockers_shell_output_users_and_variables(task):
    async with started(task(dockerfile="ENV A=image B=image\nUSER ada", toml='[environment.env]\nB = "task"')) as env:
        result = await env.exec("[[ -n $BASH ]] && echo $(whoami) $A $B $C; cat; exit 3", env={"C": "call"})
        assert (result.stdout, result.stderr, result.return_code) == ("ada image task call\n", None, 3)
        assert (await env.exec("echo 1 >&2; sleep 0.1; echo 2; sleep 0.1; echo 3 >&2")).stdout == "1\n2\n3\n"
        assert (await env.exec("true")).stdout is None
        assert (await env.exec("kill -TERM $$")).return_code == 143
        assert (await env.exec("touch /logs/{agent,verifier,artifacts}/x")).return_code == 0
        with env.with_default_user("root"):
            assert (await env.exec("id -u; pwd", cwd="/tmp")).stdout == "0\n/tmp\n"
        for wrong in ({"user": "nobody-here"}, {"cwd": "/missing"}):
            result = await env.exec("true", **wrong)
            assert (result.return_code, next(iter(wrong.values())) in result.stdout) == (126, True)
        assert (await env.exec("echo \0")).return_code == 126
        assert len((await env.exec("head -c 20000000 /dev/zero")).stdout) == 20_000_000


async def test_output_reaches_harbors_callback_line_by_line_while_the_command_runs(task):
    async def on_line(line, stream):
        lines.append(line)
        await env.box.files.write("/tmp/go", "")

    lines = []
    async with started(task()) as env:
        with env.scoped_output_callback(on_line):
            await env.exec(r"printf 'a\n\303'; until [ -e /tmp/go ]; do sleep 0.01; done; printf '\251\nend'")
    assert lines == ["a\n", "é\n", "end"]


async def test_a_timeout_is_dockers_error_and_leaves_the_agents_server_for_the_verifier(task):
    async def agent(env):
        with pytest.raises(RuntimeError, match="Command timed out after 1 seconds"):
            await env.exec("sleep 601 & wait", timeout_sec=1)
        await env.exec("sleep 602 & wait")

    check = "[ $(ps | grep -c ' sleep 60[12]$') = 2 ]"
    result = await run_trial(task(toml="[agent]\ntimeout_sec = 2", passes_if=check), agent)
    assert result.exception_info.exception_type == "AgentTimeoutError"
    assert (result.verifier_result.rewards, result.reward_valid) == ({"reward": 1}, True)


async def test_files_move_as_with_docker_cp(task, tmp_path):
    (local := tmp_path / "local").mkdir(0o700)
    (local / "tool").write_text("x")
    (local / "tool").chmod(0o750)
    async with started(task(dockerfile="WORKDIR /app\nUSER ada")) as env:
        await env.upload_dir(source_dir=local, target_dir="/logs/agent")
        for target in ("/tmp", "/new/folder/", "tmp/relative"):
            await env.upload_file(source_path=local / "tool", target_path=target)
        modes = await env.exec("stat -c '%u %a' /logs/agent /{logs/agent,tmp,new/folder}/tool /tmp/relative")
        assert modes.stdout == "0 777\n" + "0 750\n" * 4
        await env.exec("cd /logs/agent; mkdir -m 700 own; echo y > own/f; ln -s /etc/passwd out; mkfifo pipe")
        await env.download_dir(source_dir="/logs/agent", target_dir=local)
        await env.download_file(source_path="/logs/agent/own/f", target_path=local)
        assert sorted(str(path.relative_to(local)) for path in local.rglob("*")) == ["f", "own", "own/f", "tool"]
        with pytest.raises(RuntimeError, match="/missing"):
            await env.download_file(source_path="/missing", target_path=local / "missing")
        assert await env.is_dir("/logs/agent/own", user="root")


async def test_a_prebuilt_image_gets_the_environments_files_unless_a_build_is_forced(task):
    prebuilt = f'[environment]\ndocker_image = "{BASE}"\n'
    loose = task("loose", toml=prebuilt + 'workdir = "/w"', dockerfile=None, passes_if="[ -f data ]")
    (loose / "environment/data").touch()
    assert reward(await run_trial(loose)) == 1
    both = task("both", toml=prebuilt, dockerfile="RUN touch /built", passes_if="[ -f /built ]")
    assert [reward(await run_trial(both, environment={"force_build": force})) for force in (False, True)] == [0, 1]


async def test_an_image_with_no_workdir_starts_in_the_root_folder(task):
    async with started(task()) as env:
        assert (await env.exec("pwd; ls -d /workspace 2>/dev/null")).stdout == "/\n"


async def test_the_entrypoint_gets_harbors_command_and_its_healthcheck_is_waited_for(task):
    entry = script('echo "$@" > /given; (sleep 0.3; touch /up) &\nexec "$@"')
    dockerfile = (
        'COPY entry /\nENTRYPOINT ["sh", "/entry"]\nCMD ["unused"]\nHEALTHCHECK --interval=0.1s CMD test -e /up'
    )
    async with started(task(dockerfile=dockerfile, files={"environment/entry": entry})) as env:
        assert (await env.exec("cat /given /up")).stdout == "sh -c sleep infinity\n"


async def test_an_entrypoint_with_no_healthcheck_has_the_head_start_that_docker_gives_it(task):
    dockerfile = """ENTRYPOINT ["sh", "-c", "sleep 0.4; touch /scene; exec \\"$@\\"", "-"]"""
    async with started(task(dockerfile=dockerfile)) as env:
        assert await env.is_file("/scene")
        assert (await env.box.processes())[-1].started_at - env.box.main.latest.started_at < timedelta(seconds=3)


async def test_an_entrypoint_that_fails_is_an_error_with_its_output(task):
    result = await run_trial(
        task(dockerfile='ENTRYPOINT ["sh", "-c", "echo no $((6 * 7)); exit 3"]', passes_if="false")
    )
    assert error_of(result).endswith("exited 3 as it started, and wrote: no 42")


async def test_the_agent_and_the_verifier_are_the_users_that_the_task_names(task):
    toml = '[agent]\nuser = "ada"\n[verifier]\nuser = "root"'
    check = '[ "$(whoami) $(cat /tmp/who)" = "root ada" ]'
    assert reward(await run_trial(task(toml=toml, solution="whoami > /tmp/who", passes_if=check))) == 1


async def test_concurrent_trials_share_one_build_and_a_change_is_never_missed(task, home):
    folder = task(dockerfile="COPY tool /\nRUN true", passes_if="/tool", files={"environment/tool": script("true")})
    tool = folder / "environment/tool"
    results = await asyncio.gather(*(run_trial(folder) for _ in range(6)))
    assert [reward(each) for each in results] == [0] * 6
    assert sum("COPY tool /" in output(each, "trial.log") for each in results) == 1
    tool.chmod(0o755)
    assert reward(await run_trial(folder)) == 1
    tool.write_text(script("[  ]"))  # of the same size
    assert reward(await run_trial(folder)) == 0
    (folder / "environment/Dockerfile").write_text(
        f"FROM {BASE}\nRUN ln -s /bin/true /true\nCOPY --chmod=755 task.sh /tool"
    )
    (folder / "environment/task.sh").write_text(script("/true"))
    assert reward(await run_trial(folder)) == 1


@pytest.mark.parametrize("user", [None, pytest.param("ada", marks=pytest.mark.long)])
async def test_an_image_that_is_gone_is_built_again_for_every_trial_that_misses_it(task, home, user):
    files = {"environment/docker-compose.yaml": user and f"services: {{main: {{user: {user}}}}}"}
    assert reward(await run_trial(folder := task("gone", dockerfile="RUN echo gone", files=files))) == 1
    names = [image.name for image in home.client.images.list() if image.name.startswith("localhost/harbor/gone:")]
    assert [home.client.images.delete(name) for name in names]
    assert [reward(each) for each in await asyncio.gather(*(run_trial(folder) for _ in range(3)))] == [1] * 3


async def test_a_build_that_fails_is_an_error_with_the_steps_output(task):
    result = await run_trial(task(dockerfile="RUN echo no such package; exit 7"))
    assert error_of(result).endswith("no such package")
    assert "no such package\n" in output(result, "trial.log")


PHASES = """
[environment]
network_mode = "no-network"
[agent]
network_mode = "allowlist"
allowed_hosts = ["a.test"]
[verifier]
network_mode = "public"
"""


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ({}, ["a b", "", "a", "a b"]),
        ({"allow": "a.test"}, ["a", "", "a", "a"]),
        pytest.param({"network": "none"}, ["", "", "", ""], marks=pytest.mark.long),
    ],
)
async def test_the_build_and_each_phase_reach_what_is_declared_and_the_user_allows(task, sites, options, reached):
    files = {"tests/test.sh": script(f"cat /build /start /agent; {sites}; echo 1 > /logs/verifier/reward.txt")}
    toml = f"{PHASES}[environment.healthcheck]\ncommand = '{sites} > /start'"
    folder = task(toml=toml, dockerfile=f"RUN {sites} > /build", solution=f"{sites} > /agent", files=files)
    result = await run_trial(folder, **options)
    assert (reward(result), output(result, "verifier/test-stdout.txt").splitlines()) == (1, reached)


async def test_a_network_that_cannot_be_given_is_an_error_that_names_the_option(task, home):
    assert "a.test, which `--ek allow=` lacks" in error_of(await run_trial(task("narrow", toml=PHASES), allow="b.test"))
    home.configure('[policy]\nnetworks = ["none", "restricted"]\n')
    for name, parts in {"build": {"dockerfile": "RUN echo policy"}, "start": {}, "verifier": {"toml": PHASES}}.items():
        assert "--ek allow=" in error_of(await run_trial(task(name, **parts)))
        assert reward(await run_trial(task(name, **parts), allow="a.test")) == 1


async def test_the_tasks_limits_hold_and_only_a_limit_that_it_states_can_cost_it_its_score(task, home):
    async def hog(env):
        limits.append(env.box.latest.limits)
        codes.append((await env.exec("x=$(head -c 300000000 /dev/zero | tr '\\0' x)")).return_code)

    limits, codes = [], []
    assert reward(await run_trial(task(toml="[environment]\ncpus = 0.5\nmemory_mb = 32"), hog)) == 1
    assert (limits[0].cpus, limits[0].memory, codes) == (0.5, 32 * 2**20, [137])
    assert reward(await run_trial(task("roomy"), hog)) == 1
    assert limits[1].memory > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    home.configure('[backends.local]\ndriver = "local"\ndefault_memory = "32M"\n')
    assert "--override-memory-mb" in error_of(await run_trial(task("unlimited"), hog))

    async def passed_over(env):
        await env.exec("(x=$(head -c 300000000 /dev/zero | tr '\\0' x)); true")

    assert "--override-memory-mb" in error_of(await run_trial(task("passed-over"), passed_over))


async def test_a_separate_verifier_has_its_own_image_and_only_the_artifacts(task):
    files = {"tests/Dockerfile": f"FROM {BASE}\nCOPY --chmod=755 test.sh /tests/\nRUN touch /verifier"}
    solution = "mkdir /work; echo 42 > /work/answer; touch /work/other /logs/artifacts/note"
    check = "grep -q 42 /work/answer && [ -e /verifier -a -e /logs/artifacts/note -a ! -e /work/other ]"
    result = await run_trial(task(toml=SEPARATE, solution=solution, passes_if=check, files=files))
    assert (reward(result), output(result, "artifacts/work/answer")) == (1, "42\n")


async def test_the_steps_of_a_task_share_one_sandbox(task):
    files = dict.fromkeys(["instruction.md", "solution/solve.sh", "tests/test.sh"])
    for number, name in enumerate(["one", "two"], 1):
        files[f"steps/{name}/instruction.md"] = "Add a line.\n"
        files[f"steps/{name}/solution/solve.sh"] = script("whoami >> /tmp/lines")
        files[f"steps/{name}/tests/test.sh"] = grading(f"[ $(grep -c ada /tmp/lines) = {number} ]")
    toml = '[agent]\nuser = "ada"\n[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    result = await run_trial(task(toml=toml, files=files))
    assert [reward(result), *(step.verifier_result.rewards["reward"] for step in result.step_results)] == [1, 1, 1]


@pytest.mark.parametrize("toml", ["", SEPARATE], ids=["shared", "separate"])
@pytest.mark.parametrize("how", ["killed", pytest.param("deleted", marks=pytest.mark.long)])
@pytest.mark.parametrize("agent", ["raises", "passes over it", "has finished"])
async def test_a_sandbox_that_is_lost_to_the_agent_gives_an_error_and_no_score(task, home, toml, how, agent):
    async def act(env):
        command = asyncio.create_task(env.exec("true" if agent == "has finished" else "touch /began; sleep 60"))
        while not (command.done() or await env.is_file("/began")):
            await asyncio.sleep(0.01)
        await (env.box.delete() if how == "deleted" else asyncio.to_thread(kill_sandbox, home, env.box))
        with suppress(Exception if agent == "passes over it" else ()):
            await command

    assert "Sandyard failed" in error_of(await run_trial(task(toml=toml, passes_if="false"), act))


async def test_a_sandbox_that_is_lost_after_the_agents_timeout_is_not_graded_by_a_separate_verifier(task):
    async def act(env):
        await env.box.delete()
        await asyncio.sleep(60)

    result = await run_trial(task(toml=f"{SEPARATE}[agent]\ntimeout_sec = 0.3", passes_if="false"), act)
    assert (result.verifier_result, result.reward_valid) == (None, False)


async def test_a_sandbox_that_is_killed_under_the_verifier_gives_an_error_and_no_score(task, home):
    async def when_it_has_written_a_zero(_):
        async def wait_and_kill():
            while not await env.is_file("/logs/verifier/reward.txt"):
                await asyncio.sleep(0.01)
            await asyncio.to_thread(kill_sandbox, home, env.box)

        killers.append(asyncio.create_task(wait_and_kill()))

    trial = await new_trial(task(files={"tests/test.sh": grading("false") + "sleep 60"}))
    env, killers = trial.agent_environment, []
    trial.add_hook(TrialEvent.VERIFICATION_START, when_it_has_written_a_zero)
    assert "Sandyard failed" in error_of(await trial.run())
    await asyncio.gather(*killers, return_exceptions=True)


async def test_a_start_that_times_out_leaves_no_sandbox(task, home):
    result = await run_trial(task(toml="[environment]\nbuild_timeout_sec = 0.5", dockerfile="RUN sleep 60"))
    assert "timed out" in error_of(result)
    eventually(lambda: home.client.list() == [])


COMPOSE = """
x-shared: &shared {tty: true, restart: unless-stopped}
services:
  main:
    <<: *shared
    build: {context: "${CONTEXT_DIR}/inner", dockerfile: Other, target: chosen, args: [WORD=given]}
    image: ${MAIN_IMAGE_NAME}
    command: [sh, -c, sleep infinity]
    user: ada
    working_dir: /with space
    env_file: variables
    environment: {A: no, B: "${FROM_TASK:-unset}", C: "$$${MISSING:-default}"}
    volumes: ["${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}"]
    shm_size: 8m
    platform: linux/$ARCH
    deploy: {resources: {limits: {cpus: "${CPUS}", memory: 100M}}}
"""


async def test_a_compose_file_configures_the_main_service(task):
    files = {
        "environment/docker-compose.yaml": COMPOSE,
        "environment/inner/Other": f"FROM {BASE} AS chosen\nARG WORD\nRUN echo $WORD > /word\nFROM {BASE}",
        "environment/.env": f"ARCH={go_arch(host_arch())}",
        "environment/variables": "A=overridden\nD='from a file'\n",
    }
    async with started(task(toml='[environment]\ncpus = 1\nenv = {FROM_TASK = "b"}', files=files)) as env:
        result = await env.exec("echo $(whoami) $PWD $(cat /word) $A $B $C $D $(df -k /dev/shm | awk 'END {print $2}')")
        assert result.stdout == "ada /with space given no b $default from a file 8192\n"
        assert (env.box.latest.limits.cpus, env.box.latest.limits.memory) == (1, 100 * 2**20)


async def test_a_compose_file_sets_the_main_process_and_its_healthcheck(task, tmp_path):
    main = {
        "entrypoint": ["sh", "-c", 'sleep 0.3; echo "$0" > /said; exec sleep infinity'],
        "command": "'two words'",
        "healthcheck": {"test": "test -s /said", "interval": "100ms", "retries": 50},
    }
    (tmp_path / "extra.yaml").write_text("services: {main: {network_mode: none}}")
    folder = task(files={"environment/docker-compose.yaml": json.dumps({"services": {"main": main}})})
    async with started(folder, environment={"extra_docker_compose": [tmp_path / "extra.yaml"]}) as env:
        assert ((await env.exec("cat /said")).stdout, env.box.latest.network) == ("two words\n", "none")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("services: {main: {network_mode: host}}", "line 1: `network_mode: host` of the service main"),
        ("services: {main: {user: '${WHO:?name a user}'}}", "name a user"),
        ("services: {main: {mem_limit: much}}", "mem_limit"),
        ("services: {main: [", "line 1"),
    ],
)
async def test_a_compose_file_that_cannot_run_is_an_error_that_names_the_cause(task, text, problem):
    message = error_of(await run_trial(task(files={"environment/docker-compose.yaml": text})))
    assert (problem in message, "docker-compose.yaml" in message) == (True, True), message


async def test_a_task_of_two_services_is_graded_on_what_is_collected_from_the_second(task):
    store = {
        "build": "store",
        "command": ["sh", "-c", "echo served >/www/index.html; exec httpd -f -h /www"],
        "healthcheck": {"test": "wget -qO- 127.0.0.1", "interval": "100ms", "retries": 50},
        "init": True,
    }
    services = {"main": {"depends_on": {"store": {"condition": "service_healthy"}}}, "store": store}
    toml = """
        artifacts = ["/answer", {source = "/collected", service = "store"}]
        [verifier]
        environment_mode = "separate"
        [[verifier.collect]]
        service = "store"
        command = "hostname >/collected"
    """
    passes = grading("grep -q served /answer && [ -s /collected ]")
    files = {
        "environment/docker-compose.yaml": json.dumps({"services": services}),
        "environment/store/Dockerfile": f"FROM {BASE}\nRUN mkdir /www",
        "tests/Dockerfile": f"FROM {BASE}\nCOPY --chmod=755 test.sh /tests/",
        "tests/test.sh": passes,
    }
    assert reward(await run_trial(task(toml=toml, solution="wget -qO /answer store", files=files))) == 1


async def test_a_folder_is_mounted_as_asked_and_any_other_mount_is_refused(task, tmp_path):
    (data := tmp_path / "data").mkdir(0o755)
    bind = {"type": "bind", "source": str(data)}
    mounts = [bind | {"target": "/rw"}, bind | {"target": "/ro", "read_only": True}]
    folder = task(solution="touch /rw/a /ro/b", passes_if="[ -e /ro/a ]")
    assert reward(await run_trial(folder, environment={"mounts": mounts})) == 1
    assert ([*data.iterdir()], data.stat().st_mode & 0o777) == ([data / "a"], 0o755)
    mounts = [{"type": "volume", "source": "cache", "target": "/data"}]
    assert "cannot mount the volume cache" in error_of(await run_trial(folder, environment={"mounts": mounts}))


async def test_a_kept_sandbox_is_stopped_and_has_its_labels(task, home):
    assert reward(await run_trial(task(), keep=True, request={"labels": {"team": "x"}})) == 1
    [kept] = home.client.delete_all(labels={"team": "x", "harbor.task": "task"}, state="stopped")
    assert kept.labels["harbor.session"].endswith("__env")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"alow": "a.test"}, "Unknown option 'alow'"),
        ({"allow": "*"}, "cannot be allowed"),
        ({"allow": "a.test", "network": "none"}, "only one of them"),
        ({"network": None}, "network"),
        ({"request": {"image": "other"}}, "the task decides it"),
        ({"request": {"isolaton": "vm"}}, "did you mean 'isolation'"),
    ],
)
def test_a_wrong_option_is_refused_before_the_job_starts(options, problem):
    with pytest.raises(ValueError, match=problem):
        SandyardEnvironment.preflight(options)
