"""The entry point. It loads the command line only if the short way cannot answer."""

import os
import sys

from sandyard.cli import quick


def _fill_closed_streams() -> None:
    """After `<&-` or `>&-`, the next socket that is opened would take that stream's place."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def main() -> None:
    _fill_closed_streams()
    if (code := quick.run(sys.argv[1:])) is not None:
        sys.exit(code)
    from sandyard.cli.main import main as whole

    whole()


if __name__ == "__main__":
    main()
