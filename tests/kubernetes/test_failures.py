"""Each way in which a cluster fails a sandbox, brought about for real."""

import asyncio
import json
import os
import signal
import subprocess
import time
from contextlib import asynccontextmanager

import pytest

from sandyard.backends.contract import Alive, BackendError, Installation
from sandyard.backends.kubernetes.driver import KubernetesDriver
from sandyard.model.plane import Context, PlaneLostError
from sandyard.model.request import SandboxRequest
from sandyard.testing.images import Layout, Member, image_of, tar_of
from sandyard.testing.target import eventually
from support.cluster import BASE, NAMESPACE, REGISTRY
from support.engines import busybox_root
from support.harness import free_port, listens, refusal
from support.images import ARCH

pytestmark = pytest.mark.engines

ROOT = Context("0", "/")


def failure_of(box):
    eventually(lambda: box.info().cleanup == "confirmed", 60)
    assert box.latest.state == "failed"
    return box.latest.failure


def assert_fails(box, category, words):
    failure = failure_of(box)
    assert (failure.category, words in failure.message) == (category, True), failure


def test_a_pod_that_cannot_start_says_why_and_is_removed(site, cluster, registry):
    site.configure(
        cluster.table()
        + cluster.table("nowhere", node_selector={"pool": "none"}, schedule_patience=0.5)
        + cluster.table("keeping", storage_class=cluster.add_volumes(1))
        + cluster.table("mistyped", storage_class="none", schedule_patience=0.5)
    )
    stored = site.client.images.import_(image_of([busybox_root()], ARCH), f"{REGISTRY}/stored:1").name
    root = tar_of(Member("etc/passwd", b"root:x:0:0::/:/bin/sh\n"))
    elsewhere = cluster.load("localhost/elsewhere:1", root, WorkingDir="/app")
    cases = [
        ({"backend": "nowhere"}, "capacity_unavailable", "didn't match Pod's node affinity/selector"),
        ({"image": f"{REGISTRY}/missing"}, "image_failure", f"cannot pull the image {REGISTRY}/missing"),
        ({"image": stored}, "image_failure", "push it to a registry"),
        ({"image": cluster.load("localhost/user:1", root, User="nobody-else")}, "image_failure", "no users found"),
        ({"image": elsewhere, "backend": "keeping"}, "image_failure", "works in /app"),
        ({"backend": "mistyped"}, "capacity_unavailable", '"none" not found'),
    ]
    boxes = [site.client.create(wait=False, **{"backend": "kubernetes"} | request) for request, _, _ in cases]
    for box, (_, category, words) in zip(boxes, cases, strict=True):
        assert_fails(box, category, words)
    assert not cluster.pods().keys() & {box.id for box in boxes}
    assert cluster.get("persistentvolumeclaims")["items"] == []


@pytest.mark.long
def test_a_pull_that_may_yet_succeed_is_left_to_the_node_to_try_again(site, registry):
    (real, proxy), layout = registry, Layout()
    real.push("limited:1", layout, image := layout.image([busybox_root()], ARCH))
    proxy.faults["1"] = [429] * 6  # one pull of containerd tries five times
    unreachable = site.client.create(image="127.0.0.1:1/denied", startup_timeout=30, wait=False)
    box = site.client.create(image=f"{REGISTRY}/limited:1")
    assert_fails(unreachable, "image_failure", "connection refused")
    assert (box.exec("echo ok").stdout, box.latest.image_digest, proxy.faults["1"]) == ("ok\n", image["digest"], [])


@pytest.mark.long
def test_a_pod_waits_for_a_node_only_if_an_autoscaler_has_promised_one(site, cluster):
    site.configure(cluster.table(node_selector={"pool": "new"}))
    promised = site.client.create(wait=False)
    about = eventually(lambda: cluster.pods().get(promised.id), 30)["metadata"]
    pod = {"kind": "Pod"} | {key: about[key] for key in ("name", "namespace", "uid")}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "promise"}}
    cluster.add(event | {"involvedObject": pod, "reason": "TriggeredScaleUp"})
    assert_fails(site.client.create(wait=False), "capacity_unavailable", "no node can take")
    cluster.kubectl("label", "node", "node1", "pool=new")
    promised.wait_ready()
    assert promised.exec("true").ok


