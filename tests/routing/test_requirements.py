"""What a job needs, and what a backend's own policy allows, decide where it runs."""

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sandyard import SandyardError
from sandyard.tasks import check_task
from sandyard.testing.images import image_of
from sandyard.testing.target import eventually
from support.harness import refusal
from support.images import ARCH, layer

PRICE = {"per_hour": "1", "unit": "USD"}


def placed(client, **request):
    """Return the backend of a create, which its dry run has foretold."""
    plan = client.dry_run(**request)
    with client.create(**request) as box:
        assert (box.latest.backend, box.latest.ttl) == (plan.backend, plan.ttl)
    return plan.backend


def test_a_ttl_goes_to_a_backend_that_lasts_as_long(own):
    own.fleet(own.faulty("brief", priority=1, claims={"max_lifetime": 600}), own.faulty("lasting"))
    assert [placed(own.client, ttl=ttl) for ttl in ("10m", "11m")] == ["brief", "lasting"]
    assert (placed(own.client), own.client.dry_run().ttl) == ("brief", 600)
    error = refusal(own.client.create, ttl="2h", backend="brief")
    assert (error.code, error.effect) == ("UNSUPPORTED", "none")
    assert "has a max_lifetime of 10m, and the ttl is 2h" in error.message
    assert "longest life" in own.cli("backends").stdout


def test_needs_choose_a_backend_and_add_to_those_of_a_class(own):
    plain = own.faulty("plain", priority=2, claims={"terminals": False, "interactive": False})
    streams = own.faulty("streams", priority=1, claims={"terminals": False})
    own.fleet(plain, streams, own.faulty("terminals"), more='[classes.live]\nneeds = "streaming"')
    assert placed(own.client, needs=["stop", "pause"]) == "plain"
    assert placed(own.client, needs="streaming") == placed(own.client, environment_class="live") == "streams"
    assert placed(own.client, environment_class="live", needs=["terminal"]) == "terminals"
    assert "plain does not offer snapshots" in refusal(own.client.create, needs=["snapshots"]).message
    assert "'terminal'" in refusal(own.client.create, needs=["terminals"]).message
    assert own.json("create", "--need", "terminal", "--dry-run")[1]["data"]["backend"] == "terminals"


def test_a_need_is_met_only_by_what_this_sandbox_would_have(own):
    error = refusal(own.client.create, needs=["resize"])
    assert error.code == "UNSUPPORTED"
    assert "does not offer resize" in error.message


def test_a_task_that_changes_its_network_goes_to_a_backend_that_can(own):
    own.fleet(own.faulty("fixed", priority=1), more='[backends.local]\ndriver = "local"')
    task = {"name": "t", "deliverable": "x", "budget": "5m", "artifacts": [{"path": "out", "check": "true"}]}
    stage = {"name": "make", "run": "true"}
    for network, backend in (({}, "fixed"), ({"network": "none"}, "fixed"), ({"allow": ["a.example"]}, "local")):
        assert check_task(task | {"stages": [stage | network]}, client=own.client).route.backend == backend


def test_a_request_with_needs_gets_a_pooled_sandbox_whatever_labels_the_policy_requires(own):
    own.configure('[policy]\nrequire_task_id = true\nrequired_labels = ["team"]\n[pools.warm]\nsize = 1')
    eventually(lambda: own.client.pools()[0].ready)
    assert refusal(own.client.create, labels={"team": "a"}).subtype == "require_task_id"
    error = refusal(own.client.create, task_id="t", labels={"team": ""})
    assert (error.subtype, error.details["rule"]) == ("required_labels", "policy.required_labels")
    with own.client.create(task_id="t", labels={"team": "a"}, needs=["terminal"]) as box:
        assert box.latest.pool == "warm"
    assert own.client.doctor().ready


def test_a_preview_is_named_as_one(own):
    own.fleet(own.faulty("new", claims={"maturity": "preview"}), own.faulty("old", priority=-1))
    assert (own.client.dry_run().maturity, own.client.dry_run(backend="old").maturity) == ("preview", "supported")
    with own.client.create() as box, own.client.create(backend="old") as other:
        assert box.latest.maturity == "preview"
        for words in (["create", "--dry-run"], ["describe", box.id], ["describe", box.id, "--report"]):
            assert "assume hostile neighbours" in own.cli(*words).stdout, words
        assert "hostile" not in own.cli("describe", other.id, "--report").stdout


