"""`image`: the store of OCI images."""

import json
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from sandyard.cli.creating import DryRunFlag
from sandyard.cli.files import as_bad_input
from sandyard.cli.options import AllowOption, Group, RequestId, SandboxArgument, client, variables
from sandyard.cli.output import facts, out
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.cli.prompts import ConfirmCost, Yes, confirm_deletion, with_cost_confirmation
from sandyard.client.arguments import read_secret
from sandyard.model.base import printable
from sandyard.model.catalog import ImageDryRun
from sandyard.model.errors import invalid
from sandyard.model.image import ImageInfo, ImageRequest, Progress, Reference
from sandyard.model.image_details import ImageDetails
from sandyard.model.units import format_duration, format_size
from sandyard.model.validation import parse

group = Group("Pull, import, build, commit, export, inspect, list and delete OCI images. None of it needs Docker.")

Name = Annotated[str, Argument("NAME", "[REGISTRY/]NAME[:TAG][@DIGEST]")]
Registry = Annotated[str, Argument("REGISTRY", "HOST[:PORT]")]
Arch = Annotated[str | None, Option("NAME", "Default: the first backend's.", "--arch")]


def _added(info: ImageInfo) -> None:
    out.done(info, f"{info.name} {info.digest} ({info.arch}, {format_size(info.size)})")


def _planned(plan: ImageDryRun) -> None:
    parts = [f"{plan.name} would be made on {plan.backend}" if plan.backend else f"{plan.name} would need no sandbox"]
    if plan.run_steps:
        parts.append(f"it has {plan.run_steps} RUN {'step' if plan.run_steps == 1 else 'steps'}")
    if plan.billable:
        cost = plan.max_cost
        parts.append(f"it costs at most {cost.amount} {cost.unit}" if cost else "what it costs is not known")
    if plan.needs_confirmation:
        parts.append("it needs --yes")
    parts += [f"it needs an approval, by {rule}" for rule in plan.needs_approval]
    out.done({"dry_run": True, **plan.model_dump(mode="json")}, "; ".join(parts))


@group.command("pull", "sandyard image pull python:3.12-slim", "sandyard image pull ghcr.io/acme/runner:2 --arch arm64")
def pull(name: Name, arch: Arch = None, request_id: RequestId = None) -> None:
    """Fetch an image from its registry, with the tenant's login if it needs one, or for the server's owner Docker's."""
    with out.bar() as show:

        def on_progress(progress: Progress) -> None:
            if show:
                show(f"{progress.phase} {name}", progress.done, progress.total or None)

        info = client().images.pull(name, arch=arch, on_progress=on_progress, request_id=out.request_id(request_id))
    _added(info)


@group.command("import", "sandyard image import app.tar app:1", "docker save app:1 | sandyard image import -")
def import_(
    file: Annotated[str, Argument("FILE", "An archive, an OCI layout's folder, or - for stdin.")],
    name: Annotated[str | None, Argument("[NAME]", "Default: the one in the archive.")] = None,
    arch: Arch = None,
    request_id: RequestId = None,
) -> None:
    """Add a `docker save` archive, an OCI layout, or a tar archive of a root file system."""
    if file == "-" and sys.stdin.isatty():
        raise invalid("pipe the archive in, or name its file")
    size = os.path.getsize(file) if os.path.isfile(file) else None
    with as_bad_input(), out.progress(f"importing {file}", lambda: size) as bar:
        source = sys.stdin.buffer if file == "-" else file
        info = client().images.import_(source, name, arch=arch, on_progress=bar, request_id=out.request_id(request_id))
    _added(info)


def show_build_log(text: str) -> None:
    lines = (printable(line.expandtabs()) for line in re.split(r"\r\n?|\n", text))
    print("\n".join(lines), end="", file=sys.stderr, flush=True)


def _secrets(items: list[str] | None) -> dict[str, bytes | Path]:
    """Read --secret as Docker does. An error quotes nothing, since the value itself may have been given."""
    secrets: dict[str, bytes | Path] = {}
    for item in items or []:
        fields = [each.partition("=") for each in item.split(",")]
        options = {"src" if key == "source" else key: value for key, _, value in fields}
        is_known = options.keys() <= {"id", "src", "env", "type"} and options.get("type") in (None, "file", "env")
        if not (is_known and all(options.values()) and "id" in options) or options.keys() >= {"src", "env"}:
            raise invalid("--secret: write id=ID,src=FILE or id=ID,env=VARIABLE, and never the value itself")
        name = options["id"]
        source = options.get("env") or options.get("src") or name
        if "env" in options or options.get("type") == "env" or (options.keys() == {"id"} and name in os.environ):
            secrets[name] = read_secret(source, None)
        else:
            secrets[name] = Path(source)
    return secrets


