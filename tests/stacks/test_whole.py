"""A stack is one thing: it starts whole or leaves nothing, and ends together."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx2
import pytest

from sandyard import AsyncStack, Client
from sandyard.testing.target import eventually
from support.engines import busybox_root
from support.harness import cgroups_of, listens, refusal
from support.stacks import IDLE, compose_file, web

PAIR = {"a": IDLE, "b": IDLE}
only_local = pytest.mark.parametrize("place", ["local"], indirect=True)


def assert_gone(client, info):
    info = eventually(lambda: (now := client.stacks.connect(info.id).latest).cleanup == "confirmed" and now)
    for service in info.services.values():
        assert service.sandbox.state.final and not cgroups_of(service.sandbox.id)
    return info


def test_a_service_that_fails_to_start_leaves_nothing(place, scratch):
    failing = {**IDLE, "command": ["sh", "-c", "echo no table >&2; exit 3"]}
    waiting = {**IDLE, "depends_on": {"seed": {"condition": "service_completed_successfully"}}}
    path = compose_file(scratch, services={"web": web("up"), "seed": failing, "app": waiting})
    error = refusal(place.client.stacks.up, path)
    assert "seed" in error.message and "no table" in error.message
    assert assert_gone(place.client, place.client.stacks.list(include_ended=True)[0]).state == "failed"
    assert not place.client.list()


def test_a_crash_between_two_starts_leaves_nothing_or_everything(place, scratch):
    check = {"test": "test -e /go", "interval": "100ms", "retries": 1000}
    first = {**IDLE, "command": ["sh", "-c", "echo run >>/runs; sleep 2; touch /go; exec sleep 600"]}
    second = {**IDLE, "depends_on": {"first": {"condition": "service_healthy"}}}
    path = compose_file(scratch, services={"first": {**first, "healthcheck": check}, "second": second})
    with ThreadPoolExecutor(1) as pool, Client(home=place.home) as client:
        coming = pool.submit(client.stacks.up, path)
        [info] = eventually(place.client.stacks.list)
        eventually(place.client.connect(info.services["first"].sandbox.id).processes)
        place.kill_server()
        failure = coming.exception(60)
        if not failure:
            with coming.result() as stack:
                assert stack["second"].exec("ping -c1 -W5 first").ok
                assert stack["first"].exec("cat /runs").stdout == "run\n"
    assert assert_gone(place.client, info).state == ("failed" if failure else "deleted")


def test_a_stack_is_admitted_as_a_whole(own, scratch):
    own.client.images.import_([busybox_root()], "busybox:1")
    own.configure('[tenants."*"]\nmax_sandboxes = 1\n')
    assert refusal(own.client.stacks.up, compose_file(scratch / "pair", services=PAIR)).code == "QUOTA_EXCEEDED"
    assert not own.client.list(include_ended=True)


@only_local
def test_one_request_id_makes_one_stack_whose_services_end_together(place, scratch):
    path = compose_file(scratch, services=PAIR)
    with place.client.stacks.up(path, request_id="one-stack") as stack:
        assert place.client.stacks.up(path, request_id="one-stack").id == stack.id
        assert refusal(stack["a"].delete).subtype == "part_of_stack"
        stack.extend("2h")
        assert {box.latest.expires_at for box in stack.values()} == {stack.latest.expires_at}
    assert assert_gone(place.client, stack.latest).state == "deleted"


@only_local
def test_a_stack_has_one_ttl(place, scratch):
    stack = place.client.stacks.up(compose_file(scratch, services=PAIR), ttl=3)
    assert assert_gone(place.client, stack.latest).state == "expired"


@only_local
def test_a_service_that_is_stopped_alone_keeps_no_clock_of_its_own(place, scratch):
    with place.client.stacks.up(compose_file(scratch, services=PAIR), ttl=60, retain=1) as stack:
        first = stack["a"].stop().retained_until
        stack.extend("2h")
        eventually(lambda: stack["a"].info().retained_until > first)
        assert abs(stack["a"].resume().expires_at - stack["b"].info().expires_at) < timedelta(seconds=30)
        stack["b"].pause()
        assert all(each.sandbox.usable for each in stack.resume().services.values())
        assert refusal(stack["a"].fork).subtype == "part_of_stack"


@only_local
def test_a_repeated_request_finds_its_stack_and_its_ports(place, scratch):
    path = compose_file(scratch, services={"web": web("page", ports=["80"])})
    with place.client.stacks.up(path, request_id="with-ports") as stack:
        assert place.client.stacks.up(path, request_id="with-ports").port("web", 80) == stack.port("web", 80)
        stack.close()
        with place.client.stacks.up(path, request_id="with-ports") as again:
            assert httpx2.get(f"http://127.0.0.1:{again.port('web', 80)}/", trust_env=False).text == "page\n"


@only_local
@pytest.mark.anyio
async def test_a_stack_comes_up_in_async_code(place, scratch, monkeypatch):
    monkeypatch.setenv("SANDYARD_HOME", str(place.home))
    async with AsyncStack.up(compose_file(scratch, services=PAIR)) as stack:
        assert (await stack["a"].exec("ping -c1 -W5 b")).ok
    assert stack.latest.cleanup == "confirmed"


@only_local
def test_the_command_line_runs_a_project_from_up_to_down(place, scratch):
    app = {**IDLE, "command": ["sh", "-c", "echo started; exec sleep 600"]}
    compose_file(scratch, services={"web": web("page", ports=["80"]), "app": app})

    def compose(*arguments):
        done = place.cli("compose", *arguments, cwd=scratch)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert set(json.loads(compose("config"))["services"]) == {"web", "app"}
    port = int(compose("up").partition("127.0.0.1:")[2].partition("->")[0])
    eventually(lambda: "started" in compose("logs", "app"))
    assert httpx2.get(f"http://127.0.0.1:{port}/", trust_env=False).text == "page\n"
    assert f"{port}->80" in compose("ps")
    assert compose("exec", "app", "--", "wget", "-qO-", "web") == "page\n"
    compose("stop")
    eventually(lambda: not listens(port))
    compose("start")
    assert httpx2.get(f"http://127.0.0.1:{port}/", trust_env=False).text == "page\n"
    assert "nothing is left" in compose("down")
    eventually(lambda: not listens(port))
