"""The state folder: all that a client and its private server agree on before they talk.

`sandyard exec` needs little else, so whatever is slow to import is imported where it is used.
"""

import os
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

# It makes way for a client of a later version, once it is idle.
VERSION_HEADER = "Sandyard-Version"

# It follows these variables of theirs too, sent as a query string.
ENVIRONMENT_HEADER = "Sandyard-Environment"
_FOLLOWED = ("DOCKER_HOST", "DOCKER_CONTEXT", "DOCKER_CONFIG", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH")


def followed_variables() -> dict[str, str]:
    found = {name: value for name in _FOLLOWED if (value := os.environ.get(name))}
    return found | {name: os.path.abspath(found[name]) for name in found if name.endswith(("CONFIG", "PATH"))}


def docker_folder(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))


def _default_path() -> Path:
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

    def _unfit(self) -> str | None:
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
        if reason := self._unfit():
            advice = "set SANDYARD_HOME to a folder of your own"
            raise _unusable(f"cannot use {self.path} as the state folder ({reason}); {advice}")

    def headers(self) -> dict[str, str]:
        """For each call to its private server."""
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
        """Held by the server for as long as it runs."""
        return self.path / "server.lock"

    @property
    def start_lock(self) -> Path:
        """Held by a client while it starts the server."""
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
        """There once the home has joined a shared database."""
        return self.path / "store" / "node.json"


@contextmanager
def socket_address(path: Path) -> Iterator[str]:
    """A name for the socket at `path` that fits a socket address, valid inside the block."""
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
