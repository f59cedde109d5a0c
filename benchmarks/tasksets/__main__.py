"""Runs Harbor's oracle agent over Terminal-Bench on Docker and on Sandyard, and compares the results."""

import argparse
import os
import random
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import filelock

from .catalog import Task, find_sources, load_tasks
from .commands import HarnessError, say
from .indexes import find_indexes
from .report import differs, print_catalog, print_report
from .results import NO_BUILD, BaseStore, Results
from .sides import DOCKER, NITROBOX, ROOT, SIDES, USER, Side, make_side
from .standins import StandIns
from .tools import Tools, install_host_packages
from .trials import measure

_LONGEST_CACHE_PATH = 60  # the sides' Unix sockets lie below it


def positive(text: str) -> int:
    if int(text) <= 0:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks/run tasksets", description=__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="PATH", help="a checkout of Terminal-Bench, or a folder of Harbor's tasks")
    add(
        "--cache",
        type=Path,
        default="/var/tmp/sandyard-tasksets",
        help="holds tools, images, results and logs (%(default)s)",
    )
    add(
        "--task",
        nargs="+",
        action="extend",
        metavar="PATTERN",
        help="only the tasks with these names; * matches any text",
    )
    add("--side", nargs="+", action="extend", choices=SIDES, help="by default: docker root user")
    add("--limit", type=positive, default=900, metavar="SECONDS", help="for each build and each trial (%(default)s)")
    add("--untimed", action="store_true", help="find only rewards and sizes, which allows other work on the machine")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--again", choices=("all", "differing"), help="measure these of the chosen tasks again on the chosen sides")
    mode("--list", action="store_true", help="print the tasks in the order in which they run, and run none")
    mode("--report", action="store_true", help="print the saved results, and run nothing")
    return parser.parse_args()


def prepare_cache(cache: Path) -> None:
    if os.geteuid():
        raise HarnessError("This needs root, to give each side namespaces of its own.")
    if len(str(cache)) > _LONGEST_CACHE_PATH:
        raise HarnessError(
            f"{cache} is too long for the sockets below it. Give --cache at most {_LONGEST_CACHE_PATH} characters."
        )
    for folder in filter(Path.exists, (cache, *cache.parents)):
        if not folder.stat().st_mode & 0o001:
            raise HarnessError(f"An ordinary user cannot enter {folder}. Choose a --cache elsewhere.")
    if cache.exists() and (not cache.is_dir() or cache.stat().st_uid):
        raise HarnessError(f"{cache} must be a folder of root's, since root runs the programs in it.")
    os.umask(0o022)
    cache.mkdir(parents=True, exist_ok=True)


def select(names: list[str], patterns: list[str]) -> set[str]:
    if unmatched := [pattern for pattern in patterns if not any(fnmatchcase(name, pattern) for name in names)]:
        raise HarnessError(f"No task matches {', '.join(unmatched)}. --list prints their names.")
    return {name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)}


def is_due(results: Results, task: Task, side: str, options: argparse.Namespace) -> bool:
    """A task that Docker cannot build here tells nothing about Sandyard."""
    docker, own = results.get(task, DOCKER), results.get(task, side)
    is_done = own and (own.timed or options.untimed)
    return not (task.skipped or is_done or (docker and docker.outcome == NO_BUILD))


def run_tasks(
    tasks: list[Task], sides: list[Side], images: dict[str, Path], results: Results, options: argparse.Namespace
) -> None:
    with ExitStack() as stack:
        bases = {}
        for side in sides:
            say(f"Starting the side {side.name} with {len(images)} stand-in images ...")
            stack.enter_context(side.running(images))
            bases[side] = BaseStore(images=tuple(images), size=side.store_size())
        for number, task in enumerate(tasks, 1):
            # The order changes from task to task, or one side would always fill the indexes' caches for the others.
            for side in random.Random(task.name).sample(sides, len(sides)):
                if is_due(results, task, side.name, options):
                    results.forget(task, side.name)
                    logs = results.logs(task, side.name)
                    result = measure(side, task, bases[side], logs, options.limit, timed=not options.untimed)
                    results.save(task, side.name, result)
                    error = f" ({result.error.splitlines()[0]})" if result.error else ""
                    say(f"[{number}/{len(tasks)}] {task.name} on {side.name}: {result.outcome}{error}")


@contextmanager
def claimed(cache: Path, sides: Iterable[str]) -> Iterator[None]:
    with ExitStack() as locks:
        for side in sides:
            try:
                locks.enter_context(filelock.FileLock(cache / f"{side}.lock", timeout=0))
            except filelock.Timeout:
                raise HarnessError(f"Another run is using the side {side} in {cache}. Wait for it to end.") from None
        yield


def forget_results(results: Results, tasks: list[Task], sides: list[str], only_differing: bool) -> None:
    for task in tasks:
        differing = {side for side in SIDES if differs(results, task, side)}
        for side in sides:
            if not only_differing or side in differing or (side == DOCKER and differing & {ROOT, USER}):
                results.forget(task, side)


def install_sides(cache: Path, tools: Tools, sides: list[str]) -> None:
    install_host_packages()
    if DOCKER in sides:
        tools.install_docker()
    if {ROOT, USER} & set(sides):
        tools.install_sandyard(claimed(cache, {ROOT, USER} - set(sides)))
    if NITROBOX in sides:
        tools.install_nitrobox()


def main(options: argparse.Namespace) -> int:
    sources = find_sources(options.path.resolve())
    chosen = select([source.name for source in sources], options.task or ["*"])
    prepare_cache(cache := options.cache.resolve())
    tools, indexes, results = Tools(cache), find_indexes(), Results(cache / "results")
    with (setup := filelock.FileLock(cache / "setup.lock")):
        tools.install_harbor()
        tasks = [task for task in load_tasks(sources, cache, tools, indexes.ports) if task.name in chosen]
    if options.list:
        print_catalog(tasks)
        return 0
    names = [] if options.report else [name for name in SIDES if name in (options.side or (DOCKER, ROOT, USER))]
    with claimed(cache, names):
        if options.again:
            forget_results(results, tasks, names, only_differing=options.again == "differing")
        if due := [task for task in tasks if any(is_due(results, task, name, options) for name in names)]:
            with setup:
                install_sides(cache, tools, names)
                # Those of finished tasks are loaded too, so that a resumed run measures the same store.
                wanted = sorted({image for task in tasks for image in task.images})
                images = {image: StandIns(cache, tools, indexes).archive(image) for image in wanted}
            sides = [make_side(name, cache, tools, indexes) for name in names]
            busy = [side for side in sides if any(is_due(results, task, side.name, options) for task in due)]
            run_tasks(due, busy, images, results, options)
    print_report(tasks, results)
    return int(any(differs(results, task, name) for task in tasks for name in (ROOT, USER)))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main(parse_arguments()))
    except HarnessError as error:
        say(f"tasksets: {error}")
        sys.exit(2)
    except KeyboardInterrupt:
        say("Stopped. The finished tasks are saved, and a run without --again goes on from there.")
        sys.exit(130)
