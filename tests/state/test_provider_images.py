"""Snapshots and images that a provider keeps. Its stand-in here keeps folders, and fails on request."""

import time
from functools import partial

import pytest

from sandyard.testing.target import eventually
from support.harness import refusal

PRICE = {"per_hour": "1", "unit": "USD"}
EITHER_NETWORK = {"networks": ["none", "open"]}


@pytest.fixture
def provider(own):
    far = own.faulty("far", driver="keeping", price=PRICE, claims=EITHER_NETWORK)
    return own.fleet(far, own.faulty("near", driver="keeping"))[0]


def kept(provider):
    return len([*provider.folder.glob("images/*")])


def test_what_it_keeps_runs_only_there_and_goes_with_its_last_name(own, provider):
    client = own.client
    with client.create(backend="far", confirm=True) as box:
        box.files.write("f", "saved")
        for call in (box.snapshot, box.fork, lambda: client.images.commit(box.id, "app:1")):
            assert refusal(call).subtype == "billing_resource"
        assert provider.calls("save") == []
        box.snapshot("set-up", confirm=True)
        client.images.commit(box.id, "app:1", confirm=True)
        fork = box.fork(confirm=True)
    client.templates.create("ready", snapshot="set-up", confirm=True)
    assert (fork.files.read("f"), kept(provider)) == (b"saved", 3)
    for source in ({"snapshot": "set-up"}, {"image": "app:1"}, {"template": "ready"}):
        assert "which the provider of far keeps" in refusal(client.create, backend="near", **source).message
        with client.create(confirm=True, **source) as copy:
            assert (copy.latest.backend, copy.files.read("f")) == ("far", b"saved")
    with client.create(image="app:1", confirm=True):
        assert refusal(client.images.delete, "app:1").subtype == "image_in_use"
    assert "kept by the provider" in refusal(client.images.export, "app:1", own.home / "out.tar").message

    client.images.delete("app:1")
    client.templates.delete("ready")
    client.snapshots.delete("set-up")
    assert kept(provider) == 1
    fork.delete()
    client.stop_server()
    assert kept(provider) == 0


@pytest.mark.parametrize("fault", ["lose", "crash"])
def test_a_save_that_is_cut_short_leaves_nothing_there(own, provider, fault):
    with own.client.create(backend="far", confirm=True) as box:
        provider.next("save", fault)
        if fault == "lose":
            refusal(box.snapshot, confirm=True)
        saved = box.snapshot(confirm=True)  # after a crash, the client repeats it under its request ID
        eventually(lambda: kept(provider) == 1)
        assert ([each.id for each in own.client.snapshots.list()], len(provider.calls("save"))) == ([saved.id], 2)
    with own.client.create(snapshot=saved.id, confirm=True) as copy:
        assert copy.latest.usable


def test_a_removal_that_fails_is_made_by_a_later_server(own, provider):
    with own.client.create(backend="far", confirm=True) as box:
        saved = box.snapshot(confirm=True)
    provider.next("remove", "down")
    own.client.snapshots.delete(saved.id)
    assert kept(provider) == 1
    own.client.stop_server()
    own.client.list()
    eventually(lambda: kept(provider) == 0)


@pytest.mark.long
def test_a_replaced_image_is_kept_for_its_sandbox_and_no_longer(own, provider):
    with own.client.create(backend="far", confirm=True) as box:
        own.client.images.commit(box.id, "app:1", confirm=True)
        with own.client.create(image="app:1", confirm=True):
            own.client.images.commit(box.id, "app:1", confirm=True)
            assert kept(provider) == 2
    own.client.stop_server()
    assert kept(provider) == 1


@pytest.mark.long
def test_a_template_is_made_of_its_image_with_no_other_backend(own, provider):
    with own.client.create(backend="far", confirm=True) as box:
        box.files.write("f", "saved")
        own.client.images.commit(box.id, "app:1", confirm=True)
    own.client.templates.create("ready", image="app:1", confirm=True)
    with own.client.create(template="ready", confirm=True) as copy:
        assert copy.files.read("f") == b"saved"


@pytest.mark.long
def test_a_removal_that_hangs_holds_up_no_other_call(own, provider):
    with own.client.create(backend="far", confirm=True) as box:
        saved = box.snapshot(confirm=True)
    provider.next("remove", "hang")
    began = time.monotonic()
    own.client.snapshots.delete(saved.id)
    assert (time.monotonic() - began < 20, kept(provider)) == (True, 1)
    provider.release()
    eventually(lambda: kept(provider) == 0)


@pytest.mark.long
def test_quotas_count_a_sandbox_at_the_size_of_the_one_that_was_saved(own):
    claims = {"max_limits": {"memory": 8 << 30}, "default_limits": {"memory": 1 << 30}}
    own.fleet(own.faulty("far", driver="keeping", claims=claims), more="[tenants.default]\nmax_memory = '6G'")
    with own.client.create(memory="4G") as box:
        box.snapshot("large")
        for call in (own.client.dry_run, own.client.create):
            assert refusal(call, snapshot="large").code == "QUOTA_EXCEEDED"
    assert own.client.dry_run(snapshot="large").backend == "far"


@pytest.mark.long
def test_its_build_has_an_open_network_and_needs_the_approval_for_that(own, scratch):
    far = own.faulty("far", driver="keeping", claims=EITHER_NETWORK)
    own.fleet(far, more='[policy.unless_approved]\nnetworks = ["none"]')
    (context := scratch / "context").mkdir()
    (context / "Dockerfile").write_text("FROM base:1\nRUN true\n")
    plan, build = (
        partial(call, context, "built:1", backend="far")
        for call in (own.client.images.dry_run_build, own.client.images.build)
    )
    for call in (plan, build):
        assert "cannot limit a build's network" in refusal(call).message
    assert plan(network="open").needs_approval == ["policy.unless_approved.networks"]
    error = refusal(build, network="open", request_id="once")
    assert (error.code, kept(far)) == ("APPROVAL_REQUIRED", 0)
    own.client.approvals.approve(error.details["approval_id"])
    assert build(network="open", request_id="once").source == "built"


def test_it_builds_from_a_dockerfile_alone(own, provider, scratch):
    images, log, there = own.client.images, [], {"backend": "far", "network": "open"}
    (context := scratch / "context").mkdir()

    def build(text, **options):
        (context / "Dockerfile").write_text(text)
        return images.build(context, "built:1", **there | {"confirm": True, "on_log": log.append} | options)

    assert "gets no context" in refusal(build, "FROM base:1\nCOPY . /app\n").message
    assert "takes no build_args" in refusal(build, "FROM base:1\n", build_args={"A": "1"}).message
    assert refusal(build, "FROM base:1\n", confirm=False).subtype == "billing_resource"
    assert images.dry_run_build(context, "built:1", **there).needs_confirmation
    assert (log, refusal(build, "FROM base:1\nRUN false\n").subtype) == (["built over there\n"], "step_failed")
    assert kept(provider) == 0
    for version in ("1", "2"):
        build(text := f"FROM base:{version} AS first\nFROM first\nCOPY --from=0 /a /b\n")
    with own.client.create(image="built:1", confirm=True) as box:
        assert (box.files.read("Dockerfile").decode(), kept(provider)) == (text, 1)
