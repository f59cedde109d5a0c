"""A task with `compose`."""

import json

import pytest

from sandyard.client._sync.transport import Transport
from sandyard.tasks import Watcher, check_task, plan, resume_task, run_task
from support.harness import refusal
from support.stacks import IDLE, compose_file, web
from support.tasks import assert_honest, saved, statuses, task

only_local = pytest.mark.parametrize("place", ["local"], indirect=True)

COMPOSE = {"file": "stack/compose.yaml", "service": "app"}
QUICK = {**IDLE, "stop_grace_period": "0s"}


class Killed(BaseException):
    pass


def with_stack(scratch, services, *stages, **keys):
    compose_file(scratch / "stack", services=services)
    return saved(scratch, task(*stages, **{"name": scratch.name, "compose": COMPOSE} | keys))


def stacks_of(client, scratch):
    services = client.list(task_id=scratch.name, include_ended=True)
    return [client.stacks.connect(each).latest for each in dict.fromkeys(info.stack_id for info in services)]


@only_local
def test_it_works_in_one_service_and_takes_the_stack_down(place, scratch, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter2")
    (scratch / "in").write_text("input ")
    app = {**QUICK, "volumes": [".:/project"], "environment": ["DB_PASSWORD"]}
    stages = "cat in > out; wget -qO- web >> out", "echo $DB_PASSWORD; rm /project/compose.yaml"
    file = with_stack(scratch, {"web": web("served"), "app": app}, *stages, inputs=["in"])
    checked = check_task(file, client=place.client)
    assert (sorted(checked.services), checked.route.backend, checked.route.ttl) == (["app", "web"], "local", 60)

    report = run_task(file, out := scratch / "run", client=place.client, request_id="with-a-stack")
    assert (report.outcome, report.cleanup) == ("succeeded", "confirmed"), report.summary
    assert (out / "artifacts/out").read_text() == "input served\n"
    assert_honest(report, out)
    assert "hunter2" not in (out / "manifest.json").read_text()
    assert (scratch / "stack/compose.yaml").exists()
    assert run_task(file, out, client=place.client, request_id="with-a-stack").stack_id == report.stack_id
    [stack] = stacks_of(place.client, scratch)
    assert (stack.id, stack.state, stack.cleanup) == (report.stack_id, "succeeded", "confirmed")
    [attempt] = json.loads((out / "manifest.json").read_text())["sandboxes"]
    assert attempt["services"] == {name: each.sandbox.id for name, each in stack.services.items()}
    assert (attempt["sandbox_id"], attempt["cleanup"]) == (attempt["services"]["app"], "confirmed")


@only_local
def test_a_stack_that_does_not_start_fails_the_task(place, scratch):
    seed = {**IDLE, "command": ["sh", "-c", "echo no table; exit 3"]}
    app = {**IDLE, "depends_on": {"seed": {"condition": "service_completed_successfully"}}}
    report = run_task(with_stack(scratch, {"seed": seed, "app": app}, "true"), scratch / "run", client=place.client)
    assert (report.outcome, report.cleanup, statuses(report)) == ("failed", "confirmed", ["skipped"])
    assert "no table" in report.summary
    assert [(each.id, each.state) for each in stacks_of(place.client, scratch)] == [(report.stack_id, "failed")]


@only_local
def test_a_runner_that_never_heard_of_its_stack_resumes_in_that_stack(place, scratch, monkeypatch):
    def die_once_asked(self, kind, method, path, **options):
        if (method, path) != ("POST", "/stacks"):
            return call(self, kind, method, path, **options)
        call(self, kind, method, path, **options | {"query": {"wait": 0}})
        raise Killed

    services = {"web": web("served", command=["sh", "-c", "sleep 1; echo late > index.html; httpd -f"]), "app": QUICK}
    file, call = with_stack(scratch, services, "wget -qO out web", "false"), Transport.call
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Transport, "call", die_once_asked)
        run_task(file, scratch / "run", client=place.client)

    compose_file(scratch / "stack", services={"app": QUICK})
    assert "its Compose project" in refusal(resume_task, scratch / "run", client=place.client).message
    compose_file(scratch / "stack", services=services)
    report = resume_task(scratch / "run", client=place.client)
    assert (statuses(report), report.cleanup) == (["succeeded", "failed"], "confirmed")
    assert [(each.id, each.state) for each in stacks_of(place.client, scratch)] == [(report.stack_id, "failed")]


@only_local
def test_a_stack_that_lost_its_service_is_replaced_and_one_can_be_kept(place, scratch):
    class Dying(Watcher):
        def began(self, step):
            if step.name == "upload":
                place.client.connect(stacks_of(place.client, scratch)[0].services["app"].sandbox.id).stop()
                raise Killed

    file = with_stack(scratch, {"db": QUICK, "app": QUICK}, "echo kept > out", cleanup="stop")
    with pytest.raises(Killed):
        run_task(file, scratch / "run", client=place.client, watcher=Dying())
    report = resume_task(scratch / "run", client=place.client)
    assert (report.outcome, report.cleanup) == ("succeeded", "not_started"), report.summary
    assert [each.state for each in stacks_of(place.client, scratch)] == ["stopped", "stopped"]
    for attempt in report.sandboxes:
        place.client.stacks.connect(attempt.stack_id).down()
    assert resume_task(scratch / "run", client=place.client).cleanup == "confirmed"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sandbox": {"image": "busybox:1"}}, "sandbox.image cannot go with compose; describe each service"),
        ({"sandbox": {"inherit_auth": True}}, "sandbox.inherit_auth cannot go with compose; a stack has no such"),
        ({"stages": [{"name": "s", "run": "true", "allow": "a.invalid"}]}, "cannot have a network of its own"),
        ({"compose": "stack/compose.yaml"}, "name the service"),
        ({"compose": COMPOSE | {"service": "ap"}}, "starts no service 'ap'; did you mean"),
        ({"compose": COMPOSE | {"file": "stack/compose.yml"}}, "did you mean 'compose.yaml'"),
    ],
)
def test_what_cannot_go_with_compose_is_refused_before_a_server_is_asked(scratch, keys, message):
    assert message in refusal(plan.load, with_stack(scratch, {"app": IDLE}, "true", **keys)).message
