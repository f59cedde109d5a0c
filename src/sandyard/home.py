"""The state folder, whose paths a client and its private server agree on before they talk.

`sandyard exec` imports this module, so whatever is slow to import is imported where it is used.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode

from sandyard.version import __version__

_LONGEST_SOCKET_PATH = 100

# The tenant to act as, for a caller who may act as any.
TENANT_HEADER = "Sandyard-Tenant"

# A private server follows the config file of whoever calls it. The path is percent-encoded.
CONFIG_HEADER = "Sandyard-Config"

# A private server makes way for a client of a later version, once it is idle.
VERSION_HEADER = "Sandyard-Version"

# A private server also adopts these variables from its caller, who sends them as a query string.
ENVIRONMENT_HEADER = "Sandyard-Environment"
LONGEST_FOLLOWED = 16 * 1024  # a longer one is cut, so that it fails where it is used, and not in every request
_FOLLOWED_PATHS = ("DOCKER_CONFIG", "DOCKER_CERT_PATH", "REGISTRY_AUTH_FILE")
_FOLLOWED = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_TLS_VERIFY", "DOCKER_AUTH_CONFIG", *_FOLLOWED_PATHS)


def followed_variables() -> dict[str, str]:
    """Return the variables that a private server adopts. One holds passwords: `credentials.conceal` them first."""
    found = {name: value[: LONGEST_FOLLOWED + 1] for name in _FOLLOWED if (value := os.environ.get(name))}
    return found | {name: os.path.abspath(found[name]) for name in found if name in _FOLLOWED_PATHS}


def docker_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def _default_path() -> Path:
    if sys.platform == "linux" and "XDG_STATE_HOME" not in os.environ:  # platformdirs takes 10 ms to import
        return Path("~/.local/state/sandyard")
    import platformdirs

    return platformdirs.user_state_path("sandyard")


def _unusable(message: str) -> Exception:
    from sandyard.model.errors import invalid

    return invalid(message, "home")


class Home(NamedTuple):
    path: Path
    config: Path

    @classmethod
    def locate(cls, path: str | os.PathLike[str] | None = None) -> "Home":
        chosen = path or os.environ.get("SANDYARD_HOME") or _default_path()
        folder = Path(os.path.realpath(os.path.expanduser(chosen)))
        config = os.environ.get("SANDYARD_CONFIG")
        return cls(folder, Path(os.path.expanduser(config)).absolute() if config else folder / "config.toml")

    def _why_unusable(self) -> str | None:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Root may provide the folder, as with a container's volume. What is in it must still be ours.
            foreign = self.path.stat().st_uid not in (0, os.geteuid())
            for path in (self.socket, self.database.parent):
                with suppress(FileNotFoundError):
                    foreign |= path.lstat().st_uid != os.geteuid()
        except OSError as error:
            return "it is a file" if isinstance(error, FileExistsError) else error.strerror
        if foreign:
            return "it belongs to another user"
        return None if os.access(self.path, os.W_OK) else "it is not writable"

    def create(self) -> None:
        if reason := self._why_unusable():
            advice = "set SANDYARD_HOME to a folder of your own"
            raise _unusable(f"cannot use {self.path} as the state folder ({reason}); {advice}")

    def headers(self) -> dict[str, str]:
        """Return the headers for each call to this home's private server."""
        return {
            VERSION_HEADER: __version__,
            CONFIG_HEADER: quote(os.fsencode(self.config)),
            ENVIRONMENT_HEADER: urlencode(followed_variables(), errors="surrogateescape"),
        }

    @property
    def socket(self) -> Path:
        return self.path / "server.sock"

    @property
    def server_lock(self) -> Path:
        """The server holds this lock for as long as it runs."""
        return self.path / "server.lock"

    @property
    def start_lock(self) -> Path:
        """A client holds this lock while it starts the server."""
        return self.path / "start.lock"

    @property
    def log(self) -> Path:
        return self.path / "server.log"

    @property
    def images(self) -> Path:
        return self.path / "images"

    @property
    def secrets_key(self) -> Path:
        return Path(os.environ.get("SANDYARD_SECRETS_KEY_FILE") or self.path / "secrets.key")

    @property
    def database(self) -> Path:
        return self.path / "store" / "sandyard.db"

    @property
    def membership(self) -> Path:
        """This file exists once the home has joined a shared database."""
        return self.path / "store" / "node.json"


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """Yield a name for the socket at `path` that is short enough for a socket address, valid inside the block."""
    if len(os.fsencode(path)) <= _LONGEST_SOCKET_PATH:
        yield str(path)
        return
    if not os.path.isdir("/proc/self/fd"):
        raise _unusable(f"{path} is too long for a socket on this system; set SANDYARD_HOME to a shorter path")
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)
