"""For the checks in tests/integrations/checks, which have a process to themselves."""

import runpy
import sys

import pytest

from support.harness import REPO

EXAMPLES = REPO / "examples/frameworks"


def example(name):
    return runpy.run_path(str(EXAMPLES / name))["add_up"]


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
