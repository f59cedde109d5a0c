import os

import pytest

from support.engines import debian_root
from support.harness import installation
from support.world import world_in


@pytest.fixture
def world(scratch, monkeypatch):
    if os.geteuid():
        pytest.skip("a network namespace of its own needs root")
    for name in [name for name in os.environ if name.lower().startswith(("pip_", "npm_")) or "proxy" in name.lower()]:
        monkeypatch.delenv(name)
    with world_in(scratch / "world") as made:
        monkeypatch.setenv("SSL_CERT_FILE", str(made.folder / "ca.pem"))
        yield made


@pytest.fixture
def own(world, scratch):
    """Its server runs in that world."""
    with installation(scratch / "home") as made:
        yield made


@pytest.fixture(params=["local", pytest.param("docker", marks=pytest.mark.engines)])
def table(request):
    """A backend's part of the config. Ask for it first, so that an engine does not start within the world."""
    return request.getfixturevalue("docker_with_python") if request.param == "docker" else ""


@pytest.fixture(scope="session")
def docker_with_python(docker):
    docker.docker("import", debian_root(), "localhost/debian:1")
    return docker.table(base_image="localhost/debian:1")
