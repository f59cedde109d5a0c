"""Nothing raises a cost, hands out a key or deletes for good without a yes."""

import os
import pty
import shlex

import pytest

from sandyard.tasks import resume_task, run_task
from sandyard.testing.images import image_of
from support.harness import refusal
from support.images import ARCH, layer

PRICE = {"per_hour": "3.6", "unit": "USD"}
PAID_LOCAL = '[backends.paid]\ndriver = "local"\nprice = { per_hour = "3.6", unit = "USD" }\n'


def approve_and_repeat(own, call, *arguments):
    """Return what the admin was shown."""
    error = refusal(call, *arguments, confirm=True)
    assert error.code == "APPROVAL_REQUIRED"
    approval = own.client.approvals.approve(error.details["approval_id"])
    call(*arguments, confirm=True, request_id=error.request_id)
    return approval.request


def test_more_time_on_a_billable_backend_needs_a_yes(own):
    own.fleet(own.faulty("paid", price=PRICE))
    with own.client.create(ttl="15m", confirm=True) as box:
        deadline = box.latest.expires_at
        assert box.extend("1m").expires_at == deadline
        box.pause()
        for call in (box.extend, box.resume):
            error = refusal(call, "20h")
            assert (error.code, error.effect) == ("CONFIRMATION_REQUIRED", "none")
            assert "at most 72 USD" in error.message
        assert box.resume().expires_at == deadline
        box.stop()
        assert refusal(box.resume, "20h").subtype == "billing_resource"
        assert box.resume().usable

        code, answer = own.json("extend", box.id, "20h")
        assert code == 10
        assert own.cli(*shlex.split(answer["error"]["hint"]["command"])[1:]).returncode == 0
        assert (box.info().expires_at - deadline).total_seconds() > 19 * 3600
        box.stop()
        assert [own.json("resume", box.id, "--ttl", "30h", *yes)[0] for yes in ([], ["--yes"])] == [10, 0]


@pytest.mark.parametrize(
    ("before", "now", "asks"),
    [
        ({}, {"price": PRICE}, True),
        ({"price": PRICE}, {"price": PRICE | {"per_hour": "4"}}, True),
        ({"price": PRICE}, {"billable": True}, True),
        ({"price": PRICE}, {"price": PRICE | {"per_hour": "1"}}, False),
        ({"billable": True}, {"price": PRICE}, False),
    ],
)
def test_a_resume_at_a_higher_price_needs_a_yes(own, before, now, asks):
    own.fleet(own.faulty("lab", **before))
    with own.client.create(confirm=True) as box:
        box.stop()
        own.fleet(own.faulty("lab", **now))
        if asks:
            assert refusal(box.resume).subtype == "billing_resource"
        assert box.resume(confirm=asks).usable


def test_a_higher_cost_is_approved_as_its_create_was(own):
    own.configure(PAID_LOCAL)
    with own.client.create(ttl="15m", confirm=True) as box:
        own.configure(PAID_LOCAL + "[policy.unless_approved]\nbillable = false")
        assert approve_and_repeat(own, box.extend, "1h")["max_cost"] == "3.6 USD"
        assert approve_and_repeat(own, box.extend, "2h")["max_cost"] == "7.2 USD"
        box.stop()
        assert approve_and_repeat(own, box.resume, "10h")["max_cost"] == "36 USD"
        assert own.client.images.dry_run_commit(box.id, "kept:1").needs_approval == ["policy.unless_approved.billable"]
        shown = approve_and_repeat(own, own.client.images.commit, box.id, "kept:1")
        assert shown == {"command": f"image commit {box.id} kept:1"}
        assert approve_and_repeat(own, box.snapshot) == {"command": f"snapshot create {box.id}"}


def test_a_policy_that_asks_for_no_confirmation_asks_for_none_later(own):
    own.configure(PAID_LOCAL + "[policy]\nconfirm_billable = false")
    with own.client.create() as box:
        assert box.extend("2h").usable
        assert own.client.images.commit(box.id, "kept:1").name == "kept:1"


def test_a_commit_and_a_build_have_dry_runs_and_a_billable_commit_needs_a_yes(own, scratch):
    own.configure(PAID_LOCAL)
    (scratch / "Dockerfile").write_text("FROM base:1\nRUN true\nENV A=1\nRUN true\n")
    with own.client.create(confirm=True) as box:
        events = own.client.events()
        plan = own.json("image", "commit", box.id, "kept:1", "--dry-run")[1]["data"]
        assert (plan["backend"], plan["needs_confirmation"]) == ("paid", True)
        said = own.cli("image", "build", scratch, "-t", "built:1", "--step-timeout", "10m", "--dry-run").stdout
        assert said == "built:1 would be made on paid; it has 2 RUN steps; it costs at most 1.2 USD; it needs --yes\n"
        assert (own.client.events(), own.client.images.list()) == (events, [])
        assert [own.json("image", "commit", box.id, "kept:1", *yes)[0] for yes in ([], ["--yes"])] == [10, 0]
    assert refusal(own.client.images.dry_run_commit, box.id, "kept:2").subtype == "sandbox_deleted"
    (scratch / "Dockerfile").write_text("FROM scratch\nENV A=1\n")
    assert own.client.images.dry_run_build(scratch, "built:1").backend is None
    (scratch / "Dockerfile").write_text("FROM scratch\nWRONG\n")
    assert "line 2" in refusal(own.client.images.dry_run_build, scratch, "built:1").message


