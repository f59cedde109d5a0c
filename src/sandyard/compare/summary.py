"""Formats a comparison as text, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Callable

from sandyard.compare.records import CHECKS, METRICS, WORKLOADS, BackendResult, Comparison, Finding, Spread
from sandyard.compare.results import size_in_words
from sandyard.model.money import cost_in_words
from sandyard.model.units import format_count

Row = tuple[str | None, ...]

TITLES = WORKLOADS | CHECKS
VERDICTS = {"passed": "passed", "failed": "FAILED", "not_tested": "not tested"}

_ABOUT: dict[str, Callable[[BackendResult], str | None]] = {
    "driver": lambda result: result.driver,
    "status": lambda result: result.status,
    "isolation": lambda result: result.isolation,
    "base": lambda result: result.network and (result.base or "its driver's own").partition("@")[0],
    "size": lambda result: size_in_words(result.limits) if result.limits else None,
    "concurrency limit": lambda result: result.isolation and str(result.max_sandboxes or "none"),
}
_TOTALS: dict[str, Callable[[BackendResult], str | None]] = {
    "first start (warm-up)": lambda result: time_in_words(result.first_start) if result.first_start else None,
    "failed starts": lambda result: f"{result.failed_starts} of {result.starts}",
    "cleanup success": lambda result: f"{result.clean_cleanups} of {result.cleanups}",
    "leftovers": lambda result: str(len(result.leftovers or ())),
    "cost": lambda result: cost_in_words(result.cost, billable=result.billable),
}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def unit_for(seconds: float) -> tuple[int, str]:
    return (1000, "ms") if seconds < 1 else (1, "s")


def time_in_words(seconds: float) -> str:
    factor, unit = unit_for(seconds)
    return f"{_number(seconds * factor)} {unit}"


def range_in_words(spread: Spread) -> str:
    """Format the range and the count of the samples, in the unit of the median."""
    factor, _ = unit_for(spread.median)
    span = f"{_number(spread.min * factor)}-{_number(spread.max * factor)}, " if spread.n > 1 else ""
    return f"{span}n={spread.n}"


def why_unmeasured(result: BackendResult, metric: str) -> str:
    if result.status == "skipped":
        return "skipped"
    if metric == "queue" and result.workloads["burst"].status == "passed":
        return "no limit" if result.max_sandboxes is None else "none waited"
    return "not measured"


def findings_of(result: BackendResult) -> dict[str, Finding]:
    return result.workloads | result.checks


def method(comparison: Comparison) -> str:
    settings = comparison.settings
    rounds = format_count(settings.rounds, "interleaved round")
    return f"{rounds} after a warm-up, with bursts of {settings.burst}. Times are medians, with their range and count."


def about(results: list[BackendResult]) -> list[Row]:
    return [(title, *map(cell, results)) for title, cell in _ABOUT.items()]


def totals(results: list[BackendResult]) -> list[Row]:
    return [
        (title, *(None if result.status == "skipped" else cell(result) for result in results))
        for title, cell in _TOTALS.items()
    ]


def tallies(results: list[BackendResult]) -> Row:
    def cell(result: BackendResult) -> str | None:
        counts = Counter[str](finding.status for finding in findings_of(result).values())
        return ", ".join(f"{counts[status]} {word}" for status, word in VERDICTS.items() if counts[status]) or None

    return ("workloads and checks", *map(cell, results))


def times(results: list[BackendResult]) -> list[Row]:
    def cell(result: BackendResult, key: str) -> str | None:
        if spread := result.metrics.get(key):
            return f"{time_in_words(spread.median)} ({range_in_words(spread)})"
        return None if result.status == "skipped" else why_unmeasured(result, key)

    return [(title, *(cell(result, key) for result in results)) for key, title in METRICS.items()]


def verdicts(results: list[BackendResult]) -> list[Row]:
    columns = [findings_of(result) for result in results]
    return [
        (title, *(VERDICTS[column[key].status] if column else None for column in columns))
        for key, title in TITLES.items()
    ]


def remarks(result: BackendResult) -> list[str]:
    """Return the reasons for all that did not pass. Findings with the same reason share a line."""
    lines = [f"{result.name} was {result.status}: {result.reason}"] if result.reason else []
    reasons: dict[tuple[str, str], list[str]] = {}
    for key, finding in findings_of(result).items():
        if finding.status != "passed" and not (result.reason and finding.detail.endswith(result.reason)):
            reasons.setdefault((VERDICTS[finding.status], finding.detail), []).append(TITLES[key])
    lines += [f"{result.name}, {word} ({'; '.join(titles)}): {why}" for (word, why), titles in sorted(reasons.items())]
    if result.leftovers:
        lines.append(
            f"{result.name} has leftovers, which the server keeps trying to remove: {' '.join(result.leftovers)}"
        )
    return lines
