"""Finds a registry's credentials where Docker and Podman keep theirs.

A login is in a variable, a file or a credential helper. CAs and client certificates are in the `certs.d` folders.
"""

import asyncio
import base64
import hmac
import json
import os
import re
import secrets
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sandyard.home import LONGEST_FOLLOWED, docker_folder
from sandyard.model.image import DOCKER_HUB, ImageError
from sandyard.model.units import MIB, format_size
from sandyard.outbound import authorities

_AUTH_VARIABLE = "DOCKER_AUTH_CONFIG"
_HUB_KEY = "https://index.docker.io/v1/"
_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_HELPER_TIMEOUT = 30
_MAX_FILE = MIB
_MAX_CONCEALED = 256

_token_key = secrets.token_bytes(32)
_concealed: dict[str, str] = {}  # by token, the most recent last


@dataclass(frozen=True)
class Login:
    """A registry's credentials. With no `user`, the secret is an OAuth refresh token."""

    user: str | None
    secret: str = field(repr=False)


def conceal(environment: Mapping[str, str]) -> dict[str, str]:
    """Replace the passwords in a caller's variables with a token, so that the variables can be stored.

    Only this process knows what the token stands for. A later one uses its own `DOCKER_AUTH_CONFIG` instead.
    """
    if not (value := environment.get(_AUTH_VARIABLE)):
        return dict(environment)
    token = hmac.new(_token_key, os.fsencode(value), "sha256").hexdigest()
    _concealed[token] = _concealed.pop(token, value)
    if len(_concealed) > _MAX_CONCEALED:
        del _concealed[next(iter(_concealed))]
    return {**environment, _AUTH_VARIABLE: token}


def _config_home() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))


@dataclass(frozen=True)
class _Source:
    """A file of logins, or a variable with the same contents.

    To Podman, a key with a path is the login for that namespace only. To Docker, it is also the whole registry's.
    """

    name: str
    contents: Path | bytes = field(repr=False)
    is_podmans: bool = False

    def read(self) -> dict[str, Any]:
        data, limit = self.contents, LONGEST_FOLLOWED
        if isinstance(data, Path):
            with data.open("rb") as file:
                data, limit = file.read(_MAX_FILE + 1), _MAX_FILE
        if len(data) > limit:
            raise ValueError(f"it is larger than the limit of {format_size(limit)}")
        try:
            config = json.loads(data) if data.strip() else {}
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON at line {error.lineno}, column {error.colno}") from None
        except (UnicodeError, RecursionError):
            raise ValueError("it is not JSON in UTF-8") from None
        if not isinstance(config, dict):
            raise ValueError('it is not a JSON object with "auths"')
        return config


def _sources(environment: Mapping[str, str]) -> Iterator[_Source]:
    """Yield the places that may hold logins, with those that a variable names before the usual ones."""
    if token := environment.get(_AUTH_VARIABLE):
        yield _Source(_AUTH_VARIABLE, os.fsencode(_concealed.get(token) or os.environ.get(_AUTH_VARIABLE, "")))
    if named := environment.get("REGISTRY_AUTH_FILE"):
        yield _Source(named, Path(named), is_podmans=True)
    yield _Source(str(path := docker_folder(environment) / "config.json"), path)
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    primary = Path(runtime, "containers") if runtime else Path(f"/run/containers/{os.getuid()}")
    for folder in () if named else (primary, _config_home() / "containers"):
        if os.path.exists(path := folder / "auth.json"):  # it is not ours if it is in a folder that we cannot enter
            yield _Source(str(path), path, is_podmans=True)


def _entries(config: Mapping[str, Any], table: str, source: _Source, registry: str, repository: str) -> list[Any]:
    """Return the entries of a table that apply to a repository, the one with the longest namespace first."""
    if not isinstance(entries := config.get(table) or {}, dict):
        raise ValueError(f'its "{table}" is not an object')
    ranked = []
    for key, entry in entries.items():
        scheme, _, rest = key.strip().rpartition("://")
        host, _, namespace = rest.rstrip("/").partition("/")
        if (DOCKER_HUB if host.lower() in _HUB_ALIASES else host.lower()) != registry:
            continue
        if not scheme and f"{repository}/".startswith(f"{namespace}/"):
            ranked.append((len(namespace), entry))
        elif scheme or not namespace:  # a URL's path is that of the API
            ranked.append((0, entry))
        elif not source.is_podmans:
            ranked.append((-1, entry))
    return [entry for _, entry in sorted(ranked, key=lambda pair: -pair[0]) if entry]


