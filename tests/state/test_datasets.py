"""Datasets, volumes, and finding names in them."""

import os
import random
import shutil
import time

import pytest

from sandyard import Client
from sandyard.model.units import MIB
from sandyard.testing.target import eventually
from support.folders import contents, folder, size
from support.harness import refusal
from support.s3 import s3_store

LARGE = random.Random(1).randbytes(12 * MIB)


def fetched(client, name, path, **options):
    client.datasets.download(name, path := path / f"got-{time.monotonic_ns()}", **options)
    return contents(path)


def test_versions_are_pinned_and_a_writer_ends_only_by_a_decision(place, scratch):
    client = place.client

    def create(*mounts, **more):
        return client.create(image="busybox:1", datasets=[*mounts], **more)

    odd = {"a": b"1", "sub/.wh.b": b"2", os.fsdecode(b"n\xff \n"): b"", "run": b"#!/bin/sh\necho ran"}
    (folder(scratch / "in", odd) / "run").chmod(0o700)
    (scratch / "in/link").symlink_to("a")
    assert client.datasets.create("d", scratch / "in").current.version == 1
    reader, writer = create("d:/d:read"), create("d:/workspace:write")
    assert refusal(create, "d:/d:write:none").details["writer"] == writer.id
    assert refusal(client.datasets.create, "d", scratch / "in").subtype == "dataset_busy"
    assert writer.exec("./run; echo -n 3 >> a; ln a c; mkfifo pipe; mv sub moved").stdout == "ran\n"
    writer.stop()
    writer.resume()
    assert (refusal(writer.delete).subtype, writer.info().usable) == ("decision_required", True)
    assert place.json("delete", writer.id, "--commit", "--wait", "--yes")[1]["data"]["produced_version"] == 2
    assert (writer.delete(commit=True).produced_version, refusal(writer.delete, discard=True).code) == (2, "CONFLICT")

    assert reader.exec("cat /d/a /d/sub/.wh.b; readlink /d/link", user="ada").stdout == "12a\n"
    assert fetched(client, "d", scratch, version=1) == odd | {"link": b"1"}
    client.datasets.download("d", scratch / "second")
    assert ((scratch / "second/pipe").is_fifo(), (scratch / "second/c").samefile(scratch / "second/a")) == (True, True)
    (scratch / "second/pipe").unlink()
    second = contents(scratch / "second")
    assert (second["a"], second["c"], second["moved/.wh.b"], "sub/.wh.b" in second) == (b"13", b"13", b"2", False)
    assert refusal(client.datasets.delete, "d", version=1).subtype == "version_in_use"
    assert refusal(client.datasets.delete, "d").subtype == "dataset_in_use"
    reader.delete()
    client.datasets.delete("d", version=1)
    assert {refusal(create, mount).subtype for mount in ("d:/d:read:1", "d:/d:write:7")} == {"version_not_found"}

    empty = create("d:/d:write:none")
    assert empty.exec("ls -A /d; echo > /d/x").stdout == ""
    assert (empty.delete(discard=True).mounts[0].work, [each.version for each in client.datasets.versions("d")]) == (
        "discarded",
        [2],
    )
    client.datasets.delete("d")
    assert size(place.home / "datasets") == size(place.home / "local/folders") == 0


def test_after_expiry_the_work_waits_for_a_decision(place, scratch):
    place.client.datasets.create("late")
    assert "write:none" in refusal(place.client.create, datasets="late:/d:write").message
    box = place.client.create(image="busybox:1", datasets="late:/d:write:none", ttl=2)
    box.exec("echo -n work > /d/a", check=True)
    place.client.stop_server()
    time.sleep(2)
    [mount] = eventually(lambda: box.info().state == "expired" and box.latest.mounts)
    assert (mount.work, place.client.datasets.versions("late")) == ("awaiting_decision", [])
    assert mount.recover_until.timestamp() == pytest.approx(time.time() + 86400, abs=60)
    assert "read:pending" in refusal(box.exec, "true").message
    assert place.json("delete", box.id, "--discard")[0] == 10
    with place.client.create(image="busybox:1", datasets="late:/d:read:pending") as look:
        assert look.exec("cat /d/a; rm /d/a").stdout == "work"
    assert (box.delete(commit=True).state, fetched(place.client, "late", scratch)) == ("expired", {"a": b"work"})
    place.client.datasets.delete("late")


def test_work_that_nobody_decides_on_is_discarded_at_its_deadline(own):
    own.configure('[datasets]\nrecovery = "1s"')
    own.client.datasets.create("d")
    with pytest.warns(RuntimeWarning, match="--commit"), own.client.create(datasets="d:/d:write:none") as box:
        box.files.write("/d/a", "work")
    time.sleep(1.1)
    assert "nobody decided in time" in refusal(box.delete, commit=True).message
    eventually(lambda: box.info().mounts[0].work == "discarded")
    assert (size(own.home / "local/folders"), own.client.datasets.list()[0].writer) == (0, None)


