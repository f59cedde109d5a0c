import gzip
import io
import os

import e2b
import httpx2
import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException

from sandyard.testing.target import eventually

DATA = os.urandom(3_000_000)


@pytest.mark.parametrize("how", [{}, {"use_octet_stream": True}, {"gzip": True}])
def test_any_contents_and_name_round_trip(sbx, how):
    for name, data in (('new/资料 🙂 "q" a+b%20.txt', DATA), ("empty", b"")):
        written = sbx.files.write(name, data, **how)
        assert (written.path, written.name, written.type) == (f"/home/user/{name}", name.split("/")[-1], FileType.FILE)
        assert (
            sbx.files.read(name, format="bytes", gzip=True) == data == b"".join(sbx.files.read(name, format="stream"))
        )
    names = ['é "1".txt', "/tmp/d/back\\slash;2"]
    written = sbx.files.write_files([{"path": name, "data": io.StringIO(name)} for name in names], **how)
    assert [sbx.files.read(each.path) for each in written] == [sbx.files.read(name) for name in names] == names


def test_entries_have_their_owners_modes_and_links(sbx):
    sbx.files.write("d/e/f", "12345")
    sbx.files.write("/tmp/theirs", "", user="root")
    sbx.commands.run("ln -s e/f d/file; ln -s e d/folder; ln -s gone d/loose; touch d/$'\\xff'")
    file, folder = sbx.files.get_info("d/e/f"), sbx.files.get_info("~/d/e/../e")
    assert (file.size, file.mode, file.permissions, file.owner, file.group) == (5, 0o644, "-rw-r--r--", "user", "user")
    assert (folder.path, folder.type, folder.mode, folder.owner) == ("/home/user/d/e", FileType.DIR, 0o755, "user")
    assert sbx.files.get_info("/tmp/theirs").owner == "root"
    listed = {entry.name: (entry.type, entry.symlink_target_type) for entry in sbx.files.list("d")}
    assert listed == {
        "e": (FileType.DIR, None),
        "file": (FileType.SYMLINK, FileType.FILE),
        "folder": (FileType.SYMLINK, FileType.DIR),
        "loose": (FileType.SYMLINK, None),
        "\ufffd": (FileType.FILE, None),
    }
    assert sbx.files.get_info("d/file").symlink_target == file.path
    assert [entry.name for entry in sbx.files.list("d", depth=2)][:3] == ["e", "f", "file"]


def test_folders_are_made_moved_and_removed(sbx):
    assert (sbx.files.make_dir("a/b"), sbx.files.make_dir("a/b")) == (True, False)
    sbx.files.write("a/b/f", "x")
    assert (sbx.files.rename("a", "c/d").path, sbx.files.read("c/d/b/f")) == ("/home/user/c/d", "x")
    assert [sbx.files.exists(path) for path in ("a", "c/d/b/f", "c/d/b/f/g")] == [False, True, False]
    for _ in range(2):
        sbx.files.remove("c")
    assert not sbx.files.exists("c")


def test_errors_are_the_sdks_own(sbx):
    sbx.files.write("f", "")
    files = sbx.files
    for call in (files.read, files.get_info, files.list, files.watch_dir, lambda path: files.rename(path, "x")):
        with pytest.raises(FileNotFoundException):
            call("missing")
    for call, path in ((files.read, "/tmp"), (files.list, "f"), (files.make_dir, "f"), (files.watch_dir, "f")):
        with pytest.raises(InvalidArgumentException):
            call(path)
    with pytest.raises(e2b.SandboxException, match="permission denied"):
        files.write("/etc/passwd", DATA)
    with pytest.raises(e2b.NotEnoughSpaceException):
        files.write("/dev/large", DATA, user="root")


def test_metadata_moves_with_its_file_until_that_is_written_again(sbx):
    assert sbx.files.write("d/f", "x", metadata={"Kind": "a b"}).metadata == {"kind": "a b"}
    assert sbx.files.rename("d/f", "d/g").metadata == sbx.files.list("~", depth=2)[-1].metadata == {"kind": "a b"}
    with pytest.raises(InvalidArgumentException, match="metadata can take"):
        sbx.files.write("d/g", "lost", metadata={"k": "v" * 5000})
    assert sbx.files.read("d/g") == "x"
    sbx.files.write("d/g", "y")
    assert sbx.files.get_info("d/g").metadata is None


def test_a_watcher_reports_each_kind_of_change(sbx):
    sbx.files.write("d/old", "")
    watcher, seen = sbx.files.watch_dir("d", recursive=True), []
    sbx.files.write("d/old", "x")
    sbx.files.write("d/new", "x")
    sbx.commands.run("cd d; chmod 600 new; mv new moved; mkdir sub; touch sub/f")
    eventually(lambda: seen.extend(watcher.get_new_events()) or "sub/f" in [event.name for event in seen])
    sbx.files.remove("d/old")
    eventually(lambda: seen.extend(watcher.get_new_events()) or seen[-1].type.value == "remove")
    assert [f"{event.type.value} {event.name}" for event in seen if event.name != "sub/f"] == [
        *("write old", "create new", "write new", "chmod new"),
        *("rename new", "create moved", "create sub", "remove old"),
    ]
    watcher.stop()
    with pytest.raises(e2b.NotFoundException):
        watcher.stop()


def test_a_signed_url_does_what_was_signed_and_no_more(sbx):
    other = e2b.Sandbox.create()
    other.files.write("f", "theirs")
    upload, download = sbx.upload_url("f", use_signature_expiration=60), sbx.download_url("f")
    assert httpx2.post(upload, files={"file": ("ignored", b"<b>ours")}).json()[0]["path"] == "/home/user/f"
    answer = httpx2.get(download)
    assert (answer.text, answer.headers["content-disposition"]) == ("<b>ours", "attachment; filename*=UTF-8''f")
    assert httpx2.get(other.download_url("f")).text == "theirs"
    spoiled = download.replace("path=f", "path=g"), download + "&username=root", download + "&path=", upload
    for url in (*spoiled, sbx.download_url("f", use_signature_expiration=-5), download.partition("&")[0]):
        assert httpx2.get(url).status_code == 401, url
    assert httpx2.post(download, content=b"x").status_code == 401
    assert httpx2.post(sbx.upload_url("/etc/f"), content=b"x", auth=("root", "")).status_code == 403
    assert httpx2.post(upload, files=[("file", ("f", b"1")), ("file", ("g", b"2"))]).status_code == 400
    assert not sbx.files.exists("g")


def test_a_body_that_is_cut_short_leaves_the_old_file(sbx):
    sbx.files.write("f", "old")
    form = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n' + DATA
    for body, headers in (
        (form, {"Content-Type": "multipart/form-data; boundary=b"}),
        (gzip.compress(DATA, 1)[:-4], {"Content-Encoding": "gzip"}),
        (DATA, {"Content-Encoding": "gzip"}),
    ):
        assert httpx2.post(sbx.upload_url("f"), content=body, headers=headers).status_code == 400
    assert sbx.files.read("f") == "old"


def test_user_can_start_a_folder_at_the_root_but_not_move_those_of_root(sbx):
    assert sbx.files.get_info(sbx.files.write("/path/to/file", "").path).owner == "user"
    with pytest.raises(e2b.SandboxException, match=r"not permitted|permission denied"):
        sbx.files.rename("/home", "/gone")
