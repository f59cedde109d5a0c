"""The `secret` commands."""

from typing import Annotated

from sandyard.cli.options import Group, RequestId, client
from sandyard.cli.output import out
from sandyard.cli.parser import Argument, Option
from sandyard.cli.prompts import Yes, confirm_deletion
from sandyard.model.errors import invalid

group = Group("Secrets, which are stored encrypted and never shown again.")

Name = Annotated[str, Argument("NAME", "Such as GITHUB_TOKEN.")]


@group.command(
    "set",
    "sandyard secret set DB_PASSWORD",
    "sandyard secret set DEPLOY_KEY --from-file ~/.ssh/deploy",
    "sandyard secret set GITHUB --from-env GH_TOKEN --host api.github.com",
)
def set_(
    name: Name,
    extra: Annotated[list[str] | None, Argument("", hidden=True)] = None,
    from_env: Annotated[str | None, Option("VARIABLE", "Default: the one called NAME.")] = None,
    from_file: Annotated[str | None, Option("FILE", "- is stdin.")] = None,
    host: Annotated[str | None, Option("HOST", "Broker it: send it only there, and never into a sandbox.")] = None,
    header: Annotated[str | None, Option("TEXT", "Default: 'Authorization: Bearer {}'.")] = None,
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
    out.done(made, f"{made.name} is set; a sandbox with --secret {made.name} {where}")


@group.command("list", "sandyard secret list")
def list_() -> None:
    """List the secrets, without their values."""
    items = client().secrets.list()
    rows = [(each.name, each.host, each.header, each.set_by, each.set_at) for each in items]
    out.listed(items, ("SECRET", "BROKERED TO", "HEADER", "SET BY", "SET"), rows)


@group.command("delete", "sandyard secret delete DB_PASSWORD")
def delete(name: Name, yes: Yes = False, request_id: RequestId = None) -> None:
    """Delete a secret. A sandbox that has it as a file keeps that until it is stopped."""
    if not yes and name in [each.name for each in client().secrets.list()]:  # any other word may be a value
        confirm_deletion(f"secret {name}, whose value cannot be read back", yes=yes)
    gone = client().secrets.delete(name, request_id=out.request_id(request_id))
    out.done(gone, f"{gone.name} deleted")
