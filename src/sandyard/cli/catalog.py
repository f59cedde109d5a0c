"""The `template`, `snapshot` and `storage` commands."""

import json
from functools import partial
from typing import Annotated, Any

from sandyard.cli.options import (
    AllowOption,
    EnvFiles,
    Group,
    ReadyWhenOption,
    RequestId,
    SandboxArgument,
    StartOption,
    client,
    command_of,
    connect,
    start_of,
    variables,
)
from sandyard.cli.output import facts, out, table
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.cli.prompts import ConfirmCost, Yes, confirm_deletion, with_cost_confirmation
from sandyard.model.catalog import Storage, TemplateInfo
from sandyard.model.errors import invalid
from sandyard.model.units import format_size

templates = Group("Templates: a pinned image with defaults, for `sandyard create NAME`.")
snapshots = Group("Snapshots of a sandbox's files. Processes are not kept.")
storage = Group("A sandbox's disk.")

Template = Annotated[str, Argument("NAME[:REVISION]")]


def _settings(values: dict[str, Any]) -> str:
    def shown(key: str, value: Any) -> object:
        if key in ("memory", "disk", "shm_size") and value:
            return format_size(value)
        if key in ("start", "ready_when"):
            return json.dumps(value)
        return ",".join(value) if isinstance(value, list) else value or "unknown"

    return " ".join(f"{key}={shown(key, value)}" for key, value in values.items())


@templates.command(
    "create",
    "sandyard template create py --image python:3.12-slim --memory 1G",
    "sandyard template create ready --snapshot set-up",
)
def create(
    name: Annotated[str, Argument("NAME")],
    image: Annotated[str | None, Option("REF", "With a digest, or a tag other than latest.")] = None,
    snapshot: Annotated[str | None, Option("NAME", "In place of an image.")] = None,
    cpus: Annotated[float | None, Option("N", "CPU limit.")] = None,
    memory: Annotated[str | None, Option("SIZE", "Memory limit.")] = None,
    max_processes: Annotated[int | None, Option("N", "Limit on processes and threads.")] = None,
    disk: Annotated[str | None, Option("SIZE", "Disk limit.")] = None,
    shm_size: Annotated[str | None, Option("SIZE", "Size of /dev/shm.")] = None,
    env: Annotated[list[str] | None, Option("KEY[=VALUE]", "A variable for every command.", "--env", "-e")] = None,
    env_file: EnvFiles = None,
    network: Annotated[str | None, Option("MODE", "none, restricted or open.")] = None,
    allow: AllowOption = None,
    start: StartOption = None,
    ready_when: ReadyWhenOption = None,
    wait: Annotated[bool, Flag("Wait until it is ready.", "--wait/--no-wait")] = True,
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> None:
    """Make a template, or its next revision, and try it in a sandbox."""
    settings: dict[str, Any] = {"image": image, "snapshot": snapshot, "cpus": cpus, "memory": memory, "disk": disk}
    settings |= {"max_processes": max_processes, "shm_size": shm_size, "network": network, "allow": allow or None}
    settings |= {"env": variables(env, files=env_file), "start": start_of(start), "ready_when": command_of(ready_when)}
    info = client().templates.create(name, wait=wait, confirm=yes, request_id=out.request_id(request_id), **settings)
    if info.uncertain:
        out.note("uncertain", f"backend {info.backend} did not confirm {', '.join(info.uncertain)}")
    out.done(info, f"{info.name}:{info.revision} {info.status} {info.image_digest or ''}".rstrip())


@templates.command("list", "sandyard template list")
def list_templates() -> None:
    """List every revision. Each backend also has `base`."""
    items = client().templates.list()
    rows = [(i.name, i.revision, i.status, i.image or i.snapshot, _settings(i.defaults), i.created_at) for i in items]
    out.listed(items, ("TEMPLATE", "REVISION", "STATUS", "FROM", "DEFAULTS", "CREATED"), rows)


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
    facts(rows)


@templates.command("describe", "sandyard template describe py", "sandyard template describe py:1")
def describe(template: Template) -> None:
    """Show a revision, by default the newest: its status, its log, and what its backend applied."""
    out.done(client().templates.get(template), _describe)


@templates.command("delete", "sandyard template delete py:1 --yes")
def delete_template(template: Template, yes: Yes = False, request_id: RequestId = None) -> None:
    """Remove one revision, or all."""
    confirm_deletion(f"template {template}, {'a revision' if ':' in template else 'with every revision'}", yes=yes)
    out.done(client().templates.delete(template, request_id=out.request_id(request_id)), f"deleted {template}")


@snapshots.command("create", "sandyard snapshot create dev --name set-up")
def take(
    sandbox: SandboxArgument,
    name: Annotated[str | None, Option("NAME", "Works in place of its ID.")] = None,
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> None:
    """Save a sandbox's files, without its secrets and mounts, for `create --snapshot`."""
    saving = partial(connect(sandbox).snapshot, name, request_id=out.request_id(request_id))
    info = with_cost_confirmation(saving, yes=yes)
    out.done(info, info.id)


@snapshots.command("list", "sandyard snapshot list")
def list_snapshots() -> None:
    """List the snapshots. A size is that of what the sandbox had changed."""
    items = client().snapshots.list()
    rows = [(i.id, i.name, i.sandbox_id, format_size(i.size), i.created_at) for i in items]
    out.listed(items, ("SNAPSHOT", "NAME", "OF", "SIZE", "CREATED"), rows)


@snapshots.command("delete", "sandyard snapshot delete set-up --yes")
def delete_snapshot(
    snapshot: Annotated[str, Argument("SNAPSHOT", "An ID or a name.")], yes: Yes = False, request_id: RequestId = None
) -> None:
    """Remove a snapshot, and the layers that nothing else needs."""
    confirm_deletion(f"snapshot {snapshot}, with its files", yes=yes)
    info = client().snapshots.delete(snapshot, request_id=out.request_id(request_id))
    out.done(info, f"deleted {info.id}")


def _show(found: Storage) -> None:
    sizes = {"capacity": found.capacity_bytes, "used": found.used_bytes, "free": found.free_bytes}
    rows = [("status", found.status), ("limit", format_size(found.limit) if found.limit else "none")]
    rows += [(key, "unknown" if size is None else format_size(size)) for key, size in sizes.items()]
    if found.free_files is not None:
        rows.append(("free files", f"{found.free_files:,}"))
    rows += [
        ("complete", "yes" if found.complete else f"no: {found.why_incomplete}"),
        ("can grow", "yes" if found.can_grow else "no"),
    ]
    out.done(found, lambda _: table(None, rows))


@storage.command("inspect", "sandyard storage inspect dev")
def inspect(sandbox: SandboxArgument) -> None:
    """Show how full a sandbox's disk is, and whether it can grow."""
    _show(connect(sandbox).storage.inspect())


@storage.command("resize", "sandyard storage resize dev 4G")
def resize(
    sandbox: SandboxArgument,
    size: Annotated[str | None, Argument("[SIZE]", "The new size, such as 4G.")] = None,
    disk: Annotated[str | None, Option("SIZE", "The same, as an option.", "--disk", "--size")] = None,
    request_id: RequestId = None,
) -> int:
    """Make a limited disk larger, while the sandbox runs."""
    if (size is None) == (disk is None):
        raise invalid("give the new size once, as in `sandyard storage resize dev 4G`")
    found = connect(sandbox).storage.resize(size or disk or "", request_id=out.request_id(request_id))
    _show(found)
    return 0 if found.status == "ready" else 3
