"""Whose login a pull uses, and where it may connect. Every registry here is a small one on loopback."""

import asyncio
import base64
import json
import socket
import ssl
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address

import httpx2
import pytest

from sandyard import Client, ErrorCode
from sandyard.model.image import ImageError
from sandyard.server.control.catalog.public_transport import PublicTransport
from sandyard.server.gateway import upstream
from sandyard.testing.images import Layout, digest_of
from sandyard.testing.target import eventually
from support import registry as registries
from support.engines import run
from support.folders import folder
from support.harness import refusal
from support.images import ARCH, files_in, image_failure, layer

LOGIN = f"Basic {registries.BASIC}"


class _Registry(BaseHTTPRequestHandler):
    """Serves `content` by the last part of the path. `answers` replaces that with a status and headers."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        server.requests.append((name, self.headers["Authorization"]))
        status, headers, body = 200 if name in server.content else 404, {}, server.content.get(name, b"")
        if server.private and self.headers["Authorization"] != LOGIN:
            status, headers, body = 401, {"WWW-Authenticate": 'Basic realm="tests"'}, b""
        elif name in server.answers:
            (status, headers), body = server.answers[name], b""
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(body[:-1])
            if name in server.stalled:
                server.released.wait(60)
            self.wfile.write(body[-1:])


@pytest.fixture
def new_registry():
    """Each has the one image `name`, of the one layer `blob`."""

    def make(data, *, private=False):
        layout = Layout()
        top = layout.image([data], ARCH)
        content = layout.blobs | {"1": layout.blobs[top["digest"]]}
        state = {"content": content, "answers": {}, "requests": [], "stalled": set(), "released": threading.Event()}
        server = running.enter_context(registries.serving(_Registry, private=private, **state))
        running.callback(server.released.set)
        server.name, server.blob = f"{server.address}/app:1", digest_of(data)
        return server

    with ExitStack() as running:
        yield make


@pytest.fixture(scope="module")
def home(module_scratch, new_home):
    """Its server's Docker logins are in the folder `docker` beside it."""
    (docker := module_scratch / "registries-docker").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_CONFIG", str(docker))
        with new_home(module_scratch / "registries") as made:
            made.docker = docker
            yield made


@pytest.fixture
def tenant(home, request):
    """Gives a client of a tenant that no other test has."""
    prefix = digest_of(request.node.name.encode())[-12:]
    with ExitStack() as clients:

        def make(name):
            client = clients.enter_context(Client(home=home.home, tenant=f"{prefix}.{name}"))
            clients.callback(client.delete_all, everything=True)
            return client

        yield make


def allow(home, *servers, more=""):
    home.configure(f"[images]\ninsecure_registries = {json.dumps([each.address for each in servers])}\n{more}")


def log_the_server_in(home, server):
    (home.docker / "config.json").write_text(json.dumps({"auths": {server.address: {"auth": registries.BASIC}}}))


def test_the_servers_login_serves_only_its_owner(home, tenant, new_registry, scratch):
    private, other = new_registry(layer("private"), private=True), tenant("other")
    allow(home, private)
    log_the_server_in(home, private)
    assert files_in(home.client, private.name) == ["private"]
    [digest] = [image.digest for image in home.client.images.list() if image.name == private.name]
    private.requests.clear()

    for name in (private.name, f"{private.name}@{digest}"):
        assert "sandyard image login" in image_failure(other.create, image=name).message
        assert image_failure(other.images.pull, name).details["cause"] == "denied"
        context = folder(scratch / "context", {"Dockerfile": f"FROM {name}\n"})
        assert image_failure(other.images.build, context, "mine:1").details["cause"] == "denied"
    assert "no login is stored" in refusal(other.templates.create, "theirs", image=private.name).message
    refusal(other.templates.create, "latest", image=f"{private.address}/app")
    assert ({login for _, login in private.requests}, other.images.list()) == ({None}, [])


def test_the_operator_can_share_an_image_that_needs_the_servers_login(home, tenant, new_registry):
    private, other = new_registry(layer("shared"), private=True), tenant("other")
    allow(home, more=f'[tenants."*"]\nshared_images = ["{private.address}/app"]')
    log_the_server_in(home, private)
    assert files_in(other, private.name) == ["shared"]
    assert "private_registries" in image_failure(other.images.pull, f"{private.address}/another:1").message