@group.command(
    "build", "sandyard image build . --tag app:1", "sandyard image build app -t app:2 --allow package-indexes"
)
def build(
    tag: Annotated[str, Option("NAME", "The image's name.", "--tag", "-t", "--name")],
    context: Annotated[str, Argument("[FOLDER]", "What COPY and ADD take from.")] = ".",
    file: Annotated[str | None, Option("FILE", "Default: FOLDER/Dockerfile.", "--file", "-f")] = None,
    build_arg: Annotated[list[str] | None, Option("KEY[=VALUE]", "The value of an ARG.")] = None,
    secret: Annotated[list[str] | None, Option("id=ID,src=FILE", "For a secret mount; or env=VARIABLE.")] = None,
    target: Annotated[str | None, Option("STAGE", "Default: the last.")] = None,
    no_cache: Annotated[bool, Flag("Run every step again.")] = False,
    network: Annotated[str | None, Option("MODE", "For RUN and ADD: none (default) or open.")] = None,
    allow: AllowOption = None,
    cpus: Annotated[float | None, Option("N", "For each RUN.")] = None,
    memory: Annotated[str | None, Option("SIZE", "For each RUN.")] = None,
    disk: Annotated[str | None, Option("SIZE", "For each RUN.")] = None,
    max_processes: Annotated[int | None, Option("N", "For each RUN. Default: 4096.")] = None,
    shm_size: Annotated[str | None, Option("SIZE", "For each RUN.")] = None,
    step_timeout: Annotated[str | None, Option("DURATION", "For each RUN. Default: 1h.")] = None,
    backend: Annotated[str | None, Option("NAME", "Run the steps there.")] = None,
    yes: ConfirmCost = False,
    plan_only: DryRunFlag = False,
    request_id: RequestId = None,
) -> None:
    """Build an image from a Dockerfile. Each RUN gets a sandbox, and each step is cached."""
    options: dict[str, Any] = {"file": file, "build_args": variables(build_arg, "--build-arg"), "target": target}
    options |= {"no_cache": no_cache, "network": network, "allow": allow, "cpus": cpus, "memory": memory, "disk": disk}
    options |= {"step_timeout": step_timeout, "backend": backend, "secrets": _secrets(secret)}
    options |= {"max_processes": max_processes, "shm_size": shm_size}
    with as_bad_input():
        if plan_only:
            _planned(client().images.dry_run_build(context, tag, **options))
            return
        options["request_id"] = out.request_id(request_id)
        building = partial(client().images.build, context, tag, on_log=show_build_log, **options)
        _added(with_cost_confirmation(building, yes=yes))


@group.command("commit", "sandyard image commit dev app:2")
def commit(
    sandbox: SandboxArgument,
    name: Name,
    yes: ConfirmCost = False,
    plan_only: DryRunFlag = False,
    request_id: RequestId = None,
) -> None:
    """Save a sandbox's files as an image, without its secrets and mounts."""
    if plan_only:
        _planned(client().images.dry_run_commit(sandbox, name))
        return
    committing = partial(client().images.commit, sandbox, name, request_id=out.request_id(request_id))
    _added(with_cost_confirmation(committing, yes=yes))


@group.command("export", "sandyard image export app:1 app.tar", "sandyard image export app:1 - | docker load")
def export(name: Name, file: Annotated[str, Argument("FILE", "Or - for stdout.")], arch: Arch = None) -> None:
    """Write an archive that `docker load` and `image import` read."""
    if file == "-" and (out.json or sys.stdout.isatty()):
        raise invalid("an archive cannot go to a terminal, or beside JSON; pipe it, or name a file")
    with as_bad_input():
        size = client().images.export(name, sys.stdout.buffer if file == "-" else file, arch=arch)
    out.status(f"wrote {format_size(size)}")
    out.done({"name": name, "path": file, "size": size})


