"""Every way of saving files, against seeded random trees. The conformance suite has the part that any driver owes."""

import hashlib
import io
import json
import os
import stat
import struct
import subprocess
import sys
import tarfile
from ast import literal_eval

import pytest

from sandyard.model.units import GIB, MIB
from sandyard.server.control.catalog import versions
from sandyard.server.control.catalog.chunk_store import FolderChunkStore
from sandyard.testing import trees
from support.engines import debian_root
from support.folders import folder, size
from support.harness import REPO, refusal
from support.suite import passed
from support.trees import CHANGE_ROOT, SCRIPT, made_in, seen_in

FOR_DATASETS = "whiteouts", "unusual", "before-1970"  # what an engine keeps in a volume, though not in an image


@pytest.fixture(scope="module")
def python(place):
    """The request for a sandbox with Python."""
    return {"image": place.client.images.import_(debian_root(), "debian:1").name} if place.kind == "docker" else {}


@pytest.fixture
def features(place, host):
    return ["acls", *["users"] * host["users"], *["unusual", "before-1970"] * (place.kind == "local")]


@pytest.fixture
def same(place):
    def check(source, copy, *ignored):
        assert trees.differences(source, copy, [*ignored, *["holes"] * (place.kind == "docker")]) == []

    return check


def test_a_snapshot_and_a_snapshot_of_that_have_every_attribute(place, python, features, same):
    with place.client.create(**python) as box:
        box.exec(["python3", "-c", CHANGE_ROOT], check=True)
        sources = {path: made_in(box, path, seed, features) for seed, path in enumerate(["/tree", "/usr/local/tree"])}
        snapshot = box.snapshot()
    with place.client.create(snapshot=snapshot.id) as copy:
        for path, source in sources.items():
            same(source, seen_in(copy, path))
        # Over folders of the layer below, whose old attributes and default ACLs must not show or be passed on.
        copy.exec("find /tree -mindepth 1 ! -type d -delete; find /tree -depth -mindepth 1 -delete", check=True)
        second = made_in(copy, "/tree", 5, features)
        later = copy.snapshot()
    with place.client.create(snapshot=later.id) as twin:
        same(second, seen_in(twin, "/tree"))
        twin.exec("chmod 755 /", check=True)
        twin.stop()
        twin.resume()
        assert twin.files.stat("/").mode == 0o755
    for each in (later, snapshot):
        place.client.snapshots.delete(each.id)


@pytest.mark.engines
def test_steps_copies_and_an_export_have_every_attribute(place, features, same, scratch):
    images = place.client.images
    images.import_(debian_root(), "debian:1")
    dockerfile = f"""FROM debian:1 AS first
        COPY trees.py /
        RUN python3 /trees.py make /made/tree 3 {" ".join(features)} > /source.txt
        RUN python3 /trees.py show /made/tree > /next-step.txt
        FROM debian:1
        COPY --from=first /made /*.txt /
        COPY sent /
    """
    context = folder(scratch / "context", {"Dockerfile": dockerfile, "trees.py": SCRIPT})
    trees.make(str(context / "sent/sent"), 4, {*features} - {"users"})
    images.build(context, "built:1")
    images.export("built:1", scratch / "built.tar")
    images.delete("built:1")
    with place.client.create(image=images.import_(scratch / "built.tar").name) as box:
        source, next_step = (literal_eval(box.files.read_text(f"/{name}.txt")) for name in ("source", "next-step"))
        same(source, next_step)
        same(source, seen_in(box, "/tree"))
        sent = seen_in(box, "/sent")
        same(trees.describe(str(context / "sent/sent")) | {"/": sent["/"]}, sent, "owner")


