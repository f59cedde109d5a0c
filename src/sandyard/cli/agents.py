"""The `mcp` and `skill` commands."""

import os
import secrets
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from sandyard.cli.options import AllowOption, Group, command
from sandyard.cli.output import out, plain
from sandyard.cli.parser import Flag, Option
from sandyard.model.errors import invalid
from sandyard.model.network import NetworkSetting
from sandyard.model.validation import duration_of, parse

skill = Group("The skill that teaches an agent this command line.")

_TOKEN = "SANDYARD_MCP_TOKEN"


def _folders(given: list[str] | None) -> list[Path]:
    for name in given or []:
        if not os.path.isdir(os.path.expanduser(name)):
            raise invalid(f"there is no folder {name!r}; make it, or give its whole path")
    return [Path(name).expanduser().resolve() for name in given or []]


@command("sandyard mcp", "sandyard mcp --allow package-indexes --write .", "sandyard mcp --listen :8710")
def mcp(
    network: Annotated[str | None, Option("MODE", "open lets sandboxes reach any host.")] = None,
    allow: AllowOption = None,
    read: Annotated[list[str] | None, Option("FOLDER", "Let tools upload from this folder.")] = None,
    write: Annotated[list[str] | None, Option("FOLDER", "And also download to this one.")] = None,
    image: Annotated[list[str] | None, Option("NAME", "Let tools use this image.")] = None,
    sandbox: Annotated[list[str] | None, Option("SANDBOX", "Let tools use one that exists.")] = None,
    yes: Annotated[bool, Flag("Accept what billable backends cost, for every create.")] = False,
    ttl: Annotated[str, Option("DURATION", "How long a sandbox lives after its last use.")] = "30m",
    max_sandboxes: Annotated[int, Option("N", "How many at a time.", minimum=0, maximum=100)] = 8,
    listen: Annotated[str | None, Option("HOST:PORT", f"Serve HTTP, to whoever has {_TOKEN}, and not stdio.")] = None,
    origin: Annotated[list[str] | None, Option("URL", "Accept HTTP calls with this Origin.")] = None,
) -> None:
    """Serve sandboxes to an agent over MCP. Its tools can do only what these options allow."""
    try:
        from sandyard.integrations.mcp.grants import Grants, image_named
        from sandyard.integrations.mcp.listener import Listener, parse_origin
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
    origins = [parse_origin(each) for each in origin or []]
    listener = None
    if origins and listen is None:
        raise invalid("--origin is only for HTTP; add --listen HOST:PORT")
    if listen is not None:
        if 0 < len(given := os.environ.get(_TOKEN, "").strip()) < 16:
            raise invalid(f"{_TOKEN} must have at least 16 characters; unset it to get a random one")
        listening = listening_socket(listen)
        token = given or secrets.token_urlsafe(32)
        listener = Listener(listening, token, origins)
        named = f"the token in {_TOKEN}" if given else f"the bearer token {token}"
        print(f"sandyard: MCP is at {url_of(listening)}/mcp, for {named}", file=sys.stderr, flush=True)
    anyio.run(serve, grants, listener)


class Agent(StrEnum):
    CLAUDE = "claude"
    CODEX = "codex"


@skill.command("install", "sandyard skill install", "sandyard skill install --agent codex --project")
def install(
    agent: Annotated[Agent, Option("", "Whose folder of skills.")] = Agent.CLAUDE,
    project: Annotated[bool, Flag("In the current folder, and not your home.")] = False,
    to: Annotated[str | None, Option("FOLDER", "Any other agent's folder of skills.")] = None,
    force: Annotated[bool, Flag("Replace pages that have been changed.")] = False,
) -> None:
    """Install the skill, or bring it up to date."""
    from sandyard.integrations import skill as shipped

    usual = (Path() if project else Path.home()) / shipped.FOLDERS[agent]
    folder = shipped.install((Path(to).expanduser() if to else usual).absolute(), force=force)
    out.done({"path": str(folder)}, plain(str(folder)))
