// The tabs that list events: all of them, and the network's denials.

import { get } from "../api.js";
import { h } from "../dom.js";
import { clock, day, visible, words } from "../format.js";
import { poll } from "../live.js";
import { link } from "../routes.js";
import { badge, chips, empty, facts, pager, prose, table } from "../widgets.js";
import { ending } from "./output.js";

const NETWORKS = { none: "None", restricted: "Restricted", open: "Open" };
const WHEN = ["When", ({ time }) => h("time", { datetime: time, title: time }, h("span.wide.muted", {}, `${day(time)} `), clock(time)), "snug"];

function kind(event) {
  if (event.type === "command_ended") return ending(event.process);
  if (event.type === "command_started") return badge("command", "plain");
  if (event.type === "state") return badge(event.state);
  return badge(words(event.type), event.type === "denial" ? "bad" : "plain");
}

function what(event) {
  if (!event.process) return prose(event.message || (event.type === "cleanup" ? event.cleanup : ""));
  const href = link(["sandboxes", event.sandbox_id, "commands"], { process: event.process.process_id });
  return h("a.row.mono", { href }, visible(event.message.replace(/^[^:]*: /, "")));
}

function events(box, query, list, nothing, signal) {
  const pages = pager(() => live.refresh());
  const live = poll(signal, async (signal) => {
    const found = await get("/events", { sandbox: box.sandbox_id, newest_first: true, limit: 100, page: pages.page, ...query }, { signal });
    list.show(found.items, nothing());
    pages.show(found);
  });
  return [live.trouble, list.element, pages.element];
}

export function timeline(box, _, signal) {
  const list = table("Timeline", [WHEN, ["Event", kind, "snug"], ["Detail", what, "text"]], (event) => event.event_id);
  list.element.classList.add("timeline");
  return events(box, { commands: true }, list, () => empty("sandboxes", "No events", "They show up here as they happen."), signal);
}

export function network(box, _, signal) {
  const list = table("Denials", [WHEN, ["Denied", what, "text"]], (event) => event.event_id);
  const advice = box.network === "none"
    ? "It has no network, so each name that it looks up is denied, and shows up here. `sandyard network set` gives it one."
    : "A connection or a look-up that its rules refuse shows up here, with the flag that would allow it.";
  return [
    h("div.card.padded", {}, facts([["Network", NETWORKS[box.network]], ["Allowed", chips(box.allow)], ["Denied", chips(box.deny)]])),
    events(box, { type: "denial" }, list, () => empty("approvals", "Nothing was denied", advice), signal),
  ];
}
