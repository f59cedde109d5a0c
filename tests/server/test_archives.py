"""Folders as tar archives, over plain HTTP."""

import gzip
import io
import os
import subprocess
import tarfile
from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

import httpx2
import pytest

from sandyard import SandyardError
from sandyard.model.storage import Reservation, StorageLimits, Stored
from sandyard.server.node import archives


def member(name, kind=tarfile.REGTYPE, data=b"", **more):
    info = tarfile.TarInfo(name)
    for key, value in {"type": kind, "size": len(data), **more}.items():
        setattr(info, key, value)
    return info.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def tar(*members):
    return b"".join(members) + bytes(1024)


def put(http, box, archive, path="in", **headers):
    route = f"/v1/sandboxes/{box.id}/files/archive"
    return http.put(route, params={"path": path}, content=archive, headers=headers)


def get(http, box, path):
    return http.get(f"/v1/sandboxes/{box.id}/files/archive", params={"path": path})


def contents_of(folder):
    def describe(path):
        status = path.lstat()
        contents = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        return status.st_mode, int(status.st_mtime), contents

    return {path.relative_to(folder): describe(path) for path in folder.rglob("*")}


@pytest.mark.parametrize("flags", [["--format=gnu", "--sparse", "-z"], ["--format=posix", "--sparse"]], ids=" ".join)
def test_what_tar_packs_comes_back_the_same(http, box, scratch, flags):
    source, back = scratch / "source", scratch / "back"
    deep = source / ("d" * 200) / ("e" * 200)
    for folder in (deep, source / "empty", back):
        folder.mkdir(parents=True)
    (deep / ("f" * 255)).write_bytes(os.urandom(5 << 20))
    (source / os.fsdecode(b"not-utf-8-\xff")).touch(0o750)
    (source / "hard").hardlink_to(deep / ("f" * 255))
    (source / "soft").symlink_to("/" + "t" * 200)
    with (source / "sparse").open("wb") as file:
        file.seek(2 << 20)
        file.write(b"middle")
        file.truncate(3 << 20)
    os.utime(deep, (0, 1_000_000))
    put(http, box, subprocess.check_output(["tar", "-c", *flags, "-C", source, "."]), "new/in").raise_for_status()
    subprocess.run(["tar", "-xpC", back], input=get(http, box, "new/in").raise_for_status().content, check=True)
    assert contents_of(back) == contents_of(source)


@pytest.mark.parametrize("compression", ["xz", "bz2"])
def test_other_compressions(http, box, compression):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode=f"w:{compression}") as writer:
        writer.addfile(tarfile.TarInfo("a"))
    put(http, box, archive.getvalue()).raise_for_status()
    assert box.files.read("in/a") == b""


def test_members_come_in_any_order_and_need_no_parents(http, box):
    archive = tar(
        member("a/b/one", data=b"old"),
        member("./c//two", data=b"2"),
        member("a", tarfile.DIRTYPE, mode=0o500),
        member("a/link", tarfile.LNKTYPE, linkname="./a/b/one"),
        member("a/b/one", data=b"new"),
    )
    put(http, box, archive).raise_for_status()
    assert [box.files.read(f"in/{name}") for name in ("a/b/one", "a/link", "c/two")] == [b"new", b"old", b"2"]
    assert [box.files.stat(f"in/{name}").mode for name in ("a", "a/b")] == [0o500, 0o755]


GOOD = member("good", data=b"x" * 600)
REFUSED = {
    "parent": (tar(GOOD, member("a/../../out")), "outside the destination"),
    "absolute": (tar(GOOD, member("/tmp/out")), "outside the destination"),
    "hard link out": (tar(GOOD, member("a", tarfile.LNKTYPE, linkname="../out")), "outside the destination"),
    "below a link": (tar(member("a", tarfile.SYMTYPE, linkname="/tmp"), member("a/out")), "below a symbolic link"),
    "link over a folder": (tar(member("a/out"), member("a", tarfile.SYMTYPE, linkname="/tmp")), "replace a folder"),
    "file as the root": (tar(member(".")), "replace a folder"),
    "below a file": (tar(GOOD, member("good/a")), "below a file"),
    "dangling hard link": (tar(member("a", tarfile.LNKTYPE, linkname="b/c")), "no earlier file"),
    "empty link": (tar(member("a", tarfile.SYMTYPE)), "no path"),
    "device": (tar(GOOD, member("null", tarfile.CHRTYPE)), "is a device"),
    "pipe": (tar(GOOD, member("pipe", tarfile.FIFOTYPE)), "a pipe"),
    "long name": (tar(member("n" * 256)), "255 bytes"),
    "deep": (tar(member("a/" * 255 + "a")), "255 deep"),
    "many records": (tar(member("a", pax_headers={f"k{n}": "" for n in range(1001)})), "extended headers"),
    "empty": (b"", "not a whole tar"),
    "text": (b"hello" * 200, "not a whole tar"),
    "no end": (GOOD, "not a whole tar"),
    "cut": (GOOD[:800], "not a whole tar"),
    "bad header": (tar(GOOD, b"?" + GOOD[1:]), "not a whole tar"),
    "cut gzip": (gzip.compress(tar(GOOD))[:-4], "not a whole tar"),
    "bad checksum": (gzip.compress(tar(GOOD))[:-8] + bytes(8), "not a whole tar"),
}


