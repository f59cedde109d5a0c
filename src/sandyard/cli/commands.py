"""`exec`, and what it shares with `run`."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli import quick
from sandyard.cli.following import exit_code, feed_stdin, follow
from sandyard.cli.options import (
    Group,
    RequestId,
    SandboxArgument,
    UserOption,
    connect,
    variables,
    with_options,
)
from sandyard.cli.output import out
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.process import Command, ProcessInfo
from sandyard.model.units import format_duration, parse_duration
from sandyard.model.validation import parse

if TYPE_CHECKING:
    from sandyard import Process, Sandbox

group = Group("")


@dataclass(frozen=True)
class Invocation:
    command: str | list[str]
    options: dict[str, Any]
    stdin: bool

    def start(self, box: "Sandbox", request_id: str, **more: Any) -> "Process":
        return box.spawn(self.command, stdin=None if self.stdin else b"", request_id=request_id, **self.options | more)


def invocation_options(
    argv: Annotated[list[str] | None, typer.Argument(metavar="-- ARGV", help="The program and its arguments.")] = None,
    script: Annotated[
        str | None, typer.Option("-c", "--script", metavar="SCRIPT", help="Run this in the shell.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Kill it, and all it started, after this.")
    ] = None,
    cwd: Annotated[str | None, typer.Option(metavar="PATH", help="Default: /workspace.")] = None,
    user: UserOption = None,
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass this command's stdin on.")] = False,
    max_output: Annotated[str | None, typer.Option(metavar="SIZE", help="Keep at most this much output.")] = None,
    secret_env: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Give this command alone a secret, as a variable.")
    ] = None,
) -> Invocation:
    if (script is None) == (not argv):
        raise invalid("give the command either after --, as in `-- ls -l`, or as a script, as in `-c 'ls | wc -l'`")
    options = {"timeout": timeout, "cwd": cwd, "user": user, "max_output": max_output, "secrets": secret_env or None}
    given = {name: value for name, value in options.items() if value is not None}
    command = argv or script or ""
    parse(Command, {"command": command, **given})
    return Invocation(command, given, stdin)


def run_to_end(box: "Sandbox", invocation: Invocation, request_id: str, **more: Any) -> ProcessInfo:
    if not out.json and "max_output" not in invocation.options:
        more["max_output"] = quick.PASSED_ON_MAX_OUTPUT
    left = box.latest.expires_at.timestamp() - time.time() if box.latest.usable and box.latest.expires_at else None
    if left is not None and parse_duration(invocation.options.get("timeout", 0)) > left:
        out.note("ttl", f"the sandbox's ttl ends in {format_duration(max(left, 0))}, before the command's timeout")
    process = invocation.start(box, request_id, **more)
    if quick.attempt.sent:  # by this very call
        process.latest = process.latest.model_copy(update={"replayed": False})
    if process.latest.replayed and "replayed" not in out.notice:
        out.note("replayed", f"this request started {process.id} before, and was not run again")
    if invocation.stdin and not process.latest.result_known:
        feed_stdin(process)
    return follow(process)


@group.action(
    "exec",
    "sandyard exec dev -- python3 -m pytest -q",
    "sandyard exec dev --timeout 30s -c 'make 2>&1 | tail'",
    "sandyard exec dev --background -- python3 -m http.server",
)
@with_options(invocation_options, "invocation")
def exec_(
    sandbox: SandboxArgument,
    invocation: Invocation,
    background: Annotated[bool, typer.Option("--background", "-d", help="Print its process ID and return.")] = False,
    env: Annotated[list[str] | None, typer.Option("--env", "-e", metavar="KEY[=VALUE]", help="A variable.")] = None,
    request_id: RequestId = None,
) -> int:
    """Run a command in a sandbox, and exit as it does."""
    environment, request_id = variables(env), out.request_id(request_id or quick.attempt.request_id)
    if background:
        box = connect(sandbox)
        process = invocation.start(box, request_id, env=environment)
        info = process.latest
        if info.exit_code in (126, 127):  # it could not be run, and its stderr says why
            return finish(follow(process))
        if invocation.stdin:
            out.note("stdin", f"its stdin is open; feed it with `sandyard process write {box.id} {process.id}`")
        out.done(info, lambda: print(info.id))
        return 0
    try:
        return _run_attached(connect(quick.attempt.sandbox_id or sandbox), invocation, request_id, environment)
    except SandyardError as error:
        if quick.attempt.sent and error.effect == "none":
            error.effect = "unknown"
            error.about(request_id=request_id).final()
        raise


def _run_attached(box: "Sandbox", invocation: Invocation, request_id: str, environment: dict[str, str]) -> int:
    try:
        quick.take_signals(out.interrupt)
        return finish(run_to_end(box, invocation, request_id, env=environment))
    except (KeyboardInterrupt, OSError) as error:
        if not isinstance(error, SandyardError) and box.kill_request(request_id):
            out.after_interrupt = "the command was killed"
        raise


def finish(info: ProcessInfo) -> int:
    out.done(out.data)
    return exit_code(info)
