"""A stand-in for a guest that was taken over: it sends any tree stream that it likes."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sandyard import SandyardError
from sandyard.client.receiving import Download
from sandyard.model.tree import Details, Entry, TreeEncoder

ROOT = Entry("directory")


def encode(entries):
    encoder, stream = TreeEncoder(), b""
    for entry in entries:
        stream += encoder.entry(entry)
        if entry.kind == "file":
            stream += encoder.contents(b"evil") + encoder.end_file()[0]
    return stream + encoder.end()


def receive(stream, destination, step=1 << 20, **options):
    with Download("remote", destination, 1 << 20, None, **options) as receiving:
        for start in range(0, len(stream), step):
            receiving.feed(stream[start : start + step])
        return receiving.publish()


names = st.sampled_from([b"a", b"a", b"b", b"file", b"..", b".", b"", b"../decoy/file", b"a/file", b"a\0"])
depths = st.integers(0, 3)
entries = st.one_of(
    st.builds(Entry, st.sampled_from(["file", "directory"]), depths, names, st.sampled_from([0o700, 0o4777])),
    st.builds(Entry, st.just("symlink"), depths, names, target=st.sampled_from([b"../decoy", b"../decoy/file", b".."])),
)
LINK = Entry("symlink", 1, b"a", target=b"../decoy")


@given(st.lists(st.lists(entries, max_size=5), min_size=1, max_size=3))
@example([[LINK, Entry("file", 2, b"file")]])
@example([[LINK, Entry("directory", 1, b"a"), Entry("file", 2, b"file")]])
@example([[LINK], [Entry("directory", 1, b"a", 0o777), Entry("file", 2, b"file")]])
@example([[Entry("symlink", 1, b"a", target=b"../decoy/file"), Entry("file", 1, b"a")]])
@example([[Entry("directory", 1, b".."), Entry("file", 2, b"b")]])
def test_no_series_of_downloads_writes_outside_its_destination(downloads):
    with tempfile.TemporaryDirectory() as folder:
        decoy = Path(folder, "decoy")
        decoy.mkdir()
        (decoy / "file").write_text("untouched")
        before = [(status.st_mode, status.st_mtime_ns) for status in map(os.stat, (decoy, decoy / "file"))]
        for tree in downloads:
            with suppress(SandyardError):
                receive(encode([ROOT, *tree]), Path(folder, "out"), unsafe_links=True)
        assert set(os.listdir(folder)) <= {"decoy", "out"}
        assert (os.listdir(decoy), (decoy / "file").read_text()) == (["file"], "untouched")
        assert [(status.st_mode, status.st_mtime_ns) for status in map(os.stat, (decoy, decoy / "file"))] == before


targets = st.lists(st.sampled_from(["a", "b", "d", "..", ".", "old"]), min_size=1, max_size=4).map("/".join)
links = st.dictionaries(st.sampled_from(["a", "b", "d/a", "d/b"]), targets | st.just("/etc"))


@given(st.lists(links, min_size=1, max_size=3))
@example([{"a": "b/.."}, {"b": "."}])
@example([{"a": "d/a/.."}, {"d/a": ".."}])
@example([{"a": "b", "b": "old/a"}])
@example([{"a": "b"}, {"b": "/etc"}])
def test_no_series_of_downloads_leaves_a_link_that_leads_outside(downloads):
    with tempfile.TemporaryDirectory() as folder:
        (out := Path(folder, "out").resolve()).mkdir()
        (out / "old").symlink_to("..")  # as an earlier release could have left
        for tree in downloads:
            top, inner = (
                [
                    Entry("symlink", depth, path[-1].encode(), target=target.encode())
                    for path, target in tree.items()
                    if path.count("/") == depth - 1
                ]
                for depth in (1, 2)
            )
            manifest = receive(encode([ROOT, *top, Entry("directory", 1, b"d", 0o755), *inner]), out)
            made = {item.path: item.target for item in manifest.items if item.target}
            assert sorted([*made, *manifest.left_out]) == sorted(tree)
            assert all(os.readlink(out / path) == target for path, target in made.items())
            for path in ("a", "b", "d/a", "d/b"):
                assert Path(os.path.realpath(out / path)).is_relative_to(out), path


def test_links_that_stay_inside_are_kept(tmp_path):
    kept = {"a": "../d/./f", "b": "..", "c": "../d/../d/a", "e": "b/d/f", "g": "missing/name"}
    inner = [Entry("symlink", 2, name.encode(), target=target.encode()) for name, target in kept.items()]
    manifest = receive(encode([ROOT, Entry("directory", 1, b"d", 0o755), Entry("file", 2, b"f"), *inner]), tmp_path)
    assert (manifest.left_out, [(tmp_path / "d" / name).read_text() for name in "ace"]) == ({}, ["evil"] * 3)


@pytest.mark.parametrize(
    "details",
    [
        Details(link="../decoy"),
        Details(link="l"),
        Details(extents=[(1, 1)]),
        Details(extents=[(0, 4), (9, 1)]),
        Details(extents=[(2, 2), (0, 2)]),
        Details({"security.capability": b"x"}),
        Details({"system.posix_acl_access": b"x"}),
    ],
    ids=str,
)
def test_bad_details_are_refused_and_leave_nothing(tmp_path, details):
    (tmp_path / "decoy").write_text("evil")
    stream = encode([ROOT, Entry("symlink", 1, b"l", target=b"../decoy"), Entry("file", 1, b"f", details=details)])
    with pytest.raises(SandyardError, match="the transfer was refused"):
        receive(stream, tmp_path / "out", details=True)
    assert os.listdir(tmp_path) == ["decoy"]


def test_a_sandbox_cannot_send_attributes_or_pipes(tmp_path):
    sent = (
        Entry("file", 1, b"f", details=Details({"user.a": b"1"})),
        Entry("other", 1, b"p", details=Details(fifo=True)),
    )
    assert (receive(encode([ROOT, *sent]), tmp_path).skipped, os.listxattr(tmp_path / "f")) == (["p"], [])


GOOD = encode([ROOT, Entry("directory", 1, b"d"), Entry("file", 2, b"f"), Entry("symlink", 1, b"l", target=b"d")])


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_good_stream_arrives_however_it_is_split(tmp_path, step):
    assert [item.path for item in receive(GOOD, tmp_path / "out", step).items] == ["d", "d/f", "l"]
    assert (tmp_path / "out/l/f").read_text() == "evil"


def test_every_cut_and_every_changed_byte_is_noticed_and_leaves_nothing(tmp_path):
    for at in range(len(GOOD)):
        for spoiled in (GOOD[:at], GOOD[:at] + bytes([GOOD[at] ^ 1]) + GOOD[at + 1 :]):
            with pytest.raises(SandyardError):
                receive(spoiled, tmp_path / "out")
            assert os.listdir(tmp_path) == []


def test_the_root_cannot_be_a_link(tmp_path):
    with pytest.raises(SandyardError, match="does not start with a file or a folder"):
        receive(encode([Entry("symlink", target=b"/etc")]), tmp_path / "out")


def test_an_interrupt_in_the_middle_of_a_merge_finishes_it(tmp_path, monkeypatch):
    def interrupted_once(source, destination):
        monkeypatch.undo()
        os.replace(source, destination)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        receive(GOOD, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["d", "l"]
