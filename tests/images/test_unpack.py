"""Layers, unpacked in this process, against a model of what they should show."""

import gzip
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.images import archives, tar_reader, unpack
from sandyard.images.archives import DAMAGE, ROOT_XATTR
from sandyard.model import attributes
from sandyard.testing import trees
from sandyard.testing.images import Member, tar_of
from support.trees import packed_layer, two_layers


def unpacked(folder, layers):
    chain = []
    for number, layer in enumerate(layers):
        chain.append(f"layer{number}")
        (folder / "blob").write_bytes(layer)
        unpack.unpack(folder, chain, folder / "blob", None, 1 << 30)
    return unpack.View([str(folder / name / unpack.FILES) for name in unpack.stack(folder, chain)])


def shown(view, folder=()):
    found = {}
    for parts, entry in view.children(folder):
        path, name = Path(entry.path), "/".join(parts)
        found[name] = f"-> {path.readlink()}" if path.is_symlink() else None if path.is_dir() else path.read_bytes()
        found |= shown(view, parts) if found[name] is None else {}
    return found


def state_of(folder):
    def describe(status):
        return status.st_mode, status.st_nlink, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return {path: describe(path.lstat()) for path in (folder, *folder.rglob("*"))}


steps = st.sampled_from(["a", "b", "..", "OUT", "secret", ".wh.a", ".wh.secret", ".wh..wh..opq", ".wh..."])
paths = st.builds(
    lambda root, parts: root + "/".join(parts), st.sampled_from(["", "/"]), st.lists(steps, min_size=1, max_size=4)
)
targets = paths | st.sampled_from(["OUT", "OUT/secret", "../../../outside", "../../../../outside/secret"])
entries = st.tuples(paths, st.sampled_from(["file", "folder", "link", "link", "hard_link"]), targets)


@given(st.lists(st.lists(entries, max_size=6), min_size=1, max_size=3))
def test_no_layer_touches_anything_outside_its_folder(layers):
    with tempfile.TemporaryDirectory() as name:
        store, outside = Path(name, "store"), Path(name, "outside")
        for folder in (store, outside):
            folder.mkdir()
        (outside / "secret").write_text("secret")
        before = state_of(outside)

        def member(path, kind, target):
            path, target = (text.replace("OUT", str(outside)) for text in (path, target))
            if kind.endswith("link"):
                return Member(path, **{kind: target})
            return Member(path + "/", mode=0o777) if kind == "folder" else Member(path, b"evil", 0o666)

        with suppress(unpack.BadLayerError):
            unpacked(store, [tar_of(*(member(*entry) for entry in layer)) for layer in layers])
        assert (state_of(outside), sorted(os.listdir(name))) == (before, ["outside", "store"])
        assert not list(store.glob(f"*{unpack.PARTIAL}"))


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("attack", ["through", "whiteout", "hard link", "mode", "dots"])
def test_a_link_to_the_host_leads_into_the_image(tmp_path, attack, together):
    (outside := tmp_path / "outside").mkdir()
    (outside / "secret").write_text("secret")
    (store := tmp_path / "store").mkdir()
    before, link = state_of(outside), Member("out", link=str(outside))
    second = {
        "through": Member("out/secret", b"evil"),
        "whiteout": Member("out/.wh.secret"),
        "hard link": Member("twin", hard_link="out/secret"),
        "mode": Member("out/", mode=0o777),
        "dots": Member("../../../outside/secret", b"evil"),
    }[attack]
    with suppress(unpack.BadLayerError):
        view = unpacked(store, [tar_of(link, second)] if together else [tar_of(link), tar_of(second)])
        assert attack != "through" or shown(view)[f"{outside}/secret"[1:]] == b"evil"
        assert attack != "hard link"
    assert state_of(outside) == before


plain_paths = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)
changes = st.tuples(st.sampled_from(["file", "folder", "remove", "empty"]), plain_paths)


@given(st.lists(changes, min_size=1, max_size=8), st.sampled_from([2, 64]))
def test_stacked_layers_show_what_applying_them_in_turn_would(history, most_stacked):
    model, layers = {}, []
    for number, (kind, path) in enumerate(history):
        parents = [str(parent) for parent in reversed(Path(path).parents[:-1])]
        folders = parents + [path] * (kind in ("folder", "empty"))
        members = [Member(f"{folder}/") for folder in folders]
        if kind != "folder":
            model = {name: data for name, data in model.items() if not f"{name}/".startswith(f"{path}/")}
        model |= dict.fromkeys(folders)
        if kind == "file":
            model[path] = b"%d" % number
            members.append(Member(path, model[path]))
        elif kind != "folder":
            hidden = f"{path}/.wh..wh..opq" if kind == "empty" else f"{path[:-1]}.wh.{path[-1]}"
            members.append(Member(hidden))
        layers.append(tar_of(*members))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(unpack, "MOST_STACKED", most_stacked)
        assert shown(unpacked(Path(folder), layers)) == model