def test_a_pod_that_is_taken_away_is_reported_as_what_it_was(site, cluster):
    boxes = deleted, forced, evicted, overdue = [site.client.create(wait=False) for _ in range(4)]
    for box in boxes:
        box.wait_ready()
    process, names = deleted.spawn("sleep 600"), {key: pod["metadata"]["name"] for key, pod in cluster.pods().items()}
    cluster.kubectl("patch", "pod", names[overdue.id], "-p", '{"spec": {"activeDeadlineSeconds": 1}}')
    cluster.delete_pod(deleted.id)
    cluster.delete_pod(forced.id, force=True)
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": names[evicted.id]}})
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{names[evicted.id]}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", input=eviction)
    assert refusal(process.wait).result.status == "lost"
    for box, words in zip(boxes, ("was deleted", "no longer has it", "was evicted", "deadline"), strict=True):
        assert_fails(box, "infrastructure_error", words)


def test_files_are_kept_at_the_ttl_though_the_pod_is_tidied_away_with_no_server_alive(own, cluster):
    own.configure(cluster.table(storage_class=cluster.add_volumes(1)))
    box = own.client.create(ttl=3, on_expiry="stop")
    own.kill_server()
    cluster.delete_pod(box.id)
    time.sleep(3)
    eventually(lambda: box.id not in cluster.pods(), 30)
    eventually(lambda: box.info().state in ("stopped", "failed"), 30)
    assert (box.latest.state, len(cluster.get("persistentvolumeclaims")["items"])) == ("stopped", 1)
    box.delete()
    eventually(lambda: box.info().cleanup == "confirmed", 30)


def test_a_pod_that_is_evicted_for_want_of_room_says_so(site, cluster):
    cluster.kubectl("create", "priorityclass", "urgent", "--value=10")
    there = {"node_selector": {"kubernetes.io/hostname": "node1"}}
    site.configure(
        cluster.table("usual", **there)
        + cluster.table("urgent", priority_class="urgent", **there)
        + cluster.table("small", ephemeral_storage="16M")
    )
    most = site.client.backends()[0].capabilities.max_limits.cpus * 0.6
    preempted, greedy = site.client.create(backend="usual", cpus=most, wait=False), site.client.create(backend="small")
    greedy.files.write("large", bytes(20 << 20))
    preempted.wait_ready()
    assert site.client.create(backend="urgent", cpus=most).exec("true").ok
    assert_fails(preempted, "capacity_unavailable", "higher priority")
    assert_fails(greedy, "capacity_unavailable", "ephemeral")


def test_a_full_quota_is_no_room_and_a_pod_that_is_forbidden_shows_in_the_probe(site, cluster):
    site.client.backends()
    cluster.kubectl("create", "quota", "none", "--hard=pods=0")
    try:
        eventually(lambda: cluster.get("quota", "none")["status"].get("used"))
        error = refusal(site.client.create)
        assert (error.subtype, "exceeded quota" in error.message) == ("capacity_unavailable", True)
        assert not site.client.backends(refresh=True)[0].capabilities.problem
    finally:
        cluster.kubectl("delete", "quota", "none")
    label = "label", "--overwrite", "namespace", NAMESPACE
    cluster.kubectl(*label, "pod-security.kubernetes.io/enforce=baseline")
    try:
        assert refusal(site.client.create).subtype == "policy_denied"
        problem = site.client.backends(refresh=True)[0].capabilities.problem
        assert ("NET_ADMIN" in problem.detail, problem.remedy.endswith("enforce=privileged")) == (True, True)
    finally:
        cluster.kubectl(*label, "pod-security.kubernetes.io/enforce=privileged")
    eventually(lambda: not site.client.backends(refresh=True)[0].capabilities.problem)


@asynccontextmanager
async def driver_for(scratch, kubeconfig, **keys):
    """All are of one installation, as the servers on one database are."""
    options = KubernetesDriver.Options(kubeconfig=str(kubeconfig), base_image=BASE, **keys)
    driver = KubernetesDriver(Installation("several", scratch / "unused", scratch / "unused"), options)
    try:
        yield driver
    finally:
        await driver.close()


