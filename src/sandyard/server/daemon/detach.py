"""Turns a client's child into a server that owes nothing to that client."""

import gc
import os
import signal
import sys
from contextlib import suppress

from sandyard.home import Home
from sandyard.model.base import to_json
from sandyard.model.errors import SandyardError

_MAX_LOG_SIZE = 8 << 20


def _shed_inheritance(home: Home) -> None:
    os.umask(0o077)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):
        if home.log.stat().st_size > _MAX_LOG_SIZE:
            home.log.replace(f"{home.log}.1")
    log = os.open(home.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    os.close(log)


def run_detached() -> None:
    """Write "ready", or an error as JSON, to the standard output that it was started with, and close it."""
    if os.fork():  # the client reaps this one at once, so the server is never its zombie
        os._exit(0)
    home = Home.locate()
    with open(os.dup(sys.stdout.fileno()), "w") as report:

        def say(text: str) -> None:
            if not report.closed:
                with suppress(BrokenPipeError), report:
                    report.write(text)

        _shed_inheritance(home)
        gc.disable()  # until all is loaded, there is nothing to collect
        from sandyard.server.daemon.main import serve

        try:
            serve(home, private=True, on_ready=lambda: say("ready"))
        except SandyardError as error:
            say(to_json(error.info()))
