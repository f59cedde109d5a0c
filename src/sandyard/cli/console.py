"""`console`."""

import subprocess
import sys
from contextlib import suppress
from typing import Annotated

import typer

from sandyard.cli.options import Group, client
from sandyard.cli.output import out, plain

group = Group("")

# In a process of its own, since a browser may write to stdout, and may not return until it is closed.
_OPEN = "import sys, webbrowser; sys.exit(not webbrowser.open(sys.stdin.read()))"
_PATIENCE = 3


def _open(url: str) -> bool:
    """With no TERM, no browser for terminals is chosen: it would spend the link, and show nothing."""
    quiet = subprocess.DEVNULL
    command = ["env", "-u", "TERM", sys.executable, "-I", "-c", _OPEN]
    opener = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    with suppress(subprocess.TimeoutExpired):
        opener.communicate(url.encode(), _PATIENCE)
    return not opener.returncode


@group.action("console", "sandyard console", "sandyard console --no-open")
def console(
    no_open: Annotated[bool, typer.Option("--no-open", help="Print the link, as -o json does too.")] = False,
) -> None:
    """Open the web console in a browser, signed in."""
    ticket = client().console_ticket()
    if not (no_open or out.json) and _open(ticket.url):
        print(f"opened {plain(ticket.url.partition('#')[0])}")
        out.status("if no browser shows it, `sandyard console --no-open` prints a link")
        return
    out.status("open this link within two minutes; it signs one browser in")
    out.done(ticket, lambda: print(plain(ticket.url)))
