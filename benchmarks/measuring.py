"""Timing in turns."""

import math
import os
import random
import statistics
import time
from collections.abc import Callable

from sandyard import Client

_SHARE = float(os.environ.get("SHARE", "1"))  # of the rounds, for a quick look


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def await_pools(client: Client) -> None:
    while any(pool.ready < pool.size for pool in client.pools()):
        time.sleep(0.03)


def first_command(client: Client, pool: str | None = None, **request: object) -> float:
    """From a create to the end of a first command. A pool is full again before the next contender starts."""
    if pool:
        await_pools(client)
    start = time.perf_counter()
    with client.create(**request) as box:
        box.exec(["true"], check=True)
        took = time.perf_counter() - start
        assert box.latest.pool == pool
    if pool:
        time.sleep(0.01)
        await_pools(client)
    return took


def verdict(value: float, *, most: float = math.inf, least: float = -math.inf) -> str:
    wanted = f"at most {most:.3g}" if most < math.inf else f"at least {least:.3g}"
    return f"(target: {wanted}; {'met' if least <= value <= most else 'MISSED'})"


class Medians(dict[str, float]):
    def ratio(self, ours: str, peer: str, target: float | None = None) -> None:
        ratio = self[ours] / self[peer]
        print(f"  {ours} / {peer} = {ratio:.3f}", verdict(ratio, most=target) if target else "")


def race(title: str, contenders: dict[str, Callable[[], float]], count: int = 200, warm_up: int = 10) -> Medians:
    """They take turns, so that all meet the same machine. With fewer than 100 rounds, p99 is the slowest."""
    count, warm_up = math.ceil(count * _SHARE), math.ceil(warm_up * _SHARE)
    order = random.Random(1)  # or one would always meet what another leaves for the kernel to clear up
    rounds = [
        {name: contenders[name]() for name in order.sample([*contenders], len(contenders))}
        for _ in range(warm_up + count)
    ][warm_up:]
    print(f"{title} ({count} rounds)")
    medians = Medians()
    for name in contenders:
        times = [each[name] for each in rounds]
        medians[name], p99 = statistics.median(times), sorted(times)[math.ceil(count * 0.99) - 1]
        print(f"  {name:<22} median {medians[name] * 1000:9.2f} ms   p99 {p99 * 1000:9.2f} ms")
    return medians


def compare(
    title: str, ours: Callable[[], float], peer: Callable[[], float], target: float | None = None, count: int = 200
) -> None:
    race(title, {"ours": ours, "peer": peer}, count).ratio("ours", "peer", target)
