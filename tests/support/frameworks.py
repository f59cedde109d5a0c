"""For the checks in tests/integrations/checks, which have a process to themselves."""

import runpy
import sys
from contextlib import suppress

import psutil
import pytest

from sandyard.testing.target import eventually
from support.harness import REPO

EXAMPLES = REPO / "examples/frameworks"


def example(name):
    return runpy.run_path(str(EXAMPLES / name))["add_up"]


def kill_sandbox(installation, box):
    """Kills it behind the server's back, and returns once the server has noticed."""
    launcher = installation.launcher_of(box)
    for process in [*launcher.children(), launcher]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not installation.client.connect(box.id).latest.usable)


@pytest.fixture(scope="session", autouse=True)
def only_loopback():
    """Stops a framework that would call home, and fails the run even if it swallows the error."""
    strays = []

    def watch(event, arguments):
        if event == "socket.getaddrinfo":
            host = arguments[0]
        elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
            host = arguments[1][0]
        else:
            return
        if host not in (None, "127.0.0.1", b"127.0.0.1", "::1", "localhost"):
            strays.append(host)
            raise OSError(f"{host} is not loopback")

    sys.addaudithook(watch)
    yield
    assert not strays
