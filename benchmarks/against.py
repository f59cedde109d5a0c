"""A cold start and a command, in turns with another checkout of Sandyard. Each has its own SDK, server and home.

benchmarks/against.py OTHER_CHECKOUT    # run `scripts/setup` there first
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from measuring import first_command, race, timed

from sandyard import Client

MOST_SLOWER = 1.15


def serve(home: str) -> None:
    """Time each piece of work that stdin names, and print its seconds."""
    with Client(home=home) as client:
        with client.create(ttl="1h") as box:
            work = {
                "start": lambda: first_command(client),
                "command": lambda: timed(lambda: box.exec(["true"], check=True)),
            }
            for name in sys.stdin:
                print(work[name.strip()](), flush=True)
        client.stop_server()


@contextmanager
def contender(python: Path | str) -> Iterator[Callable[[str], float]]:
    def measure(name: str) -> float:
        print(name, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as home,
        subprocess.Popen([python, __file__, "--serve", home], **pipes) as worker,
    ):
        yield measure


def main(other: str) -> None:
    with contender(sys.executable) as ours, contender(Path(other, ".venv/bin/python")) as theirs:
        for name, title in (("start", "create to the end of a first command"), ("command", "a command's round trip")):
            found = race(title, {"this checkout": partial(ours, name), "the other": partial(theirs, name)})
            found.ratio("this checkout", "the other", MOST_SLOWER)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "--serve" else main(sys.argv[1])
