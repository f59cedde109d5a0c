"""The server is killed around each write to the store and each slow step. There is then a whole result, or none."""

import json

import pytest

from sandyard import SandyardError
from sandyard.client._sync import runtime
from sandyard.testing.target import eventually
from support.engines import busybox_root
from support.folders import contents, folder, size
from support.harness import is_settled

pytestmark = pytest.mark.matrix


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("side", [pytest.param("before", marks=pytest.mark.long), "after"])
def test_a_snapshot_a_commit_and_a_build_with_the_server_killed_at_every_point(own, scratch, monkeypatch, side):
    monkeypatch.setattr(runtime, "sleep", lambda _: None)
    client, points = own.client, folder(scratch / "points", {"step": '["set-up", "never"]'})
    own.configure(f'[backends.only]\ndriver = "dying"\npoints = "{points}"')

    def announce(*step):
        (points / "next").write_text(json.dumps(step))
        (points / "next").replace(points / "step")

    def step(name, call, *arguments, **options):
        announce(name, side)
        for attempt in range(20):
            try:
                result = call(*arguments, request_id=f"{name}-{attempt * (name == 'build')}", **options)
                announce("look", "never")
                return result
            except SandyardError as error:
                assert error.subtype == "build_interrupted" or not is_settled(error), error
        raise AssertionError(f"{name} never came to an end")

    client.images.import_([busybox_root()], "busybox:1")
    step("upload", client.datasets.create, "d", folder(scratch / "in", {"a": "1"}))
    box = client.create(image="busybox:1", datasets="d:/d:write")
    box.exec("echo -n 2 > /d/b; echo kept > file", check=True)
    waiting = box.spawn("read line; echo $line")
    snapshot = step("snapshot", box.snapshot)
    waiting.write("not held still\n")
    assert (waiting.wait().stdout, [each.id for each in client.snapshots.list()]) == ("not held still\n", [snapshot.id])
    assert step("commit", box.delete, commit=True).produced_version == 2
    step(
        "build",
        client.images.build,
        folder(scratch / "app", {"Dockerfile": "FROM busybox:1\nRUN echo built > /f"}),
        "app:1",
    )

    client.datasets.download("d", scratch / "out")
    assert (contents(scratch / "out"), len(client.datasets.versions("d"))) == ({"a": b"1", "b": b"2"}, 2)
    for source, path, text in [({"snapshot": snapshot.id}, "file", b"kept\n"), ({"image": "app:1"}, "/f", b"built\n")]:
        with client.create(**source) as made:
            assert made.files.read(path) == text
    eventually(lambda: client.list() == [])
    client.snapshots.delete(snapshot.id)
    client.datasets.delete("d")
    for name in ("app:1", "busybox:1"):
        client.images.delete(name)
    eventually(
        lambda: not any(size(own.home / part) for part in ("images", "datasets", "dying/layers", "dying/folders"))
    )
    deaths = {path.name for path in points.iterdir()}
    assert deaths >= {"snapshot capture", "snapshot pack", "build capture", "commit put", "commit finish", "upload put"}
    assert len(deaths) > 25