def test_a_dataset_has_every_attribute_through_upload_mount_commit_and_download(place, python, features, same, scratch):
    datasets = place.client.datasets
    on_host = {*FOR_DATASETS, *features} - ({"users"} if "users" in features else {"acls"})  # ACLs name this user
    trees.make(str(scratch / "in"), 6, on_host)
    uploaded = trees.describe(str(scratch / "in"))
    for about in uploaded.values():
        about["owner"] = [0, 0]
    datasets.create("d", scratch / "in")
    with place.client.create(**python, datasets=["d:/read:read", "d:/write:write"]) as box:
        for path in ("/read", "/write"):
            same(uploaded | {"/": {}}, seen_in(box, path))
        made_in(box, "/write/new", 7, [*FOR_DATASETS, *features])
        committed = seen_in(box, "/write")
        box.delete(commit=True)
    with place.client.create(**python, datasets="d:/read:read") as box:
        same(committed, seen_in(box, "/read"))

    assert datasets.download("d", scratch / "out", version=1).left_out == {}
    assert trees.differences(trees.as_downloaded(uploaded), trees.describe(str(scratch / "out")), ["owner"]) == []
    datasets.delete("d")


def test_a_writable_copy_belongs_to_the_images_user_and_keeps_its_modes(place, scratch, needs_users):
    client = place.client
    client.images.build(folder(scratch / "context", {"Dockerfile": "FROM busybox:1\nUSER ada"}), "ada:1")
    (folder(scratch / "in", {"sub/key": "secret"}) / "sub/key").chmod(0o600)
    (scratch / "in").chmod(0o700)
    client.datasets.create("d", scratch / "in")
    with client.create(image="ada:1", datasets="d:/d:write") as box:
        assert (
            box.exec("echo >> /d/sub/key && touch /d/new && stat -c '%u %a' /d /d/sub/key").stdout
            == "1000 700\n1000 600\n"
        )
        box.exec("touch /d/roots", user="0", check=True)
        box.stop()
        box.resume()
        assert box.files.stat("/d/roots").uid == 0
        box.delete(commit=True)
    client.datasets.download("d", scratch / "out")
    assert stat.S_IMODE((scratch / "out/sub/key").stat().st_mode) == 0o600
    client.datasets.delete("d")


def test_a_sparse_file_costs_only_its_data(own):
    own.configure('[images]\nmax_size = "10M"')
    with own.client.create() as box:
        box.exec("echo first > f; truncate -s 1T f; echo last >> f", check=True)
        with box.fork() as twin:
            assert twin.exec("head -n1 f; tail -c5 f; stat -c %s f").stdout == f"first\nlast\n{1024 * GIB + 5}\n"
            assert size(own.home / "images") < MIB


def test_what_cannot_be_saved_is_refused_by_name(place, python):
    cases = [("touch /tmp/.wh.name", "rename /tmp/.wh.name")]
    if place.kind == "docker":
        cases += [
            ("""touch f; python3 -c 'import os; os.setxattr("f", "user.empty", b"")'""", "attribute user.empty"),
            ("touch -d @-5 f", "before 1970"),
        ]
    for script, said in cases:
        with place.client.create(**python) as box:
            box.exec(script, check=True)
            assert said in refusal(box.snapshot).message
    assert place.client.snapshots.list() == []


