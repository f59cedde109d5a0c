"""`image`: the store of OCI images."""

import os
import sys
from typing import Annotated, Any

import typer

from sandyard.cli.asking import confirming
from sandyard.cli.files import as_bad_input
from sandyard.cli.options import AllowOption, ConfirmCost, Group, RequestId, SandboxArgument, client, variables
from sandyard.cli.output import out, table
from sandyard.model.base import printable
from sandyard.model.errors import invalid
from sandyard.model.image import ImageInfo, Progress
from sandyard.model.units import format_size

group = Group("Pull, import, build, commit, export, list and delete OCI images. None of it needs Docker.")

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


def _show_log(text: str) -> None:
    sys.stderr.write(
        "\n".join(printable(line.expandtabs()) for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n"))
    )
    sys.stderr.flush()


@group.action(
    "build", "sandyard image build . --tag app:1", "sandyard image build app -t app:2 --allow package-indexes"
)
def build(
    tag: Annotated[str, typer.Option("--tag", "-t", "--name", metavar="NAME", help="The image's name.")],
    context: Annotated[str, typer.Argument(metavar="[FOLDER]", help="What COPY and ADD take from.")] = ".",
    file: Annotated[
        str | None, typer.Option("--file", "-f", metavar="FILE", help="Default: FOLDER/Dockerfile.")
    ] = None,
    build_arg: Annotated[list[str] | None, typer.Option(metavar="KEY[=VALUE]", help="The value of an ARG.")] = None,
    target: Annotated[str | None, typer.Option(metavar="STAGE", help="Default: the last.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Run every step again.")] = False,
    network: Annotated[str | None, typer.Option(metavar="MODE", help="For RUN: none (default) or open.")] = None,
    allow: AllowOption = None,
    cpus: Annotated[float | None, typer.Option(metavar="N", help="For each RUN.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="For each RUN.")] = None,
    disk: Annotated[str | None, typer.Option(metavar="SIZE", help="For each RUN.")] = None,
    step_timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="For each RUN. Default: 1h.")] = None,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="Run the steps there.")] = None,
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> None:
    """Build an image from a Dockerfile. Each RUN gets a sandbox, and each step is cached."""
    options: dict[str, Any] = {
        "build_args": variables(build_arg, "--build-arg"),
        "target": target,
        "no_cache": no_cache,
    }
    options |= {"network": network, "allow": allow or None, "cpus": cpus, "memory": memory, "disk": disk}
    options |= {"step_timeout": step_timeout, "backend": backend, "request_id": out.request_id(request_id)}
    with as_bad_input():
        _added(
            confirming(
                lambda ok: client().images.build(context, tag, file=file, on_log=_show_log, confirm=ok, **options),
                yes=yes,
            )
        )


@group.action("commit", "sandyard image commit dev app:2")
def commit(sandbox: SandboxArgument, name: Name, request_id: RequestId = None) -> None:
    """Save a sandbox's files as an image, without its secrets and mounts."""
    _added(client().images.commit(sandbox, name, request_id=out.request_id(request_id)))


@group.action("export", "sandyard image export app:1 app.tar", "sandyard image export app:1 - | docker load")
def export(
    name: Name, file: Annotated[str, typer.Argument(metavar="FILE", help="Or - for stdout.")], arch: Arch = None
) -> None:
    """Write an archive that `docker load` and `image import` read."""
    if file == "-" and (out.json or sys.stdout.isatty()):
        raise invalid("an archive cannot go to a terminal, or beside JSON; pipe it, or name a file")
    with as_bad_input():
        size = client().images.export(name, sys.stdout.buffer if file == "-" else file, arch=arch)
    out.done({"name": name, "path": file, "size": size}, lambda: out.status(f"wrote {format_size(size)}"))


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
