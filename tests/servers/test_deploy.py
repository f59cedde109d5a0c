"""deploy/ as its page describes it: the image is built, and two servers run from it in a cluster."""

import json
import secrets
import subprocess
import tarfile
from pathlib import Path

import pytest
import yaml

from sandyard.testing.target import eventually
from support.cluster import BASE, CONTROL_PLANE, running_cluster
from support.engines import run
from support.harness import REPO

pytestmark = [pytest.mark.engines, pytest.mark.long, pytest.mark.timeout(1800)]

IMAGE = "localhost/sandyard:1"


def build(own, scratch):
    """On a Debian from this machine's own apt sources, since no registry is asked."""
    lists = Path("/etc/apt/sources.list.d/debian.sources"), Path("/etc/apt/sources.list")
    run("mmdebstrap", "--quiet", "--variant=apt", "bookworm", scratch / "debian.tar", next(filter(Path.exists, lists)))
    with tarfile.open(scratch / "debian.tar", "a") as root:  # a mirror may have an authority of its own
        root.add("/etc/ssl/certs/ca-certificates.crt", "./usr/local/share/ca-certificates/host.crt")
    own.client.images.import_(scratch / "debian.tar", "debian:12-slim")
    own.client.images.build(REPO, IMAGE, file=REPO / "deploy/Dockerfile", allow=["package-indexes"])
    own.client.images.export(IMAGE, scratch / "server.tar")
    return scratch / "server.tar"


def for_this_cluster(cluster):
    """It has no registry, and no proxy for Services."""
    config, service, servers = yaml.safe_load_all((REPO / "deploy/kubernetes/server.yaml").read_text())
    config["data"]["config.toml"] += f'base_image = "{BASE}"\n'
    api = {"KUBERNETES_SERVICE_HOST": CONTROL_PLANE, "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    servers["spec"]["template"]["spec"]["containers"][0]["env"] += [{"name": k, "value": v} for k, v in api.items()]
    servers["spec"]["volumeClaimTemplates"][0]["spec"]["storageClassName"] = cluster.add_volumes(2)
    for name in ("volume0", "volume1"):  # fsGroup does nothing to a host's folder
        (cluster.state / name).mkdir()
        (cluster.state / name).chmod(0o777)
    return config, service, servers


def test_two_servers_run_from_the_image_and_stand_in_for_each_other(own, scratch, postgres):
    archive, name = build(own, scratch), postgres.new_database().rpartition("/")[2]
    with running_cluster(scratch) as cluster:
        bridge = "socat", f"TCP-LISTEN:{postgres.port},bind={CONTROL_PLANE},fork", f"UNIX:{postgres.socket}"
        bridging = subprocess.Popen(cluster.command("run", *bridge))
        run(*cluster.command("load", archive))
        values = (
            f"secrets.key={secrets.token_hex(32)}",
            "database=" + postgres.url(name).replace("127.0.0.1", CONTROL_PLANE),
        )
        cluster.kubectl("create", "secret", "generic", "sandyard", *(f"--from-literal={each}" for each in values))
        cluster.add(*for_this_cluster(cluster))
        eventually(lambda: cluster.get("statefulset", "sandyard-server")["status"].get("readyReplicas") == 2, 180)

        def on(number, *command):
            return cluster.kubectl("exec", f"sandyard-server-{number}", "--", "sandyard", *command)

        on(0, "create", "--name", "kept", "--ttl", "30m")
        on(1, "exec", "kept", "-c", "echo before > file")
        cluster.kubectl("delete", "pod", "sandyard-server-0")
        assert on(1, "exec", "kept", "--", "cat", "file") == "before\n"
        assert json.loads(on(1, "-o", "json", "delete", "kept", "--yes", "--wait"))["data"]["cleanup"] == "confirmed"
        bridging.kill()
