"""Forwards a stack's published ports, in this process or in one that outlasts it."""

import subprocess
import sys
from contextlib import closing, suppress

from sandyard import Client, Stack
from sandyard.cli.options import transport
from sandyard.cli.output import out
from sandyard.client._sync.forwards import Forwards, listen
from sandyard.model.errors import invalid
from sandyard.model.stack import StackInfo

_READY = "forwarding"


def _published(info: StackInfo) -> list[tuple[int, str, int]]:
    """Return each port of this machine, with the sandbox and the port that it leads to."""
    ports = ((port, each.sandbox.id) for each in info.services.values() for port in each.ports)
    return [(port.published, sandbox_id, port.target) for port, sandbox_id in ports if port.published]


def forward(client: Client, stack: Stack) -> None:
    """Forward until the stack ends or stops."""
    if not (ports := _published(stack.latest)):
        raise invalid(f"the stack {stack.id} publishes no port; for one of a service, use `sandyard port forward`")
    with closing(Forwards(transport().endpoint, out.say)) as forwards, suppress(KeyboardInterrupt):
        for published, sandbox_id, target in ports:
            forwards.add(listen(published, "the stack's ports may be forwarded already"), sandbox_id, target)
        out.say(f"{_READY} {', '.join(f'127.0.0.1:{published}' for published, _, _ in ports)}")
        for event in client.history(ports[0][1], follow=True, commands=False):
            if event.state and not (event.state.up or event.state.starting) and _is_over(stack):
                break
    out.interrupted_by = 0  # that is how it is meant to end
    out.done({"stack_id": stack.id})


def _is_over(stack: Stack) -> bool:
    info = stack.info()
    return not any(each.sandbox.state.up and each.sandbox.pending != "stop" for each in info.services.values())


def forward_in_background(info: StackInfo) -> None:
    """Start `compose forward` in a session of its own, and return once it listens."""
    if not _published(info):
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
