"""Each workload and check, seen to fail when it should and to say so when it cannot tell."""

import time
from ipaddress import IPv4Address

import pytest

from sandyard.compare import capacity, network, payloads, workloads
from sandyard.compare.images import ImageChecks
from sandyard.compare.network import NetworkChecks, listening
from sandyard.compare.results import result_of
from sandyard.testing.target import eventually

LOCAL = '[backends.local]\ndriver = "local"\n'
NAMED = '[network]\nhosts = { "compare.internal" = "127.0.0.1" }\n'
SOUND = ""  # a call with no fault


def verdict(bench, trial, name="trial"):
    bench.attempt(name, trial)
    finding = bench.findings[name][-1]
    return f"{finding.status}: {finding.detail}"


@pytest.fixture
def listeners():
    with listening(IPv4Address("127.0.0.1")) as first, listening(IPv4Address("127.0.0.1")) as second:
        yield first, second


@pytest.fixture
def images(yard):
    yield (checks := ImageChecks(yard.client, "run"))
    assert (checks.remove(), yard.client.images.list()) == ([], [])


def test_a_network_that_is_not_cut_off_fails(faulty, bench_on, listeners):
    bench = bench_on(faulty(claims={"networks": ["none", "restricted"]}).table)
    checks = NetworkChecks(bench, *listeners, near=True)
    assert verdict(bench, checks.none).startswith("failed: a sandbox with no network reached the listener")
    assert verdict(bench, checks.allow).startswith("failed: a sandbox that was allowed only another port reached")


def test_silence_is_no_pass_without_a_control(bench_on, listeners):
    bench = bench_on(LOCAL)
    checks = NetworkChecks(bench, *listeners, near=True)
    for found in (verdict(bench, checks.none), verdict(bench, checks.allow)):
        assert found.startswith("not_tested: no positive control") and "--listen-name" in found


def test_a_listener_on_loopback_says_nothing_of_a_route_out(bench_on, listeners, monkeypatch):
    bench = bench_on(LOCAL + NAMED, listen_name="compare.internal")
    checks = NetworkChecks(bench, *listeners, near=True)
    assert verdict(bench, checks.none).startswith("passed")
    monkeypatch.setattr(network, "_ROUTES", ["printf", r"Iface\tDestination\neth0\t00000000\n"])
    assert verdict(bench, checks.none).startswith("not_tested: it may have a route out")


def test_an_image_that_cannot_connect_is_no_pass(faulty, bench_on, listeners, tmp_path):
    (tmp_path / "sh").symlink_to("/bin/sh")
    bench = bench_on(faulty(path=str(tmp_path), claims={"networks": ["none", "open"]}).table)
    found = verdict(bench, NetworkChecks(bench, *listeners, near=True).none)
    assert found.startswith("not_tested: no positive control") and "neither bash nor nc" in found


def test_the_loopback_of_another_machine_is_not_aimed_at(faulty, bench_on, listeners):
    bench = bench_on((backend := faulty()).table)
    assert verdict(bench, NetworkChecks(bench, *listeners, near=False).none).startswith("not_tested: the server is on")
    assert backend.calls("create") == []


def test_a_backend_that_runs_something_else_than_the_image_fails(faulty, bench_on, images):
    bench = bench_on(faulty(claims={"images": True}).table)
    assert verdict(bench, images.identity, "image_identity").startswith("failed: its sandbox lacks the one file")
    assert verdict(bench, images.unusable).startswith("not_tested: no positive control")
    verdict(bench, lambda _: "as if it had run the good image", "image_identity")
    assert verdict(bench, images.unusable) == "failed: it started an image whose USER does not exist"


def test_the_policy_on_images(bench_on, images):
    policy = LOCAL + '[policy]\nimages = ["compare.invalid/*"]\n'
    assert verdict(bench_on(LOCAL), images.policy).startswith("not_tested: no policy on images")
    assert "passed: policy.images refused an image that it does not list, though it was in the store" in verdict(
        bench_on(policy), images.policy
    )
    assert verdict(bench_on(policy, forbidden_image="bad.invalid/x:1"), images.policy).startswith("passed")
    assert verdict(bench_on(policy, forbidden_image="compare.invalid/x:1"), images.policy) == (
        "failed: the policy admits compare.invalid/x:1"
    )


@pytest.mark.parametrize("trial", [capacity.after_success, capacity.after_failure])
def test_a_place_that_a_leak_holds_fails(faulty, bench_on, trial):
    bench = bench_on((backend := faulty(max_sandboxes=1)).table)
    backend.next("delete", *["silent"] * 50)
    found = verdict(bench, trial)
    assert found.startswith("failed: the cleanup of") and "is unknown: no answer" in found
    assert verdict(bench, trial) == "not_tested: it had no place free to begin with"


def test_a_place_that_the_backend_does_not_give_back_fails(faulty, bench_on):
    bench = bench_on((backend := faulty(max_sandboxes=1)).table, timeout=3)
    backend.next("create", SOUND, *["full"] * 50)
    found = verdict(bench, capacity.after_success)
    assert found.startswith("failed: the place of") and "did not come back" in found and "no room" in found


