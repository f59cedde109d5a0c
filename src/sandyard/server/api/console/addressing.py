"""Tells a call of the console from any other. This is all of it that a server loads before the first one."""

from starlette.types import Scope

from sandyard.server.api.scope import CONSOLE_ONLY

ROOT = "/console"
SECRET_HEADER = b"sandyard-console"


def is_page(path: str) -> bool:
    return path == ROOT or path.startswith(f"{ROOT}/")


def is_console(scope: Scope) -> bool:
    return scope[CONSOLE_ONLY] or is_page(scope["path"]) or any(name == SECRET_HEADER for name, _ in scope["headers"])
