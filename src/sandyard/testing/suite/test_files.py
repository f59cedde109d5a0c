import hashlib
import io
import os
import pickle
import stat
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pytest

from sandyard import Sandbox, SandyardError
from sandyard.client._sync.files import Files
from sandyard.testing.target import Target, eventually, peak_growth

_BYTES, _WATCHES = pytest.mark.needs("linux"), pytest.mark.needs("watches")


def snapshot(root: Path) -> dict[str, object]:
    def describe(path: Path) -> object:
        status = path.lstat()
        if path.is_symlink():
            return "link", os.readlink(path)
        return stat.S_IMODE(status.st_mode), status.st_mtime_ns, path.read_bytes() if path.is_file() else None

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


@pytest.fixture
def tree(target: Target, scratch: Path) -> Path:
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
    if target.can.linux:
        (root / "latin\udce9").write_text("not UTF-8")
    else:  # an isolate counts in milliseconds
        for number, path in enumerate(root.rglob("*")):
            os.utime(path, ns=(0, 10**18 + number * 10**6), follow_symlinks=False)
    (root / "lib/deep").chmod(0o555)
    return root


@pytest.mark.parametrize(
    "name",
    [
        "资料 🙂.txt",
        "e\u0301",
        " a b ",
        "-rf",
        "a\nb",
        "%41+&=?#",
        "\\",
        pytest.param("x\udcff", marks=_BYTES),
        "n" * 255,
    ],
)
def test_names_are_kept_exactly(box: Sandbox, name: str) -> None:
    box.files.write(name, b"\0\xff")
    assert [entry.name for entry in box.files.list()] == [name]
    box.files.move(name, f"sub/{name}")
    assert box.files.read(f"{box.latest.workdir}/sub/{name}") == b"\0\xff"


@pytest.mark.needs("linux")
def test_commands_and_file_calls_see_the_same_names(shell: Sandbox) -> None:
    shell.files.write("资料 🙂\udcff", "in")
    assert shell.exec("printf %s *; cat * > é").stdout_bytes == "资料 🙂".encode() + b"\xff"
    assert shell.files.read("é") == b"in"


def test_an_uploaded_script_runs(shell: Sandbox, tree: Path) -> None:
    shell.files.upload(tree, "project")
    assert shell.exec("test -x project/run.sh && . project/run.sh").stdout == "ran\n"


@pytest.mark.parametrize("size", [0, 1, 55, 56, 63, 64, 65, 65536, 1_000_003])
def test_a_file_of_any_size_round_trips_with_its_hash(box: Sandbox, size: int) -> None:
    data = os.urandom(size)
    assert box.files.write("f", io.BytesIO(data)).sha256 == hashlib.sha256(data).hexdigest()
    assert box.files.read("f") == data


def test_a_tree_round_trips_with_modes_links_and_empty_things(box: Sandbox, tree: Path, scratch: Path) -> None:
    sent = box.files.upload(tree, "project")
    assert box.files.stat("project/to-lib").type == "symlink"
    assert box.files.stat("project/dangling").target == "/no/such/place"
    received = box.files.download("project", scratch / "new/copy", unsafe_links=True)
    assert snapshot(scratch / "new/copy") == snapshot(tree)
    assert sorted(sent.items, key=lambda item: item.path) == sorted(received.items, key=lambda item: item.path)
    data = next(item for item in received.items if item.path == "lib/deep/data.bin")
    expected = hashlib.sha256((tree / data.path).read_bytes()).hexdigest()
    assert (data.size, data.sha256, data.verified) == (300_000, expected, True)


def test_transfers_merge_into_a_folder_that_is_there(box: Sandbox, tree: Path, scratch: Path) -> None:
    box.files.write("kept", "theirs")
    box.files.upload(tree, ".", exclude=["lib/", "*.txt", "latin*"])
    assert [entry.name for entry in box.files.list()] == ["dangling", "empty", "kept", "nothing", "run.sh", "to-lib"]
    (scratch / "out").mkdir()
    (scratch / "out/mine").write_text("mine")
    (scratch / "out/kept").write_text("old")
    box.files.download(".", scratch / "out")
    assert ((scratch / "out/mine").read_text(), (scratch / "out/kept").read_text()) == ("mine", "theirs")


@pytest.mark.heavy
def test_a_gibibyte_moves_both_ways_in_flat_memory(target: Target, box: Sandbox, scratch: Path) -> None:
    block, digest = os.urandom(1 << 20), hashlib.sha256()

    def blocks() -> Iterator[bytes]:
        for number in range(1024):
            digest.update(piece := number.to_bytes(2, "big") + block[2:])
            yield piece

    with peak_growth(os.getpid(), target.server_pid()) as growth:
        written = box.files.write("large", blocks())
        manifest = box.files.download("large", scratch / "large")
        assert growth() < 64_000_000
    with (scratch / "large").open("rb") as copy:
        assert hashlib.file_digest(copy, "sha256").hexdigest() == digest.hexdigest()
    assert written.sha256 == manifest.items[0].sha256 == digest.hexdigest()


def test_a_write_that_breaks_off_leaves_the_old_file(box: Sandbox) -> None:
    def broken() -> Iterator[bytes]:
        yield b"x" * (4 << 20)
        eventually(lambda: len(box.files.list()) == 2)
        assert box.files.read("f") == b"old"
        raise RuntimeError("the source failed")

    box.files.write("f", "old")
    with pytest.raises(RuntimeError):
        box.files.write("f", broken())
    eventually(lambda: [entry.name for entry in box.files.list()] == ["f"])
    assert box.files.read("f") == b"old"


