import { can, get } from "../api.js";
import { h, update } from "../dom.js";
import { cost, number, visible } from "../format.js";
import { icon } from "../icons.js";
import { poll, timeAgo } from "../live.js";
import { link, remember } from "../routes.js";
import { labelsOf, remaining, stackLink, standing } from "../sandbox/summary.js";
import { chips, empty, heading, pager, select, stat, table } from "../widgets.js";
import { NAMES, quantity } from "./quotas.js";

const PAGE = 50;
const STATES = {
  live: ["Live", {}],
  running: ["Running", { state: "running" }],
  ready: ["Ready", { state: "ready" }],
  starting: ["Starting", { state: ["requested", "provisioning"] }],
  resting: ["Paused or stopped", { state: ["paused", "stopped"] }],
  failed: ["Failed", { state: "failed" }],
  ended: ["Ended", { state: ["succeeded", "failed", "cancelled", "expired", "deleted"] }],
  all: ["All", { include_ended: true }],
};

const COLUMNS = [
  ["Sandbox", (box) => [
    h("a.row", { href: link(["sandboxes", box.sandbox_id]) }, box.name ?? box.sandbox_id),
    box.name && h("div.mono.muted.small", {}, box.sandbox_id),
    box.stack_id && h("div.muted.small.service", {}, `${visible(box.service)} in `, stackLink(box)),
  ], "name"],
  ["State", standing],
  ["Backend", (box) => [box.backend ?? "queued", h("div.muted.small", {}, box.isolation)], "wide"],
  ["Owner", (box) => [visible(box.owner), box.task_id && h("div.muted.small", {}, visible(box.task_id))], "wide clipped"],
  ["Labels", (box) => chips(labelsOf(box).slice(0, 3)), "widest"],
  ["Created", (box) => timeAgo(box.created_at), "wide figure muted"],
  ["Time left", (box) => remaining(box) ?? h("span.muted", {}, "–"), "figure left"],
  ["Cost", (box) => h(box.billable ? "span" : "span.muted", {}, cost(box)), "figure"],
];

/** Words such as `owner:analyst`, `task:"nightly run"` and `team=data`. The rest is part of a name or an ID, with hyphens for its spaces. */
function filters(text) {
  const query = { label: [] };
  for (const word of (text.match(/(?:[^\s"]|"[^"]*")+/g) ?? []).map((each) => each.replaceAll('"', ""))) {
    const [, kind, value] = word.match(/^(owner|task):(.*)/) ?? [];
    if (kind) query[kind === "task" ? "task_id" : kind] = value;
    else if (word.includes("=")) query.label.push(word);
    else query.search = query.search ? `${query.search}-${word}` : word;
  }
  return query;
}

function totals(signal) {
  const element = h("div.stats");
  const tile = (line) => stat(NAMES[line.name], quantity(line, line.used), line.limit === null ? "no limit" : `of ${quantity(line, line.limit)}`);
  poll(signal, async (signal) => {
    const { items } = await get("/quota", {}, { signal });
    const shown = ["sandboxes", "memory", "runtime", "spend", "cpus"].map((name) => items.find((line) => line.name === name));
    update(element, shown.filter(Boolean).slice(0, 4).map(tile));
  }, 5000);
  return element;
}

export function sandboxes({ query }, signal) {
  const wanted = { state: Object.hasOwn(STATES, query.state) ? query.state : "live", q: query.q ?? "" };
  const list = table("Sandboxes", COLUMNS, (box) => box.sandbox_id);
  list.element.classList.add("sandboxes");
  const [pages, count] = [pager(() => live.refresh()), h("span.muted.small", { role: "status" })];

  const live = poll(signal, async (signal) => {
    const found = await get("/sandboxes", { ...filters(wanted.q), ...STATES[wanted.state][1], limit: PAGE, page: pages.page }, { signal });
    const nothing = wanted.q || wanted.state !== "live" || pages.page
      ? empty("search", "No sandbox matches", "Search by part of a name or an ID, by `owner:NAME` or `task:ID`, or by a label, as in `team=data`. Ended ones are under All.")
      : can("create")
        ? empty("sandboxes", "No live sandboxes", "Each shows up here as soon as it is asked for. Try one:", "sandyard create --name demo --ttl 30m")
        : empty("sandboxes", "No live sandboxes", "Each shows up here as soon as it is asked for. Ended ones are under All.");
    list.show(found.items, nothing);
    pages.show(found);
    count.textContent = found.items.length ? `${number(found.items.length)} shown` : "";
  });

  let typing;
  function narrow(change, delay = 0) {
    remember(Object.assign(wanted, change));
    pages.reset();
    clearTimeout(typing);
    typing = setTimeout(live.refresh, delay);
  }
  const search = h("input", {
    type: "search", value: wanted.q, "aria-label": "Search", placeholder: "Name, ID, owner:analyst, task:nightly or team=data", spellcheck: "false",
    oninput: () => narrow({ q: search.value }, 150),
  });
  const states = Object.fromEntries(Object.entries(STATES).map(([key, [name]]) => [key, name]));
  return [
    heading("Sandboxes"),
    can("readiness") && totals(signal),
    h("div.filters", {}, h("div.search", {}, icon("search"), search), select("State", states, wanted.state, (state) => narrow({ state })), count),
    live.trouble,
    list.element,
    pages.element,
  ];
}
