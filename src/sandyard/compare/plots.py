"""One metric as inline SVG: a bar to each backend's median, and a dot for each sample."""

import math
from html import escape

from sandyard.compare.records import METRICS, BackendResult
from sandyard.compare.summary import range_in_words, time_in_words, why_unmeasured
from sandyard.model.base import printable

COLOURS = 6
_WIDTH, _LEFT, _RIGHT, _ROW, _AXIS = 360, 94, 62, 26, 20
_LONGEST_NAME = 11


def text(value: object) -> str:
    return escape(printable(str(value)))


def _ticks(most: float) -> list[float]:
    """Round steps from 0 to at least `most`."""
    power = 10 ** math.floor(math.log10(most / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 4 >= most)
    return [step * index for index in range(math.ceil(most / step) + 1)]


def plot(metric: str, results: list[BackendResult]) -> str:
    ticks = _ticks(max([0.001, *(each.metrics[metric].max for each in results if metric in each.metrics)]))
    factor, unit = (1000, "ms") if ticks[-1] < 1 else (1, "s")
    bottom, shapes = _ROW * len(results), []

    def x(seconds: float) -> float:
        return round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * seconds / ticks[-1], 1)

    for tick in ticks if any(metric in each.metrics for each in results) else ():
        shapes.append(f'<line class="grid" x1="{x(tick)}" x2="{x(tick)}" y1="0" y2="{bottom}"/>')
        label = f"{tick * factor:g}" + f" {unit}" * (tick == ticks[-1])
        shapes.append(f'<text class="tick" x="{x(tick)}" y="{bottom + 14}">{label}</text>')
    for index, result in enumerate(results):
        y, name = _ROW * index + _ROW // 2, result.name
        short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        shapes.append(f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{text(short)}</text>')
        if not (spread := result.metrics.get(metric)):
            shapes.append(f'<text class="quiet" x="{_LEFT + 6}" y="{y + 4}">{why_unmeasured(result, metric)}</text>')
            continue
        dots = "".join(f'<circle cx="{x(sample)}" cy="{y}" r="2.2"/>' for sample in spread.samples)
        median, width = time_in_words(spread.median), max(x(spread.median) - _LEFT, 1)
        shapes.append(
            f'<g class="c{index % COLOURS}"><title>{text(name)}: {median} ({range_in_words(spread)})</title>'
            f'<rect x="{_LEFT}" y="{y - 8}" width="{width:.1f}" height="16" rx="2"/>{dots}</g>'
            f'<text class="value" x="{_WIDTH}" y="{y + 4}">{median}</text>'
        )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {bottom + _AXIS}" role="img" aria-label="{text(METRICS[metric])}">'
        f"{''.join(shapes)}</svg>"
    )
