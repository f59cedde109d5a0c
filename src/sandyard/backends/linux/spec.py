"""Describes what a plan is compiled from: a machine, a root file system and a sandbox."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sandyard.backends.linux.cgroups import Hierarchy
from sandyard.backends.linux.disks import Kind
from sandyard.backends.linux.ids import SHARED_BASE, IdMode, Subordinate, subordinates
from sandyard.backends.linux.system import HERE, System
from sandyard.model import privileges
from sandyard.model.container import Member, StackMount
from sandyard.model.image import Image
from sandyard.model.plane import Folder
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Limits

INOTIFY_LIMITS = [f"/proc/sys/user/{name}" for name in ("max_inotify_instances", "max_inotify_watches")]


@dataclass(frozen=True)
class Facts:
    """Holds what a plan needs to know of the machine that will run it."""

    arch: str
    uid: int
    gid: int
    subordinates: list[Subordinate]
    inotify_limits: dict[str, int]
    mount_flags: dict[str, frozenset[str]]  # of /proc and /sys


def facts_of(system: System = HERE) -> Facts:
    limits = {path: int(system.read(path)) for path in INOTIFY_LIMITS if system.exists(path)}
    flags = {str(mount.point): mount.flags for mount in system.mounts() if str(mount.point) in ("/proc", "/sys")}
    return Facts(system.arch(), *system.ids(), subordinates(system), limits, flags)


@dataclass(frozen=True)
class HostTree:
    """Shows one of the host's folders or files at the same path.

    With `layer`, it lies under that folder of the store and a writable layer; without, it is read-only.
    With `as_owner`, the sandbox's root owns the files of the host's root, where mounts can be ID-mapped. Under a layer
    it can then change them, but still cannot read those that are closed to other users of the host.
    """

    path: Path
    layer: str | None = None
    as_owner: bool = False


@dataclass(frozen=True)
class HostFolder:
    """One of the host's folders that a request has asked for. `owner` is its user and group there."""

    source: Path
    path: str
    writable: bool
    owner: tuple[int, int]


@dataclass(frozen=True)
class RootFs:
    store: Path  # the folder that holds the layers
    layers: list[str]  # top first
    env: dict[str, str]
    user: str = "0"
    workdir: str = "/workspace"
    host_trees: list[HostTree] = field(default_factory=list)
    hidden: dict[Path, bool] = field(default_factory=dict)  # for empty mounts to cover; True for a folder
    files: dict[str, str] = field(default_factory=dict)  # written over the layers' own
    user_ids: tuple[int, int] = (0, 0)  # those of `user` and its group
    saved: list[Path] = field(default_factory=list)  # snapshots' layers, top first and in one folder, above all that
    uses: list[Path] = field(default_factory=list)  # what must stay while a sandbox has this root

    @property
    def uppers(self) -> dict[str, str]:
        """Map the name of each writable layer to where it is mounted."""
        return {"root": "/"} | {tree.layer: str(tree.path) for tree in self.host_trees if tree.layer}


@dataclass(frozen=True)
class Setup:
    """Says how sandboxes are made on a host."""

    ids: IdMode
    in_memory: bool  # the state folder's file system cannot be an overlay's upper layer
    cgroups: list[Hierarchy]
    disks: Kind | None = None  # with none, a `disk` is a tmpfs
    facts: Facts = field(default_factory=facts_of)


@dataclass(frozen=True)
class Service:
    """Says what makes a sandbox a service of a stack."""

    member: Member
    folder: Path  # holds its stack's volumes
    volumes: Sequence[StackMount]
    hub: int | None  # a descriptor of its stack's hub; with none, its launcher makes one


@dataclass(frozen=True)
class SandboxSpec:
    sandbox_id: str
    folder: Path
    setup: Setup
    root: RootFs
    guest: Path
    request: SandboxRequest
    limits: Limits
    image: Image | None = None
    resuming: bool = False
    base_id: int = SHARED_BASE  # the host's ID for the sandbox's root, when started by root
    process_rlimit: int | None = None  # a weak stand-in where no cgroup counts processes
    device: str | None = None  # the block device of its disk
    mounts: Sequence[tuple[Path, Folder]] = ()
    host_folders: Sequence[HostFolder] = ()
    service: Service | None = None
    min_free_disk: int | None = None  # what it must leave of the host's disk; with None, that is not watched

    @property
    def in_memory(self) -> bool:
        return not self.setup.disks if self.limits.disk else self.setup.in_memory

    @property
    def keeps_files(self) -> bool:
        return self.resuming or self.request.on_expiry == "stop"

    @property
    def cgroups(self) -> list[Path]:
        return [hierarchy.folder(self.sandbox_id) for hierarchy in self.setup.cgroups]

    @property
    def has_root(self) -> bool:
        """Whether it has a root user. Where it can have only one user, that is its image's."""
        return self.setup.ids != IdMode.SINGLE or self.root.user_ids == (0, 0)

    @property
    def only_root(self) -> bool:
        return self.setup.ids == IdMode.SINGLE and self.has_root

    @property
    def ids_for_chown(self) -> int | None:
        """The number of IDs beyond which a chown is faked, or None if none is.

        A user's own folder cannot be ID-mapped, so a real chown there would give its files to a subordinate ID.
        A service may do that, as on rootless Docker, since a database does not start on files that are not its own.
        """
        if self.setup.ids != IdMode.SUBORDINATE:
            return 1 if self.only_root else None
        protects_files = not self.service and any(folder.writable for folder in self.host_folders)
        return 1 if protects_files else self.setup.ids.id_count

    @property
    def like_docker(self) -> bool:
        """Whether it gets Docker's capabilities, and programs can gain them.

        By default an image does. `base` does not, since its setuid programs are the host's, without their settings.
        """
        stated = self.request.no_new_privileges
        return not (self.root.host_trees if stated is None else stated)

    @property
    def capabilities(self) -> dict[str, int]:
        return privileges.DOCKERS if self.like_docker else privileges.FEW

    @property
    def durable(self) -> bool:
        """Return whether `fsync` reaches the disk. Unmounting such an overlay syncs the whole file system below it, so
        a sandbox whose files end with it goes without, unless that file system is its own."""
        return self.keeps_files or bool(self.device)
