"""Snapshots, forks, commits, templates and disks."""

import asyncio
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from sandyard import Client, SandyardError
from sandyard.backends.linux.sandboxes import Sandboxes
from sandyard.model.plane import Context
from sandyard.model.units import GIB, MIB
from sandyard.testing.target import eventually
from support.engines import debian_root
from support.folders import folder, size
from support.harness import refusal

CHANGE = """set -e
rm /usr/bin/yes; rm -r /etc/pam.d; mkdir /etc/pam.d; echo new > /etc/pam.d/only
echo one > a; ln a b; mkfifo pipe; chown 1000:100 a; chmod 4750 a; touch -d @1234567890 a
printf x > "$(printf 'n\\377')"
python3 -c "import os; os.setxattr('a', 'user.k', b'\\xff\\0v'); os.setxattr('/etc/pam.d', 'user.d', b'd')"
"""
LOOK = """ls /usr/bin/yes 2>/dev/null; ls /etc/pam.d; stat -c '%h %u:%g %a %Y %F' a; [ a -ef b ] && stat -c %F pipe
cat n*; ls -d /run/secrets/* /kept 2>/dev/null
python3 -c "import os; print(os.getxattr('b', 'user.k'), os.listxattr('/etc/pam.d'))"
"""
SEEN = "only\n2 1000:100 4750 1234567890 regular file\nfifo\nxb'\\xff\\x00v' ['user.d']\n"


def test_a_snapshot_has_every_change_and_no_secret_mount_or_process(place, monkeypatch, needs_users):
    client, source = place.client, {}
    if place.kind == "docker":
        source = {"image": client.images.import_(debian_root(), "debian:1").name}
    monkeypatch.setenv("TOKEN", "hush-3c1f9a7e55")
    client.secrets.set("TOKEN")
    client.volumes.create("kept")
    with client.create(**source, secrets="TOKEN", volumes="kept:/kept", env={"A": "1"}, memory="300M") as box:
        box.exec(CHANGE + "cp /run/secrets/TOKEN /kept/", check=True)
        ticking = box.spawn("sleep 0.5; read line; echo $line")
        snapshot = box.snapshot("all", request_id="once")
        assert (box.snapshot("all", request_id="once").id, refusal(box.snapshot, "all").subtype) == (
            snapshot.id,
            "name_in_use",
        )
        ticking.write("went on\n")
        assert ticking.wait().stdout == "went on\n"
    assert not any(b"hush-3c1f9a7e55" in blob.read_bytes() for blob in (place.home / "images/blobs").iterdir())
    with client.create(snapshot="all", memory="200M") as copy:
        assert (copy.exec(LOOK + "echo $A").stdout, copy.latest.snapshot) == (SEEN + "1\n", snapshot.id)
        copy.exec("rm /etc/pam.d/only /usr/bin/tac; echo later > /etc/pam.d/later", check=True)
        with copy.fork(name="twin") as twin:
            assert twin.exec(LOOK + "ls /usr/bin/tac").stdout == SEEN.replace("only", "later")
            assert (twin.latest.limits.memory, client.snapshots.list()) == (200 * MIB, [snapshot])
        assert refusal(client.snapshots.delete, "all").subtype == "snapshot_in_use"
    client.snapshots.delete("all")
    client.volumes.delete("kept")


def test_a_fork_is_made_once_and_goes_its_own_way(place):
    with place.client.create(image="busybox:1", name="first", labels={"a": "b"}) as box:
        box.files.write("f", "before")
        with box.fork(request_id="fork", labels={"c": "d"}) as twin:
            box.files.write("f", "after")
            assert (box.fork(request_id="fork", labels={"c": "d"}).id, twin.files.read("f")) == (twin.id, b"before")
            assert (twin.latest.name, twin.latest.labels) == (None, {"a": "b", "c": "d"})
            assert refusal(box.fork, request_id="fork", ttl=60).subtype == "request_id_reused"
        box.stop()
        if place.kind == "docker":
            assert "resumed first" in refusal(box.fork).message
        else:
            assert box.fork().files.read("f") == b"after"


