"""Checks the folders of the host that a request wants mounted, and finds out whose they are."""

import os
import stat
from pathlib import Path

from sandyard.backends.contract import BackendError, refused
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.spec import HostFolder
from sandyard.model.mounts import HostMount
from sandyard.model.sandbox import FailureCategory

_OF_THE_KERNEL = Path("/proc"), Path("/sys"), Path("/dev")


def checked(mount: HostMount, state_folder: Path, mode: IdMode) -> HostFolder:
    """The launcher refuses a link again as it mounts, so one that is put there in between leads nowhere."""

    def refusal(why: str) -> BackendError:
        return refused(f"{mount.source} cannot be mounted: {why}", FailureCategory.START_FAILURE)

    source, state_folder = Path(mount.source), state_folder.resolve()
    try:
        status, real = os.stat(source), source.resolve()
    except OSError as error:
        raise refusal(f"on the server's machine, {error.strerror}") from None
    if real != source:
        raise refusal("its path has a symbolic link in it; give the path that the link leads to")
    if not (stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode)):
        raise refusal("it is a socket, a pipe or a device, and only folders and regular files can be")
    if state_folder.is_relative_to(source) or source.is_relative_to(state_folder):
        raise refusal("it overlaps Sandyard's state folder, which gives control of the server; mount a narrower one")
    if any(map(source.is_relative_to, _OF_THE_KERNEL)):
        raise refusal("it belongs to the host's kernel")
    if mount.mode == "write" and mode == IdMode.SHARED:
        raise refusal("this host cannot ID-map a mount, so new files would not be its owner's; mount it read-only")
    return HostFolder(source, mount.path, mount.mode == "write", (status.st_uid, status.st_gid))
