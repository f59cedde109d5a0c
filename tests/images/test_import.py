import gzip
import io
import lzma
import tarfile

import pytest

from sandyard import SandyardError
from sandyard.model.image import Reference
from sandyard.testing.images import Member, image_of, tar_of
from support.images import ARCH, docker_save, files_in, image_failure, layer, stored, unpacked_layers


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress])
@pytest.mark.parametrize(
    "archive",
    [layer("app"), docker_save("app:0"), image_of([layer("app")], ARCH).getvalue()],
    ids=["root", "save", "oci"],
)
def test_each_kind_of_archive_runs(shared, archive, compress):
    info = shared.client.images.import_(io.BytesIO(compress(archive)), "kinds:1")
    assert (info.name, info.source, files_in(shared.client, "docker.io/library/kinds:1")) == (
        "kinds:1",
        "imported",
        ["app"],
    )


def test_the_command_line_imports_a_folder_and_a_pipe_and_lists_and_deletes(own, scratch):
    with tarfile.open(fileobj=image_of([layer("a")], ARCH)) as archive:
        archive.extractall(scratch / "my layout", filter="data")
    assert own.cli("image", "import", scratch / "my layout", "folder").returncode == 0
    assert own.cli("image", "import", "-", input=docker_save("piped:2"), text=False).returncode == 0
    assert [line.split()[0] for line in own.cli("image", "list").stdout.splitlines()] == [
        "IMAGE",
        "folder:latest",
        "piped:2",
    ]
    for name in ("folder", "piped:2"):
        assert own.json("image", "delete", name, "--yes")[0] == 0
    assert (own.json("image", "delete", "folder")[1]["error"]["code"], stored(own)) == ("NOT_FOUND", [])
    assert [own.json("image", "import", path, "x")[0] for path in (scratch / "missing", scratch)] == [2, 2]


def test_an_archive_of_several_images_or_of_no_name_asks_which(shared):
    both = docker_save("one:1", "two:1")
    for archive, words in ((both, r"2 images \(one:1, two:1\)"), (layer("a"), "give a name")):
        with pytest.raises(SandyardError, match=words):
            shared.client.images.import_(io.BytesIO(archive))
    assert files_in(shared.client, shared.client.images.import_(io.BytesIO(both), "two:1").name) == ["two"]


GOOD = image_of([layer("a"), layer("marked", 30_000)], ARCH).getvalue()
S390X_PROGRAM = b"\x7fELF\x02\x02" + bytes(12) + b"\0\x16"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (b"", "corrupt"),
        (b"<html>Not found</html>" * 100, "corrupt"),
        (GOOD[:20_000], "corrupt"),
        (gzip.compress(GOOD)[:-100], "corrupt"),
        (GOOD[:25_000] + bytes(100) + GOOD[25_100:], "corrupt"),
        (image_of([layer("a"), b"no tar archive" * 100], ARCH).getvalue(), "corrupt"),
        (image_of([layer("a")], "s390x").getvalue(), "wrong_architecture"),
        (tar_of(Member("bin/sh", S390X_PROGRAM, 0o755)), "wrong_architecture"),
        (gzip.compress(tar_of(Member("zeros", bytes(2 << 20)))), "no_room"),
    ],
    ids=["empty", "html", "cut", "cut-gzip", "changed", "bad-layer", "s390x", "s390x-root", "bomb"],
)
def test_a_bad_archive_is_named_and_leaves_nothing(own, archive, cause):
    own.configure('[images]\nmax_size = "1M"')
    error = image_failure(own.client.images.import_, io.BytesIO(archive), "bad", request_id="free")
    assert (error.details["cause"], stored(own), own.client.images.list()) == (cause, [], [])
    assert own.client.images.import_(io.BytesIO(GOOD), "bad", request_id="free").layers == 2


def test_layers_are_shared_and_stay_for_as_long_as_anything_needs_them(own):
    common, images = layer("common"), own.client.images
    images.import_(image_of([common, layer("one")], ARCH), "one")
    before = {path: path.stat().st_ino for path in unpacked_layers(own)}
    images.import_(image_of([common, layer("two")], ARCH), "two")
    assert (len(unpacked_layers(own)), {path: path.stat().st_ino for path in before}) == (3, before)
    with own.client.create(image="one") as box:
        with pytest.raises(SandyardError, match=f"{box.id} uses"):
            images.delete("one")
        images.import_(image_of([layer("other")], ARCH), "one")
        images.delete("two")
        assert (box.files.read("/common"), box.files.read("/one")) == (b"common", b"one")
    assert files_in(own.client, "one") == ["other"]
    images.delete("one")
    assert stored(own) == []


def test_an_image_of_more_layers_than_an_overlay_takes_runs(shared):
    layers = [tar_of(Member(f"{number:03}"), Member(f".wh.{number - 2:03}")) for number in range(130)]
    assert files_in(shared.client, shared.client.images.import_(image_of(layers, ARCH), "tall").name) == ["128", "129"]


def test_an_images_links_cannot_lead_a_mount_or_a_file_out_of_the_sandbox(shared, scratch):
    (decoy := scratch / "decoy").write_text("private")
    links = [Member(name, link=str(scratch)) for name in ("dev", "proc", "sys", "etc", "tmp")]
    name = shared.client.images.import_(image_of([tar_of(*links, Member(f"{scratch}/"))], ARCH), "links").name
    with shared.client.create(image=name) as box:
        assert "decoy" not in [entry.name for entry in box.files.list("/etc")]
        assert box.files.read("/proc/1/comm") == b"sandyard-guest\n"
    assert (decoy.read_text(), list(scratch.iterdir())) == ("private", [decoy])


def test_a_repeated_import_is_a_replay_and_another_archive_a_conflict(shared):
    results = [shared.client.images.import_(io.BytesIO(GOOD), "again", request_id="again") for _ in range(2)]
    assert [info.replayed for info in results] == [False, True]
    with pytest.raises(SandyardError, match="different request"):
        shared.client.images.import_(io.BytesIO(layer("b")), "again", request_id="again")


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("python", "python:latest"),
        (" docker://index.docker.io/library/python:3 ", "python:3"),
        ("Localhost:5000/a/b", "localhost:5000/a/b:latest"),
        (f"ghcr.io/a/b:1@sha256:{'0' * 64}", f"ghcr.io/a/b@sha256:{'0' * 64}"),
        ("docker.io/a.b/c", "docker.io/a.b/c:latest"),
    ],
)
def test_every_spelling_of_a_name_is_the_same_image(text, short):
    assert (str(Reference.parse(text)), Reference.parse(short)) == (short, Reference.parse(text))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Python",
        "https://a.b/c",
        "./app.tar",
        "a:b:c",
        "a@sha256:1",
        "a.b:0/c",
        "[:::]:5/x",
        "1.2.3.999/x",
        "a/../b",
    ],
)
def test_what_is_no_name_is_refused(shared, text):
    with pytest.raises(SandyardError, match="is not an image's name"):
        shared.client.create(image=text)
