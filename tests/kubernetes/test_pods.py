"""What the conformance suite cannot know of the `kubernetes` driver: its pods, their network, their images."""

import http.server
import json
import os
import subprocess
import threading

import pytest

from sandyard.binaries import binary
from sandyard.testing.images import Member, tar_of
from sandyard.testing.target import eventually
from support.cluster import BASE, CONTROL_PLANE
from support.engines import BUSYBOX, busybox_root, run
from support.harness import SANDYARD, refusal

pytestmark = pytest.mark.engines

REGION = "topology.kubernetes.io/region"


def started(site, *requests):
    """Side by side."""
    boxes = [site.client.create(wait=False, **request) for request in requests]
    for box in boxes:
        box.wait_ready()
    return boxes


def test_a_pod_has_what_was_asked_for_and_nothing_of_the_clusters(site, cluster):
    cluster.kubectl("label", "node", "node2", f"{REGION}=north")
    gpus = json.dumps({"status": {"capacity": {"example.com/gpu": "2"}}})  # counted by the cluster, with no device
    cluster.kubectl("patch", "node", "node2", "--subresource=status", "-p", gpus)
    eventually(lambda: "example.com/gpu" in cluster.get("node", "node2")["status"]["allocatable"])
    site.configure(cluster.table(node_region="north", gpu_resource="example.com/gpu", max_extension="1h"))
    assert "has 2 GPUs" in refusal(site.client.create, gpus=3).message
    box = site.client.create(region="north", cpus=0.25, gpus=2, shm_size="8M", ttl=100, startup_timeout=50)
    spec = cluster.pods()[box.id]["spec"]
    assert (spec["nodeName"], spec["nodeSelector"][REGION], spec["activeDeadlineSeconds"]) == ("node2", "north", 3750)
    assert spec["containers"][0]["resources"] == {
        "limits": {"cpu": "250m", "memory": str(2 << 30), "example.com/gpu": "2"},
        "requests": {"cpu": "250m", "memory": str(64 << 20), "example.com/gpu": "2"},
    }
    seen = box.exec("env; cat /proc/*/environ /proc/mounts").stdout
    assert [word for word in ("SANDYARD", "KUBERNETES", "serviceaccount") if word in seen] == []
    assert "size=8192k" in seen
    assert not box.exec("rm /.sandyard/guest || mv /.sandyard /elsewhere").ok

    box.exec("echo private words")
    logs = list((cluster.state / "k8s-live/node2/log/pods").glob("*/sandbox/*.log"))
    assert logs and not any(b"private words" in log.read_bytes() for log in logs)

    assert box.extend("1h").usable
    assert refusal(box.extend, "2h").subtype == "cannot_extend"
    box.exec("kill -TERM 1; kill -KILL -1")  # the second reaches the helper that holds our stream
    assert box.exec("echo on").stdout == "on\n"


def test_a_pod_has_the_configs_labels_and_annotations_and_asks_not_to_be_evicted(site, cluster):
    karpenter, autoscaler = "karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"
    own = {"pod_labels": {"example.com/team": "evals"}, "pod_annotations": {autoscaler: "true", "note": "a b"}}
    site.configure(cluster.table() + cluster.table("own", **own) + cluster.table("bad", pod_labels={"a b": "c"}))
    boxes = started(site, {"backend": "kubernetes"}, {"backend": "own"})
    plain, marked = (cluster.pods()[box.id]["metadata"] for box in boxes)
    assert plain["annotations"].items() >= {karpenter: "true", autoscaler: "false"}.items()
    assert marked["annotations"].items() >= {karpenter: "true", autoscaler: "true", "note": "a b"}.items()
    assert marked["labels"]["example.com/team"] == "evals"
    assert 'metadata.labels: Invalid value: "a b"' in site.client.backends()[2].capabilities.problem.detail


@pytest.fixture
def listener(cluster):
    """On the control plane, where an ordinary pod reaches it."""
    serve = "socat", f"TCP-LISTEN:8099,bind={CONTROL_PLANE},fork,reuseaddr", "SYSTEM:echo reached"
    with subprocess.Popen(cluster.command("run", *serve)) as process:
        yield f"timeout 3 nc {CONTROL_PLANE} 8099"
        process.terminate()


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")


def test_the_network_is_down_for_good_and_only_the_gateway_leads_out(site, cluster, listener):
    site.configure(cluster.table() + '[network]\nhosts = { "files.internal" = "127.0.0.1" }\n')
    other = cluster.load("localhost/other:1", busybox_root())
    cluster.kubectl("run", "ordinary", "--image", BASE, "--restart=Never", "--command", "--", "sh", "-c", listener)
    trusted, untrusted = started(site, {}, {"image": other})
    eventually(lambda: cluster.pods()["ordinary"]["status"]["phase"] != "Pending")
    assert eventually(lambda: cluster.kubectl("logs", "ordinary")) == "reached\n"
    cluster.kubectl("delete", "pod", "ordinary", "--wait=false")

    spec = cluster.pods()[untrusted.id]["spec"]
    powers = [(c["image"], c["securityContext"]["capabilities"]) for c in spec["initContainers"] + spec["containers"]]
    assert [image for image, given in powers if "NET_ADMIN" in given.get("add", [])] == [BASE]
    assert spec["initContainers"][0]["image"] == BASE

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hello) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        fetch = f"wget -qO- http://files.internal:{server.server_port}/"
        for box in (trusted, untrusted):
            assert "not permitted" in box.exec("ip link set eth0 up").stderr
            assert [line.split()[1] for line in box.exec("ip -o link | grep UP").stdout.splitlines()] == ["lo:"]
            assert (box.exec(listener).stdout, box.exec(fetch).stdout) == ("", "")
            box.network.set(allow=f"files.internal:{server.server_port}")
            assert (box.exec(listener).stdout, box.exec(fetch).stdout) == ("", "hello")
        server.shutdown()