def test_a_killed_client_whose_sandbox_stays_fails(yard, faulty, bench_on):
    bench = bench_on((backend := faulty(max_sandboxes=1)).table)
    backend.next("delete", SOUND, *["silent"] * 50)
    found = verdict(bench, lambda bench: capacity.after_kill(bench, {"home": str(yard.home)}))
    assert found.startswith("failed: the cleanup of")
    assert [finding.status for finding in bench.findings["killed_client"]] == ["failed"]


def test_a_limit_that_does_not_hold_fails(yard, faulty, bench_on):
    bench = bench_on((backend := faulty(max_sandboxes=2)).table)
    yard.configure(backend.table.replace("max_sandboxes = 2", "max_sandboxes = 3"))
    assert verdict(bench, workloads.burst).startswith("passed")
    assert [each.detail for each in bench.findings["limit"]] == ["it held 3 sandboxes at once, and its limit is 2"]
    assert verdict(bench, capacity.after_success).startswith("not_tested: no positive control")


def test_a_limit_beyond_the_burst_and_a_quota_are_not_the_backends_fault(faulty, bench_on):
    bench = bench_on(faulty(max_sandboxes=40).table + "[tenants.default]\nmax_sandboxes = 2\n")
    assert "its limit of 40 is not below the burst of 4" in verdict(bench, capacity.after_success)
    bench.attempt("burst", workloads.burst, on_error="failed")
    result = result_of(bench)
    assert (result.workloads["burst"].status, result.failed_starts, result.leftovers) == ("not_tested", 0, [])


def test_a_failed_start_in_a_burst_is_counted_with_the_backends_words(faulty, bench_on):
    bench = bench_on((backend := faulty(max_sandboxes=2)).table)
    backend.next("create", SOUND, "fail")
    assert verdict(bench, workloads.burst, "burst").startswith("failed: 1 of 4 failed")
    result = result_of(bench)
    assert (result.failed_starts, result.starts, result.metrics) == (1, 4, {})
    assert [each.failure.native for each in result.sandboxes if each.failure] == [{"said": "broken"}]


def test_a_wrong_build_fails_and_is_not_timed(faulty, bench_on, monkeypatch):
    wrong = payloads.build()._replace(expected=f"{'0' * 64}  -\n")
    monkeypatch.setattr(payloads, "build", lambda: wrong)
    bench = bench_on(faulty().table)
    assert verdict(bench, workloads.build).startswith("failed: the command gave a wrong result")
    assert "build" not in bench.samples


@pytest.mark.parametrize("trial", [workloads.cancel_running, workloads.failed_init, workloads.expiry])
def test_a_workload_that_leaks_fails_and_its_cleanup_is_no_success(faulty, bench_on, trial):
    bench = bench_on((backend := faulty()).table)
    backend.next("delete", *["silent"] * 50)
    assert verdict(bench, trial).startswith("failed: the cleanup of")
    assert (result_of(bench).leftovers, trial.__name__ in bench.samples) == (backend.sandboxes(), False)
    backend.recover()
    bench.client.connect(backend.sandboxes()[0]).delete()
    result = result_of(bench)
    assert (result.leftovers, result.clean_cleanups, result.cleanups) == ([], 0, 1)


def test_a_cancel_that_comes_too_late_is_not_one_during_provisioning(faulty, bench_on, monkeypatch):
    bench = bench_on(faulty().table)
    request = bench.request
    monkeypatch.setattr(bench, "request", lambda: bench.ready(request()))
    assert verdict(bench, workloads.cancel_provisioning).startswith("not_tested")
    assert not bench.samples


def test_a_cancel_during_a_slow_start_is_timed_to_its_cleanup(faulty, bench_on, monkeypatch):
    bench = bench_on((backend := faulty()).table)
    backend.next("create", "hang")
    request, settled = bench.request, bench.settled

    def request_until_sent():
        box = request()
        eventually(lambda: backend.calls("create"))
        return box

    def settled_later(*arguments):
        time.sleep(0.3)
        backend.release()
        return settled(*arguments)

    monkeypatch.setattr(bench, "request", request_until_sent)
    monkeypatch.setattr(bench, "settled", settled_later)
    assert verdict(bench, workloads.cancel_provisioning).startswith("passed")
    assert (bench.samples["cancel_provisioning"][0] >= 0.3, backend.sandboxes()) == (True, [])


@pytest.mark.engines
def test_docker_on_an_image_of_busybox_alone(docker, bench_on, listeners, images):
    bench = bench_on(docker.table() + NAMED, listen_name="compare.internal", timeout=120)
    trials = {
        "tests": workloads.tests,
        "build": workloads.build,
        "cancel_provisioning": workloads.cancel_provisioning,
        "network_none": NetworkChecks(bench, *listeners, near=True).none,
        "image_identity": images.identity,
        "image_unusable": images.unusable,
    }
    found = [verdict(bench, trial, name) for name, trial in trials.items()]
    assert [each for each in found if not each.startswith("passed")] == []
    assert docker.containers() == []
