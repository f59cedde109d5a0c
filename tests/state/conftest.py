import pytest

from support.engines import busybox_root
from support.harness import installation


@pytest.fixture(scope="module", params=["local", pytest.param("docker", marks=pytest.mark.engines)])
def place(request, session_scratch):
    """A home with one backend, and the image busybox:1."""
    table = request.getfixturevalue("docker").table() if request.param == "docker" else ""
    with installation(session_scratch / f"{request.module.__name__.rpartition('.')[2]}-{request.param}") as made:
        made.configure(table)
        made.kind, made.table = request.param, table
        made.client.images.import_([busybox_root(users=True)], "busybox:1")
        yield made
        made.client.delete_all(everything=True)
        for image in made.client.images.list():
            made.client.images.delete(image.name)
