"""`backends compare`: the same workloads and checks on each backend."""

import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from sandyard.cli.output import out, plain, table
from sandyard.cli.parser import Argument, Option
from sandyard.cli.prompts import ConfirmCost, with_cost_confirmation
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.validation import parse

if TYPE_CHECKING:
    from sandyard.compare import Comparison

JSON, PAGE = "comparison.json", "comparison.html"


def _check_folder(folder: Path) -> None:
    """Check the output folder before the run, which can be long and can cost money."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise invalid(f"cannot write to {folder}, since {nearest} is no folder that you can write to; change --out")
    for path in (folder / JSON, folder / PAGE):
        if os.path.lexists(path):
            raise invalid(f"the comparison would replace {path}; choose another folder with --out")


def _show(comparison: "Comparison") -> None:
    from sandyard.compare import summary

    results = comparison.backends
    gap = ((" ",) * (len(results) + 1),)
    rows = *summary.about(results), *gap, *summary.times(results), *summary.totals(results), *gap
    table(("BACKEND", *(result.name for result in results)), (*rows, *summary.verdicts(results)))
    remarks = [line for result in results for line in summary.remarks(result)]
    for lines in filter(None, (remarks, [summary.method(comparison), *comparison.notes])):
        print("", *map(plain, lines), sep="\n")
    sys.stdout.flush()


def _save(comparison: "Comparison", folder: Path) -> None:
    from sandyard.compare import page_of

    folder.mkdir(parents=True, exist_ok=True)
    (folder / JSON).write_text(to_json(comparison, indent=2) + "\n")
    (folder / PAGE).write_text(page_of(comparison), encoding="utf-8")
    out.note("files", f"wrote {folder / PAGE} and {folder / JSON}")


def compare(
    backends: Annotated[list[str] | None, Argument("[BACKEND]...", "Default: all.")] = None,
    image: Annotated[str | None, Option("REF", "Run this image on all of them. Default: each one's base.")] = None,
    cpus: Annotated[float | None, Option("N", "The same CPU limit on all of them.")] = None,
    memory: Annotated[str | None, Option("SIZE", "The same memory limit on all of them.")] = None,
    rounds: Annotated[int | None, Option("N", "How often each workload is measured. Default: 5.")] = None,
    burst: Annotated[int | None, Option("N", "Sandboxes in a burst. Default: past each limit below 16.")] = None,
    timeout: Annotated[str | None, Option("DURATION", "How long any one step may take. Default: 2m.")] = None,
    listen: Annotated[str | None, Option("ADDRESS", "Where the network checks listen. Default: 127.0.0.1.")] = None,
    listen_name: Annotated[str | None, Option("NAME", "That address's name in the server's [network] hosts.")] = None,
    forbidden_image: Annotated[str | None, Option("REF", "An image that the policy is meant to refuse.")] = None,
    folder: Annotated[
        str | None, Option("DIR", "For the JSON and the page. Default: a new folder in sandyard-runs.", "--out")
    ] = None,
    yes: ConfirmCost = False,
) -> None:
    """Run the same workloads and checks on each backend, and report them as a table, JSON and a page."""
    given = {name: value for name, value in locals().items() if value is not None and name not in ("folder", "yes")}
    from sandyard import compare as comparing

    settings = parse(comparing.Settings, given)
    default = f"sandyard-runs/compare-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    _check_folder(path := Path(os.path.expanduser(folder or default)).absolute())
    try:
        found = with_cost_confirmation(partial(comparing.compare, settings, on_progress=out.status), yes=yes)
    except KeyboardInterrupt as interrupt:
        out.after_interrupt = "; ".join(getattr(interrupt, "__notes__", ()))
        raise
    out.data = found
    if not out.json:
        _show(found)
    _save(found, path)
    if all(result.status == "skipped" for result in found.backends):
        why = "; ".join(f"{result.name}: {result.reason}" for result in found.backends)
        raise SandyardError(ErrorCode.UNAVAILABLE, "nothing_compared", f"no backend could take part ({why})")
    if troubles := [trouble for result in found.backends for trouble in result.troubles]:
        raise SandyardError(ErrorCode.PARTIAL_FAILURE, "comparison_troubles", "; ".join(troubles), effect="applied")
    out.done(found)
