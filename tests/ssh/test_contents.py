"""What sandboxes on the remote machine are made of, and what they reach."""

import http.server
import os
import threading

import pytest

from sandyard.binaries import host_arch
from sandyard.testing.images import Member, image_of, tar_of
from sandyard.testing.target import eventually
from support.engines import busybox_root
from support.harness import refusal
from support.sshd import running_machine

pytestmark = pytest.mark.engines


def test_layers_are_sent_once_and_their_links_never_lead_outside(own, machine, wire):
    own.configure(machine.table(port=wire.port))

    def imported(name, *layers):
        return own.client.images.import_(image_of(layers, host_arch()), name).name

    def cut_once(connection, data, outward):
        if wire.sent > 2 << 20:
            wire.meddle = lambda *_: None
            connection.cut()

    assert not own.client.backends()[0].capabilities.problem
    machine.write("etc/decoy/file", "the machine's")
    lower = tar_of(
        Member("large", large := os.urandom(4 << 20)),
        Member("real/kept"),
        Member("was-link", link="real"),
        Member("out", link="/etc/decoy"),
        Member("up", link="../../../../../../../../../../etc/decoy"),
    )
    upper = tar_of(
        Member("out/file", b"the image's"),
        Member("up/.wh.file"),
        Member("../../beside"),
        Member("was-link/"),
        Member("was-link/new"),
        Member("was-link/.wh..wh..opq"),
        Member("large", b"small"),
    )
    wire.sent, wire.meddle = 0, cut_once
    with own.client.create(image=imported("first", lower)) as first:
        assert len(wire.connections) == 2
        wire.sent = 0
        with own.client.create(image=imported("second", lower, upper)) as second:
            assert wire.sent < 200_000
            found = [second.files.read(path) for path in ("/etc/decoy/file", "/beside", "/real/kept", "/large")]
            assert found == [b"the image's", b"", b"", b"small"]
            assert [entry.name for entry in second.files.list("/was-link")] == ["new"]
        assert first.files.read("/large") == large
    assert (machine.root / "etc/decoy/file").read_text() == "the machine's"
    for name, layer in {
        "hard": tar_of(Member("stolen", hard_link="/etc/decoy/file")),
        "circle": tar_of(Member("a", link="a"), Member("a/b")),
        "file": tar_of(Member("a"), Member("a/b")),
    }.items():
        error = refusal(imported, name, layer)
        assert (error.subtype, "cannot be unpacked: entry /" in error.message) == ("image_failure", True)
    for image in own.client.images.list():
        own.client.images.delete(image.name)
    eventually(lambda: {path.name for path in machine.kept("*/layers/*/*")} == {"mount-points"})


def test_traffic_leaves_from_the_server_and_ports_open_across_a_lost_connection(own, machine, wire, scratch):
    class Hello(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nhello")

    own.configure(machine.table(port=wire.port, user="plain") + '[network]\nhosts = { "files.test" = "127.0.0.1" }')
    image = own.client.images.import_(image_of([busybox_root()], host_arch()), "busybox").name
    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as outside:
        threading.Thread(target=outside.serve_forever, args=[0.05], daemon=True).start()
        address = f"files.test:{outside.server_port}"
        with own.client.create(image=image, allow=address) as box:
            box.spawn("nc -ll -p 7000 -e echo inside")
            eventually(lambda: ":1B58 " in box.exec("cat /proc/net/tcp*").stdout)
            for _ in range(2):
                assert box.exec(f"wget -qO- http://{address}/").stdout == "hello"
                assert box.exec(f"wget -qO- http://127.0.0.1:{outside.server_port}/").exit_code == 1
                with box.ports.connect(7000) as tunnel:
                    assert tunnel.read() == b"inside\n"
                wire.cut()
        outside.shutdown()
    own.client.images.delete(image)


def test_base_has_the_programs_of_a_debian_machine_and_none_of_its_data(own, scratch):
    with running_machine(scratch / "debian", debian=True) as machine:
        machine.write("etc/ssl/certs/public.pem", "public")
        machine.write("etc/ssl/certs/private.pem", "private")
        (machine.root / "etc/ssl/certs/private.pem").chmod(0o600)
        own.configure(machine.table("root") + machine.table("plain", user="plain"))
        for backend in ("root", "plain"):
            with own.client.create(backend=backend) as box:
                script = "awk 'BEGIN { print 1 }'; ls /etc/ssl/certs; ls -A /usr/src; ls /etc/ssh /home/root"
                assert box.exec(script).stdout.split() == ["1", "public.pem"]
                box.exec("touch /usr/local/bin/mine /usr/src/mine", check=True)
                box.stop()
                box.resume()
                box.exec("ls /usr/local/bin/mine /usr/src/mine", check=True)
        assert machine.leftovers() == []