async def test_another_server_takes_over_while_the_first_ones_stream_hangs(cluster, scratch):
    port = free_port()
    relay = "socat", f"TCP-LISTEN:{port},bind=127.0.0.1,fork", f"TCP:127.0.0.1:{cluster.port}"
    through_relay = cluster.write_kubeconfig(scratch / "relayed", cluster.token, port)
    renewed = cluster.write_kubeconfig(scratch / "renewed", "expired")
    with subprocess.Popen(relay, start_new_session=True) as process:
        try:
            eventually(lambda: listens(port))
            async with driver_for(scratch, through_relay) as first, driver_for(scratch, renewed) as second:
                instance = await first.create("sbx_shared", SandboxRequest(), BASE)
                old = await first.connect("sbx_shared", instance)
                await old.mkdir(ROOT, "/made", 0o755)
                os.killpg(process.pid, signal.SIGSTOP)

                with pytest.raises(BackendError, match="Unauthorized"):
                    await second.host()
                cluster.write_kubeconfig(scratch / "renewed", cluster.token)
                assert (await second.host(), await second.owned()) == (instance.host, ["sbx_shared"])
                new = await second.connect("sbx_shared", instance)
                assert (new.boot_id, (await new.stat(ROOT, "/made")).is_dir, old.closed) == (old.boot_id, True, False)
                await second.create("sbx_shared", SandboxRequest(), BASE)  # a late repeat does not replace it
                assert (await second.connect("sbx_shared", instance)).boot_id == old.boot_id
                assert [await second.delete("sbx_shared") for _ in range(2)] == [True, False]
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert not (scratch / "unused").exists()


async def test_nothing_is_guessed_about_a_node_that_is_cut_off(site, cluster, scratch):
    there = {"node_selector": {"kubernetes.io/hostname": "node2"}}
    keeping = cluster.table("keeping", node_patience=0, storage_class=cluster.add_volumes(1), **there)
    site.configure(cluster.table(node_patience=0, **there) + keeping)
    given_up, with_files = site.client.create(wait=False), site.client.create(backend="keeping")
    with_files.files.write("note", "kept")
    async with driver_for(scratch, cluster.kubeconfig, **there) as driver:
        kept, _ = await asyncio.gather(*(driver.create(name, SandboxRequest(), BASE) for name in ("kept", "unwanted")))
        plane = await driver.connect("kept", kept)
        given_up.wait_ready()
        cluster.cut_off("node2")
        try:
            began = time.monotonic()
            removal = asyncio.create_task(driver.delete("unwanted"))
            with pytest.raises(PlaneLostError):
                await plane.stat(ROOT, "/")
            with pytest.raises(BackendError, match="may still run"):
                await removal
            with pytest.raises(BackendError, match="lost touch with its node node2"):
                await driver.connect("kept", kept)
            assert time.monotonic() - began < 45
            assert isinstance(await driver.find("kept"), Alive)
            eventually(lambda: given_up.info().cleanup == "unknown", 60)
            assert "node2 was lost" in given_up.latest.failure.message
            eventually(lambda: with_files.info().pending == "stop", 60)
            assert (with_files.latest.state, len(cluster.running_on("node2"))) == ("ready", 4)
        finally:
            cluster.heal("node2")
        eventually(lambda: list(cluster.pods()) == ["kept"], 90)  # once the node has heard of the deletions
        assert (await driver.connect("kept", kept)).boot_id == plane.boot_id
        assert [await driver.delete(name) for name in ("kept", "unwanted")] == [True, False]
        eventually(lambda: given_up.delete().cleanup == "confirmed")
        assert cluster.running_on("node2") == set()
        eventually(lambda: with_files.info().state == "stopped", 60)
        assert "node2 was lost" in with_files.latest.failure.message
        assert (with_files.resume().usable, with_files.files.read("note")) == (True, b"kept")
        with_files.delete()
        eventually(lambda: with_files.info().cleanup == "confirmed", 60)
