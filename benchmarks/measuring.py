"""Timing in turns."""

import statistics
import time
from collections.abc import Callable


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare(
    title: str, ours: Callable[[], float], peer: Callable[[], float], target: float | None = None, count: int = 200
) -> None:
    """Takes turns, so that both meet the same machine. The first rounds warm both up."""
    rounds = [(ours(), peer()) for _ in range(10 + count)][10:]
    mine, theirs = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
    wanted = f" (target: at most {target})" if target else ""
    print(f"{title}: {mine:.2f} ms against {theirs:.2f} ms, ratio {mine / theirs:.3f}{wanted}")
