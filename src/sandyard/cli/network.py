"""The `network` and `port` commands."""

import re
import time
from contextlib import closing, suppress
from typing import Annotated

from sandyard.cli.options import AllowOption, DenyOption, Group, RequestId, SandboxArgument, connect, transport
from sandyard.cli.output import out
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.client._sync.forwards import Forwards, listen
from sandyard.model.errors import invalid
from sandyard.model.sandbox import SandboxInfo

network = Group("What a sandbox can reach.")
ports = Group("Reach a server that listens on a sandbox's loopback.")

_LOOK_INTERVAL = 1  # seconds between looks at whether a forwarded sandbox has ended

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
    listener = listen(local, f"choose another, as in 0:{port}")
    with closing(Forwards(transport().endpoint, out.say, any_user=any_user)) as forwards, suppress(KeyboardInterrupt):
        forwards.add(listener, box.id, port)
        if box.latest.state.up:
            out.say(f"forwarding 127.0.0.1:{listener.getsockname()[1]} to port {port} of {box.id}")
        while box.info().state.up:
            time.sleep(_LOOK_INTERVAL)
        raise box.latest.unusable()
    out.interrupted_by = 0  # that is how it is meant to end
    out.done({"sandbox_id": box.id, "port": port})
