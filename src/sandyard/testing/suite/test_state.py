"""Snapshots, datasets, volumes and disks."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandyard import SandyardError
from sandyard.model.units import MIB
from sandyard.testing.target import Target


@pytest.fixture
def afterwards(target: Target) -> Iterator[ExitStack]:
    target.need_shell()
    with ExitStack() as steps:
        yield steps


def test_a_snapshot_keeps_files_links_and_modes(target: Target, afterwards: ExitStack) -> None:
    target.need(target.can.snapshots, "snapshots")
    with target.create() as box:
        box.exec("mkdir kept; echo 1 > kept/a; ln kept/a kept/b; ln -s a kept/c; chmod 750 kept", check=True)
        snapshot = box.snapshot(confirm=True)
        afterwards.callback(target.client.snapshots.delete, snapshot.id)
    with target.create(image=None, snapshot=snapshot.id) as copy:
        entries = {entry.name: entry.type for entry in copy.files.list("kept")}
        assert (entries, copy.files.stat("kept").mode) == ({"a": "file", "b": "file", "c": "symlink"}, 0o750)
        assert (copy.files.read("kept/b"), copy.files.read("kept/c")) == (b"1\n", b"1\n")


def test_a_dataset_is_read_written_and_committed(target: Target, afterwards: ExitStack, scratch: Path) -> None:
    target.need(target.can.mounts, "mounts")
    (scratch / "in").mkdir()
    (scratch / "in/old").write_text("old")
    target.client.datasets.create("conformance", scratch / "in")
    afterwards.callback(target.client.datasets.delete, "conformance")
    script = "cd /out; mkdir sub; cat /in/old > sub/new; ln sub/new sub/twin; rm old; echo > /in/new"
    with target.create(datasets=["conformance:/in:read", "conformance:/out:write"]) as box:
        assert box.exec(script).stderr.count("Read-only") == 1
        assert box.delete(commit=True).produced_version == 2
    target.client.datasets.download("conformance", scratch / "out")
    assert [path.name for path in (scratch / "out").iterdir()] == ["sub"]
    assert {path.name: path.read_text() for path in (scratch / "out/sub").iterdir()} == {"new": "old", "twin": "old"}


def test_a_volume_outlives_its_sandbox(target: Target, afterwards: ExitStack) -> None:
    target.need(target.can.mounts, "mounts")
    target.client.volumes.create("conformance", backend=target.request["backend"])
    afterwards.callback(target.client.volumes.delete, "conformance")
    for expected in ("x\n", "x\nx\n"):
        with target.create(volumes="conformance:/kept") as box:
            user = "1234" if target.can.users else None
            assert box.exec("echo x >> /kept/log; cat /kept/log", user=user, cwd="/").stdout == expected


def test_a_disk_grows_only_where_that_is_declared(target: Target) -> None:
    target.need_limit("disk", 32 * MIB, "a disk limit")
    with target.create(disk="32M") as box:
        before = box.storage.inspect()
        assert (before.complete, before.can_grow) == (True, target.can.resize)
        assert 16 * MIB < (before.capacity_bytes or 0) <= 32 * MIB
        if not target.can.resize:
            with pytest.raises(SandyardError, match="cannot be resized"):
                box.storage.resize("96M")
            return
        assert box.storage.resize("96M").status == "ready"
        assert box.files.write("large", bytes(48 * MIB)).size == 48 * MIB
