"""`process`: commands that are running, or have run, in a sandbox."""

import sys
from typing import Annotated

import typer

from sandyard.cli.following import exit_code, follow, pass_output, result_data
from sandyard.cli.options import Group, RequestId, SandboxArgument, connect
from sandyard.cli.output import out, table
from sandyard.model.process import ProcessInfo

group = Group("List, read, wait for and kill a sandbox's processes.")

ProcessArgument = Annotated[str, typer.Argument(metavar="PROCESS", help="Its ID, as `exec --background` prints it.")]


def show_process(info: ProcessInfo) -> None:
    rows = {
        "process": info.id,
        "command": info.command_line,
        "status": info.ending,
        "user": info.user + " (on a terminal)" * info.terminal,
        "why": info.message,
        "started": info.started_at if info.start_confirmed else "not confirmed",
        "ended": info.ended_at,
    }
    table(None, [row for row in rows.items() if row[1]])


@group.action("list", "sandyard process list dev --running")
def list_(
    sandbox: SandboxArgument, running: Annotated[bool, typer.Option("--running", help="Only live ones.")] = False
) -> None:
    """List a sandbox's processes, oldest first."""
    items = connect(sandbox).processes(running=running)
    rows = [(info.id, info.ending, info.started_at, info.command_line[:80]) for info in items]
    out.done({"items": items}, lambda: table(("PROCESS", "STATUS", "STARTED", "COMMAND"), rows))


@group.action("describe", "sandyard process describe dev proc_1a2b3c4d5e6f7a8b")
def describe(sandbox: SandboxArgument, process: ProcessArgument) -> None:
    """Show a process's state, without waiting."""
    info = connect(sandbox).process(process).latest
    out.done(info, lambda: show_process(info))


@group.action("wait", "sandyard process wait dev proc_1a2b3c4d5e6f7a8b")
def wait(sandbox: SandboxArgument, process: ProcessArgument) -> int:
    """Show all of a process's output, wait for its end, and exit as it does. Ctrl-C leaves it running."""
    info = follow(connect(sandbox).process(process))
    out.done(out.data)
    return exit_code(info)


@group.action(
    "logs",
    "sandyard process logs dev proc_1a2b3c4d5e6f7a8b --follow",
    "sandyard process logs dev proc_1a2b3c4d5e6f7a8b --cursor 4096 -o json",
)
def logs(
    sandbox: SandboxArgument,
    process: ProcessArgument,
    cursor: Annotated[int, typer.Option(metavar="N", min=0, help="Go on from an earlier answer's `cursor`.")] = 0,
    keep_on: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the process ends.")] = False,
) -> None:
    """Show a process's output so far."""
    from sandyard.client.output import Collector

    found = connect(sandbox).process(process)
    if not out.json:
        pass_output(found, cursor, follow=keep_on)
        return
    collector = Collector(found.latest.max_output, cursor)
    for chunk in found.stream(cursor, follow=keep_on):
        collector.add(chunk)
    out.done(result_data(collector.result(found.latest)) | {"cursor": collector.cursor})


@group.action("write", "echo yes | sandyard process write dev proc_1a2b3c4d5e6f7a8b --close")
def write(
    sandbox: SandboxArgument,
    process: ProcessArgument,
    close: Annotated[bool, typer.Option("--close", help="Close its stdin afterwards.")] = False,
    request_id: RequestId = None,
) -> None:
    """Pass this command's stdin to a process that was started with --background --stdin."""
    from sandyard.client.endpoint import derived_id

    found, request_id = connect(sandbox).process(process), out.request_id(request_id)
    found.write(sys.stdin.buffer, request_id=request_id)
    if close:
        found.close_stdin(request_id=derived_id(request_id, "end"))
    out.done(found.info())


@group.action("kill", "sandyard process kill dev proc_1a2b3c4d5e6f7a8b --signal TERM")
def kill(
    sandbox: SandboxArgument,
    process: ProcessArgument,
    signal: Annotated[str, typer.Option("--signal", "-s", metavar="SIGNAL", help="A name or a number.")] = "KILL",
    request_id: RequestId = None,
) -> None:
    """Signal a process and everything that it started."""
    info = connect(sandbox).process(process).kill(signal, request_id=out.request_id(request_id))
    out.done(info, lambda: print(f"{info.id} {info.ending}"))