def test_other_datasets_come_and_go_while_a_sandbox_has_work_and_a_volume(own, scratch):
    own.client.datasets.create("d")
    own.client.volumes.create("v")
    box = own.client.create(datasets="d:/d:write:none", volumes="v:/v")
    box.exec("echo -n work > /d/a; echo -n kept > /v/a", check=True)
    own.client.datasets.create("other", folder(scratch / "in", {"a": b"1"}))
    own.client.datasets.delete("other")
    assert box.exec("cat /d/a /v/a").stdout == "workkept"
    box.delete(discard=True)


def test_a_commit_that_fails_publishes_nothing_and_loses_nothing(own, scratch):
    own.configure('[datasets]\nmax_size = "1M"')
    for name in "ab":
        own.client.datasets.create(name)
    mounts = ["--dataset", "a:/a:write:none", "--dataset", "b:/b:write:none"]
    assert own.json("run", *mounts, "--", "true")[0] == 2
    code, answer = own.json("run", *mounts, "--commit", "-c", "echo > /a/small; truncate -s 2M /b/large")
    assert (code, "max_size" in answer["error"]["message"]) == (3, True)
    assert [each.current for each in own.client.datasets.list()] == [None, None]
    own.configure("")
    own.client.backends()
    ended = own.client.connect(answer["data"]["sandbox_id"]).delete(commit=True)
    assert ([each.produced_version for each in ended.mounts], len(fetched(own.client, "b", scratch)["large"])) == (
        [1, 1],
        2 * MIB,
    )
    failed = own.json("run", "--dataset", "a:/a:write", "--commit", "--", "false")[1]
    assert (failed["data"]["produced_version"], "undecided" in failed["notice"]) == (None, True)


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.engines)])
def store(request, own, scratch, monkeypatch):
    """Gives the bytes that it holds."""
    if request.param == "folder":
        yield lambda: size(own.home / "datasets")
        return
    with s3_store(scratch / "s3") as made:
        for name, value in made.login.items():
            monkeypatch.setenv(name, value)
        own.configure(f'[datasets]\nstore = "s3://{made.bucket}/ours"\nendpoint = "{made.url}"')
        yield made.size


def test_a_small_change_stores_little_and_a_delete_frees_the_rest(store, own, scratch):
    datasets = own.client.datasets
    datasets.create("d", folder(scratch / "in", {"large": LARGE, "twin": LARGE}), request_id="once")
    assert datasets.create("d", scratch / "in", request_id="once").replayed
    assert 12 * MIB < (before := store()) < 13 * MIB
    box = own.client.create(datasets="d:/d:write")
    box.exec("cd /d; (echo new; cat twin) > large", check=True)
    box.delete(commit=True)
    assert datasets.versions("d")[0].stored == store() - before < 2 * MIB
    datasets.delete("d", version=1)
    assert own.cli("run", "--dataset", "d:/d:read", "-c", "head -n1 /d/large").stdout == "new\n"
    assert fetched(own.client, "d", scratch) == {"large": b"new\n" + LARGE, "twin": LARGE}
    datasets.delete("d")
    assert store() == 0


def test_a_damaged_chunk_is_an_error_and_never_an_empty_folder(own, scratch):
    own.client.datasets.create("d", folder(scratch / "in", {"a": "precious"}))
    next(path for path in own.home.glob("datasets/*/*/*") if path.read_bytes() == b"precious").write_text("previous")
    assert refusal(own.client.datasets.download, "d", scratch / "out").subtype == "dataset_damaged"
    assert "damaged" in refusal(own.client.create, datasets="d:/d:write").message
    assert (own.client.datasets.list()[0].writer, (scratch / "out").exists()) == (None, False)
    own.client.datasets.create("d", scratch / "in")
    box = own.client.create(datasets="d:/d:write")
    shutil.rmtree(next(own.home.glob("datasets/*")))
    assert (box.delete(commit=True).produced_version, fetched(own.client, "d", scratch)) == (3, {"a": b"precious"})


def test_a_copy_never_takes_the_disks_last_room(own):
    own.client.datasets.create("d")
    box = own.client.create(datasets="d:/d:write:none")
    box.exec("truncate -s 700M /d/sparse", check=True)
    own.configure(f"server.min_free_disk = {max(shutil.disk_usage(own.home).free - 1000 * MIB, 0)}")
    own.client.backends()
    assert box.delete(commit=True).produced_version == 1
    assert size(own.home / "local/folders") == 0


