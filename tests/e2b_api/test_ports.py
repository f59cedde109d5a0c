import http.client
import json
import os
import socket
from urllib.parse import urlsplit

import httpx2
import pytest
import trustme
from e2b import Sandbox
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from sandyard.testing.target import eventually
from support.dev_server import serving


def started(account, **options):
    serving(account.native.connect((sbx := Sandbox.create(**options)).sandbox_id))
    return sbx


def get(account, sbx, port=3000, **headers):
    return httpx2.get(f"{account.url}/v1/x?y", headers={"Host": sbx.get_host(port), **headers})


def websocket(account, sbx, **headers):
    link = socket.create_connection(("127.0.0.1", urlsplit(account.url).port))
    return connect(f"ws://{sbx.get_host(3000)}/", sock=link, additional_headers=headers, max_size=None)


def test_a_port_is_reached_by_its_host_or_by_headers(account):
    sbx = started(account)
    seen = get(account, sbx).json()
    assert (seen["path"], seen["host"]) == ("/v1/x?y", f"3000-{sbx.sandbox_id}.e2b.invalid")
    link = http.client.HTTPConnection(urlsplit(account.url).netloc)
    link.request("GET", "/healthz")  # a proxy may use one connection for the API and for ports
    assert link.getresponse().read()
    link.request("GET", "/", headers={"E2b-Sandbox-Id": sbx.sandbox_id, "E2b-Sandbox-Port": 3000})
    assert "e2b-sandbox-id" not in (seen := json.load(link.getresponse())) and seen["path"] == "/"
    with websocket(account, sbx) as echo:
        echo.send(data := os.urandom(3_000_000))
        assert (echo.recv(), echo.recv()) == (sbx.get_host(3000), data)
    closed = get(account, sbx, 3001)
    assert (closed.status_code, "port is not open" in closed.text) == (502, True)
    sbx.kill()
    gone = get(account, sbx)
    assert (gone.status_code, "was not found" in gone.text) == (502, True)


def test_a_private_port_needs_the_traffic_token_of_a_key_that_still_holds(api, account):
    key = api.key(account.tenant)
    sbx = started(account, api_key=key.key, network={"allow_public_traffic": False, "mask_request_host": "a:${PORT}"})
    token = {"E2B-Traffic-Access-Token": sbx.traffic_access_token}
    wrong = {"E2B-Traffic-Access-Token": Sandbox.create().traffic_access_token}
    assert [get(account, sbx, **headers).status_code for headers in ({}, wrong, token)] == [403, 403, 200]
    assert (seen := get(account, sbx, **token).json())["host"] == "a:3000" and "e2b-traffic-access-token" not in seen
    with websocket(account, sbx, **token) as echo:
        echo.recv()
        api.own.client.keys.revoke(key.id)
        with pytest.raises(ConnectionClosed):
            echo.recv(30)
    assert get(account, sbx, **token).status_code == 403


def test_a_public_port_closes_with_its_key_until_another_connects(api, account):
    key = api.key(account.tenant)
    sbx = started(account, api_key=key.key)
    with websocket(account, sbx) as echo:
        echo.recv()
        api.own.client.keys.revoke(key.id)
        with pytest.raises(ConnectionClosed):
            echo.recv(30)
    assert get(account, sbx).status_code == 403
    assert get(account, Sandbox.connect(sbx.sandbox_id)).status_code == 200


def test_a_sandbox_from_our_own_api_is_never_public(account):
    box = serving(account.native.create())
    assert httpx2.get(account.url, headers={"Host": f"3000-{box.id}.e2b.invalid"}).status_code == 502
    sbx = Sandbox.connect(box.id)
    assert get(account, sbx).status_code == 403
    assert get(account, sbx, **{"E2B-Traffic-Access-Token": sbx.traffic_access_token}).status_code == 200


def test_traffic_resumes_a_sandbox_that_asked_for_it_and_can_reach_https(account):
    sbx = Sandbox.create(network={"https_ports": [8443]}, lifecycle={"on_timeout": "pause", "auto_resume": True})
    sbx.files.write("cert.pem", trustme.CA().issue_cert("other.invalid").private_key_and_cert_chain_pem.bytes())
    script = """if True:
        import http.server as web, ssl
        tls, server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), web.HTTPServer(("", 8443), web.SimpleHTTPRequestHandler)
        tls.load_cert_chain("cert.pem")
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.serve_forever()
    """
    sbx.commands.run(script, shell=["python", "-c"], background=True)
    eventually(lambda: get(account, sbx, 8443).status_code != 502)
    sbx.pause()
    assert ("File not found" in get(account, sbx, 8443).text, sbx.is_running()) == (True, True)
