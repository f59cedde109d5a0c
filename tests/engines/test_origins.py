"""Which of an engine's images were built there, with each of Docker's image stores and with Podman."""

import socket

import httpx2
import pytest

from sandyard.backends.contract import ExportableImages
from sandyard.backends.docker.images import origin_of
from sandyard.images.manifests import MEDIA_TYPES
from sandyard.images.settings import ImageSettings
from sandyard.server.control.catalog import image_origins
from sandyard.server.control.catalog.registries import Registries, Requester
from sandyard.server.gateway.settings import NetworkSettings
from sandyard.testing.images import Layout
from support import registry as registries
from support.engines import busybox_root, reachable, running_engine
from support.harness import free_port
from support.images import ARCH, docker_save, layer

ID, OTHER = "sha256:" + "a" * 64, "sha256:" + "b" * 64
PORTLESS = {"Repository": "a.test/app"}
PULLED = {"Identity": {"Pull": [{"Repository": "docker.io/library/app"}]}}


@pytest.mark.parametrize(
    ("name", "repo_digests", "api", "more", "origin"),
    [
        ("app:1", [], (1, 41), {}, "built"),
        ("app:1", [f"app@{OTHER}"], (1, 53), {}, "pulled"),
        ("app:1", [f"docker.io/library/app@{OTHER}"], (1, 41), {}, "pulled"),
        ("app:1", [f"acme/webapp@{OTHER}"], (1, 41), {}, "built"),
        ("app:1", [f"localhost/app@{OTHER}"], (1, 41), {}, "built"),
        ("app:1", [f"app@{ID}"], (1, 52), {}, "unknown"),
        ("app:1", [f"app@{ID}"], (1, 53), {}, "built"),
        ("app:1", [f"app@{ID}"], (1, 53), {"Identity": {"Build": [{"Ref": "x"}]}}, "built"),
        ("app:1", [f"app@{ID}"], (1, 53), PULLED, "pulled"),
        ("a.test:5000/app", [f"a.test:5000/app@{ID}"], (1, 53), {"Identity": {"Pull": [PORTLESS]}}, "pulled"),
        ("renamed:1", [f"app@{ID}", f"renamed@{ID}"], (1, 53), PULLED, "built"),
    ],
)
def test_an_engines_account_of_an_image_says_where_it_came_from(name, repo_digests, api, more, origin):
    assert origin_of(name, {"Id": ID, "RepoDigests": repo_digests, **more}, api) == origin


class Forgetful(ExportableImages):
    """An engine with containerd's store that does not say where its image is from."""

    def __init__(self, digest):
        self.digest = digest

    async def holds_image(self, name, *, built_there=False):
        return not built_there

    async def digest_of_unknown_origin(self, name):
        return self.digest

    prepare_image = keep_only_images = own_image = export_image = None  # which telling an origin does not need


@pytest.mark.engines
@pytest.mark.parametrize(
    ("mirror", "source", "is_published", "built"),
    [
        ("up", "down", False, True),
        ("up", "down", True, False),
        ("silent", "up", True, False),
        ("silent", "up", False, True),
        ("down", "down", True, True),
    ],
)
async def test_an_image_counts_as_pulled_only_if_the_registry_or_a_mirror_has_it(
    scratch, monkeypatch, mirror, source, is_published, built
):
    async def no_login(tenant, registry):
        return None

    monkeypatch.setattr(image_origins, "_REGISTRY_TIMEOUT", 2)
    with registries.registry(scratch / "registry") as registry, socket.create_server(("127.0.0.1", 0)) as silent:
        push(registry, "app:1", "is-published")
        published = httpx2.head(
            f"http://{registry.address}/v2/app/manifests/1", headers={"Accept": ", ".join(MEDIA_TYPES)}
        )
        addresses = {"up": registry.address, "down": f"127.0.0.1:{free_port()}"}
        addresses["silent"] = f"127.0.0.1:{silent.getsockname()[1]}"
        settings = ImageSettings(mirrors={addresses[source]: [f"http://{addresses[mirror]}"]})
        asked = image_origins.Origins(Registries(lambda: (settings, NetworkSettings()), no_login))
        engine = Forgetful(published.headers["docker-content-digest"] if is_published else ID)
        assert await asked.was_built_in(engine, Requester("default", True, {}), f"{addresses[source]}/app:1") == built


@pytest.fixture(params=["docker", "containerd"])
def engine(request, scratch):
    if request.param == "docker":
        yield request.getfixturevalue("docker")
    else:
        with running_engine(request.param, scratch) as made:
            yield made


def push(registry, name, marker):
    layout = Layout()
    return registry.push(name, layout, layout.index(layout.image([busybox_root(), layer(marker)], ARCH)))


def started(own, image, **request):
    """Returns the backend, and the files that mark the image."""
    with own.client.create(image=image, **request) as box:
        return box.latest.backend, *(entry.name for entry in box.files.list("/") if entry.name.startswith("is-"))


@pytest.mark.engines
def test_only_an_image_that_was_built_in_the_engine_draws_a_request_there(own, engine, scratch):
    own.configure(f'[backends.local]\ndriver = "local"\n{engine.table()}')
    before = engine.images()
    with registries.registry(scratch / "registry") as registry:
        pulled, built = push(registry, "pulled:1", "is-old"), push(registry, "is-built:1", "is-a-strangers")
        with reachable(registry.address, registry.address, scratch, engine.inside):
            engine.docker("pull", pulled)
        (scratch / "saved.tar").write_bytes(docker_save("localhost/is-built:1"))
        engine.docker("load", "-i", scratch / "saved.tar")
        engine.docker("tag", "localhost/is-built:1", built)
        try:
            assert started(own, pulled, backend="docker") == ("docker", "is-old")
            assert own.client.images.list() == []
            assert started(own, pulled) == ("local", "is-old")
            assert started(own, built) == ("docker", "is-built")

            push(registry, "pulled:1", "is-new")
            own.client.images.pull(pulled)
            assert started(own, pulled, backend="docker") == ("docker", "is-new")
            own.client.images.delete(pulled)
        finally:
            engine.docker("rmi", pulled, built, "localhost/is-built:1")
    assert engine.images() == before


@pytest.mark.engines
@pytest.mark.long
def test_an_image_that_was_built_in_podman_beats_the_stores(own, podman, scratch):
    own.configure(podman.table())
    (scratch / "saved.tar").write_bytes(docker_save("localhost/is-stored:1"))
    own.client.images.import_(scratch / "saved.tar", "localhost/base:1")
    assert started(own, "localhost/base:1") == ("docker",)
