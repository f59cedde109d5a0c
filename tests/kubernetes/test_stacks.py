"""Stacks, with each service a pod."""

import pytest

from sandyard.binaries import host_arch
from sandyard.testing.images import Layout, Member, tar_of
from sandyard.testing.target import eventually
from support import registry as registries
from support.engines import busybox_root, run
from support.harness import refusal
from support.stacks import IDLE, compose_file, fetch, output_of, web

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def image(cluster, module_scratch):
    """The server reads its config from a registry. The nodes cannot reach that, and so get the image beforehand."""
    layout = Layout()
    layers = [busybox_root(users=True), tar_of(Member("data/first", b"from the image\n"))]
    top = layout.image(layers, host_arch(), Entrypoint=["env", "ENTERED=yes"])
    with registries.registry(module_scratch / "registry") as registry:
        name = registry.push("service:1", layout, top)
        pinned = {"io.containerd.image.name": f"{registry.address}/service@{top['digest']}"}
        (module_scratch / "image.tar").write_bytes(layout.archive(top | {"annotations": pinned}))
        run(*cluster.command("load", module_scratch / "image.tar"))
        yield name


def project(folder, image, services, **more):
    return compose_file(folder, services={name: {**each, "image": image} for name, each in services.items()}, **more)


def test_services_share_their_networks_and_volumes_and_nothing_else(site, cluster, image, scratch):
    site.configure(cluster.table(storage_class=cluster.add_volumes(1)))
    services = {
        "front": web("front", networks=["outer"]),
        "api": web("api", networks=["outer", "inner"], volumes=["data:/data"]),
        "db": web("db", networks=["inner"], volumes=["data:/data:ro"]),
    }
    path = project(scratch, image, services, networks={"outer": {}, "inner": {}}, volumes={"data": {}})
    with site.client.stacks.up(path) as stack:
        front, api, db = (stack[name] for name in services)
        assert [fetch(api, host) for host in services] == [*services]
        assert front.exec("ping -c1 -W5 api").ok
        assert not front.exec(f"ping -c1 -W1 {stack.latest.services['db'].addresses['inner']}").ok
        assert api.exec("cat /proc/sys/net/ipv4/conf/eth[12]/forwarding").stdout == "0\n0\n"
        api.exec("head -c 5000000 /dev/urandom | tee /data/large >/www/large", check=True)
        assert db.exec("wget -qO- api/large | cmp - /data/large && cat /data/first").stdout == "from the image\n"
        assert "Read-only" in db.exec("touch /data/more").stderr
        assert refusal(stack.stop).subtype == "no_capability"
        site.kill_server()
        eventually(lambda: fetch(front, "api") == "api", 30)
    assert stack.latest.cleanup == "confirmed"
    assert not cluster.pods() and not cluster.get("persistentvolumeclaims")["items"]


@pytest.mark.long
def test_a_services_settings_reach_its_pod(site, image, scratch):
    (scratch / "token").write_text("hunter2-hunter2")
    script = "echo $$(id -u) $$(pwd) $$(hostname) $$(hostname -i) $$ENTERED $$(ulimit -n); exec sleep 600"
    app = {
        "command": ["sh", "-c", script],
        "user": "ada",
        "working_dir": "/data",
        "hostname": "box",
        "ulimits": {"nofile": 333},
        "cap_drop": ["ALL"],
        "read_only": True,
        "tmpfs": "/scratch:size=2m",
        "volumes": ["/data"],
        "secrets": ["token"],
    }
    with site.client.stacks.up(project(scratch, image, {"app": app}, secrets={"token": {"file": "token"}})) as stack:
        app = stack["app"]
        assert eventually(lambda: output_of(app)) == "1000 /data box 172.18.0.2 yes 333\n"
        assert app.exec("df -k /scratch | awk 'NR>1 {print $2}'; wc -c </run/secrets/token").stdout == "2048\n15\n"
        assert app.exec("grep CapEff /proc/self/status", user="root").stdout.split()[1] == "0" * 16
        assert "Read-only" in app.exec("touch /file", user="root").stderr
        assert app.exec("touch /data/more && cat /data/first", user="root").stdout == "from the image\n"


@pytest.mark.long
def test_nothing_passes_between_two_stacks(site, image, scratch):
    one, other = project(scratch / "a", image, {"a": web("a")}), project(scratch / "b", image, {"b": IDLE, "c": IDLE})
    with site.client.stacks.up(one) as first, site.client.stacks.up(other) as second:
        assert second["b"].exec("ping -c1 -W5 c").ok
        assert not any(fetch(box, first.latest.services["a"].addresses["default"]) for box in second.values())


def test_a_shared_volume_needs_a_storage_class(site, scratch):
    sharing = {**IDLE, "volumes": ["data:/data"]}
    path = project(scratch, "127.0.0.1:1/none", {"a": sharing, "b": sharing}, volumes={"data": {}})
    assert "cannot honour volumes" in refusal(site.client.stacks.up, path).message
