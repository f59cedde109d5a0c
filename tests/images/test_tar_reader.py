"""The reader of tar archives, on what GNU tar and git write, and on damaged copies of that."""

import gzip
import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.images.archives import DAMAGE, entry, header
from sandyard.images.members import extract
from sandyard.images.tar_reader import members, open_stream

FILES = {"a": b"1", "empty": b"", "n" * 200: b"x" * 513, "holes": bytes(1 << 16) + b"y" * 4096 + bytes(1 << 16) + b"z"}
FORMATS = ["--format=gnu", *(f"--format=pax --sparse-version={version}" for version in ("0.0", "0.1", "1.0"))]


@pytest.fixture(scope="module")
def written(module_scratch):
    for name, data in FILES.items():
        with (module_scratch / name).open("wb") as file:
            for offset in range(0, len(data), 4096):
                if any(block := data[offset : offset + 4096]):
                    os.pwrite(file.fileno(), block, offset)
    command = "tar", "-c", "--sparse", "--blocking-factor=1", "-C", module_scratch
    return {flags: subprocess.check_output([*command, *flags.split(), *FILES]) for flags in FORMATS}


def contents(data, **options):
    found = {}
    for member in members(archive := open_stream(io.BytesIO(data)), **options):
        if member.size < 1 << 20:
            extract(member, archive, file := io.BytesIO())
            found[member.name] = file.getvalue()
    return found


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("flags", FORMATS)
def test_each_of_gnu_tars_formats_is_read_with_or_without_its_data(written, flags, compress):
    data = compress(written[flags])
    assert contents(data) == FILES
    assert [member.name for member in members(open_stream(io.BytesIO(data)))] == list(FILES)


def test_a_global_header_holds_for_every_later_member():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w", pax_headers={"uname": "ann"}) as archive:
        for name in "ab":
            archive.addfile(tarfile.TarInfo(name))
    assert [member.uname for member in members(io.BytesIO(data.getvalue()))] == ["ann", "ann"]


@pytest.mark.parametrize("flags", FORMATS)
def test_an_archive_that_is_cut_anywhere_is_not_taken_for_whole(written, flags):
    for length in range(0, len(written[flags]) - 512, 128):
        with pytest.raises(DAMAGE):
            contents(written[flags][:length], needs_end=True)


@pytest.mark.parametrize(
    "tail",
    [
        b"?" * 512,
        header(entry("large", tarfile.XHDTYPE, size=1 << 32)) + bytes(8 << 20),
        header(entry("endless", tarfile.GNUTYPE_LONGNAME)) * 5000,
    ],
    ids=["no header", "a huge header", "endless headers"],
)
def test_a_bad_header_is_not_taken_for_the_end_or_read_into_memory(tail):
    source = io.BytesIO(header(entry("first")) + tail)
    with pytest.raises(tarfile.ReadError):
        list(members(source))
    assert source.tell() < 4 << 20


@given(st.sampled_from(FORMATS), st.lists(st.tuples(st.integers(0, 5000), st.binary(min_size=1, max_size=4))))
def test_damage_is_only_ever_reported_as_damage(written, flags, changes):
    data = bytearray(written[flags])
    for offset, junk in changes:
        data[offset : offset + len(junk)] = junk
        block = offset // 512 * 512
        if data[block + 257 : block + 262] == b"ustar":  # with its checksum mended, so that the parser goes on
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 156] = b"%06o\0 " % sum(data[block : block + 512])
    try:
        found = contents(bytes(data))
    except DAMAGE:
        assert changes
    else:
        assert changes or found == FILES