def test_a_bad_archive_is_refused_and_writes_nothing(http, box):
    for case, (archive, words) in REFUSED.items():
        answer = put(http, box, archive, **{"Idempotency-Key": box.id})
        error = answer.json()["error"]
        assert (answer.status_code, error["subtype"], error["effect"]) == (400, "bad_archive", "none"), case
        assert words in error["message"], case
    assert put(http, box, member("huge", size=archives.MAX_SIZE + 1)).json()["error"]["subtype"] == "too_large"
    assert get(http, box, "in").json()["error"]["subtype"] == "file_not_found"


def test_a_repeat_does_not_write_again(http, box):
    key = {"Idempotency-Key": box.id}
    first = put(http, box, tar(GOOD), **key).json()
    box.files.write("in/good", "later")
    assert put(http, box, tar(GOOD), **key).json() == first | {"replayed": True}
    assert put(http, box, tar(member("other")), **key).json()["error"]["subtype"] == "request_id_reused"
    assert [box.files.read(entry.path) for entry in box.files.list("in")] == [b"later"]


def test_one_file_is_a_member_under_its_name_and_a_pipe_is_left_out(http, box):
    box.exec("mkdir d; echo hi > d/file; mkfifo d/pipe", check=True)
    for path in ("d", "d/file"):
        with tarfile.open(fileobj=io.BytesIO(get(http, box, path).content)) as archive:
            assert (archive.getnames(), archive.extractfile("file").read()) == (["file"], b"hi\n")


def test_a_download_that_fails_midway_is_cut_and_never_ends_cleanly(http, shared):
    with shared.client.create() as box:
        box.exec("mkdir d; for name in 1 2 3 4 5 6 7 8; do truncate -s 16M d/$name; done", check=True)
        route = f"/v1/sandboxes/{box.id}/files/archive"
        with http.stream("GET", route, params={"path": "d"}) as abandoned:
            next(abandoned.iter_bytes())
        with http.stream("GET", route, params={"path": "d"}) as answer:
            box.delete()
            with pytest.raises(httpx2.TransportError):
                answer.read()


async def there_and_back(archive, folder, min_free_disk=0, before_download=lambda: None, max_storage=None):
    async def pieces(data):
        yield data

    config = SimpleNamespace(last_good=SimpleNamespace(server=SimpleNamespace(min_free_disk=min_free_disk)))
    reservation = Reservation(
        StorageLimits("acme", max_storage, 1 << 40, "max_storage"), Stored(0, 0, 0, 0, 0, ()), Counter()
    )
    converter = archives.Archives(folder, config, SimpleNamespace(reserve=lambda tenant: nullcontext(reservation)))
    tree = b"".join([piece async for piece in converter.to_tree("acme", pieces(archive))])
    before_download()
    return [piece async for piece in converter.to_tar("acme", pieces(tree), "folder")]


@pytest.mark.parametrize(
    ("archive", "subtype"),
    [
        (tar(member("a/b/c/d/e/f")), "too_many_entries"),
        (tar(*[member("same")] * 6), "too_many_entries"),
        (tar(member("a", data=bytes(6000)), member("b", tarfile.LNKTYPE, linkname="a")), "too_large"),
        (gzip.compress(tar(GOOD) + bytes(20_000)), "too_large"),
    ],
    ids=["implied folders", "repeated members", "hard links", "padding"],
)
async def test_all_that_an_upload_costs_counts_against_its_limits(tmp_path, monkeypatch, archive, subtype):
    monkeypatch.setattr(archives, "MAX_SIZE", 10_000)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 5)
    with pytest.raises(SandyardError) as raised:
        await there_and_back(archive, tmp_path)
    assert raised.value.subtype == subtype


async def test_a_download_has_a_limit_for_each_file(tmp_path, monkeypatch):
    with pytest.raises(SandyardError, match="the file 'good' is larger"):
        await there_and_back(tar(GOOD), tmp_path, 0, lambda: monkeypatch.setattr(archives, "MAX_SIZE", 599))


async def test_the_scratch_file_leaves_the_server_its_free_disk(tmp_path):
    assert await there_and_back(tar(GOOD), tmp_path, min_free_disk=1 << 60)
    with pytest.raises(SandyardError, match="min_free_disk"):
        await there_and_back(tar(member("large", data=bytes(6 << 20))), tmp_path, min_free_disk=1 << 60)


async def test_the_scratch_file_counts_against_its_tenants_storage(tmp_path):
    archive = gzip.compress(tar(member("large", data=bytes(6 << 20))))
    assert await there_and_back(archive, tmp_path, max_storage=8 << 20)
    with pytest.raises(SandyardError, match="max_storage"):
        await there_and_back(archive, tmp_path, max_storage=1 << 20)
