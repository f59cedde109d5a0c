import hashlib
import io
import os
import pickle
import stat

import psutil
import pytest

from sandyard import SandyardError
from support.harness import eventually, peak_growth


def snapshot(root):
    def describe(path):
        status = path.lstat()
        if path.is_symlink():
            return "link", os.readlink(path)
        return stat.S_IMODE(status.st_mode), status.st_mtime_ns, path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


@pytest.fixture
def tree(scratch):
    root = scratch / "tree"
    (root / "empty").mkdir(parents=True)
    (root / "lib/deep").mkdir(parents=True)
    (root / "lib/deep/data.bin").write_bytes(os.urandom(300_000))
    (root / "nothing").touch(0o600)
    (root / "run.sh").write_text("#!/bin/sh\necho ran\n")
    (root / "run.sh").chmod(0o755)
    (root / "to-lib").symlink_to("lib")
    (root / "dangling").symlink_to("/no/such/place")
    (root / "资料 🙂.txt").write_text("é")
    (root / "latin\udce9").write_text("not UTF-8")
    (root / "lib/deep").chmod(0o555)
    return root


@pytest.mark.parametrize(
    "name", ["资料 🙂.txt", "e\u0301", " a b ", "-rf", "a\nb", "%41+&=?#", "\\", "x\udcff", "n" * 255]
)
def test_names_are_kept_exactly(box, name):
    box.files.write(name, b"\0\xff")
    assert box.exec(["ls", "-A"]).stdout_bytes == os.fsencode(name) + b"\n"
    assert [entry.name for entry in box.files.list()] == [name]
    box.files.move(name, f"sub/{name}")
    assert box.files.read(f"/workspace/sub/{name}") == b"\0\xff"


@pytest.mark.parametrize("size", [0, 1, 55, 56, 63, 64, 65, 65536, 1_000_003])
def test_a_file_of_any_size_round_trips_with_its_hash(box, size):
    data = os.urandom(size)
    assert box.files.write("f", io.BytesIO(data)).sha256 == hashlib.sha256(data).hexdigest()
    assert box.files.read("f") == data


def test_a_tree_round_trips_with_modes_links_and_empty_things(box, tree, scratch):
    sent = box.files.upload(tree, "project")
    assert box.exec(["project/run.sh"]).stdout == "ran\n"
    assert (box.files.stat("project/to-lib").type, box.files.stat("project/dangling").target) == (
        "symlink",
        "/no/such/place",
    )
    received = box.files.download("project", scratch / "new/copy")
    assert snapshot(scratch / "new/copy") == snapshot(tree)
    assert sorted(sent.items, key=lambda item: item.path) == sorted(received.items, key=lambda item: item.path)
    data = next(item for item in received.items if item.path == "lib/deep/data.bin")
    expected = hashlib.sha256((tree / data.path).read_bytes()).hexdigest()
    assert (data.size, data.sha256, data.verified) == (300_000, expected, True)


def test_transfers_merge_into_a_folder_that_is_there(box, tree, scratch):
    box.files.write("kept", "theirs")
    box.files.upload(tree, ".", exclude=["lib/", "*.txt", "latin*"])
    assert [entry.name for entry in box.files.list()] == ["dangling", "empty", "kept", "nothing", "run.sh", "to-lib"]
    (scratch / "out").mkdir()
    (scratch / "out/mine").write_text("mine")
    (scratch / "out/kept").write_text("old")
    box.files.download(".", scratch / "out")
    assert ((scratch / "out/mine").read_text(), (scratch / "out/kept").read_text()) == ("mine", "theirs")


@pytest.mark.heavy
def test_a_gibibyte_moves_both_ways_in_flat_memory(shared, box, scratch):
    block, digest = os.urandom(1 << 20), hashlib.sha256()

    def blocks():
        for number in range(1024):
            digest.update(piece := number.to_bytes(2, "big") + block[2:])
            yield piece

    with peak_growth(psutil.Process(), shared.server(), shared.launcher_of(box).children()[0]) as growth:
        written = box.files.write("large", blocks())
        manifest = box.files.download("large", scratch / "large")
        assert growth() < 64_000_000
    with (scratch / "large").open("rb") as copy:
        assert (
            written.sha256
            == manifest.items[0].sha256
            == hashlib.file_digest(copy, "sha256").hexdigest()
            == digest.hexdigest()
        )


def test_a_write_that_breaks_off_leaves_the_old_file(box):
    def broken():
        yield b"x" * (4 << 20)
        eventually(lambda: len(box.files.list()) == 2)
        assert box.files.read("f") == b"old"
        raise RuntimeError("the source failed")

    box.files.write("f", "old")
    with pytest.raises(RuntimeError):
        box.files.write("f", broken())
    eventually(lambda: [entry.name for entry in box.files.list()] == ["f"])
    assert box.files.read("f") == b"old"


def test_a_write_keeps_the_mode_and_goes_through_a_link(box):
    box.files.write("real", "1", mode=0o750)
    box.exec("ln -s real link", check=True)
    box.files.write("link", "2")
    assert (box.files.read_text("real"), box.files.stat("real").mode, box.files.stat("link").type) == (
        "2",
        0o750,
        "symlink",
    )