def test_deleting_what_cannot_be_had_again_needs_a_yes(own, monkeypatch):
    made = own.client.images.import_(image_of([layer("ours")], ARCH), "ours:1")
    monkeypatch.setenv("TOKEN", "value")
    own.client.secrets.set("TOKEN")
    for words in (["image", "delete", "ours:1"], ["image", "delete", made.digest], ["secret", "delete", "TOKEN"]):
        code, answer = own.json(*words)
        assert (code, answer["error"]["subtype"]) == (10, "destructive"), words
    assert (len(own.client.images.list()), len(own.client.secrets.list())) == (1, 1)
    assert own.json("image", "delete", "ours:1", "--yes")[0] == own.json("secret", "delete", "TOKEN", "--yes")[0] == 0


def test_an_inherited_key_needs_a_yes_of_its_own_and_the_policy_can_forbid_it(own, scratch):
    code, answer = own.json("create", "--inherit-auth", "--yes")
    assert (code, answer["error"]["subtype"], own.client.list()) == (10, "inherited_key", [])
    assert own.cli(*shlex.split(answer["error"]["hint"]["command"])[1:]).returncode == 0
    box = own.client.connect(own.client.list()[0].id)
    assert box.latest.inherit_auth
    assert refusal(box.fork, inherit_auth=True, confirm=True).subtype == "inherited_key"
    assert box.fork(inherit_auth=True, confirm_inherit_auth=True).latest.inherit_auth

    task = {"name": "t", "deliverable": "x", "budget": "2m", "sandbox": {"inherit_auth": True}}
    task |= {"stages": [{"name": "make", "run": "echo > out"}], "artifacts": [{"path": "out", "check": "true"}]}
    assert refusal(run_task, task, scratch / "run", confirm=True, client=own.client).subtype == "inherited_key"
    assert run_task(task, scratch / "run", confirm_inherit_auth=True, client=own.client).outcome == "succeeded"

    own.configure("[policy]\ninherit_auth = false")
    assert refusal(own.client.create, inherit_auth=True, confirm_inherit_auth=True).subtype == "inherit_auth"


@pytest.mark.parametrize(("answers", "made"), [(b"y\ny\n", 1), (b"y\nn\n", 0)])
def test_a_terminal_asks_about_the_cost_and_about_the_key(own, answers, made):
    own.configure(PAID_LOCAL)
    ours, theirs = pty.openpty()
    os.write(ours, answers)
    own.cli("create", "--inherit-auth", capture_output=False, stdin=theirs, stderr=theirs, stdout=theirs)
    assert (os.read(ours, 4096).count(b"Go on?"), len(own.client.list())) == (2, made)
    os.close(ours), os.close(theirs)


def test_a_move_to_another_backend_keeps_to_the_ttl_whose_cost_was_confirmed(own):
    brief, _ = own.fleet(
        own.faulty("brief", priority=1, price=PRICE, claims={"max_lifetime": 60}), own.faulty("lasting", price=PRICE)
    )
    assert "at most 0.06 USD" in refusal(own.client.create).message
    brief.next("create", "full")
    with own.client.create(confirm=True) as box:
        assert (box.latest.backend, box.latest.ttl) == ("lasting", 60)


def test_a_dry_run_says_that_a_key_needs_a_yes(own):
    assert "it needs --confirm-inherit-auth" in own.cli("create", "--inherit-auth", "--dry-run").stdout
    assert not own.client.dry_run().needs_key_confirmation


def test_a_task_that_starts_over_needs_a_new_yes_for_its_key(own, scratch):
    task = {"name": "t", "deliverable": "x", "budget": "2m", "sandbox": {"inherit_auth": True}}
    task |= {"stages": [{"name": "make", "run": "false"}], "artifacts": [{"path": "out", "check": "true"}]}
    run_task(task, scratch / "run", confirm_inherit_auth=True, client=own.client)
    assert refusal(resume_task, scratch / "run", start_over=True, client=own.client).subtype == "inherited_key"
    assert resume_task(scratch / "run", confirm_inherit_auth=True, client=own.client).outcome == "failed"
