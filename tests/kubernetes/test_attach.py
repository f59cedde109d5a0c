"""Attaching pods that Sandyard did not make. They run in a namespace of their own, under the role in deploy/."""

import json
import os

import pytest

from sandyard.testing.images import Member, tar_of
from sandyard.testing.target import eventually
from support.cluster import BASE
from support.engines import BUSYBOX
from support.harness import REPO, refusal

pytestmark = pytest.mark.engines
long = pytest.mark.long

THEIRS = "apps"
SLEEP = "/bin/busybox sleep 600"


class Apps:
    """Runs pods as their owner would. The first process of each container is a `sleep`, which reaps nothing."""

    def __init__(self, cluster):
        self.cluster = cluster

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("--namespace", THEIRS, *arguments, **options)

    def add(self, name, *containers, labels=None, **spec):
        usual = {"name": "main", "image": BASE, "command": SLEEP.split()}
        spec |= {"containers": [usual | each for each in containers or [{}]], "terminationGracePeriodSeconds": 1}
        metadata = {"name": name, "labels": labels}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        pod["spec"]["automountServiceAccountToken"] = False
        return json.loads(self.kubectl("create", "-f", "-", "-o", "json", input=json.dumps(pod)))["metadata"]["uid"]

    def wait(self, *names):
        self.kubectl("wait", "--for=condition=Ready", "--timeout=60s", *(f"pod/{name}" for name in names))

    def seen(self, pod, script, container="main"):
        return self.kubectl("exec", pod, "-c", container, "--", "sh", "-c", script)

    def processes(self, pod, container):
        listed = self.seen(pod, "exec ps -o args", container).splitlines()[1:]
        return [line.rpartition("busybox ")[2] for line in listed if "ps -o" not in line]

    def assert_as_it_was(self, pod, container="main"):
        eventually(lambda: self.processes(pod, container) == ["sleep 600"])
        assert self.seen(pod, "find / -path /proc -prune -o -name '.sandyard*' -print; true", container) == ""


@pytest.fixture(scope="module")
def apps(cluster):
    made = Apps(cluster)
    cluster.kubectl("create", "namespace", THEIRS)
    made.kubectl("apply", "-f", REPO / "deploy/kubernetes/attach.yaml")
    eventually(lambda: "default" in made.kubectl("get", "serviceaccounts"))
    yield made
    made.kubectl("delete", "pods", "--all")  # other tests count what runs on a node


def ended(box):
    eventually(lambda: box.info().cleanup == "confirmed", 60)
    return box.latest


def test_a_hardened_pod_is_used_as_its_own_user_would_and_is_left_as_it_was(site, apps):
    container = {
        "workingDir": "/work",
        "env": [{"name": "A", "value": "its"}, {"name": "B", "value": "its"}],
        "resources": {"limits": {"cpu": "500m", "memory": "64Mi"}, "requests": {"cpu": "10m"}},
        "securityContext": {"readOnlyRootFilesystem": True, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "work", "mountPath": "/work"}],
    }
    user = {"runAsUser": 1234, "runAsGroup": 1234, "fsGroup": 77}
    uid = apps.add("web", container, securityContext=user, volumes=[{"name": "work", "emptyDir": {}}])
    apps.wait("web")
    box = site.client.attach("kubernetes", "apps/web", env={"A": "ours"})
    info = box.latest
    assert (info.attached.native_id, info.isolation, info.network) == (f"apps/web:main@{uid}", "container", "open")
    assert (info.limits.cpus, info.limits.memory) == (0.5, 64 << 20)
    assert box.exec("echo $(id -u) $(id -G) $PWD $A $B").stdout == "1234 1234 77 /work ours its\n"
    assert "attached already" in refusal(site.client.attach, "kubernetes", "apps/web:main").message

    for native_id, subtype, words in [
        ("web", "resource_not_found", "nothing named"),
        ("apps/web@0123", "resource_not_found", "nothing named"),
        ("apps/web:other", "not_attachable", "it has main"),
        ("default/web", "not_attachable", "needs `get` on pods"),
        ("apps/../apps/web", "not_attachable", "[NAMESPACE/]POD"),
        ("apps/web/exec", "not_attachable", "[NAMESPACE/]POD"),
        ("apps/..", "not_attachable", "[NAMESPACE/]POD"),
    ]:
        error = refusal(site.client.attach, "kubernetes", native_id)
        assert (error.subtype, error.effect, words in error.message) == (subtype, "none", True), error.message

    box.files.write("made", data := os.urandom(300_000))
    box.exec("setsid sleep 700 >/dev/null 2>&1 &")
    assert box.extend("1h").usable
    assert box.exec(["cat", "made"]).stdout_bytes == data
    assert "sleep 700" in apps.seen("web", "ps")
    assert box.delete().cleanup == "confirmed"
    apps.assert_as_it_was("web")
    assert apps.seen("web", "ls /work") == "made\n"


