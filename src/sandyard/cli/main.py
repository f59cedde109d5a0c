"""The whole command line, and the one place where a failure becomes a line and an exit code."""

import gc
import itertools
import os
import re
import signal
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from sandyard.cli import quick
from sandyard.cli.options import CarriedError, Group, OutputFormat, choose_format
from sandyard.cli.output import out
from sandyard.model.errors import Effect, ErrorCode, SandyardError, invalid, reconcile_hint
from sandyard.version import __version__

_SUMMARY = (
    "Run commands and move files in isolated Linux sandboxes.\n\n"
    "\b\nStart with:\n  sandyard doctor\n  sandyard run -- python3 -c 'print(6 * 7)'"
)
# Each is a module of this package and a group in it: first those whose commands stand at the top, then by name.
_AT_THE_TOP = (
    *("run.group", "commands.group", "shell.group", "sandboxes.group", "describing.group", "accounts.group"),
    *("backends.top", "console.group", "server.top", "agents.top"),
)
_NAMED = {
    "backends": "backends.group",
    "process": "processes.group",
    "files": "files.group",
    "image": "images.group",
    "template": "catalog.templates",
    "snapshot": "catalog.snapshots",
    "storage": "catalog.storage",
    "dataset": "datasets.datasets",
    "volume": "datasets.volumes",
    "task": "tasks.group",
    "network": "network.network",
    "port": "network.ports",
    "secret": "secrets.group",
    "key": "access.keys",
    "approval": "access.approvals",
    "skill": "agents.skill",
    "microvm": "microvm.group",
    "server": "server.group",
}


def _show_version(wanted: bool) -> None:
    if wanted:
        out.done({"version": __version__}, lambda: print(f"sandyard {__version__}"))
        raise typer.Exit


def _top(
    output: OutputFormat = None,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    choose_format(output)


def _load(place: str) -> Group:
    module, _, name = place.partition(".")
    group: Group = getattr(import_module(f"sandyard.cli.{module}"), name)
    return group


def _groups(command: str | None) -> Iterator[tuple[str | None, Group]]:
    """Only the one with that command, if there is one: all of them take longer to build than most commands to run."""
    if command in _NAMED:
        yield command, _load(_NAMED[command])
    elif found := next(
        (g for g in map(_load, _AT_THE_TOP) if command in (c.name for c in g.registered_commands)), None
    ):
        yield None, found
    else:
        yield from ((None, _load(place)) for place in _AT_THE_TOP)
        yield from ((name, _load(place)) for name, place in _NAMED.items())


def build(command: str | None = None) -> Group:
    app = Group(_SUMMARY, completion=True)
    app.callback()(_top)
    for name, group in _groups(command):
        app.add_typer(group, name=name) if name else app.add_typer(group)
    return app


def _guess_how_to_fail(arguments: list[str]) -> None:
    """A command line that cannot be parsed must still fail in the format that it asked for."""
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    joined = {f"{flag}={value}" for flag, value in itertools.pairwise(ours)} | set(ours)
    out.json = bool(joined & {"-o=json", "--output=json", "-ojson"})
    words = [word for word in ours if not word.startswith("-") and word not in ("json", "text")]
    out.passes_exit_code = words[:1] in (["run"], ["exec"], ["shell"]) or words[:2] == ["process", "wait"]


def _usage_error(error: typer.TyperException) -> SandyardError:
    text = " ".join(getattr(error, "format_message", error.__str__)().split()).rstrip(".").replace("Value error, ", "")
    context = getattr(error, "ctx", None)
    advice = f"see {context.command_path if context else 'sandyard'} --help"
    if close := re.search(r" \(Possible options: (.*)\)", text):
        text, advice = text.replace(close[0], ""), f"did you mean {close[1].replace(', ', ' or ')}?"
    elif ". Did you mean" in text:
        text, _, guess = text.partition(". Did you mean")
        advice = f"did you mean{guess}"
    elif out.passes_exit_code and "No such option" in text:
        advice = "the sandbox's command goes after --"
    return invalid(f"{text[:1].lower()}{text[1:]}; {advice}", "usage")


def _run(arguments: list[str]) -> int:
    _guess_how_to_fail(arguments)
    try:
        if not quick.attempt.sent:  # or else `exec` does, once it can kill the command
            quick.take_signals(out.interrupt)
        app = build(quick.command_of(arguments))
        gc.freeze()  # what is loaded by now is needed to the end, so collecting it, also at exit, is wasted
        gc.enable()
        code = app(arguments or ["--help"], prog_name="sandyard", standalone_mode=False)
        if out.interrupted_by:  # Typer turns the interrupt into an exit code
            raise KeyboardInterrupt
        sys.stdout.flush()
        return int(code or 0)
    except (KeyboardInterrupt, typer.Abort):
        message = f"interrupted{out.after_interrupt and '; ' + out.after_interrupt}"
        effect: Effect = "unknown" if "request_id" in out.known else "none"
        hint = reconcile_hint(out.known.get("request_id")) if not out.after_interrupt else None
        out.failed(SandyardError(ErrorCode.UNAVAILABLE, "interrupted", message, effect=effect, hint=hint))
        return 128 + (out.interrupted_by or signal.SIGINT)
    except SandyardError as error:
        return out.failed(error)
    except typer.TyperException as error:
        return out.failed(_usage_error(error))
    except CarriedError as carried:
        return out.failed(carried.__cause__) if isinstance(carried.__cause__, SandyardError) else _reader_gone()
    except BrokenPipeError:
        return _reader_gone()
    except OSError as error:
        return out.failed(
            SandyardError(ErrorCode.UNAVAILABLE, "local_io", f"on this machine: {error}", effect="unknown")
        )
    except Exception as error:
        if os.environ.get("SANDYARD_DEBUG"):
            raise
        message = f"this is a bug ({type(error).__name__}: {error}); set SANDYARD_DEBUG=1 for a traceback"
        return out.failed(SandyardError(ErrorCode.INTERNAL, "bug", message, effect="unknown"))


def _reader_gone() -> int:
    """As in `sandyard list | head -1`. Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 128 + signal.SIGPIPE


def main() -> NoReturn:
    sys.exit(_run(sys.argv[1:]))
