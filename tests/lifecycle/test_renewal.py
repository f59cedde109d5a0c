"""A ttl that nobody stated only guards against abandonment. Every other limit on a sandbox's time is hard."""

import time

import pytest

from sandyard.testing.target import eventually
from support.harness import refusal


def test_only_a_ttl_that_was_not_stated_is_renewed_and_a_fork_follows_suit(shared):
    with shared.client.create() as unstated, shared.client.create(ttl="15m") as stated:
        assert (unstated.latest.renew_ttl, stated.latest.renew_ttl) == (True, False)
        with unstated.fork() as same, unstated.fork(ttl="1h") as fixed:
            assert (same.latest.renew_ttl, fixed.latest.renew_ttl) == (True, False)


def test_a_resume_renews_as_before_unless_it_states_a_ttl(shared):
    with shared.client.create() as box:
        box.exec("true")
        box.stop()
        assert box.resume().renew_ttl
        box.stop()
        assert not box.resume(2).renew_ttl
        assert refusal(box.exec, "sleep 60").subtype == "sandbox_expired"


def test_calls_keep_it_alive_and_a_command_that_nobody_waits_for_does_not(shared):
    box = shared.client.create(ttl=3, renew_ttl=True)
    first = box.latest.expires_at.timestamp()
    eventually(lambda: box.files.list() == [] and time.time() > first + 1)
    process = box.spawn("sleep 600")
    eventually(lambda: box.info().state == "expired")
    assert process.info().status == "lost"
    assert "extended" not in [event.type for event in box.events()]


def test_a_caller_keeps_it_alive_across_a_restart_of_the_server(own):
    with own.client.create(ttl=6, renew_ttl=True) as box:
        process = box.spawn("sleep 8; echo finished")
        own.kill_server()
        assert process.wait().stdout == "finished\n"


@pytest.mark.parametrize("limit", ['[policy]\nmax_ttl = "4s"', '[tenants.default]\nmax_runtime = "4s"'])
def test_the_policy_and_the_quota_stay_hard_limits(own, limit):
    own.configure(limit)
    box = own.client.create(ttl=2, renew_ttl=True)
    assert refusal(box.exec, "sleep 60").subtype == "sandbox_expired"
    assert 2 < box.info().usage_seconds <= 4.001


def test_a_confirmed_cost_stays_a_hard_limit(own):
    own.configure('[backends.paid]\ndriver = "local"\nprice = { per_hour = "1", unit = "USD" }')
    box = own.client.create(ttl=2, renew_ttl=True, confirm=True)
    assert (box.latest.renew_ttl, refusal(box.exec, "sleep 60").subtype) == (False, "sandbox_expired")


@pytest.mark.parametrize("config", ["", '[policy]\nmax_ttl = "8s"'], ids=["resumed", "ended early"])
def test_a_run_that_its_ttl_ends_still_downloads(own, scratch, config):
    own.configure(config)
    ttl, script = 8 if config else 2, "echo partial > out; sleep 600"
    code, envelope = own.json("run", "--ttl", ttl, "--download", f"out:{scratch}/out", "-c", script)
    assert (code != 0, (scratch / "out").read_text()) == (True, "partial\n")
    assert "resume" not in str(envelope["error"])
    assert (envelope["data"]["cleanup"], own.client.list()) == ("confirmed", [])
