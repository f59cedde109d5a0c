"""Policy, approval, readiness and confirmation. Most backends here only claim what they offer."""

import os
import pty
import shlex
import tarfile
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import pytest

from sandyard import Client
from sandyard.model.image import Reference
from sandyard.server.control.admission.policy import image_matches
from sandyard.testing.images import image_of
from sandyard.testing.target import eventually
from support.harness import refusal
from support.images import ARCH, layer
from support.tasks import saved, task

PRICE = {"per_hour": "0.06", "unit": "USD"}


@pytest.mark.parametrize(
    ("pattern", "allowed", "others"),
    [
        ("python", "python:3.12 docker.io/library/python", "python2 evil/python evil.io/python"),
        ("python:3.*", "python:3.12-slim", f"python:2.7 python python:3.1@sha256:{'0' * 64}"),
        ("py*", "python pypy", "pyevil/x py.evil.io/x"),
        ("ghcr.io/acme/*", "ghcr.io/acme/a ghcr.io/acme/a/b:1", "ghcr.io/acme ghcr.io/acme2/a evil.io/ghcr.io/acme/a"),
        ("*.acme.io/app", "eu.acme.io/app:1", "evil.io/x.acme.io/app acme.io/app eu.acme.io:1/app"),
        ("localhost:5000/*", "localhost:5000/a:1", "localhost:5001/a localhost/a"),
        (f"a@sha256:{'0' * 64}", f"a@sha256:{'0' * 64}", f"a a@sha256:{'1' * 64}"),
        ("*", "a evil.io/b", ""),
    ],
)
def test_image_patterns(pattern, allowed, others):
    names = allowed.split() + others.split()
    assert [name for name in names if image_matches(pattern, Reference.parse(name))] == allowed.split()


def test_each_rule_denies_before_any_backend_is_called_and_is_named_in_an_event(served):
    own = served.own
    able = {"images": True, "networks": ["none", "open"], "max_gpus": 4}
    backends = own.fleet(
        own.faulty("us", region="us", claims=able | {"isolation": "vm"}),
        own.faulty("eu", region="eu", claims=able),
        more="""
            [classes.online]
            network = "open"
            [policy]
            max_ttl = "10m"
            images = ["localhost:1/good"]
            [tenants.acme.policy]
            max_ttl = "1h"
            networks = ["none"]
            regions = ["eu"]
            max_gpus = 1
            [tenants.strict.policy]
            min_isolation = "vm"
        """,
    )
    acme, strict = served.client(owner="bot"), served.client("strict")
    for client, request, rule in [
        (acme, {"ttl": "15m"}, "policy.max_ttl"),
        (acme, {"image": "localhost:1/bad"}, "policy.images"),
        (acme, {"environment_class": "online"}, "tenants.acme.policy.networks"),
        (acme, {"region": "us"}, "tenants.acme.policy.regions"),
        (acme, {"isolation": "vm"}, "tenants.acme.policy.regions"),
        (acme, {"gpus": 2}, "tenants.acme.policy.max_gpus"),
        (acme, {"backend": "eu"}, "policy.pin_backend"),
        (acme, {"arch": "other", "fallback_class": "online"}, None),
        (strict, {"region": "eu"}, "tenants.strict.policy.min_isolation"),
    ]:
        errors = [refusal(call, task_id="t", **request) for call in (client.dry_run, client.create)]
        assert [error.details.get("rule") for error in errors] == [rule] * 2, errors[0]
        if rule:
            event = client.events(task_id="t")[-1]
            assert (errors[1].code, errors[1].effect, rule in errors[1].message) == ("POLICY_DENIED", "none", True)
            assert (event.policy_decision, event.policy_rule, event.request_id) == (
                "denied",
                rule,
                errors[1].request_id,
            )
    assert [backend.calls("create") for backend in backends] == [[], []]
    assert (len(acme.events()), {event.owner for event in acme.events()}) == (7, {"bot"})
    assert refusal(acme.images.pull, "localhost:1/bad").details["rule"] == "policy.images"
    assert "only an admin" in refusal(acme.images.import_, BytesIO(), "localhost:1/good").message

    box = acme.create()
    assert (box.latest.backend, (box.latest.expires_at - box.latest.ready_at).total_seconds()) == ("eu", 600)
    assert (box.events()[0].policy_decision, "policy.max_ttl" in box.events()[0].policy_rule) == ("allowed", True)
    assert served.client(role="admin").create(backend="eu").latest.usable
    assert own.cli("run", "--timeout", "1m", "--", "true", env=served.env(acme)).returncode == 0