def test_a_commit_keeps_its_images_settings_even_after_that_was_replaced(place, scratch):
    images = place.client.images
    images.build(
        folder(scratch, {"Dockerfile": "FROM busybox:1\nENV A=1\nUSER ada\nWORKDIR /app\nVOLUME /app"}), "app:1"
    )
    with place.client.create(image="app:1") as box:
        box.exec("echo mine > file", check=True)
        images.build(folder(scratch, {"Dockerfile": "FROM busybox:1"}), "app:1")
        assert place.json("image", "commit", box.id, "app:2")[1]["data"]["source"] == "committed"
    assert place.cli("image", "export", "app:2", scratch / "app.tar").returncode == 0
    images.delete("app:2")
    assert images.import_(scratch / "app.tar").name == "app:2"
    assert place.cli("run", "--image", "app:2", "-c", "cat file; id -u; echo $A $PWD").stdout == "mine\n1000\n1 /app\n"


def test_a_template_pins_its_image_gives_defaults_and_says_what_was_not_confirmed(place, scratch):
    client = place.client
    pinned = client.images.build(folder(scratch, {"Dockerfile": "FROM busybox:1\nENV V=1"}), "moving").digest
    for name in ("moving", "moving:latest"):
        assert f"use moving@{pinned}" in refusal(client.templates.create, "t", image=name).message
    made = client.templates.create(
        "t", image=f"moving@{pinned}", memory="100M", shm_size="8M", disk="32M", env={"A": "t", "B": "t"}
    )
    assert (made.revision, made.status, made.image_digest, made.applied["shm_size"]) == (1, "ready", pinned, 8 * MIB)
    assert (made.uncertain, made.defaults["env"]) == (["disk"] * (place.kind == "docker"), ["A", "B"])
    assert refusal(client.images.delete, "moving").subtype == "image_in_use"
    client.images.build(folder(scratch, {"Dockerfile": "FROM busybox:1\nENV V=2"}), "moving")

    failed = refusal(client.templates.create, "t", image="localhost:1/none:1")
    assert (failed.subtype, client.templates.get("t").log[0]) == ("template_failed", "pulling localhost:1/none:1")
    assert refusal(client.create, template="t:2").subtype == "template_failed"
    with client.create(template="t", env={"B": "own"}, memory="200M", limits="best_effort") as box:
        assert box.exec("echo $V $A $B; df -k /dev/shm | grep -c 8192").stdout == "1 t own\n1\n"
        assert (box.latest.template_revision, box.latest.limits.memory) == (1, 200 * MIB)
        assert refusal(client.templates.delete, "t").subtype == "template_in_use"
    with Client(home=place.home, tenant="other") as other:
        assert (other.templates.list(), refusal(other.create, template="t").subtype) == ([], "template_not_found")
    client.templates.delete("t")
    assert client.templates.create("t", image="busybox:1").revision == 3
    client.templates.delete("t:3")


def test_what_nothing_needs_is_collected(own):
    box = own.client.create()
    box.exec("head -c 3000000 /dev/urandom > large", check=True)
    snapshot = box.snapshot()
    own.client.templates.create("t", snapshot=snapshot.id)
    own.client.snapshots.delete(box.snapshot().id)
    own.client.images.commit(box.id, "mine:1")
    assert own.cli("run", "--image", "mine:1", "-c", "wc -c < large").stdout == "3000000\n"
    assert refusal(own.client.images.export, "mine:1", own.home / "out.tar").subtype == "not_an_image"
    assert refusal(own.client.snapshots.delete, snapshot.id).subtype == "snapshot_in_use"
    own.client.templates.delete("t")
    own.client.snapshots.delete(snapshot.id)
    box.fork().delete()
    own.client.images.delete("mine:1")
    own.client.stop_server()
    own.server()
    eventually(lambda: size(own.home / "images") == size(own.home / "local/layers") == 0)


def test_room_is_checked_first_and_nothing_is_half_saved(own):
    own.configure('[images]\nmax_size = "10M"')
    box = own.client.create()
    for script, subtype in [
        ("head -c 6M /dev/zero > a", "no_room"),
        ("mv a /tmp/.wh.a; : > /tmp/.wh.a", "infrastructure_error"),
    ]:
        box.exec(script, check=True)
        assert refusal(box.snapshot).subtype == refusal(own.client.images.commit, box.id, "a:1").subtype == subtype
    box.exec("mv /tmp/.wh.a a", check=True)
    own.configure(f"server.min_free_disk = {shutil.disk_usage(own.home).free + 100 * GIB}")
    own.client.backends()
    assert refusal(box.snapshot).subtype == refusal(own.client.images.commit, box.id, "a:1").subtype == "disk_full"
    assert (own.client.snapshots.list(), own.client.images.list(), size(own.home / "images")) == ([], [], 0)


