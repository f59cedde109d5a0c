"""Run by test_full_disk.py with the home, and any engine or SSH host, on a small disk of their own."""

import os
import shutil
from functools import partial

import httpx2
import pytest

from sandyard import SandyardError
from sandyard.model.units import MIB
from sandyard.testing.target import eventually
from support.engines import running_engine
from support.harness import Served, installation, refusal
from support.sshd import running_machine

BACKEND = os.environ["FULL_DISK_BACKEND"]
FILL = "dd if=/dev/zero of={} bs=1048576 count=2000"
MANY_FILES = "mkdir many; cd many; seq 100000 | xargs touch"

needs_mounts = pytest.mark.skipif(BACKEND == "ssh", reason="it has no volumes or datasets")
needs_python = pytest.mark.skipif(BACKEND != "local", reason="the sandbox has only BusyBox")


@pytest.fixture(scope="module")
def config(session_scratch):
    assert shutil.disk_usage(session_scratch).total < 600 * MIB, "these checks fill the disk that they run on"
    if BACKEND == "docker":
        with running_engine("docker", session_scratch) as engine:
            yield engine.table()
    elif BACKEND == "ssh":
        with running_machine(session_scratch / "machine") as machine:
            yield machine.table(user="plain")
    else:
        yield ""


@pytest.fixture(scope="module")
def home(session_scratch, config):
    with installation(session_scratch / "home") as made:
        made.configure(config)
        yield made


@pytest.fixture
def client(home):
    yield home.client
    home.client.delete_all(everything=True)


@pytest.fixture
def hog(client):
    return client.create()


def assert_killed_for_the_disk(result):
    assert (result.status, result.exit_code, "disk" in str(result.message)) == ("out_of_disk", None, True)


def assert_others_work(client):
    with client.create() as other:
        result = other.exec("head -c 2000000 /dev/zero > f && mkdir d && cd d && seq 50 | xargs touch && seq 100000")
        assert (result.exit_code, result.stdout.split()) == (0, [str(number) for number in range(1, 100_001)])


@pytest.mark.parametrize(
    ("script", "made"), [(FILL.format("big"), "big"), (MANY_FILES, "many")], ids=["bytes", "inodes"]
)
def test_a_hog_is_killed_keeps_its_files_and_can_free_them(client, hog, script, made):
    hog.files.write("work", "precious")
    assert_killed_for_the_disk(hog.exec(script))
    assert_others_work(client)
    assert hog.exec("cat work").stdout == "precious"
    assert refusal(hog.files.write, "more", "x").subtype == "disk_full"
    hog.exec(f"rm -r {made}", check=True)
    hog.files.write("more", bytes(MIB))
    assert hog.exec("head -c 60000000 /dev/zero > again").ok


def test_neither_a_large_sandbox_nor_a_small_writer_suffers_for_several_hogs(client):
    large, writer, *hogs = (client.create() for _ in range(5))
    large.exec("head -c 120000000 /dev/zero > held", check=True)
    rewriting = "while ! test -e done; do dd if=/dev/zero of=held bs=65536 count=1 conv=notrunc || exit 1; done"
    appending = "while ! test -e done; do echo line >> log || exit 1; sleep 0.01; done"
    innocent = [large.spawn(rewriting), writer.spawn(appending)]
    for process in [hog.spawn(FILL.format("big")) for hog in hogs]:
        assert_killed_for_the_disk(process.wait())
    assert_others_work(client)
    for box, process in zip((large, writer), innocent, strict=True):
        box.files.write("done", "")
        assert process.wait().exit_code == 0


def test_a_hog_that_tries_again_and_again_is_left_with_only_the_file_api(client, hog):
    with pytest.raises(SandyardError, match="host's disk") as raised:
        for number in range(10):
            assert_killed_for_the_disk(hog.exec(FILL.format(f"big{number}")))
    assert raised.value.subtype == "disk_full"
    assert_others_work(client)
    hog.files.remove("big0")
    assert hog.exec("echo ok").stdout == "ok\n"


def test_a_deleted_file_that_is_held_open_counts(client, hog):
    assert_killed_for_the_disk(hog.exec("exec 3> hidden; rm hidden; head -c 2000000000 /dev/zero >&3"))
    assert_others_work(client)