def test_an_upload_is_the_one_writer_while_it_lasts(own, scratch):
    own.client.datasets.create("d")
    refused = []

    def meanwhile(sent):
        if sent > 10 * MIB and not refused:
            with Client(home=own.home) as other:
                refused.extend([refusal(other.create, datasets="d:/d:write:none"), refusal(other.datasets.delete, "d")])

    own.client.datasets.create("d", folder(scratch / "in", {"a": LARGE}), on_progress=meanwhile)
    assert [error.subtype for error in refused] == ["dataset_busy"] * 2


def test_a_token_is_demanded_and_no_key_stands_in_for_it(own, scratch, monkeypatch):
    monkeypatch.setenv("RIGHT", "hush, 3c1f9a7é")
    monkeypatch.setenv("WRONG", "other")
    datasets = own.client.datasets
    assert datasets.create("d", folder(scratch / "in", {"a": "1"}), token_env="RIGHT").needs_token
    for token in (None, "WRONG"):
        refused = [
            refusal(own.client.create, datasets="d:/d:read", dataset_token_env=token),
            refusal(datasets.download, "d", scratch / "out", token_env=token),
            refusal(datasets.create, "d", scratch / "in", token_env=token),
            refusal(datasets.delete, "d", token_env=token),
        ]
        assert {error.subtype for error in refused} == {"dataset_token"}
    box = own.client.create(datasets="d:/d:read", dataset_token_env=["WRONG", "RIGHT"])
    assert box.exec("cat /d/a; env | grep -c hush").stdout == "10\n"
    assert not any(b"3c1f9a7" in path.read_bytes() for path in [*own.home.glob("store/*"), own.home / "server.log"])
    with Client(home=own.home, tenant="other") as other:
        assert refusal(other.create, datasets="d:/d:read", dataset_token_env="RIGHT").code == "NOT_FOUND"


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"datasets": "d:/d"}, "NAME:PATH:read|write"),
        ({"datasets": "d:d:read"}, "absolute path"),
        ({"datasets": "d:/a/../proc/x:read"}, "needs /proc/x itself"),
        ({"datasets": "d:/d:read:none"}, "needs a version"),
        ({"datasets": "d:/d:read:latest"}, "write current"),
        ({"datasets": "d:/d:read", "volumes": "v:/d/e"}, "overlap"),
        ({"datasets": ["d:/a:write", "d:/b:write"]}, "one writer"),
        ({"datasets": "d:/d:read", "inherit_auth": True}, "cannot inherit"),
        ({"datasets": "d:/d:read"}, "dataset create"),
        ({"volumes": "v:/v"}, "volume create"),
    ],
)
def test_a_bad_mount_is_refused_with_the_fix(shared, asked, said):
    assert said in refusal(shared.client.create, **asked).message


def test_a_backend_without_the_capability_refuses(own, scratch):
    own.configure('[backends.here]\ndriver = "host"')
    own.client.datasets.create("d", folder(scratch / "in", {"a": "1"}))
    box = own.client.create(isolation="none")
    refused = (
        refusal(own.client.create, isolation="none", datasets="d:/d:read"),
        refusal(own.client.volumes.create, "v"),
        refusal(box.fork),
    )
    assert {error.code for error in refused} == {"UNSUPPORTED"}


def test_find_in_a_mount_follows_every_sandboxs_writes(place):
    client = place.client
    client.volumes.create("v")
    with (
        client.create(image="busybox:1", volumes="v:/v") as writer,
        client.create(image="busybox:1", volumes="v:/w:read") as reader,
    ):

        def found(pattern="*.csv"):
            return [entry.path for entry in reader.files.find(pattern, "/w")]

        writer.exec("mkdir /v/sub; touch /v/a.csv /v/sub/b.csv /v/c.txt", check=True)
        assert found() == found("[ab].csv") == ["/w/a.csv", "/w/sub/b.csv"]
        writer.files.move("/v/a.csv", "/v/z.csv")
        assert found() == ["/w/sub/b.csv", "/w/z.csv"]
        writer.exec("ln -s /workspace /v/out", check=True)
        for count in (0, 1):
            assert len(reader.files.find("new", "/w/out")) == count
            reader.files.write("new", "")
        writer.exec("(while :; do touch /v/$((i += 1)).late; sleep 0.1; done) > /dev/null 2>&1 &", check=True)
        seen = len(found("*.late"))  # by a process that has outlived its command
        eventually(lambda: sum(entry.name.endswith(".late") for entry in reader.files.list("/w")) > seen)
        assert len(found("*.late")) > seen
        assert (reader.exec("touch /w/x").exit_code, refusal(client.volumes.delete, "v").subtype) == (
            1,
            "volume_in_use",
        )
    client.volumes.delete("v")
