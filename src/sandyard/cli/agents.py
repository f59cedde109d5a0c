"""`mcp` and `skill`."""

import os
import secrets
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from sandyard.cli.options import AllowOption, Group, option
from sandyard.cli.output import out, plain
from sandyard.model.errors import invalid
from sandyard.model.network import NetworkSetting
from sandyard.model.validation import duration_of, parse

top = Group("")
skill = Group("The skill that teaches an agent this command line.")

_TOKEN = "SANDYARD_MCP_TOKEN"


def _folders(given: list[str] | None) -> list[Path]:
    for name in given or []:
        if not os.path.isdir(os.path.expanduser(name)):
            raise invalid(f"there is no folder {name!r}; make it, or give its whole path")
    return [Path(name).expanduser().resolve() for name in given or []]


@top.action("mcp", "sandyard mcp", "sandyard mcp --allow package-indexes --write .", "sandyard mcp --listen :8710")
def mcp(
    network: Annotated[str | None, typer.Option(metavar="MODE", help="open lets sandboxes reach any host.")] = None,
    allow: AllowOption = None,
    read: Annotated[list[str] | None, option("FOLDER", "Let tools upload from this folder.", "--read")] = None,
    write: Annotated[list[str] | None, option("FOLDER", "And also download to this one.", "--write")] = None,
    image: Annotated[list[str] | None, option("NAME", "Let tools use this image.", "--image")] = None,
    sandbox: Annotated[list[str] | None, option("SANDBOX", "Let tools use one that exists.", "--sandbox")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Accept what billable backends cost, for every create.")] = False,
    ttl: Annotated[str, typer.Option(metavar="DURATION", help="How long a sandbox lives after its last use.")] = "30m",
    max_sandboxes: Annotated[int, typer.Option(metavar="N", min=0, max=100, help="How many at a time.")] = 8,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help=f"Serve HTTP, to whoever has {_TOKEN}, and not stdio.")
    ] = None,
) -> None:
    """Serve sandboxes to an agent over MCP. Its tools can do only what these options allow."""
    try:
        from sandyard.integrations.mcp.grants import Grants, image_named
        from sandyard.integrations.mcp.serving import serve
    except ModuleNotFoundError as error:
        message = f"`sandyard mcp` needs {error.name}; install it with: pip install 'sandyard[mcp]'"
        raise invalid(message, "missing_extra") from None
    import anyio

    from sandyard.addresses import listening_socket, url_of

    reach = parse(NetworkSetting, {"mode": network or (None if allow else "none"), "allow": allow or []})
    images = [str(image_named(name)) for name in image or []]
    folders = _folders(read), _folders(write)
    grants = Grants(reach, duration_of(ttl, "--ttl"), max_sandboxes, yes, *folders, images, sandbox or [])
    http = None
    if listen is not None:
        if 0 < len(given := os.environ.get(_TOKEN, "").strip()) < 16:
            raise invalid(f"{_TOKEN} must have at least 16 characters; unset it to get a random one")
        http = listening_socket(listen), given or secrets.token_urlsafe(32)
        token = f"the token in {_TOKEN}" if given else f"the bearer token {http[1]}"
        print(f"sandyard: MCP is at {url_of(http[0])}/mcp, for {token}", file=sys.stderr, flush=True)
    anyio.run(serve, grants, http)


class Agent(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"


@skill.action("install", "sandyard skill install", "sandyard skill install --agent codex --project")
def install(
    agent: Annotated[Agent, typer.Option(help="Whose folder of skills.")] = Agent.CLAUDE,
    project: Annotated[bool, typer.Option("--project", help="In the current folder, and not your home.")] = False,
    to: Annotated[str | None, typer.Option(metavar="FOLDER", help="Any other agent's folder of skills.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace pages that have been changed.")] = False,
) -> None:
    """Put it in place, or bring it up to date."""
    from sandyard.integrations import skill as shipped

    usual = (Path() if project else Path.home()) / shipped.FOLDERS[agent]
    folder = shipped.install((Path(to).expanduser() if to else usual).absolute(), force=force)
    out.done({"path": str(folder)}, lambda: print(plain(str(folder))))
