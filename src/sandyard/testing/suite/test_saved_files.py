"""Files that are saved or moved are the same files. Each test compares a seeded random tree with its source."""

import os
import sys
from pathlib import Path

import pytest

from sandyard import Sandbox
from sandyard.testing import trees
from sandyard.testing.target import Target

_ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="the tree can be made only on Linux")


@_ON_LINUX
@pytest.mark.needs("snapshots")
def test_a_fork_of_a_fork_has_the_same_modes_and_times(target: Target, shell: Sandbox, scratch: Path) -> None:
    trees.make(str(scratch / "tree"), 1, [])
    shell.files.upload(scratch / "tree", "tree")
    shell.files.download("tree", scratch / "source")
    root = "/" if target.can.users else "."  # only root can change the former
    shell.exec(["chmod", "1775", root], user="0" if target.can.users else None, check=True)
    with shell.fork(confirm=True) as first, first.fork(confirm=True) as second:
        second.files.download("tree", scratch / "copy")
        assert second.files.stat(root).mode == 0o1775
    source, copy = (trees.describe(str(scratch / name)) for name in ("source", "copy"))
    assert any(about["mtime"] == 1_700_000_000_123_456_789 for about in source.values())
    assert trees.differences(source, copy) == []


@_ON_LINUX
@pytest.mark.needs("mounts")
def test_a_dataset_comes_back_from_a_commit_with_every_attribute(target: Target, scratch: Path) -> None:
    datasets = target.client.datasets
    trees.make(str(scratch / "source"), 2, ["whiteouts", *["acls"] * target.can.users])
    datasets.create("faithful", scratch / "source")
    try:
        assert target.create(datasets="faithful:/data:write").delete(commit=True).produced_version == 2
        datasets.download("faithful", scratch / "copy")
    finally:
        datasets.delete("faithful")
    source, copy = (trees.describe(str(scratch / name)) for name in ("source", "copy"))
    for about in source.values():
        if "contents" not in about:  # Podman keeps hard links only between regular files
            about.pop("same as", None)
    assert trees.differences(trees.as_downloaded(source), copy, ["holes"]) == []


def test_a_download_leaves_out_the_links_that_lead_outside_and_names_them(box: Sandbox, scratch: Path) -> None:
    links = {
        "bin/python3": "/usr/bin/python3",
        "bin/python": "python3",
        "up": "..",
        "bin/lib": "../lib",
        "lib64": "lib",
    }
    (scratch / "in/bin").mkdir(parents=True)
    (scratch / "in/lib").mkdir()
    (scratch / "in/lib/module").write_text("kept")
    for name, link_target in links.items():
        (scratch / "in" / name).symlink_to(link_target)
    box.files.upload(scratch / "in", "venv")
    manifest = box.files.download("venv", scratch / "out")
    assert sorted(manifest.skipped) == sorted(manifest.left_out) == ["bin/python", "bin/python3", "up"]
    assert [item.path for item in manifest.items if item.target] == ["bin/lib", "lib64"]
    assert [name for name in links if os.path.lexists(scratch / "out" / name)] == ["bin/lib", "lib64"]
    assert (scratch / "out/bin/lib/module").read_text() == "kept"
