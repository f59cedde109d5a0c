"""A comparison as one HTML page, which needs no script and no other file."""

from collections.abc import Callable, Iterable
from importlib import resources

from sandyard.compare import summary
from sandyard.compare.plots import COLOURS, plot, text
from sandyard.compare.records import METRICS, BackendResult, Comparison, Evidence
from sandyard.model.base import to_json
from sandyard.model.units import format_duration

_CLASSES = {word: status for status, word in summary.VERDICTS.items()}


def _json(value: object) -> str:
    return f"<code>{text(to_json(value, separators=(', ', ': ')))}</code>"


def _list(lines: Iterable[str], kind: str) -> str:
    items = "".join(f"<li>{text(line)}</li>" for line in lines)
    return items and f'<ul class="{kind}">{items}</ul>'


def _verdict(word: str) -> str:
    return f'<span class="verdict {_CLASSES[word]}">{word}</span>'


def _time(words: str) -> str:
    median, _, spread = words.removesuffix(")").partition(" (")
    return f'{text(median)}<br><span class="quiet">{text(spread)}</span>'


def _table(results: list[BackendResult], rows: list[summary.Row], show: Callable[[str], str] = text) -> str:
    def cell(value: str | None) -> str:
        return f"<td>{'-' if value is None else show(value)}</td>"

    names = (f'<th><i class="c{index % COLOURS}"></i>{text(each.name)}</th>' for index, each in enumerate(results))
    body = "".join(f"<tr><th>{text(title)}</th>{''.join(map(cell, cells))}</tr>" for title, *cells in rows)
    return f'<div class="card"><table><thead><tr><td></td>{"".join(names)}</tr></thead>{body}</table></div>'


def _sandbox(evidence: Evidence) -> str:
    when = {None: "check", 0: "warm-up"}.get(evidence.round, f"round {evidence.round}")
    words = [_json(evidence.handle)] if evidence.handle else []
    if failure := evidence.failure:
        words.append(f"{failure.category}: {text(failure.message)} {_json(failure.native)}")
    return (
        f"<tr><td><code>{text(evidence.sandbox_id)}</code><br>{text(evidence.purpose)}, {when}<br>"
        f"{evidence.state}, cleanup {evidence.cleanup}</td>"
        f"<td>{'<br>'.join(words)}{_list(evidence.events, 'events')}</td></tr>"
    )


def _evidence(result: BackendResult) -> str:
    said = {"boundary": result.boundary, "reaping": result.reaping, "image digest": result.base_digest}
    rows = [f"<tr><th>{title}</th><td>{text(words)}</td></tr>" for title, words in said.items() if words]
    for key, finding in summary.findings_of(result).items():
        seen = f"{_verdict(summary.VERDICTS[finding.status])} {text(finding.detail)}"
        rows.append(f"<tr><th>{text(summary.TITLES[key])}</th><td>{seen}</td></tr>")
    return (
        f'<details class="card"><summary>{text(result.name)}: what each workload and check saw</summary>'
        f"<table>{''.join(rows)}</table></details>"
        f'<details class="card"><summary>{text(result.name)}: its {len(result.sandboxes)} sandboxes, with '
        f"their handles and events</summary><table>{''.join(map(_sandbox, result.sandboxes))}</table></details>"
    )


def page_of(comparison: Comparison) -> str:
    results = comparison.backends
    figures = "".join(
        f'<figure class="card"><figcaption>{title}</figcaption>{plot(key, results)}</figure>'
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
{text(comparison.sandyard)}. {summary.method(comparison)}</p>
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
<h2>Evidence <small>Each sandbox has the label {text(comparison.label)}.</small></h2>
{"".join(_evidence(result) for result in results if result.status != "skipped")}
</main>
</html>
"""