def test_a_write_keeps_the_mode_and_goes_through_a_link(shell: Sandbox) -> None:
    shell.files.write("real", "1", mode=0o750)
    shell.exec("ln -s real link", check=True)
    shell.files.write("link", "2")
    assert (shell.files.read_text("real"), shell.files.stat("real").mode) == ("2", 0o750)
    assert shell.files.stat("link").type == "symlink"


def test_a_user_owns_all_that_is_written_as_them(target: Target, box: Sandbox) -> None:
    target.need(target.can.users, "other users")
    box.files.write("/tmp/p/q/f", "x", user="1234:1234")
    assert [box.files.stat(path).uid for path in ("/tmp/p", "/tmp/p/q", "/tmp/p/q/f")] == [1234] * 3
    box.files.remove("/tmp/p", recursive=True, user="1234:1234")
    box.files.write("/tmp/secret", "x", mode=0o600)
    with pytest.raises(PermissionError):
        box.files.read("/tmp/secret", user="1234:1234")
    with pytest.raises(PermissionError):
        box.files.write("/etc/theirs", "x", user="1234:1234")


def test_mkdir_find_move_and_remove(box: Sandbox) -> None:
    for _ in range(2):
        box.files.mkdir("a/b/c")
    for path in ("a/1.py", "a/b/c/2.py", "a/b/3.txt"):
        box.files.write(path, "")
    found = [entry.path for entry in box.files.find("*.py")]
    assert found == [f"{box.latest.workdir}/a/1.py", f"{box.latest.workdir}/a/b/c/2.py"]
    assert len(box.files.find("*", limit=3)) == 3
    with pytest.raises(OSError, match="not empty"):
        box.files.remove("a")
    box.files.move("a", "new/z")
    assert [entry.name for entry in box.files.find("*")] == ["new", "z", "1.py", "b", "3.txt", "c", "2.py"]
    box.files.remove("new", recursive=True)
    assert box.files.list() == []


@pytest.mark.parametrize(
    ("call", "kind", "code"),
    [
        (lambda files: files.read("missing"), FileNotFoundError, "NOT_FOUND"),
        (lambda files: files.remove("missing"), FileNotFoundError, "NOT_FOUND"),
        pytest.param(lambda files: files.watch("missing"), FileNotFoundError, "NOT_FOUND", marks=_WATCHES),
        (lambda files: files.upload("/no/such/source", "x"), FileNotFoundError, "NOT_FOUND"),
        (lambda files: files.read("folder"), IsADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.write("folder", b"x" * (8 << 20)), IsADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.list("file"), NotADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.write("file/x", ""), NotADirectoryError, "INVALID_ARGUMENT"),
        (lambda files: files.mkdir("file"), FileExistsError, "CONFLICT"),
    ],
)
def test_a_file_error_is_also_the_built_in_one(
    box: Sandbox, call: Callable[[Files], object], kind: type[OSError], code: str
) -> None:
    box.files.write("file", "")
    box.files.mkdir("folder")
    with pytest.raises(kind) as raised:
        call(box.files)
    assert isinstance(raised.value, SandyardError)
    assert (raised.value.code, raised.value.effect) == (code, "none")
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), kind)


def test_a_change_that_fails_says_whether_it_left_a_trace(box: Sandbox, tree: Path) -> None:
    box.files.mkdir("x/y")
    box.files.mkdir("up/run.sh")
    box.files.write("x/precious", "")
    before = box.files.find("*")
    for harmless in (partial(box.files.remove, "x/y/..", recursive=True), partial(box.files.move, "x", "x/a/b/c")):
        with pytest.raises(SandyardError) as raised:
            harmless()
        assert (raised.value.effect, box.files.find("*")) == ("none", before)
    for _ in range(2):
        with pytest.raises(SandyardError, match=r"it is a folder.*stays changed") as raised:
            box.files.upload(tree, "up", request_id=box.id)
        assert (raised.value.code, raised.value.effect) == ("PARTIAL_FAILURE", "applied")


@pytest.mark.needs("watches")
def test_a_watch_misses_no_change_even_in_a_new_folder(shell: Sandbox) -> None:
    seen: set[tuple[str, str]] = set()
    with shell.files.watch(recursive=True) as changes:
        shell.files.write("written", "x")
        assert next(changes).path == f"{shell.latest.workdir}/written"
        shell.exec("mkdir -p a/b; echo x > a/b/f; touch g; echo y >> g; rm g", check=True)
        for event in changes:
            seen.add((event.change, event.path.removeprefix(f"{shell.latest.workdir}/")))
            if ("removed", "g") in seen:
                break
    assert seen >= {("created", "a"), ("created", "a/b/f"), ("created", "g"), ("modified", "g")}


def test_a_download_that_fails_leaves_nothing(box: Sandbox, scratch: Path) -> None:
    box.files.write("d/a", "1")
    box.files.write("d/b", bytes(2_000_000))
    with pytest.raises(SandyardError, match="larger than the limit of 1 MiB"):
        box.files.download("d", scratch / "new/d", max_size="1M")
    assert list(scratch.iterdir()) == []
