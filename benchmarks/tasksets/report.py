"""Prints the saved results: a line for each task, and then each side against Docker."""

import statistics
from collections import Counter
from collections.abc import Callable

from measuring import verdict

from .catalog import Task
from .results import NO_BUILD, Result, Results
from .sides import DOCKER, NITROBOX, ROOT, SIDES, USER

_TITLES = {DOCKER: "Docker", ROOT: "Sandyard as root", USER: "Sandyard as a user", NITROBOX: "nitrobox"}
_WANTED_TASKS = 100
Pairs = list[tuple[Result, Result]]  # ours and Docker's


def _cell(result: Result | None) -> str:
    if not result:
        return f"{'-':>8}{'':28}"
    times = ((result.cold_build, 1), (result.cached_build, 2), (result.trial, 1), (result.overhead, 2))
    return f"{result.outcome:>8}" + "".join(
        f"{'-':>7}" if each is None else f"{each:7.{digits}f}" for each, digits in times
    )


def differs(results: Results, task: Task, side: str) -> bool:
    ours, docker = results.get(task, side), results.get(task, DOCKER)
    return bool(ours and docker and docker.outcome not in (NO_BUILD, ours.outcome))


def print_catalog(tasks: list[Task]) -> None:
    for task in tasks:
        if task.skipped:
            print(f"{task.name:<46} skipped: {task.skipped}")
        else:
            hosts = f"; seems to download from {', '.join(task.outside_hosts)}" if task.outside_hosts else ""
            print(f"{task.name:<46} weight {task.weight}{hosts}")


def _print_tasks(tasks: list[Task], results: Results) -> None:
    sides = [side for side in SIDES if any(results.get(task, side) for task in tasks)]
    print(f"{'':38}", *(f"{_TITLES[side]:>36}" for side in sides), sep=" |")
    print(f"{'Task (times in seconds)':38}", *["  reward  build cached  trial  empty"] * len(sides), sep=" |")
    for task in tasks:
        if any(row := [results.get(task, side) for side in sides]):
            mark = "  DIFFERS" if any(differs(results, task, side) for side in (ROOT, USER)) else ""
            print(f"{task.name[:38]:38}", *map(_cell, row), sep=" |", end=f"{mark}\n")


def _print_times(title: str, pairs: Pairs, time: Callable[[Result], float | None], target: float | None = None) -> None:
    times = [(time(ours), time(docker)) for ours, docker in pairs]
    if both := [(ours, docker) for ours, docker in times if ours and docker]:
        ours, docker = (sum(column) for column in zip(*both, strict=True))
        median = statistics.median(one / other for one, other in both)
        print(
            f"  {title:<26} {ours:.1f} s / {docker:.1f} s = {ours / docker:.3f}",
            f"over {len(both)} tasks; the median task's is {median:.3f}",
            verdict(ours / docker, most=target) if target else "",
        )


def _print_store(pairs: Pairs) -> None:
    if not (built := [pair for pair in pairs if all(each.store_growth is not None for each in pair)]):
        return
    ours, docker = (sum(each.store_growth for each in column) for column in zip(*built, strict=True))
    sizes = {f"{len(built)} tasks' images": (ours, docker)}
    our_bases, docker_bases = ({each.base.images: each.base.size for each in side} for side in zip(*pairs, strict=True))
    if images := max(our_bases.keys() & docker_bases.keys(), key=len, default=None):
        sizes[f"{len(images)} stand-ins"] = our_bases[images], docker_bases[images]
        sizes["the image store"] = ours + our_bases[images], docker + docker_bases[images]
    else:
        print("  The two sides were never run on the same choice of tasks, so their stand-ins are not compared.")
    for title, (ours, docker) in sizes.items():
        ratio = ours / max(docker, 1)
        target = verdict(ratio, most=1) if title == "the image store" else ""
        print(f"  {title:<26} {ours / 1e6:,.0f} MB / {docker / 1e6:,.0f} MB = {ratio:.3f}", target)


def _print_side(side: str, tasks: list[Task], results: Results) -> None:
    found = [(results.get(task, side), results.get(task, DOCKER)) for task in tasks]
    pairs = [(ours, docker) for ours, docker in found if ours and docker and docker.outcome != NO_BUILD]
    if not pairs:
        return
    ours_versions, docker_versions = (", ".join(sorted({pair[at].version for pair in pairs})) for at in (0, 1))
    print(f"\n{_TITLES[side]} / Docker ({ours_versions}; {docker_versions})")
    same = [docker for ours, docker in pairs if ours.outcome == docker.outcome]
    solved = sum(docker.reward == 1 for docker in same)
    met = "met" if len(same) == len(pairs) and solved >= _WANTED_TASKS else "MISSED"
    is_ours = side != NITROBOX  # a rival has no targets, and its build cache is not emptied between tasks
    target = f"(target: all, and at least {_WANTED_TASKS} that score 1; {met})" if is_ours else ""
    print(f"  {'the same reward':<26} {len(same)} of {len(pairs)} tasks, of which {solved} score 1", target)
    if errors := sum(docker.outcome == "error" for docker in same):
        print(f"    {errors} of those have no reward on either side")
    for task, (ours, _) in zip(tasks, found, strict=True):
        if ours and (earlier := set(results.earlier_outcomes(task, side)) - {ours.outcome}):
            print(f"    {task.name} was measured again, after {' and '.join(sorted(earlier))}")
    _print_times("a trial's overhead", pairs, lambda each: each.overhead, 1 / 10 if is_ours else None)
    _print_times("  without the end", pairs, lambda each: each.overhead and each.overhead - each.overhead_of_end)
    _print_times("whole trials that score 1", pairs, lambda each: each.trial if each.reward == 1 else None)
    if is_ours:
        _print_times("cold builds", pairs, lambda each: each.cold_build, 1)
        _print_times("cached builds", pairs, lambda each: each.cached_build, 1 / 3)
        _print_store(pairs)
    for task, (ours, docker) in zip(tasks, found, strict=True):
        if differs(results, task, side):
            print(
                f"  {task.name}: {ours.outcome}, but {docker.outcome} on Docker. Its logs are in {results.logs(task)}"
            )
            for error in filter(None, (ours.error, docker.error)):
                print(f"    {error.splitlines()[0]}")


def print_report(tasks: list[Task], results: Results) -> None:
    if skipped := [task for task in tasks if task.skipped]:
        print_catalog(skipped)
        print()
    runnable = [task for task in tasks if not task.skipped]
    _print_tasks(runnable, results)
    outcomes = Counter(found.outcome if (found := results.get(task, DOCKER)) else "not run" for task in runnable)
    counts = ", ".join(f'{number} "{outcome}"' for outcome, number in outcomes.most_common())
    print(
        f"\nOf {len(tasks)} tasks, {len(skipped)} are skipped."
        + (f" On Docker the rest are: {counts}." if counts else "")
    )
    for side in (ROOT, USER, NITROBOX):
        _print_side(side, runnable, results)
