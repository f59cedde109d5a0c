"""The official SDKs, unchanged, against a real server."""

import os
from types import SimpleNamespace

import pytest
from e2b import Sandbox

from sandyard import Client
from support.harness import Served

CONFIG = """
[tenants."*"]
max_requests_per_second = 10000

[tenants.strict]
max_sandboxes = 2
policy = { max_ttl = "1h", networks = ["none"], public_previews = false }
"""


@pytest.fixture(scope="session")
def api(session_scratch, new_home):
    with new_home(session_scratch / "e2b") as own:
        own.configure(CONFIG)
        with Served(own) as served:
            yield served


@pytest.fixture
def account(api, monkeypatch):
    """A tenant of this test's own, which the variables point at."""
    tenant = f"t{os.urandom(4).hex()}"
    key = api.key(tenant).key
    for name, value in {"API_URL": api.url, "SANDBOX_URL": api.url, "API_KEY": key, "DOMAIN": "e2b.invalid"}.items():
        monkeypatch.setenv(f"E2B_{name}", value)
    with Client(api.url, key) as native:
        yield SimpleNamespace(key=key, tenant=tenant, native=native, url=api.url)
        native.delete_all(everything=True)


@pytest.fixture
def sbx(account):
    return Sandbox.create()