def test_the_longest_lifetime_holds_across_extend_pause_and_stop(own):
    own.fleet(own.faulty("b"), more='[policy]\nmax_ttl = "10m"')
    box = own.client.create(ttl="5m")
    box.extend("9m")
    assert refusal(box.extend, "10m").subtype == "max_ttl"
    for halt in (box.pause, box.stop):
        halt()
        assert refusal(box.resume, "10m").subtype == "max_ttl"
    assert box.resume().usable
    decisions = [event.policy_decision for event in box.events() if event.type == "admission"]
    assert decisions == ["allowed", "denied", "denied", "denied", "allowed"]


def test_a_key_gets_no_sandbox_without_isolation_unless_the_policy_says_so(served):
    served.own.configure('[backends.bare]\ndriver = "host"\n[tenants.trusted.policy]\nmin_isolation = "none"')
    assert refusal(served.client(role="admin").create, isolation="none").subtype == "min_isolation"
    assert served.client("trusted").create(isolation="none").latest.backend == "bare"


def test_an_approval_lets_that_exact_request_through_once(served):
    own = served.own
    [backend] = own.fleet(own.faulty("b"), more='[policy.unless_approved]\nmax_ttl = "1h"')
    agent, admin = served.client(owner="bot"), served.client(role="admin", owner="boss")
    request = {"ttl": "2h", "env": {"TOKEN": "hush"}, "request_id": "big"}
    assert (agent.dry_run(ttl="2h").needs_approval, admin.approvals.list()) == (["policy.unless_approved.max_ttl"], [])
    first, second = (refusal(agent.create, **request) for _ in range(2))
    assert (first.code, first.effect, first.info()) == ("APPROVAL_REQUIRED", "none", second.info())
    [asked] = admin.approvals.list()
    assert (asked.id, asked.request["ttl"], "hush" in asked.model_dump_json()) == (
        first.details["approval_id"],
        7200,
        False,
    )
    assert refusal(agent.approvals.approve, asked.id).code == "PERMISSION_DENIED"
    assert own.cli(*first.hint.command.split()[1:], env=served.env(admin)).returncode == 0

    for other in ({"ttl": "3h"}, {"env": {"TOKEN": "other"}}, {"request_id": "another"}):
        assert refusal(agent.create, **request | other).code == "APPROVAL_REQUIRED"
    assert refusal(served.client(owner="thief").create, **request).code == "APPROVAL_REQUIRED"
    with ThreadPoolExecutor(8) as pool:
        boxes = [*pool.map(lambda _: agent.create(**request), range(8))]
    assert (len({box.id for box in boxes}), len(backend.calls("create"))) == (1, 1)
    assert (agent.approvals.get(asked.id).status, refusal(admin.approvals.deny, asked.id).code) == ("used", "CONFLICT")
    story = [event.policy_decision for event in agent.events() if event.request_id == "big" and event.policy_decision]
    assert (story[:2], story[-1]) == (["approval_required", "approval_granted"], "approved")

    box = boxes[0]
    box.stop()
    box.resume()
    more = refusal(box.extend, "3h", request_id="more").details["approval_id"]
    admin.approvals.deny(more, note="too long")
    assert "boss denied this request (too long)" in refusal(box.extend, "3h", request_id="more").message
    admin.approvals.approve(more)
    assert box.extend("3h", request_id="more").usable


