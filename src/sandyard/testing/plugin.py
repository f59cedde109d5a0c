"""The suite's options and fixtures."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from sandyard import Client, Sandbox
from sandyard.home import Home
from sandyard.testing.target import Target

_UNCONFIRMED = 10  # as on the command line


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("sandyard", "the backend under test").addoption
    add("--backend", default="local", metavar="NAME", help="Its name in your config. Default: local.")
    add("--yes", action="store_true", help="Confirm the cost, for a billable backend.")
    add("--image", metavar="NAME", help="Test this image, in place of the template `base`.")
    add("--image-file", metavar="FILE", help="Import this archive, and test that image.")
    add("--multicall", metavar="PATH", help="Run every command through this BusyBox in the image.")
    add("--busybox", metavar="FILE", help="A static BusyBox on this machine, to build test images from.")
    add(
        "--known-failure",
        action="append",
        default=[],
        metavar="TEST",
        help="This test must fail. If it passes, the run fails.",
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    known = set(config.getoption("known_failure"))
    if unknown := known - {name for item in items for name in (item.name, item.originalname)}:
        raise pytest.UsageError(f"--known-failure: there is no test {', '.join(sorted(unknown))}")
    for item in items:
        if known & {item.name, item.originalname}:
            item.add_marker(pytest.mark.xfail(reason="a known failure", strict=True))


@pytest.fixture(autouse=True)
def _declared(request: pytest.FixtureRequest) -> None:
    for name in (name for mark in request.node.iter_markers("needs") for name in mark.args):
        target: Target = request.getfixturevalue("target")
        target.need(getattr(target.can, name), name)


def _scratch() -> Iterator[Path]:
    # Not pytest's own folder, which can be in memory and whose paths are long.
    folder = Path(tempfile.mkdtemp(prefix="sandyard-test-", dir=os.environ.get("TEST_SCRATCH", "/var/tmp"))).resolve()
    yield folder
    for parent, folders, _ in os.walk(folder):
        for path in (Path(parent, name) for name in folders):
            if not path.is_symlink():
                path.chmod(0o700)
    shutil.rmtree(folder)


scratch = pytest.fixture(_scratch)
session_scratch = pytest.fixture(_scratch, scope="session")


@pytest.fixture(scope="session")
def target(pytestconfig: pytest.Config, session_scratch: Path) -> Iterator[Target]:
    """Provide the backend under test, with your config but a home of its own, so that tests can kill the server."""
    option, config = pytestconfig.getoption, Home.locate().config
    if config.exists():
        os.environ["SANDYARD_CONFIG"] = str(config)
    home = session_scratch / "home"
    with Client(home=home) as client:
        try:
            image = option("image")
            if option("image_file"):
                image = client.images.import_(option("image_file"), "conformance:target").name
            made = Target(client, home, option("backend"), image, option("multicall"))
            if made.billable and not option("yes"):
                cost = f"backend {option('backend')} is billable, and the suite makes about a hundred sandboxes there"
                pytest.exit(f"{cost}; confirm that with --yes", _UNCONFIRMED)
            yield made
            assert "Traceback" not in (home / "server.log").read_text()
        finally:
            left = [client.connect(info.id).delete().id for info in client.list()]
            for stored in client.images.list():
                client.images.delete(stored.name)
            client.stop_server()
    assert left == []


@pytest.fixture
def box(target: Target) -> Iterator[Sandbox]:
    with target.create() as made:
        yield made


@pytest.fixture
def shell(target: Target) -> Iterator[Sandbox]:
    """Provide a sandbox with `sh` and the usual small programs."""
    target.need_shell()
    with target.create() as made:
        yield made