def test_a_backends_policy_holds_there_and_nowhere_else(served):
    own = served.own
    policy = {"tenants": ["acme", "hidden"], "max_ttl": "5m", "unless_approved": {"max_ttl": "2m"}}
    own.fleet(own.faulty("lab", priority=1, owner="platform team", policy=policy), own.faulty("common"))
    acme, other = served.client("acme"), served.client("other")
    assert [placed(acme, ttl=ttl) for ttl in ("1m", "6m")] == ["lab", "common"]
    assert (placed(acme), acme.dry_run().ttl) == ("lab", 120)
    assert [(each.outcome, each.rule) for each in other.dry_run().verdicts] == [
        ("barred", "backends.lab.policy.tenants"),
        ("chosen", None),
    ]
    assert refusal(acme.create, ttl="3m").details["rule"] == "backends.lab.policy.unless_approved.max_ttl"

    with acme.create(ttl="1m") as box:
        assert refusal(box.extend, "3m").code == "APPROVAL_REQUIRED"
        assert refusal(box.extend, "6m").details["rule"] == "backends.lab.policy.max_ttl"
        box.stop()
        assert refusal(box.resume, "6m").details["rule"] == "backends.lab.policy.max_ttl"

    shown = [client.backends()[0] for client in (own.client, acme, other)]
    assert [each.policy["tenants"] for each in shown] == [["acme", "hidden"], ["acme"], []]
    assert {each.owner for each in shown} == {"platform team"}
    assert "platform team" in own.cli("backends").stdout


def test_a_backends_policy_bounds_networks_brokered_hosts_and_images(served, monkeypatch):
    rules = 'egress = ["a.example"]\nimages = ["python:3.*"]'
    served.own.configure(f'[backends.local]\ndriver = "local"\n[backends.local.policy]\n{rules}')
    client = served.client()
    with client.create(allow=["a.example"]) as box:
        assert refusal(box.network.set, allow=["b.example"]).details["rule"] == "backends.local.policy.egress"
        assert refusal(client.images.commit, box.id, "python:3.99").details["rule"] == "backends.local.policy.images"
    monkeypatch.setenv("TOKEN", "value")
    served.client(role="admin").secrets.set("TOKEN", host="b.example")
    assert refusal(client.create, secrets=["TOKEN"]).details["rule"] == "backends.local.policy.egress"
    assert refusal(client.create, image="127.0.0.1:1/other").details["rule"] == "backends.local.policy.images"


@pytest.mark.parametrize("table", ["policy", "policy.unless_approved"])
def test_a_brokered_secret_is_no_way_around_a_backends_egress(served, monkeypatch, table):
    served.own.configure(f'[backends.local]\ndriver = "local"\n[backends.local.{table}]\negress = ["a.example"]')
    client, rule = served.client(), f"backends.local.{table}.egress"
    monkeypatch.setenv("TOKEN", "value")
    client.secrets.set("TOKEN", host="a.example")
    with client.create(secrets=["TOKEN"]):
        assert refusal(client.secrets.set, "TOKEN", host="b.example").details["rule"] == rule
    client.secrets.set("TOKEN", host="b.example")
    assert refusal(client.create, secrets=["TOKEN"]).details["rule"] == rule


def test_a_volume_is_not_made_on_a_backend_that_is_closed_to_its_tenant(own):
    closed = '[backends.closed]\ndriver = "local"\npriority = 1\npolicy = { tenants = [] }\n'
    own.configure(closed + '[backends.open]\ndriver = "local"')
    assert own.client.volumes.create("work").backend == "open"
    assert refusal(own.client.volumes.create, "more", backend="closed").subtype == "tenants"


def test_a_tenants_dataset_and_image_are_not_sent_ahead_to_a_backend_that_is_closed_to_it(own, scratch):
    (scratch / "data").mkdir()
    (scratch / "data/file").write_text("only ours")
    own.configure('[backends.closed]\ndriver = "local"\npolicy = { tenants = [] }\n')
    own.client.datasets.create("ours", scratch / "data")
    own.client.images.import_(image_of([layer("ours")], ARCH), "ours:1")
    own.client.stop_server()
    assert [path for path in own.home.glob("local/**/*") if path.is_file() and b"ours" in path.read_bytes()] == []


def test_a_backend_with_fixed_sizes_gets_only_those_and_quotas_count_the_whole_machine(own):
    def size(cpus, memory, template="base"):
        return {
            "template": template,
            "cpus": {"least": cpus, "most": cpus},
            "memory": {"least": memory, "most": memory},
        }

    claims = {"max_limits": {"cpus": 4, "memory": 8 << 30, "disk": 40 << 30}}
    claims |= {"sizes": [size(1, 2 << 30), size(4, 8 << 30), size(4, 8 << 30, "large")]}
    claims |= {"templates": ["base", "large"], "default_limits": {"cpus": 1, "memory": 2 << 30}}
    claims |= {"disk_sizes": {"least": 30 << 30, "most": 40 << 30, "step": 1 << 30}}
    own.fleet(own.faulty("sized", claims=claims), more="[tenants.default]\nmax_memory = '4G'")
    for call in (own.client.dry_run, own.client.create):
        assert "only cpus 1 with memory 2 GiB or cpus 4 with" in refusal(call, cpus=1, memory="8G").message
        assert "only 30 GiB to 40 GiB in steps of 1 GiB" in refusal(call, cpus=1, disk="1G").message
        assert refusal(call, cpus=4).code == refusal(call, template="large").code == "QUOTA_EXCEEDED"
    assert own.client.dry_run(cpus=1, disk="31G").backend == "sized"
    assert own.client.dry_run(memory="3G", limits="best_effort").backend == "sized"


