"""Options that several commands share."""

import functools
import json
import os
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

from sandyard.cli.output import out
from sandyard.cli.parser import Argument, Command, Flag, Function, Include, Option
from sandyard.client._sync.transport import Transport
from sandyard.client.endpoint import segment
from sandyard.client.http import Json
from sandyard.client.lazy import errors

if TYPE_CHECKING:
    from sandyard import Client, Sandbox


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


OutputFormat = Annotated[
    Format | None, Option("", "json prints exactly one object, whatever happens.", "--output", "-o")
]
SandboxArgument = Annotated[str, Argument("SANDBOX", "An ID or a name.")]
RequestId = Annotated[str | None, Option("ID", "Repeating a command with the same ID never repeats its effect.")]
UserOption = Annotated[str | None, Option("USER", "Act as this user.", "--user", "-u")]
Exclude = Annotated[list[str] | None, Option("PATTERN", "Leave this out of uploads, as in .gitignore.")]


def choose_format(output: OutputFormat = None) -> None:
    if output:
        out.json = output == Format.JSON


def common_options(
    output: OutputFormat = None,
    tenant: Annotated[str | None, Option("NAME", "Act as this tenant, if you may act as any.")] = None,
) -> None:
    choose_format(output)
    if tenant is not None:
        os.environ["SANDYARD_TENANT"] = tenant or " "  # an empty one is refused, not taken for the default


def command(*examples: str) -> Callable[[Function], Command]:
    """Turn a function into a command that also takes `-o` and `--tenant`. Its docstring is the help's summary."""
    return lambda function: Command(function.__doc__ or "", function, *examples, setup=common_options)


class Group(Command):
    def command(self, name: str, *examples: str) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.subcommands[name] = command(*examples)(function)
            return function

        return register


@functools.cache
def transport() -> Transport:
    """Return the connection for the commands that follow a process, which need no other part of the SDK."""
    return Transport()


def find_sandbox(reference: str) -> Json:
    """Return the JSON of a sandbox's `SandboxInfo`."""
    sandbox = transport().call_json("sandbox_id", "GET", f"/sandboxes/{segment(reference)}")
    out.known["sandbox_id"] = sandbox["sandbox_id"]
    return sandbox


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
            raise errors.invalid(f"{flag} {item!r}: write KEY=VALUE")
    return dict(item.split("=", 1) for item in items or [])


def variables(items: list[str] | None, flag: str = "--env", *, files: list[str] | None = None) -> dict[str, str]:
    """Parse KEY=VALUE items, which override those of `files`.

    A name alone takes this shell's value, which keeps it off the command line.
    """
    if files:
        from sandyard.cli.env_files import read_env_file

        return {name: value for path in files for name, value in read_env_file(path).items()} | variables(items, flag)
    for item in items or []:
        if "=" not in item and item not in os.environ:
            raise errors.invalid(f"{flag} {item}: no such variable is set here; write {item}=VALUE")
    return pairs(flag, [item if "=" in item else f"{item}={os.environ[item]}" for item in items or []])


def command_of(text: str | None) -> str | list[str] | None:
    """Read a JSON array as a list of arguments, as a Dockerfile does. Any other text is for the shell."""
    with suppress(ValueError, RecursionError):
        if isinstance(words := json.loads(text or ""), list):
            return words
    return text


def start_of(text: str | None) -> bool | str | list[str] | None:
    return text.lower() == "true" if text and text.lower() in ("true", "false") else command_of(text)


TaskOption = Annotated[str | None, Option("ID", "Only of this task.", "--task", "--task-id")]
AllowOption = Annotated[
    list[str] | None,
    Option("HOST", "Let it reach a host, *.domain, host:port, CIDR or group, such as package-indexes."),
]
EnvFiles = Annotated[list[str] | None, Option("FILE", "Variables, one KEY=VALUE to a line, as Docker reads them.")]
StartOption = Annotated[
    str | None, Option("COMMAND", "Run this in place of the image's CMD; true runs a bare CMD too, and false nothing.")
]
ReadyWhenOption = Annotated[
    str | None, Option("CHECK", "Wait for a port, for a command to exit 0, or for `healthcheck`, the image's own.")
]
DenyOption = Annotated[list[str] | None, Option("CIDR", "Keep it from these addresses, whatever else is allowed.")]
DiscardFlag = Annotated[bool, Flag("Throw away what it wrote to datasets.", "--discard")]


def _filters(
    state: Annotated[list[str] | None, Option("STATE", "Only in this state.")] = None,
    label: Annotated[list[str] | None, Option("KEY=VALUE", "Only with this label.", "--label", "-l")] = None,
    task: TaskOption = None,
    owner: Annotated[str | None, Option("NAME", "Only of this owner.")] = None,
) -> dict[str, Any]:
    given = {"state": state or None, "labels": pairs("--label", label) or None, "task_id": task, "owner": owner}
    return {name: value for name, value in given.items() if value is not None}


Filters = Annotated[dict[str, Any], Include(_filters)]
