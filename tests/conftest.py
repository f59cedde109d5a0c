import glob
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from sandyard import Client
from sandyard.home import Home
from sandyard.server.store.opening import open_database
from sandyard.testing import plugin
from support.browser import install as install_chromium
from support.engines import RIG, busybox_root, run, running_engine
from support.harness import REPO, Served, installation
from support.postgres import PASSWORD, running_postgres
from support.postgres import install as install_postgres
from support.relay import relay_to

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("SANDYARD_", "DOCKER_"))]:
    if not name.startswith("SANDYARD_LIVE_"):  # which lets a test spend at a provider
        del os.environ[name]
# No test may find this machine's own engine or logins.
os.environ.update(DOCKER_HOST="unix:///nonexistent/docker.sock", DOCKER_CONFIG="/nonexistent")
os.environ["REGISTRY_AUTH_FILE"] = "/nonexistent/auth.json"  # this also keeps Podman's usual files from being read
os.environ["PYTHONPATH"] = str(REPO / "tests/support/drivers")


def pytest_addoption(parser):
    parser.addoption("--engines", action="store_true", help="Also test with real engines and databases.")
    parser.addoption("--on-postgres", action="store_true", help="Give each home a database in PostgreSQL.")
    parser.addoption("--fuzz", action="store_true", help="Also fuzz the guest and the HTTP API.")
    parser.addoption("--matrix", action="store_true", help="Also repeat tests on other hosts and providers.")
    parser.addoption("--long", action="store_true", help="Also run what is too long for CI.")
    parser.addoption("--vm", action="store_true", help="Also test on a stock kernel, in QEMU.")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return
    if config.getoption("engines"):
        run(RIG, "install")
        install_postgres()
        install_chromium()
    if config.getoption("vm"):
        run(REPO / "tests/vm/run", "--prepare")
    if config.getoption("fuzz") and not glob.glob("/usr/lib/llvm-*/lib/clang/*/lib/linux/libclang_rt.fuzzer*"):
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-qq", "--no-install-recommends", "clang", "libclang-rt-dev")


# Each of the three workers gets a third of the tests, and another takes from the end of that once it is idle.
LANES = [
    ("tests/vm/", "tests/hosts/", "tests/state/test_crashes"),
    ("tests/kubernetes/", "tests/microvm/", "tests/servers/test_campaign"),
    ("tests/conformance/", "tests/lifecycle/test_failpoints", "tests/hosted/"),
]


def longest_first(items):
    rest, ordered = [item for item in items if not item.nodeid.startswith(sum(LANES, ()))], []
    for number, lane in enumerate(LANES, 1):
        ordered += [item for start in lane for item in items if item.nodeid.startswith(start)]
        room = max(len(items) * number // len(LANES) - len(ordered), 0)
        ordered, rest = ordered + rest[:room], rest[room:]
    return ordered + rest


def pytest_collection_modifyitems(config, items):
    off = {name for name in ("engines", "fuzz", "vm", "matrix", "long") if not config.getoption(name)}
    left_out = [item for item in items if any(map(item.get_closest_marker, off))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    items[:] = longest_first(items)


scratch, session_scratch = plugin.scratch, plugin.session_scratch


@pytest.fixture(scope="module")
def module_scratch(session_scratch):
    """A new folder each time, because a worker that takes tests from another can enter one module twice."""
    return Path(tempfile.mkdtemp(prefix="", dir=session_scratch))


@pytest.fixture(scope="session")
def postgres():
    with running_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def new_home(request):
    server = request.config.getoption("on_postgres") and request.getfixturevalue("postgres")

    def make(path):
        if server:
            os.environ["PGPASSWORD"] = PASSWORD
            path.mkdir(mode=0o700)
            open_database(Home.locate(path), server.new_database()).close()
        return installation(path)

    return make


@pytest.fixture(scope="session")
def shared(session_scratch, new_home):
    """The home of tests that leave its server alone. It is also the SDK's default."""
    os.environ["SANDYARD_HOME"] = str(session_scratch / "home")
    with new_home(session_scratch / "home") as made:
        yield made


@pytest.fixture
def own(scratch, new_home):
    """An empty home."""
    with new_home(scratch / "home") as made:
        yield made


@pytest.fixture
def small_disk_home(scratch):
    """Makes an empty home on a disk of its own, of the given size. That needs root."""
    with ExitStack() as made:

        def make(size):
            (disk := scratch / "disk").mkdir()
            run("mount", "--no-mtab", "-t", "tmpfs", "-o", f"size={size},mode=700", "tmpfs", disk)
            made.callback(run, "umount", "--no-mtab", "--lazy", disk)
            return made.enter_context(installation(disk / "home"))

        yield make


@pytest.fixture
def served(own):
    """A shared server for an empty home."""
    with Served(own) as made:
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


@pytest.fixture(scope="module", params=["local", pytest.param("docker", marks=pytest.mark.engines)])
def place(request, session_scratch):
    """A home with one backend, and the image busybox:1."""
    table = request.getfixturevalue("docker").table() if request.param == "docker" else ""
    with installation(Path(tempfile.mkdtemp(prefix="", dir=session_scratch)) / "home") as made:
        made.configure(table)
        made.kind, made.table = request.param, table
        made.client.images.import_([busybox_root(users=True)], "busybox:1")
        yield made
        made.client.delete_all(everything=True)
        for image in made.client.images.list():
            made.client.images.delete(image.name)
