import tempfile
from pathlib import Path

import pytest

from support.engines import busybox_root
from support.harness import installation


@pytest.fixture(scope="module", params=["local", pytest.param("docker", marks=pytest.mark.engines)])
def place(request, session_scratch):
    """A home with one backend, and the image busybox:1."""
    table = request.getfixturevalue("docker").table() if request.param == "docker" else ""
    with installation(Path(tempfile.mkdtemp(prefix="", dir=session_scratch)) / "home") as made:
        made.configure(table)
        made.kind, made.table = request.param, table
        made.client.images.import_([busybox_root(users=True)], "busybox:1")
        yield made
        made.client.delete_all(everything=True)
        for image in made.client.images.list():
            made.client.images.delete(image.name)
