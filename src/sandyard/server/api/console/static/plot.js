// Bars and lines over time. Pointing at a step, or the arrow keys, reads out its values.

import { h, put, svg } from "./dom.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [190, 58, 8, 10, 24];
export const COLOURS = 6;

/** Round steps that reach `most`. Those of a time are round in minutes or hours. */
function ticks(most, { isTime, isCount }) {
  const unit = (isTime && [86400, 3600, 60].find((each) => most >= 3 * each)) || 1;
  const rough = Math.max((most || 1) / unit / 4, isCount ? 1 : 0);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].find((each) => each * power >= rough) * power * unit;
  return Array.from({ length: Math.ceil((most || step) / step) + 1 }, (_, index) => index * step);
}

function bars(series, x, y, width) {
  const base = series[0].values.map(() => 0);
  return series.flatMap(({ values }, colour) =>
    values.map((value, index) => {
      const [low, high] = [y(base[index]), y((base[index] += value))];
      const box = { x: x(index) - width * 0.38, width: width * 0.76, y: Math.min(high, low - 1), height: Math.max(low - high, 1) };
      return value > 0 && svg("rect", { class: `bar colour-${colour}`, rx: 1.5, ...box });
    }),
  );
}

/** A step with no value is a gap, and not 0. */
function curves(series, x, y) {
  return series.map(({ values }, colour) => {
    const moves = values.map((value, index) => (value == null ? "" : `${values[index - 1] == null ? "M" : "L"}${x(index)} ${y(value)}`));
    const dots = values.map((value, index) => value != null && svg("circle", { cx: x(index), cy: y(value), r: 2.5 }));
    return svg("g", { class: `curve colour-${colour}` }, svg("path", { d: moves.join("") }), dots);
  });
}

/** `show({times, series: [{name, values}], tick(time), when(time)})` draws it, as wide as it has room for. */
export function plot(title, { format, stacked, nothing, ...scale }, signal) {
  const [legend, area] = [h("div.legend", { "aria-live": "polite" }), h("div.area", { tabindex: 0, role: "img", "aria-label": `${title}; the arrow keys read its values` })];
  let data, cursor, chosen, x, stepWidth;

  function point(index) {
    chosen = index == null || !cursor ? null : Math.min(Math.max(index, 0), data.times.length - 1);
    const entry = ({ name, values }, colour) =>
      h("span", {}, h(`i.colour-${colour}`), name, chosen != null && h("strong", {}, values[chosen] == null ? "–" : format(values[chosen])));
    put(legend, cursor && data.series.map(entry), chosen != null && h("span.muted", {}, data.when(data.times[chosen])));
    cursor?.setAttribute("x", chosen == null ? -1000 : x(chosen) - stepWidth / 2);
  }

  function draw() {
    if (!data || !area.clientWidth) return;
    const { times, series } = data;
    const [width, columns] = [area.clientWidth, times.map((_, index) => series.map(({ values }) => values[index] ?? 0))];
    const most = Math.max(0, ...columns.map((column) => (stacked ? column.reduce((a, b) => a + b, 0) : Math.max(...column))));
    const levels = ticks(most, scale);
    stepWidth = (width - LEFT - RIGHT) / times.length;
    x = (index) => LEFT + (index + 0.5) * stepWidth;
    const y = (value) => HEIGHT - BOTTOM - (value / levels.at(-1)) * (HEIGHT - TOP - BOTTOM);
    const every = Math.ceil(76 / stepWidth);
    cursor = most > 0 ? svg("rect", { class: "cursor", y: TOP, width: stepWidth, height: HEIGHT - TOP - BOTTOM }) : null;
    put(area, !cursor ? h("p.muted", {}, nothing) : svg("svg", { width, height: HEIGHT },
      cursor,
      levels.map((level) => [
        svg("line", { x1: LEFT, x2: width - RIGHT, y1: y(level), y2: y(level) }),
        svg("text", { x: LEFT - 8, y: y(level) + 4, "text-anchor": "end" }, level ? format(level) : "0"),
      ]),
      times.map((time, index) => index % every === 0 && x(index) < width - 24 && svg("text", { x: x(index), y: HEIGHT - 6, "text-anchor": "middle" }, data.tick(time))),
      stacked ? bars(series, x, y, stepWidth) : curves(series, x, y),
    ));
    point(chosen);
  }

  area.addEventListener("pointermove", (event) => point(Math.floor((event.clientX - area.getBoundingClientRect().left - LEFT) / stepWidth)));
  area.addEventListener("focus", () => point(chosen ?? Infinity));
  for (const name of ["pointerleave", "blur"]) area.addEventListener(name, () => point(null));
  area.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) point((chosen ?? Infinity) + step);
  });
  const watcher = new ResizeObserver(draw);
  watcher.observe(area);
  signal.addEventListener("abort", () => watcher.disconnect());
  return { element: h("figure.card.plot", {}, h("figcaption", {}, title), legend, area), show: (fresh) => ((data = fresh), draw()) };
}
