"""Layers that are stored once: as unpacked files, with a thin blob that gives their archive back."""

import gzip
import io
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandyard.backends.local.thinner import SMALLEST
from sandyard.images import unpack
from sandyard.images.archives import decompressed
from sandyard.images.thin import thin_path
from sandyard.images.thinning import write_thin_blob
from sandyard.testing.images import Member, image_of, tar_of
from sandyard.testing.target import eventually
from support.harness import refusal
from support.images import ARCH, files_in, layer, stored

NAMES = st.sampled_from(["a", "b", "./a", "d/a", "d/" + "long" * 40, "link/a", "../a", ".wh.a", "é\udcff"])
CONTENTS = st.one_of(st.binary(max_size=600), st.binary(max_size=3).map(lambda end: bytes(1 << 20) + end))
FILES = st.lists(st.builds(Member, NAMES, CONTENTS), max_size=6)


def thinned(folder, archive):
    (blob := folder / "blob").write_bytes(archive)
    unpack.unpack(folder, ["layer"], blob, None, 1 << 30)
    write_thin_blob(blob, folder / "layer" / unpack.FILES, thin_path(blob))
    blob.unlink()
    return blob


@settings(max_examples=40)
@given(FILES, st.booleans(), st.binary(max_size=9), st.lists(st.tuples(st.floats(0, 1.1), st.integers(0, 3000))))
def test_a_thin_blob_gives_its_archive_back_in_any_order(files, compress, trailer, reads):
    archive = tar_of(Member("link", link="d"), *files) + trailer
    blob = gzip.compress(archive, 1) if compress else archive
    with tempfile.TemporaryDirectory() as folder, decompressed(thinned(Path(folder), blob)) as stream:
        assert stream.read() == archive
        for where, size in reads:
            offset = stream.seek(int(where * len(archive)))
            assert stream.read(size) == archive[offset : offset + size]


def test_a_thin_blob_names_no_file_beyond_its_layer(scratch):
    (outside := scratch / "outside").mkdir()
    (outside / "a").write_bytes(b"the same")
    archive = tar_of(Member("link", link=str(outside)), Member("link/a", b"the same"))
    blob = thinned(scratch, archive)
    shutil.rmtree(outside)
    with decompressed(blob) as stream:
        assert stream.read() == archive


def test_a_missing_file_is_an_error_and_never_a_short_archive(scratch):
    blob = thinned(scratch, tar_of(Member("a", b"contents")))
    (scratch / "layer" / unpack.FILES / "a").write_bytes(b"cont")
    with decompressed(blob) as stream, pytest.raises(EOFError, match="get it again"):
        stream.read()


def layers_of(client, name, path):
    client.images.export(name, path)
    with tarfile.open(path) as archive:
        return [archive.extractfile(member).read() for member in archive if member.name.endswith(".tar")]


def test_a_large_layer_is_stored_once_and_outlives_the_image_that_unpacked_it(own, scratch):
    client, large, blobs = own.client, layer("large", SMALLEST), own.home / "images/blobs"
    first = image_of([layer("base"), large], ARCH).getvalue()
    client.images.import_([first], "first:1")
    eventually(lambda: sum(path.stat().st_size for path in [*blobs.iterdir()] if path.exists()) < 100_000)
    [thin] = blobs.glob("*.thin")
    client.images.import_(image_of([below := layer("below"), large], ARCH), "second:1")
    client.images.delete("first:1")
    assert layers_of(client, "second:1", scratch / "saved.tar") == [below, large]
    client.images.import_([first], "first:1")
    assert files_in(client, "first:1") == ["base", "large"]

    (scratch / "Dockerfile").write_text("FROM scratch\nCOPY --from=second:1 /large /copy\n")
    client.images.build(scratch, "third:1")
    with client.create(image="third:1") as box, tarfile.open(fileobj=io.BytesIO(large)) as source:
        assert box.files.read("/copy") == source.extractfile("large").read()

    disguised = image_of([thin.read_bytes() + os.urandom(1024)], ARCH)
    assert refusal(client.images.import_, disguised, "disguised:1").details["cause"] == "corrupt"
    for name in ("first:1", "second:1", "third:1"):
        client.images.delete(name)
    assert stored(own) == []
