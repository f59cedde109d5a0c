"""The `console` command."""

import subprocess
import sys
from contextlib import suppress
from typing import Annotated

from sandyard.cli.options import client, command
from sandyard.cli.output import out, plain
from sandyard.cli.parser import Flag

# In a process of its own, since a browser may write to stdout, and may not return until it is closed.
_OPEN = "import sys, webbrowser; sys.exit(not webbrowser.open(sys.stdin.read()))"
_TIMEOUT = 3


def _open(url: str) -> bool:
    """Open a browser. Without TERM no text browser is chosen, which would use up the link and show nothing."""
    quiet = subprocess.DEVNULL
    command = ["env", "-u", "TERM", sys.executable, "-I", "-c", _OPEN]
    opener = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    with suppress(subprocess.TimeoutExpired):
        opener.communicate(url.encode(), _TIMEOUT)
    return not opener.returncode


@command("sandyard console", "sandyard console --no-open")
def console(no_open: Annotated[bool, Flag("Print the link, as -o json does too.")] = False) -> None:
    """Open the web console in a browser, signed in."""
    ticket = client().console_ticket()
    if not (no_open or out.json) and _open(ticket.url):
        print(f"opened {plain(ticket.url.partition('#')[0])}")
        out.status("if no browser shows it, `sandyard console --no-open` prints a link")
        return
    out.status("open this link within two minutes; it signs one browser in")
    out.done(ticket, plain(ticket.url))