def test_a_snapshot_is_of_one_instant_and_calls_wait_for_it(own):
    box = own.client.create()
    box.exec("head -c 30000000 /dev/zero > m", check=True)
    box.spawn("for ((i = 0; ; i++)); do echo $i >> a; echo $i >> z; done")
    with ThreadPoolExecutor(1) as threads:
        taking = threads.submit(box.snapshot)
        while not taking.done():
            assert box.storage.inspect().used_bytes > 30_000_000
    lines = own.client.create(snapshot=taking.result().id).exec("wc -l < a; wc -l < z").stdout.split()
    assert int(lines[0]) - int(lines[1]) in (0, 1)


async def test_the_hold_of_a_snapshot_does_not_use_up_a_timeout(own):
    box = own.client.create()
    sandboxes = Sandboxes(next(own.home.rglob(f"sandboxes/{box.id}")).parent)
    with closing(await sandboxes.connect(box.id)) as plane:
        process, endless = box.spawn("read line; echo finished", timeout=4), box.spawn("sleep 600", timeout=4)
        async with plane.held_still():
            await asyncio.sleep(4.5)
        await plane.ping()
    process.write("\n")
    assert (process.wait().stdout, endless.wait().status) == ("finished\n", "timed_out")


@pytest.mark.parametrize("paused", [True, False])
async def test_a_pause_and_the_hold_of_a_snapshot_do_not_end_each_other(own, paused):
    box = own.client.create()
    sandboxes = Sandboxes(next(own.home.rglob(f"sandboxes/{box.id}")).parent)

    async def runs_commands():
        try:
            await plane.stat(Context("0", "/"), "/")
        except SandyardError as error:
            assert error.subtype == "sandbox_paused"
            return False
        return True

    with closing(await sandboxes.connect(box.id)) as plane:
        async with plane.held_still():
            await plane.set_paused(paused)
            assert not await runs_commands()
        await plane.ping()  # the hold's end has been seen
        assert await runs_commands() != paused


def test_a_snapshot_stays_under_the_policy_of_its_image(place):
    with place.client.create(image="busybox:1") as box:
        snapshot = box.snapshot()
    place.configure(place.table + '[policy]\nimages = ["other:*"]')
    try:
        assert refusal(place.client.create, snapshot=snapshot.id).code == "POLICY_DENIED"
    finally:
        place.configure(place.table)
        place.client.snapshots.delete(snapshot.id)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root's disks can stop and grow")
def test_a_disk_is_enforced_only_grows_is_counted_and_leaves_no_device(own):
    own.configure('[tenants.default]\nmax_disk = "200M"')
    box = own.client.create(disk="32M")

    def fill():
        return int(box.exec("cat /dev/zero > /usr/fill; stat -c %s /usr/fill").stdout) / MIB

    assert 24 < fill() <= 32
    full = box.storage.inspect()
    assert (full.complete, full.can_grow, full.free_bytes < MIB, full.limit) == (True, True, True, 32 * MIB)
    assert [refusal(box.storage.resize, each).subtype for each in ("20M", "300M")] == ["cannot_shrink", "disk"]
    assert own.json("storage", "resize", box.id, "64M")[1]["data"]["status"] == "ready"
    assert 48 < fill() <= 64
    box.exec("rm /usr/fill; mkdir /many; cd /many; seq 40000 | xargs touch 2>/dev/null")
    assert box.storage.inspect().free_files == 0
    box.stop()
    box.resume()
    box.exec("rm -r /many", check=True)
    fill()
    box.stop()
    with box.fork(disk="128M") as twin:
        assert twin.files.stat("/usr/fill").size > 48 * MIB
    box.resume()
    assert (48 < fill() <= 64, box.info().limits.disk) == (True, 64 * MIB)
    box.delete()
    eventually(lambda: box.id not in subprocess.getoutput("cat /sys/block/loop*/loop/backing_file"))
    assert not own.folder_of(box).exists()


def test_without_a_disk_the_evidence_is_incomplete_and_it_cannot_grow(place):
    with place.client.create(image="busybox:1") as box:
        box.files.write("a", bytes(5 * MIB))
        found = box.storage.inspect()
        assert (found.complete, found.can_grow, found.limit, found.used_bytes // MIB in (5, 6)) == (
            False,
            False,
            None,
            True,
        )
        assert refusal(box.storage.resize, "1G").code == "UNSUPPORTED"
