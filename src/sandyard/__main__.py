"""The entry point of the `sandyard` command."""

import gc
import os
import sys
from contextlib import suppress


def _fill_closed_streams() -> None:
    """Open /dev/null for a stream closed by `<&-` or `>&-`. Otherwise the next socket would take its descriptor."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def main() -> None:
    _fill_closed_streams()
    gc.disable()  # imports leave no garbage; it is enabled again once the command is loaded
    from sandyard.cli.main import main as run
    from sandyard.cli.output import out

    code = run(sys.argv[1:])
    if out.is_feeding_stdin:  # Python's teardown aborts the process if that thread is inside pydantic's native code
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)
    sys.exit(code)


if __name__ == "__main__":
    main()
