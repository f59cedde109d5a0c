"""`secret`."""

from typing import Annotated

import typer

from sandyard.cli.options import Group, RequestId, client
from sandyard.cli.output import out, table
from sandyard.model.errors import invalid

group = Group("Secrets, which are stored encrypted and never shown again.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Such as GITHUB_TOKEN.")]


@group.action(
    "set",
    "sandyard secret set DB_PASSWORD",
    "sandyard secret set DEPLOY_KEY --from-file ~/.ssh/deploy",
    "sandyard secret set GITHUB --from-env GH_TOKEN --host api.github.com",
)
def set_(
    name: Name,
    extra: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    from_env: Annotated[str | None, typer.Option(metavar="VARIABLE", help="Default: the one called NAME.")] = None,
    from_file: Annotated[str | None, typer.Option(metavar="FILE", help="- is stdin.")] = None,
    host: Annotated[
        str | None,
        typer.Option("--host", metavar="HOST", help="Broker it: send it only there, and never into a sandbox."),
    ] = None,
    header: Annotated[str | None, typer.Option(metavar="TEXT", help="Default: 'Authorization: Bearer {}'.")] = None,
    request_id: RequestId = None,
) -> None:
    """Store the value of a variable or a file. A value is never an argument, where others could see it."""
    if extra:
        raise invalid("a secret's value is never an argument; use --from-env VARIABLE or --from-file FILE")
    file = "/dev/stdin" if from_file == "-" else from_file
    made = client().secrets.set(
        name, from_env=from_env, from_file=file, host=host, header=header, request_id=out.request_id(request_id)
    )
    where = f"calls {made.url}" if made.host else f"reads /run/secrets/{made.name}"
    out.done(made, lambda: print(f"{made.name} is set; a sandbox with --secret {made.name} {where}"))


@group.action("list", "sandyard secret list")
def list_() -> None:
    """List them, without their values."""
    items = client().secrets.list()
    rows = [(each.name, each.host, each.header, each.set_by, each.set_at) for each in items]
    out.done({"items": items}, lambda: table(("SECRET", "BROKERED TO", "HEADER", "SET BY", "SET"), rows))


@group.action("delete", "sandyard secret delete DB_PASSWORD")
def delete(name: Name, request_id: RequestId = None) -> None:
    """Delete one. A sandbox that has it as a file keeps that until it is stopped."""
    gone = client().secrets.delete(name, request_id=out.request_id(request_id))
    out.done(gone, lambda: print(f"{gone.name} deleted"))
