"""What sandboxes on the remote machine are made of, and what they reach."""

import asyncio
import gzip
import http.server
import os
import random
import threading
from contextlib import closing
from pathlib import Path

import pytest

from sandyard.backends.contract import BackendError
from sandyard.backends.ssh.sandboxes import Sandboxes
from sandyard.binaries import host_arch
from sandyard.images import unpack
from sandyard.images.archives import ROOT_XATTR
from sandyard.images.blobs import blob_path
from sandyard.model.image import Image, Layer
from sandyard.model.plane import Context
from sandyard.model.request import SandboxRequest
from sandyard.testing import trees
from sandyard.testing.images import Member, digest_of, image_of, tar_of
from sandyard.testing.target import eventually
from support.engines import busybox_root
from support.harness import refusal
from support.sshd import running_machine
from support.trees import two_layers

pytestmark = pytest.mark.engines


def has_no_layers(machine):
    return {path.name for path in machine.kept("*/layers/*/*")} == {"mount-points"}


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
    eventually(lambda: has_no_layers(machine))


def stored(blobs, layers):
    blobs.mkdir(exist_ok=True)
    for layer in layers:
        blob_path(blobs, digest_of(layer)).write_bytes(layer)
    listed = [Layer(digest=digest_of(each), diff_id=digest_of(each), size=0, unpacked_size=0) for each in layers]
    return Image(digest="", config_digest="", arch=host_arch(), layers=listed, env={}, user="", workdir="")


def shown(view, folder=()):
    found = {}
    for parts, entry in view.children(folder):
        path, status = Path(entry.path), entry.status
        held = path.readlink() if path.is_symlink() else shown(view, parts) if path.is_dir() else path.read_bytes()
        found[parts[-1]] = status.st_mode, status.st_uid, held
    return found


def random_layer(chance):
    """As a builder writes one: each name once, after its folder."""

    def members(folder, depth):
        names = [*chance.sample("abc", 2), *[".wh..wh..opq"] * (depth > 0 and chance.random() < 0.3)]
        for name in chance.sample(names, len(names)):
            path, owner = folder + name, chance.choice([0, 1234])
            kind = "file" if len(name) > 1 else chance.choice(["file", "link", "gone", *["folder"] * (3 - depth)])
            if kind == "folder":
                yield Member(f"{path}/", mode=chance.choice([0o700, 0o1777]), owner=owner)
                yield from members(f"{path}/", depth + 1)
            elif kind == "link":
                yield Member(path, link=chance.choice(["a", "/b", "../c"]), owner=owner)
            else:
                yield Member(path if kind == "file" else f"{folder}.wh.{name}", chance.randbytes(2), 0o4751, owner)

    return tar_of(*members("", 0))


async def test_layers_unpack_as_they_do_locally_and_a_damaged_one_leaves_nothing(driver_for, machine, scratch):
    driver, chance = driver_for(), random.Random(1)
    image = stored(scratch / "blobs", [random_layer(chance) for _ in range(30)])
    await driver.images.prepare_image(image)
    for count, layer in enumerate(image.layers, 1):
        chain = image.chain()[:count]
        unpack.unpack(scratch, chain, blob_path(scratch / "blobs", layer.digest), 0, 1 << 30)
        here = unpack.View([str(scratch / name / unpack.FILES) for name in unpack.stack(scratch, chain)])
        assert shown(unpack.View([*map(str, machine.kept(f"*/layers/*/{chain[-1]}"))])) == shown(here), count
    await driver.images.keep_only_images([])
    whole = tar_of(Member("first", b"1"), Member("second", os.urandom(3 << 20)))
    for layer in (whole[: 2 << 20], gzip.compress(whole, 1)[:20_000], b"x" * 1024, tar_of(Member("n" * 300))):
        with pytest.raises(BackendError, match="cannot be unpacked") as raised:
            await driver.images.prepare_image(stored(scratch / "blobs", [layer]))
        assert raised.value.failure.category == "image_failure"
    await asyncio.to_thread(eventually, lambda: has_no_layers(machine))


async def test_a_layer_that_another_server_finishes_first_is_no_failure(driver_for, machine, wire, scratch):
    slow, quick = driver_for(port=wire.port), driver_for()
    image = stored(scratch / "blobs", [tar_of(Member("large", bytes(3 << 20)), Member("last/file"))])
    await slow.capabilities()
    held, sent = threading.Event(), wire.sent

    def hold_midway(connection, data, outward):
        if wire.sent > sent + (2 << 20):
            wire.meddle = lambda *_: None
            wire.silence()
            held.set()

    wire.meddle = hold_midway
    sending = asyncio.create_task(slow.images.prepare_image(image))
    assert await asyncio.to_thread(held.wait, 30)
    await quick.images.prepare_image(image)
    await quick.images.keep_only_images([image])
    wire.release()
    await sending
    await quick.images.keep_only_images([])
    await asyncio.to_thread(eventually, lambda: has_no_layers(machine))


async def test_a_sandbox_that_starts_while_its_layers_are_tidied_keeps_them(driver_for, machine, scratch, monkeypatch):
    tidier, starter = driver_for(), driver_for()
    image = stored(scratch / "blobs", [tar_of(Member("file", b"kept"))])
    await starter.images.prepare_image(image)
    in_use, started = Sandboxes.in_use, []

    async def then_start_one(sandboxes):
        used = await in_use(sandboxes)
        if not started:
            started.append(await starter.create("late", SandboxRequest(), image))
        return used

    monkeypatch.setattr(Sandboxes, "in_use", then_start_one)
    try:
        for _ in range(2):
            await tidier.images.keep_only_images([])
        with closing(await starter.connect("late", started[0])) as plane:
            assert (await plane.stat(Context("0", "/"), "/file")).size == 4
    finally:
        await starter.delete("late")
    await tidier.images.keep_only_images([])
    assert has_no_layers(machine)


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


async def test_a_saved_layer_unpacks_with_every_attribute(driver_for, machine, scratch):
    driver, (layers, source) = driver_for(), two_layers(scratch)
    await driver.images.prepare_image(image := stored(scratch / "blobs", [*layers, tar_of()]))
    [tree] = machine.kept(f"*/layers/*/{image.chain()[-1]}")
    os.removexattr(tree, ROOT_XATTR)
    assert trees.differences(source, trees.describe(str(tree))) == []
    await driver.images.keep_only_images([])


def test_base_is_writable_around_mounts_below_usr_for_an_account_with_one_id(own, scratch):
    with running_machine(scratch / "wsl", debian=True) as machine:
        machine.run("mount -t tmpfs -o mode=755 tmpfs /usr/lib/apt && mount -o remount,bind,noatime /proc")
        own.configure(machine.table(user="plain"))
        script = (
            "echo 1 > /usr/bin/new; echo 2 > /usr/lib/dpkg/new; chown 1000 /usr/bin/new; cat /usr/*/new /usr/lib/*/new"
        )
        with own.client.create() as box:
            assert box.exec(f"set -e; test -s /usr/lib/os-release; {script}", check=True).stdout == "1\n2\n"
        own.close()