def test_a_billable_backend_needs_a_ready_tenant_and_doctor_says_who_can_mend_that(served):
    own = served.own
    [backend] = own.fleet(own.faulty("paid", price=PRICE), more="[tenants.acme]\nverified = true")
    error = refusal(served.client().create, confirm=True)
    assert (error.subtype, error.details["rule"]) == ("not_ready", "tenants.acme.billing_enrolled")
    backend.set_healthy(False)
    found = own.json("doctor", env=served.env(served.client(role="bootstrap")))[1]["data"]
    billing = [(c["name"], c["ok"], bool(c["mended_by"])) for c in found["checks"] if c["name"].startswith("billing")]
    assert (found["ready"], billing) == (
        False,
        [
            ("billing: verified", True, False),
            ("billing: billing_enrolled", False, True),
            ("billing: provider paid", False, True),
        ],
    )
    backend.set_healthy(True)
    assert (own.client.doctor().ready, backend.calls("create")) == (True, [])


def test_spending_is_confirmed_first(own, scratch):
    [backend] = own.fleet(own.faulty("paid", price=PRICE))
    create = "create", "--ttl", "30m", "--label", "a=b c", "--request-id", "spend"
    (code, first), (_, second) = own.json(*create), own.json(*create)
    error = first["error"]
    assert (code, error["code"], error["subtype"], error["effect"], first) == (
        10,
        "CONFIRMATION_REQUIRED",
        "billing_resource",
        "none",
        second,
    )
    plan = own.json(*create, "--dry-run")[1]["data"]
    assert (plan["price"], plan["max_cost"]["amount"], plan["needs_confirmation"]) == (PRICE, "0.03", True)
    file = saved(scratch, task("echo > out"))
    assert own.json("task", "run", file, "--out", scratch / "out")[0] == 10
    run = own.json("run", "--", "echo", "--yes")[1]["error"]["hint"]["command"]
    assert (backend.calls("create"), own.client.events(), (scratch / "out").exists()) == ([], [], False)

    made = own.json(*shlex.split(error["hint"]["command"])[1:])[1]["data"]
    assert own.json(*create)[1]["data"]["sandbox_id"] == made["sandbox_id"]
    assert own.json(*shlex.split(run)[1:])[1]["data"]["stdout"] == "--yes\n"
    report = own.json("task", "run", file, "--out", scratch / "out", "--yes")[1]["data"]
    assert (report["outcome"], report["cost"]["unit"], report["cost"]["settled"]) == ("succeeded", "USD", True)
    own.fleet(backend, more="[policy]\nconfirm_billable = false")
    assert own.client.create().latest.billable


@pytest.mark.parametrize(("answer", "code"), [(b"y\n", 0), (b"\n", 10)])
def test_at_a_terminal_it_asks(own, answer, code):
    own.fleet(own.faulty("paid", price=PRICE))
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    done = own.cli("create", capture_output=False, stdin=theirs, stderr=theirs, stdout=theirs)
    assert (done.returncode, b"at most 0.015 USD" in os.read(ours, 4096), len(own.client.list())) == (
        code,
        True,
        not code,
    )
    os.close(ours), os.close(theirs)


def test_no_failover_or_queue_leads_to_what_was_not_confirmed(own):
    free, cheap, dear = own.fleet(
        own.faulty("free", max_sandboxes=1),
        own.faulty("cheap", price=PRICE),
        own.faulty("dear", price=PRICE | {"per_hour": "9"}),
    )
    free.next("create", "down")
    assert "was not confirmed" in refusal(own.client.create).message
    own.client.create()
    assert refusal(own.client.create, queue_timeout=60).code == "CONFIRMATION_REQUIRED"
    cheap.next("create", "full")
    assert "was not confirmed" in refusal(own.client.create, confirm=True).message
    assert (len(cheap.calls("create")), dear.calls("create")) == (1, [])


def test_a_policy_that_tightens_holds_for_what_waits_in_the_queue(own):
    [backend] = own.fleet(own.faulty("b", max_sandboxes=1))
    first, waiting = own.client.create(), own.client.create(wait=False, queue_timeout=60)
    own.fleet(backend, more='[policy]\nmin_isolation = "vm"')
    first.delete()
    eventually(lambda: waiting.info().state.final)
    assert (waiting.latest.failure.category, len(backend.calls("create"))) == ("policy_denied", 1)


