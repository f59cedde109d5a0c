import tempfile
from pathlib import Path

import pytest

from support.cluster import running_cluster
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
def site(_server, cluster):
    """One server for all tests. Their sandboxes are deleted together, since a pod takes two seconds to go."""
    _server.configure(cluster.table())
    yield _server
    _server.client.delete_all(everything=True)
