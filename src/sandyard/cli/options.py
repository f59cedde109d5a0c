"""Options that several commands share."""

import functools
import inspect
import os
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli.output import out
from sandyard.model.errors import invalid

if TYPE_CHECKING:
    from sandyard import Client, Sandbox

Function = Callable[..., Any]


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


OutputFormat = Annotated[
    Format | None, typer.Option("--output", "-o", help="json prints exactly one object, whatever happens.")
]
SandboxArgument = Annotated[str, typer.Argument(metavar="SANDBOX", help="An ID or a name.")]
RequestId = Annotated[
    str | None, typer.Option(metavar="ID", help="Repeating a command with the same ID never repeats its effect.")
]
UserOption = Annotated[str | None, typer.Option("--user", "-u", metavar="USER", help="Act as this user.")]
DryRunFlag = Annotated[
    bool, typer.Option("--dry-run", help="Show which backend would get it and why, and change nothing.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Leave this out of uploads, as in .gitignore.")
]


def choose_format(output: OutputFormat = None) -> None:
    if output:
        out.json = output == Format.JSON


def common_options(
    output: OutputFormat = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Act as this tenant, if you may act as any.")
    ] = None,
) -> None:
    choose_format(output)
    if tenant is not None:
        os.environ["SANDYARD_TENANT"] = tenant or " "  # an empty one is refused, not taken for the default


def with_options(source: Function, name: str | None = None) -> Callable[[Function], Function]:
    """Gives a command the options of `source`, and passes what that returns as the argument `name`."""
    borrowed = inspect.signature(source).parameters

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def wrapper(**arguments: Any) -> Any:
            value = source(**{key: arguments.pop(key) for key in borrowed})
            return function(**arguments, **({name: value} if name else {}))

        own = [parameter for key, parameter in inspect.signature(function).parameters.items() if key != name]
        parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *borrowed.values())]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


class CarriedError(Exception):
    """Carries its cause past Typer, which would end a broken pipe with a silent exit code 1."""


class Group(typer.Typer):
    def __init__(self, summary: str, *, completion: bool = False) -> None:
        super().__init__(
            help=summary,
            add_completion=completion,
            rich_markup_mode=None,
            pretty_exceptions_enable=False,
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
        )

    def action(self, name: str, *examples: str) -> Callable[[Function], Function]:
        """A command that takes `-o` and `--tenant`, with examples in its help."""
        epilog = "\b\nExamples:\n" + "\n".join(f"  {example}" for example in examples)

        def register(function: Function) -> Function:
            @functools.wraps(function)
            def guarded(**arguments: Any) -> Any:
                try:
                    return function(**arguments)
                except BrokenPipeError as error:
                    raise CarriedError from error

            self.command(name, epilog=epilog)(with_options(common_options)(guarded))
            return function

        return register


@functools.cache
def client() -> "Client":
    from sandyard import Client

    return Client()


def connect(reference: str) -> "Sandbox":
    box = client().connect(reference)
    out.known["sandbox_id"] = box.id
    return box


def pairs(flag: str, items: list[str] | None) -> dict[str, str]:
    for item in items or []:
        if "=" not in item:
            raise invalid(f"{flag} {item!r}: write KEY=VALUE")
    return dict(item.split("=", 1) for item in items or [])


def variables(items: list[str] | None, flag: str = "--env") -> dict[str, str]:
    """A name alone passes this shell's value on, which keeps it off the command line."""
    for item in items or []:
        if "=" not in item and item not in os.environ:
            raise invalid(f"{flag} {item}: no such variable is set here; write {item}=VALUE")
    return pairs(flag, [item if "=" in item else f"{item}={os.environ[item]}" for item in items or []])


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text)


