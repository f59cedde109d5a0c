import { at, change, get } from "../api.js";
import { action } from "../dialogs.js";
import { h, update } from "../dom.js";
import { capital, duration, size, visible } from "../format.js";
import { poll, timeAgo, timeLeft } from "../live.js";
import { remember } from "../routes.js";
import { badge, chips, empty, facts, heading, pager, prose, select } from "../widgets.js";

const UNITS = { memory: size, disk: size, ttl: duration, idle_timeout: duration, retain: duration };

const inWords = (name, value) => ((typeof value === "number" && UNITS[name]) || JSON.stringify)(value);
const isStated = ([, value]) => value !== null && !["[]", "{}"].includes(JSON.stringify(value));

function decisionForm(approval, onDone) {
  const note = h("input", { "aria-label": "Note", placeholder: "A note for whoever asked (optional)", maxlength: 200 });
  const decide = (verb) => action(async () => {
    const { status } = await change("POST", at`/approvals/${approval.approval_id}/${verb}`, { note: note.value || null }, { everyTenant: true });
    onDone();
    return status === "approved" ? "Approved. Its caller can now repeat that request, once." : "Denied.";
  });
  return h("div.tools", {}, note, h("button.danger", { onclick: decide("deny") }, "Deny"), h("button.primary", { onclick: decide("approve") }, "Approve"));
}

function card(approval, onDone) {
  const isPending = approval.status === "pending";
  const asked = Object.entries(approval.request).filter(isStated).map(([name, value]) => `${name}: ${inWords(name, value)}`);
  return h("article.card.approval", { "data-key": approval.approval_id + approval.status },
    h("header", {}, h("h2", {}, `${visible(approval.owner)} asks to ${approval.kind}`), badge(approval.status)),
    h("p", {}, prose(capital(approval.reason))),
    h("pre", {}, visible(asked.join("\n"))),
    facts([
      ["Tenant", approval.tenant],
      ["Sandbox", approval.sandbox_id],
      ["Rules", chips(approval.rules)],
      ["Asked", timeAgo(approval.created_at)],
      ["Lapses in", isPending && timeLeft(approval.expires_at)],
      ["Decided by", approval.decided_by],
      ["Note", approval.note],
    ]),
    isPending && decisionForm(approval, onDone),
  );
}

export function approvals({ query }, signal) {
  let all = query.show === "all";
  const [list, pages] = [h("div.stack"), pager(() => live.refresh(), ["Older", "Newer"])];
  const onDone = () => (live.refresh(), dispatchEvent(new Event("approvals")));
  const live = poll(signal, async (signal) => {
    const found = await get("/approvals", { include_decided: all, limit: 50, page: pages.page }, { signal, everyTenant: true });
    const nothing = empty("approvals", "Nothing to decide", "A request waits here when it goes beyond what the config's `unless_approved` allows.");
    update(list, found.items.length ? found.items.map((each) => card(each, onDone)) : h("div.card", {}, nothing));
    pages.show(found);
  });
  const chooser = select("Show", { pending: "Pending", all: "All" }, all ? "all" : "pending", (show) => {
    all = show === "all";
    remember({ show });
    pages.reset();
    live.refresh();
  });
  return [heading("Approvals", "Approving starts nothing: the caller repeats that exact request.", chooser), live.trouble, list, pages.element];
}
