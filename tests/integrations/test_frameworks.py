"""Each framework's checks run in a process of their own.

The frameworks take seconds to import and patch logging and asyncio, which no other test should pay for.
"""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from sandyard.integrations.common import exit_status, needs_extra
from support.harbor_python import harbor_python
from support.harness import REPO, refusal
from support.task_images import BASE, base_image

pytestmark = pytest.mark.timeout(600)  # a test here is a whole suite, each of whose checks has the usual limit

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",
}


@pytest.fixture
def run_checks(scratch, pytestconfig):
    """Gives each check's outcome by its name, once none has failed."""

    def run(name, *options, python=sys.executable, **variables):
        report, folders = scratch / "report.xml", {f"XDG_{kind}_HOME": str(scratch) for kind in ("DATA", "STATE")}
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
        command = [python, "-m", "pytest", "-q", *options, f"--junitxml={report}", f"--basetemp={scratch / 'tmp'}"]
        command += ["-p", "no:cacheprovider", f"tests/integrations/checks/{name}_checks.py"]
        command += ["--long"] * (pytestconfig.getoption("long") and "--noconftest" not in options)
        done = subprocess.run(
            command, cwd=REPO, env=inherited | NO_TELEMETRY | folders | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        cases = ElementTree.parse(report).iter("testcase")
        return {
            f"{case.get('classname')}.{case.get('name')}": next((each.get("type") for each in case), "passed")
            for case in cases
        }

    return run


def of_suite(outcomes, suite):
    return sorted(outcome for name, outcome in outcomes.items() if f".{suite}." in name)


@pytest.mark.matrix
def test_inspect_passes_all_50_of_its_own_checks_and_runs_evals(run_checks, needs_users):
    assert of_suite(run_checks("inspect"), "TestSelfCheck") == ["passed"] * 50


@pytest.mark.matrix
def test_harbor_runs_trials_as_on_docker(run_checks, own, needs_users, needs_limits):
    own.client.images.import_(base_image(), BASE)  # which starts the server, since Harbor's Python has no drivers
    variables = {"SANDYARD_HOME": str(own.home), "PYTHONPATH": str(REPO / "src"), "PYTHONDONTWRITEBYTECODE": ""}
    outcomes = run_checks("harbor", "--noconftest", python=harbor_python(), **variables)
    assert set(outcomes.values()) == {"passed"}


@pytest.mark.matrix
def test_deepagents_passes_79_of_langchains_86_checks_and_runs_an_agent(run_checks, needs_users):
    assert of_suite(run_checks("deepagents"), "TestStandard") == ["passed"] * 79 + ["pytest.xfail"] * 7


@pytest.mark.matrix
def test_the_openai_agents_sdk_runs_an_agent(run_checks, needs_users):
    assert set(run_checks("openai_agents").values()) == {"passed"}


@pytest.mark.matrix
def test_smolagents_runs_an_agent_through_the_e2b_api(run_checks, needs_users):
    assert set(run_checks("smolagents").values()) == {"passed"}


@pytest.mark.parametrize(
    ("module", "package", "extra"),
    [
        ("inspect_ai", "inspect_ai", "inspect"),
        ("harbor", "harbor", "harbor"),
        ("deepagents", "deepagents", "deepagents"),
        ("openai_agents", "agents", "openai-agents"),
    ],
)
def test_a_missing_extra_is_named(module, package, extra):
    code = f"import sys; sys.modules[{package!r}] = None; import sandyard.integrations.{module}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.endswith(f"install it with: pip install 'sandyard[{extra}]'\n")


def test_a_framework_that_is_too_old_names_the_extra_too():
    with pytest.raises(ImportError, match=r"a newer os; .*'sandyard\[inspect]'"), needs_extra("inspect"):
        from os import something_new  # noqa: F401


def test_a_lost_process_has_no_exit_status(shared):
    with shared.client.create(ttl=1) as box:
        lost = refusal(box.exec, "sleep 60").result
    error = refusal(exit_status, lost)
    assert (lost.status, error.code, error.process_id) == ("lost", "OUTCOME_UNKNOWN", lost.id)
