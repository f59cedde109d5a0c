"""What an agent is told is true, and says what to do next."""

import re

import httpx2
import pytest

from sandyard.tasks import run_task
from support.harness import refusal

TASK = """
x-stage: &stage
  run: sleep 600
  timeout: 1s
name: slow
deliverable: Nothing
why: It runs a stranger's code.
budget: 2m
stages:
  - {<<: *stage, name: wait, x-note: ignored}
artifacts:
  - {path: out, check: "true"}
"""


def test_doctor_is_ready_only_for_a_caller_who_can_create_now(served):
    assert served.client().doctor().ready
    diagnosis = served.client(role="viewer").doctor()
    assert (diagnosis.ready, diagnosis.checks[-1].detail) == (False, "this viewer key may not create one")
    served.own.configure("[policy.unless_approved]\nrequire_task_id = true")
    assert not served.client().doctor().ready


def test_doctor_tries_a_sandbox_whatever_tags_the_policy_requires(own):
    policy = '[policy]\nrequire_task_id = true\nrequired_labels = ["team"]\n'
    own.configure(policy)
    assert own.client.doctor().ready
    own.configure(policy + "[tenants.default]\nmax_sandboxes = 0")
    assert not own.client.doctor().ready


def test_an_unknown_request_id_is_safe_only_under_the_same_id(shared):
    error = shared.json("describe", "--request-id", "never-sent")[1]["error"]
    assert "may still be on its way" in error["message"]
    assert "repeat its command with --request-id never-sent" in error["message"]


@pytest.mark.parametrize(("script", "category"), [("sleep 600", "execution_timeout"), ("exit 1", None)])
def test_a_run_that_ends_at_its_timeout_says_so(shared, script, category):
    data = shared.json("run", "--timeout", "2s", "-c", script)[1]["data"]
    end = [event for event in shared.client.connect(data["sandbox_id"]).events() if event.type == "state"][-1]
    assert (data["failure_category"], end.state, end.failure_category) == (category, "failed", category)


def test_only_a_failure_can_have_timed_out(box):
    assert refusal(box.delete, timed_out=True).code == "INVALID_ARGUMENT"
    assert box.info().usable


def test_a_task_repeats_its_reason_ignores_extension_keys_and_says_that_it_timed_out(shared, scratch):
    (scratch / "task.yaml").write_text(TASK)
    report = run_task(scratch / "task.yaml", scratch / "run", client=shared.client)
    assert (report.why, report.sandboxes[0].failure_category) == ("It runs a stranger's code.", "execution_timeout")
    assert "- Why it needs a sandbox: It runs a stranger" in (scratch / "run/report.md").read_text()


def test_the_event_of_an_end_has_usage_and_cost_and_commands_are_counted_by_backend(served):
    served.own.fleet(served.own.faulty("paid", price={"per_hour": "3600", "unit": "USD"}))
    client = served.client("default")
    with client.create(confirm=True) as box:
        assert [box.exec(script).ok for script in ("sleep 0.3", "false")] == [True, False]
    [end] = [event for event in box.events() if event.usage_seconds is not None]
    assert (end.state, end.usage_seconds, end.cost) == ("deleted", box.latest.usage_seconds, box.latest.cost)
    assert float(end.cost.amount) == pytest.approx(end.usage_seconds, abs=0.01)
    assert [line["cost"]["amount"] for line in served.log() if "cost" in line] == [end.cost.amount]

    text = httpx2.get(f"{served.url}/metrics", headers={"Authorization": f"Bearer {client.api_key}"}).text
    for outcome in ("succeeded", "failed"):
        assert f'sandyard_commands_total{{backend="paid",outcome="{outcome}",tenant="default"}} 1.0' in text
    assert float(re.search(r'sandyard_command_seconds_sum{backend="paid",tenant="default"} (\S+)', text)[1]) >= 0.3


def test_storage_blames_a_pause_only_when_there_is_one(box):
    assert "pause" not in box.storage.inspect().why_incomplete
    box.pause()
    assert box.storage.inspect().why_incomplete == "the sandbox is paused; resume it"
