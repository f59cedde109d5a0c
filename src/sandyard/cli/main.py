"""The table of commands, and the one place where a failure becomes a message and an exit code."""

import gc
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

from sandyard.cli.options import OutputFormat, choose_format
from sandyard.cli.output import out, plain
from sandyard.cli.parser import Command, Flag, HelpWanted, UnknownOptionError, UsageError, call
from sandyard.client.lazy import errors
from sandyard.home import Home
from sandyard.version import __version__

_LONGEST_DEFERRAL = 3  # seconds
_PASSING = ["process", "wait"], ["compose", "exec"]  # subcommands that exit as a command in a sandbox does

# Each command's module and its name there. A module is imported only when its command is named.
_COMMANDS = {
    "run": "run:run",
    "exec": "commands:exec_",
    "shell": "shell:shell",
    **{
        name: f"sandboxes:{name}"
        for name in ("create", "attach", "fork", "extend", "stop", "pause", "resume", "cancel", "delete")
    },
    "list": "describing:list_",
    **{name: f"describing:{name}" for name in ("describe", "events", "history")},
    **{name: f"accounts:{name}" for name in ("quota", "usage", "pricing")},
    "pools": "backends:pools",
    "console": "console:console",
    "doctor": "server:doctor",
    "serve": "server:serve",
    "mcp": "agents:mcp",
    "backends": "backends:group",
    "process": "processes:group",
    "files": "files:group",
    "compose": "compose:group",
    "image": "images:group",
    "template": "catalog:templates",
    "snapshot": "catalog:snapshots",
    "storage": "catalog:storage",
    "dataset": "datasets:datasets",
    "volume": "datasets:volumes",
    "task": "tasks:group",
    "network": "network:network",
    "port": "network:ports",
    "secret": "secrets:group",
    "key": "access:keys",
    "approval": "access:approvals",
    "skill": "agents:skill",
    "microvm": "microvm:group",
    "server": "server:group",
}


def _root(
    subcommand: str | None,
    output: OutputFormat = None,
    version: Annotated[bool, Flag("Print the version.")] = False,
    install_completion: Annotated[bool | None, Flag("Set up completion for your shell.")] = None,
    show_completion: Annotated[bool | None, Flag("Print the line that sets up completion.")] = None,
) -> int | None:
    choose_format(output)
    if version:
        out.done({"version": __version__}, f"sandyard {__version__}")
        return 0
    if not (install_completion or show_completion):
        return None
    from sandyard.cli import usage

    if install_completion:
        path = str(usage.install_completion())
        out.done({"path": path}, f"completion is set up in {plain(path)}, for every new shell")
    else:
        script = usage.completion_hook()[1]
        out.done({"script": script}, script)
    return 0


ROOT = Command(
    "Run commands and move files in isolated Linux sandboxes.",
    _root,
    "sandyard doctor",
    "sandyard run -- python3 -c 'print(6 * 7)'",
)
ROOT.subcommands |= {name: f"sandyard.cli.{place}" for name, place in _COMMANDS.items()}


def _handle_signals(handler: Callable[[int, Any], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _load(group: Command, name: str) -> Command:
    """Import a subcommand. A signal waits until that is done, since a half-imported pydantic could not report it."""
    deferred: list[tuple[int, float]] = []

    def defer(number: int, _: object) -> None:
        deferred.append((number, time.monotonic()))
        if deferred[-1][1] > deferred[0][1] + _LONGEST_DEFERRAL:
            os._exit(128 + number)

    _handle_signals(defer)
    gc.disable()
    try:
        return group.subcommand(name)
    finally:
        gc.freeze()  # what is loaded by now is needed to the end, so collecting it, also at exit, is wasted
        gc.enable()
        _handle_signals(out.interrupt)
        if deferred:
            out.interrupt(deferred[0][0])


def _start_server_early(words: list[str]) -> None:
    """Let the private server start while this process is still importing the SDK."""
    if words[0] not in ("run", "create", "doctor") or {"-h", "--help"} & {*words} or os.environ.get("SANDYARD_URL"):
        return
    home = Home.locate()
    if not os.path.lexists(home.socket):
        from sandyard.client import private_server

        private_server.start_ahead(home)


def _dispatch(command: Command, words: list[str], path: str) -> int:
    """Run `command` and, if it is a group, the subcommand that `words` name. Return the exit code."""
    try:
        values, rest = command.parse(words)
        if command.setup:
            call(command.setup, values)
        more = {"subcommand": rest[0] if rest else None} if command.subcommands else {}
        code = call(command.function, values, **more) if command.function else None
        if code is not None or not command.subcommands:
            return int(code or 0)
        if not rest:
            raise UsageError("missing command")
        if command is ROOT:
            _start_server_early(rest)
        subcommand = _load(command, rest[0])
    except HelpWanted:
        from sandyard.cli.usage import help_text

        print(help_text(command, path))
        return 0
    except UsageError as error:
        is_for_sandbox = isinstance(error, UnknownOptionError) and out.passes_exit_code
        advice = error.advice or ("the sandbox's command goes after --" if is_for_sandbox else f"see {path} --help")
        raise errors.invalid(f"{error}; {advice}", "usage") from None
    return _dispatch(subcommand, rest[1:], f"{path} {rest[0]}")


def _guess_how_to_fail(arguments: list[str]) -> None:
    """Set the output format before parsing, so that even a wrong command line fails in the format it asked for."""
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    joined = {f"{flag}={value}" for flag, value in itertools.pairwise(ours)} | set(ours)
    out.json = bool(joined & {"-o=json", "--output=json", "-ojson"})
    words = [word for word in ours if not word.startswith("-") and word not in ("json", "text")]
    out.passes_exit_code = words[:1] in (["run"], ["exec"], ["shell"]) or words[:2] in _PASSING


def _interrupted() -> int:
    message = f"interrupted; {out.after_interrupt}" if out.after_interrupt else "interrupted"
    error = errors.SandyardError(errors.ErrorCode.UNAVAILABLE, "interrupted", message)
    if "request_id" in out.known:
        error.effect = "unknown"
        error.hint = None if out.after_interrupt else errors.reconcile_hint(out.known["request_id"])
    out.failed(error)
    return 128 + (out.interrupted_by or signal.SIGINT)


def main(arguments: list[str]) -> int:
    """Run a command line, and return its exit code."""
    _guess_how_to_fail(arguments)
    try:
        _handle_signals(out.interrupt)
        if request := os.environ.get("_SANDYARD_COMPLETE"):
            from sandyard.cli.usage import complete

            return complete(ROOT, request)
        code = _dispatch(ROOT, arguments or ["--help"], "sandyard")
        if out.interrupted_by:  # something on the way has swallowed the interrupt
            raise KeyboardInterrupt
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return _interrupted()
    except errors.SandyardError as error:
        return out.failed(error)
    except BrokenPipeError:  # as in `sandyard list | head -1`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        message = f"on this machine: {error}"
        return out.failed(errors.SandyardError(errors.ErrorCode.UNAVAILABLE, "local_io", message, effect="unknown"))
    except Exception as error:
        if os.environ.get("SANDYARD_DEBUG"):
            raise
        message = f"this is a bug ({type(error).__name__}: {error}); set SANDYARD_DEBUG=1 for a traceback"
        return out.failed(errors.SandyardError(errors.ErrorCode.INTERNAL, "bug", message, effect="unknown"))
