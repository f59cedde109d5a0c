"""Finds or starts the server of a home. It loads the models only for an error, so that `start_ahead` is early."""

import json
import os
import selectors
import socket
import subprocess
import sys
import threading
from contextlib import suppress

from sandyard.client.lazy import errors
from sandyard.home import Home, socket_address

_TIMEOUT = 120


def is_listening(home: Home) -> bool:
    try:
        with socket.socket(socket.AF_UNIX) as probe, socket_address(home.socket) as address:
            probe.settimeout(5)
            probe.connect(address)
    except BlockingIOError:  # its queue is full
        return True
    except OSError:
        return False
    return True


def _server_error(home: Home, why: str, subtype: "errors.Subtype" = "server_not_started") -> Exception:
    return errors.SandyardError(errors.ErrorCode.UNAVAILABLE, subtype, f"the server {why}; see {home.log}")


def _spawn(home: Home) -> None:
    environment = os.environ | {"SANDYARD_HOME": str(home.path), "SANDYARD_CONFIG": str(home.config)}
    if search_path := environment.get("PYTHONPATH"):
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    with (
        subprocess.Popen(
            [sys.executable, "-P", "-m", "sandyard.server"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            env=environment,
            start_new_session=True,
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        assert process.stdout
        selector.register(process.stdout, selectors.EVENT_READ)
        if not selector.select(_TIMEOUT):
            raise _server_error(home, f"did not start within {_TIMEOUT} seconds")
        lines = process.stdout.read().decode(errors="replace").splitlines() or [""]
    if lines[-1].startswith("{"):
        raise errors.error_from(errors.ErrorInfo.model_validate(json.loads(lines[-1])))
    if lines[-1] != "ready":
        raise _server_error(home, f"failed as it started{f' ({lines[-1]})' if lines[-1] else ''}")


def ensure_running(home: Home) -> None:
    """Start the server unless it runs. If several clients call this at once, one starts it and the others wait."""
    import filelock

    home.create()
    try:
        with filelock.FileLock(home.start_lock, timeout=_TIMEOUT, mode=0o600, poll_interval=0.01):
            if not is_listening(home):
                _spawn(home)
    except filelock.Timeout:
        raise _server_error(home, "is being started by another client, which seems stuck") from None
    except OSError as error:
        raise _server_error(home, f"cannot be started ({error})") from None


def start_ahead(home: Home) -> None:
    """Start the server in the background. The first call waits for it, or tries again and reports the failure."""

    def start() -> None:
        with suppress(Exception):
            ensure_running(home)

    threading.Thread(target=start).start()


def await_exit(home: Home) -> None:
    import filelock

    try:
        with filelock.FileLock(home.server_lock, timeout=30, mode=0o600):
            pass
    except filelock.Timeout:
        raise _server_error(home, "did not stop", "server_running") from None
