import os

import pytest
from hypothesis import settings

from sandyard import Client
from sandyard.testing import plugin
from support.engines import RIG, run, running_engine
from support.harness import REPO, installation
from support.relay import relay_to

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("SANDYARD_", "DOCKER_"))]:
    del os.environ[name]
# No test may find this machine's own engine or logins.
os.environ.update(DOCKER_HOST="unix:///nonexistent/docker.sock", DOCKER_CONFIG="/nonexistent")
os.environ["PYTHONPATH"] = str(REPO / "tests/support/drivers")


def pytest_addoption(parser):
    parser.addoption("--engines", action="store_true", help="Also test with real Docker, Podman and registries.")


def pytest_configure(config):
    if config.getoption("engines") and not hasattr(config, "workerinput"):
        run(RIG, "install")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("engines"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("engines")])
        items[:] = [item for item in items if not item.get_closest_marker("engines")]


scratch, session_scratch = plugin.scratch, plugin.session_scratch


@pytest.fixture(scope="session")
def shared(session_scratch):
    """The home of tests that leave its server alone. It is also the SDK's default."""
    os.environ["SANDYARD_HOME"] = str(session_scratch / "home")
    with installation(session_scratch / "home") as made:
        yield made


@pytest.fixture
def own(scratch):
    """An empty home."""
    with installation(scratch / "home") as made:
        yield made


@pytest.fixture
def box(shared):
    with shared.client.create() as made:
        yield made


@pytest.fixture
def relay(shared):
    shared.server()
    with relay_to(shared.home / "server.sock") as made:
        yield made


@pytest.fixture
def relayed(relay, box):
    """The same sandbox as `box`, through the relay."""
    with Client(relay.url) as client:
        yield client.connect(box.id)


@pytest.fixture(scope="session")
def host(shared):
    """Which of the backend's checks pass here."""
    return {check.name: check.ok for check in shared.client.backends()[0].capabilities.checks}


@pytest.fixture
def needs_limits(host):
    if not host["limits"]:
        pytest.skip("no cgroup is delegated to this user")


@pytest.fixture
def needs_users(host):
    if not host["users"]:
        pytest.skip("this user has no subordinate IDs")


@pytest.fixture(scope="session")
def docker(session_scratch):
    with running_engine("docker", session_scratch) as engine:
        yield engine


@pytest.fixture
def podman(scratch):
    with running_engine("podman", scratch) as engine:
        yield engine
