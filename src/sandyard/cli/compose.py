"""`compose`: stacks of services, from Compose files."""

import json
import sys
from typing import Annotated, NamedTuple

from sandyard import Stack
from sandyard.cli import commands, stack_logs, stack_ports
from sandyard.cli.creating import DryRunFlag
from sandyard.cli.files import as_bad_input
from sandyard.cli.images import show_build_log
from sandyard.cli.options import AllowOption, DenyOption, Group, RequestId, client, pairs
from sandyard.cli.output import out, table
from sandyard.cli.parser import Argument, Flag, Include, Option
from sandyard.cli.prompts import ConfirmCost, Yes, confirm_deletion, with_cost_confirmation
from sandyard.client.stack_requests import UpOptions, project_of
from sandyard.compose.project import Project
from sandyard.model.base import suggest
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.sandbox import Cleanup
from sandyard.model.stack import StackDryRun, StackInfo
from sandyard.model.units import format_duration

group = Group("Run the services of a Compose file as one stack. None of it needs Docker.")

Services = Annotated[list[str] | None, Argument("[SERVICE...]", "Default: all.")]
Ttl = Annotated[str | None, Option("DURATION", "How long it lives at most. Default: until 15m after its last call.")]


class _Choice(NamedTuple):
    """What the command line says of a project."""

    files: list[str]
    name: str | None
    folder: str | None
    env_files: list[str]
    profiles: list[str]

    def project(self, services: list[str] | None = None) -> Project:
        stated = {"env_files": self.env_files, "profiles": self.profiles, "services": services or []}
        return project_of(self.files, {"folder": self.folder, **stated})  # type: ignore[typeddict-item]

    def stack(self) -> Stack:
        return client().stacks.connect(self.name or self.project().name)


def _choice(
    file: Annotated[list[str] | None, Option("FILE", "Default: compose.yaml, here or above.", "--file", "-f")] = None,
    name: Annotated[
        str | None, Option("NAME", "The stack's name or ID. Default: the project's.", "--name", "--project-name", "-p")
    ] = None,
    project_directory: Annotated[str | None, Option("FOLDER", "Where relative paths start.")] = None,
    env_file: Annotated[list[str] | None, Option("FILE", "The variables to fill in. Default: .env.")] = None,
    profile: Annotated[list[str] | None, Option("NAME", "Also start the services of this profile.")] = None,
) -> _Choice:
    return _Choice(file or [], name, project_directory, env_file or [], profile or [])


Choice = Annotated[_Choice, Include(_choice)]


def _service_of(stack: Stack, name: str) -> str:
    if name not in stack:
        raise invalid(f"the stack has no service {name!r}; {suggest(name, stack)}")
    return name


def _show(stack: Stack) -> None:
    def row(name: str) -> tuple[object, ...]:
        service, main = stack.latest.services[name], stack[name].main
        ports = (f"127.0.0.1:{each.published}->{each.target}" for each in service.ports if each.published)
        status = main.latest.ending if main and service.sandbox.usable else service.sandbox.state
        return name, service.sandbox.id, status, " ".join(map(str, service.addresses.values())), " ".join(ports)

    out.done(stack.latest, lambda _: table(("SERVICE", "SANDBOX", "STATUS", "ADDRESSES", "PORTS"), map(row, stack)))


def _warn(text: str) -> None:
    out.notice["compose"] = "\n".join(filter(None, [str(out.notice.get("compose", "")), text]))
    out.status(text)


def _planned(plan: StackDryRun) -> None:
    parts = [f"it would run on {plan.backend}"]
    if plan.billable:
        cost = plan.max_cost
        parts.append(f"it costs at most {cost.amount} {cost.unit}" if cost else "what it costs is not known")
    parts += ["it needs --yes"] * plan.needs_confirmation
    parts += [f"it needs an approval, by {rule}" for rule in plan.needs_approval]
    out.done({"dry_run": True, **plan.model_dump(mode="json")}, "; ".join(parts))


