"""The `exec` command, and what it shares with `run`.

Agents call `exec` in a loop, so nothing that this module imports may import pydantic. The server validates the values.
"""

import re
import time
from typing import Annotated, NamedTuple

from sandyard.cli.following import feed_stdin, follow_and_finish, prepare_for_stdin
from sandyard.cli.options import (
    EnvFiles,
    RequestId,
    SandboxArgument,
    UserOption,
    command,
    find_sandbox,
    transport,
    variables,
)
from sandyard.cli.output import out
from sandyard.cli.parser import Argument, Flag, Include, Option
from sandyard.client._sync import handle
from sandyard.client.http import Json
from sandyard.client.lazy import errors, units, validation

_UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86400}


class Invocation(NamedTuple):
    """A command to run in a sandbox. `options` holds the fields of `model.process.Command` that were given."""

    command: str | list[str]
    options: Json
    stdin: bool

    def start(self, sandbox_id: str, request_id: str) -> handle.ProcessHandle:
        body = {"command": self.command, **self.options}
        if self.stdin:
            body["keep_stdin_open"] = True
        return handle.start(transport(), sandbox_id, body, request_id)


def _invocation(
    argv: Annotated[list[str] | None, Argument("-- ARGV", "The program and its arguments.")] = None,
    script: Annotated[str | None, Option("SCRIPT", "Run this in the shell.", "-c", "--script")] = None,
    timeout: Annotated[str | None, Option("DURATION", "Kill it, and all it started, after this.")] = None,
    cwd: Annotated[str | None, Option("PATH", "Default: /workspace.")] = None,
    user: UserOption = None,
    stdin: Annotated[bool, Flag("Pass this command's stdin on.", "--stdin", "-i")] = False,
    max_output: Annotated[
        str | None, Option("SIZE", "Keep this much output, and accept that the rest is left out.")
    ] = None,
    secret_env: Annotated[list[str] | None, Option("NAME", "Give this command alone a secret, as a variable.")] = None,
) -> Invocation:
    if (script is None) == (not argv):
        message = "give the command either after --, as in `-- ls -l`, or as a script, as in `-c 'ls | wc -l'`"
        raise errors.invalid(message)
    options = {"timeout": timeout, "cwd": cwd, "user": user, "max_output": max_output, "secrets": secret_env}
    given = {name: value for name, value in options.items() if value is not None}
    return Invocation(argv or script or "", given, stdin)


InvocationOptions = Annotated[Invocation, Include(_invocation)]


def _may_end_after(moment: str, timeout: str) -> bool:
    """Return False only if `timeout` is sure to be over by `moment`. This spares most commands the real parsers."""
    parts = re.findall(r"([0-9]*\.?[0-9]+)\s*([a-z]?)", timeout.lower())
    longest = sum(float(number) * _UNIT_SECONDS.get(unit, 1) for number, unit in parts)
    latest_end = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(time.time() + min(longest, 1e9) + 1))
    return latest_end >= moment or not moment.endswith("Z")


def _warn_if_ttl_is_shorter(sandbox: Json, timeout: str | None) -> None:
    expires_at = sandbox["expires_at"] if sandbox["usable"] and not sandbox["renew_ttl"] else None
    if timeout and expires_at and _may_end_after(expires_at, timeout):
        from datetime import datetime

        left = max(datetime.fromisoformat(expires_at).timestamp() - time.time(), 0)
        if validation.duration_of(timeout, "timeout") > left:
            out.note("ttl", f"the sandbox's ttl ends in {units.format_duration(left)}, before the command's timeout")


def start_in_foreground(sandbox: Json, invocation: Invocation, request_id: str) -> handle.ProcessHandle:
    """Start a command, and pass stdin to it if asked."""
    _warn_if_ttl_is_shorter(sandbox, invocation.options.get("timeout"))
    if invocation.stdin:
        prepare_for_stdin()
    process = invocation.start(sandbox["sandbox_id"], request_id)
    if process.record["replayed"] and "replayed" not in out.notice:
        out.note("replayed", f"this request started {process.id} before, and was not run again")
    if invocation.stdin:
        feed_stdin(process)
    return process


@command(
    "sandyard exec dev -- python3 -m pytest -q",
    "sandyard exec dev --timeout 30s -c 'make 2>&1 | tail'",
    "sandyard exec dev --background -- python3 -m http.server",
)
def exec_(
    sandbox: SandboxArgument,
    invocation: InvocationOptions,
    background: Annotated[bool, Flag("Print its process ID and return.", "--background", "-d")] = False,
    env: Annotated[list[str] | None, Option("KEY[=VALUE]", "A variable.", "--env", "-e")] = None,
    env_file: EnvFiles = None,
    request_id: RequestId = None,
) -> int:
    """Run a command in a sandbox, and exit as it does."""
    return run_in(sandbox, invocation, background=background, env=env, env_file=env_file, request_id=request_id)


def run_in(
    sandbox: str,
    invocation: Invocation,
    *,
    background: bool = False,
    env: list[str] | None,
    env_file: list[str] | None = None,
    request_id: str | None,
) -> int:
    if env or env_file:
        invocation.options["env"] = variables(env, files=env_file)
    request_id = out.request_id(request_id)
    found = find_sandbox(sandbox)
    if background:
        return _start_in_background(found["sandbox_id"], invocation, request_id)
    try:
        return follow_and_finish(start_in_foreground(found, invocation, request_id))
    except (KeyboardInterrupt, OSError) as error:
        if not isinstance(error, errors.SandyardError) and handle.kill_request(transport(), request_id):
            out.after_interrupt = "the command was killed"
        raise


def _start_in_background(sandbox_id: str, invocation: Invocation, request_id: str) -> int:
    process = invocation.start(sandbox_id, request_id)
    if process.record["exit_code"] in (126, 127):  # it could not be run, and its stderr says why
        return follow_and_finish(process)
    if invocation.stdin:
        out.note("stdin", f"its stdin is open; feed it with `sandyard process write {sandbox_id} {process.id}`")
    out.done(process.record, process.id)
    return 0
