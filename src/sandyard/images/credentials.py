"""A registry's login, from Docker's credential file or the helper that it names."""

import asyncio
import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sandyard.home import docker_folder
from sandyard.model.image import DOCKER_HUB, ImageError

_HUB_KEY = "https://index.docker.io/v1/"
_HUB_NAMES = (DOCKER_HUB, "index.docker.io", "registry-1.docker.io")
_HELPER_PATIENCE = 30


@dataclass(frozen=True)
class Login:
    """With no `user`, the secret is an OAuth refresh token."""

    user: str | None
    secret: str = field(repr=False)


def _entry(table: Mapping[str, Any] | None, registry: str) -> Any:
    names = _HUB_NAMES if registry == DOCKER_HUB else (registry,)
    return next((value for key, value in (table or {}).items() if key.split("://")[-1].split("/")[0] in names), None)


async def _ask_helper(helper: str, registry: str) -> Login | None:
    """One that is missing or has nothing must not keep a public image from being pulled."""
    if not re.fullmatch(r"[\w.-]+", helper):
        return None
    pipe = asyncio.subprocess.PIPE
    with suppress(OSError, TimeoutError, ValueError, LookupError):
        process = await asyncio.create_subprocess_exec(
            f"docker-credential-{helper}", "get", stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
        try:
            async with asyncio.timeout(_HELPER_PATIENCE):
                answer, _ = await process.communicate((_HUB_KEY if registry == DOCKER_HUB else registry).encode())
        finally:
            if process.returncode is None:
                process.kill()
        found = json.loads(answer)
        return Login(None if found["Username"] == "<token>" else found["Username"], found["Secret"])
    return None


async def login_for(registry: str, environment: Mapping[str, str]) -> Login | None:
    path = docker_folder(environment) / "config.json"
    try:
        config = json.loads(path.read_bytes().strip() or b"{}")
        helper = _entry(config.get("credHelpers"), registry) or config.get("credsStore")
        if helper and (login := await _ask_helper(helper, registry)):
            return login
        entry = _entry(config.get("auths"), registry) or {}
        if token := entry.get("identitytoken"):
            return Login(None, token)
        if entry.get("auth"):
            user, _, secret = base64.b64decode(entry["auth"]).decode().partition(":")
            return Login(user, secret)
        return Login(entry["username"], entry["password"]) if entry.get("username") else None
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, AttributeError, LookupError) as error:
        message = f"it needs a login, and {path} cannot be read ({type(error).__name__}); run `docker login {registry}`"
        raise ImageError("denied", message) from None
