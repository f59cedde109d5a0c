"""The first start from an image with the shape of a CUDA development image, out of a registry on loopback.

It needs `docker-registry`, and 55 GB of free disk.
"""

import hashlib
import json
import random
import struct
import sys
import tarfile
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import httpx2
import psutil

from sandyard import Client
from sandyard.binaries import host_arch
from sandyard.model.units import MIB
from sandyard.testing.images import Layout

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.engines import busybox_root
from support.registry import Registry, registry

# For each layer, its number of large libraries, the MiB of each, and its number of small files.
LAYERS = [(8, 8, 4_000), (8, 20, 200), (16, 150, 100), (24, 200, 3_000), (8, 140, 50), (32, 305, 70_000)]
SMALL = 16 * 1024
OCI = "application/vnd.oci.image"

Piece = tuple[bytes, bytes]  # some data, and the same as deflate blocks that can stand anywhere in a stream


def piece(data: bytes) -> Piece:
    packer = zlib.compressobj(6, wbits=-15)
    return data, packer.compress(data) + packer.flush(zlib.Z_FULL_FLUSH)


def filler(size: int) -> Piece:
    """Data that gzip halves, as it does CUDA's libraries."""
    chance = random.Random(size)
    words = [chance.randbytes(6) for _ in range(600)]
    return piece(b"".join(chance.choices(words, k=size // 6 + 1))[: size - size // 4] + chance.randbytes(size // 4))


def layer(number: int, libraries: int, megabytes: int, small_files: int) -> Iterator[Piece]:
    large, small = filler(MIB), filler(SMALL)
    files = [(f"lib/{each}.so", large, megabytes) for each in range(libraries)]
    files += [(f"packages/{each // 20}/{each}.py", small, 1) for each in range(small_files)]
    for name, contents, repeats in files:
        member = tarfile.TarInfo(f"opt/{number}/{name}")
        member.size = len(contents[0]) * repeats
        yield piece(member.tobuf())
        yield from [contents] * repeats
    yield piece(bytes(1024))


def upload(http: httpx2.Client, pieces: Iterator[Piece]) -> tuple[dict[str, object], str]:
    """Send a gzip stream that is joined from pieces. Return its descriptor, and the digest of its contents."""
    packed, plain, sizes = hashlib.sha256(), hashlib.sha256(), list[int]()

    def gzip_stream() -> Iterator[bytes]:
        checksum = length = 0
        yield b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
        for data, blocks in pieces:
            plain.update(data)
            checksum, length = zlib.crc32(data, checksum), length + len(data)
            yield blocks
        yield b"\x03\0" + struct.pack("<II", checksum, length % 2**32)

    def body() -> Iterator[bytes]:
        for data in gzip_stream():
            packed.update(data)
            sizes.append(len(data))
            yield data

    place = http.patch(http.post("blobs/uploads/").headers["Location"], content=body()).headers["Location"]
    digest = f"sha256:{packed.hexdigest()}"
    http.put(f"{place}&digest={digest}").raise_for_status()
    descriptor = {"mediaType": f"{OCI}.layer.v1.tar+gzip", "digest": digest, "size": sum(sizes)}
    return descriptor, f"sha256:{plain.hexdigest()}"


def push(target: Registry) -> str:
    layers = [iter([piece(busybox_root())]), *(layer(number, *shape) for number, shape in enumerate(LAYERS))]
    with httpx2.Client(base_url=f"http://{target.address}/v2/cuda/", trust_env=False, timeout=600) as http:
        descriptors, diff_ids = zip(*(upload(http, pieces) for pieces in layers), strict=True)
    layout = Layout()
    config = {"os": "linux", "architecture": host_arch(), "rootfs": {"type": "layers", "diff_ids": diff_ids}}
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{OCI}.manifest.v1+json",
        "config": layout.add(json.dumps(config).encode(), f"{OCI}.config.v1+json"),
        "layers": descriptors,
    }
    print(f"{sum(each['size'] for each in descriptors) / 1e9:.1f} GB to download", flush=True)
    return target.push("cuda:1", layout, layout.add(json.dumps(manifest).encode(), f"{OCI}.manifest.v1+json"))


def start(client: Client, name: str) -> None:
    for which in ("first", "second"):
        began = time.monotonic()
        with client.create(image=name) as box:
            print(f"the {which} start took {time.monotonic() - began:.2f} s", flush=True)
            box.exec(["ls", "/opt/5/lib/29.so"], check=True)
    print(f"the store holds {client.images.list()[0].size / 1e9:.1f} GB")
    print(f"the server holds {psutil.Process(client.server_status().pid).memory_info().rss / MIB:.0f} MiB of memory")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, registry(Path(folder, "registry")) as source:
        name = push(source)
        with Client(home=Path(folder, "home")) as client:
            try:
                start(client, name)
                client.images.delete(name)
            finally:
                client.stop_server()


if __name__ == "__main__":
    main()
