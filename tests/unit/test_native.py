"""The guest's hashing and its output log, compiled on their own."""

import ctypes
import hashlib
import os
import resource
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.harness import REPO


def library(folder, *arguments):
    command = ["cc", "-std=c11", "-D_GNU_SOURCE", "-O2", "-shared", "-fPIC", *arguments, "-o", folder / "part.so"]
    subprocess.run(command, cwd=REPO / "native", check=True)
    return ctypes.CDLL(str(folder / "part.so"))


@pytest.fixture(scope="module", params=["-DPORTABLE_SHA256", "-UPORTABLE_SHA256"])
def sha(request, tmp_path_factory):
    return library(tmp_path_factory.mktemp("sha"), request.param, "guest/sha256.c")


@given(st.lists(st.binary(max_size=300), max_size=6))
def test_sha256_matches_pythons_however_the_data_is_split(sha, pieces):
    state, digest = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
    sha.sha256_start(state)
    for piece in pieces:
        sha.sha256_add(state, piece, ctypes.c_size_t(len(piece)))
    sha.sha256_finish(state, digest)
    assert digest.raw == hashlib.sha256(b"".join(pieces)).digest()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return library(tmp_path_factory.mktemp("log"), "guest/log.c", "guest/loop.c", "common/system.c")


class Log:
    kept = []  # closed logs stay linked to each other

    def __init__(self, logs, capacity, *, paced=False):
        self.logs, self.memory, self.written = logs, ctypes.create_string_buffer(512), []
        self.kept.append(self.memory)
        logs.log_open(self.memory, ctypes.c_uint64(capacity))
        self.reader = (ctypes.c_uint64 * 3)(0, 0, 1 << 62)  # struct log_reader: next, position, until
        logs.log_attach(self.memory, self.reader)
        if not paced:
            logs.log_detach(self.memory, self.reader, False)

    def append(self, stream, size):
        data = os.urandom(size)
        self.logs.log_append(self.memory, stream, data, ctypes.c_size_t(size))
        self.written += [(stream, byte) for byte in data]

    def offsets(self, start=0, end=1 << 62):
        """Those that can still be read. Each must hold the byte and the stream that were written there."""
        offset, stream, data, found = ctypes.c_uint64(start), ctypes.c_int(), ctypes.create_string_buffer(999), []
        while size := self.logs.log_read(
            self.memory, ctypes.byref(offset), ctypes.c_uint64(end), ctypes.byref(stream), data, ctypes.c_size_t(999)
        ):
            assert self.written[offset.value : offset.value + size] == [
                (stream.value, byte) for byte in data.raw[:size]
            ]
            found += range(offset.value, offset.value + size)
            offset.value += size
        return found

    def close(self):
        self.logs.log_close(self.memory)


def head_and_tail(total, capacity):
    return (
        list(range(total)) if total <= capacity else [*range(capacity // 2), *range(total - (capacity + 1) // 2, total)]
    )


@given(
    st.sampled_from([0, 1, 2, 9, 100, 4096, 4097, 40_001]),
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20) | st.integers(1, 30_000)), max_size=8),
)
def test_a_log_keeps_exactly_its_head_and_its_tail(logs, capacity, writes):
    log = Log(logs, capacity)
    for stream, size in writes:
        log.append(stream, size)
    assert log.offsets() == head_and_tail(len(log.written), capacity)
    log.close()


@given(
    st.sampled_from([0, 1, 9, 4097, 40_001]),
    st.sampled_from([1000, 20_000, 1 << 30]),
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 20_000), st.integers(0, 20_000)), max_size=8),
)
def test_a_log_drops_nothing_that_its_reader_has_yet_to_read(logs, capacity, room_on_disk, turns):
    log, limits, read = Log(logs, capacity, paced=True), resource.getrlimit(resource.RLIMIT_FSIZE), []
    resource.setrlimit(resource.RLIMIT_FSIZE, (room_on_disk, limits[1]))
    try:
        for stream, written, wanted in turns:
            log.append(stream, written)
            read += log.offsets(len(read), len(read) + wanted)
            log.reader[1] = len(read)
            logs.log_flush(log.memory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read + log.offsets(len(read)) == list(range(len(log.written)))


def test_a_log_that_cannot_grow_becomes_a_smaller_ring(logs):
    log, limits = Log(logs, 1 << 20), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # stands in for a full disk
    try:
        for number in range(50):
            log.append(number % 2, 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert log.offsets() == head_and_tail(50_000, 20_000)
    log.close()


def test_the_oldest_closed_logs_give_way_and_an_open_one_never_does(logs):
    running, ended = Log(logs, 10_000), []
    running.append(0, 5000)
    for _ in range(520):
        ended.append(log := Log(logs, 10_000))
        log.append(0, 5000)
        log.close()
    assert [len(log.offsets()) for log in (running, ended[0], ended[-1])] == [5000, 0, 5000]
