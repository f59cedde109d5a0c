"""Forwards a stack's published ports, in this process or in one that outlasts it."""

import math
import subprocess
import sys
import time
from contextlib import closing, suppress

from sandyard.cli.options import transport
from sandyard.cli.output import out
from sandyard.client._sync.forwards import Forwards, listen
from sandyard.client._sync.history import history
from sandyard.client._sync.transport import Transport
from sandyard.client.endpoint import segment
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.stack import StackInfo

_READY = "forwarding"


def _published(info: StackInfo) -> list[tuple[int, str, int]]:
    """Return each port of this machine, with the sandbox and the port that it leads to."""
    ports = ((port, each.sandbox.id) for each in info.services.values() for port in each.ports)
    return [(port.published, sandbox_id, port.target) for port, sandbox_id in ports if port.published]


def forward(info: StackInfo) -> None:
    """Forward until the stack ends or stops."""
    if not (ports := _published(info)):
        raise invalid(f"the stack {info.id} publishes no port; for one of a service, use `sandyard port forward`")
    with closing(Forwards(transport().endpoint, out.say)) as forwards, suppress(KeyboardInterrupt):
        for published, sandbox_id, target in ports:
            forwards.add(listen(published, "the stack's ports may be forwarded already"), sandbox_id, target)
        out.say(f"{_READY} {', '.join(f'127.0.0.1:{published}' for published, _, _ in ports)}")
        _wait_while_up(info)
    out.interrupted_by = 0  # that is how it is meant to end
    out.done({"stack_id": info.id})


def _running(info: StackInfo) -> list[str]:
    sandboxes = (each.sandbox for each in info.services.values())
    return [each.id for each in sandboxes if each.state.up and each.pending != "stop"]


def _wait_while_up(info: StackInfo) -> None:
    """Follow the events of one running service after another. A server that somebody has stopped is not started."""
    watcher, path = Transport(transport().endpoint, starts_server=False), f"/stacks/{segment(info.id)}"
    over_by = math.inf
    while (running := _running(info)) and time.time() < over_by:
        try:
            for _ in history(watcher, running[0], None, commands=False, follow=True):
                info, over_by = watcher.call(StackInfo, "GET", path), math.inf
                if running[0] not in _running(info):
                    break
        except SandyardError as error:
            if not error.details.get("server_down"):
                raise
            ttl = max(each.sandbox.ttl or 0 for each in info.services.values())  # with no server, nothing renews that
            over_by = min(over_by, max(time.time() + ttl, info.expires_at.timestamp() if info.expires_at else 0))
            time.sleep(1)


def _is_served(port: int) -> bool:
    try:
        listen(port, "").close()
    except SandyardError:
        return True
    return False


def forward_in_background(info: StackInfo, *, may_be_forwarded: bool) -> None:
    """Start `compose forward` in a session of its own, and return once it listens."""
    if not (ports := _published(info)) or (may_be_forwarded and _is_served(ports[0][0])):
        return
    command = sys.executable, "-P", "-m", "sandyard", "compose", "forward", "--name", info.id
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE, cwd="/", start_new_session=True
    )
    assert process.stderr
    with process.stderr as report:
        said = report.readline().decode(errors="replace").removeprefix("sandyard: ").strip()
    process.returncode = 0  # it is meant to outlast us, so Python must not warn that it is still running
    if not said.startswith(_READY):
        out.note("ports", f"its ports are not forwarded: {said}; try `sandyard compose forward --name {info.id}`")
