"""The options and fixtures of the checks that run in the emulated machine. ./set-ups says what each set-up expects."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from sandyard import Client
from sandyard.home import Home
from sandyard.model.capabilities import Check


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--ids", help="the ID mode that the driver should choose")
    parser.addoption("--parent", help="the cgroup that sandboxes should go below")


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, exitstatus: int) -> None:
    for log in (Home.locate().log, Path.home() / "service.log"):
        if exitstatus and log.exists():
            terminalreporter.section(str(log))
            terminalreporter.write(log.read_text())


@pytest.fixture(scope="session")
def client() -> Iterator[Client]:
    with Client(home=Home.locate().path, timeout=300) as client:
        yield client
        client.stop_server()


@pytest.fixture(scope="session")
def doctor(client: Client) -> dict[str, Check]:
    return {check.name: check for check in client.doctor().checks}


@pytest.fixture(scope="session")
def parent(pytestconfig: pytest.Config) -> Path:
    return Path("/sys/fs/cgroup", pytestconfig.getoption("parent"))
