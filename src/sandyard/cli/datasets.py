"""The `dataset` and `volume` commands."""

from typing import Annotated

from sandyard.cli.files import UnsafeLinks, as_bad_input, report_left_out
from sandyard.cli.options import Exclude, Group, RequestId, client
from sandyard.cli.output import out
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.cli.prompts import Yes, confirm_deletion
from sandyard.model.mounts import DatasetInfo
from sandyard.model.units import format_count, format_size

datasets = Group("Datasets: folders with versions that never change. Mount one with --dataset.")
volumes = Group("Volumes: plain folders that outlive sandboxes. Mount one with --volume.")

Name = Annotated[str, Argument("NAME")]
Token = Annotated[
    str | None, Option("VARIABLE", "The one that holds its own token.", "--dataset-token-env", "--token-env")
]


def _summary(info: DatasetInfo) -> str:
    if not (new := info.current):
        return f"{info.name} has no version yet; mount it as {info.name}:/PATH:write:none"
    sizes = f"{format_size(new.size)}, {format_size(new.stored)} newly stored"
    return f"{info.name} version {new.version}: {format_count(new.files, 'file')}, {sizes}"


@datasets.command("create", "sandyard dataset create sales --from data", "sandyard dataset create results")
def create(
    name: Name,
    source: Annotated[str | None, Option("FOLDER", "Without it, there is no version yet.", "--from")] = None,
    exclude: Exclude = None,
    token_env: Token = None,
    request_id: RequestId = None,
) -> None:
    """Make a dataset, or its next version. One that is made with a token demands it from then on."""
    with as_bad_input(), out.progress(f"uploading {source}") as bar:
        info = client().datasets.create(
            name, source, exclude=exclude, token_env=token_env, on_progress=bar, request_id=out.request_id(request_id)
        )
    out.done(info, _summary(info))


@datasets.command("list", "sandyard dataset list")
def list_datasets() -> None:
    """List the datasets, with their current versions."""
    items = client().datasets.list()
    rows = []
    for info in items:
        current = (info.current.version, format_size(info.current.size)) if info.current else (None, None)
        rows.append((info.name, *current, info.store, "yes" if info.needs_token else None, info.writer))
    out.listed(items, ("DATASET", "VERSION", "SIZE", "STORE", "TOKEN", "WRITER"), rows)


@datasets.command("versions", "sandyard dataset versions sales")
def versions(name: Name) -> None:
    """List a dataset's versions, newest first."""
    items = client().datasets.versions(name)
    rows = [
        (i.version, i.files, format_size(i.size), format_size(i.stored), i.sandbox_id or i.created_by, i.created_at)
        for i in items
    ]
    out.listed(items, ("VERSION", "FILES", "SIZE", "NEWLY STORED", "BY", "CREATED"), rows)


@datasets.command("download", "sandyard dataset download sales", "sandyard dataset download sales old --version 1")
def download(
    name: Name,
    folder: Annotated[str | None, Argument("[FOLDER]", "Default: its name.")] = None,
    version: Annotated[str | None, Option("N", "Default: the current one.")] = None,
    token_env: Token = None,
    unsafe_links: UnsafeLinks = False,
) -> None:
    """Copy a version to a local folder, verified."""
    with as_bad_input(), out.progress(f"downloading {name}") as bar:
        made = client().datasets.download(
            name, folder or name, version=version, token_env=token_env, on_progress=bar, unsafe_links=unsafe_links
        )
    report_left_out(made)
    out.done(made, f"{made.destination}: {format_size(made.size)}, verified")


@datasets.command("delete", "sandyard dataset delete sales --version 1 --yes")
def delete_dataset(
    name: Name,
    version: Annotated[str | None, Option("N", "Only this one.")] = None,
    token_env: Token = None,
    force: Annotated[bool, Flag("As an admin, without its token.")] = False,
    yes: Yes = False,
    request_id: RequestId = None,
) -> None:
    """Remove a dataset with all its versions, or one version."""
    what = f"dataset {name}" if version is None else f"version {version} of {name}"
    confirm_deletion(f"{what}, with all its files", yes=yes)
    info = client().datasets.delete(
        name, version=version, token_env=token_env, force=force, request_id=out.request_id(request_id)
    )
    out.done(info, f"deleted {what}")


@volumes.command("create", "sandyard volume create cache")
def create_volume(
    name: Name,
    backend: Annotated[str | None, Option("NAME", "Default: the first that has volumes.")] = None,
    request_id: RequestId = None,
) -> None:
    """Make an empty volume. Sandboxes that mount it run on its backend."""
    info = client().volumes.create(name, backend=backend, request_id=out.request_id(request_id))
    out.done(info, f"{info.name} is on {info.backend}")


@volumes.command("list", "sandyard volume list")
def list_volumes() -> None:
    """List the volumes."""
    items = client().volumes.list()
    rows = [(i.name, i.backend, " ".join(i.used_by), i.created_at) for i in items]
    out.listed(items, ("VOLUME", "BACKEND", "USED BY", "CREATED"), rows)


@volumes.command("delete", "sandyard volume delete cache --yes")
def delete_volume(name: Name, yes: Yes = False, request_id: RequestId = None) -> None:
    """Remove a volume with its files."""
    confirm_deletion(f"volume {name}, with its files", yes=yes)
    out.done(client().volumes.delete(name, request_id=out.request_id(request_id)), f"deleted {name}")
