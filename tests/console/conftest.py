import os

import pytest

from support.harness import Served

CONFIG = """
server.console_hosts = ["Sandyard.Example"]
policy.unless_approved = { max_ttl = "4h" }

[backends.local]
driver = "local"

[backends.metered]
driver = "local"
price = { per_hour = "36", unit = "USD" }

[tenants."*"]
max_sandboxes = 60
verified = true
billing_enrolled = true
"""


@pytest.fixture(scope="session")
def server(session_scratch, new_home):
    with new_home(session_scratch / "console") as own:
        own.configure(CONFIG)
        with Served(own) as served:
            yield served


@pytest.fixture
def tenant():
    return f"t{os.urandom(4).hex()}"


@pytest.fixture
def admin(server, tenant):
    yield (client := server.client(tenant, "admin", owner="analyst"))
    client.delete_all(everything=True)