TaskOption = Annotated[str | None, option("ID", "Only of this task.", "--task", "--task-id")]
AllowOption = Annotated[
    list[str] | None,
    option("HOST", "Let it reach a host, *.domain, host:port, CIDR or group, such as package-indexes."),
]
DenyOption = Annotated[list[str] | None, option("CIDR", "Keep it from these addresses, whatever else is allowed.")]
CommitFlag = Annotated[bool, typer.Option("--commit", help="Publish its writable datasets as new versions.")]
DiscardFlag = Annotated[bool, typer.Option("--discard", help="Throw away what it wrote to datasets.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
ConfirmCost = Annotated[bool, typer.Option("--yes", "-y", help="Accept what a billable backend costs.")]


def filter_options(
    state: Annotated[list[str] | None, option("STATE", "Only in this state.", "--state")] = None,
    label: Annotated[list[str] | None, option("KEY=VALUE", "Only with this label.", "--label", "-l")] = None,
    task: TaskOption = None,
    owner: Annotated[str | None, option("NAME", "Only of this owner.")] = None,
) -> dict[str, Any]:
    given = {"state": state or None, "labels": pairs("--label", label) or None, "task_id": task, "owner": owner}
    return {name: value for name, value in given.items() if value is not None}


def request_options(
    name: Annotated[str | None, option("NAME", "Works in place of the ID while the sandbox lives.", "--name")] = None,
    template: Annotated[str | None, option("NAME", "Default: base.", "--template")] = None,
    image: Annotated[str | None, option("REF", "An OCI image. It is pulled if it is missing.")] = None,
    snapshot: Annotated[str | None, option("NAME", "Start from this snapshot's files.", "--snapshot")] = None,
    dataset: Annotated[
        list[str] | None, option("MOUNT", "Mount a dataset: NAME:PATH:read|write[:current|none|VERSION].")
    ] = None,
    dataset_token_env: Annotated[list[str] | None, option("VARIABLE", "The one that holds a dataset's token.")] = None,
    volume: Annotated[list[str] | None, option("MOUNT", "Mount a volume: NAME:PATH[:read|write].")] = None,
    environment_class: Annotated[
        str | None, option("NAME", "A class of environment, from the config.", "--class")
    ] = None,
    fallback_class: Annotated[str | None, option("NAME", "A weaker class that will do in its place.")] = None,
    ttl: Annotated[str | None, option("DURATION", "How long the sandbox lives. Default: 15m.")] = None,
    idle_timeout: Annotated[str | None, option("DURATION", "End it after this long with no process or call.")] = None,
    on_expiry: Annotated[str | None, option("ACTION", "delete (default), or stop, which keeps its files.")] = None,
    retain: Annotated[str | None, option("DURATION", "How long it is kept while stopped. Default: 7d.")] = None,
    cpus: Annotated[float | None, option("N", "CPU limit, such as 0.5.")] = None,
    memory: Annotated[str | None, option("SIZE", "Memory limit, such as 512M.")] = None,
    max_processes: Annotated[int | None, option("N", "Limit on processes and threads.")] = None,
    disk: Annotated[str | None, option("SIZE", "Disk limit, on a backend that enforces one.")] = None,
    shm_size: Annotated[str | None, option("SIZE", "Size of /dev/shm. Default: half of the memory.")] = None,
    gpus: Annotated[int | None, option("N", "GPUs, on a backend that has them.")] = None,
    limits: Annotated[str | None, option("MODE", "best_effort runs even where a limit cannot be enforced.")] = None,
    isolation: Annotated[str | None, option("CLASS", "At least this. Default: container.")] = None,
    network: Annotated[str | None, option("MODE", "none (default), restricted or open.")] = None,
    allow: AllowOption = None,
    deny: DenyOption = None,
    secret: Annotated[list[str] | None, option("NAME", "Put this secret in /run/secrets, or broker it.")] = None,
    inherit_auth: Annotated[
        bool, typer.Option("--inherit-auth", help="Give it a short-lived key for this API.")
    ] = False,
    arch: Annotated[str | None, option("NAME", "x86_64 or aarch64.")] = None,
    region: Annotated[str | None, option("NAME", "Only a backend in this region.", "--region")] = None,
    placement: Annotated[str | None, option("MODE", "private rules hosted providers out.")] = None,
    env: Annotated[list[str] | None, option("KEY[=VALUE]", "A variable for every command.", "--env", "-e")] = None,
    label: Annotated[list[str] | None, option("KEY=VALUE", "A label to find it by.", "--label", "-l")] = None,
    task_id: Annotated[str | None, option("ID", "The task that it belongs to.", "--task-id", "--task")] = None,
    queue_timeout: Annotated[str | None, option("DURATION", "How long it may wait for room. Default: 0.")] = None,
    startup_timeout: Annotated[str | None, option("DURATION", "How long it may take to start. Default: 5m.")] = None,
    backend: Annotated[str | None, option("NAME", "Use this configured backend and no other.")] = None,
) -> dict[str, Any]:
    given = dict(locals())
    del given["label"], given["secret"], given["dataset"], given["volume"]
    given |= {"deny": deny or None, "datasets": dataset or None, "volumes": volume or None}
    given |= {"allow": allow or None, "secrets": secret or None, "inherit_auth": inherit_auth or None}
    return given | {"env": variables(env), "labels": pairs("--label", label)}
