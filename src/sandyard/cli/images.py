"""`image`: the store of OCI images."""

import os
import sys
from typing import Annotated

import typer

from sandyard.cli.files import as_bad_input
from sandyard.cli.options import Group, RequestId, client
from sandyard.cli.output import out, table
from sandyard.model.errors import invalid
from sandyard.model.image import ImageInfo, Progress
from sandyard.model.units import format_size

group = Group("Pull, import, list and delete OCI images. None of it needs Docker.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="[REGISTRY/]NAME[:TAG][@DIGEST]")]
Arch = Annotated[str | None, typer.Option("--arch", metavar="NAME", help="Default: the first backend's.")]


def _added(info: ImageInfo) -> None:
    out.done(info, lambda: print(f"{info.name} {info.digest} ({info.arch}, {format_size(info.size)})"))


@group.action("pull", "sandyard image pull python:3.12-slim", "sandyard image pull ghcr.io/acme/runner:2 --arch arm64")
def pull(name: Name, arch: Arch = None, request_id: RequestId = None) -> None:
    """Fetch an image from its registry, with the login in Docker's credential file if it needs one."""
    with out.bar() as show:

        def on_progress(progress: Progress) -> None:
            if show:
                show(f"{progress.phase} {name}", progress.done, progress.total or None)

        info = client().images.pull(name, arch=arch, on_progress=on_progress, request_id=out.request_id(request_id))
    _added(info)


@group.action("import", "sandyard image import app.tar app:1", "docker save app:1 | sandyard image import -")
def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="An archive, an OCI layout's folder, or - for stdin.")],
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Default: the one in the archive.")] = None,
    arch: Arch = None,
    request_id: RequestId = None,
) -> None:
    """Add a `docker save` archive, an OCI layout, or a tar archive of a root file system."""
    if file == "-" and sys.stdin.isatty():
        raise invalid("pipe the archive in, or name its file")
    with (
        as_bad_input(),
        out.progress(f"importing {file}", lambda: os.path.getsize(file) if os.path.isfile(file) else None) as bar,
    ):
        source = sys.stdin.buffer if file == "-" else file
        info = client().images.import_(source, name, arch=arch, on_progress=bar, request_id=out.request_id(request_id))
    _added(info)


@group.action("list", "sandyard image list")
def list_() -> None:
    """List the images in the store. Sizes count the layers that they share in full."""
    items = client().images.list()
    rows = [(i.name, i.digest[:19], i.arch, format_size(i.size), i.source, i.used_at) for i in items]
    out.done({"items": items}, lambda: table(("IMAGE", "DIGEST", "ARCH", "SIZE", "SOURCE", "LAST USED"), rows))


@group.action("delete", "sandyard image delete app:1")
def delete(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
    request_id: RequestId = None,
) -> None:
    """Remove an image, and the layers that no other needs."""
    items = client().images.delete(name, request_id=out.request_id(request_id))
    out.done({"items": items}, lambda: print(*(f"deleted {info.name} ({info.arch})" for info in items), sep="\n"))
