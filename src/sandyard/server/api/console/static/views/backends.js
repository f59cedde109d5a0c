import { can, get, session } from "../api.js";
import { action } from "../dialogs.js";
import { h, update } from "../dom.js";
import { capital, money, number, size } from "../format.js";
import { poll } from "../live.js";
import { badge, heading, prose } from "../widgets.js";

const no = (text = "No") => h("span.muted", {}, text);
const flag = (name) => (has) => (has[name] ? h("span.yes", {}, "✓ Yes") : no());
const limit = (name, format) => (has) => (has.max_limits[name] === null ? no("Not enforced") : `up to ${format(has.max_limits[name])}`);

// Each row takes a backend's capabilities, and the backend.
const GROUPS = {
  Standing: {
    Health: (has) => badge(has.health),
    Sandboxes: (has, { sandboxes }) => number(sandboxes) + (has.max_sandboxes === null ? "" : ` of ${number(has.max_sandboxes)}`),
    Price: (_, { price, billable }) => (price ? `${money(price.per_hour, price.unit)} an hour` : billable ? "Unknown" : no("Not billed")),
    Maturity: (has) => [capital(has.maturity), has.tested_against && h("div.muted.small", {}, `tested against ${has.tested_against}`)],
    Where: (has) => [has.placement, has.region, has.arch].filter(Boolean).join(" · "),
  },
  Isolation: {
    Class: (has) => has.isolation + (has.isolation_is_probed ? "" : " (not probed)"),
    Networks: (has) => has.networks.join(", "),
    CPUs: limit("cpus", number),
    Memory: limit("memory", size),
    Disk: limit("disk", size),
    Processes: limit("max_processes", number),
    GPUs: (has) => (has.max_gpus ? `up to ${has.max_gpus}` : no()),
  },
  Features: Object.fromEntries(Object.entries({
    Images: "images", Stop: "stop", Pause: "pause", Snapshots: "snapshots", "Datasets and volumes": "mounts", "Growing a disk": "resize",
    Terminals: "terminals", Ports: "ports", "Egress gateway": "gateway", Secrets: "secrets", "Other users": "users",
  }).map(([title, name]) => [title, flag(name)])),
};

function comparison(all) {
  const row = ([title, cell]) => h("tr", {}, h("th", { scope: "row" }, title), all.map((each) => h("td", {}, cell(each.capabilities, each))));
  return h("div.card.scrolls", { tabindex: 0 }, h("table.comparison", { "aria-label": "Backends" },
    h("thead", {}, h("tr", {}, h("td"), all.map((each) => h("th", { scope: "col" }, each.name, h("div.muted.small", {}, `driver ${each.driver}`))))),
    Object.entries(GROUPS).map(([title, rows]) =>
      h("tbody", {}, h("tr.group", {}, h("th", { scope: "rowgroup", colspan: all.length + 1 }, title)), Object.entries(rows).map(row)),
    ),
  ));
}

const findings = ({ name, capabilities }) =>
  capabilities.checks.filter((check) => !check.ok).map((check) =>
    h(`div.notice.${check.required ? "bad" : "warn"}`, {},
      h("strong", {}, `${name}, ${check.name}: `), prose(check.detail), check.remedy && h("pre", {}, check.remedy),
    ),
  );

export function backends(_, signal) {
  const body = h("div.stack");
  const show = ({ items }) => update(body, comparison(items), items.map(findings));
  const live = poll(signal, async (signal) => show(await get("/backends", {}, { signal })), 10_000);
  const probe = action(async () => (show(await get("/backends", { refresh: true })), "Probed again."));
  const mayProbe = can("admin") && session.visitor.all_tenants;
  return [heading("Backends", "What each was probed to enforce.", mayProbe && h("button", { onclick: probe }, "Probe again")), live.trouble, body];
}
