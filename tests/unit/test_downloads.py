"""A stand-in for a guest that was taken over: it sends any tree stream that it likes."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sandyard import SandyardError
from sandyard.client.receiving import Receiving
from sandyard.model.tree import Entry, TreeEncoder

ROOT = Entry("directory")


def encode(entries):
    encoder, stream = TreeEncoder(), b""
    for entry in entries:
        stream += encoder.entry(entry)
        if entry.kind == "file":
            stream += encoder.contents(b"evil") + encoder.end_file()[0]
    return stream + encoder.end()


def receive(stream, destination, step=1 << 20):
    with Receiving("remote", destination, 1 << 20, None) as receiving:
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
                receive(encode([ROOT, *tree]), Path(folder, "out"))
        assert set(os.listdir(folder)) <= {"decoy", "out"}
        assert (os.listdir(decoy), (decoy / "file").read_text()) == (["file"], "untouched")
        assert [(status.st_mode, status.st_mtime_ns) for status in map(os.stat, (decoy, decoy / "file"))] == before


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
