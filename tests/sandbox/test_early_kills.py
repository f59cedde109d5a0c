"""A command can be killed before its subreaper has had the processor to start it."""

from concurrent.futures import ThreadPoolExecutor


def test_a_timeout_that_comes_before_the_start_is_still_a_timeout(shared):
    with shared.client.create(cpus=0.1, limits="best_effort") as box, ThreadPoolExecutor(20) as callers:
        endings = set(callers.map(lambda _: box.exec(["sleep", "600"], timeout=0.001).status, range(100)))
    assert endings == {"timed_out"}
