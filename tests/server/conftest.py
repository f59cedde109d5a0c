import httpx2
import pytest


@pytest.fixture
def http(shared):
    shared.server()
    transport = httpx2.HTTPTransport(uds=str(shared.home / "server.sock"))
    with httpx2.Client(transport=transport, base_url="http://sandyard", timeout=60) as client:
        yield client
