"""`run` and `exec`."""

import hashlib
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandyard.cli import files
from sandyard.cli.following import exit_code, feed_stdin, follow
from sandyard.cli.options import (
    Exclude,
    Group,
    RequestId,
    SandboxArgument,
    UserOption,
    client,
    connect,
    request_options,
    variables,
    with_options,
)
from sandyard.cli.output import out
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import PathRequest
from sandyard.model.process import Command, ProcessInfo
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Cleanup, Outcome, State
from sandyard.model.units import MAX_DURATION, MIB, format_duration, parse_duration
from sandyard.model.validation import parse

if TYPE_CHECKING:
    from sandyard import Process, Sandbox

group = Group("")

# Output that is passed on takes none of our memory, so a slow reader can be allowed to fall further behind.
_PASSED_ON_MAX_OUTPUT = 256 * MIB

_TRANSFER_ALLOWANCE = 300  # seconds


@dataclass(frozen=True)
class Invocation:
    command: str | list[str]
    options: dict[str, Any]
    stdin: bool

    def start(self, box: "Sandbox", request_id: str, **more: Any) -> "Process":
        return box.spawn(self.command, stdin=None if self.stdin else b"", request_id=request_id, **self.options | more)


def _invocation(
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
) -> Invocation:
    if (script is None) == (not argv):
        raise invalid("give the command either after --, as in `-- ls -l`, or as a script, as in `-c 'ls | wc -l'`")
    options = {"timeout": timeout, "cwd": cwd, "user": user, "max_output": max_output}
    given = {name: value for name, value in options.items() if value is not None}
    command = argv or script or ""
    parse(Command, {"command": command, **given})
    return Invocation(command, given, stdin)


def _run_to_end(box: "Sandbox", invocation: Invocation, request_id: str, **more: Any) -> ProcessInfo:
    if not out.json and "max_output" not in invocation.options:
        more["max_output"] = _PASSED_ON_MAX_OUTPUT
    left = box.latest.expires_at.timestamp() - time.time() if box.latest.usable and box.latest.expires_at else None
    if left is not None and parse_duration(invocation.options.get("timeout", 0)) > left:
        out.note("ttl", f"the sandbox's ttl ends in {format_duration(max(left, 0))}, before the command's timeout")
    process = invocation.start(box, request_id, **more)
    if process.latest.replayed and "replayed" not in out.notice:
        out.note("replayed", f"this request started {process.id} before, and was not run again")
    if invocation.stdin and not process.latest.result_known:
        feed_stdin(process, request_id)
    return follow(process)


@group.action(
    "exec",
    "sandyard exec dev -- python3 -m pytest -q",
    "sandyard exec dev --timeout 30s -c 'make 2>&1 | tail'",
    "sandyard exec dev --background -- python3 -m http.server",
)
@with_options(_invocation, "invocation")
def exec_(
    sandbox: SandboxArgument,
    invocation: Invocation,
    background: Annotated[bool, typer.Option("--background", "-d", help="Print its process ID and return.")] = False,
    env: Annotated[list[str] | None, typer.Option("--env", "-e", metavar="KEY[=VALUE]", help="A variable.")] = None,
    request_id: RequestId = None,
) -> int:
    """Run a command in a sandbox, and exit as it does."""
    environment, request_id = variables(env), out.request_id(request_id)
    box = connect(sandbox)
    if background:
        process = invocation.start(box, request_id, env=environment)
        info = process.latest
        if info.exit_code in (126, 127):  # it could not be run, and its stderr says why
            return _finish(follow(process))
        if invocation.stdin:
            out.note("stdin", f"its stdin is open; feed it with `sandyard process write {box.id} {process.id}`")
        out.done(info, lambda: print(info.id))
        return 0
    try:
        return _finish(_run_to_end(box, invocation, request_id, env=environment))
    except (KeyboardInterrupt, OSError) as error:
        if not isinstance(error, SandyardError) and box.kill_request(request_id):
            out.after_interrupt = "the command was killed"
        raise


def _finish(info: ProcessInfo) -> int:
    out.done(out.data)
    return exit_code(info)


def _split(flag: str, spec: str, *, source_is_local: bool) -> tuple[str, str]:
    """SRC[:DEST]. DEST defaults to SRC's last name."""
    source, colon, destination = spec.rpartition(":")
    if not colon or (source_is_local and os.path.lexists(spec)):
        source, destination = spec, ""
    if not source:
        raise invalid(f"{flag} {spec!r}: write SRC or SRC:DEST")
    return source, destination or files.last_name(source)