def test_an_images_settings_hold_and_are_read_again_when_its_name_passes_to_another(site, cluster):
    site.configure(cluster.table(trusted_images=["localhost/app:*"]))
    settings = {"User": "ada", "WorkingDir": "/srv/app", "Env": ["A=b=c", "PATH=/bin"], "Entrypoint": ["false"]}
    name = cluster.load("localhost/app:1", busybox_root(users=True), **settings)
    static = cluster.load("localhost/static:1", tar_of(Member("busybox", BUSYBOX.read_bytes(), 0o755)), User="7")
    first, bare = started(site, {"image": name}, {"image": static})
    bare.files.write("a/f", "text")
    assert bare.exec(["/busybox", "stat", "-c", "%u %n", "/workspace/a/f"]).stdout == "7 /workspace/a/f\n"
    assert "has no shell" in bare.exec("true").stderr

    second, script = site.client.create(image=name), "echo $(id -un) $(id -g) $PWD $A $PATH"
    assert [box.exec(script).stdout for box in (first, second)] == ["ada 100 /srv/app b=c /bin\n"] * 2
    assert "initContainers" not in cluster.pods()[second.id]["spec"]
    free = site.client.create(image=name, no_new_privileges=False)
    flags = [box.exec("grep NoNewPrivs /proc/self/status").stdout.split()[1] for box in (second, free)]
    assert flags == ["1", "0"]
    assert (
        "could not be read from its registry" in refusal(site.client.create, image="127.0.0.1:1/a", start=True).message
    )
    cluster.load(name, busybox_root(users=True), Env=["PATH=/bin"])
    assert site.client.create(image=name).exec(script).stdout == "root 0 /workspace /bin\n"


def test_isolation_comes_from_a_runtime_classs_handler_and_not_from_its_name(site, cluster):
    handlers = {"gvisor": "runc", "light": "runsc", "heavy": "kata-qemu"}
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
    cluster.add(*(kind | {"metadata": {"name": name}, "handler": handler} for name, handler in handlers.items()))
    site.configure("".join(cluster.table(name, runtime_class=name) for name in [*handlers, "missing"]))
    *found, missing = (backend.capabilities for backend in site.client.backends())
    assert [can.isolation for can in found] == ["container", "user-kernel", "vm"]
    assert missing.problem.detail == "the cluster has no RuntimeClass missing"
    box = site.client.create(backend="gvisor")
    assert cluster.pods()[box.id]["spec"]["runtimeClassName"] == "gvisor"

    assert "lacks the handler" in refusal(site.client.create, backend="light").message
    assert [backend.capabilities.health for backend in site.client.backends()] == ["ok", "degraded", "ok", "down"]


def test_a_remedy_fits_the_mistake_in_the_config(site, cluster):
    mistakes = {"namespace": "other", "priority_class": "none", "tolerations": [{"key": "a b"}]}
    site.configure("".join(cluster.table(key, **{key: value}) for key, value in mistakes.items()))
    assert [backend.capabilities.problem.remedy for backend in site.client.backends()] == [
        "sed 's/sandyard/other/g' deploy/kubernetes/rbac.yaml | kubectl apply -f -",
        "kubectl get priorityclasses",
        None,
    ]


def test_with_no_kubeconfig_it_uses_the_service_account_of_its_own_pod(own, cluster):
    """The files and variables that a pod is given, in a mount namespace."""
    own.configure(cluster.table(kubeconfig=None))
    script = (
        """mount -t tmpfs tmpfs /run && mkdir -p $0 && cp $1 $0 && printf %s $2 >$0/token && shift 2 && exec "$@" """
    )
    given = "/run/secrets/kubernetes.io/serviceaccount", cluster.authority, cluster.token
    env = {"KUBECONFIG": "", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    command = ["unshare", "--mount", "sh", "-c", script, *given, *SANDYARD, "-o", "json", "doctor"]
    done = subprocess.run(command, env=own.env | env, capture_output=True, text=True)
    assert f"127.0.0.1:{cluster.port} admits pods" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("node", "arguments", "code", "is_up"),
    [
        ("192.0.2.2", "--cut-off", 0, False),
        ("192.0.2.1", "--cut-off", 1, True),
        ("192.0.2.2", "--pod 1 --lifetime 2000", 1, True),
    ],
    ids=["its own network", "its node's network", "not cut off"],
)
def test_the_guest_takes_down_only_a_pods_own_network_and_serves_no_other(node, arguments, code, is_up):
    script = "ip link add eth0 up type veth peer name other || exit; "
    script += f"unshare --pid --fork $0 {arguments}; echo $?; ip -o link show up"
    env = os.environ | {"SANDYARD_GUEST_POD": "192.0.2.1", "SANDYARD_GUEST_NODE": node, "SANDYARD_GUEST_KEY": "k" * 32}
    first, *links = run("unshare", "--net", "sh", "-c", script, binary("guest"), env=env).splitlines()
    assert (int(first), bool(links)) == (code, is_up)
