"""`dataset` and `volume`."""

from typing import Annotated

import typer

from sandyard.cli.asking import again, confirm_deletion
from sandyard.cli.files import as_bad_input
from sandyard.cli.options import Exclude, Group, RequestId, Yes, client
from sandyard.cli.output import out, table
from sandyard.model.mounts import DatasetInfo
from sandyard.model.units import format_count, format_size

datasets = Group("Datasets: folders with versions that never change. Mount one with --dataset.")
volumes = Group("Volumes: plain folders that outlive sandboxes. Mount one with --volume.")

Name = Annotated[str, typer.Argument(metavar="NAME")]
Token = Annotated[
    str | None,
    typer.Option("--dataset-token-env", "--token-env", metavar="VARIABLE", help="The one that holds its own token."),
]


def _summary(info: DatasetInfo) -> str:
    if not (new := info.current):
        return f"{info.name} has no version yet; mount it as {info.name}:/PATH:write:none"
    sizes = f"{format_size(new.size)}, {format_size(new.stored)} newly stored"
    return f"{info.name} version {new.version}: {format_count(new.files, 'file')}, {sizes}"


@datasets.action("create", "sandyard dataset create sales --from data", "sandyard dataset create results")
def create(
    name: Name,
    source: Annotated[
        str | None, typer.Option("--from", metavar="FOLDER", help="Without it, there is no version yet.")
    ] = None,
    exclude: Exclude = None,
    token_env: Token = None,
    request_id: RequestId = None,
) -> None:
    """Make a dataset, or its next version. One that is made with a token demands it from then on."""
    with as_bad_input(), out.progress(f"uploading {source}", lambda: None) as bar:
        info = client().datasets.create(
            name, source, exclude=exclude, token_env=token_env, on_progress=bar, request_id=out.request_id(request_id)
        )
    out.done(info, lambda: print(_summary(info)))


@datasets.action("list", "sandyard dataset list")
def list_datasets() -> None:
    """List them, with their current versions."""
    items = client().datasets.list()
    rows = [
        (
            i.name,
            i.current and i.current.version,
            i.current and format_size(i.current.size),
            i.store,
            "yes" * i.needs_token,
            i.writer,
        )
        for i in items
    ]
    out.done({"items": items}, lambda: table(("DATASET", "VERSION", "SIZE", "STORE", "TOKEN", "WRITER"), rows))


@datasets.action("versions", "sandyard dataset versions sales")
def versions(name: Name) -> None:
    """List its versions, newest first."""
    items = client().datasets.versions(name)
    rows = [
        (i.version, i.files, format_size(i.size), format_size(i.stored), i.sandbox_id or i.created_by, i.created_at)
        for i in items
    ]
    out.done({"items": items}, lambda: table(("VERSION", "FILES", "SIZE", "NEWLY STORED", "BY", "CREATED"), rows))


@datasets.action("download", "sandyard dataset download sales", "sandyard dataset download sales old --version 1")
def download(
    name: Name,
    folder: Annotated[str | None, typer.Argument(metavar="[FOLDER]", help="Default: its name.")] = None,
    version: Annotated[str | None, typer.Option("--version", metavar="N", help="Default: the current one.")] = None,
    token_env: Token = None,
) -> None:
    """Copy a version to a local folder, verified."""
    with as_bad_input(), out.progress(f"downloading {name}", lambda: None) as bar:
        made = client().datasets.download(name, folder or name, version=version, token_env=token_env, on_progress=bar)
    out.done(made, lambda: print(f"{made.destination}: {format_size(made.size)}, verified"))


@datasets.action("delete", "sandyard dataset delete sales --version 1 --yes")
def delete_dataset(
    name: Name,
    version: Annotated[str | None, typer.Option("--version", metavar="N", help="Only this one.")] = None,
    token_env: Token = None,
    force: Annotated[bool, typer.Option("--force", help="As an admin, without its token.")] = False,
    yes: Yes = False,
    request_id: RequestId = None,
) -> None:
    """Remove a dataset with all its versions, or one version."""
    what = f"dataset {name}" if version is None else f"version {version} of {name}"
    if not yes:
        confirm_deletion(f"{what}, with all its files", again())
    info = client().datasets.delete(
        name, version=version, token_env=token_env, force=force, request_id=out.request_id(request_id)
    )
    out.done(info, lambda: print(f"deleted {what}"))


@volumes.action("create", "sandyard volume create cache")
def create_volume(
    name: Name,
    backend: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the first that has volumes.")] = None,
    request_id: RequestId = None,
) -> None:
    """Make an empty volume. Sandboxes that mount it run on its backend."""
    info = client().volumes.create(name, backend=backend, request_id=out.request_id(request_id))
    out.done(info, lambda: print(f"{info.name} is on {info.backend}"))


@volumes.action("list", "sandyard volume list")
def list_volumes() -> None:
    """List them."""
    items = client().volumes.list()
    rows = [(i.name, i.backend, " ".join(i.used_by), i.created_at) for i in items]
    out.done({"items": items}, lambda: table(("VOLUME", "BACKEND", "USED BY", "CREATED"), rows))


@volumes.action("delete", "sandyard volume delete cache --yes")
def delete_volume(name: Name, yes: Yes = False, request_id: RequestId = None) -> None:
    """Remove a volume with its files."""
    if not yes:
        confirm_deletion(f"volume {name}, with its files", again())
    info = client().volumes.delete(name, request_id=out.request_id(request_id))
    out.done(info, lambda: print(f"deleted {name}"))
