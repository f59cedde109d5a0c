"""The permissions that the operator gave the MCP server. No argument of a tool can add to them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sandyard.home import Home
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.image import Reference
from sandyard.model.network import Network, NetworkSetting, parse_target


def not_granted(what: str, flag: str | None = None) -> SandyardError:
    way = f"only the user can, by starting `sandyard mcp` with {flag}" if flag else "no tool can"
    return SandyardError(ErrorCode.PERMISSION_DENIED, "not_granted", f"{what} is not allowed here; {way}")


def image_named(name: str) -> Reference:
    try:
        return Reference.parse(name)
    except ValueError as error:
        raise invalid(str(error)) from None


def _check_not_ours(path: Path) -> None:
    """Refuse Sandyard's home, which holds its keys, and its config, whose writer can run anything here."""
    home = Home.locate()
    link = Path(os.path.realpath(home.config.parent), home.config.name)  # if it is one, it must not be replaced
    for ours in (home.path, link, Path(os.path.realpath(link))):
        if path.is_relative_to(ours) or ours.is_relative_to(path):
            message = f"{path} is, holds or lies in Sandyard's own {ours}, which no tool can use; name another path"
            raise SandyardError(ErrorCode.PERMISSION_DENIED, "not_granted", message)


@dataclass(frozen=True)
class Grants:
    """The permissions from the command line. The folders have their links resolved."""

    network: NetworkSetting
    ttl: float
    most_sandboxes: int
    confirm: bool = False
    readable: Sequence[Path] = ()
    writable: Sequence[Path] = ()
    images: Sequence[str] = ()
    sandboxes: Sequence[str] = ()

    def path(self, given: str | Path, *, write: bool = False) -> Path:
        """Resolve a path within the allowed folders. A relative one starts in the first, and no link leads out."""
        folders = self.writable if write else [*self.readable, *self.writable]
        if folders and "\0" not in str(given):
            real = Path(os.path.realpath(folders[0] / os.path.expanduser(given)))
            if any(map(real.is_relative_to, folders)):
                _check_not_ours(real)
                return real
        raise not_granted(f"the host's path {str(given)[:200]!r}", "--write FOLDER" if write else "--read FOLDER")

    def network_for(self, *, wanted: bool) -> tuple[Network, list[str] | None]:
        """Return the `network` and the `allow` of a request: those that the operator allowed, or none."""
        if not wanted:
            return Network.NONE, None
        if self.network.mode == Network.NONE:
            raise not_granted("a network", "--allow HOST or --network open")
        return self.network.mode, [*self.network.allow] or None

    def check_network(self, mode: Network | None, allow: Sequence[str]) -> None:
        if self.network.mode == Network.OPEN:
            return
        if mode == Network.OPEN:
            raise not_granted("an open network", "--network open")
        for entry in allow:
            if not any(parse_target(ours).covers(parse_target(entry)) for ours in self.network.allow):
                raise not_granted(f"reaching {entry}", f"--allow {entry}")

    def check_image(self, image: str | None) -> None:
        """Refuse an image that the operator did not name, since a pull can reach any host."""
        if image and image_named(image) not in map(image_named, self.images):
            raise not_granted(f"the image {image[:200]}", f"--image {image[:200]}")

    def in_words(self) -> str:
        network = ", ".join(self.network.allow) or self.network.mode
        facts = {
            "Network that a sandbox can be given": network,
            "Images": ", ".join(self.images),
            "Host folders that can be read": ", ".join(map(str, self.readable)),
            "Host folders that can be read and written": ", ".join(map(str, self.writable)),
            "Existing sandboxes that can be used": ", ".join(self.sandboxes),
        }
        return "".join(f"{name}: {value}.\n" for name, value in facts.items() if value)