@pytest.mark.long
@pytest.mark.engines
def test_podman_keeps_a_datasets_attributes_and_a_commit_that_it_cuts_short_fails(podman, own, scratch):
    own.configure(podman.table())
    datasets = own.client.datasets
    trees.make(str(scratch / "in"), 11, ["acls", "whiteouts", "before-1970"], count=40)
    datasets.create("d", scratch / "in")
    own.client.create(datasets="d:/d:write").delete(commit=True)
    datasets.download("d", scratch / "out")
    source, copy = trees.as_downloaded(trees.describe(str(scratch / "in"))), trees.describe(str(scratch / "out"))
    for about in source.values():
        if "target" in about:  # each name of a symbolic link is a link of its own there
            del about["same as"]
    assert trees.differences(source, copy, ["holes"]) == []

    os.setxattr(folder(scratch / "odd", {"a": "1", "b": "2"}) / "a", "user.a=b", b"c")
    datasets.create("d", scratch / "odd")
    box = own.client.create(datasets="d:/d:write")
    assert "only 0 of its 2 files" in refusal(box.delete, commit=True).message
    box.delete(discard=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can set up another kind of host")
@pytest.mark.matrix
@pytest.mark.parametrize("kind", [pytest.param("ordinary", marks=pytest.mark.long), "subordinate", "no-idmap"])
def test_attributes_are_kept_however_ids_are_mapped(scratch, kind):
    there = [sys.executable, REPO / "tests/support/other_host.py", kind, scratch, sys.executable, "-m", "pytest"]
    tests = ["-q", "--tb=short", "-p", "no:cacheprovider", __file__, "-k", "every_attribute"]
    assert passed(subprocess.run([*there, *tests], cwd=REPO, capture_output=True, text=True)) == 2


def test_a_listing_of_the_first_release_gives_the_same_files_and_a_commit_does_not_widen_them(tmp_path):
    store = FolderChunkStore(tmp_path / "shelf", 0)
    rows = [[], "folder", 0, 0, []], [["data"], "file", 5, 0, []], [["run"], "program", 5, 0, []]
    listing = "".join(json.dumps(row) + "\n" for row in rows).encode()
    store.put(name := hashlib.sha256(listing).hexdigest(), listing)

    def modes(listing, *, writable):
        with tarfile.open(fileobj=io.BytesIO(b"".join(versions.as_archive(store, listing, writable=writable)))) as copy:
            return [(member.name, member.mode, member.mtime) for member in copy]

    assert modes([name], writable=True) == [(".", 0o777, 0), ("./data", 0o666, 5), ("./run", 0o777, 5)]
    with versions.Writer(store, [name], MIB) as writer:
        writer.read_archive(io.BytesIO(b"".join(versions.as_archive(store, [name], writable=True))))
        committed = writer.finish().listing
    for each in ([name], committed):
        assert modes(each, writable=False) == [(".", 0o755, 0), ("./data", 0o644, 5), ("./run", 0o755, 5)]


def test_a_transfer_without_acls_does_not_let_the_group_in(box, scratch):
    # The mode shows 0660, which is the ACL's mask; the group itself may do nothing.
    entries = (1, 6, -1), (2, 6, 0), (4, 0, -1), (16, 6, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(folder(scratch / "in", {"up": ""}) / "up", "system.posix_acl_access", acl)
    box.files.upload(scratch / "in", "d")
    box.files.write("d/down", "")
    box.exec(["python3", "-c", f"import os; os.setxattr('d/down', 'system.posix_acl_access', {acl})"], check=True)
    box.files.download("d", scratch / "out")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (scratch / "out").iterdir()} == {0o600}
    assert (box.files.stat("d/up").mode, box.files.stat("d/down").mode) == (0o600, 0o660)


def test_the_command_line_names_the_links_that_it_leaves_out(shared, scratch):
    script = "mkdir d; echo kept > d/file; ln -s /etc/passwd d/leak"
    code, answer = shared.json("run", "--download", f"d:{scratch}/out", "-c", script)
    assert (code, answer["data"]["downloads"][0]["skipped"], os.listdir(scratch / "out")) == (0, ["leak"], ["file"])
    assert "leak (a link to /etc/passwd" in answer["notice"]["skipped"]

    (scratch / "out/leak").symlink_to("/etc/passwd")
    shared.client.datasets.create("linked", scratch / "out")
    assert "leak (a link to /etc/passwd" in shared.cli("dataset", "download", "linked", scratch / "safe").stderr
    assert shared.cli("dataset", "download", "linked", scratch / "all", "--unsafe-links").returncode == 0
    assert [sorted(os.listdir(scratch / name)) for name in ("safe", "all")] == [["file"], ["file", "leak"]]
    shared.client.datasets.delete("linked")
