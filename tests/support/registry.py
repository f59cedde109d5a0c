"""Debian's `docker-registry` on loopback, a token service for it, and a proxy that injects faults."""

import base64
import http.client
import json
import os
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx2

from sandyard.binaries import host_arch
from sandyard.testing.images import Layout
from sandyard.testing.target import eventually
from support.engines import run
from support.harness import free_port, listens

USER, PASSWORD = "ada", "s3cret:é"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def certificate(folder, name="server"):
    """Signed by itself, for 127.0.0.1."""
    key, cert = folder / f"{name}.key", folder / f"{name}.crt"
    subject = "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, *subject)
    return key, cert


@contextmanager
def serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, address=f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body) if length is None else length)]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Registry:
    def __init__(self, storage, port):
        self.storage, self.address = storage, f"127.0.0.1:{port}"

    def push(self, name, layout, top):
        """Returns the image's full name."""
        repository, tag = name.split(":")
        with httpx2.Client(base_url=f"http://{self.address}", trust_env=False) as client:
            for digest, data in layout.blobs.items():
                if data.startswith(b'{"schemaVersion"'):
                    kind = {"Content-Type": json.loads(data)["mediaType"]}
                    url = f"/v2/{repository}/manifests/{tag if digest == top['digest'] else digest}"
                    client.put(url, content=data, headers=kind).raise_for_status()
                else:
                    upload = client.post(f"/v2/{repository}/blobs/uploads/").headers["Location"]
                    client.put(f"{upload}&digest={digest}", content=data).raise_for_status()
        return f"{self.address}/{name}"

    def push_layers(self, name, *layers):
        layout = Layout()
        return self.push(name, layout, layout.image(layers, host_arch()))

    def file_of(self, digest):
        digits = digest.removeprefix("sha256:")
        return self.storage / "docker/registry/v2/blobs/sha256" / digits[:2] / digits / "data"


@contextmanager
def registry(storage, *, auth=None, tls=None, mirror_of=None):
    """With `mirror_of`, it is a pull-through cache of that registry."""
    port = free_port()
    config = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(storage)}},
        "http": {"addr": f"127.0.0.1:{port}"} | ({"tls": tls} if tls else {}),
    } | ({"auth": auth} if auth else {})
    config |= {"proxy": {"remoteurl": f"http://{mirror_of.address}"}} if mirror_of else {}
    storage.mkdir(exist_ok=True)
    (storage / f"{port}.yml").write_text(json.dumps(config))
    command = ["docker-registry", "serve", storage / f"{port}.yml"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("REGISTRY_")}  # or it is config
    with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: listens(port))
            yield Registry(storage, port)
        finally:
            process.kill()


def _unpadded(data):
    return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")


class _Tokens(_Handler):
    """Gives repositories under `public/` to anyone."""

    def do_GET(self):
        given = self.headers["Authorization"]
        self._issue(parse_qs(urlsplit(self.path).query), given and given == f"Basic {BASIC}")

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self._issue(form, form["refresh_token"] == [PASSWORD])

    def _issue(self, query, known):
        if known is False:
            return self.answer(401)
        name, now = query["scope"][0].split(":")[1], int(time.time())
        access = [{"type": "repository", "name": name, "actions": ["pull"]}] * bool(known or name.startswith("public/"))
        chain = ["".join(self.server.cert.read_text().splitlines()[1:-1])]
        claims = {"iss": "tests", "aud": "tests", "exp": now + 300, "nbf": now - 5, "access": access}
        signed = _unpadded({"typ": "JWT", "alg": "RS256", "x5c": chain}) + b"." + _unpadded(claims)
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", self.server.key], input=signed)
        return self.answer(200, json.dumps({"token": (signed + b"." + _unpadded(signature)).decode()}).encode())


@contextmanager
def guarded(storage, kind, folder):
    """Another registry on the same storage, which wants a login."""
    if kind == "basic":
        run("htpasswd", "-Bbc", folder / "passwords", USER, PASSWORD)
        with registry(storage, auth={"htpasswd": {"realm": "tests", "path": str(folder / "passwords")}}) as made:
            yield made
        return
    key, cert = certificate(folder)
    with serving(_Tokens, key=key, cert=cert) as tokens:
        names = {"service": "tests", "issuer": "tests", "rootcertbundle": str(cert)}
        with registry(storage, auth={"token": {"realm": f"http://{tokens.address}/token", **names}}) as made:
            made.token_service = tokens.address
            yield made


class _Proxy(_Handler):
    def do_GET(self):
        server, name = self.server, urlsplit(self.path).path.rpartition("/")[2]
        server.requests.append((name, self.headers["Range"]))
        server.seen.append((self.path, self.headers["Authorization"]))
        if server.redirect:
            return self.answer(307, headers=[("Location", server.redirect(self.path))])
        fault = server.faults[name].pop(0) if server.faults.get(name) else None
        if isinstance(fault, int):
            return self.answer(fault)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        headers = {key: value for key, value in self.headers.items() if (key, fault) != ("Range", "whole")}
        with closing(http.client.HTTPConnection(server.target)) as upstream:
            upstream.request("GET", self.path, headers=headers)
            response = upstream.getresponse()
            body = response.read()
        kept = [pair for pair in response.getheaders() if pair[0] != "Content-Length"]
        half = len(body) // 2 if fault in ("cut", "stall") else len(body)
        with suppress(OSError):
            self.answer(response.status, body[:half], kept, len(body))
            if fault == "stall" and server.released.wait(120):
                self.wfile.write(body[half:])
        return None

    def do_POST(self):
        self.server.forms.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()


@contextmanager
def proxy_to(real):
    """`faults` has a list for a digest or a tag: an HTTP status, alone or with a body and headers; `cut` or `stall`
    halfway; or `whole` to ignore a range. `requests` gets each digest or tag with its range, and `seen` each path with
    its Authorization header. `forms` gets the body of each POST, which is then taken for a GET.
    `redirect` may be set to a function from a path to the URL that it has moved to."""
    state = {"faults": {}, "requests": [], "seen": [], "forms": [], "redirect": None, "released": threading.Event()}
    with serving(_Proxy, target=real.address, **state) as server:
        try:
            yield server
        finally:
            server.released.set()
