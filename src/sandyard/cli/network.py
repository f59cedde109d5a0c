"""`network` and `port`."""

import re
import socket
import struct
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from sandyard.cli.options import AllowOption, DenyOption, Group, RequestId, SandboxArgument, connect
from sandyard.cli.output import out, table
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.units import MIB

if TYPE_CHECKING:
    from sandyard import Sandbox
    from sandyard.client._sync.network import Tunnel

network = Group("What a sandbox can reach.")
ports = Group("Reach a server that listens on a sandbox's loopback.")

PortArgument = Annotated[int, typer.Argument(metavar="PORT", min=1, max=65535, help="In the sandbox.")]


def _show(info: SandboxInfo) -> None:
    out.done(info, lambda: print(" ".join([info.id, info.network, *info.allow, *(f"-{each}" for each in info.deny)])))


@network.action("set", "sandyard network set dev --allow package-indexes", "sandyard network set dev none")
def set_(
    sandbox: SandboxArgument,
    mode: Annotated[str | None, typer.Argument(metavar="[MODE]", help="none, restricted or open.")] = None,
    allow: AllowOption = None,
    deny: DenyOption = None,
    request_id: RequestId = None,
) -> None:
    """Replace what it can reach. Connections that are no longer allowed are cut."""
    if not (mode or allow):
        raise invalid("give a mode (none, restricted or open), or --allow HOST")
    _show(connect(sandbox).network.set(mode, allow or (), deny=deny or (), request_id=out.request_id(request_id)))


@network.action("show", "sandyard network show dev")
def show(sandbox: SandboxArgument) -> None:
    """Show its mode, and what is allowed."""
    _show(connect(sandbox).latest)


@ports.action("expose", "sandyard port expose dev 3000", "sandyard port expose dev 3000 --ttl 10m --public")
def expose(
    sandbox: SandboxArgument,
    port: PortArgument,
    ttl: Annotated[str, typer.Option(metavar="DURATION", help="How long the URL works.")] = "1h",
    public: Annotated[bool, typer.Option("--public", help="Need no token.")] = False,
    request_id: RequestId = None,
) -> None:
    """Print a URL for HTTP and WebSockets. An earlier one for that port stops working."""
    made = connect(sandbox).ports.expose(port, ttl=ttl, public=public, request_id=out.request_id(request_id))
    out.done(made, lambda: print(made.url))


@ports.action("list", "sandyard port list dev")
def list_(sandbox: SandboxArgument) -> None:
    """List its previews."""
    items = connect(sandbox).ports.list()
    rows = [(each.port, "public" if each.public else "private", each.expires_at, each.url) for each in items]
    out.done({"items": items}, lambda: table(("PORT", "ACCESS", "EXPIRES", "URL"), rows))


@ports.action("close", "sandyard port close dev 3000")
def close(sandbox: SandboxArgument, port: PortArgument, request_id: RequestId = None) -> None:
    """Revoke a preview's URL, and cut its connections."""
    closed = connect(sandbox).ports.close(port, request_id=out.request_id(request_id))
    out.done(closed, lambda: print(f"port {port} has no preview"))


def _send_all(client: socket.socket, tunnel: "Tunnel") -> None:
    with suppress(SandyardError):  # the reader is told too
        with suppress(OSError):
            while data := client.recv(MIB):
                tunnel.write(data)
        tunnel.finish()


def _carry(box: "Sandbox", port: int, client: socket.socket) -> None:
    with client:
        try:
            with box.ports.connect(port) as tunnel:
                (sender := threading.Thread(target=_send_all, args=(client, tunnel), daemon=True)).start()
                while data := tunnel.read():
                    client.sendall(data)
                client.shutdown(socket.SHUT_WR)
                sender.join()
        except (SandyardError, OSError) as error:
            if isinstance(error, SandyardError):
                out.say(error.message)
            with suppress(OSError):  # a reset, so that the client cannot take this for a proper end
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.shutdown(socket.SHUT_RD)


@ports.action("forward", "sandyard port forward dev 5432", "sandyard port forward dev 15432:5432")
def forward(
    sandbox: SandboxArgument,
    mapping: Annotated[str, typer.Argument(metavar="[LOCAL:]PORT", help="A LOCAL of 0 is any free one.")],
) -> None:
    """Carry plain TCP from this machine's loopback into a sandbox, until Ctrl-C or the sandbox's end."""
    numbers = mapping.split(":")
    if not re.fullmatch(r"([0-9]{1,5}:)?[1-9][0-9]{0,4}", mapping) or max(map(int, numbers)) > 65535:
        raise invalid(f"{mapping[:40]!r} is not a port; write 5432, or 15432:5432 for another one here")
    box, local, port = connect(sandbox), int(numbers[0]), int(numbers[-1])
    try:
        listener = socket.create_server(("127.0.0.1", local))
    except OSError as error:
        message = f"cannot listen on port {local} ({error.strerror}); choose another, as in 0:{port}"
        raise SandyardError(ErrorCode.UNAVAILABLE, "listen", message) from None
    with listener, suppress(KeyboardInterrupt):
        listener.settimeout(5)
        if box.latest.state.up:
            out.say(f"forwarding 127.0.0.1:{listener.getsockname()[1]} to port {port} of {box.id}")
        while box.info().state.up:
            with suppress(TimeoutError):
                threading.Thread(target=_carry, args=(box, port, listener.accept()[0]), daemon=True).start()
        raise box.latest.unusable()
    out.interrupted_by = 0  # that is how it is meant to end
    out.done({"sandbox_id": box.id, "port": port})