def test_a_tenants_login_is_its_own_and_is_never_shown(home, new_registry, tenant):
    private, other = new_registry(layer("hers"), private=True), tenant("other")
    home.configure(f'[images]\nprivate_registries = ["{private.address}"]')
    arguments = "image", "login", f"http://{private.address}/", "-u", registries.USER, "--password-stdin"
    done = home.cli(*arguments, input=registries.PASSWORD + "\n", env={"SANDYARD_TENANT": "ada"})
    assert done.returncode == 0, done.stderr
    with Client(home=home.home, tenant="ada") as ada:
        assert files_in(ada, private.name) == ["hers"]
        assert [(each.registry, each.username) for each in ada.images.logins()] == [(private.address, "ada")]
        for client in (other, home.client):
            assert (client.images.logins(), image_failure(client.images.pull, private.name).code) == (
                [],
                ErrorCode.PERMISSION_DENIED,
            )
            assert refusal(client.images.logout, private.address).subtype == "login_not_found"

        secret = registries.PASSWORD.encode()
        files = [path for path in (*home.home.glob("store/*"), home.home / "server.log") if path.is_file()]
        assert [
            path for path in files if secret[:6] in (data := path.read_bytes()) or base64.b64encode(secret) in data
        ] == []

        assert [ada.images.logout(private.address, request_id="out").replayed for _ in range(2)] == [False, True]
        assert "no login is stored" in image_failure(ada.images.pull, private.name).message


@pytest.mark.parametrize(
    ("registry", "username", "password", "named"),
    [
        ("ada:hunter2@a.invalid", "ada", b"x", "registry's host"),
        ("a.invalid/team", "ada", b"x", "registry's host"),
        ("a.invalid", "a:b", b"x", "no colon"),
        ("a.invalid", "ada", b"\n", "cannot be empty"),
        ("a.invalid", "ada", b"hunter2" * 3000, "16 KiB"),
        ("a.invalid", "ada", b"hunter2\xff", "password"),
    ],
    ids=["userinfo", "path", "username", "empty", "long", "binary"],
)
def test_a_bad_login_is_refused_without_quoting_it(tenant, scratch, registry, username, password, named):
    (scratch / "password").write_bytes(password)
    error = refusal(tenant("ada").images.login, registry, username, from_file=scratch / "password")
    assert (named in error.message, "hunter2" in error.message) == (True, False), error.message


def test_a_tenant_reaches_no_private_address_that_the_config_does_not_name(home, tenant, new_registry):
    inner, other = new_registry(layer("inner")), tenant("other")
    allow(home)
    port = inner.server_port
    for host in ("127.0.0.1", "localhost", "127.1", "2130706433", "[::ffff:7f00:1]"):
        for call in (other.images.pull, lambda name: other.create(image=name)):
            assert "private_registries" in image_failure(call, f"{host}:{port}/app:1").message, host
    assert inner.requests == []
    assert files_in(home.client, inner.name) == ["inner"]


@pytest.mark.parametrize("way", ["manifest", "blob", "token"])
def test_a_registry_cannot_lead_a_tenants_pull_to_another_private_address(home, tenant, new_registry, way):
    data, other = layer("inner"), tenant("other")
    outer, inner = new_registry(data), new_registry(data)
    asked = {"manifest": "1", "blob": outer.blob, "token": "token"}[way]
    if way == "token":
        outer.answers["1"] = 401, {"WWW-Authenticate": f'Bearer realm="http://{inner.address}/token"'}
    else:
        outer.answers[asked] = 307, {"Location": f"http://{inner.address}/{asked}"}
    allow(home, outer)
    assert f"leads to {inner.address}" in image_failure(other.images.pull, outer.name).message
    assert inner.requests == []

    allow(home, outer, inner)
    refusal(other.images.pull, outer.name) if way == "token" else other.images.pull(outer.name)
    assert inner.requests == [(asked, None)]


def test_a_foreign_layers_address_is_never_followed(home, tenant, new_registry):
    outer, inner = new_registry(data := layer("foreign")), new_registry(data)
    manifest = json.loads(outer.content["1"])
    manifest["layers"][0]["urls"] = [f"http://{inner.address}/{inner.blob}"]
    outer.content["1"] = json.dumps(manifest).encode()
    del outer.content[outer.blob]
    allow(home, outer)
    assert (image_failure(tenant("other").images.pull, outer.name).details["cause"], inner.requests) == (
        "not_found",
        [],
    )


