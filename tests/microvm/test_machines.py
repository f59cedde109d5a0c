"""What the conformance suite cannot see from the API."""

import os
import socket
import struct
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from sandyard.backends.microvm.machines import RESULTS_GRACE
from sandyard.binaries import host_arch
from sandyard.guest.protocol import HEADER, Frame, Operation, text, u8, u32
from sandyard.home import socket_address
from sandyard.testing.images import Member, image_of, tar_of
from sandyard.testing.target import eventually
from support.harness import is_gone

pytestmark = pytest.mark.engines


def folder_of(vms, box):
    return vms.home / "microvm/sandboxes" / box.id


def qemu_of(vms, box):
    for process in psutil.process_iter(["name"]):
        with suppress(psutil.Error):
            if process.info["name"].startswith("sandyard-launch") and process.cwd() == str(folder_of(vms, box)):
                return process.children()[0]
    raise AssertionError(f"{box.id} has no launcher")


def test_qemu_has_an_id_of_its_own_no_privilege_and_no_view_of_the_host(vms):
    with vms.client.create() as box, vms.client.create() as other:
        qemu = qemu_of(vms, box)
        assert len({0, *qemu.uids(), *qemu_of(vms, other).uids()}) == 3
        status = dict(line.split(":", 1) for line in Path(f"/proc/{qemu.pid}/status").read_text().splitlines())
        found = [status[name].strip() for name in ("CapEff", "CapBnd", "Groups", "NoNewPrivs", "Seccomp")]
        assert found == ["0" * 16, "0" * 16, "", "1", "2"]
        assert set(os.listdir(f"/proc/{qemu.pid}/root")) <= {"dev", "etc", "lib", "lib64", "usr", "vm"}
        assert os.statvfs(f"/proc/{qemu.pid}/root/vm/image").f_flag & os.ST_RDONLY
        for devices in (Path(f"/proc/{qemu.pid}/net/dev").read_text(), box.files.read_text("/proc/net/dev")):
            assert [line.split(":")[0].strip() for line in devices.splitlines()[2:]] == ["lo"]
        kinds = box.exec("cat /sys/bus/virtio/devices/*/device", check=True).stdout.split()
        assert set(kinds) == {"0x0002", "0x0003"}  # disks and serial ports


def test_a_machine_from_a_saved_state_has_the_right_time(vms):
    with vms.client.create() as box:
        assert "-incoming" in qemu_of(vms, box).cmdline()
        before = time.time()
        written = box.files.stat(box.files.write("now", "").path).modified_at.timestamp()
        assert before - 1 < written < time.time() + 0.1


def test_a_machine_that_hangs_is_ended_at_its_extended_deadline_with_no_server(vms):
    box = vms.client.create(ttl=5)
    qemu, first = qemu_of(vms, box), box.latest.expires_at.timestamp()
    deadline = box.extend(first + 2 - time.time()).expires_at.timestamp()
    vms.kill_server()
    qemu.suspend()
    eventually(lambda: is_gone(qemu))
    assert first + 1.9 < deadline
    assert 0 <= time.time() - (deadline + RESULTS_GRACE) < 3
    eventually(lambda: not (folder_of(vms, box) / "fs").exists())
    eventually(lambda: box.info().cleanup == "confirmed")
    assert (box.latest.state, folder_of(vms, box).exists()) == ("expired", False)


def test_a_machine_that_is_killed_fails_and_says_so(vms):
    with vms.client.create() as box:
        qemu_of(vms, box).kill()
        eventually(lambda: box.info().cleanup == "confirmed")
        assert (box.latest.state, box.latest.failure.message) == ("failed", "QEMU was killed by signal 9")


def record(kind, payload):
    return struct.pack("<cH", kind, len(payload)) + payload + b"\xff"


def test_what_a_dead_server_left_on_the_port_is_never_taken_for_a_message(vms):
    """The test stands in for servers that die within a write, and with megabytes unread."""

    def request(operation, *fields):
        payload = b"".join((u8(operation), text("0"), text("/"), *fields))
        return HEADER.pack(len(payload), operation, Frame.OPEN) + payload

    with vms.client.create() as box:
        box.exec("head -c 3000000 /dev/zero > /large", check=True)
        vms.kill_server()
        for missing in (0, 1, 2, 20, -2, -1, 3):
            making = record(b"d", request(Operation.MKDIR, text(f"/workspace/{missing}"), u32(0o755)))
            with socket.socket(socket.AF_UNIX) as port, socket_address(folder_of(vms, box) / "guest.sock") as address:
                port.settimeout(30)
                port.connect(address)
                port.sendall(bytes(20_000) + record(b"c", (nonce := os.urandom(16)) + b"guest.sock"))
                port.sendall(record(b"d", request(Operation.GET, text("/large"), u8(1))))
                port.sendall(making[: -missing or None])
                heard = b""
                # The whole request is heard out, and shows that the others would have had an effect.
                while len(answer := heard.partition(nonce)[2]) < 50_000 or not (
                    missing or struct.pack("<IB", Operation.MKDIR, Frame.DONE) in answer
                ):
                    heard += port.recv(4096) or pytest.fail("the machine has ended")
        assert [entry.name for entry in box.files.list()] == ["0"]
        assert box.files.read("/large") == bytes(3_000_000)


def test_an_image_has_one_disk_which_goes_once_nothing_needs_it(vms):
    def disks():
        return set(vms.home.glob("microvm/images/*"))

    before = disks()
    vms.client.images.import_(image_of([tar_of(Member("mark", os.urandom(8)))], host_arch()), "localhost/mine:1")
    with vms.client.create(image="localhost/mine:1") as box, vms.client.create(image="localhost/mine:1") as other:
        (made,) = disks() - before
        for each in (box, other):
            assert os.path.samefile(f"/proc/{qemu_of(vms, each).pid}/root/vm/image", made / "disk")
    vms.client.images.delete("localhost/mine:1")
    eventually(lambda: disks() == before)
