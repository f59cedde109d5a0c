import os
import re
import socket
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import httpx2
import pytest
import trustme
import websockets
from websockets.sync.client import connect

from sandyard import Client, SandyardError
from sandyard.testing.target import eventually
from support.dev_server import serving
from support.harness import SANDYARD, Served, listens, refusal


def get(url, **options):
    return httpx2.get(url, trust_env=False, **options)


def socket_to(url):
    return connect(url.replace("http", "ws"), proxy=None, max_size=None)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_get_events_and_a_websocket_arrive_with_the_same_host(own, address):
    box = serving(own.client.create(), address)
    url = own.cli("port", "expose", box.id, 3000).stdout.strip()
    base, host = url.partition("?")[0], urlsplit(url).netloc
    with httpx2.Client(trust_env=False, cookies={"theirs": "1", "sandyard_preview_other": "hush"}) as browser:
        first, second = browser.get(f"{url}&a=b").json(), browser.get(f"{base}next").json()
        with browser.stream("GET", f"{base}events") as events:
            assert next(events.iter_lines()) == "data: first"
    assert (first["path"], second["path"], first["host"], second["cookie"]) == ("/?a=b", "/next", host, "theirs=1")
    frames = [os.urandom(size) for size in (1, 100, 70_000, 3_000_000)] * 3
    with socket_to(url) as link:
        assert link.recv() == host
        assert [link.send(frame) or link.recv() for frame in frames] == frames


