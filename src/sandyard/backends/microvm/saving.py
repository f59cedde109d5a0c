"""Saves the state of a machine that has booted, since emulating a boot takes seconds."""

import asyncio
import os
import socket
from contextlib import suppress
from pathlib import Path

from qemu.qmp import QMPClient, QMPError

from sandyard.backends.linux.launcher import connect_now


async def save(monitor: Path, state: Path) -> None:
    """Save a machine's state. After an `OSError`, half a file may be left."""
    client = QMPClient()
    try:
        with state.open("wb") as file, (connection := connect_now(monitor)).dup() as duplicate:
            await client.connect(connection)
            socket.send_fds(duplicate, [b" "], [file.fileno()])  # the client's own way does not work on uvloop
            await client.execute("getfd", {"fdname": "state"})
            await client.execute("migrate-set-parameters", {"max-bandwidth": 1 << 40})
            await client.execute("migrate", {"uri": "fd:state"})
            while True:
                match await client.execute("query-migrate"):
                    case {"status": "completed"}:
                        break
                    case {"status": "failed" | "cancelled"} as report:
                        raise OSError(f"QEMU could not save its state ({report})")
                await asyncio.sleep(0.02)
            await asyncio.to_thread(os.fsync, file.fileno())
    except QMPError as error:
        raise OSError(f"QEMU could not save its state ({error})") from error
    finally:
        with suppress(QMPError, EOFError, OSError):
            await client.disconnect()
