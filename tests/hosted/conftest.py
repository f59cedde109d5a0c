import pytest

from support.boat import StandIn
from support.e2b import provider


@pytest.fixture(scope="module")
def users(host):
    if not host["users"]:
        pytest.skip("this user has no subordinate IDs")


@pytest.fixture(scope="module")
def served(new_home, module_scratch, users):
    """Our own E2B API, as the provider behind a stand-in."""
    with provider(new_home, module_scratch / "provider") as made:
        yield made


@pytest.fixture(scope="module")
def boat(shared, users):
    with StandIn(shared.client) as made:
        yield made