def test_a_preview_is_private_and_really_ends(own):
    box = serving(own.client.create())
    made, other = box.ports.expose(3000, request_id="once"), box.ports.expose(3001)
    base, cookie = made.url.partition("?")[0], get(made.url).headers["set-cookie"].partition(";")[0]
    for headers, status in [
        ({}, 401),
        ({"Sandyard-Preview-Token": other.token}, 401),
        ({"Sandyard-Preview-Token": made.token}, 200),
        ({"Cookie": cookie, "Origin": base[:-1]}, 200),
        ({"Cookie": cookie, "Origin": other.url.partition("/?")[0]}, 401),
        ({"Cookie": cookie, "Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 401),
    ]:
        assert get(base, headers=headers).status_code == status, headers
    assert "nothing answers on port 3001" in get(other.url).text
    assert box.ports.expose(3000, request_id="once").url == made.url

    own.kill_server()
    assert box.ports.list() == [made, other]
    with socket_to(made.url) as link:
        link.recv()
        box.ports.close(3000)
        with pytest.raises(websockets.ConnectionClosedError):
            link.recv(10)
    short, public = box.ports.expose(3002, ttl=0.2), box.ports.expose(3000, public=True)
    eventually(lambda: [each.port for each in box.ports.list()] == [3000, 3001])
    assert ("?" in public.url, get(public.url).status_code) == (False, 200)
    box.delete()
    own.kill_server()
    assert box.ports.list() == []
    for ended in (made, short, public):
        with pytest.raises(httpx2.ConnectError):
            get(ended.url)
    assert made.token.encode() not in b"".join(
        path.read_bytes() for path in (*own.home.glob("store/*"), own.home / "server.log")
    )


def test_on_a_shared_server_it_has_tls_and_an_origin_of_its_own(own, world, scratch, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(scratch / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(scratch / "cert.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(scratch / "ca.pem"))
    own.configure('[server]\npreview_ports = "20000-20000"\n[policy]\npublic_previews = false')
    with Served(own, "--tls-cert", scratch / "cert.pem") as served:
        box = serving(served.client().create())
        assert refusal(box.ports.expose, 3000, public=True).details["rule"] == "policy.public_previews"
        url = box.ports.expose(3000).url
        answer = httpx2.get(url)
        assert (url.startswith("https://127.0.0.1:20000/"), answer.json()["path"]) == (True, "/")
        assert answer.headers["set-cookie"].endswith("; Secure")
        assert refusal(box.ports.expose, 3001).subtype == "preview_ports"
        assert [each.url for each in served.client(role="viewer").connect(box.id).ports.list()] == [None]


def is_cut(link):
    with pytest.raises(websockets.ConnectionClosedError):
        link.recv(30)
    return True


def test_a_preview_ends_with_the_key_that_made_it_and_a_token_with_the_key_that_got_it(own):
    with Served(own) as served:
        maker, reader, stayer = (served.client() for _ in range(3))
        box = serving(maker.create())
        private, public = box.ports.expose(3000), box.ports.expose(3001, public=True)
        seen, kept = reader.connect(box.id).ports.list()[0], stayer.connect(box.id).ports.expose(3002)
        with socket_to(private.url) as first, socket_to(seen.url) as second:
            assert first.recv() == second.recv()
            own.client.keys.revoke(reader.readiness().key_id)
            assert (is_cut(second), get(seen.url).status_code, get(private.url).status_code) == (True, 401, 200)
            assert get(seen.url.replace(seen.token.partition(".")[0], maker.readiness().key_id)).status_code == 401
            own.client.keys.revoke(maker.readiness().key_id)
            assert is_cut(first)
        eventually(lambda: stayer.connect(box.id).ports.list() == [kept])
        assert [listens(urlsplit(each.url).port) for each in (private, public, kept)] == [False, False, True]
        brief = served.key(ttl="30m")
        with Client(served.url, brief.key) as client:
            assert client.connect(box.id).ports.expose(3003, ttl="2h").expires_at == brief.expires_at
        served.process.kill()
        served.process.wait()
        with Client(home=own.home, tenant="acme") as client:
            assert [each.port for each in client.connect(box.id).ports.list()] == [3002, 3003]


def test_a_token_and_its_connections_expire_with_their_key(own):
    with Served(own) as served:
        box = serving(served.client().create())
        box.ports.expose(3000)
        for ttl in (1, 5, 25):  # a slow machine may need longer to connect
            with suppress(SandyardError, websockets.WebSocketException):
                [seen] = served.client(ttl=ttl).connect(box.id).ports.list()
                with socket_to(seen.url) as link:
                    link.recv()
                    assert is_cut(link)
                break
        else:
            pytest.fail("no connection was made")
        eventually(lambda: get(seen.url).status_code == 401)


def test_a_revoked_keys_tunnel_and_output_are_cut(own):
    with Served(own) as served:
        box = serving((client := served.client()).create())
        output = box.spawn("echo; sleep 600").stream()
        next(output)
        with box.ports.connect(3000) as tunnel:
            own.client.keys.revoke(client.readiness().key_id)
            assert refusal(tunnel.read).subtype == "tunnel_broken"
        assert refusal(next, output).code == "UNAUTHENTICATED"


@pytest.mark.parametrize(("flags", "served_others"), [([], []), (["--any-user"], ["stays", "leaves"])])
def test_a_forwarded_port_serves_only_its_own_user(own, flags, served_others):
    box = own.client.create()
    script = """if True:
        import socket
        listener = socket.create_server(("127.0.0.1", 5000))
        print(flush=True)
        while True:
            link, _ = listener.accept()
            print(link.recv(99).decode(), file=open("heard", "a"), flush=True)
            link.close()
    """
    next(box.spawn(["python3", "-c", script]).stream())
    command = [*SANDYARD, "port", "forward", box.id, "0:5000", *flags]
    with subprocess.Popen(command, env=own.env, stderr=subprocess.PIPE, text=True) as cli:
        try:
            port = int(re.search(r":(\d+)", cli.stderr.readline())[1])
            for word, then in (("stays", "cat <&3"), ("leaves", "")):  # a closed socket is listed as root's
                script = f"exec 3<>/dev/tcp/127.0.0.1/{port}; printf {word} >&3; {then}"
                subprocess.run(["bash", "-c", script], user=65534, cwd="/", capture_output=True)
                assert served_others or "refused a connection" in cli.stderr.readline()
            for host in ("127.0.0.1", "::ffff:127.0.0.1"):
                with socket.create_connection((host, port)) as link:
                    link.sendall(b"ours")
                    assert link.recv(1) == b""
        finally:
            cli.terminate()
    assert sorted(box.files.read_text("heard").split()) == sorted([*served_others, "ours", "ours"])


def test_port_forward_is_plain_tcp(own):
    box = own.client.create()
    script = """if True:
        import socket
        listener = socket.create_server(("127.0.0.1", 5000))
        print(flush=True)
        link, _ = listener.accept()
        link.sendall(b"greeting")
        link.sendall(link.makefile("rb").read()[::-1])
        link.close()
    """
    next((process := box.spawn(["python3", "-c", script])).stream())
    with subprocess.Popen(
        [*SANDYARD, "port", "forward", box.id, "0:5000"], env=own.env, stderr=subprocess.PIPE, text=True
    ) as cli:
        try:
            address = "127.0.0.1", int(re.search(r":(\d+)", cli.stderr.readline())[1])
            with socket.create_connection(address) as link, link.makefile("rb") as answer:
                assert answer.read(8) == b"greeting"
                link.sendall(data := os.urandom(3_000_000))
                link.shutdown(socket.SHUT_WR)
                assert answer.read() == data[::-1]
            process.wait()
            with socket.create_connection(address) as link, pytest.raises(ConnectionResetError):
                link.recv(1)
            assert "nothing answers on port 5000" in cli.stderr.readline()
        finally:
            cli.terminate()
    assert cli.returncode == 0


def test_a_server_that_closes_without_an_answer_gives_502(own):
    box = own.client.create()
    script = "import socket; s = socket.create_server(('', 3000)); print(flush=True); s.accept()[0].recv(9999)"
    next(box.spawn(["python3", "-c", script]).stream())
    answer = httpx2.get(box.ports.expose(3000).url, trust_env=False)
    assert (answer.status_code, "without an HTTP answer" in answer.text) == (502, True)
