"""`doctor`, `serve` and `server`."""

import typer

from sandyard.cli.options import Group, client
from sandyard.cli.output import out, plain
from sandyard.home import Home
from sandyard.model.capabilities import Diagnosis, ServerStatus
from sandyard.model.errors import SandyardError

top = Group("")
group = Group("The private server, which starts by itself and exits when idle.")


def _show_diagnosis(diagnosis: Diagnosis) -> None:
    width = max(len(check.name) for check in diagnosis.checks)
    for check in diagnosis.checks:
        word, colour = ("ok", "green") if check.ok else ("FAIL", "red") if check.required else ("warn", "yellow")
        typer.echo(f"{typer.style(word.ljust(4), fg=colour)}  {check.name:{width}}  {plain(check.detail)}")
        if check.remedy:
            typer.echo(f"      to fix it:  {plain(check.remedy)}")
    typer.echo(
        "\nReady: sandboxes work here." if diagnosis.ready else "\nNot ready: fix what failed, and run this again."
    )


@top.action("doctor", "sandyard doctor", "sandyard doctor -o json | jq .data.ready")
def doctor() -> None:
    """Check what really works here. Exits 0 whenever it ran; `ready` has the answer."""
    from sandyard.client._sync.doctor import unready

    try:
        diagnosis = client().doctor()
    except SandyardError as error:
        diagnosis = unready(error)
    out.done(diagnosis, lambda: _show_diagnosis(diagnosis))


@top.action("serve", "sandyard serve")
def serve() -> None:
    """Run this home's server in the foreground, until it is stopped."""
    from sandyard.server.main import serve

    serve(Home.locate(), private=False, on_ready=lambda: None)
    out.done(ServerStatus(running=False))


def _show_status(status: ServerStatus) -> None:
    live = f"{status.live_sandboxes} live sandbox{'es' * (status.live_sandboxes != 1)}"
    if status.running:
        print(f"running as process {status.pid}, version {status.version}, with {live}, in {plain(status.home)}")
    elif status.pid:
        print(f"stopped; {live} will end at the ttl" if status.live_sandboxes else "stopped")
    else:
        print("not running")


@group.action("status", "sandyard server status")
def status() -> None:
    """Say whether the server runs. Does not start it."""
    found = client().server_status()
    out.done(found, lambda: _show_status(found))


@group.action("start", "sandyard server start")
def start() -> None:
    """Start the server now, unless it runs already."""
    found = client().server_status(start=True)
    out.done(found, lambda: _show_status(found))


@group.action("stop", "sandyard server stop")
def stop() -> None:
    """Stop the server. Sandboxes live on until their ttl, and the next command starts it again."""
    found = client().stop_server()
    out.done(found, lambda: _show_status(found))