def test_a_resume_keeps_to_its_backends_max_lifetime(own):
    own.fleet(own.faulty("brief", claims={"max_lifetime": 3600}))
    with own.client.create() as box:
        box.stop()
        assert "has a max_lifetime of 1h, and the ttl is 2h" in refusal(box.resume, "2h").message
        assert box.resume("1h").usable


def test_a_builds_steps_keep_to_a_backends_max_ttl_unless_their_timeout_is_stated(own, scratch):
    own.configure('[backends.paid]\ndriver = "local"\nprice = { per_hour = "6", unit = "USD" }\npolicy.max_ttl = "30m"')
    (scratch / "Dockerfile").write_text("FROM base:1\nRUN true\n")
    assert own.client.images.dry_run_build(scratch, "built:1").max_cost.amount == "3"
    assert refusal(own.client.images.dry_run_build, scratch, "built:1", step_timeout="1h").subtype == "max_ttl"


def test_a_mistyped_rule_of_a_backend_is_named(own):
    own.configure('[backends.local]\ndriver = "local"\n[backends.local.policy]\ntenant = ["a"]')
    assert "did you mean 'tenants'" in refusal(own.client.create).message


def some_of(**choices):
    """Draw a table with few of these keys, since one with many is nearly always refused."""
    pairs = [(key, value) for key, values in choices.items() for value in values]
    return st.lists(st.sampled_from(pairs), max_size=3).map(dict)


RULES = some_of(max_ttl=["10m", "2h"], billable=[False], networks=[["none"]], require_task_id=[True])
BACKENDS = st.tuples(
    some_of(priority=[1], price=[PRICE], max_sandboxes=[0, 1], region=["eu"]),
    some_of(isolation=["vm"], max_lifetime=[300, 3600], terminals=[False], networks=[["none", "open"]]),
    some_of(tenants=[[], ["default"]], max_ttl=["20m"], unless_approved=[{"tenants": []}, {"max_ttl": "1m"}]),
)
REQUESTS = some_of(
    ttl=["1m", "30m", "3h"],
    needs=[["terminal"], ["stop"]],
    isolation=["vm"],
    fallback_class=["container"],
    network=["open"],
    region=["eu"],
    task_id=["t"],
    queue_timeout=["1m"],
    name=["taken"],
)
QUOTAS = some_of(max_sandboxes=[1, 2], max_runtime=["1h"])


def table(name, keys):
    return f"[{name}]\n" + "".join(f"{key} = {str(value).lower()}\n".replace("'", '"') for key, value in keys.items())


@pytest.mark.timeout(300)
def test_a_dry_run_decides_as_the_create_that_follows_it(own):
    own.fleet(own.faulty("first"))
    own.client.create(name="taken", ttl="10m")
    outcomes = set()

    @settings(max_examples=120, suppress_health_check=list(HealthCheck))
    @given(st.lists(BACKENDS, min_size=1, max_size=2), RULES, RULES, QUOTAS, REQUESTS)
    @example([({"price": PRICE}, {}, {})], {}, {"billable": False}, {}, {})
    @example([({"max_sandboxes": 1}, {}, {})], {}, {}, {}, {"queue_timeout": "1m"})
    @example([({}, {}, {})], {}, {}, {"max_sandboxes": 1}, {})
    def agree(backends, rules, unless_approved, quota, request):
        fleet = [
            own.faulty(name, claims=claims, policy=policy, **terms)
            for name, (terms, claims, policy) in zip(("first", "second"), backends, strict=False)
        ]
        tables = {"policy": rules, "policy.unless_approved": unless_approved, "tenants.default": quota}
        own.fleet(*fleet, more="".join(table(name, keys) for name, keys in tables.items()))
        try:
            plan = own.client.dry_run(**request)
        except SandyardError as foretold:
            error = refusal(own.client.create, confirm=True, **request)
            assert (error.code, error.subtype, error.effect) == (foretold.code, foretold.subtype, "none")
            outcomes.add(error.code)
            return
        if plan.needs_confirmation:
            assert refusal(own.client.create, **request).code == "CONFIRMATION_REQUIRED"
            outcomes.add("CONFIRMATION_REQUIRED")
        if plan.needs_approval:
            assert refusal(own.client.create, confirm=True, **request).details["rule"] == ", ".join(plan.needs_approval)
            outcomes.add("APPROVAL_REQUIRED")
            return
        with own.client.create(confirm=plan.needs_confirmation, wait=False, **request) as box:
            info = box.wait_ready() if plan.backend else box.latest
            assert (info.backend, info.fallback) == (plan.backend, plan.fallback)
            assert not plan.backend or (info.ttl, info.billable) == (plan.ttl, plan.billable)
            outcomes.add("placed" if plan.backend else "queued")

    agree()
    refusals = "CONFIRMATION_REQUIRED", "APPROVAL_REQUIRED", "POLICY_DENIED", "QUOTA_EXCEEDED", "UNSUPPORTED"
    assert outcomes >= {"placed", "queued", *refusals}
