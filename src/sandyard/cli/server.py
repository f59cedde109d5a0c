"""The `doctor`, `serve` and `server` commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

from sandyard import Client
from sandyard.cli.options import Group, RequestId, client, command, connect
from sandyard.cli.output import out, plain, styled
from sandyard.cli.parser import Argument, Option
from sandyard.cli.prompts import Yes, confirm_deletion
from sandyard.client.diagnosis import unreachable
from sandyard.client.private_server import is_listening
from sandyard.home import Home
from sandyard.model.capabilities import Diagnosis, ServerStatus
from sandyard.model.errors import SandyardError, invalid

group = Group("The private server, which starts by itself and exits when idle.")


def _show_diagnosis(diagnosis: Diagnosis, verdict: str) -> None:
    width = max(len(check.name) for check in diagnosis.checks)
    for check in diagnosis.checks:
        word, colour = ("ok", "green") if check.ok else ("FAIL", "red") if check.required else ("warn", "yellow")
        print(f"{styled(word.ljust(4), colour)}  {check.name:{width}}  {plain(check.detail)}")
        if check.remedy:
            print(f"      to fix it:  {plain(check.remedy)}")
        if check.mended_by:
            print(f"      who can:    {plain(check.mended_by)}")
    print(f"\n{verdict}")


@command("sandyard doctor", "sandyard doctor --sandbox dev --target https://example.org")
def doctor(
    sandbox: Annotated[str | None, Option("SANDBOX", "Try --target from within it.")] = None,
    target: Annotated[str | None, Option("URL", "A URL, or HOST:PORT.")] = None,
) -> None:
    """Check what really works here. Exits 0 whenever it ran; `ready` has the answer."""
    if (sandbox is None) != (target is None):
        raise invalid("give --sandbox and --target together")
    if sandbox is not None and target is not None:
        found = connect(sandbox).network.probe(target)
        layer = None if found.ready else found.checks[-1].name
        verdict = f"It fails at {layer.upper()}." if layer else "It can be reached."
        out.done({**dict(found), "failed_layer": layer}, lambda _: _show_diagnosis(found, verdict))
        return
    try:
        diagnosis = client().doctor()
    except SandyardError as error:
        diagnosis = unreachable(error)
    verdict = "Ready: sandboxes work here." if diagnosis.ready else "Not ready: fix what failed, and run this again."
    out.done(diagnosis, lambda _: _show_diagnosis(diagnosis, verdict))


@contextmanager
def _replacing_private_server(home: Home) -> Iterator[Callable[[], None]]:
    """Stop the private server, and keep clients from starting another until the yielded function is called."""
    import filelock

    home.create()
    lock = filelock.FileLock(home.start_lock, mode=0o600)
    with Client(home=home.path) as own:
        while lock.acquire() and is_listening(home):
            lock.release()
            if not own.server_status().private:
                break
            own.stop_server()
    try:
        yield lock.release
    finally:
        lock.release()


@command(
    "sandyard serve --listen 127.0.0.1:8700",
    "sandyard serve --listen 0.0.0.0:8700 --tls-cert cert.pem --tls-key key.pem",
    "sandyard serve --listen 0.0.0.0:8700 --database postgresql://sandyard@db.internal/sandyard",
)
def serve(
    listen: Annotated[str | None, Option("HOST:PORT", "Also answer here, where every call needs a key.")] = None,
    tls_cert: Annotated[str | None, Option("FILE", "The certificate and its chain, as PEM.")] = None,
    tls_key: Annotated[str | None, Option("FILE", "Its private key, as PEM.")] = None,
    database: Annotated[
        str | None, Option("URL", "PostgreSQL, which several servers can share.", variable="SANDYARD_DATABASE")
    ] = None,
    advertise: Annotated[str | None, Option("HOST", "The name under which others reach this very server.")] = None,
) -> None:
    """Run this home's server in the foreground, until it is stopped. It takes over from a private one."""
    from sandyard.server.daemon.main import prepare
    from sandyard.server.daemon.main import serve as run_server

    home = Home.locate()
    listener = prepare(home, listen, tls_cert, tls_key, advertise, database)
    with _replacing_private_server(home) as on_ready:
        run_server(home, listener, database, private=False, on_ready=on_ready)
    out.done(ServerStatus(running=False))


def _show_status(status: ServerStatus) -> None:
    live = f"{status.live_sandboxes} live {'sandbox' if status.live_sandboxes == 1 else 'sandboxes'}"
    if status.running:
        process = f" as process {status.pid}" if status.pid else ""
        home = f", in {plain(status.home)}" if status.home else ""
        url = f", at {status.url}" if status.url else ""
        print(f"running{process}, version {status.version}, with {live}{home}{url}")
        for node in status.nodes:
            standing = "this one" if node.node_id == status.node_id else "up" if node.alive else "down"
            print(plain(f"  {node.node_id}  {node.name}  {standing}, version {node.version}, serves {node.sandboxes}"))
    elif status.pid:
        print(f"stopped; {live} will end at the ttl" if status.live_sandboxes else "stopped")
    else:
        print("not running")


@group.command("status", "sandyard server status")
def status() -> None:
    """Say whether the server runs. Does not start it."""
    out.done(client().server_status(), _show_status)


@group.command("start", "sandyard server start")
def start() -> None:
    """Start the server now, unless it runs already."""
    out.done(client().server_status(start=True), _show_status)


@group.command("stop", "sandyard server stop")
def stop() -> None:
    """Stop the server. Sandboxes live on until their ttl, and the next command starts it again."""
    out.done(client().stop_server(), _show_status)


@group.command("forget", "sandyard server forget worker-3:8700 --yes")
def forget(
    node: Annotated[str, Argument("NODE", "Its name or ID, from `sandyard server status`.")],
    yes: Yes = False,
    request_id: RequestId = None,
) -> None:
    """Remove another server of a shared database, whose machine is gone for good."""
    what = f"the node {node}, with the sandboxes and volumes that are bound to it"
    confirm_deletion(what, yes=yes, words=["server", "forget", node])
    out.done(client().forget_node(node, request_id=out.request_id(request_id)), f"{plain(node)} is forgotten")
