import tempfile
from functools import partial
from pathlib import Path

import pytest

from support import registry as registries
from support.cluster import REGISTRY, running_cluster
from support.engines import reachable
from support.harness import installation


@pytest.fixture(scope="package")
def cluster(session_scratch):
    with running_cluster(Path(tempfile.mkdtemp(dir=session_scratch)), nodes=2) as made:
        yield made
        assert made.pods() == {}


@pytest.fixture(scope="package")
def _server(cluster):
    with installation(cluster.state.parent / "home") as made:
        yield made


@pytest.fixture
def registry(cluster, scratch):
    """A registry that the nodes have at `REGISTRY`, and the proxy in front of it, which can be given faults."""
    with (
        registries.registry(scratch / "registry") as real,
        registries.proxy_to(real) as proxy,
        reachable(proxy.address, REGISTRY, scratch, partial(cluster.command, "run")),
    ):

        class Handler(proxy.RequestHandlerClass):
            def do_HEAD(self):
                self.do_GET()

            def answer(self, status, body=b"", headers=(), length=None):
                super().answer(status, b"" if self.command == "HEAD" else body, headers, length or len(body))

        proxy.RequestHandlerClass = Handler
        yield real, proxy


@pytest.fixture
def site(_server, cluster):
    """One server for all tests. Their sandboxes are deleted together, since a pod takes two seconds to go."""
    _server.configure(cluster.table())
    yield _server
    _server.client.delete_all(everything=True)
