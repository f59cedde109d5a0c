"""The whole command line, and the one place where a failure becomes a line and an exit code."""

import itertools
import os
import re
import signal
import sys
from typing import Annotated, NoReturn

import typer

from sandyard.cli import (
    access,
    accounts,
    agents,
    backends,
    catalog,
    commands,
    console,
    datasets,
    describing,
    files,
    images,
    microvm,
    network,
    processes,
    quick,
    run,
    sandboxes,
    secrets,
    server,
    shell,
    tasks,
)
from sandyard.cli.options import CarriedError, Group, OutputFormat, choose_format
from sandyard.cli.output import out
from sandyard.model.errors import Effect, ErrorCode, SandyardError, invalid, reconcile_hint
from sandyard.version import __version__

app = Group(
    "Run commands and move files in isolated Linux sandboxes.\n\n"
    "\b\nStart with:\n  sandyard doctor\n  sandyard run -- python3 -c 'print(6 * 7)'",
    completion=True,
)
for group in (
    run.group,
    commands.group,
    shell.group,
    sandboxes.group,
    describing.group,
    accounts.group,
    backends.top,
    console.group,
    server.top,
    agents.top,
):
    app.add_typer(group)
app.add_typer(backends.group, name="backends")
app.add_typer(processes.group, name="process")
app.add_typer(files.group, name="files")
app.add_typer(images.group, name="image")
app.add_typer(catalog.templates, name="template")
app.add_typer(catalog.snapshots, name="snapshot")
app.add_typer(catalog.storage, name="storage")
app.add_typer(datasets.datasets, name="dataset")
app.add_typer(datasets.volumes, name="volume")
app.add_typer(tasks.group, name="task")
app.add_typer(network.network, name="network")
app.add_typer(network.ports, name="port")
app.add_typer(secrets.group, name="secret")
app.add_typer(access.keys, name="key")
app.add_typer(access.approvals, name="approval")
app.add_typer(agents.skill, name="skill")
app.add_typer(microvm.group, name="microvm")
app.add_typer(server.group, name="server")


def _show_version(wanted: bool) -> None:
    if wanted:
        out.done({"version": __version__}, lambda: print(f"sandyard {__version__}"))
        raise typer.Exit


@app.callback()
def _top(
    output: OutputFormat = None,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    choose_format(output)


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
    if not quick.attempt.sent:  # or else `exec` does, once it can kill the command
        quick.on_signals(out.interrupt)
    sys.exit(_run(sys.argv[1:]))
