"""Images of another architecture, on an engine that has an emulator for it and on one that has none."""

import pytest

from sandyard.testing.images import Layout, image_of
from support import registry as registries
from support.engines import busybox_root, running_engine, unpacked
from support.harness import refusal
from support.images import ARCH, image_failure, layer

pytestmark = pytest.mark.engines

FOREIGN, DEBIAN_NAME = ("aarch64", "arm64") if ARCH == "x86_64" else ("x86_64", "amd64")


def push(registry, name, roots):
    layout = Layout()
    return registry.push(name, layout, layout.index(*(layout.image([root], arch) for arch, root in roots.items())))


def test_an_engine_with_no_emulator_says_so(own, docker, scratch):
    own.configure(docker.table())
    before = docker.images()
    with registries.registry(scratch / "registry") as registry:
        error = image_failure(own.client.create, image=push(registry, "foreign:1", {FOREIGN: layer("a")}))
    assert f"the engine has no emulator for {FOREIGN}" in error.message
    assert f"runs {ARCH}, not {FOREIGN}" in refusal(own.client.create, arch=FOREIGN).message
    assert (docker.containers(), docker.images()) == ([], before)


@pytest.fixture(scope="module", params=["docker", "containerd"])
def emulating(request, module_scratch):
    root = unpacked("trixie", "qemu-user")
    handler = (root / f"usr/share/qemu/binfmt.d/qemu-{FOREIGN}.conf").read_text().strip()
    with running_engine(request.param, module_scratch, handler.replace(":/usr/", f":{root}/usr/")) as engine:
        yield engine


@pytest.fixture(scope="module")
def foreign_root():
    return busybox_root(program=unpacked("trixie", f"busybox-static:{DEBIAN_NAME}") / "usr/bin/busybox")


def machine_of(own, **request):
    with own.client.create(**request) as box:
        return box.exec("uname -m").stdout.strip()


@pytest.mark.long
def test_an_image_is_emulated_only_if_it_has_no_native_build_or_that_is_asked_for(
    own, emulating, foreign_root, scratch
):
    own.configure(emulating.table())
    with registries.registry(scratch / "registry") as registry, registries.proxy_to(registry) as proxy:
        both = push(registry, "both:1", {FOREIGN: foreign_root, ARCH: busybox_root()})
        assert [machine_of(own, image=both, arch=arch) for arch in (FOREIGN, None)] == [FOREIGN, ARCH]

        assert own.client.images.pull(push(registry, "pulled:1", {FOREIGN: foreign_root})).arch == FOREIGN
        push(registry, "only:1", {FOREIGN: foreign_root})
        only = f"{proxy.address}/only:1"
        assert [machine_of(own, image=only) for _ in range(2)] == [FOREIGN] * 2
        proxy.requests.clear()
        assert (machine_of(own, image=only), proxy.requests) == (FOREIGN, [])
        assert "is needed" in image_failure(own.client.create, image=only, arch=ARCH).message
        neither = push(registry, "neither:1", {"s390x": layer("a")})
        assert f"s390x, and {ARCH} is needed" in image_failure(own.client.create, image=neither).message

        proxy.faults["1"] = [404] * 2
        own.kill_server()
        assert machine_of(own, image=only) == FOREIGN
        (scratch / "context").mkdir()
        (scratch / "context/Dockerfile").write_text(f"FROM {only}\nENV A=b\n")
        assert (own.client.images.build(scratch / "context", "built:1").arch, proxy.faults["1"]) == (FOREIGN, [])


@pytest.mark.long
@pytest.mark.parametrize("holder", ["store", "engine"])
def test_an_emulated_sandbox_has_a_network_and_can_be_stopped_saved_and_built_on(
    own, emulating, foreign_root, scratch, holder
):
    own.configure(emulating.table())
    name = f"localhost/in-{holder}:1"
    assert own.client.images.import_(image_of([foreign_root], FOREIGN), name).arch == FOREIGN
    if holder == "engine":
        own.client.images.export(name, scratch / "saved.tar")
        own.client.images.delete(name)
        emulating.docker("load", "-i", scratch / "saved.tar")
    with own.client.create(image=name, allow="files.internal") as box:
        assert "198.18.0.1" in box.exec("uname -m >made; ip address").stdout
        snapshot = box.snapshot()
    with own.client.create(snapshot=snapshot.snapshot_id) as copy:
        copy.stop()
        copy.resume()
        assert (snapshot.arch, copy.exec("cat made; uname -m").stdout.split()) == (FOREIGN, [FOREIGN] * 2)

    (context := scratch / "context").mkdir()
    for number, flag in enumerate(["", f"--platform=linux/{DEBIAN_NAME}"]):
        (context / "Dockerfile").write_text(f"FROM {flag} {name}\nRUN uname -m >/built{number}\n")
        assert own.client.images.build(context, "built:1").arch == FOREIGN
        with own.client.create(image="built:1") as box:
            assert box.files.read_text(f"/built{number}") == f"{FOREIGN}\n"
