"""A sandbox's root file system, as data."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class HostTree:
    """One of the host's folders or files, shown at the same path.

    With `layer`, it lies under that folder of the store and a writable layer; without, it is read-only.
    With `as_owner`, the sandbox's root may read what the host's root may, where mounts can be ID-mapped.
    """

    path: Path
    layer: str | None = None
    as_owner: bool = False


@dataclass(frozen=True)
class RootFs:
    store: Path  # the folder that holds the layers
    layers: list[str]  # top first
    env: dict[str, str]
    user: str = "0"
    workdir: str = "/workspace"
    host_trees: list[HostTree] = field(default_factory=list)
    hidden: list[Path] = field(default_factory=list)  # in the host's trees, to be covered by empty mounts
    hidden_files: list[Path] = field(default_factory=list)  # those of them that are no folders
    files: dict[str, str] = field(default_factory=dict)  # written over the layers' own
    only_user: tuple[int, int] = (0, 0)  # the IDs inside, where there can be only one user
    saved: list[Path] = field(default_factory=list)  # snapshots' layers, top first and in one folder, above all that
    uses: list[Path] = field(default_factory=list)  # what must stay while a sandbox has this root

    @property
    def uppers(self) -> dict[str, str]:
        """The name of each writable layer, and where it shows."""
        return {"root": "/"} | {tree.layer: str(tree.path) for tree in self.host_trees if tree.layer}
