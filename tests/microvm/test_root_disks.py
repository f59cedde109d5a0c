"""An image's disk, read by this machine's kernel. It needs no QEMU."""

import os
import subprocess
import sys
from ast import literal_eval

import pytest

from sandyard.backends.linux.ids import IdMode
from sandyard.backends.microvm.root_disks import RootDisks
from sandyard.binaries import host_arch
from sandyard.concurrency import Tasks
from sandyard.images.archives import ROOT_XATTR
from sandyard.images.blobs import blob_path
from sandyard.model.image import Image, Layer
from sandyard.testing import trees
from sandyard.testing.images import digest_of
from support.trees import EVERYTHING, packed_layer


@pytest.mark.skipif(os.geteuid() != 0 or not os.path.exists("/dev/loop-control"), reason="it mounts a disk")
async def test_a_disk_has_every_attribute_of_its_images_files(scratch):
    trees.make(str(scratch / "root"), 9, EVERYTHING, count=1500)  # folders of several blocks
    digest, tasks = digest_of(layer := packed_layer(scratch)), Tasks()
    blob_path(scratch, digest).write_bytes(layer)
    layers = [Layer(digest=digest, diff_id=digest, size=len(layer), unpacked_size=len(layer))]
    image = Image(digest="", config_digest="", arch=host_arch(), layers=layers, env={}, user="", workdir="")
    await (disks := RootDisks(scratch / "disks", scratch, tasks)).make(image, IdMode.PRIVATE)
    await tasks.close()

    subprocess.run(["e2fsck", "-fn", disks.path(image)], check=True, capture_output=True)
    show = 'mount -o loop,ro "$1" /mnt && exec "$2" -m sandyard.testing.trees show "/mnt/$3"'
    arguments = disks.path(image), sys.executable, disks.root_of(image).layers[-1]
    copy = literal_eval(subprocess.check_output(["unshare", "-m", "sh", "-c", show, "sh", *arguments], text=True))
    del copy["/"], copy["."]["xattrs"][ROOT_XATTR]
    source = trees.describe(str(scratch / "root"))
    for name, about in source.items():
        assert {*about.pop("holes", ())} <= {*copy[name].get("holes", ())}  # zeros become holes too
        if "target" in about:  # mkfs.ext4 makes each name of a symbolic link a link of its own
            del about["same as"]
    assert trees.differences(source, copy) == []
