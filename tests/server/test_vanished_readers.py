"""Over TCP a reader can vanish without a word, as when its machine loses power."""

import ctypes
import socket
import struct
from urllib.parse import urlsplit

import pytest

from sandyard.testing.target import eventually
from support.harness import Served

SIZE = 100_000_000
SO_ATTACH_FILTER, BPF_RETURN = 26, 6


def attach(served, client, box):
    """Returns a command that prints without pause, and the socket of its reader."""
    process, url = box.spawn(f"echo up; read go; head -c {SIZE} /dev/zero"), urlsplit(served.url)
    reader = socket.create_connection((url.hostname, url.port), timeout=30)
    path = f"/v1/sandboxes/{box.id}/processes/{process.id}/output?raw=true"
    head = f"Host: {url.netloc}\r\nAuthorization: Bearer {client.api_key}\r\nConnection: close"
    reader.sendall(f"GET {path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
    eventually(lambda: b"up\n" in reader.recv(65536, socket.MSG_PEEK))
    return process, reader


def drop_all_packets(reader):
    program = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
    reader.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(program)))


@pytest.mark.matrix
@pytest.mark.heavy
def test_a_command_goes_on_without_a_reader_that_has_vanished_and_waits_for_one_that_is_slow(own):
    with Served(own) as served, (client := served.client()).create() as box:
        (waiting, slow), (left, vanished) = attach(served, client, box), attach(served, client, box)
        with slow, vanished:
            drop_all_packets(vanished)
            waiting.write("\n"), left.write("\n")
            eventually(lambda: left.info().status == "exited", 120)
            assert waiting.info().status == "running"
            assert sum(data.count(0) for data in iter(lambda: slow.recv(1 << 20), b"")) == SIZE
