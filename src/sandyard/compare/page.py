"""Renders a comparison as one HTML page, which needs no script and no other file."""

import math
from collections.abc import Callable, Iterable
from html import escape
from importlib import resources

from sandyard.compare import summary
from sandyard.compare.records import METRICS, BackendResult, Comparison, Evidence
from sandyard.compare.summary import range_in_words, time_in_words, unit_for, why_unmeasured
from sandyard.model.base import printable, to_json
from sandyard.model.units import format_duration

_COLOURS = 6
_WIDTH, _LEFT, _RIGHT, _ROW, _AXIS = 360, 94, 62, 26, 20
_LONGEST_NAME = 11
_CLASSES = {word: status for status, word in summary.VERDICTS.items()}


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _json(value: object) -> str:
    return f"<code>{_text(to_json(value, separators=(', ', ': ')))}</code>"


def _list(lines: Iterable[str], kind: str) -> str:
    items = "".join(f"<li>{_text(line)}</li>" for line in lines)
    return items and f'<ul class="{kind}">{items}</ul>'


def _verdict(word: str) -> str:
    return f'<span class="verdict {_CLASSES[word]}">{word}</span>'


def _time(words: str) -> str:
    median, _, spread = words.removesuffix(")").partition(" (")
    return f'{_text(median)}<br><span class="quiet">{_text(spread)}</span>'


def _table(results: list[BackendResult], rows: list[summary.Row], show: Callable[[str], str] = _text) -> str:
    def cell(value: str | None) -> str:
        return f"<td>{'-' if value is None else show(value)}</td>"

    names = (f'<th><i class="c{index % _COLOURS}"></i>{_text(each.name)}</th>' for index, each in enumerate(results))
    body = "".join(f"<tr><th>{_text(title)}</th>{''.join(map(cell, cells))}</tr>" for title, *cells in rows)
    return f'<div class="card"><table><thead><tr><td></td>{"".join(names)}</tr></thead>{body}</table></div>'


def _ticks(most: float) -> list[float]:
    """Return round steps from 0 to at least `most`."""
    power = 10 ** math.floor(math.log10(most / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 4 >= most)
    return [step * index for index in range(math.ceil(most / step) + 1)]


def _plot(metric: str, results: list[BackendResult]) -> str:
    """Draw one metric as inline SVG: a bar to each backend's median, and a dot for each sample."""
    ticks = _ticks(max([0.001, *(each.metrics[metric].max for each in results if metric in each.metrics)]))
    factor, unit = unit_for(ticks[-1])
    bottom, shapes = _ROW * len(results), []

    def x(seconds: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * seconds / ticks[-1], 1)

    for tick in ticks if any(metric in each.metrics for each in results) else ():
        shapes.append(f'<line class="grid" x1="{x(tick)}" x2="{x(tick)}" y1="0" y2="{bottom}"/>')
        label = f"{tick * factor:g}" + (f" {unit}" if tick == ticks[-1] else "")
        shapes.append(f'<text class="tick" x="{x(tick)}" y="{bottom + 14}">{label}</text>')
    for index, result in enumerate(results):
        y, name = _ROW * index + _ROW // 2, result.name
        short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        shapes.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{_text(short)}</text>')
        if not (spread := result.metrics.get(metric)):
            shapes.append(f'<text class="quiet" x="{_LEFT + 6}" y="{y + 4}">{why_unmeasured(result, metric)}</text>')
            continue
        dots = "".join(f'<circle cx="{x(sample)}" cy="{y}" r="2.2"/>' for sample in spread.samples)
        median, width = time_in_words(spread.median), max(x(spread.median) - _LEFT, 1)
        shapes.append(
            f'<g class="c{index % _COLOURS}"><title>{_text(name)}: {median} ({range_in_words(spread)})</title>'
            f'<rect x="{_LEFT}" y="{y - 8}" width="{width:.1f}" height="16" rx="2"/>{dots}</g>'
            f'<text class="value" x="{_WIDTH}" y="{y + 4}">{median}</text>'
        )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {bottom + _AXIS}" role="img" aria-label="{_text(METRICS[metric])}">'
        f"{''.join(shapes)}</svg>"
    )


def _sandbox(evidence: Evidence) -> str:
    when = {None: "check", 0: "warm-up"}.get(evidence.round, f"round {evidence.round}")
    words = [_json(evidence.handle)] if evidence.handle else []
    if failure := evidence.failure:
        words.append(f"{failure.category}: {_text(failure.message)} {_json(failure.native)}")
    return (
        f"<tr><td><code>{_text(evidence.sandbox_id)}</code><br>{_text(evidence.purpose)}, {when}<br>"
        f"{evidence.state}, cleanup {evidence.cleanup}</td>"
        f"<td>{'<br>'.join(words)}{_list(evidence.events, 'events')}</td></tr>"
    )


def _evidence(result: BackendResult) -> str:
    said = {"boundary": result.boundary, "reaping": result.reaping, "image digest": result.base_digest}
    rows = [f"<tr><th>{title}</th><td>{_text(words)}</td></tr>" for title, words in said.items() if words]
    for key, finding in summary.findings_of(result).items():
        seen = f"{_verdict(summary.VERDICTS[finding.status])} {_text(finding.detail)}"
        rows.append(f"<tr><th>{_text(summary.TITLES[key])}</th><td>{seen}</td></tr>")
    return (
        f'<details class="card"><summary>{_text(result.name)}: what each workload and check saw</summary>'
        f"<table>{''.join(rows)}</table></details>"
        f'<details class="card"><summary>{_text(result.name)}: its {len(result.sandboxes)} sandboxes, with '
        f"their handles and events</summary><table>{''.join(map(_sandbox, result.sandboxes))}</table></details>"
    )


def page_of(comparison: Comparison) -> str:
    results = comparison.backends
    figures = "".join(
        f'<figure class="card"><figcaption>{title}</figcaption>{_plot(key, results)}</figure>'
        for key, title in METRICS.items()
    )
    remarks = [line for result in results for line in summary.remarks(result)]
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Sandyard: backends compared</title>
<style>
{resources.files(__package__).joinpath("page.css").read_text()}</style>
<main>
<h1>Backends compared</h1>
<p class="quiet">{comparison.started_at:%Y-%m-%d %H:%M} UTC, in {format_duration(comparison.seconds)}, with Sandyard
{_text(comparison.sandyard)}. {summary.method(comparison)}</p>
{_list([trouble for result in results for trouble in result.troubles], "card notes troubles")}
{_list(comparison.notes, "card notes")}
{_table(results, [*summary.about(results), *summary.totals(results), summary.tallies(results)])}
<h2>Times <small>Shorter is better. A bar is the median, and a dot is one sample.</small></h2>
<div class="plots">{figures}</div>
<h2>Workloads and checks</h2>
{_table(results, summary.verdicts(results), _verdict)}
{_list(remarks, "remarks")}
<h2>Figures</h2>
{_table(results, summary.times(results), _time)}
<h2>Evidence <small>Each sandbox has the label {_text(comparison.label)}.</small></h2>
{"".join(_evidence(result) for result in results if result.status != "skipped")}
</main>
</html>
"""