def test_a_file_goes_through_a_lower_layers_link_as_on_a_merged_usr(tmp_path):
    layers = tar_of(Member("usr/bin/"), Member("bin", link="usr/bin")), tar_of(Member("bin/tool", b"x"))
    assert shown(unpacked(tmp_path, layers)) == {
        "usr": None,
        "usr/bin": None,
        "usr/bin/tool": b"x",
        "bin": "-> usr/bin",
    }


WHOLE = tar_of(Member("first", b"1"), Member("second", os.urandom(50_000)))


@pytest.mark.parametrize(
    "layer",
    [
        WHOLE[:20_000],
        gzip.compress(WHOLE)[:20_000],
        WHOLE[:1024] + b"x" * 512 + WHOLE[1536:],
        tar_of(Member("a", link="b"), Member("b", link="a"), Member("a/f")),
        tar_of(Member("n" * 300)),
    ],
    ids=["cut", "cut-gzip", "header", "circle", "long-name"],
)
def test_a_damaged_layer_leaves_nothing(tmp_path, layer):
    with pytest.raises((unpack.BadLayerError, *DAMAGE)):
        unpacked(tmp_path, [layer])
    assert os.listdir(tmp_path) == ["blob"]


@pytest.mark.skipif(os.geteuid() != 0, reason="the files have other owners")
@pytest.mark.parametrize("most_stacked", [1, 64])
def test_a_saved_layer_unpacks_with_every_attribute(scratch, monkeypatch, most_stacked):
    monkeypatch.setattr(unpack, "MOST_STACKED", most_stacked)
    (layers, source), chain = two_layers(scratch), []
    # A layer that only leads through the folders leaves them as they are.
    inner = max((name for name, about in source.items() if about["mode"][0] == "d"), key=len)
    for layer in (*layers, tar_of(Member(f"{inner}/.wh.nothing"))):
        chain.append(f"layer{len(chain)}")
        (scratch / "blob").write_bytes(layer)
        unpack.unpack(scratch, chain, scratch / "blob", 0, 1 << 30)
    saved, top = (trees.describe(str(scratch / name / unpack.FILES)) for name in chain[1:])
    del saved["."]["xattrs"][ROOT_XATTR], top["."]
    assert trees.differences(source, saved) == trees.differences({name: source[name] for name in top}, top) == []
    assert inner in top


def test_gnu_tar_and_the_unpacker_read_each_others_sparse_files_and_times(tmp_path):
    trees.make(str(tmp_path / "root"), 10, [])
    source = trees.describe(str(tmp_path / "root"))
    (tmp_path / "by-tar").mkdir()
    subprocess.run(["tar", "-xpC", tmp_path / "by-tar"], input=packed_layer(tmp_path), check=True, capture_output=True)
    assert trees.differences(source, trees.describe(str(tmp_path / "by-tar")), ["xattrs", "same as"]) == []
    layer = subprocess.check_output(["tar", "-cS", "--format=posix", "-C", tmp_path, "root"])
    copy = trees.describe(unpacked(tmp_path, [layer]).find(("root",)).path)
    assert trees.differences(source, copy, ["xattrs", "same as"]) == []


def test_a_file_with_more_holes_than_a_map_holds_loses_only_the_smallest(tmp_path, monkeypatch):
    monkeypatch.setattr(attributes, "MAX_EXTENTS", 3)
    with (tmp_path / "file").open("wb", buffering=0) as file:
        for block in (1, 3, 5, 20, 22, 24, 26, 60, 62):
            os.pwrite(file.fileno(), bytes(1 << 16), block << 16)
        extents = attributes.find_extents(file.fileno(), 63 << 16)
    assert [(start >> 16, length >> 16) for start, length in extents] == [(1, 5), (20, 7), (60, 3)]


def test_a_sparse_file_with_over_8_gib_of_data_is_read_with_its_own_size(tmp_path):
    large = archives.entry("large", size=20 << 30, sparse=[(1 << 30, 9 << 30)])
    with (tmp_path / "layer").open("w+b") as layer:
        layer.write(next(archives.Encoder().encode(large)))
        layer.seek(9 << 30, os.SEEK_CUR)
        layer.write(tar_of(Member("next", b"1")))
        layer.seek(0)
        assert [(each.name, each.size) for each in tar_reader.members(layer)] == [
            ("large", 20 << 30),
            ("next", 1),
        ]