def test_a_stalled_pull_neither_holds_up_another_tenants_nor_gets_its_layer(home, tenant, new_registry):
    data, ada, other = layer("hers", 100_000), tenant("ada"), tenant("other")
    hers, empty = new_registry(data), new_registry(data)
    allow(home, hers, empty)
    empty.content[empty.blob] = bytes(len(data))  # it knows the layer's digest and size, and not its contents
    empty.stalled.add(empty.blob)
    waiting = other.create(image=empty.name, wait=False)
    eventually(lambda: (now := waiting.info().progress) and now.done)
    with ada.create(image=hers.name, startup_timeout=20):
        waiting.cancel()
        empty.released.set()
        assert image_failure(other.images.pull, empty.name).details["cause"] == "corrupt"


class _Proxy(BaseHTTPRequestHandler):
    """Notes where each CONNECT was to go, and answers in that host's place. It connects to nothing."""

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.server.targets.append(self.path)
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as secure:
            self.server.heads.append(secure.recv(65536))
            secure.sendall(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")


@pytest.fixture
def proxy(scratch, monkeypatch):
    """All traffic goes to it, and names are looked up only in its `names`, each answer once."""
    key, cert = scratch / "key", scratch / "cert"
    subject = "-subj", "/CN=tests", "-addext", "subjectAltName=DNS:registry.invalid"
    curve = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"
    run("openssl", "req", "-x509", *curve, "-nodes", "-keyout", key, "-out", cert, *subject)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
    with registries.serving(_Proxy, tls=tls, targets=[], heads=[], names={}) as server:

        async def resolve(name):
            if not server.names.get(name):
                raise socket.gaierror
            return [ip_address(server.names[name].pop(0))]

        monkeypatch.setattr(upstream, "resolve", resolve)
        for name, value in {"https_proxy": f"http://{server.address}", "no_proxy": "", "SSL_CERT_FILE": cert}.items():
            monkeypatch.setenv(name, str(value))
        yield server


def fetch(host, *, proxy_resolves=False):
    async def get():
        async with httpx2.AsyncClient(transport=PublicTransport((), proxy_resolves=proxy_resolves)) as http:
            return (await http.get(f"https://{host}/v2/")).status_code

    return asyncio.run(get())


PUBLIC = "192.0.3.1"  # only ever a word in a CONNECT to the proxy above


def test_a_proxy_is_sent_the_address_that_was_checked_and_the_certificate_must_fit_the_name(proxy):
    proxy.names.update({"registry.invalid": [PUBLIC, "127.0.0.1"], "other.invalid": [PUBLIC]})
    assert (fetch("registry.invalid"), proxy.targets) == (204, [f"{PUBLIC}:443"])
    assert b"Host: registry.invalid\r\n" in proxy.heads[0]
    with pytest.raises(ImageError, match="private or loopback"):
        fetch("registry.invalid")
    with pytest.raises(httpx2.ConnectError, match="proxy_resolves"):
        fetch("registry.invalid")
    assert len(proxy.targets) == 1
    with pytest.raises(httpx2.ConnectError, match="certificate"):
        fetch("other.invalid")


def test_a_proxy_that_resolves_names_gets_none_that_is_known_to_be_private(proxy):
    proxy.names["registry.invalid"] = ["127.0.0.1"]
    with pytest.raises(ImageError, match="private or loopback"):
        fetch("registry.invalid", proxy_resolves=True)
    assert (fetch("registry.invalid", proxy_resolves=True), proxy.targets) == (204, ["registry.invalid:443"])


@pytest.mark.engines
def test_an_engines_own_images_are_the_owners_but_for_its_base(own, docker, new_registry, scratch):
    private = new_registry(layer("private"), private=True)
    allow(own, private, more=docker.table())
    docker.docker("tag", "localhost/base:1", private.name)
    context = folder(scratch / "context", {"Dockerfile": f"FROM {private.name}\n"})
    try:
        with Client(home=own.home, tenant="other") as other:
            own.client.create(image=private.name).delete()
            assert "no login is stored" in image_failure(other.create, image=private.name).message
            assert image_failure(other.images.build, context, "mine:1").details["cause"] == "denied"
            other.create().delete()
            allow(own, private, more=f'{docker.table()}[tenants.other]\nshared_images = ["{private.name}"]')
            other.create(image=private.name).delete()
    finally:
        docker.docker("rmi", private.name)