@group.command("up", "sandyard compose up", "sandyard compose up -f ci.yaml --allow package-indexes --ttl 1h")
def up(
    choice: Choice,
    services: Services = None,
    ttl: Ttl = None,
    network: Annotated[str | None, Option("MODE", "For builds and services: none (default) or open.")] = None,
    allow: AllowOption = None,
    deny: DenyOption = None,
    ports: Annotated[str | None, Option("MODE", "published (default), any for free ones, or none.")] = None,
    binds: Annotated[str | None, Option("MODE", "share this machine's files, copy them, or either.")] = None,
    backend: Annotated[str | None, Option("NAME", "Run it there.")] = None,
    on_expiry: Annotated[str | None, Option("ACTION", "delete (default), or stop, which keeps its files.")] = None,
    startup_timeout: Annotated[str | None, Option("DURATION", "For each service. Default: 5m.")] = None,
    label: Annotated[list[str] | None, Option("KEY=VALUE", "For every service.")] = None,
    task_id: Annotated[str | None, Option("ID", "A tag for lists and usage.")] = None,
    detach: Annotated[bool, Flag("It always does, as --wait does on Docker.", "--detach", "-d", "--wait")] = True,
    yes: ConfirmCost = False,
    plan_only: DryRunFlag = False,
    request_id: RequestId = None,
) -> None:
    """Build and start a project's services, and return once they are all healthy."""
    project = choice.project(services)
    options: UpOptions = {"name": choice.name or project.name, "ttl": ttl, "network": network, "allow": allow}
    options |= {"deny": deny, "ports": ports, "binds": binds, "backend": backend, "on_expiry": on_expiry}
    options |= {"startup_timeout": startup_timeout, "labels": pairs("--label", label), "task_id": task_id}
    if plan_only:
        _planned(client().stacks.dry_run(project, **options))
        return
    options |= {"on_log": show_build_log, "on_warning": _warn, "request_id": out.request_id(request_id)}

    def start(*, confirm: bool) -> Stack:
        return client().stacks.up(project, **options | {"confirm": confirm})

    if request_id is None:
        _check_not_up(str(options["name"]))
    with as_bad_input():
        stack = with_cost_confirmation(start, yes=yes)
    stack.close()  # another process takes its ports over
    stack_ports.forward_in_background(stack.latest, may_be_forwarded=stack.latest.replayed)
    _show(stack)
    if (first := next(iter(stack.values())).latest).renew_ttl and first.ttl:
        out.status(f"it ends {format_duration(first.ttl)} after its last use; `compose extend` keeps it longer")


def _check_not_up(name: str) -> None:
    """Say so before its own forwards make its ports look taken."""
    for info in (info for info in client().stacks.list() if info.name == name):
        then, advice = ("start", "start it") if info.state == "stopped" else ("down", "take it down first")
        hint = Hint(action="fix", command=f"sandyard compose {then} --name {name}")
        message = f"the stack {name} is {info.state} already; {advice}, or give this one another --name"
        raise SandyardError(ErrorCode.CONFLICT, "name_in_use", message, hint=hint, details={"holder": info.id})


@group.command("ps", "sandyard compose ps")
def ps(choice: Choice) -> None:
    """List a stack's services."""
    _show(stack := choice.stack())
    if stack.latest.failure:
        out.status(stack.latest.failure.message)


@group.command("ls", "sandyard compose ls --all")
def ls(everything: Annotated[bool, Flag("Also those that have ended.", "--all", "-a")] = False) -> None:
    """List stacks."""
    items = client().stacks.list(include_ended=everything)
    rows = [(each.id, each.name, each.state, each.backend, " ".join(each.services), each.expires_at) for each in items]
    out.listed(items, ("STACK", "NAME", "STATE", "BACKEND", "SERVICES", "EXPIRES"), rows)


@group.command("logs", "sandyard compose logs", "sandyard compose logs web --follow")
def logs(
    choice: Choice, services: Services = None, follow: Annotated[bool, Flag("Wait for more, until they end.")] = False
) -> None:
    """Print what the services' main processes have written."""
    stack = choice.stack()
    stack_logs.show({name: stack[_service_of(stack, name)] for name in services or stack}, follow=follow)


