"""Pods under gVisor, which cannot take an interface down."""

import json
import subprocess

import pytest

from sandyard.binaries import binary
from sandyard.testing.target import eventually
from support.cluster import BASE, CONTROL_PLANE, running_cluster
from support.engines import BUSYBOX, busybox_root, run, unpacked
from support.harness import refusal

pytestmark = [pytest.mark.engines, pytest.mark.long, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def runsc():
    return unpacked("trixie", "runsc") / "usr/bin/runsc"


def test_the_guest_deletes_the_interfaces_of_gvisors_own_network_stack(runsc, scratch):
    (root := scratch / "root").mkdir()
    for name, program in (("busybox", BUSYBOX), ("guest", binary("guest"))):
        (root / name).write_bytes(program.read_bytes())
        (root / name).chmod(0o755)
    powers = dict.fromkeys(("bounding", "effective", "permitted"), ("CAP_NET_ADMIN",))
    script = "/busybox ip link add eth0 type veth && /busybox ip -o link && exec /guest --cut-off"
    env = ["SANDYARD_GUEST_POD=192.0.2.1", "SANDYARD_GUEST_NODE=192.0.2.2"]
    process = {"cwd": "/", "args": ["/busybox", "sh", "-c", script], "env": env, "capabilities": powers}
    (scratch / "config.json").write_text(json.dumps({"process": process, "root": {"path": "root"}}))
    flags = "--root", scratch / "state", "--ignore-cgroups", "--network=none"
    assert "eth0: <UP" in run("unshare", "--net", "--mount", runsc, *flags, "run", "--bundle", scratch, "trial")


def test_a_pod_runs_with_no_network_and_one_that_cannot_be_cut_off_does_not(own, runsc, scratch):
    """Debian's runsc cannot join its own network stack to a pod's on a recent kernel, so these are the other modes."""
    gvisors = {"runsc": f"{runsc} --network=none", "runsc-host": f"{runsc} --network=host"}
    serve = "socat", f"TCP-LISTEN:8099,bind={CONTROL_PLANE},fork,reuseaddr", "SYSTEM:echo reached"
    reach = f"timeout 3 nc {CONTROL_PLANE} 8099"
    with running_cluster(scratch, gvisors=gvisors) as cluster, subprocess.Popen(cluster.command("run", *serve)) as peer:
        try:
            kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
            cluster.add(*(kind | {"metadata": {"name": name}, "handler": name} for name in gvisors))
            own.configure("".join(cluster.table(name, runtime_class=name) for name in gvisors))
            ordinary = "--restart=Never", "--overrides", json.dumps({"spec": {"runtimeClassName": "runsc-host"}})
            cluster.kubectl("run", "ordinary", "--image", BASE, *ordinary, "--command", "--", "sh", "-c", reach)
            eventually(lambda: cluster.pods()["ordinary"]["status"]["phase"] != "Pending", 60)
            assert eventually(lambda: cluster.kubectl("logs", "ordinary")) == "reached\n"

            for image in (None, cluster.load("localhost/untrusted:1", busybox_root())):
                with own.client.create(image=image, isolation="user-kernel", backend="runsc") as box:
                    box.files.write("f", "text")
                    assert ("gVisor" in box.exec("dmesg").stdout, box.exec("cat f").stdout) == (True, "text")
                    assert [line.split()[1] for line in box.exec("ip -o link").stdout.splitlines()] == ["lo:"]
                    assert (box.exec(reach).stdout, box.exec("ip link add eth0 type veth").ok) == ("", False)
                assert box.latest.cleanup == "confirmed"

            assert "taking the pod's network down" in refusal(own.client.create, backend="runsc-host").message
            assert [backend.capabilities.health for backend in own.client.backends()] == ["ok", "degraded"]
        finally:
            peer.terminate()
