"""Disk that is set aside, so that results and deletes can still be recorded once the rest is full."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from sandyard.model.units import KIB, MIB

_SIZE = 4 * MIB
_SLICE = 128 * KIB  # little at a time, since whatever filled the disk may still be writing


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.is_whole = False

    def refill(self) -> None:
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            missing = _SIZE - file.tell()
            if missing > 0 and shutil.disk_usage(self._path).free > 2 * _SIZE:
                missing -= file.write(os.urandom(missing))  # zeros might be compressed away
            self.is_whole = missing <= 0

    def release(self) -> bool:
        """Frees a slice. Says whether there was one."""
        self.is_whole = False
        with suppress(OSError):
            if size := self._path.stat().st_size:
                os.truncate(self._path, max(size - _SLICE, 0))
                return True
        return False
