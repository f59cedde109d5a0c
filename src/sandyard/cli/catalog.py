"""`template`, `snapshot` and `storage`."""

from typing import Annotated, Any

import typer

from sandyard.cli.asking import again, confirm_deletion
from sandyard.cli.options import (
    AllowOption,
    ConfirmCost,
    Group,
    RequestId,
    SandboxArgument,
    Yes,
    client,
    connect,
    option,
    variables,
)
from sandyard.cli.output import out, table
from sandyard.model.catalog import Storage, TemplateInfo
from sandyard.model.errors import invalid
from sandyard.model.units import format_size

templates = Group("Templates: a pinned image with defaults, for `sandyard create NAME`.")
snapshots = Group("Snapshots of a sandbox's files. Processes are not kept.")
storage = Group("A sandbox's disk.")

Template = Annotated[str, typer.Argument(metavar="NAME[:REVISION]")]


def _settings(values: dict[str, Any]) -> str:
    def shown(key: str, value: Any) -> object:
        sized = key in ("memory", "disk", "shm_size") and value
        return format_size(value) if sized else ",".join(value) if isinstance(value, list) else value or "unknown"

    return " ".join(f"{key}={shown(key, value)}" for key, value in values.items())


@templates.action(
    "create",
    "sandyard template create py --image python:3.12-slim --memory 1G",
    "sandyard template create ready --snapshot set-up",
)
def create(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    image: Annotated[str | None, option("REF", "With a digest, or a tag other than latest.")] = None,
    snapshot: Annotated[str | None, option("NAME", "In place of an image.")] = None,
    cpus: Annotated[float | None, option("N", "CPU limit.")] = None,
    memory: Annotated[str | None, option("SIZE", "Memory limit.")] = None,
    max_processes: Annotated[int | None, option("N", "Limit on processes and threads.")] = None,
    disk: Annotated[str | None, option("SIZE", "Disk limit.")] = None,
    shm_size: Annotated[str | None, option("SIZE", "Size of /dev/shm.")] = None,
    env: Annotated[list[str] | None, option("KEY[=VALUE]", "A variable for every command.", "--env", "-e")] = None,
    network: Annotated[str | None, option("MODE", "none, restricted or open.")] = None,
    allow: AllowOption = None,
    wait: Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until it is ready.")] = True,
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> None:
    """Make a template, or its next revision, and try it in a sandbox."""
    settings: dict[str, Any] = {"image": image, "snapshot": snapshot, "cpus": cpus, "memory": memory, "disk": disk}
    settings |= {"max_processes": max_processes, "shm_size": shm_size, "network": network, "allow": allow or None}
    info = client().templates.create(
        name, env=variables(env), wait=wait, confirm=yes, request_id=out.request_id(request_id), **settings
    )
    if info.uncertain:
        out.note("uncertain", f"backend {info.backend} did not confirm {', '.join(info.uncertain)}")
    out.done(info, lambda: print(f"{info.name}:{info.revision} {info.status} {info.image_digest or ''}".rstrip()))


@templates.action("list", "sandyard template list")
def list_templates() -> None:
    """List every revision. Each backend also has `base`."""
    items = client().templates.list()
    rows = [(i.name, i.revision, i.status, i.image or i.snapshot, _settings(i.defaults), i.created_at) for i in items]
    out.done({"items": items}, lambda: table(("TEMPLATE", "REVISION", "STATUS", "FROM", "DEFAULTS", "CREATED"), rows))


def _describe(info: TemplateInfo) -> None:
    rows = [
        ("template", f"{info.name}:{info.revision}"),
        ("status", info.status),
        ("from", info.image or info.snapshot),
        ("digest", info.image_digest),
        ("defaults", _settings(info.defaults)),
        ("read back", _settings(info.applied)),
        ("uncertain", ", ".join(info.uncertain)),
        *(("log", line) for line in info.log),
    ]
    table(None, [row for row in rows if row[1]])


@templates.action("describe", "sandyard template describe py", "sandyard template describe py:1")
def describe(template: Template) -> None:
    """Show a revision, by default the newest: its status, its log, and what its backend applied."""
    info = client().templates.get(template)
    out.done(info, lambda: _describe(info))


@templates.action("delete", "sandyard template delete py:1 --yes")
def delete_template(template: Template, yes: Yes = False, request_id: RequestId = None) -> None:
    """Remove one revision, or all."""
    if not yes:
        confirm_deletion(f"template {template}, {'a revision' if ':' in template else 'with every revision'}", again())
    info = client().templates.delete(template, request_id=out.request_id(request_id))
    out.done(info, lambda: print(f"deleted {template}"))


@snapshots.action("create", "sandyard snapshot create dev --name set-up")
def take(
    sandbox: SandboxArgument,
    name: Annotated[str | None, option("NAME", "Works in place of its ID.", "--name")] = None,
    request_id: RequestId = None,
) -> None:
    """Save a sandbox's files, without its secrets and mounts, for `create --snapshot`."""
    info = connect(sandbox).snapshot(name, request_id=out.request_id(request_id))
    out.done(info, lambda: print(info.id))


@snapshots.action("list", "sandyard snapshot list")
def list_snapshots() -> None:
    """List them. A size is that of what the sandbox had changed."""
    items = client().snapshots.list()
    rows = [(i.id, i.name, i.sandbox_id, format_size(i.size), i.created_at) for i in items]
    out.done({"items": items}, lambda: table(("SNAPSHOT", "NAME", "OF", "SIZE", "CREATED"), rows))


@snapshots.action("delete", "sandyard snapshot delete set-up --yes")
def delete_snapshot(
    snapshot: Annotated[str, typer.Argument(metavar="SNAPSHOT", help="An ID or a name.")],
    yes: Yes = False,
    request_id: RequestId = None,
) -> None:
    """Remove a snapshot, and the layers that nothing else needs."""
    if not yes:
        confirm_deletion(f"snapshot {snapshot}, with its files", again())
    info = client().snapshots.delete(snapshot, request_id=out.request_id(request_id))
    out.done(info, lambda: print(f"deleted {info.id}"))


def _show(found: Storage) -> None:
    sizes = {"capacity": found.capacity_bytes, "used": found.used_bytes, "free": found.free_bytes}
    rows = [("status", found.status), ("limit", format_size(found.limit) if found.limit else "none")]
    rows += [(key, "unknown" if size is None else format_size(size)) for key, size in sizes.items()]
    rows += [] if found.free_files is None else [("free files", f"{found.free_files:,}")]
    rows += [
        ("complete", "yes" if found.complete else f"no: {found.why_incomplete}"),
        ("can grow", "yes" if found.can_grow else "no"),
    ]
    out.done(found, lambda: table(None, rows))


@storage.action("inspect", "sandyard storage inspect dev")
def inspect(sandbox: SandboxArgument) -> None:
    """Show how full it is now, and whether it can grow."""
    _show(connect(sandbox).storage.inspect())


@storage.action("resize", "sandyard storage resize dev 4G")
def resize(
    sandbox: SandboxArgument,
    size: Annotated[str | None, typer.Argument(metavar="[SIZE]", help="The new size, such as 4G.")] = None,
    disk: Annotated[str | None, option("SIZE", "The same, as an option.", "--disk", "--size")] = None,
    request_id: RequestId = None,
) -> int:
    """Make a limited disk larger, while the sandbox runs."""
    if (size is None) == (disk is None):
        raise invalid("give the new size once, as in `sandyard storage resize dev 4G`")
    _show(found := connect(sandbox).storage.resize(size or disk or "", request_id=out.request_id(request_id)))
    return 0 if found.status == "ready" else 3