def _login_in(entry: object, registry: str) -> Login | None:
    if not isinstance(entry, dict):
        raise ValueError(f'its entry for {registry} is not an object with "auth"')
    token, auth, user, password = (entry.get(key) or "" for key in ("identitytoken", "auth", "username", "password"))
    if not all(isinstance(value, str) for value in (token, auth, user, password)):
        raise ValueError(f"its entry for {registry} has a value that is not a string")
    if token:
        return Login(None, token)
    if auth:
        colon = ""
        with suppress(ValueError):
            user, colon, password = base64.b64decode(auth + "==").decode().partition(":")
        if not colon:
            raise ValueError(f'its "auth" for {registry} is not USER:PASSWORD in base64')
    return Login(user, password.rstrip("\r\n")) if user else None  # `echo USER:PASSWORD | base64` adds a line break


async def _ask_helper(helper: object, registry: str, source: _Source) -> Login | None:
    """Ask a credential helper. One that is missing or has no login must not prevent the pull of a public image."""
    if not (isinstance(helper, str) and re.fullmatch(r"[\w.-]+", helper)):
        return None
    pipe = asyncio.subprocess.PIPE
    key = _HUB_KEY if registry == DOCKER_HUB and not source.is_podmans else registry
    with suppress(OSError, TimeoutError, ValueError, LookupError, TypeError):
        process = await asyncio.create_subprocess_exec(
            f"docker-credential-{helper}", "get", stdin=pipe, stdout=pipe, stderr=asyncio.subprocess.DEVNULL
        )
        try:
            async with asyncio.timeout(_HELPER_TIMEOUT):
                answer, _ = await process.communicate(key.encode())
        finally:
            if process.returncode is None:
                process.kill()
        found = json.loads(answer)
        if found["Secret"]:
            return Login(None if found["Username"] == "<token>" else found["Username"], found["Secret"])
    return None


async def _login_from(source: _Source, registry: str, repository: str) -> Login | None:
    config = source.read()
    helper = next(iter(_entries(config, "credHelpers", source, registry, repository)), config.get("credsStore"))
    if login := await _ask_helper(helper, registry, source):
        return login
    logins = (_login_in(entry, registry) for entry in _entries(config, "auths", source, registry, repository))
    return next(filter(None, logins), None)


async def host_login(registry: str, repository: str, environment: Mapping[str, str]) -> Login | None:
    """Return the login that the server's own user has for a repository. `environment` has been through `conceal`.

    Raises `ImageError` if none is found and one of the places cannot be read.
    """
    problems = []
    for source in _sources(environment):
        try:
            if login := await _login_from(source, registry, repository):
                return login
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (OSError, ValueError) as error:
            problems.append(f"{source.name} cannot be read: {getattr(error, 'strerror', None) or error}")
    if problems:
        raise ImageError("denied", problems[0])
    return None


def _certificate_files(host: str, pattern: str, environment: Mapping[str, str]) -> list[Path]:
    """List a host's files, the user's own first. Skip unreadable ones, which are for an engine that runs as root."""
    own = docker_folder(environment), _config_home() / "docker", _config_home() / "containers"
    names = {host, host.removesuffix(":443") if host.endswith(":443") else f"{host}:443"} - {".", ".."}
    folders = [Path(root, "certs.d", name) for root in (*own, "/etc/docker", "/etc/containers") for name in names]
    found = (path for folder in folders if os.path.isdir(folder) for path in sorted(folder.glob(pattern)))
    return [path for path in found if os.access(path, os.R_OK)]


def _trust(context: ssl.SSLContext, authority: Path) -> None:
    try:
        context.load_verify_locations(authority)
    except OSError:
        raise ImageError("denied", f"{authority} is not a certificate in PEM form; replace or remove it") from None
    # Engines accept an intermediate CA by itself, and a CA that lacks the extensions that Python 3.13 asks for.
    context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT


def _present(context: ssl.SSLContext, certificate: Path) -> None:
    key = certificate.with_suffix(".key")
    if not key.exists():
        message = f"the client certificate {certificate} has no {key.name} beside it; if it is a CA's, name it *.crt"
        raise ImageError("denied", message)
    try:
        context.load_cert_chain(certificate, key, password=lambda: b"")  # or OpenSSL would ask at the terminal
    except PermissionError:
        return  # the key is root's
    except OSError:
        message = f"{certificate} and {key.name} are not a certificate and its key, in PEM form with no passphrase"
        raise ImageError("denied", message) from None


def tls_context(hosts: Sequence[str], logins: Sequence[str], environment: Mapping[str, str]) -> ssl.SSLContext:
    """Trust the usual CAs and those of `hosts`. Present the first client certificate of the hosts in `logins`."""
    context = authorities()
    for authority in (path for host in hosts for path in _certificate_files(host, "*.crt", environment)):
        _trust(context, authority)
    if certificates := [path for host in logins for path in _certificate_files(host, "*.cert", environment)]:
        _present(context, certificates[0])
    return context
