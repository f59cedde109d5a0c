"""Reads what a sandbox has written, wherever its writable layers lie."""

import json
import os
import sys
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import ExitStack, aclosing
from pathlib import Path

from sandyard.backends.local import disks, launcher
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.plan import DISK, DISK_DESCRIPTOR, FILES, program_plan
from sandyard.backends.local.sandboxes import Footprint
from sandyard.concurrency import in_thread
from sandyard.images import pack
from sandyard.images.archives import NOT_KEPT


async def packed(
    holder: int, mode: IdMode, folders: Mapping[str, str], left_out: Sequence[str] | None, *, measure: bool = False
) -> AsyncGenerator[bytes]:
    """`folders` lie in the open folder `holder`. With no `left_out`, they are plain ones, and not layers."""
    job = {"holder": f"/proc/self/fd/{holder}", "folders": folders, "left_out": left_out or [], "measure": measure}
    program = sys.executable, "-P", "-m", pack.__name__, json.dumps(job | {"is_layer": left_out is not None})
    async with aclosing(launcher.program_output(program_plan(mode, *program), [holder])) as pieces:
        async for piece in pieces:
            yield piece


async def changes(folder: Path, footprint: Footprint, *, measure: bool = False) -> AsyncGenerator[bytes]:
    """As a layer; or with `measure`, the size of that in digits."""
    with ExitStack() as closers:
        if (folder / DISK).exists():
            holder = await in_thread(lambda: closers.enter_context(disks.opened(folder / DISK)))
        else:
            path = f"/proc/{await launcher.guest_pid(folder)}/fd/{DISK_DESCRIPTOR}" if footprint.in_memory else None
            closers.callback(os.close, holder := os.open(path or folder / FILES, os.O_RDONLY | os.O_DIRECTORY))
        left_out = [*NOT_KEPT, *(each.path for each in footprint.folders)]
        async with aclosing(packed(holder, footprint.ids, footprint.uppers, left_out, measure=measure)) as pieces:
            async for piece in pieces:
                yield piece
