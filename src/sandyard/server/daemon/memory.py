"""Gives memory back to the system after a burst of streams."""

import ctypes
import resource
import time
from pathlib import Path

from sandyard.model.units import MIB

_GROWTH = 32 * MIB
_AGAIN_AFTER = 5  # seconds; what was in use at the last trim may have been freed since


def _resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class Trimmer:
    """Trims glibc's heap, which keeps freed buffers while anything above them lives. Other allocators need no help."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._at_start = _resident() if self._trim else 0
        self._trimmed_at = 0.0

    def trim(self, last_busy: float) -> None:
        """Trim the heap, unless the server is small or has been idle since the last trim."""
        if not self._trim or last_busy < self._trimmed_at - _AGAIN_AFTER or time.monotonic() < self._trimmed_at + 1:
            return
        if _resident() > self._at_start + _GROWTH:
            self._trim(0)
            self._trimmed_at = time.monotonic()
