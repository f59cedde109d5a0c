"""Which backend gets a request, and why."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandyard import SandyardError
from sandyard.testing.target import eventually

VM = {"isolation": "vm"}


def price(amount, unit="USD"):
    return {"per_hour": amount, "unit": unit}


def refused(own, **request):
    """The same error with and without a dry run, and no record."""
    errors = []
    for call in (own.client.dry_run, own.client.create):
        with pytest.raises(SandyardError) as raised:
            call(**request)
        errors.append((raised.value.code, raised.value.message, raised.value.effect))
    assert errors[0] == errors[1]
    assert raised.value.effect == "none"
    return raised.value


def test_priority_comes_before_price_and_an_unknown_price_is_not_zero(own):
    own.fleet(
        own.faulty("unknown", billable=True),
        own.faulty("dear", price=price("10")),
        own.faulty("cheap", price=price("9.5")),
        own.faulty("free"),
        own.faulty("preferred", priority=1, price=price("99")),
        own.faulty("shunned", priority=-1),
    )
    order = ["preferred", "free", "cheap", "dear", "unknown", "shunned"]
    assert [backend.name for backend in own.client.backends()] == order
    plan = own.client.dry_run()
    assert ([verdict.backend for verdict in plan.verdicts], plan.backend, plan.cost_class) == (order, "preferred", "L4")


def test_a_request_goes_where_each_requirement_holds(own):
    own.fleet(
        own.faulty("plain", priority=1, claims={"placement": "hosted"}),
        own.faulty("vm", claims=VM | {"placement": "hosted"}),
        own.faulty("ours"),
        own.faulty("gpu", claims={"max_gpus": 2}),
        own.faulty("eu", region="eu"),
        own.faulty("arm", claims={"arch": "riscv64"}),
        own.faulty("online", claims={"networks": ["none", "open"]}),
        own.faulty("large", claims={"max_limits": {"memory": 1 << 40}}),
    )
    for request, backend in [
        ({}, "plain"),
        ({"isolation": "user-kernel"}, "vm"),
        ({"placement": "private"}, "ours"),
        ({"gpus": 2}, "gpu"),
        ({"region": "eu"}, "eu"),
        ({"arch": "riscv64"}, "arm"),
        ({"network": "open"}, "online"),
        ({"memory": "512G"}, "large"),
        ({"memory": "512G", "limits": "best_effort"}, "plain"),
        ({"backend": "gpu"}, "gpu"),
    ]:
        with own.client.create(**request) as box:
            assert box.latest.backend == own.client.dry_run(**request).backend == backend, request


def test_a_refusal_says_what_each_backend_misses(own):
    small, vm = own.fleet(own.faulty("small", claims={"max_gpus": 1}), own.faulty("vm", claims=VM))
    error = refused(own, isolation="vm", gpus=2)
    assert error.code == "UNSUPPORTED"
    assert error.details["backends"] == {
        "small": "has isolation container, not vm and has 1 GPUs, not 2",
        "vm": "has 0 GPUs, not 2",
    }
    assert (own.client.list(include_ended=True), small.calls("create"), vm.calls("create")) == ([], [], [])
    assert "did you mean 'small'" in refused(own, backend="smal").message


def test_a_dry_run_shows_the_reasons_and_changes_nothing(own):
    backends = own.fleet(own.faulty("plain"), own.faulty("vm", claims=VM))
    shown = own.cli("run", "--isolation", "vm", "--dry-run", "--", "true").stdout
    assert ("would run on vm" in shown, "has isolation container, not vm" in shown) == (True, True)
    code, envelope = own.json("create", "--dry-run", "--request-id", "unused")
    assert (code, [verdict["outcome"] for verdict in envelope["data"]["verdicts"]]) == (0, ["chosen", "eligible"])
    assert (own.client.list(include_ended=True), [backend.calls("create") for backend in backends]) == ([], [[], []])


def test_a_class_stands_for_requirements_that_a_request_can_only_tighten(own):
    classes = '[classes.runner]\nisolation = "user-kernel"\nregion = "eu"\n'
    own.fleet(
        own.faulty("plain", region="eu"),
        own.faulty("gvisor", region="eu", claims={"isolation": "user-kernel"}),
        own.faulty("vm", region="eu", claims=VM),
        more=classes,
    )
    for isolation, backend in [(None, "gvisor"), ("container", "gvisor"), ("vm", "vm")]:
        assert own.client.dry_run(environment_class="runner", isolation=isolation).backend == backend
    assert "leave one of them out" in refused(own, environment_class="runner", region="us").message
    assert "did you mean 'runner'" in refused(own, environment_class="runer").message


def test_a_weaker_class_is_used_only_on_request_and_is_reported(own):
    own.fleet(own.faulty("plain"), own.faulty("vm", claims=VM, max_sandboxes=1))
    arguments = "create", "--isolation", "vm", "--fallback-class", "container"
    _, first = own.json(*arguments)
    assert (first["data"]["backend"], first["data"]["fallback"], first["notice"]) == ("vm", False, {})
    assert refused(own, isolation="vm").subtype == "capacity_unavailable"
    _, second = own.json(*arguments)
    assert (second["data"]["isolation"], second["data"]["fallback"]) == ("container", True)
    assert "fallback" in second["notice"]
    assert any("fallback class" in event.message for event in own.client.events(second["data"]["sandbox_id"]))


def test_the_host_driver_needs_both_the_operator_and_the_caller(own):
    assert own.client.dry_run(isolation="none").isolation == "container"
    own.configure('[backends.here]\ndriver = "host"')
    assert refused(own).code == refused(own, isolation="none", network="none").code == "UNSUPPORTED"
    own.configure('[backends.local]\ndriver = "local"\n[backends.here]\ndriver = "host"')
    assert [own.client.dry_run(isolation=kind).backend for kind in (None, "none")] == ["local", "here"]


@pytest.mark.parametrize("fault", ["full", "down"])
def test_a_backend_that_made_nothing_is_passed_over(own, fault):
    first, second = own.fleet(own.faulty("first"), own.faulty("second"))
    first.next("create", fault)
    with own.client.create() as box:
        assert (box.latest.backend, first.sandboxes(), second.sandboxes()) == ("second", [], [box.id])
        assert box.exec("echo ok").stdout == "ok\n"
        assert any("first" in event.message and "taken back" not in event.message for event in box.events()[2:])


@pytest.mark.parametrize(("fault", "cleanup"), [("fail", "confirmed"), ("lose", "confirmed"), ("silent", "unknown")])
def test_no_other_backend_is_tried_once_something_may_have_been_made(own, fault, cleanup):
    first, second = own.fleet(own.faulty("first"), own.faulty("second"))
    first.next("create", fault)
    with pytest.raises(SandyardError) as raised:
        own.client.create()
    info = own.client.connect(raised.value.sandbox_id).latest
    assert (info.state, info.failure.category, info.cleanup) == ("failed", "infrastructure_error", cleanup)
    assert (first.sandboxes(), second.calls("create")) == ([], [])


def test_the_last_failure_keeps_its_category_and_the_backends_own_words(own):
    first, second = own.fleet(own.faulty("first"), own.faulty("second"))
    first.next("create", "down")
    second.next("create", "full")
    with pytest.raises(SandyardError, match=r"first does not work.*second is full") as raised:
        own.client.create()
    assert raised.value.subtype == "capacity_unavailable"
    assert raised.value.details["failure"]["native"] == {"said": "full"}


def test_a_backend_that_is_down_is_named_with_its_remedy(own):
    [only] = own.fleet(own.faulty("only"))
    only.set_healthy(False)
    error = refused(own)
    assert (error.code, error.hint.command) == ("UNAVAILABLE", "turn it on")
    assert own.client.backends()[0].capabilities.health == "down"
    queued = own.client.create(queue_timeout=60, wait=False)
    only.set_healthy(True)
    assert queued.wait_ready().backend == "only"


def test_the_queue_serves_those_who_came_first_and_lets_nobody_push_in(own):
    own.fleet(own.faulty("only", max_sandboxes=1))
    holder = own.client.create()
    queue = [own.client.create(queue_timeout=120, wait=False) for _ in range(5)]
    assert queue.pop(2).delete().cleanup == "confirmed"
    own.kill_server()
    while queue:
        assert [box.info().state for box in queue] == ["requested"] * len(queue)
        holder.delete()
        with pytest.raises(SandyardError, match="is full"):
            own.client.create()
        (holder := queue.pop(0)).wait_ready()


def test_one_who_waits_for_one_backend_does_not_block_another(own):
    own.fleet(own.faulty("plain", max_sandboxes=1), own.faulty("vm", claims=VM, max_sandboxes=0))
    own.client.create(isolation="vm", queue_timeout=120, wait=False)
    assert own.client.create().latest.backend == "plain"


def test_a_crowd_never_overfills_a_backend(own):
    [only] = own.fleet(own.faulty("only", max_sandboxes=2))

    def use(_):
        with own.client.create(queue_timeout=120):
            return len(only.sandboxes())

    with ThreadPoolExecutor(12) as pool:
        assert max(pool.map(use, range(24))) <= 2


def test_waiting_ends_at_the_queue_timeout(own):
    own.fleet(own.faulty("only", max_sandboxes=0))
    with pytest.raises(SandyardError, match=r"queue_timeout of 0\.3s: only is full") as raised:
        own.client.create(queue_timeout=0.3)
    box = own.client.connect(raised.value.sandbox_id)
    eventually(lambda: box.info().cleanup == "confirmed")
    assert box.latest.failure.category == "capacity_unavailable"


def test_a_sandbox_stays_with_its_backend_when_the_config_drops_that(own):
    [old] = own.fleet(own.faulty("old"))
    box = own.client.create()
    own.fleet(own.faulty("new"))
    own.kill_server()
    assert (box.exec("echo ok").stdout, box.delete().cleanup, old.sandboxes()) == ("ok\n", "confirmed", [])


def test_a_queued_request_keeps_to_its_own_callers_config(own, scratch):
    own.fleet(own.faulty("mine", max_sandboxes=1))
    (scratch / "other.toml").write_text((theirs := own.faulty("theirs")).table)
    holder, queued = own.client.create(), own.client.create(queue_timeout=60, wait=False)
    for _ in range(2):
        assert own.cli("run", "--", "true", env={"SANDYARD_CONFIG": str(scratch / "other.toml")}).returncode == 0
        own.kill_server()
    holder.delete()
    assert (queued.wait_ready().backend, queued.id in theirs.calls("create")) == ("mine", False)


def test_a_fallback_gives_up_no_more_than_it_must(own):
    more = (
        '[backends.here]\ndriver = "host"\npriority = 1\nregion = "eu"\n[classes.eu]\nisolation = "vm"\nregion = "eu"'
    )
    own.fleet(own.faulty("us", region="us"), own.faulty("eu", region="eu"), more=more)
    assert [
        own.client.dry_run(environment_class="eu", fallback_class=name).backend for name in ("container", "none")
    ] == ["eu", "eu"]
