import { get } from "../api.js";
import { h, update } from "../dom.js";
import { cost, day, duration, hour, latency, moment, money, number, visible } from "../format.js";
import { poll } from "../live.js";
import { COLOURS, plot } from "../plot.js";
import { remember } from "../routes.js";
import { empty, heading, select, stat, table } from "../widgets.js";

const RANGES = { hour: ["Last hour", 60, 60], day: ["Last 24 hours", 1800, 48], week: ["Last 7 days", 4 * 3600, 42], month: ["Last 30 days", 86400, 30] };
const GROUPS = { owner: "By owner", task: "By task", backend: "By backend" };
const MOST_ROWS = 50;

const sum = (values) => values.reduce((a, b) => a + b, 0);
const percentiles = (items, kind) => ["p50", "p95"].map((name) => ({ name, values: items.map((step) => step[kind][name]) }));

/** The busiest backends, with the rest as one once the colours run out. */
function byBackend({ items, total }) {
  const names = Object.keys(total.usage_seconds).sort((a, b) => total.usage_seconds[b] - total.usage_seconds[a]);
  const own = names.length > COLOURS ? COLOURS - 1 : COLOURS;
  const groups = [...names.slice(0, own).sort().map((name) => [name]), names.slice(own)].filter((group) => group.length);
  return groups.map((group) => ({ name: group[1] ? "others" : group[0], values: items.map((step) => sum(group.map((name) => step.usage_seconds[name] ?? 0))) }));
}

function totals({ usage_seconds, cost: costs, unpriced_seconds, starts, commands }) {
  const spent = Object.entries(costs).map(([unit, amount]) => money(amount, unit)).join(" + ");
  const timed = ({ p50, p95 }) => (p50 === null ? "none has finished" : `p50 ${latency(p50)} · p95 ${latency(p95)}`);
  return [
    stat("Sandbox time", duration(sum(Object.values(usage_seconds))), "while they were up"),
    stat("Cost", spent || (unpriced_seconds ? "Unknown" : "Not billed"), unpriced_seconds ? `${duration(unpriced_seconds)} has no known price` : "so far"),
    stat("Sandboxes created", number(starts.count), timed(starts)),
    stat("Commands", number(commands.count), timed(commands)),
  ];
}

export function usage({ query }, signal) {
  const wanted = { range: Object.hasOwn(RANGES, query.range) ? query.range : "day", by: Object.hasOwn(GROUPS, query.by) ? query.by : "owner" };
  const counted = { format: number, stacked: true, isCount: true };
  const plots = [
    [plot("Sandbox time", { format: (seconds) => (seconds < 10 ? latency(seconds) : duration(seconds)), stacked: true, isTime: true, nothing: "No sandbox was up in this time." }, signal), byBackend],
    [plot("Commands", { ...counted, nothing: "No command was run in this time." }, signal), ({ items }) => [{ name: "started", values: items.map((step) => step.commands.count) }]],
    [plot("Time until a sandbox is ready", { format: latency, isTime: true, nothing: "No sandbox started in this time." }, signal), ({ items }) => percentiles(items, "starts")],
    [plot("Time until a command ends", { format: latency, isTime: true, nothing: "No command ended in this time." }, signal), ({ items }) => percentiles(items, "commands")],
  ];
  const [stats, note, grid, costPlots] = [h("div.stats"), h("div"), h("div.plots", {}, plots.map(([each]) => each.element)), new Set()];
  const list = table("Usage", [
    ["Name", (row) => visible(Object.values(row.group)[0] ?? "none"), "name"],
    ["Sandboxes", (row) => number(row.sandboxes), "figure"],
    ["Time", (row) => duration(row.usage_seconds), "figure"],
    ["Cost", cost, "figure"],
  ], (row) => JSON.stringify([row.group, row.billable, row.cost?.unit]));

  /** Two units are never added, so each has a plot of its own. */
  function addCostPlot(unit) {
    const made = plot(`Cost in ${unit}`, { format: number, stacked: true, nothing: "Nothing was billed in this time." }, signal);
    plots.push([made, ({ items }) => [{ name: unit, values: items.map((step) => Number(step.cost[unit] ?? 0)) }]]);
    costPlots.add(unit);
    grid.append(made.element);
  }

  const live = poll(signal, async (signal) => {
    const [, step, steps] = RANGES[wanted.range];
    const found = await get("/usage/series", { step, steps }, { signal });
    const rows = (await get("/usage", { by: wanted.by, since: found.total.start }, { signal })).items;
    const axis = { times: found.items.map((each) => each.start), tick: step > 3600 ? day : hour, when: (time) => `from ${moment(time)}` };
    update(stats, totals(found.total));
    Object.keys(found.total.cost).filter((unit) => !costPlots.has(unit)).forEach(addCostPlot);
    for (const [each, seriesOf] of plots) each.show({ ...axis, series: seriesOf(found) });
    list.show(rows.sort((a, b) => b.usage_seconds - a.usage_seconds).slice(0, MOST_ROWS), empty("usage", "No usage in this time", "Choose a longer time, or run something:", "sandyard run -- uname -a"));
    update(note,
      found.truncated && h("p.notice.warn", {}, "Counts and latency cover only the server's newest 100,000 starts and commands."),
      rows.length > MOST_ROWS && h("p.notice", {}, `These are the largest ${MOST_ROWS} of ${number(rows.length)} rows. All are in `, h("code", {}, `sandyard usage --by ${wanted.by}`), "."),
    );
  }, 30_000);

  const choose = (name) => (value) => (remember(Object.assign(wanted, { [name]: value })), live.refresh());
  const ranges = Object.fromEntries(Object.entries(RANGES).map(([key, [name]]) => [key, name]));
  return [
    heading("Usage", null, select("Time", ranges, wanted.range, choose("range"))),
    live.trouble, stats, grid,
    h("header.heading", {}, h("h2", {}, "Who used it"), select("Group", GROUPS, wanted.by, choose("by"))),
    list.element, note,
  ];
}