def test_a_task_that_needs_approval_goes_on_with_resume(own, scratch):
    own.configure('[policy.unless_approved]\nmax_ttl = "30s"')
    error = own.json("task", "run", saved(scratch, task("echo > out")), "--out", scratch / "out")[1]["error"]
    assert f"sandyard task resume {scratch}/out" in error["message"]
    own.client.approvals.approve(error["details"]["approval_id"])
    assert own.json("task", "resume", scratch / "out")[1]["data"]["outcome"] == "succeeded"


def test_a_digest_alone_gives_no_tenant_anothers_layer(own):
    def without_layer(archive):
        with (
            tarfile.open(fileobj=BytesIO(archive)) as whole,
            tarfile.open(fileobj=(rest := BytesIO()), mode="w") as tar,
        ):
            for member in whole:
                if b"hush" not in (data := whole.extractfile(member).read() if member.isfile() else b""):
                    tar.addfile(member, BytesIO(data))
        return BytesIO(rest.getvalue())

    archive = image_of([layer("hush")], ARCH).getvalue()
    own.client.images.import_(BytesIO(archive), "mine")
    assert own.client.images.import_(without_layer(archive), "again").layers == 1
    with Client(home=own.home, tenant="other") as other:
        assert refusal(other.images.import_, without_layer(archive), "stolen").subtype == "image_failure"
        assert other.images.import_(BytesIO(archive), "honest").layers == 1


def test_an_approval_holds_only_for_the_price_that_the_admin_saw(own):
    cheap, dear = own.fleet(
        own.faulty("cheap", price=PRICE, max_sandboxes=1),
        own.faulty("dear", price=PRICE | {"per_hour": "50"}),
        more="[policy]\nconfirm_billable = false\nunless_approved = { billable = false }",
    )
    for name in "abc":
        approval = own.client.approvals.approve(refusal(own.client.create, request_id=name).details["approval_id"])
    assert approval.request["max_cost"] == "0.015 USD"
    cheap.next("create", "full")
    assert "was not approved" in refusal(own.client.create, request_id="a").message
    own.client.create(request_id="b")
    assert (refusal(own.client.create, request_id="c").code, dear.calls("create")) == ("APPROVAL_REQUIRED", [])


def test_a_config_that_vanishes_lifts_no_limit(served):
    served.own.configure('[tenants."*"]\nmax_sandboxes = 0')
    client, file = served.client(), served.own.home / "config.toml"
    assert refusal(client.create).details["rule"] == 'tenants."*".max_sandboxes'
    for spoil in (lambda: file.write_text(""), file.unlink):
        spoil()
        assert refusal(client.create).subtype == "config"


def test_extend_and_resume_meet_the_config_as_it_is_now(own):
    [backend] = own.fleet(own.faulty("b", price=PRICE, region="eu"))
    up, stopped = (own.client.create(confirm=True) for _ in range(2))
    stopped.stop()
    own.fleet(backend, more="[tenants.default]\nmax_spend = { EUR = 1 }")
    assert "may spend only EUR" in refusal(up.extend, "1d").message
    moved = backend.table.replace("[backends.b]", "[backends.renamed]").replace('"eu"', '"us"')
    own.configure(moved + '[tenants."*".policy]\nregions = ["eu"]')
    assert refusal(stopped.resume).details["rule"] == 'tenants."*".policy.regions'


def test_a_plain_resume_needs_no_approval_and_a_key_counts_without_a_url(own):
    own.configure('[policy.unless_approved]\nmax_ttl = "30s"')
    box = own.client.create()
    box.stop()
    assert box.resume().usable
    key = own.client.keys.create(tenant="acme", role="bootstrap").key
    assert own.json("create", env={"SANDYARD_API_KEY": key})[1]["error"]["code"] == "PERMISSION_DENIED"