def test_a_hog_in_the_background_is_killed_with_no_server_alive(home, client, hog):
    hog.exec(f"(sleep 0.5; {FILL.format('big')}; touch finished) >/dev/null 2>&1 &", check=True)
    home.kill_server()
    eventually(lambda: shutil.disk_usage(home.home).free < 200 * MIB)
    eventually(lambda: "dd" not in hog.exec("cat /proc/[0-9]*/comm").stdout.split())
    assert [entry.name for entry in hog.files.list()] == ["big"]
    assert_others_work(client)


def test_an_upload_cannot_fill_the_disk(client, hog):
    error = refusal(hog.files.write, "big", (bytes(MIB) for _ in range(600)))
    assert (error.subtype, "host's disk" in error.message) == ("disk_full", True)
    assert_others_work(client)


@needs_python
def test_logs_give_way_and_make_no_sandbox_a_hog(home, client, hog):
    filler = home.home / "filler"
    with filler.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(home.home).free - 230 * MIB)
    try:
        process = hog.spawn("sleep 0.5; head -c 900000000 /dev/zero", max_output="1G")
        launcher = home.launcher_of(hog)
        home.kill_server()
        eventually(lambda: len(launcher.children(recursive=True)) == 1, 90)
        assert (process.wait().exit_code, process.wait().output_lost) == (0, True)
        for _ in range(12):
            chunks = hog.spawn("head -c 20000000 /dev/zero").stream()
            assert sum(len(chunk.data) for chunk in chunks) == 20_000_000
        assert shutil.disk_usage(home.home).free > 100 * MIB
        assert_others_work(client)
    finally:
        filler.unlink()


@needs_python
def test_fallocate_gets_only_what_the_disk_can_spare(client, hog):
    assert "No space left" in hog.exec("fallocate -l 2G big").stderr
    modest, big = map(int, hog.exec("fallocate -l 50M modest && du -k modest big").stdout.split()[::2])
    assert (modest // 1024, big) == (50, 0)  # a file in many pieces takes a block more, to list them
    hog.exec("for n in $(seq 8); do fallocate -l 100M rival$n & done; wait")
    hog.exec("for n in $(seq 100); do fallocate -l 10M piece$n || exit; done")
    assert_others_work(client)


@needs_python
def test_a_process_that_hides_its_files_is_still_found(client, hog):
    script = """
import ctypes, tempfile
ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)  # no other process may look into this one
with tempfile.TemporaryFile() as hidden:
    for _ in range(2000):
        hidden.write(bytes(1 << 20))
"""
    assert_killed_for_the_disk(hog.exec(["python3", "-c", script]))
    assert_others_work(client)


@needs_python
def test_a_disk_that_is_larger_than_the_hosts_room_cannot_fill_it(client):
    if client.backends()[0].capabilities.disk_in_memory:
        pytest.skip("a disk is kept in memory here")
    assert_killed_for_the_disk(client.create(disk="430M").exec(FILL.format("big")))
    os.sync()
    assert_others_work(client)


@needs_mounts
def test_a_volume_counts_against_the_sandbox_that_writes_to_it(client):
    client.volumes.create("shared")
    try:
        with client.create(volumes="shared:/v") as sharer, client.create(volumes="shared:/v") as hog:
            waiting = sharer.spawn(["cat"])
            assert_killed_for_the_disk(hog.exec(FILL.format("/v/big")))
            assert_others_work(client)
            assert refusal(hog.files.write, "/v/more", "x").subtype == "disk_full"
            assert (waiting.info().status, sharer.exec("echo x > /v/small").ok) == ("running", True)
    finally:
        client.volumes.delete("shared")


@needs_mounts
def test_a_writable_dataset_counts(client, scratch):
    (scratch / "first").write_text("1")
    client.datasets.create("data", scratch)
    hog = client.create(datasets="data:/d:write:none")
    assert_killed_for_the_disk(hog.exec(FILL.format("/d/big")))
    assert_others_work(client)
    hog.files.remove("/d/big")


@needs_python
def test_with_few_inodes_left_the_server_is_not_ready_and_creates_say_why(own, scratch):
    with Served(own) as served:
        client = served.client()
        ready = partial(httpx2.get, f"{served.url}/readyz", headers={"Authorization": f"Bearer {client.api_key}"})
        assert ready().status_code == 200
        (many := scratch / "many").mkdir()
        for number in range(os.statvfs(many).f_favail - 100):
            (many / str(number)).touch()
        assert ready().status_code == 503
        error = refusal(client.create)
        assert (error.subtype, "inodes" in error.message) == ("disk_full", True)
        shutil.rmtree(many)
        assert ready().status_code == 200
