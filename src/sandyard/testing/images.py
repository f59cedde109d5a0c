"""Builds small OCI images in memory, for tests."""

import hashlib
import io
import json
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sandyard.model.validation import go_arch

_OCI = "application/vnd.oci.image"


@dataclass(frozen=True)
class Member:
    """One entry of a tar archive. A name that ends in a slash is a folder."""

    name: str
    data: bytes = b""
    mode: int | None = None
    owner: int = 0
    link: str | None = None
    hard_link: str | None = None


def tar_of(*members: Member) -> bytes:
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for member in members:
            entry = tarfile.TarInfo(member.name)
            entry.size, entry.uid, entry.gid, entry.mtime = len(member.data), member.owner, member.owner, 1_000_000_000
            if member.name.endswith("/"):
                entry.type = tarfile.DIRTYPE
            elif target := member.link or member.hard_link:
                entry.type, entry.linkname = tarfile.SYMTYPE if member.link else tarfile.LNKTYPE, target
            entry.mode = (0o755 if entry.isdir() else 0o644) if member.mode is None else member.mode
            archive.addfile(entry, io.BytesIO(member.data))
    return data.getvalue()


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@dataclass
class Layout:
    """An OCI layout in memory. `image` and `index` add blobs to it, and return a descriptor."""

    blobs: dict[str, bytes] = field(default_factory=dict)

    def add(self, data: bytes, media_type: str) -> dict[str, Any]:
        self.blobs[digest_of(data)] = data
        return {"mediaType": media_type, "digest": digest_of(data), "size": len(data)}

    def _document(self, kind: str, **fields: object) -> dict[str, Any]:
        media_type = f"{_OCI}.{kind}.v1+json"
        return self.add(json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode(), media_type)

    def image(
        self,
        layers: Sequence[bytes],
        arch: str,
        compression: tuple[str, Callable[[bytes], bytes]] = ("", bytes),
        **settings: object,
    ) -> dict[str, Any]:
        """Add an image. `settings` are the keys of its config, such as `Env`."""
        platform = {"os": "linux", "architecture": go_arch(arch)}
        config = {**platform, "config": settings, "rootfs": {"type": "layers", "diff_ids": [*map(digest_of, layers)]}}
        suffix, compress = compression
        return self._document(
            "manifest",
            config=self.add(json.dumps(config).encode(), f"{_OCI}.config.v1+json"),
            layers=[self.add(compress(layer), f"{_OCI}.layer.v1.tar{suffix}") for layer in layers],
        ) | {"platform": platform}

    def index(self, *images: dict[str, Any]) -> dict[str, Any]:
        return self._document("index", manifests=images)

    def archive(self, *tops: dict[str, Any]) -> bytes:
        return tar_of(
            Member("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'),
            Member("index.json", json.dumps({"schemaVersion": 2, "manifests": tops}).encode()),
            *(Member(f"blobs/{digest.replace(':', '/')}", data) for digest, data in self.blobs.items()),
        )


def image_of(layers: Sequence[bytes], arch: str, **settings: Any) -> io.BytesIO:
    """Return an archive of one image, ready for `client.images.import_`."""
    layout = Layout()
    return io.BytesIO(layout.archive(layout.image(layers, arch, **settings)))
