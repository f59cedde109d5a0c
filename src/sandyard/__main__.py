"""The entry point. It loads the command line only if the short way cannot answer."""

import gc
import os
import sys

from sandyard.cli import quick
from sandyard.home import Home


def _fill_closed_streams() -> None:
    """After `<&-` or `>&-`, the next socket that is opened would take that stream's place."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def _start_server_meanwhile(words: list[str]) -> None:
    """The server and the command line each take a while to load, and need not take turns."""
    if quick.command_of(words) not in ("run", "create", "doctor") or {"-h", "--help"} & {*words}:
        return
    if not os.environ.get("SANDYARD_URL") and not os.path.lexists((home := Home.locate()).socket):
        from sandyard.client import private_server

        private_server.start_ahead(home)


def main() -> None:
    _fill_closed_streams()
    if (code := quick.run(sys.argv[1:])) is not None:
        sys.exit(code)
    quick.on_signals(quick.put_off)
    gc.disable()  # until it is loaded
    _start_server_meanwhile(sys.argv[1:])
    from sandyard.cli.main import main as whole

    whole()


if __name__ == "__main__":
    main()
