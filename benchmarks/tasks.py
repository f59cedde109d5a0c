"""What the task runner adds to a trivial job, with the server up."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import timed

from sandyard import Client

TASK = """
name: trivial
deliverable: A file
inputs: [in]
stages: [{name: copy, run: cp in out}]
artifacts: [{path: out, format: text, check: test -s out}]
"""


def main(folder: Path) -> None:
    (folder / "task.yaml").write_text(TASK)
    (folder / "in").write_text("hello")
    numbers = itertools.count()

    def cli(*arguments: str) -> float:
        command = [sys.executable, "-m", "sandyard", *arguments]
        return timed(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))

    def one_round() -> tuple[float, float]:
        task = cli("task", "run", "task.yaml", "--out", f"run{next(numbers)}")
        return task, cli("run", "--upload", "in", "--download", "out", "-c", "cp in out && test -s out")

    task, plain = (statistics.median(times) for times in zip(*[one_round() for _ in range(33)][3:], strict=True))
    print(f"task run: {task * 1000:.0f} ms against {plain * 1000:.0f} ms for run, ratio {task / plain:.2f}")
    print(f"it adds {(task - plain) * 1000:.0f} ms (target: under 1000)")


with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
    os.environ["SANDYARD_HOME"] = f"{scratch}/home"
    os.environ.pop("SANDYARD_URL", None)
    try:
        main(Path(scratch))
    finally:
        Client().stop_server()
