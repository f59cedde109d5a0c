"""The `network` and `port` commands."""

import re
import socket
import struct
import threading
from contextlib import suppress
from typing import Annotated

from sandyard import Sandbox
from sandyard.cli.options import AllowOption, DenyOption, Group, RequestId, SandboxArgument, connect
from sandyard.cli.output import out
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.cli.peers import is_from_this_user
from sandyard.client._sync.network import Tunnel
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.units import MIB

network = Group("What a sandbox can reach.")
ports = Group("Reach a server that listens on a sandbox's loopback.")

PortArgument = Annotated[int, Argument("PORT", "In the sandbox.", minimum=1, maximum=65535)]


def _show(info: SandboxInfo) -> None:
    out.done(info, " ".join([info.id, info.network, *info.allow, *(f"-{each}" for each in info.deny)]))


@network.command("set", "sandyard network set dev --allow package-indexes", "sandyard network set dev none")
def set_(
    sandbox: SandboxArgument,
    mode: Annotated[str | None, Argument("[MODE]", "none, restricted or open.")] = None,
    allow: AllowOption = None,
    deny: DenyOption = None,
    request_id: RequestId = None,
) -> None:
    """Replace what a sandbox can reach. Connections that are no longer allowed are cut."""
    if not (mode or allow):
        raise invalid("give a mode (none, restricted or open), or --allow HOST")
    _show(connect(sandbox).network.set(mode, allow or (), deny=deny or (), request_id=out.request_id(request_id)))


@network.command("show", "sandyard network show dev")
def show(sandbox: SandboxArgument) -> None:
    """Show a sandbox's network mode, and what is allowed."""
    _show(connect(sandbox).latest)


@ports.command("expose", "sandyard port expose dev 3000", "sandyard port expose dev 3000 --ttl 10m --public")
def expose(
    sandbox: SandboxArgument,
    port: PortArgument,
    ttl: Annotated[str, Option("DURATION", "How long the URL works.")] = "1h",
    public: Annotated[bool, Flag("Need no token.")] = False,
    request_id: RequestId = None,
) -> None:
    """Print a URL for HTTP and WebSockets. An earlier one for that port stops working."""
    made = connect(sandbox).ports.expose(port, ttl=ttl, public=public, request_id=out.request_id(request_id))
    out.done(made, made.url)


@ports.command("list", "sandyard port list dev")
def list_(sandbox: SandboxArgument) -> None:
    """List a sandbox's previews."""
    items = connect(sandbox).ports.list()
    rows = [(each.port, "public" if each.public else "private", each.expires_at, each.url) for each in items]
    out.listed(items, ("PORT", "ACCESS", "EXPIRES", "URL"), rows)


@ports.command("close", "sandyard port close dev 3000")
def close(sandbox: SandboxArgument, port: PortArgument, request_id: RequestId = None) -> None:
    """Revoke a preview's URL, and cut its connections."""
    out.done(connect(sandbox).ports.close(port, request_id=out.request_id(request_id)), f"port {port} has no preview")


def _send_all(client: socket.socket, tunnel: Tunnel) -> None:
    with suppress(SandyardError):  # the reader is told too
        with suppress(OSError):
            while data := client.recv(MIB):
                tunnel.write(data)
        tunnel.finish()


def _reset(client: socket.socket) -> None:
    """Keep the client from taking the close that follows for a proper end."""
    with suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.shutdown(socket.SHUT_RD)


def _relay(box: Sandbox, port: int, client: socket.socket, any_user: bool) -> None:
    with client:
        if not (any_user or is_from_this_user(client)):
            out.say("refused a connection that no process of this user holds; --any-user accepts every one")
            _reset(client)
            return
        try:
            with box.ports.connect(port) as tunnel:
                sender = threading.Thread(target=_send_all, args=(client, tunnel), daemon=True)
                sender.start()
                while data := tunnel.read():
                    client.sendall(data)
                client.shutdown(socket.SHUT_WR)
                sender.join()
        except (SandyardError, OSError) as error:
            if isinstance(error, SandyardError):
                out.say(error.message)
            _reset(client)


@ports.command("forward", "sandyard port forward dev 5432", "sandyard port forward dev 15432:5432")
def forward(
    sandbox: SandboxArgument,
    mapping: Annotated[str, Argument("[LOCAL:]PORT", "A LOCAL of 0 is any free one.")],
    any_user: Annotated[bool, Flag("Also serve this machine's other users.")] = False,
) -> None:
    """Carry plain TCP from this machine's loopback into a sandbox, until Ctrl-C or the sandbox's end."""
    numbers = mapping.split(":")
    if not re.fullmatch(r"([0-9]{1,5}:)?[1-9][0-9]{0,4}", mapping) or max(map(int, numbers)) > 65535:
        raise invalid(f"{mapping[:40]!r} is not a port; write 5432, or 15432:5432 for another one here")
    box = connect(sandbox)
    local, port = int(numbers[0]), int(numbers[-1])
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
                threading.Thread(target=_relay, args=(box, port, listener.accept()[0], any_user), daemon=True).start()
        raise box.latest.unusable()
    out.interrupted_by = 0  # that is how it is meant to end
    out.done({"sandbox_id": box.id, "port": port})
