"""`process`: commands that are running, or have run, in a sandbox."""

import sys
from typing import Annotated

from sandyard.cli.following import follow_and_finish, pass_output, set_result
from sandyard.cli.options import Group, RequestId, SandboxArgument, connect, find_sandbox, transport
from sandyard.cli.output import facts, out
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.client._sync import handle
from sandyard.client.endpoint import derived_id
from sandyard.client.output import Collector
from sandyard.model.process import ProcessInfo

group = Group("List, read, wait for and kill a sandbox's processes.")

ProcessArgument = Annotated[str, Argument("PROCESS", "Its ID, as `exec --background` prints it.")]


def show_process(info: ProcessInfo) -> None:
    rows = {
        "process": info.id,
        "command": info.command_line,
        "status": info.ending,
        "user": f"{info.user} (on a terminal)" if info.terminal else info.user,
        "why": info.message,
        "started": info.started_at if info.start_confirmed else "not confirmed",
        "ended": info.ended_at,
    }
    facts(rows.items())


@group.command("list", "sandyard process list dev --running")
def list_(sandbox: SandboxArgument, running: Annotated[bool, Flag("Only live ones.")] = False) -> None:
    """List a sandbox's processes, oldest first."""
    items = connect(sandbox).processes(running=running)
    rows = [(info.id, info.ending, info.started_at, info.command_line[:80]) for info in items]
    out.listed(items, ("PROCESS", "STATUS", "STARTED", "COMMAND"), rows)


@group.command("describe", "sandyard process describe dev proc_1a2b3c4d5e6f7a8b")
def describe(sandbox: SandboxArgument, process: ProcessArgument) -> None:
    """Show a process's state, without waiting."""
    info = connect(sandbox).process(process).latest
    out.done(info, show_process)


@group.command("wait", "sandyard process wait dev proc_1a2b3c4d5e6f7a8b")
def wait(sandbox: SandboxArgument, process: ProcessArgument) -> int:
    """Show all of a process's output, wait for its end, and exit as it does. Ctrl-C leaves it running."""
    return follow_and_finish(handle.find(transport(), find_sandbox(sandbox)["sandbox_id"], process))


@group.command(
    "logs",
    "sandyard process logs dev proc_1a2b3c4d5e6f7a8b --follow",
    "sandyard process logs dev proc_1a2b3c4d5e6f7a8b --cursor 4096 -o json",
)
def logs(
    sandbox: SandboxArgument,
    process: ProcessArgument,
    cursor: Annotated[int, Option("N", "Go on from an earlier answer's `cursor`.", minimum=0)] = 0,
    keep_on: Annotated[bool, Flag("Go on until the process ends.", "--follow", "-f")] = False,
    until_closed: Annotated[bool, Flag("Go on while anything that it started can still write.")] = False,
) -> None:
    """Show a process's output so far."""
    found = handle.find(transport(), find_sandbox(sandbox)["sandbox_id"], process)
    if not out.json:
        pass_output(found, cursor, follow=keep_on, until_closed=until_closed)
        return
    collector = Collector(found.record["max_output"], cursor)
    for chunk in found.stream(cursor, follow=keep_on, until_closed=until_closed, allow_gaps=True):
        collector.add(chunk)
    set_result(collector.result_fields(found.record), cursor=collector.cursor)
    out.done(out.data)


@group.command("write", "echo yes | sandyard process write dev proc_1a2b3c4d5e6f7a8b --close")
def write(
    sandbox: SandboxArgument,
    process: ProcessArgument,
    close: Annotated[bool, Flag("Close its stdin afterwards.")] = False,
    request_id: RequestId = None,
) -> None:
    """Pass this command's stdin to a process that was started with --background --stdin."""
    found = connect(sandbox).process(process)
    request_id = out.request_id(request_id)
    found.write(sys.stdin.buffer, request_id=request_id)
    if close:
        found.close_stdin(request_id=derived_id(request_id, "end"))
    out.done(found.info())


@group.command("kill", "sandyard process kill dev proc_1a2b3c4d5e6f7a8b --signal TERM")
def kill(
    sandbox: SandboxArgument,
    process: ProcessArgument,
    signal: Annotated[str, Option("SIGNAL", "A name or a number.", "--signal", "-s")] = "KILL",
    request_id: RequestId = None,
) -> None:
    """Signal a process and everything that it started."""
    info = connect(sandbox).process(process).kill(signal, request_id=out.request_id(request_id))
    out.done(info, f"{info.id} {info.ending}")