@group.command("exec", "sandyard compose exec db -- psql -c 'select 1'")
def exec_(
    choice: Choice,
    service: Annotated[str, Argument("SERVICE", "Its name in the Compose file.")],
    invocation: commands.InvocationOptions,
    env: Annotated[list[str] | None, Option("KEY[=VALUE]", "A variable.", "--env", "-e")] = None,
    request_id: RequestId = None,
) -> int:
    """Run a command in a service, and exit as it does. For a terminal, use `sandyard shell` on its sandbox."""
    stack = choice.stack()
    return commands.run_in(stack[_service_of(stack, service)].id, invocation, env=env, request_id=request_id)


@group.command("stop", "sandyard compose stop")
def stop(choice: Choice, request_id: RequestId = None) -> None:
    """End the services' processes, and keep their files and volumes."""
    (stack := choice.stack()).stop(request_id=out.request_id(request_id))
    _show(stack)


@group.command("start", "sandyard compose start")
def start(choice: Choice, ttl: Ttl = None, yes: ConfirmCost = False, request_id: RequestId = None) -> None:
    """Start a stopped stack again, and return once its services are healthy."""
    stack, request_id = choice.stack(), out.request_id(request_id)
    was_running = stack.latest.state != "stopped"
    with_cost_confirmation(lambda *, confirm: stack.resume(ttl, confirm=confirm, request_id=request_id), yes=yes)
    stack_ports.forward_in_background(stack.latest, may_be_forwarded=was_running)
    _show(stack)


@group.command("extend", "sandyard compose extend --ttl 1h")
def extend(
    choice: Choice,
    ttl: Annotated[str, Option("DURATION", "From now.")],
    yes: ConfirmCost = False,
    request_id: RequestId = None,
) -> None:
    """Let a stack live at least this long."""
    stack, request_id = choice.stack(), out.request_id(request_id)
    info = with_cost_confirmation(lambda *, confirm: stack.extend(ttl, confirm=confirm, request_id=request_id), yes=yes)
    out.done(info, f"{info.id} lives until {info.expires_at:%Y-%m-%d %H:%M:%S} UTC")


@group.command("forward", "sandyard compose forward")
def forward(choice: Choice) -> None:
    """Carry a stack's published ports from this machine's loopback, until Ctrl-C. `up` does that in the background."""
    stack_ports.forward(choice.stack().latest)


def _named_volumes(info: StackInfo) -> list[str]:
    names = {name for service in info.services.values() for name in service.stack_volumes}
    return sorted(name for name in names if not name.startswith("anonymous-"))


@group.command("down", "sandyard compose down --volumes")
def down(
    choice: Choice,
    volumes: Annotated[bool, Flag("Accept that its named volumes go too.", "--volumes", "-v")] = False,
    yes: Yes = False,
    request_id: RequestId = None,
) -> None:
    """Delete a stack, with its networks and its own volumes."""
    stack = choice.stack()
    if (named := _named_volumes(stack.latest)) and not stack.latest.state.final:  # Docker would keep them
        confirm_deletion(
            f"the stack {stack.latest.name or stack.id} with its volumes ({', '.join(named)})", yes=yes or volumes
        )
    info = stack.down(request_id=out.request_id(request_id))
    if info.cleanup != Cleanup.CONFIRMED:
        out.data = info
        message = f"stack {info.id} has ended, but its cleanup is {info.cleanup}; the server keeps trying"
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied")
    out.done(info, f"{info.id} {info.state}, and nothing is left")


@group.command("config", "sandyard compose config")
def config(choice: Choice, services: Services = None) -> None:
    """Print a project as it is read: merged, with its variables filled in, and in long forms."""
    project = choice.project(services)
    for text in project.warnings:
        _warn(text)
    # A dollar sign is doubled, so that the result can be read again.
    out.done(project.config, lambda found: sys.stdout.write(json.dumps(found, indent=2).replace("$", "$$") + "\n"))
