"""A key that is revoked through one server ends what it has open on another."""

import httpx2
import pytest
from websockets import ConnectionClosedError
from websockets.sync.client import connect

from sandyard import Client
from support.dev_server import serving
from support.servers import two_servers

pytestmark = pytest.mark.engines


def test_a_preview_ends_at_once(scratch, postgres):
    with two_servers(scratch, postgres.new_database()) as (first, second):
        key = second.admin.keys.create(tenant="acme", role="agent")
        with Client(first.url, key.key) as client:
            url = serving(client.create(env={"A": "b"})).ports.expose(3000, public=True).url
        with connect(url.replace("http", "ws"), proxy=None) as link:
            link.recv()
            second.admin.keys.revoke(key.id)
            with pytest.raises(httpx2.TransportError):
                httpx2.get(url, trust_env=False)
            with pytest.raises(ConnectionClosedError):
                link.recv(30)
