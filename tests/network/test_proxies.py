"""SOCKS proxies, and settings of proxies and authorities that are wrong. The proxy is microsocks."""

import http.server
import json
import shutil
import socket
import socketserver
import subprocess
import threading

import pytest

from sandyard import Client
from sandyard.testing.target import eventually
from support.engines import apt_install
from support.harness import Served, listens, refusal
from support.world import PRIVATE

LOGIN = "me:p%40ss"


@pytest.fixture(scope="module")
def microsocks():
    """Ask for it first, since the world has no way to a package mirror."""
    if not shutil.which("microsocks"):
        apt_install("microsocks")


@pytest.fixture
def proxy(microsocks, world, scratch):
    """Returns a function that says where the proxy has connected so far."""
    command = "microsocks", "-i", "127.0.0.1", "-p", "1080", "-u", "me", "-P", "p@ss"
    with (scratch / "proxy.log").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        eventually(lambda: listens(1080))
        yield lambda: [line.split()[-1] for line in (scratch / "proxy.log").read_text().splitlines()]
        process.kill()


def first_line(box, host, port):
    """What a server answers to a request for its first page."""
    script = f"exec 3<>/dev/tcp/{host}/{port} && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && head -1 <&3"
    result = box.exec(script)
    return result.stdout.strip() or " ".join(denial.reason for denial in result.denials)


@pytest.mark.engines
@pytest.mark.parametrize("resolves", [False, True])
def test_the_gateway_goes_out_through_socks(proxy, own, world, resolves):
    world.names["inner.site.test"] = [PRIVATE]
    own.configure(f'[network]\nproxy = "socks5://{LOGIN}@127.0.0.1"\nproxy_resolves = {json.dumps(resolves)}')
    box = own.client.create(network="open")
    assert [first_line(box, host, 80) for host in ("a.site.test", "inner.site.test")] == [
        "HTTP/1.0 200 OK",
        "private_address",
    ]
    assert proxy() == ["a.site.test:80" if resolves else "11.22.33.44:80"]


@pytest.mark.engines
@pytest.mark.parametrize(
    ("address", "words"),
    [("me:wrong@127.0.0.1", "refused its login"), ("127.0.0.1", "wants a login"), ("127.0.0.1:7", "the operator's")],
)
def test_doctor_says_why_a_socks_proxy_lets_nothing_through(proxy, own, address, words):
    own.configure(f'[network]\nproxy = "socks5://{address}"')
    box = own.client.create(network="open")
    data = own.json("doctor", "--sandbox", box.id, "--target", "a.site.test:80")[1]["data"]
    assert (data["failed_layer"], words in data["checks"][-1]["detail"]) == ("tcp", True), data


def test_what_a_server_says_first_is_not_lost_in_the_proxys_reply(own):
    """A stand-in, since a real proxy only sometimes sends both in one packet."""

    def serve():
        with listener.accept()[0] as link:
            for answer in (b"\5\0", b"\5\0\0\3\4host\0\0" + b"SSH-2.0-first\n"):
                link.recv(512)
                link.sendall(answer)
            link.recv(512)

    with socket.create_server(("127.0.0.1", 1080)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        own.configure('[network]\nproxy = "socks5://127.0.0.1"')
        assert first_line(own.client.create(network="open"), "a.site.test", 22) == "SSH-2.0-first"


@pytest.mark.engines
@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
def test_the_sdk_reaches_a_server_through_socks_but_loopback_directly(proxy, own, monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://{LOGIN}@127.0.0.1:1080")
    with Served(own, "--listen", "0.0.0.0:8080") as _:
        key = own.client.keys.create(tenant="acme", role="agent").key
        for host in ("127.0.0.1", "yard.site.test"):
            with Client(f"http://{host}:8080", key) as client:
                assert client.list() == []
    assert proxy() == ["yard.site.test:8080"]


@pytest.mark.engines
def test_a_pull_goes_through_socks(proxy, own):
    env = {"ALL_PROXY": f"socks5://{LOGIN}@127.0.0.1:1080"}
    error = own.json("image", "pull", "registry.site.test/missing", env=env)[1]["error"]
    assert (error["details"]["cause"], set(proxy())) == ("not_found", {"registry.site.test:443"})


@pytest.mark.parametrize(
    ("name", "value"),
    [("ALL_PROXY", "socks4://me:hush@127.0.0.1"), ("SSL_CERT_FILE", "/gone/ca.pem"), ("SSL_CERT_FILE", "/etc/passwd")],
)
def test_a_wrong_variable_is_named_at_once_wherever_it_matters(own, monkeypatch, name, value):
    image = "registry.site.test/any"
    errors = [
        own.json(*command, env={name: value})[1]["error"]["message"]
        for command in (["image", "pull", image], ["run", "--image", image, "--", "true"])
    ]
    assert own.cli("run", "--", "true", env={name: value}).returncode == 0
    monkeypatch.setenv(name, value)
    with Client("https://yard.site.test", "sy_key") as client:
        errors.append(refusal(client.list).message)
    assert [(name in message, "hush" in message) for message in errors] == [(True, False)] * 3, errors


@pytest.mark.matrix
@pytest.mark.parametrize("answer", [b"\5\0", b"HTTP/1.1 400 Bad Request\r\n\r\n"], ids=["hangs up", "speaks HTTP"])
def test_a_socks_handshake_that_breaks_is_a_failed_connection_and_no_bug(own, monkeypatch, answer):
    """A stand-in, which hangs up as `ssh -D` does when it cannot reach the target."""

    class Handshake(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(512)
            self.request.sendall(answer)
            if answer.startswith(b"\5"):
                self.request.recv(512)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 1080), Handshake) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1080")
        error = refusal(own.client.images.pull, "registry.site.test/any")
        assert (error.details["cause"], "SOCKS" in error.message) == ("unreachable", True)
        with Client("https://yard.site.test", "sy_key") as client:
            assert "SOCKS" in refusal(client.list).message
        proxy.shutdown()


def test_no_login_goes_in_the_clear_to_a_token_service_that_a_plain_registry_names(own, monkeypatch):
    monkeypatch.setenv("LOGIN_PASSWORD", "hush")

    class Challenge(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Bearer realm="http://tokens.site.test/token"')
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 5002), Challenge) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        own.client.images.login("127.0.0.1:5002", "ada", from_env="LOGIN_PASSWORD")
        assert "which is not HTTPS" in refusal(own.client.images.pull, "127.0.0.1:5002/app").message
        registry.shutdown()