@long
def test_pods_that_cannot_be_attached_are_refused_with_the_reason(site, cluster, apps):
    busybox = Member("bin/busybox", BUSYBOX.read_bytes(), 0o755)
    says_s390x = Member("bin/sh", b"#!/bin/busybox sh\necho sandyard: s390x\n", 0o755)
    for name, root in (("bare", tar_of(busybox)), ("mainframe", tar_of(busybox, says_s390x))):
        apps.add(name, {"image": cluster.load(f"localhost/attach-{name}:1", root)})
    apps.add("waiting", nodeSelector={"no": "node"})
    apps.add("theirs", labels={"sandyard.installation": "another"})
    apps.wait("bare", "mainframe")
    reasons = {"bare": "has no sh", "mainframe": "runs s390x", "waiting": "not running", "theirs": "Sandyard made it"}
    for name, words in reasons.items():
        error = refusal(site.client.attach, "kubernetes", f"apps/{name}")
        assert (error.subtype, words in error.message) == ("not_attachable", True), error.message


@long
def test_its_isolation_is_that_which_it_really_has(site, cluster, apps):
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    cluster.add(kind | {"metadata": {"name": "only-named-gvisor"}, "handler": "runc"})
    etc = {"volumes": [{"name": "etc", "hostPath": {"path": "/etc/passwd"}}]}
    apps.add("named", runtimeClassName="only-named-gvisor")
    apps.add("pids", hostPID=True)
    apps.add("admin", {}, {"name": "side", "securityContext": {"capabilities": {"add": ["SYS_ADMIN"]}}})
    apps.add("reads", {"volumeMounts": [{"name": "etc", "mountPath": "/users", "readOnly": True}]}, **etc)
    wanted = {"named": "container", "pids": "none", "admin": "none", "reads": "container"}
    apps.wait(*wanted)
    for name, isolation in wanted.items():
        with site.client.attach("kubernetes", f"apps/{name}:main") as box:
            assert box.latest.isolation == isolation, name


@long
def test_each_container_of_a_pod_has_a_guest_and_one_can_restart(site, apps):
    ends_when_told = ["sh", "-c", f"test -e /work/told && exec {SLEEP}; until test -e /work/told; do sleep 0.1; done"]
    work = {"volumeMounts": [{"name": "work", "mountPath": "/work"}]}
    side = {"name": "side", "command": ends_when_told, "securityContext": {"readOnlyRootFilesystem": True}} | work
    apps.add("pair", {}, side, volumes=[{"name": "work", "emptyDir": {}}])
    apps.wait("pair")
    assert "it has main, side" in refusal(site.client.attach, "kubernetes", "apps/pair").message
    main, other = (site.client.attach("kubernetes", f"apps/pair:{name}") for name in ("main", "side"))
    assert other.report().handle["folder"].startswith("/work/")
    other.exec("(sleep 1; touch /work/told) >/dev/null 2>&1 &")
    assert ended(other).state == "failed"
    site.kill_server()
    assert main.exec("test -e /work || echo on").stdout == "on\n"
    apps.wait("pair")
    apps.assert_as_it_was("pair", "side")

    main.exec("setsid sleep 700 >/dev/null 2>&1 &")
    main.delete()
    expiring = site.client.attach("kubernetes", "apps/pair:main", ttl=3)
    expiring.exec("setsid sleep 700 >/dev/null 2>&1 &")
    site.kill_server()
    apps.assert_as_it_was("pair")
    assert ended(expiring).state == "expired"


@long
def test_a_pod_that_is_made_anew_under_its_name_is_not_deleted_in_its_place(site, apps):
    apps.add("db")
    apps.wait("db")
    box = site.client.attach("kubernetes", "apps/db", on_end="delete")
    site.kill_server()
    apps.kubectl("delete", "pod", "db")
    uid = apps.add("db")
    apps.wait("db")
    assert ended(box).state == "failed"
    about = json.loads(apps.kubectl("get", "pod", "db", "-o", "json"))["metadata"]
    assert (about["uid"], about.get("deletionTimestamp")) == (uid, None)

    assert site.client.attach("kubernetes", "apps/db", on_end="delete").delete().cleanup == "confirmed"
    assert "pod/db" not in apps.kubectl("get", "pods", "-o", "name")
