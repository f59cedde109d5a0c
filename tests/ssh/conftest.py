import secrets

import pytest

from sandyard.backends.contract import Installation
from sandyard.backends.ssh.driver import SshDriver
from sandyard.backends.ssh.options import SshOptions
from sandyard.model.validation import parse
from support.harness import installation
from support.sshd import running_machine, wire_to


@pytest.fixture(autouse=True)
def user_home(scratch, monkeypatch):
    """No test may find this machine's own keys, config or agent."""
    (home := scratch / "user").mkdir()
    (home / ".ssh").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return home


@pytest.fixture(scope="session")
def running(session_scratch):
    with running_machine(session_scratch / "machine") as made:
        yield made


@pytest.fixture
def machine(running):
    """Every test must leave nothing of its sandboxes there."""
    yield running
    assert running.leftovers() == []


@pytest.fixture
def wire(machine):
    with wire_to(machine.port) as made:
        yield made


@pytest.fixture
def own(user_home, wire, scratch):
    """It is closed before the wire is."""
    with installation(scratch / "home") as made:
        yield made


@pytest.fixture
async def driver_for(machine, scratch):
    """Makes drivers of one installation, as several servers would, with no server around them."""
    made, installed = [], Installation(secrets.token_hex(8), scratch / "unused", scratch / "blobs")

    def make(**keys):
        stated = {key: value for key, value in machine.keys(**keys).items() if value is not None}
        made.append(SshDriver(installed, parse(SshOptions, stated)))
        return made[-1]

    yield make
    for driver in made:
        await driver.close()
    assert not installed.folder.exists()
