"""The random trees of `sandyard.testing.trees`, in sandboxes and as layers."""

import io
import os
from ast import literal_eval
from pathlib import Path

from sandyard.images.archives import END
from sandyard.images.pack import Packer
from sandyard.testing import trees

SCRIPT = Path(trees.__file__).read_text()
EVERYTHING = ["users", "acls", "unusual", "before-1970"]
CHANGE_ROOT = "import os; os.chmod('/', 0o1775); os.setxattr('/', 'user.top', b'yes')"


def _run(box, *arguments):
    return literal_eval(box.exec(["python3", "-c", SCRIPT, *map(str, arguments)], user="0", check=True).stdout)


def made_in(box, path, seed, features):
    return _run(box, "make", path, seed, *features)


def seen_in(box, path):
    return _run(box, "show", path)


def packed_layer(holder):
    """Packs the folder `root` in `holder`, as a snapshot does."""
    layer, descriptor = io.BytesIO(), os.open(holder, os.O_RDONLY)
    try:
        Packer(layer, 0, set(), is_layer=True).folder(descriptor, "root", "", is_root=True)
    finally:
        os.close(descriptor)
    return layer.getvalue() + END


def two_layers(scratch):
    """Returns two layers with the same names and other attributes, and a description of the upper one."""
    layers = []
    for name in ("lower", "upper"):
        trees.make(str(scratch / name / "root"), 8, {*EVERYTHING} - {"unusual" * (name == "lower")})
        layers.append(packed_layer(scratch / name))
    return layers, trees.describe(str(scratch / "upper/root"))
