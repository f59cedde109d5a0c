"""`doctor`, `serve` and `server`."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from sandyard.cli.asking import confirm_deletion
from sandyard.cli.options import Group, RequestId, Yes, client, connect
from sandyard.cli.output import out, plain
from sandyard.home import Home
from sandyard.model.capabilities import Diagnosis, ServerStatus
from sandyard.model.errors import SandyardError, invalid

top = Group("")
group = Group("The private server, which starts by itself and exits when idle.")


def _show_diagnosis(diagnosis: Diagnosis, verdict: str) -> None:
    width = max(len(check.name) for check in diagnosis.checks)
    for check in diagnosis.checks:
        word, colour = ("ok", "green") if check.ok else ("FAIL", "red") if check.required else ("warn", "yellow")
        typer.echo(f"{typer.style(word.ljust(4), fg=colour)}  {check.name:{width}}  {plain(check.detail)}")
        if check.remedy:
            typer.echo(f"      to fix it:  {plain(check.remedy)}")
        if check.mended_by:
            typer.echo(f"      who can:    {plain(check.mended_by)}")
    typer.echo(f"\n{verdict}")


@top.action("doctor", "sandyard doctor", "sandyard doctor --sandbox dev --target https://example.org")
def doctor(
    sandbox: Annotated[
        str | None, typer.Option("--sandbox", metavar="SANDBOX", help="Try --target from within it.")
    ] = None,
    target: Annotated[str | None, typer.Option(metavar="URL", help="A URL, or HOST:PORT.")] = None,
) -> None:
    """Check what really works here. Exits 0 whenever it ran; `ready` has the answer."""
    if (sandbox is None) != (target is None):
        raise invalid("give --sandbox and --target together")
    if sandbox is not None and target is not None:
        found = connect(sandbox).network.probe(target)
        layer = None if found.ready else found.checks[-1].name
        verdict = f"It fails at {layer.upper()}." if layer else "It can be reached."
        out.done({**dict(found), "failed_layer": layer}, lambda: _show_diagnosis(found, verdict))
        return
    from sandyard.client._sync.doctor import unready

    try:
        diagnosis = client().doctor()
    except SandyardError as error:
        diagnosis = unready(error)
    verdict = "Ready: sandboxes work here." if diagnosis.ready else "Not ready: fix what failed, and run this again."
    out.done(diagnosis, lambda: _show_diagnosis(diagnosis, verdict))


@contextmanager
def _in_place_of_private(home: Home) -> Iterator[Callable[[], None]]:
    """Stops the private server, and keeps clients from starting another until what this gives is called."""
    import filelock

    from sandyard import Client
    from sandyard.client.private_server import answers

    home.create()
    lock = filelock.FileLock(home.start_lock, mode=0o600)
    with Client(home=home.path) as own:
        while lock.acquire() and answers(home):
            lock.release()
            if not own.server_status().private:
                break
            own.stop_server()
    try:
        yield lock.release
    finally:
        lock.release()


@top.action(
    "serve",
    "sandyard serve --listen 127.0.0.1:8700",
    "sandyard serve --listen 0.0.0.0:8700 --tls-cert cert.pem --tls-key key.pem",
    "sandyard serve --listen 0.0.0.0:8700 --database postgresql://sandyard@db.internal/sandyard",
)
def serve(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Also answer here, where every call needs a key.")
    ] = None,
    tls_cert: Annotated[str | None, typer.Option(metavar="FILE", help="The certificate and its chain, as PEM.")] = None,
    tls_key: Annotated[str | None, typer.Option(metavar="FILE", help="Its private key, as PEM.")] = None,
    database: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="SANDYARD_DATABASE", help="PostgreSQL, which several servers can share."),
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST", help="The name under which others reach this very server.")
    ] = None,
) -> None:
    """Run this home's server in the foreground, until it is stopped. It takes over from a private one."""
    from sandyard.server.main import prepare, serve

    listener = prepare(home := Home.locate(), listen, tls_cert, tls_key, advertise, database)
    with _in_place_of_private(home) as on_ready:
        serve(home, listener, database, private=False, on_ready=on_ready)
    out.done(ServerStatus(running=False))


def _show_status(status: ServerStatus) -> None:
    live = f"{status.live_sandboxes} live sandbox{'es' * (status.live_sandboxes != 1)}"
    if status.running:
        process, home = f" as process {status.pid}" * bool(status.pid), f", in {plain(status.home)}" * bool(status.home)
        print(f"running{process}, version {status.version}, with {live}{home}{f', at {status.url}' * bool(status.url)}")
        for node in status.nodes:
            standing = "this one" if node.node_id == status.node_id else "up" if node.alive else "down"
            print(plain(f"  {node.node_id}  {node.name}  {standing}, version {node.version}, serves {node.sandboxes}"))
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


@group.action("forget", "sandyard server forget worker-3:8700 --yes")
def forget(
    node: Annotated[str, typer.Argument(metavar="NODE", help="Its name or ID, from `sandyard server status`.")],
    yes: Yes = False,
    request_id: RequestId = None,
) -> None:
    """Give up another server of a shared database, whose machine is gone for good."""
    if not yes:
        what = f"the node {node}, with the sandboxes and volumes that are bound to it"
        confirm_deletion(what, shlex.join(["sandyard", "server", "forget", node]))
    out.done(
        client().forget_node(node, request_id=out.request_id(request_id)), lambda: print(f"{plain(node)} is forgotten")
    )