@pytest.mark.usefixtures("needs_users")
def test_a_user_owns_all_that_is_written_as_them(box):
    box.files.write("/tmp/p/q/f", "x", user="user")
    assert (
        box.exec("stat -c %U /tmp/p /tmp/p/q /tmp/p/q/f; rm -r /tmp/p", user="user", check=True).stdout == "user\n" * 3
    )
    box.files.write("/tmp/secret", "x", mode=0o600)
    with pytest.raises(PermissionError):
        box.files.read("/tmp/secret", user="user")
    with pytest.raises(PermissionError):
        box.files.write("/etc/passwd", "x", user="user")


def test_mkdir_find_move_and_remove(box):
    box.files.mkdir("a/b/c")
    box.files.mkdir("a/b/c")
    box.exec("touch a/1.py a/b/c/2.py a/b/3.txt; ln -s /usr a/usr", check=True)
    assert [entry.path for entry in box.files.find("*.py")] == ["/workspace/a/1.py", "/workspace/a/b/c/2.py"]
    assert len(box.files.find("*", limit=3)) == 3
    with pytest.raises(OSError, match="not empty"):
        box.files.remove("a")
    box.files.move("a", "/dev/shm/a")  # another file system
    assert box.files.list() == []
    assert [entry.name for entry in box.files.find("*", "/dev/shm")] == ["a", "1.py", "b", "3.txt", "c", "2.py", "usr"]
    box.files.remove("/dev/shm/a", recursive=True)
    assert (box.files.list("/dev/shm"), box.files.stat("/usr/bin").is_dir) == ([], True)


@pytest.mark.parametrize(
    ("call", "kind", "code"),
    [
        (lambda files: files.read("missing"), FileNotFoundError, "NOT_FOUND"),
        (lambda files: files.remove("missing"), FileNotFoundError, "NOT_FOUND"),
        (lambda files: files.watch("missing"), FileNotFoundError, "NOT_FOUND"),
        (lambda files: files.upload("/no/such/source", "x"), FileNotFoundError, "NOT_FOUND"),
        (lambda files: files.read("/tmp"), IsADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.write("/tmp", b"x" * (8 << 20)), IsADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.list("/etc/passwd"), NotADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.write("/etc/passwd/x", ""), NotADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.mkdir("/etc/passwd"), FileExistsError, "CONFLICT"),
        (lambda files: files.read("/dev/zero"), OSError, "INVALID_ARGUMENT"),
    ],
)
def test_a_file_error_is_also_the_built_in_one(box, call, kind, code):
    with pytest.raises(kind) as raised:
        call(box.files)
    assert isinstance(raised.value, SandyardError)
    assert (raised.value.code, raised.value.effect) == (code, "none")
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), kind)


def test_a_change_that_fails_says_whether_it_left_a_trace(box, tree):
    box.exec("mkdir -p x/y up/run.sh; touch x/precious", check=True)
    before = box.files.find("*")
    for harmless in (lambda: box.files.remove("x/y/..", recursive=True), lambda: box.files.move("x", "x/a/b/c")):
        with pytest.raises(SandyardError) as raised:
            harmless()
        assert (raised.value.effect, box.files.find("*")) == ("none", before)
    for _ in range(2):
        with pytest.raises(IsADirectoryError, match="stays changed") as raised:
            box.files.upload(tree, "up", request_id=box.id)
        assert (raised.value.code, raised.value.effect) == ("PARTIAL_FAILURE", "applied")


def test_a_watch_misses_no_change_even_in_a_new_folder(box):
    seen = set()
    with box.files.watch(recursive=True) as changes:
        box.files.write("written", "x")
        assert next(changes).path == "/workspace/written"
        box.exec("mkdir -p a/b; echo x > a/b/f; touch g; echo y >> g; rm g", check=True)
        for event in changes:
            seen.add((event.change, event.path.removeprefix("/workspace/")))
            if ("removed", "g") in seen:
                break
    assert seen >= {("created", "a"), ("created", "a/b/f"), ("created", "g"), ("modified", "g")}


def test_a_download_that_fails_leaves_nothing(box, scratch):
    box.exec("mkdir d; echo 1 > d/a; head -c 2000000 /dev/zero > d/b", check=True)
    with pytest.raises(SandyardError, match="larger than the limit of 1 MiB"):
        box.files.download("d", scratch / "new/d", max_size="1M")
    assert list(scratch.iterdir()) == []


def test_a_download_never_writes_through_a_link_that_a_sandbox_sent(box, scratch):
    decoy = scratch / "decoy"
    decoy.mkdir()
    (decoy / "file").write_text("untouched")
    box.exec(f"ln -s {decoy} folder; ln -s {decoy}/file file", check=True)
    box.files.download(".", scratch / "out")
    box.exec("rm folder file; mkdir folder; echo evil | tee folder/file file", check=True)
    for remote, local in ((".", "out"), ("folder", "out/folder"), ("file", "out/file")):
        with pytest.raises(OSError, match="a link is there"):
            box.files.download(remote, scratch / local)
    assert ((decoy / "file").read_text(), (scratch / "out/file").is_symlink()) == ("untouched", True)


def test_a_download_drops_setuid_bits_and_names_what_it_skipped(box, scratch):
    box.exec("touch tool; chmod 6755 tool; mkfifo pipe", check=True)
    assert box.files.download(".", scratch / "out").skipped == ["pipe"]
    assert stat.S_IMODE((scratch / "out/tool").stat().st_mode) == 0o755
