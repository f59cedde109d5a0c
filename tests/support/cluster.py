"""A real Kubernetes cluster in namespaces of its own, for the tests that `--engines` turns on."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from sandyard.binaries import host_arch
from sandyard.testing.images import Layout, Member, tar_of
from sandyard.testing.target import eventually
from support.engines import TOOLS as ALL_TOOLS
from support.engines import busybox_root, run
from support.harness import REPO, free_port
from support.tables import backend_table

RIG = REPO / "tests/kubernetes/cluster"
TOOLS = ALL_TOOLS / "kubernetes"
NAMESPACE = "sandyard"
BASE = "localhost/base:1"
CONTROL_PLANE = "10.250.0.1"  # its address in the cluster's own network
REGISTRY = f"{CONTROL_PLANE}:5000"  # nodes pull from whatever a test puts there


def archive_of(name, root, **settings):
    layout = Layout()
    image = layout.image([root], host_arch(), **settings)
    return layout.archive(image | {"annotations": {"io.containerd.image.name": name}})


class Cluster:
    """Its nodes are node1, node2 and so on. `kubeconfig` has the rights of deploy/kubernetes/rbac.yaml alone."""

    def __init__(self, state, nodes):
        self.state = state
        self.nodes = [f"node{number + 1}" for number in range(nodes)]
        self.admin = state / "k8s-live/kubeconfig"
        self.authority = state / "k8s-live/pki/ca.crt"
        self.kubeconfig = state / "role.json"
        self.port = self.token = None
        self._volumes = 0

    def command(self, verb, *arguments):
        return ["env", f"TOOLS={TOOLS}", *map(str, (RIG, verb, self.state, *arguments))]

    def kubectl(self, *arguments, **options):
        """As the administrator."""
        where = "--kubeconfig", self.admin, "--cache-dir", self.state / "cache", "--namespace", NAMESPACE
        return run(TOOLS / "bin/kubectl", *where, *arguments, **options)

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o", "json"))

    def add(self, *objects):
        self.kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def table(self, name="kubernetes", **keys):
        """Its `base` is BusyBox, which the nodes have. They reach no registry."""
        keys = {"driver": "kubernetes", "kubeconfig": str(self.kubeconfig), "base_image": BASE} | keys
        return backend_table(name, keys)

    def pods(self):
        """By their sandbox's ID, or else their name."""
        found = ((pod["metadata"], pod) for pod in self.get("pods")["items"])
        return {about.get("labels", {}).get("sandyard.sandbox", about["name"]): pod for about, pod in found}

    def node_of(self, sandbox_id):
        return self.pods()[sandbox_id]["spec"]["nodeName"]

    def delete_pod(self, sandbox_id, *, force=False):
        """Behind the driver's back. Does not wait, and does not mind if there is none."""
        forced = ["--force", "--grace-period=0"] if force else []
        self.kubectl("delete", "pods", "-l", f"sandyard.sandbox={sandbox_id}", "--wait=false", *forced)

    def running_on(self, node):
        """The pods that have a live container, by the node's own runtime, which answers while it is cut off."""
        ctr = "ctr", "-a", self.state / "k8s-live" / node / "containerd.sock", "-n", "k8s.io"
        live = {row.split()[0] for row in run(*ctr, "tasks", "ls").splitlines() if row.endswith("RUNNING")}
        return live & set(run(*ctr, "containers", "ls", "-q", 'labels."io.cri-containerd.kind"==container').split())

    def cut_off(self, node):
        """Its pods run on, and what is sent to it is lost. The cluster calls it unreachable after 12 seconds."""
        run(*self.command("run", "ip", "link", "set", node, "nomaster"))

    def heal(self, node, *, wait=True):
        run(*self.command("run", "ip", "link", "set", node, "master", "br0"))
        if wait:
            eventually(lambda: self.is_ready(node), 90)

    def is_ready(self, node):
        found = self.get("node", node)
        ready = any(each["type"] == "Ready" and each["status"] == "True" for each in found["status"]["conditions"])
        return ready and not found["spec"].get("taints")

    def load(self, name, root, **settings):
        """An image of one layer, on every node. `settings` are its config's, such as `Env`."""
        (self.state / "image.tar").write_bytes(archive_of(name, root, **settings))
        run(*self.command("load", self.state / "image.tar"))
        return name

    def add_volumes(self, count):
        """Each serves one claim. Every node sees the same folder. Returns their storage class."""
        names = [f"volume{self._volumes + number}" for number in range(count)]
        self._volumes += count
        shared = {"storageClassName": "folders", "capacity": {"storage": "10Gi"}, "accessModes": ["ReadWriteOnce"]}
        paths = {name: {"path": str(self.state / name), "type": "DirectoryOrCreate"} for name in names}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume"}
        self.add(*(volume | {"metadata": {"name": n}, "spec": shared | {"hostPath": paths[n]}} for n in names))
        return "folders"

    def add_gvisor(self, handler, command):
        """Before `up`. `command` is a runsc with its flags."""
        (path := self.state / "runtimes" / handler).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'#!/bin/sh\nRUNSC="{command}" exec {RIG.with_name("runsc")} "$@"\n')
        path.chmod(0o755)

    def up(self):
        (self.state / "images").mkdir(parents=True, exist_ok=True)
        run(*self.command("install"))
        pause = tar_of(Member("catatonit", Path("/usr/bin/catatonit").read_bytes(), 0o755))
        (self.state / "images/pause.tar").write_bytes(
            archive_of("localhost/pause:1", pause, Entrypoint=["/catatonit", "-P"])
        )
        (self.state / "images/base.tar").write_bytes(archive_of(BASE, busybox_root()))
        self.port = free_port()
        run(*self.command("up"), env=os.environ | {"NODES": str(len(self.nodes)), "API_PORT": str(self.port)})
        self.kubectl("apply", "-f", REPO / "deploy/kubernetes/rbac.yaml")
        self.token = self.kubectl("create", "token", "sandyard", "--duration", "24h").strip()
        self.write_kubeconfig(self.kubeconfig, self.token)
        eventually(lambda: "default" in self.kubectl("get", "serviceaccounts"))

    def write_kubeconfig(self, path, token, port=None):
        server = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        path.write_text(json.dumps(config))
        return str(path)

    def down(self):
        run(*self.command("down"))


@contextmanager
def running_cluster(folder, nodes=1, gvisors=None):
    """`folder` needs a short, plain path. `gvisors` has a runsc command for each further runtime handler."""
    cluster = Cluster(folder / "cluster", nodes)
    for handler, command in (gvisors or {}).items():
        cluster.add_gvisor(handler, command)
    try:
        cluster.up()
        yield cluster
    finally:
        cluster.down()