def _download_all(box: "Sandbox", downloads: list[tuple[str, str]], data: dict[str, Any]) -> list[SandyardError]:
    failures = []
    for source, destination in downloads:
        try:
            data["downloads"].append(files.download_with_progress(box, source, destination))
        except SandyardError as error:
            failures.append(error)
    return failures


def _end(box: "Sandbox", outcome: Outcome, data: dict[str, Any]) -> None:
    data["cleanup"] = Cleanup.UNKNOWN
    with suppress(SandyardError):
        ended = box.delete(outcome=outcome)
        data.update(state=ended.state, cleanup=ended.cleanup)
    out.after_interrupt = f"sandbox {box.id} has ended, and its cleanup is {data['cleanup']}"


@group.action(
    "run",
    "sandyard run -- python3 -c 'print(6 * 7)'",
    "sandyard run --upload examples/sales:/workspace --download summary.json -- python3 summarize.py sales.csv",
    "sandyard run --memory 256M --timeout 1m --upload . --exclude .git -c 'make test'",
)
@with_options(request_options, "request")
@with_options(_invocation, "invocation")
def run(
    request: dict[str, Any],
    invocation: Invocation,
    upload: Annotated[
        list[str] | None, typer.Option(metavar="SRC[:DEST]", help="Copy a file or folder in first.")
    ] = None,
    download: Annotated[
        list[str] | None, typer.Option(metavar="SRC[:DEST]", help="Copy a file or folder out afterwards.")
    ] = None,
    exclude: Exclude = None,
    request_id: RequestId = None,
) -> int:
    """Run one command in a new sandbox, and delete the sandbox."""
    from sandyard.client.endpoint import derived_id
    from sandyard.client.receiving import check_destination
    from sandyard.client.sending import SendingTree

    uploads = [_split("--upload", spec, source_is_local=True) for spec in upload or []]
    downloads = [_split("--download", spec, source_is_local=False) for spec in download or []]
    with files.as_bad_input():
        for source, destination in uploads:
            SendingTree(source, exclude, None).measure()
            parse(PathRequest, {"path": destination})
        for source, destination in downloads:
            parse(PathRequest, {"path": source})
            check_destination(destination)

    # The label makes a different run under the same request ID a conflict, before it can touch the sandbox.
    whole = to_json([invocation.command, invocation.options, uploads, downloads, exclude])
    request["labels"]["sandyard.run"] = hashlib.sha256(whole.encode()).hexdigest()[:12]
    if "timeout" in invocation.options and request["ttl"] is None:
        needed = min(parse_duration(invocation.options["timeout"]) + _TRANSFER_ALLOWANCE, MAX_DURATION)
        request["ttl"] = max(needed, SandboxRequest().ttl)

    request_id = out.request_id(request_id)
    box = client().create(request_id=request_id, **request)
    out.known["sandbox_id"] = box.id
    data: dict[str, Any] = {"sandbox_id": box.id, "uploads": [], "downloads": []}
    outcome: Outcome = "failed"
    if spent := box.latest.replayed and box.latest.state.final:
        out.note("replayed", f"run {request_id} is over and was not repeated; its files are gone")
        uploads, downloads = [], []
    try:
        for index, (source, destination) in enumerate(uploads):
            step = derived_id(request_id, f"upload{index}")
            data["uploads"].append(
                files.upload_with_progress(box, source, destination, exclude, invocation.options.get("user"), step)
            )
        info = _run_to_end(box, invocation, derived_id(request_id, "exec"))
        failures = _download_all(box, downloads, data)
        outcome = "succeeded" if info.ok and not failures else "failed"
    except KeyboardInterrupt:
        outcome = "cancelled"
        raise
    except SandyardError as error:
        raise error.after_acting() from None
    finally:
        _end(box, outcome, data)
        out.data = (out.data if isinstance(out.data, dict) else {}) | data

    problems = [f"not downloaded: {failure.message}" for failure in failures]
    if spent and info.ok and box.latest.state != State.SUCCEEDED:
        problems.append(f"that run did not deliver its results, and ended as {box.latest.state}; use a new request ID")
    if data["cleanup"] != Cleanup.CONFIRMED:
        problems.append(f"the cleanup of {box.id} is not confirmed; see `sandyard events {box.id}`")
    if problems and info.ok:
        message = "the command succeeded, but: " + "; ".join(problems)
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "run_incomplete", message, effect="applied")
    if problems:
        out.note("incomplete", "; ".join(problems))
    return _finish(info)