def _show_details(image: ImageDetails) -> None:
    def listed(words: list[str]) -> str | None:
        return json.dumps(words, ensure_ascii=False) if words else None

    rows: list[tuple[str, object]] = [("image", image.name), ("digest", image.digest), ("arch", image.arch)]
    rows += [("source", image.source), ("size", format_size(image.size))]
    rows += [("entrypoint", listed(image.entrypoint)), ("cmd", listed(image.cmd))]
    if check := image.healthcheck:
        stated = check.model_dump(exclude={"test"}, exclude_none=True)
        options = (f"{key} {value if key == 'retries' else format_duration(value)}" for key, value in stated.items())
        rows.append(("healthcheck", ", ".join([str(listed(check.test)), *options])))
    rows += [("user", image.user), ("workdir", image.workdir), ("shell", listed(image.shell))]
    rows += [("ports", " ".join(image.ports)), ("stop signal", image.stop_signal)]
    rows += [("env", f"{name}={value}") for name, value in image.env.items()]
    rows += [("label", f"{name}={value}") for name, value in image.labels.items()]
    rows += [*(("volume", path) for path in image.volumes), *(("onbuild", line) for line in image.onbuild)]
    rows += [("layer", f"{layer.digest} {format_size(layer.size)}") for layer in image.layers]
    facts(row for row in rows if row[1])


@group.command("inspect", "sandyard image inspect python:3.12-slim", "sandyard image inspect app:1 -o json")
def inspect(name: Name, arch: Arch = None) -> None:
    """Show a stored image's whole config, and its layers."""
    out.done(client().images.inspect(name, arch=arch), _show_details)


@group.command("login", "sandyard image login registry.example.org --username ada --from-env REGISTRY_TOKEN")
def login(
    registry: Registry,
    username: Annotated[str, Option("NAME", "At that registry.", "--username", "-u")],
    from_env: Annotated[str | None, Option("VARIABLE", "It holds the password or token.")] = None,
    from_file: Annotated[str | None, Option("FILE", "Or this does; - is stdin.")] = None,
    password_stdin: Annotated[bool, Flag("The same as --from-file -.")] = False,
    request_id: RequestId = None,
) -> None:
    """Store this tenant's login for a registry. It is encrypted and never shown again."""
    file = "/dev/stdin" if password_stdin or from_file == "-" else from_file
    if (from_env is None) == (file is None):
        raise invalid("give the password with one of --from-env VARIABLE, --from-file FILE and --password-stdin")
    made = client().images.login(
        registry, username, from_env=from_env, from_file=file, request_id=out.request_id(request_id)
    )
    out.done(made, f"pulls from {made.registry} log in as {made.username}")


@group.command("logins", "sandyard image logins")
def logins() -> None:
    """List this tenant's registry logins, without their passwords."""
    items = client().images.logins()
    rows = [(each.registry, each.username, each.set_by, each.set_at) for each in items]
    out.listed(items, ("REGISTRY", "USERNAME", "SET BY", "SET"), rows)


@group.command("logout", "sandyard image logout registry.example.org")
def logout(registry: Registry, request_id: RequestId = None) -> None:
    """Remove this tenant's login for a registry. The images that were pulled with it stay."""
    gone = client().images.logout(registry, request_id=out.request_id(request_id))
    out.done(gone, f"the login for {gone.registry} is removed")


@group.command("list", "sandyard image list")
def list_() -> None:
    """List the images in the store. Sizes count the layers that they share in full."""
    items = client().images.list()
    rows = [(i.name, i.digest[:19], i.arch, format_size(i.size), i.source, i.used_at) for i in items]
    out.listed(items, ("IMAGE", "DIGEST", "ARCH", "SIZE", "SOURCE", "LAST USED"), rows)


def _not_pulled(name: str) -> ImageInfo | None:
    """Return an image that this name or digest would delete, and that came from no registry."""
    wanted = Reference.parse(parse(ImageRequest, {"name": name}).name)
    names = str(wanted), wanted.digest
    own = (info for info in client().images.list() if info.source != "pulled")
    return next((info for info in own if info.name in names or info.digest in names), None)


@group.command("delete", "sandyard image delete app:1")
def delete(name: Name, yes: Yes = False, request_id: RequestId = None) -> None:
    """Remove an image, and the layers that no other needs. One that cannot be pulled again needs --yes."""
    if not yes and (own := _not_pulled(name)):
        confirm_deletion(f"image {own.name}, which was {own.source} and cannot be pulled again", yes=yes)
    items = client().images.delete(name, request_id=out.request_id(request_id))
    out.done({"items": items}, "\n".join(f"deleted {info.name} ({info.arch})" for info in items))
