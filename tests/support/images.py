"""Small images, and what the store holds of them."""

import json
import os

from sandyard.binaries import host_arch
from sandyard.testing.images import Layout, Member, digest_of, tar_of
from support.harness import refusal

ARCH = host_arch()


def layer(name, size=0):
    """Holds one file, which starts with its name."""
    return tar_of(Member(name, name.encode() + os.urandom(size)))


def docker_save(*tags, arch=ARCH):
    """As Docker wrote it before version 25."""
    members, manifest = [], []
    for tag in tags:
        layout, data = Layout(), layer(tag.split(":")[0].rpartition("/")[2])
        config = json.loads(layout.blobs[layout.image([data], arch)["digest"]])["config"]["digest"]
        names = f"{config[7:]}.json", f"{digest_of(data)[7:]}/layer.tar"
        members += [Member(names[0], layout.blobs[config]), Member(names[1], data)]
        manifest.append({"Config": names[0], "RepoTags": [tag], "Layers": [names[1]]})
    return tar_of(*members, Member("manifest.json", json.dumps(manifest).encode()))


def files_in(client, image, **request):
    with client.create(image=image, **request) as box:
        return sorted(entry.name for entry in box.files.list("/") if entry.type == "file")


def unpacked_layers(own):
    return sorted(path for path in own.home.glob("local/layers/*/*") if path.name != "mount-points")


def stored(own):
    return sorted([*own.home.glob("images/*/*"), *unpacked_layers(own)])


def image_failure(call, *arguments, **options):
    error = refusal(call, *arguments, **options)
    assert error.subtype == "image_failure", error
    return error
